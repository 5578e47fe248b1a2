"""The bisect job: check both ends, search, and record the conclusion."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from stackbisect.config.cell import Cell
from stackbisect.jobs.bisect_ends import Ends, choose_probe, raise_if_machine_failed, refuse_useless
from stackbisect.jobs.bisect_reading import Patterns
from stackbisect.jobs.parallel import in_parallel
from stackbisect.jobs.setup import Setup, recorded_run
from stackbisect.jobs.workbench import Workbench, open_workbench
from stackbisect.observation import Device, Verdict
from stackbisect.probes.base import Probe
from stackbisect.probes.ranks import DEFAULT_RANKS
from stackbisect.record.bisection import BisectionConcluded, BisectionPlanned, ProbeChosen
from stackbisect.record.directory import RunDirectory
from stackbisect.record.events import TrialRan
from stackbisect.report.bisection import Bisection, read_bisection
from stackbisect.report.bisection_files import write_bisection_files
from stackbisect.search.engine import Search
from stackbisect.search.model import Conclusion, Find, History, Options, Step, Trial
from stackbisect.wording import count

_DESCRIBED_CANDIDATES = 50
_CACHE_LOOKUPS = 256  # Each costs a call to git, which would add up on a long history.

# Builds can be flaky too. Where a failed one would be an answer, it has to fail again.
_BUILD_TRIES_AT_AN_END = 3
_BUILD_TRIES_WHEN_SOUGHT = 2


@dataclass(frozen=True)
class Request:
    history: History
    cell: Cell
    probes: Sequence[Probe]
    options: Options
    patterns: Patterns
    out: Path | None = None


def bisect(setup: Setup, request: Request) -> Bisection:
    with recorded_run("bisect", setup, request.out, write_bisection_files) as run:
        _announce(setup, request, run)
        with open_workbench(setup, request.cell, run) as bench:
            trials = _Trials(setup, request, bench)
            ends = _check_ends(trials, request, run, setup)
            conclusion = _search(trials, ends, request, setup)
        searched = [trial for trial in run.journal.read(TrialRan) if trial.probe == ends.probe.name]
        raise_if_machine_failed(searched, [request.history.old, request.history.new])
        named = tuple(map(setup.source.mirror.describe, _named_commits(conclusion)))
        run.journal.append(BisectionConcluded(conclusion, named))
    return read_bisection(run)


class _Trials:
    """Runs batches of trials, prints each, and remembers what they cost."""

    def __init__(self, setup: Setup, request: Request, bench: Workbench) -> None:
        self._progress, self._request, self.bench = setup.progress, request, bench
        enough_gpus = len(bench.gpus.uuids) >= (setup.ranks or DEFAULT_RANKS)
        self._device = Device.GPU if enough_gpus else Device.CPU
        self._any_gpu = Device.GPU if bench.gpus.uuids else Device.CPU
        self._charged: set[str] = set()
        self._shown: set[str] = set()
        self._build_seconds: list[float] = []
        self._run_seconds: list[float] = []
        self.timed = request.options.by_metric

    def run(self, probe: Probe, commits: Sequence[str], build_tries: int) -> list[TrialRan]:
        device = self._any_gpu if probe.traits.needs_checkout else self._device
        jobs = self._request.options.jobs

        def one(commit: str) -> TrialRan:
            trial = self.bench.trial(
                commit, probe, device, self._request.patterns.read, build_tries
            )
            self._show(trial)
            return trial

        if self.timed:  # Nothing else may use the machine while something is timed.
            in_parallel(lambda commit: self.bench.build(commit, build_tries), commits, jobs)
        return in_parallel(one, commits, 1 if self.timed else jobs)

    def _show(self, trial: TrialRan) -> None:
        heading = f"  {trial.label}  {trial.probe}: {trial.observation.verdict}"
        line = f"{heading}: {trial.observation.summary}"
        self._progress.say(f"{heading} again" if line in self._shown else line)
        self._shown.add(line)

    def meaning(self, trial: TrialRan) -> Trial:
        """A revision's build is charged to its first trial."""
        build = None if trial.commit in self._charged else self.bench.built(trial.commit)
        meant = self._request.patterns.meaning(trial, build)
        if build:
            self._charged.add(trial.commit)
        if meant.build_seconds is not None:
            self._build_seconds.append(meant.build_seconds)
        self._run_seconds.append(meant.run_seconds)
        return meant

    def seconds_left(self, step: Step) -> float:
        # The first build filled the compiler cache, so the latest ones are the better guide.
        build = median(self._build_seconds[1:][-3:] or self._build_seconds or [0])
        at_once = self._request.options.jobs
        return (step.builds_left * build + step.runs_left * median(self._run_seconds)) / at_once


def _announce(setup: Setup, request: Request, run: RunDirectory) -> None:
    history, source = request.history, setup.source
    old, new = source.mirror.describe(history.old), source.mirror.describe(history.new)
    size = len(history.parents)
    run.journal.append(
        BisectionPlanned(
            setup.project.name, source.description, request.options.find, old, new, size
        )
    )
    setup.progress.say(f"source: {source.description}")
    setup.progress.say(f"range: {old.label} to {new.label}, {count(size, 'revision')}")


def _check_ends(trials: _Trials, request: Request, run: RunDirectory, setup: Setup) -> Ends:
    history = request.history
    order = [history.old, history.new]
    if request.options.find is Find.FIX:
        order.reverse()
    setup.progress.say("checking both ends")
    suite: list[Ends] = []
    for probe in request.probes:
        suite.append(Ends(probe, *trials.run(probe, order, _BUILD_TRIES_AT_AN_END)))
        if any(build and build.failure for build in map(trials.bench.built, order)):
            break  # A failed build fails every probe alike.
    chosen = choose_probe(suite)
    refuse_useless(chosen)
    others = [ends.probe.name for ends in suite if ends.differ and ends is not chosen]
    run.journal.append(ProbeChosen(chosen.probe.name, tuple(others)))
    if len(suite) > 1:
        also = f"; the ends also differ in {', '.join(others)}" if others else ""
        setup.progress.say(f"searching with {chosen.probe.name}{also}")
    return chosen


def _search(trials: _Trials, ends: Ends, request: Request, setup: Setup) -> Conclusion:
    first = [trials.meaning(trial) for trial in (ends.passing, ends.failing)]
    trials.timed |= all(trial.metric is not None for trial in first)
    commits = request.history.parents
    cached = filter(
        trials.bench.builder.is_built, commits if len(commits) <= _CACHE_LOOKUPS else ()
    )
    search = Search(request.history, replace(request.options, by_metric=trials.timed), cached)
    for trial in first:
        search.record(trial)
    sought = ends.failing.observation.verdict is Verdict.BUILD_FAILED
    build_tries = _BUILD_TRIES_WHEN_SOUGHT if sought else 1
    heading = ""
    while isinstance(step := search.decide(time.monotonic() - setup.started), Step):
        setup.progress.expect(trials.seconds_left(step))
        if heading != (heading := f"{step.purpose} ({count(step.suspects_left, 'suspect')} left)"):
            setup.progress.say(heading)
        for ran in trials.run(ends.probe, step.commits, build_tries):
            search.record(trials.meaning(ran))
    return step


def _named_commits(conclusion: Conclusion) -> list[str]:
    failures = filter(None, [conclusion.failure, *conclusion.adjacent_failures])
    named = [
        *(culprit.commit for culprit in conclusion.culprits),
        *conclusion.candidates[:_DESCRIBED_CANDIDATES],
        *(failure.first_seen for failure in failures),
    ]
    return list(dict.fromkeys(named))
