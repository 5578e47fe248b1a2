"""Runs a qualification's trials in one cell: both sides, the repeats, and the timings."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import median

import psutil

from stackbisect.failures.extent import with_extent
from stackbisect.journal.events.matrix import Check
from stackbisect.journal.events.qualification import (
    BUILD,
    BaselineRead,
    CellChecked,
    Kind,
    QualificationPlanned,
    RegressionTested,
    Ruling,
    Sample,
    Scope,
    Timed,
)
from stackbisect.journal.journal import Journal
from stackbisect.model.errors import InfraError
from stackbisect.model.observation import Device, Observation, Verdict
from stackbisect.model.progress import Progress
from stackbisect.model.wording import count
from stackbisect.probes.training import NoReferenceError, Training, with_reference
from stackbisect.runner.context import RunContext
from stackbisect.runner.trials import TrialRunner
from stackbisect.search.failure.confirmation import Confirmation, Standing
from stackbisect.search.model import Options
from stackbisect.search.quantities import Better, better, better_by_words
from stackbisect.workflows.bisect.trials import Patterns
from stackbisect.workflows.matrix.run import Checks
from stackbisect.workflows.qualify.classes import Case, is_suspect, shows_the_regression
from stackbisect.workflows.qualify.samples import Side, by_check, figure_of, is_the_users, sample_of
from stackbisect.workflows.qualify.timing import Finding, why_unlike
from stackbisect.workflows.qualify.verdict import case_of, slowdown_test

_MOST_BATCHES = 3
_SECONDS_TO_SEE_THE_LOAD = 0.1
_QUIET_ROUNDS = 8  # A failure that stays away for so many rounds is not waited for.
_QUIET_BUILD_ROUNDS, _MOST_BUILD_ROUNDS = 2, 10
_RULINGS = {Standing.CONFIRMED: Ruling.CONFIRMED, Standing.REFUTED: Ruling.REFUTED}


class CellRuns:
    """Runs checks at either revision, and keeps what each run saw."""

    def __init__(
        self, context: RunContext, runner: TrialRunner, checks: Checks, patterns: Patterns
    ) -> None:
        self._context, self._runner, self._patterns = context, runner, patterns
        self.checks = checks
        self.ran_on_other_nodes = False
        self._seen: dict[tuple[str, Check], list[Sample]] = defaultdict(list)

    def once(self, commit: str, checks: Sequence[Check]) -> dict[Check, Sample]:
        """Runs each check once. The suite's checks share launches, and a build is made anew."""
        samples = {}
        for number, check in enumerate(checks):
            if check == BUILD and self._seen[commit, check]:
                self._runner.distrust(commit)
            along = [self.checks[it] for it in checks[number:] if it.device is check.device]
            patterns = self._patterns if is_the_users(check) else Patterns()
            device = check.device or Device.CPU
            trial = self._runner.trial(
                commit,
                self.checks[check],
                device,
                partial(_read, patterns),
                1,
                along,
                patterns.excerpting,
            )
            self.ran_on_other_nodes |= any(node.name for node in trial.nodes)
            samples[check] = sample_of(trial, self._context.host)
            self._seen[commit, check].append(samples[check])
        return samples

    def record_reference(self, check: Check, baseline: str | None) -> None:
        """Gives a check of `--train` the baseline's training as its reference, or else a reason not
        to run. `baseline` is None if it cannot be run."""
        probe, device = self.checks[check], check.device or Device.CPU
        assert isinstance(probe, Training)
        if baseline is None:
            why = "--train needs a baseline that can be built and run here"
            self.checks[check] = replace(probe, why_not=why)
            return
        try:
            run = partial(self._runner.trial, baseline, device=device)
            self.checks[check], _ = with_reference(probe, run)
        except (NoReferenceError, InfraError) as error:
            self.checks[check] = replace(probe, why_not=error.cause.rstrip("."))

    def side(self, commit: str, check: Check) -> Side:
        seen = self._seen[commit, check]
        return Side(tuple(seen)) if seen else Side.absent(check, "")

    def is_built(self, commit: str) -> bool:
        builds = self._seen[commit, BUILD]
        if BUILD not in self.checks:
            return True
        return bool(builds) and builds[-1].observation.verdict is Verdict.PASS

    def timed(self, cell: str, commit: str, check: Check) -> Timed:
        """Returns a `Timed` event with the check's unit and direction, and no figures yet.

        If the unit does not say which way is better, the words of `--metric` may.
        """
        measured = (it.observation for it in self.side(commit, check).passes)
        unit = next(it.unit for it in measured if it.metric is not None)
        pattern = self._patterns.metric if is_the_users(check) else None
        by_words = better_by_words(pattern.pattern) if pattern and not unit else None
        way = better(unit) or by_words
        is_a_rate = way is Better.HIGHER if way else None
        return Timed(cell, check, (), unit=unit, higher_is_better=is_a_rate)

    def say_tally(self, commit: str, checks: Sequence[Check]) -> None:
        """Prints one line with the verdicts of the revision's first runs."""
        verdicts = [self.side(commit, check).samples[0].observation.verdict for check in checks]
        tally = ", ".join(f"{verdicts.count(it)} {it}" for it in Verdict if it in verdicts)
        if not self.is_built(commit):
            tally = self._seen[commit, BUILD][-1].observation.summary
        self._context.progress.say(f"  {self._context.source.label(commit)}  {tally or 'builds'}")


