"""`stackbisect qualify CANDIDATE --baseline REVISION` checks all its input before a build.

It prints what needs attention, what was covered, and last the verdict.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from stackbisect.cli import answer, default_matrix, options, run_spec
from stackbisect.cli.options import PROBE_HELP, add_shard_flag
from stackbisect.cli.search_flags import patterns_from
from stackbisect.cli.terminal import Terminal
from stackbisect.config.matrix import Matrix
from stackbisect.config.project import Project
from stackbisect.journal.directory import check_usable, holds_run
from stackbisect.journal.events.qualification import GroupSearched
from stackbisect.model.errors import ExitCode, UsageError
from stackbisect.model.observation import Device
from stackbisect.model.wording import percent
from stackbisect.probes.base import Probe
from stackbisect.probes.commands import BuildAlone
from stackbisect.report.result import PAGE, RESULT
from stackbisect.search.model import Options
from stackbisect.system.text import printable
from stackbisect.workflows.matrix.plan import check_probe_names
from stackbisect.workflows.qualify import wording
from stackbisect.workflows.qualify.baseline import StoredRun, read_stored
from stackbisect.workflows.qualify.classes import Entry, Status
from stackbisect.workflows.qualify.plan import Request, can_run, required_probes
from stackbisect.workflows.qualify.result import build_result
from stackbisect.workflows.qualify.run import Bisecting, qualify
from stackbisect.workflows.qualify.subjects import (
    find_subject,
    release_of,
    with_labels,
    working_tree_named,
)
from stackbisect.workflows.qualify.verdict import Outcome, Qualification
from stackbisect.workflows.qualify.view import word_of

_MOST_ITEMS = 20
_MOST_LINES = 8
_STYLES = {Outcome.GO: "bold green", Outcome.NO_GO: "bold red", Outcome.INCOMPLETE: "bold yellow"}
_LISTED = (Status.NOT_RUN, Status.UNDECIDED, Status.KNOWN_FAILURE, Status.SLOWER, Status.FIXED)
_WITHOUT_GPUS = (
    "For a go that does not rest on the GPU checks, add a [[policy.optional]] table with "
    'device = "gpu" to the matrix file.'
)


def print_qualification(found: Qualification, run: Path, terminal: Terminal) -> None:
    notes = [*found.objections, *(f"warning: {it}" for it in wording.warnings(found))]
    if _waits_for_gpus(found):
        notes.append(_WITHOUT_GPUS)
    sections = [_cells(found), _groups(found, run), _others(found), _covers(found), notes]
    for lines in filter(None, map(list, sections)):
        terminal.say("\n".join(["", *lines]))
    verdict = printable(f"\n{found.outcome}: {wording.headline(found)}")
    terminal.console.print(verdict, style=_STYLES[found.outcome])
    terminal.say(f"against {found.plan.baseline.title}: {wording.tally(found.entries)}")
    terminal.say(f"report: {run / PAGE}")


def _waits_for_gpus(found: Qualification) -> bool:
    """Whether a go needs GPU checks, and none of them ran."""
    on_gpus = [it for it in found.entries if it.case.check.device is Device.GPU]
    return any(it.blocks for it in on_gpus) and not any(it.case.candidate.runs for it in on_gpus)


def _cells(found: Qualification) -> Iterator[str]:
    rows = sorted(found.rows, key=lambda row: not any(entry.blocks for entry in row.entries))
    for row in rows[:_MOST_ITEMS]:
        yield f"{row.cell}: {wording.tally(row.entries)}"
        if row.stored and (row.changes or row.stored.counterpart != row.cell):
            changes = ", ".join(row.changes) or "the same stack"
            yield f"  against {row.stored.counterpart}: {changes}"
    yield from _more(len(rows))
    if dropped := found.plan.dropped:
        yield f"dropped, and so not covered: {dropped[0].id} ({dropped[0].reason})"
        yield from _more(len(dropped), 1)


def _groups(found: Qualification, run: Path) -> Iterator[str]:
    for group in found.groups[:_MOST_ITEMS]:
        first = group.entries[0]
        yield f"{word_of(first)}: {'; '.join(wording.places(found, group.entries)[:_MOST_LINES])}"
        yield f"  {group.summary}".replace("\n", "\n  ")
        if first.status is Status.NEW_FAILURE:
            yield f"  it {first.case.candidate.tally}; {first.reason}"
        if group.search:
            yield from _search(group.search, run)
    yield from _more(len(found.groups))


def _search(search: GroupSearched, run: Path) -> Iterator[str]:
    for it in search.culprits:
        name = f"{it.label} {it.subject}".rstrip()
        yield f"  culprit: {name} (confidence {percent(it.confidence)})"
    for mark, text in search.first_lines.as_diff():
        yield f"      {mark} {text.strip()}" if mark in ("+", "-") else f"    {text}"
    if not search.culprits:
        yield f"  {search.headline}"
    if search.directory:
        yield f"  bisection: {run / search.directory / PAGE}"


def _others(found: Qualification) -> Iterator[str]:
    alike: dict[str, list[Entry]] = defaultdict(list)
    for status in _LISTED:
        for entry in found.entries:
            if entry.status is status and not (status is Status.SLOWER and entry.faulty):
                alike[word_of(entry)].append(entry)
    for word, entries in alike.items():
        yield f"{word}:"
        reasons = wording.by_reason(found, entries)
        for reason, places in list(reasons.items())[:_MOST_ITEMS]:
            yield f"  {'; '.join(places[:_MOST_LINES])}: {reason}".replace("\n", "\n    ")
        yield from _more(len(reasons))


def _covers(found: Qualification) -> Iterator[str]:
    if found.outcome is not Outcome.GO:
        return
    candidate = found.plan.candidate
    exact = f"sha256:{candidate.sha256}" if candidate.sha256 else f"commit {candidate.commit}"
    yield f"the go covers {candidate.label} ({exact}) in:"
    for it in found.covers[:_MOST_ITEMS]:
        yield f"  {it.cell}, on {'; '.join(it.hardware)}"
        yield f"    {it.lock.runtime} lock sha256:{it.lock_sha256}"
        if it.lock.image_digest:
            yield f"    image {it.lock.image_digest}"
    yield from _more(len(found.covers))


def _more(total: int, shown: int = _MOST_ITEMS) -> list[str]:
    return [f"  and {total - shown} more, in the report"] if total > shown else []


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("candidate", metavar="CANDIDATE", help="a revision, a checkout's path such as ., or a .whl")
    add(
        "--baseline",
        required=True,
        metavar="REVISION|RUN",
        help="any of those, or the directory of a matrix or a qualification",
    )
    add("--cell", action="append", default=[], metavar="GLOB", help="only these cells; repeatable")
    add_shard_flag(add)
    add = parser.add_argument_group("the checks (default: those the policy requires)").add_argument
    add("--probe", action="append", default=[], metavar="NAME", help=PROBE_HELP)
    add("--script", type=Path, metavar="FILE", help="a Python script, run on each rank")
    options.add_training_flags(add, add)
    add("--run", metavar="CMD", help="a shell command that passes with exit status 0")
    add("--build", metavar="CMD", help="a shell command that builds the checkout")
    add("--metric", type=options.regex, metavar="REGEX", help="the timing in their output")
    add = parser.add_argument_group("each group of new failures").add_argument
    add("--no-bisect", action="store_true", help="give the verdict, and look for no culprit")
    add("--max-runs", type=options.whole_number, metavar="N", help="end its search after this many")
    answer.add_flags(parser)
    options.add_project_flags(parser)
    options.add_runtime_flags(parser)
    options.add_run_flags(parser)
    parser.set_defaults(expect=None)


def run(args: argparse.Namespace, terminal: Terminal) -> ExitCode:
    project = run_spec.project_or_repository(args)
    matrix = run_spec.matrix_or_host(args)
    probes, patterns = _probes(args, project, matrix), patterns_from(args)
    if not default_matrix.awaits_fitting(args):
        matrix.select(args.cell)
        matrix.for_project(project).select(args.cell)
    if args.out:
        check_usable(args.out)
    stored = _stored(args, project)
    if (tree := working_tree_named(args.candidate)) and not args.repo and args.source != "releases":
        args.repo = str(tree)
    context = run_spec.context_from(args, terminal, project)
    candidate = find_subject(args.candidate, context, args.out)
    baseline = stored.subject if stored else find_subject(args.baseline, context, args.out)
    if not stored and candidate.commit == baseline.commit:
        clean = ": the working tree has no uncommitted change" if tree else ""
        cause = f"The candidate and the baseline are both {baseline.label}{clean}."
        raise UsageError(cause, "Name another baseline. `stackbisect matrix` checks one revision.")
    releases = [release_of(it, context.source) for it in (candidate, baseline)]
    context = default_matrix.fit_to_run(args, context, releases[:1] if stored else releases)
    matrix = run_spec.matrix_or_host(args)
    matrix.select(args.cell)
    request = Request(matrix, candidate, baseline, stored, args.cell, probes, patterns)
    bisecting = Bisecting(Options(max_runs=args.max_runs), answer.follow_up(args, terminal))
    found = qualify(
        with_labels(context, candidate, baseline),
        request,
        args.shard,
        None if args.no_bisect else bisecting,
        args.out,
        partial(print_qualification, terminal=terminal),
    )
    return build_result(found).exit_code


def _probes(args: argparse.Namespace, project: Project, matrix: Matrix) -> list[Probe]:
    check_probe_names(matrix)
    required = list(filter(can_run, required_probes(matrix, project)))
    is_chosen = args.probe or args.script or args.steps or (args.run, args.train) != (None, None)
    probes = run_spec.chosen_probes(args, project) if is_chosen else required or [BuildAlone()]
    if not args.build:
        run_spec.require_something_to_check(probes, project)
    return probes


def _stored(args: argparse.Namespace, project: Project) -> StoredRun | None:
    path = Path(args.baseline).expanduser()
    path = path.parent if path.name in (RESULT, "journal.jsonl") else path
    if not (args.baseline and holds_run(path)):
        return None
    if args.out and args.out.resolve() == path.resolve():
        raise UsageError(f"{path} is both the baseline and --out.", "Give --out another directory.")
    resumed = getattr(args, "resumes", None)
    stored = read_stored(path, resumed.arguments if resumed else args.command_line.arguments)
    if stored.project != project.name:
        cause = f"{path} is a run of {stored.project}, and the project is {project.name}."
        raise UsageError(cause, "Give --project as that run had it.")
    return stored
