"""`stackbisect compare A B`, which tells the kind of its sides and compares them as that kind."""

import argparse
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from stackbisect.cli import answer, nodes, options, own_python, run_spec, search_flags
from stackbisect.cli.answer import conclude, conclude_logs, print_sides
from stackbisect.cli.terminal import Terminal
from stackbisect.config.cell import Cell
from stackbisect.config.cell_id import ids_meant
from stackbisect.config.project import Project
from stackbisect.journal.directory import check_usable, holds_run, read_locks
from stackbisect.journal.events.bisection import BARE_PROJECT
from stackbisect.journal.events.environment import SidesListed
from stackbisect.model.errors import ExitCode, UsageError, suggest
from stackbisect.probes.base import Probe
from stackbisect.report.result import RESULT
from stackbisect.runner.context import RunContext
from stackbisect.runtimes.host import host_cell
from stackbisect.system.pipes import looking_into
from stackbisect.workflows.bisect.trials import Patterns
from stackbisect.workflows.environment.compare import CompareRequest, compare
from stackbisect.workflows.environment.experiment import Method
from stackbisect.workflows.environment.listings import (
    TwoListings,
    compared_listings,
    is_a_listing,
    may_be_a_listing,
)
from stackbisect.workflows.environment.sides import (
    Sides,
    record_listing,
    two_cells,
    two_images,
    two_results,
)
from stackbisect.workflows.environment.variants import ABSENT
from stackbisect.workflows.job_logs.run import compare_logs
from stackbisect.workflows.job_logs.stream import is_job_log
from stackbisect.workflows.nodes.outliers import compare_many

_IMAGE_PREFIX = "docker://"
_SIDES = (
    "a freeze, lock or conda file, collect_env's output, a venv or conda prefix; an image as "
    "NAME:TAG; a cell's ID; a job's log; or a probe result"
)
_PYTHON = (
    "for files of packages: a Python or environment to lay them over, or a version such as 3.10"
)


@dataclass(frozen=True)
class _Kind:
    """What a side can be. `run` compares sides of this kind: two, or more if it takes `many`.
    A kind that is not `runnable` is only read, and takes no check."""

    noun: str
    run: Callable[[argparse.Namespace, Sequence[str], Terminal], ExitCode]
    runnable: bool = False
    many: bool = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("a", metavar="A", help=_SIDES)
    add("others", metavar="B", nargs="+", help="another of the same kind")
    add("--list", action="store_true", help="list the differences, and run nothing")
    add("--at", metavar="REVISION", help=f"{search_flags.AT_HELP}, as is the default for images")
    add("--python", metavar="PATH", help=_PYTHON)
    add("--rebuild", action="store_true", help="share no build between environments")
    search_flags.add_check_flags(parser, "a probe that tells the two apart")
    search_flags.add_search_flags(parser)
    answer.add_flags(parser)
    options.add_project_flags(parser)
    options.add_runtime_flags(parser)
    options.add_run_flags(parser)


def run(args: argparse.Namespace, terminal: Terminal) -> ExitCode:
    names = [args.a, *args.others]
    if vars(args).get("resumes") and compared_listings(args.out):  # The files may be gone.
        return _run(args, names, [_LISTING] * len(names), terminal)
    with _starts_of_pipes(names) as starts:
        return _run(args, names, _kinds(args, names, starts), terminal)


def _run(
    args: argparse.Namespace, names: Sequence[str], kinds: Sequence[_Kind], terminal: Terminal
) -> ExitCode:
    kind, *others = kinds
    for name, other in zip(args.others, others, strict=True):
        if other != kind:
            raise UsageError(
                f"{args.a} is {kind.noun}, and {name} is {other.noun}.",
                "Name two of a kind. `stackbisect probe` saves a result of any stack.",
            )
    if args.others[1:] and not kind.many:
        raise UsageError(f"{len(names)} sides were given, and each is {kind.noun}.", "Name two.")
    if args.python is not None and kind != _LISTING:
        raise UsageError(f"{args.a} is {kind.noun}, which takes no --python.", "Leave it out.")
    _check_out(args, [] if kind in (_CELL, _IMAGE) else names)
    if not kind.runnable and _has_check(args):
        raise UsageError(
            f"{args.a} is {kind.noun}, which cannot be run.", "Leave out the check's flags."
        )
    return kind.run(args, names, terminal)