class _RegressionTest:
    """Tests one check's suspected regression with fresh runs of both sides."""

    def __init__(self, case: Case, candidate: str, baseline: str) -> None:
        self._case, self._sides = case, (candidate, baseline)
        self.confirmation = Confirmation([candidate], [baseline], Options())

    def record(self, sample: Sample) -> None:
        run = Side((sample,))
        shows = bool(run.failures) and shows_the_regression(self._case, sample)
        self.confirmation.record(shows if run.runs else None)

    @property
    def ruling(self) -> Ruling | None:
        """The experiment's result, or None while it needs more runs.

        Runs are not spent on a failure that has gone: its check blocks a go all the same.
        """
        standing, now = self.confirmation.standing, self.confirmation.tallies[self._sides[0]]
        is_build = self._case.check == BUILD
        if standing is not Standing.OPEN:
            return _RULINGS.get(standing, Ruling.UNSETTLED)
        if not now.fails and now.passes >= (_QUIET_BUILD_ROUNDS if is_build else _QUIET_ROUNDS):
            return Ruling.REFUTED
        return Ruling.UNSETTLED if is_build and now.runs >= _MOST_BUILD_ROUNDS else None

    def event(self, ruling: Ruling) -> RegressionTested:
        tallies = (self.confirmation.tallies[it] for it in self._sides)
        now, before = ((int(it.fails), int(it.runs)) for it in tallies)
        return RegressionTested(self._case.cell, self._case.check, ruling, now, before)


