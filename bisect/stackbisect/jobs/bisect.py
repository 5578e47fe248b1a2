"""The bisect job: check both ends, search, and record the conclusion."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stackbisect.config.cell import Cell
from stackbisect.jobs.bisect_ends import Ends, raise_if_machine_failed
from stackbisect.jobs.bisect_links import find_pull_requests, list_range
from stackbisect.jobs.bisect_loop import SearchLoop
from stackbisect.jobs.bisect_patches import allow_for_patches
from stackbisect.jobs.bisect_reading import Patterns
from stackbisect.jobs.bisect_shortcuts import (
    MisledError,
    allow_shortcuts,
    check_ends_soundly,
    drop_shortcuts,
)
from stackbisect.jobs.bisect_trials import Trials
from stackbisect.jobs.finding import Finding
from stackbisect.jobs.setup import Setup, recorded_run
from stackbisect.jobs.workbench import open_workbench
from stackbisect.observation import Device
from stackbisect.probes.base import Probe
from stackbisect.record.bisection import BisectionConcluded, BisectionPlanned
from stackbisect.record.directory import RunDirectory
from stackbisect.record.events import BuildEnded, TrialRan
from stackbisect.report.bisection import Bisection, read_bisection
from stackbisect.report.bisection_files import write_bisection_files
from stackbisect.search.model import Conclusion, Find, History, Options
from stackbisect.wording import count

_DESCRIBED_CANDIDATES = 50


@dataclass(frozen=True)
class Request:
    history: History
    cell: Cell
    probes: Sequence[Probe]
    options: Options
    patterns: Patterns
    out: Path | None = None
    rebuild: bool = False
    device: Device | None = None
    shortcuts: bool = True


def bisect(setup: Setup, request: Request, then: Callable[[Finding], None]) -> Bisection:
    """`then` is called once the conclusion is in the journal and the reports."""
    history, options = request.history, request.options
    with recorded_run("bisect", setup, request.out, write_bisection_files) as run:
        _announce(setup, request, run)
        with open_workbench(setup, request.cell, run) as bench:
            bench.rebuilds = request.rebuild
            trials = Trials(setup, bench, options, request.patterns, request.device)
            if request.shortcuts:
                allow_shortcuts(trials, history, request.probes)
            ends, conclusion = _search(setup, request, trials, run)
            bench.end_shortcuts()
            conclusion = _record(setup, run, history, ends, conclusion)
            write_bisection_files(run)
            then(Finding(setup, run, trials, history, options, ends, conclusion))
    return read_bisection(run)


def _search(
    setup: Setup, request: Request, trials: Trials, run: RunDirectory
) -> tuple[Ends, Conclusion]:
    history, options = request.history, request.options
    order = [history.old, history.new][:: -1 if options.find is Find.FIX else 1]
    while True:
        ends = check_ends_soundly(setup, trials, request.probes, order, run)
        spent = sum(it.probe == ends.probe.name for it in run.journal.read(TrialRan)) - len(order)
        left = replace(options, max_runs=options.max_runs and max(options.max_runs - spent, 1))
        loop = SearchLoop(setup, trials, ends, history, left, run.memory, trials.bench.is_built)
        try:
            return ends, loop.conclude()
        except MisledError as error:
            label = setup.source.label(error.commit)
            drop_shortcuts(setup, trials, run, f"The plain build of {label} behaves otherwise")


def _record(
    setup: Setup, run: RunDirectory, history: History, ends: Ends, conclusion: Conclusion
) -> Conclusion:
    conclusion = allow_for_patches(
        conclusion,
        setup.patches,
        run.journal.read(BuildEnded),
        lambda commit: history.parents.get(commit, ()),
        ends.passing.commit,
    )
    searched = [trial for trial in run.journal.read(TrialRan) if trial.probe == ends.probe.name]
    raise_if_machine_failed(searched, [history.old, history.new])
    named = tuple(map(setup.source.mirror.describe, _named_commits(conclusion)))
    run.journal.append(find_pull_requests(setup.source, history, conclusion.culprits))
    run.journal.append(BisectionConcluded(conclusion, named))
    return conclusion


def _announce(setup: Setup, request: Request, run: RunDirectory) -> None:
    history, source = request.history, setup.source
    old, new = source.mirror.describe(history.old), source.mirror.describe(history.new)
    size = len(history.parents)
    run.journal.append(
        BisectionPlanned(
            setup.project.name, source.description, request.options.find, old, new, size
        )
    )
    run.journal.append(list_range(source, history))
    setup.progress.say(f"source: {source.description}")
    setup.progress.say(f"range: {old.label} to {new.label}, {count(size, 'revision')}")


def _named_commits(conclusion: Conclusion) -> list[str]:
    failures = filter(None, [conclusion.failure, *conclusion.adjacent_failures])
    named = [
        *(culprit.commit for culprit in conclusion.culprits),
        *conclusion.candidates[:_DESCRIBED_CANDIDATES],
        *(failure.first_seen for failure in failures),
    ]
    return list(dict.fromkeys(named))
