"""`stackbisect bisect GOOD BAD`. All input is checked before anything is built."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from stackbisect.cli import answer, default_matrix, options, own_python, run_spec, search_flags
from stackbisect.cli.terminal import Terminal
from stackbisect.config.cell import Cell
from stackbisect.journal.directory import check_usable
from stackbisect.model.errors import ExitCode, UsageError
from stackbisect.probes.base import Probe
from stackbisect.report.html import compile_page
from stackbisect.report.result import Result
from stackbisect.runner.context import RunContext
from stackbisect.runtimes.host import host_cell
from stackbisect.search.model import Find, History
from stackbisect.sources.landmarks import find_landmarks
from stackbisect.sources.repository import read_history
from stackbisect.system.parallel import meanwhile
from stackbisect.workflows.bisect.meaning import misspelt_probes
from stackbisect.workflows.bisect.result import build_result
from stackbisect.workflows.bisect.run import OpenRange, Request, bisect
from stackbisect.workflows.environment.axis import AxisRequest, bisect_axis
from stackbisect.workflows.environment.axis_plan import IMAGES, check_name, plan_axis
from stackbisect.workflows.environment.experiment import Method
from stackbisect.workflows.environment.result import build_axis_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    old = add("old", metavar="GOOD", help="the older end (with --find fix, it fails)")
    new = add("new", metavar="BAD", help="the newer end (with --find fix, it passes)")
    # With nargs="?", argparse would refuse a flag between the two.
    old.required = new.required = False
    add("--bad", metavar="REVISION", help="in place of both: step back from it until one passes")
    parser.add_argument("--cell", metavar="ID", help="a cell of the matrix (default: its first)")
    add = parser.add_argument_group("a package's releases, in place of commits").add_argument
    add("--axis", metavar="NAME", help="torch, nccl, cuda, any PyPI or conda package, or image")
    add("--at", metavar="REVISION", help=search_flags.AT_HELP)
    add("--python", metavar="PATH", help=own_python.HELP)
    add = search_flags.add_check_flags(parser, "a probe that tells the ends apart").add_argument
    add("--build", metavar="CMD", help="a shell command that builds the checkout")
    add(
        "--rebuild",
        action="store_true",
        help="build afresh whenever the revision changes; with --axis, share no build",
    )
    _add_search_flags(parser)
    answer.add_flags(parser)
    options.add_project_flags(parser)
    options.add_runtime_flags(parser)
    options.add_run_flags(parser)


def _add_search_flags(parser: argparse.ArgumentParser) -> None:
    add = search_flags.add_search_flags(parser).add_argument
    add(
        "--find",
        choices=[find.value for find in Find],
        default=Find.REGRESSION.value,
        help="the commit that brought the failure (the default), or the one that ended it",
    )
    add("--jobs", type=options.whole_number, default=1, metavar="N", help="revisions at once")
    add("--no-shortcuts", action="store_true", help="make a full, ordinary build of each revision")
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
    _settle_ends(args)
    _check_axis_flags(args)
    if args.axis == IMAGES:
        from stackbisect.cli import image_axis  # Docker's SDK is slow to import.

        return image_axis.run(args, terminal)
    if args.rebuild and not (args.build or args.axis):
        raise UsageError("--rebuild repeats --build, which is not given.", "Leave it out.")
    overlaid = own_python.is_chosen(args)
    project = (own_python.project_from if overlaid else search_flags.project_at)(
        args, run_spec.project_or_repository(args)
    )
    probes, patterns = search_flags.probes_from(args, project), search_flags.patterns_from(args)
    if not args.build:
        run_spec.require_something_to_check(probes, project)
    shown_by = (pattern for kernels in project.kernels for pattern in kernels.shown_by)
    for warning in misspelt_probes(shown_by, (it.name for it in probes)):
        terminal.say(f"warning: {warning}")
    if args.out:
        check_usable(args.out)
    if (args.matrix or args.cell) and not default_matrix.awaits_fitting(args):
        run_spec.one_cell(args)
    context = (own_python if overlaid else run_spec).context_from(args, terminal, project)
    context, cell = _settle_cell(args, context, probes)
    if args.probe is None:
        probes = [it for it in probes if cell.cuda or not it.traits.needs_cuda] or probes
        if not (context.host.gpus or options.cluster_named(args)):
            probes = [it for it in probes if not it.traits.driver_only] or probes
    method = Method(
        search_flags.options_from(args, Find(args.find), args.jobs), patterns, args.rebuild
    )
    search = _search_releases if args.axis else _search_commits
    return search(args, context, cell, probes, method, terminal).exit_code


def _search_commits(
    args: argparse.Namespace,
    context: RunContext,
    cell: Cell,
    probes: list[Probe],
    method: Method,
    terminal: Terminal,
) -> Result:
    source = context.source

    def between(old: str, new: str) -> History:
        source.origin.connect(old, new)
        return read_history(source.mirror, old, new, args.first_parent, args.path)

    # Copying and reading a history keeps one core busy, with git.
    chores: list[Callable[[], object]] = [partial(compile_page, "bisect")]
    if args.runtime == "host":
        chores.append(partial(context.runtimes[0].cached, cell))  # It lists the host's packages.
    history: History | OpenRange
    with meanwhile(*chores):
        if args.bad is None:
            history = between(source.resolve(args.old), source.resolve(args.new))
        else:
            forward = method.options.find is Find.FIX
            history = OpenRange(find_landmarks(source, source.resolve(args.bad), forward), between)
    request = Request(
        history, cell, probes, method.options, method.patterns, args.out, args.rebuild
    )
    request = replace(request, shortcuts=not args.no_shortcuts)
    bisection = bisect(context, request, answer.follow_up(args, terminal, last=True))
    if bisection.has_no_end:
        answer.print_summary(bisection, terminal, last=True)
    return build_result(bisection)


def _search_releases(
    args: argparse.Namespace,
    context: RunContext,
    cell: Cell,
    probes: list[Probe],
    method: Method,
    terminal: Terminal,
) -> Result:
    commit = context.source.resolve(args.at)
    axis = plan_axis(context, cell, args.axis, args.old, args.new)
    request = AxisRequest(axis, commit, probes, method, args.out)
    return build_axis_result(
        bisect_axis(context, request, answer.follow_up_release(args, terminal, last=True))
    )


def _settle_ends(args: argparse.Namespace) -> None:
    """Checks that there are two ends or `--bad`, which becomes the end that should fail.

    The other end is then None, and is to be found.
    """
    if args.bad is None:
        if args.new is None:
            raise UsageError(
                f"{'GOOD and BAD are' if args.old is None else 'BAD is'} missing.",
                "Name both ends. If you know of none that passes, give --bad "
                f"{'REVISION' if args.old is None else args.old} alone.",
            )
        return
    if not args.bad.strip():
        raise UsageError("--bad is empty.", "Name a revision that fails.")
    if args.old is not None:
        raise UsageError(
            "--bad takes the place of GOOD and BAD.", "Give both ends, or --bad alone."
        )
    if args.metric or args.train:
        flag = "--metric" if args.metric else "--train"
        raise UsageError(
            f"{flag} compares each run with the good end, so it cannot find one for --bad.",
            "Name both ends, or give a --run or --script that fails by itself.",
        )
    if Find(args.find) is Find.FIX:
        args.old = args.bad
    else:
        args.new = args.bad


def _check_axis_flags(args: argparse.Namespace) -> None:
    if args.axis is None:
        if args.at is not None:
            raise UsageError(
                "--at fixes a revision for --axis, which is not given.", "Leave it out."
            )
        return
    check_name(args.axis)
    if args.first_parent or args.path:
        raise UsageError("--axis searches no commits.", "Leave out --first-parent and --path.")


def _settle_cell(
    args: argparse.Namespace, context: RunContext, probes: Sequence[Probe]
) -> tuple[RunContext, Cell]:
    """Returns the cell to bisect in: the one named, this machine as it is, or the default."""
    if args.runtime == "host" and not (args.matrix or args.cell):
        return context, host_cell(context.host, bool(context.spec.gpus))
    source, on_gpus = context.source, any(probe.traits.uses_gpus for probe in probes)
    compiles_cuda = bool(context.spec.project.build) or args.axis in ("cuda", "nccl")
    wants_cuda = bool(args.cell or compiles_cuda or (on_gpus and context.host.gpus))
    ends = [args.at] if args.axis else [args.bad] if args.bad else [args.old, args.new]
    releases = [source.version(source.resolve(end)) for end in ends]
    context = default_matrix.fit_to_run(args, context, releases, wants_cuda)
    if args.matrix or args.cell:
        return context, run_spec.one_cell(args)
    cuda, cpu = run_spec.matrix_from(args).cells
    return context, cuda if compiles_cuda or (wants_cuda and not cuda.static_only) else cpu