class CellTrials:
    """Decides what to run in one cell. Every run counts toward a check's class."""

    def __init__(
        self,
        plan: QualificationPlanned,
        scope: Scope,
        runs: CellRuns,
        journal: Journal,
        progress: Progress,
    ) -> None:
        self._plan, self._scope, self._runs = plan, scope, runs
        self._journal, self._say = journal, progress.say
        self._candidate, self._baseline = plan.candidate.commit, plan.baseline.commit
        self._live = plan.baseline.kind is not Kind.RUN and not scope.no_baseline
        self._stored: dict[Check, Side] = {}
        self._rebuildable = False
        self._tested: dict[Check, RegressionTested] = {}

    def run(self, stored: BaselineRead | None, rebuildable: bool) -> None:
        """Runs all the cell's trials.

        `rebuildable` says that a stored baseline's revision and environment are both available.
        """
        self._stored, self._rebuildable = by_check(stored.samples if stored else ()), rebuildable
        builds = [check for check in self._runs.checks if check == BUILD]
        checks = [check for check in self._runs.checks if check != BUILD]
        # The candidate goes first, so that its signatures are those that a stored run would have.
        commits = [self._candidate, *[self._baseline] * self._live]
        for commit in commits:
            self._runs.once(commit, builds)
        self._settle(builds)
        for check in (it for it in checks if it.probe == Training.name):
            is_there = self._can_run_the_baseline([check])
            self._runs.record_reference(check, self._baseline if is_there else None)
        for commit in commits:
            self._runs.once(commit, checks if self._runs.is_built(commit) else [])
            self._runs.say_tally(commit, checks)
        self._settle(checks)
        self._time([it for it in checks if self._has_figure(self._candidate, it)], stored)
        self._settle(checks)  # A check may have failed while it was timed.
        self._journal.append(CellChecked(self._scope.cell.id))

    def _settle(self, checks: Sequence[Check]) -> None:
        """Tests each suspected regression, and repeats each check that has failed."""
        for round_number in itertools.count():
            suspects = [it for it in checks if is_suspect(self._case(it))]
            if suspects and self._can_run_the_baseline(checks):
                self._test(suspects)
                continue
            failed = [it for it in checks if self._has_failed(it)]
            commits = [self._candidate, *[self._baseline] * self._live]
            due = {it: [c for c in failed if self._needs_a_repeat(it, c)] for it in commits}
            if not any(due.values()):
                return
            for commit in commits[::-1] if round_number % 2 == 0 else commits:
                self._runs.once(commit, due[commit])

    def _test(self, suspects: Sequence[Check]) -> None:
        self._say(f"  {count(len(suspects), 'check')} may have regressed; rerunning both sides")
        sides = (self._candidate, self._baseline)
        tests = {check: _RegressionTest(self._case(check), *sides) for check in suspects}
        for commit in itertools.cycle(sides):
            due = [it for it, test in tests.items() if test.confirmation.next == commit]
            for check, sample in self._runs.once(commit, due).items():
                tests[check].record(sample)
                if ruling := tests[check].ruling:
                    self._tested[check] = tests.pop(check).event(ruling)
                    self._journal.append(self._tested[check])
            if not tests:
                return

    def _can_run_the_baseline(self, checks: Sequence[Check]) -> bool:
        """Returns whether the baseline can be run. A stored one is built when first needed."""
        if not (self._live or self._rebuildable):
            return False
        if BUILD in checks:
            return True
        if BUILD in self._runs.checks and not self._runs.side(self._baseline, BUILD).runs:
            self._runs.once(self._baseline, [BUILD])
        return self._runs.is_built(self._baseline)

    def _case(self, check: Check) -> Case:
        before = self._runs.side(self._baseline, check)
        if not self._live:
            before = self._stored.get(check) or Side.absent(check, "")
        now = self._runs.side(self._candidate, check)
        return case_of(self._plan, self._scope, check, now, before, self._tested.get(check))

    def _has_failed(self, check: Check) -> bool:
        case = self._case(check)
        return bool(case.candidate.failures or case.baseline.failures)

    def _needs_a_repeat(self, commit: str, check: Check) -> bool:
        side = self._runs.side(commit, check)
        return bool(side.runs) and len(side.samples) < self._plan.rules.repeats

    def _time(self, checks: Sequence[Check], stored: BaselineRead | None) -> None:
        paired = [it for it in checks if self._live and self._has_figure(self._baseline, it)]
        alone = self._time_alone([check for check in checks if check not in paired])
        if stored and not stored.unlike:
            doubted = [it.check for it in alone if self._is_in_doubt(it)]
            paired = doubted if doubted and self._can_run_the_baseline(doubted) else []
        self._time_in_pairs(paired)

    def _time_alone(self, checks: Sequence[Check]) -> list[Timed]:
        """Times the candidate alone, even with nothing to compare: it may be the next baseline."""
        loads = []
        self._announce(checks)
        for _ in range(self._plan.rules.timings if checks else 0):
            loads.append(psutil.cpu_percent(_SECONDS_TO_SEE_THE_LOAD) / 100)
            self._runs.once(self._candidate, checks)
        timed = []
        for check in checks:
            blank = self._blank(check)
            warm = self._runs.side(self._candidate, check).figures(blank.unit)[1:]
            unseen = self._runs.ran_on_other_nodes or check.device is Device.GPU
            timed.append(
                replace(blank, candidate=tuple(warm), busy=median(loads), load_unseen=unseen)
            )
            self._journal.append(timed[-1])
        return timed

    def _time_in_pairs(self, checks: Sequence[Check]) -> None:
        """Times both sides in pairs, with more batches until a slowdown is shown or ruled out."""
        timed = {check: self._blank(check) for check in checks}
        order = [self._baseline, self._candidate]
        for _ in range(_MOST_BATCHES):
            self._announce(checks)
            for _ in range(self._plan.rules.timings if checks else 0):
                order.reverse()  # So that going first favours neither.
                seen = {commit: self._runs.once(commit, checks) for commit in order}
                new, old = seen[self._candidate], seen[self._baseline]
                timed |= {it: _with_pair(timed[it], new[it], old[it]) for it in checks}
            checks = [check for check in checks if self._needs_more(timed[check])]
        for each in timed.values():
            self._journal.append(each)

    def _blank(self, check: Check) -> Timed:
        return self._runs.timed(self._scope.cell.id, self._candidate, check)

    def _needs_more(self, timed: Timed) -> bool:
        test = slowdown_test(self._plan, timed)
        return not test.is_settled(test.in_pairs(timed.candidate, timed.baseline))

    def _is_in_doubt(self, timed: Timed) -> bool:
        now, before = self._runs.side(self._candidate, timed.check), self._stored.get(timed.check)
        if before is None or not before.passes or why_unlike(now, before):
            return False
        found = slowdown_test(self._plan, timed).judge(timed, now, before)
        return found.finding is not Finding.WITHIN

    def _has_figure(self, commit: str, check: Check) -> bool:
        return any(
            it.observation.metric is not None for it in self._runs.side(commit, check).passes
        )

    def _announce(self, timed: Sequence[Check]) -> None:
        if timed:
            times = count(self._plan.rules.timings, "time")
            self._say(f"  timing {count(len(timed), 'check')}, {times}")


def _read(patterns: Patterns, observation: Observation, output: str) -> Observation:
    return with_extent(patterns.read(observation, output), output)


def _with_pair(timed: Timed, new: Sample, old: Sample) -> Timed:
    after, before = figure_of(new, timed.unit), figure_of(old, timed.unit)
    if after is None or before is None or new.hardware != old.hardware:
        return timed
    return replace(timed, candidate=(*timed.candidate, after), baseline=(*timed.baseline, before))
