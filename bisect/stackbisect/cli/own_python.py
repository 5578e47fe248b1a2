"""`--python`: whether an axis is laid over the user's own Python, and the run's context if so."""

import argparse
from dataclasses import replace
from pathlib import Path

from stackbisect.cli import run_spec
from stackbisect.cli.terminal import Terminal
from stackbisect.config.project import Project
from stackbisect.journal.directory import holds_run, saved_run
from stackbisect.journal.events.bisection import BARE_PROJECT
from stackbisect.journal.events.environment import AxisPlanned
from stackbisect.journal.events.trials import EnvironmentReady
from stackbisect.model.errors import UsageError
from stackbisect.runner.context import RunContext
from stackbisect.runtimes.host import HostRuntime
from stackbisect.runtimes.overlay.installed import find_python
from stackbisect.runtimes.overlay.runtime import OverlayRuntime
from stackbisect.runtimes.packages.indexes import configured_indexes
from stackbisect.runtimes.packages.nightlies import build_of
from stackbisect.sources.check.files import Commands
from stackbisect.sources.check.uncommitted import used_in
from stackbisect.sources.repository import Repository
from stackbisect.sources.source import SourceKind
from stackbisect.workflows.environment.axis_plan import python_package
from stackbisect.workflows.environment.variants import ABSENT, without_build

HELP = "lay the releases over this Python or environment (default, with no cell: the current one)"


def is_chosen(args: argparse.Namespace) -> bool:
    """Returns whether the axis is laid over the user's Python, and not searched in a cell.

    It is if the flags ask for that, or else if they name no cell and nothing to build.
    """
    if reason := _why_not(args):
        if args.python is not None:
            raise UsageError(f"--python does not go with {reason}.", "Leave out one of them.")
        return False
    if args.python is not None or args.runtime == HostRuntime.name:
        return True
    if vars(args).get("resumes"):  # As it was started.
        planned = saved_run(args.out).journal.read(AxisPlanned)
        if planned:
            return planned[0].cell == HostRuntime.name
    return not _builds_a_project(args)


def project_from(args: argparse.Namespace, named: Project) -> Project:
    """Returns the project. Unless the flags or `--run` mean one, there is none."""
    args.runtime = HostRuntime.name
    if _builds_a_project(args):
        return without_build(named, keep_packages=False) if args.at == ABSENT else named
    if args.run and args.at != ABSENT:
        if args.at or args.repo or Repository(Path.cwd()).find_commit("HEAD"):
            return named
    elif args.repo:
        raise UsageError(f"--at {ABSENT} reads no source.", "Leave out --repo.")
    if args.run:
        args.with_files = [
            *used_in(Path.cwd(), Commands((args.run,), None)),
            *(args.with_files or ()),
        ]
    nothing, axis = without_build(named, keep_packages=False), vars(args).get("axis")
    return nothing.model_copy(update={"name": python_package(axis) if axis else BARE_PROJECT})


def context_from(args: argparse.Namespace, terminal: Terminal, project: Project) -> RunContext:
    """Returns the run's context, with the runtime that lays packages over the user's Python."""
    python, name = find_python(args.python), str(python_package(args.axis))
    theirs, ends = python.packages.get(name), filter(None, [args.old, args.new])
    indexes = configured_indexes(Path(python.prefix), name)
    indexes = indexes.with_nightlies(name, ends, build_of(theirs.version) if theirs else "")
    runtime = OverlayRuntime(python, indexes, [name])
    context = replace(run_spec.context_from(args, terminal, project), runtimes=(runtime,))
    if context.spec.resumes and not _ran_on(runtime, args.out):
        changed = f"the packages of {python.executable} have changed since it started"
        context = not_resuming(args, context, changed)
    has = f"{name} {theirs.version}" if theirs else f"no {name}"
    terminal.say(f"python: {python.executable}, which has {has} and is left as it is")
    return context


def not_resuming(args: argparse.Namespace, context: RunContext, why: str) -> RunContext:
    """Returns the context of a run that starts afresh. `resume` itself is refused."""
    if vars(args).get("resumes"):
        raise UsageError(f"{args.out} cannot be resumed: {why}.", "Start its command again.")
    context.progress.say(f"starting afresh, not resuming the run in {args.out}: {why}")
    return replace(context, spec=replace(context.spec, resumes=None))


def _why_not(args: argparse.Namespace) -> str | None:
    """Returns what calls for a cell, if anything does."""
    if args.axis is None:
        return "a search of commits"
    if python_package(args.axis) is None:
        return f"--axis {args.axis}, which is no Python package"
    return flag_for_a_cell(args)


def flag_for_a_cell(args: argparse.Namespace) -> str | None:
    if args.runtime not in (None, HostRuntime.name):
        return f"--runtime {args.runtime}"
    # A --build may install, and would write through an overlay's links.
    flags = ("matrix", "cell", "lock", "base_image", "templates", "build")
    return next((f"--{it.replace('_', '-')}" for it in flags if vars(args).get(it)), None)


def _builds_a_project(args: argparse.Namespace) -> bool:
    names_a_source = bool(args.at or args.repo or args.hold) or args.source != SourceKind.AUTO
    of_the_default = names_a_source and not args.run and args.at != ABSENT
    return bool(args.project) or of_the_default


def _ran_on(runtime: OverlayRuntime, run: Path) -> bool:
    made = saved_run(run).journal.read(EnvironmentReady) if holds_run(run) else ()
    return all(it.lock.base_digest == runtime.fingerprint for it in made)
