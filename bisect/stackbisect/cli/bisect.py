"""`stackbisect bisect GOOD BAD`. All input is checked before anything is built."""

import argparse
from dataclasses import replace
from pathlib import Path

from stackbisect.cli import follow_up, options
from stackbisect.cli.probe_choice import PROBE_HELP, chosen_probes
from stackbisect.cli.terminal import Terminal
from stackbisect.config.cell import Cell
from stackbisect.config.matrix import load_matrix
from stackbisect.config.project import Project
from stackbisect.errors import ExitCode, UsageError
from stackbisect.jobs.bisect import Request, bisect
from stackbisect.jobs.bisect_reading import Patterns
from stackbisect.jobs.setup import Setup
from stackbisect.probes.base import Probe
from stackbisect.record.directory import check_usable
from stackbisect.runtimes.host import host_cell
from stackbisect.search.model import Find, Options, Outcome
from stackbisect.sources.history import read_history
from stackbisect.sources.patches import Patch, picked, read_patch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="GOOD", help="the older end (with --find fix, it fails)")
    parser.add_argument("new", metavar="BAD", help="the newer end (with --find fix, it passes)")
    parser.add_argument("--cell", metavar="ID", help="a cell of the matrix (default: its first)")
    _add_check_flags(parser)
    _add_search_flags(parser)
    follow_up.add_flags(parser)
    options.add_project_flags(parser)
    options.add_runtime_flags(parser)
    options.add_run_flags(parser)


def _add_check_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the check (default: a probe that tells the ends apart)")
    one = group.add_mutually_exclusive_group().add_argument
    one("--probe", action="append", metavar="NAME", help=PROBE_HELP)
    one("--script", type=Path, metavar="FILE", help="a Python script, run under horovodrun")
    one("--run", metavar="CMD", help="a shell command: 0 is good, 125 untestable, else bad")
    group.add_argument("--build", metavar="CMD", help="a shell command that builds the checkout")
    group.add_argument(
        "--rebuild", action="store_true", help="--build installs outside the checkout: repeat it"
    )
    one = group.add_mutually_exclusive_group().add_argument
    one(
        "--metric", type=options.regex, metavar="REGEX", help="find where its group's value changes"
    )
    one("--expect", type=options.regex, metavar="REGEX", help="only a failure that matches is bad")
    one("--any-failure", action="store_true", help="every failure is bad, whatever it says")


def _add_search_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the search").add_argument
    add("--find", choices=[find.value for find in Find], default=Find.REGRESSION.value)
    add("--confidence", type=options.probability, default=0.99, metavar="P", help="default: 0.99")
    add(
        "--repro-rate",
        type=options.share,
        default=0.3,
        metavar="P",
        help="the failure shows in at least this share of runs (default: 0.3)",
    )
    add("--max-runs", type=options.whole_number, metavar="N", help="stop after this many runs")
    add("--max-time", type=options.seconds, metavar="SECONDS", help="start no trial after this")
    add("--jobs", type=options.whole_number, default=1, metavar="N", help="revisions at once")
    add("--first-parent", action="store_true", help="treat each merge as one commit")
    add("--path", action="append", default=[], help="suspect commits that change this first")
    add("--pick", action="append", default=[], metavar="COMMIT", help="a fix to carry along")
    add(
        "--patch",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="the same, as a file",
    )


def run(args: argparse.Namespace, terminal: Terminal) -> ExitCode:
    project = _project(args)
    probes, patterns = _probes(args, project), _patterns(args)
    if not args.build:
        options.require_something_to_check(probes, project)
    if args.out:
        check_usable(args.out)
    cell = _matrix_cell(args, project)
    setup = options.setup_from(args, terminal, project)
    cell = cell or host_cell(setup.host)
    old, new = setup.source.resolve(args.old), setup.source.resolve(args.new)
    setup.source.origin.connect(old, new)
    history = read_history(setup.source.mirror, old, new, args.first_parent, args.path)
    setup = replace(
        setup, build_command=args.build, builds_at_once=args.jobs, patches=_patches(args, setup)
    )
    if args.probe is None:
        probes = [it for it in probes if cell.cuda or not it.traits.needs_cuda] or probes
    request = Request(history, cell, probes, _options(args), patterns, args.out, args.rebuild)
    bisection = bisect(setup, request, follow_up.follow_up(args, terminal))
    return ExitCode.OK if bisection.outcome is Outcome.FOUND else ExitCode.NO_SINGLE_ANSWER


def _project(args: argparse.Namespace) -> Project:
    """The user's own commands, with no --project, mean their repository and no recipe."""
    for flag, command in (("--build", args.build), ("--run", args.run)):
        if command is not None and not command.strip():
            raise UsageError(f"{flag} is empty.", "Give it a shell command.")
    if args.rebuild and not args.build:
        raise UsageError("--rebuild repeats --build, which is not given.", "Leave it out.")
    if args.project or not (args.build or args.run):
        return options.project_from(args)
    if not (args.runtime or args.matrix or args.cell):
        args.runtime = "host"
    return Project(name="repository", repository=".")


def _matrix_cell(args: argparse.Namespace, project: Project) -> Cell | None:
    """None means this machine as it is."""
    if args.matrix or args.cell:
        return options.one_cell(args)
    if args.runtime == "host":
        return None
    cells = load_matrix(options.DEFAULT_MATRIX).cells
    return cells[0] if project.build else next(cell for cell in cells if not cell.cuda)


def _probes(args: argparse.Namespace, project: Project) -> list[Probe]:
    if args.run and args.ranks:
        raise UsageError("--ranks has no effect on --run.", "Start the ranks in the command.")
    return chosen_probes(args, project)


def _patterns(args: argparse.Namespace) -> Patterns:
    if args.metric and not args.metric.groups:
        raise UsageError("--metric has no group.", "Bracket the number, as in 'took ([0-9.]+)'.")
    if args.metric and not (args.run or args.script):
        raise UsageError("--metric has no output to read.", "Add --run or --script.")
    return Patterns(args.expect, args.metric)


def _patches(args: argparse.Namespace, setup: Setup) -> tuple[Patch, ...]:
    source = setup.source
    picks = [picked(source.mirror, source.resolve(name)) for name in args.pick]
    return (*picks, *(read_patch(source.mirror, file) for file in args.patch))


def _options(args: argparse.Namespace) -> Options:
    return Options(
        find=Find(args.find),
        confidence=args.confidence,
        repro_rate=args.repro_rate,
        max_runs=args.max_runs,
        max_seconds=args.max_time,
        any_failure=args.any_failure,
        by_metric=args.metric is not None,
        jobs=args.jobs,
    )