def _results(args: argparse.Namespace, names: Sequence[str], terminal: Terminal) -> ExitCode:
    if names[2:]:
        ranked = compare_many([*map(Path, names)], args.command_line, args.out, terminal)
        return nodes.conclude(*ranked, terminal)
    return _list(args, two_results([*map(Path, names)]), terminal)


def _logs(args: argparse.Namespace, names: Sequence[str], terminal: Terminal) -> ExitCode:
    good, bad = map(Path, names)
    return conclude_logs(compare_logs(good, bad, args.command_line, args.out, terminal), terminal)


def _cells(args: argparse.Namespace, names: Sequence[str], terminal: Terminal) -> ExitCode:
    def sides(project: Project) -> Sides:
        cells = [_cell(args, name) for name in names]
        locks = read_locks(args.lock) if args.lock else {}
        return two_cells(cells, project, run_spec.runtimes_from(args), locks, terminal)

    return _narrow(args, sides, terminal, in_cells=True)


def _images(args: argparse.Namespace, names: Sequence[str], terminal: Terminal) -> ExitCode:
    def sides(_: Project) -> Sides:
        if args.runtime in ("conda", "host") or args.lock:
            raise UsageError(
                "Images are run as they are, by Docker.", "Leave out --runtime and --lock."
            )
        images = [name.removeprefix(_IMAGE_PREFIX) for name in names]
        return two_images(images, run_spec.runtime_options(args), terminal)

    if not (args.at or args.project or args.repo):
        args.at = ABSENT
    return _narrow(args, sides, terminal, in_cells=False)


def _listings(args: argparse.Namespace, names: Sequence[str], terminal: Terminal) -> ExitCode:
    if flag := own_python.flag_for_a_cell(args):
        cause = f"{flag} is for cells, and listed packages are laid over a Python of this machine."
        raise UsageError(cause, "Leave it out.")
    listings = TwoListings(names, args.python, args.out if vars(args).get("resumes") else None)
    if args.list or not _has_check(args):
        return _list(args, listings.listed, terminal)
    if args.script and not listings.may_have_torch:
        _as_plain_script(args)
    is_theirs = args.run and not args.project
    named = Project(name=BARE_PROJECT, repository=".") if is_theirs else run_spec.project_from(args)
    project = own_python.project_from(args, named)
    args.at = args.at or ("HEAD" if is_theirs and project is named else None)
    probes, patterns = search_flags.probes_from(args, project), search_flags.patterns_from(args)
    run_spec.require_something_to_check(probes, project)
    context = run_spec.context_from(args, terminal, project)
    if context.spec.resumes and (changed := listings.why_not_resume(args.out)):
        context = own_python.not_resuming(args, context, changed)
    sides = listings.sides(host_cell(context.host, bool(context.spec.gpus)), terminal)
    return _compare(args, context, sides, probes, patterns, terminal)


def _as_plain_script(args: argparse.Namespace) -> None:
    """Has Python itself run the script, since every launcher of ranks needs torch."""
    if args.script.is_file() and not (args.ranks or args.project or args.repo or args.at):
        file = args.script.resolve()
        named = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
        args.script, args.run, args.at = None, shlex.join(["python", str(named)]), ABSENT


_CELL = _Kind("a cell", _cells, runnable=True)
_IMAGE = _Kind("an image", _images, runnable=True)
_LOG = _Kind("a job's log", _logs)
_LISTING = _Kind("a listing or an environment", _listings, runnable=True)
_RESULT = _Kind("a saved result", _results, many=True)
_PATHS: Sequence[tuple[Callable[[Path], bool], _Kind]] = (
    (is_job_log, _LOG),
    (may_be_a_listing, _LISTING),
)
"""The kinds of path, each after its test. The first that holds counts, and else `_RESULT`."""


@contextmanager
def _starts_of_pipes(names: Sequence[str]) -> Iterator[dict[str, Path]]:
    """Yields a file with the start of each side that is a pipe."""
    pipes = [it for it in dict.fromkeys(names) if os.path.exists(it) and Path(it).is_fifo()]  # noqa: PTH110
    with ExitStack() as stack:
        starts = {it: Path(stack.enter_context(TemporaryDirectory()), "start") for it in pipes}
        for name, start in starts.items():
            stack.enter_context(looking_into(Path(name), start))
        yield starts


