"""`stackbisect matrix [REVISION]` runs or lists a matrix.

All input is checked before anything is built.
"""

import argparse
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from stackbisect.cli import default_matrix, options, run_spec
from stackbisect.cli.matrix_output import plan_document, print_grid, print_plan
from stackbisect.cli.options import PROBE_HELP, add_shard_flag
from stackbisect.cli.terminal import Terminal
from stackbisect.config.cell import Cell
from stackbisect.config.default_cell import Subject
from stackbisect.config.project import Project
from stackbisect.journal.arguments import without
from stackbisect.journal.directory import check_usable, read_locks
from stackbisect.journal.events.matrix import take_shard
from stackbisect.model.errors import ExitCode, UsageError
from stackbisect.model.wording import count
from stackbisect.runner.machine import settle_machine
from stackbisect.runtimes.table import AUTO, candidate_runtimes
from stackbisect.system.host import detect_host
from stackbisect.system.redaction import holds_credential
from stackbisect.workflows.matrix.ci import (
    buildkite_pipeline,
    github_matrix,
    plan_jobs,
    unused_label_warnings,
)
from stackbisect.workflows.matrix.plan import check_probe_names, list_cells
from stackbisect.workflows.matrix.result import build_result
from stackbisect.workflows.matrix.run import Request, run_matrix

FLAGS = ("format", "shards", "runner", "command")
# A matrix of GitHub's has up to 256 jobs. An upload to Buildkite has up to 500 steps, two ours.
_MOST_JOBS = {"github": 256, "buildkite": 498}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("with --list, for CI").add_argument
    add("--format", choices=list(_MOST_JOBS), help="print a job for each shard, as JSON")
    add("--shards", type=options.whole_number, metavar="N", help="at most this many jobs")
    add(
        "--runner",
        action="append",
        type=_own_labels,
        metavar="LABEL=YOURS,...",
        help="your labels for cpu, gpu, gpu-v100, driver-550 or self-hosted; repeatable",
    )
    add("--command", metavar="CMD", help="for buildkite: what each step runs (default: this one)")


def check_flags(args: argparse.Namespace) -> None:
    if not args.format:
        if given := [flag for flag in FLAGS if getattr(args, flag) is not None]:
            raise UsageError(f"--{given[0]} is for --list --format.", "Add those, or leave it out.")
    elif not args.list:
        raise UsageError("--format is that of --list, which is not given.", "Add --list.")
    elif args.shard:
        raise UsageError(
            "--format lists every shard.", "Leave out --shard; --shards N limits them."
        )
    elif (args.shards or 0) > _MOST_JOBS[args.format]:
        most = _MOST_JOBS[args.format]
        raise UsageError(f"--format {args.format} holds up to {most} jobs.", "Lower --shards.")
    elif args.command is not None and (args.format != "buildkite" or not args.command.strip()):
        raise UsageError("--command is a shell command for --format buildkite.", "Leave it out.")


def list_jobs(args: argparse.Namespace, cells: Sequence[Cell], terminal: Terminal) -> None:
    own = dict(args.runner or ())
    jobs = plan_jobs(cells, args.shards or _MOST_JOBS[args.format], own)
    if args.device:
        jobs = [replace(job, labels=("cpu",)) for job in jobs]
    if args.format == "github":
        terminal.document = github_matrix(jobs, own)
    else:
        terminal.document = buildkite_pipeline(jobs, own, _command(args))
    terminal.say(f"{count(len(cells), 'cell')} in {count(len(jobs), 'job')}")
    for warning in unused_label_warnings(cells, own):
        terminal.say(f"warning: --runner: {warning}")


def _command(args: argparse.Namespace) -> str:
    valued = [*(f"--{flag}" for flag in FLAGS), "--out"]
    own = without(args.command_line.arguments, valued, ("--list", "--json", "--"))
    command: str = (args.command or shlex.join(["stackbisect", *own])).strip()
    spelled_out = re.sub(r"\$\{?\w+\}?", " ", command) if args.command else command
    if holds_credential(spelled_out):
        raise UsageError(
            "The command holds a secret, which would be published with the pipeline.",
            "Give --command a line that names a variable of the agent in its place.",
        )
    return command


