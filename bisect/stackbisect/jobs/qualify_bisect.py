"""Bisects each group of new failures once, in a run directory inside the qualification's."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from stackbisect.errors import StackbisectError, UsageError
from stackbisect.jobs import bisect
from stackbisect.jobs.bisect_reading import Patterns
from stackbisect.jobs.finding import Finding
from stackbisect.jobs.qualify_plan import Request, probes_to_run
from stackbisect.jobs.setup import Setup
from stackbisect.observation import Device
from stackbisect.qualification.classes import Entry, Status
from stackbisect.qualification.events import Culprit, GroupSearched, Kind
from stackbisect.qualification.rows import Row
from stackbisect.qualification.verdict import Group, Qualification
from stackbisect.record.clock import Part
from stackbisect.record.directory import RunDirectory, holds_run, saved_run
from stackbisect.report.bisection import Bisection, read_bisection
from stackbisect.report.links import read_links
from stackbisect.search.model import History, Options, Outcome
from stackbisect.sources.history import read_history

_OF_THE_STACK = "the stack or the host is the cause, which `stackbisect triage` looks into"


def bisect_groups(
    setup: Setup,
    request: Request,
    found: Qualification,
    run: RunDirectory,
    options: Options,
    then: Callable[[Finding], None],
) -> None:
    """Whatever goes wrong in a bisection is noted, and changes no verdict."""
    rows = {row.cell: row for row in found.rows}
    for number, group in enumerate(found.groups, 1):
        entry = cheapest(group, rows)
        noted = GroupSearched(group.signature, entry.case.cell, entry.case.check, "")
        out = run.path / "bisections" / str(number)
        try:
            history = _history(setup, request, entry)
            setup.progress.say(f"\nbisection {number} of {len(found.groups)}: {group.signature}")
            asked = _request(setup, request, entry, history, options, out)
            with run.clock.spending(Part.BISECTIONS):
                search = bisect.bisect(_pinned(setup, rows[entry.case.cell]), asked, then)
            noted = _with_answer(noted, search, request)
        except StackbisectError as error:
            noted = replace(noted, headline=f"Not bisected. {error.cause}")
        except KeyboardInterrupt:
            noted = replace(noted, headline="The bisection was interrupted.")
            if holds_run(out) and (search := read_bisection(saved_run(out))).conclusion:
                noted = _with_answer(noted, search, request)
            raise
        finally:
            run.journal.append(
                replace(noted, directory=run.relative(out) if holds_run(out) else None)
            )


def cheapest(group: Group, rows: Mapping[str, Row]) -> Entry:
    """A search needs a good end, and a flaky check many runs. Then GPUs cost money, and CUDA
    takes long to compile. A cached build says nothing of its time, so only the check's counts."""

    def cost(entry: Entry) -> tuple[float, ...]:
        case = entry.case
        on_gpus, cuda = case.check.device is Device.GPU, rows[case.cell].scope.cuda
        return (not case.baseline.passes, entry.is_flaky, on_gpus, cuda, entry.sample.seconds)

    return min(group.entries, key=cost)


def _history(setup: Setup, request: Request, entry: Entry) -> History:
    old, new = request.baseline.commit, request.candidate.commit
    if Kind.WHEEL in (request.candidate.kind, request.baseline.kind):
        raise _obstacle("A wheel has no history.")
    if not entry.case.baseline.passes:
        raise _obstacle("The baseline does not pass this check, so there is no good end.")
    if old == new:
        raise _obstacle(f"The stored run is of the same revision: {_OF_THE_STACK}.")
    if request.stored and not request.stored.commit_in(setup.source):
        raise _obstacle(f"{setup.source.description} lacks {request.baseline.label}.")
    if setup.source.mirror.is_ancestor(new, old):
        raise _obstacle("The candidate is older than the baseline.")
    try:
        setup.source.origin.connect(old, new)
    except ValueError:
        raise _obstacle(f"The candidate is not among {setup.source.description}.") from None
    return read_history(setup.source.mirror, old, new)


def _obstacle(cause: str) -> UsageError:
    return UsageError(cause[0].upper() + cause[1:], "")


def _request(
    setup: Setup, request: Request, entry: Entry, history: History, options: Options, out: Path
) -> bisect.Request:
    check, slower = entry.case.check, entry.status is Status.SLOWER
    cell = next(cell for cell in request.matrix.cells if cell.id == entry.case.cell)
    probes = [it for it in probes_to_run(request, setup) if it.name == check.probe]
    patterns = request.patterns if slower and not probes[0].traits.in_suite else Patterns()
    options = replace(options, by_metric=slower)
    return bisect.Request(history, cell, probes, options, patterns, out, device=check.device)


def _pinned(setup: Setup, row: Row) -> Setup:
    """In the very environment where the failure was seen."""
    if row.environment is None:
        raise _obstacle("The cell has no environment.")
    return replace(setup, locks={row.cell: row.environment.lock})


def _with_answer(noted: GroupSearched, search: Bisection, request: Request) -> GroupSearched:
    def named(commit: str, confidence: float) -> Culprit:
        if request.candidate.kind is Kind.WORKING_TREE and commit == request.candidate.commit:
            return Culprit(commit, "the uncommitted change", "", confidence)
        return Culprit(commit, search.label(commit), search.commits[commit].subject, confidence)

    culprits = tuple(
        named(it.commit, it.confidence)
        for it in (search.conclusion.culprits if search.conclusion else ())
    )
    headline = f"{search.headline}." if culprits else f"{search.headline}. {search.reason}"
    if request.stored and search.outcome is Outcome.NO_REGRESSION:
        headline = f"{request.baseline.label} now fails in the same way: {_OF_THE_STACK}."
    # Lines that were not narrowed to the end would read as guilty, without their page's caveats.
    accounts = search.explanation.accounts if search.explanation else ()
    lines = tuple(line for it in accounts if it.narrowed.minimal for line in it.lines)
    links = read_links(saved_run(search.directory).journal)
    answer = replace(noted, headline=headline, outcome=search.outcome, culprits=culprits)
    return replace(answer, lines=lines, links=links)