def _kinds(args: argparse.Namespace, names: Sequence[str], starts: dict[str, Path]) -> list[_Kind]:
    """Returns each side's kind. A log without NCCL's lines is known by its name, which a pipe
    lacks. So a pipe of no other kind is a log, unless the rest of the command asks for listings."""
    kinds = {it: _kind(args, str(starts.get(it, it))) for it in names}
    unsure = {it for it in starts if kinds[it] == _LISTING and not is_a_listing(starts[it])}
    sure = [kind for it, kind in kinds.items() if it not in unsure]
    if _LISTING not in sure and not (args.list or _has_check(args)):
        kinds |= dict.fromkeys(unsure, _LOG)
    return [kinds[it] for it in names]


def _kind(args: argparse.Namespace, name: str) -> _Kind:
    if name.startswith(_IMAGE_PREFIX):
        return _IMAGE
    matrix = run_spec.matrix_from(args)
    ids = [*(cell.id for cell in matrix.cells), *(dropped.id for dropped in matrix.dropped)]
    # os.path answers False where Path raises, as for a name that is too long.
    if os.path.exists(name) and name not in ids:  # noqa: PTH110
        return _kind_of_path(Path(name))
    if ids_meant(name, ids, matrix.cells):
        return _CELL
    if ":" in name:
        return _IMAGE
    raise UsageError(
        f"{name!r} is no file, no cell of {matrix.path}, and no image with a tag.",
        f"{suggest(name, ids)} Write an image as NAME:TAG or {_IMAGE_PREFIX}NAME.",
    )


def _kind_of_path(path: Path) -> _Kind:
    kind = next((kind for holds, kind in _PATHS if holds(path)), _RESULT)
    if kind == _RESULT and path.is_dir() and not (holds_run(path) or (path / RESULT).exists()):
        raise UsageError(
            f"{path} is a directory that holds no environment, no job's logs and no run.",
            "Name a file in it, such as its lock file, or its venv.",
        )
    return kind


def _check_out(args: argparse.Namespace, read: Sequence[str]) -> None:
    if args.out:
        if any(Path(it).resolve().is_relative_to(args.out.resolve()) for it in read):
            raise UsageError(f"{args.out} holds a file that is to be read.", "Give another --out.")
        check_usable(args.out)


def _has_check(args: argparse.Namespace) -> bool:
    return bool(args.probe or args.script or args.train or args.run)


def _narrow(
    args: argparse.Namespace,
    two_sides: Callable[[Project], Sides],
    terminal: Terminal,
    *,
    in_cells: bool,
) -> ExitCode:
    project = search_flags.project_at(args, run_spec.project_from(args), in_cells)
    probes, patterns = search_flags.probes_from(args, project), search_flags.patterns_from(args)
    run_spec.require_something_to_check(probes, project)
    sides = two_sides(project)
    if args.list:
        return _list(args, sides.listing, terminal)
    context = run_spec.context_from(args, terminal, project)
    return _compare(args, context, sides, probes, patterns, terminal)


def _compare(
    args: argparse.Namespace,
    context: RunContext,
    sides: Sides,
    probes: Sequence[Probe],
    patterns: Patterns,
    terminal: Terminal,
) -> ExitCode:
    context = replace(context, runtimes=(sides.runtime,))
    method = Method(search_flags.options_from(args), patterns, args.rebuild)
    then = None if args.no_explain else answer.follow_up_release(args, terminal)
    request = CompareRequest(sides, context.source.resolve(args.at), probes, method, args.out, then)
    return conclude(compare(context, request, lambda it: print_sides(it, terminal)), terminal)


def _cell(args: argparse.Namespace, name: str) -> Cell:
    cells = run_spec.matrix_from(args).select([name])
    if len(cells) > 1:
        names = ", ".join(cell.id for cell in cells[:5])
        raise UsageError(f"{name} matches {len(cells)} cells.", f"Name one: {names}.")
    return cells[0]


def _list(args: argparse.Namespace, listing: SidesListed, terminal: Terminal) -> ExitCode:
    print_sides(listing, terminal)
    return conclude(record_listing(listing, args.command_line, args.out, terminal), terminal)