def _own_labels(text: str) -> tuple[str, tuple[str, ...]]:
    ours, equals, theirs = text.partition("=")
    if not (ours and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not LABEL=YOURS, such as gpu-v100=volta")
    return ours.lower(), tuple(filter(None, map(str.strip, theirs.split(","))))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("revision", nargs="?", metavar="REVISION", help="default: the newest release, or HEAD")
    add("--cell", action="append", default=[], metavar="GLOB", help="only these cells; repeatable")
    add_shard_flag(add)
    add("--list", action="store_true", help="print the plan, and build nothing")
    add = parser.add_argument_group("the checks (default: the project's probes)").add_argument
    add("--probe", action="append", default=[], metavar="NAME", help=PROBE_HELP)
    add("--script", type=Path, metavar="FILE", help="a Python script, run on each rank")
    add("--run", metavar="CMD", help="a shell command that passes with exit status 0")
    add("--device", choices=["cpu"], help="only CPU and static checks, in CUDA cells too")
    add_flags(parser)
    options.add_project_flags(parser)
    options.add_runtime_flags(parser)
    options.add_run_flags(parser)


def run(args: argparse.Namespace, terminal: Terminal) -> ExitCode:
    check_flags(args)
    if args.device and args.gpus:
        raise UsageError("--device cpu uses no GPUs.", "Leave out --device or --gpus.")
    project = run_spec.project_from(args)
    whole = run_spec.matrix_or_host(args)
    matrix = whole.for_project(project)
    probes = run_spec.chosen_probes(args, project)
    check_probe_names(matrix)
    if args.list:
        locked = list(read_locks(args.lock)) if args.lock else []
        if args.format:
            list_jobs(args, matrix.select(args.cell), terminal)
        else:
            _list(args, project, locked, terminal)
        return ExitCode.OK
    run_spec.require_something_to_check(probes, project)
    if not default_matrix.awaits_fitting(args):
        whole.select(args.cell)  # Refuses a glob that has only dropped cells.
        with _naming_the_default(args, project):
            matrix.select(args.cell)
    if args.out:
        check_usable(args.out)
    context = run_spec.context_from(args, terminal, project)
    with _naming_the_default(args, project) if args.revision else nullcontext():
        commit = context.source.resolve(args.revision)
    context = default_matrix.fit_to_run(args, context, [context.source.version(commit)])
    whole = run_spec.matrix_or_host(args)
    result = run_matrix(
        context,
        Request(whole, args.revision, args.cell, probes, args.probe, not args.device),
        args.out,
        show=lambda result: print_grid(result, terminal),
        shard=args.shard,
    )
    return build_result(result).exit_code


@contextmanager
def _naming_the_default(args: argparse.Namespace, project: Project) -> Iterator[None]:
    """Adds to a usage error that the default project was used, in case another was meant."""
    try:
        yield
    except UsageError as error:
        if args.project or project.name != options.DEFAULT_PROJECT:
            raise
        hint = (
            f"With no --project, the project is {project.name}, also with --run. "
            "For a repository of your own, give --repo PATH, or run `stackbisect init` in it."
        )
        raise UsageError(error.cause, f"{error.remedy} {hint}") from error


def _list(
    args: argparse.Namespace, project: Project, locked: list[str], terminal: Terminal
) -> None:
    """Prints the plan. The source stays closed, so a revision counts only if its name is a
    version. Any other is taken for one of the newest."""
    # NCCL's tags end in the number of a package, as v2.26.2-1 does.
    release = re.fullmatch(r"v?([0-9]+(\.[0-9]+)+)(-[0-9]+)?", args.revision or "")
    offline = replace(run_spec.runtime_options(args), offline=True)
    runtimes, host = candidate_runtimes(args.runtime or AUTO, offline), detect_host()
    subject = Subject(project, [release[1]]) if release else default_matrix.newest_of(project)
    fitted = default_matrix.fit_to_machine(args, subject, runtimes, host, locked)
    matrix = run_spec.matrix_or_host(args).for_project(project).narrowed(args.cell)
    if fitted and not fitted.trains:
        matrix = replace(matrix, warnings=(*matrix.warnings, fitted.reason))
    if fitted and not release and (note := default_matrix.older_releases_note(fitted, project)):
        matrix = replace(matrix, warnings=(*matrix.warnings, note))
    sharding = take_shard(matrix.cells, args.shard)
    matrix = replace(matrix, cells=tuple(it for it in matrix.cells if sharding.covers(it.id)))
    if release:
        matrix = matrix.for_release(project, release[1])
    if matrix.cells:
        runtimes, host = settle_machine(runtimes, project, lambda: matrix.cells[0], None)
    listed = list_cells(matrix.cells, project, runtimes, host)
    if args.json:
        terminal.document = plan_document(matrix, listed, args.shard)
    else:
        print_plan(matrix, listed, terminal)
