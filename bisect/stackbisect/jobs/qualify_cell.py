"""The trials of a qualification in one cell: both sides, the repeats, and the timings."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from statistics import median

import psutil

from stackbisect.jobs.bisect_reading import Patterns
from stackbisect.jobs.matrix import Checks
from stackbisect.jobs.setup import Setup
from stackbisect.jobs.workbench import Workbench
from stackbisect.observation import Device, Verdict
from stackbisect.probes.commands import Script, ShellCommand
from stackbisect.qualification.events import (
    BUILD,
    BaselineRead,
    CellChecked,
    Kind,
    QualificationPlanned,
    Sample,
    Scope,
    Timed,
)
from stackbisect.qualification.rows import yardstick
from stackbisect.qualification.samples import Side, by_check, sample_of
from stackbisect.qualification.timing import Finding, why_unlike
from stackbisect.record.journal import Journal
from stackbisect.report.matrix_events import Check
from stackbisect.wording import count

_MOST_BATCHES = 3
_SECONDS_TO_SEE_THE_LOAD = 0.1


class CellTrials:
    """How often a check is repeated is fixed once it has failed, and every run counts."""

    def __init__(
        self,
        setup: Setup,
        plan: QualificationPlanned,
        bench: Workbench,
        checks: Checks,
        patterns: Patterns,
        journal: Journal,
    ) -> None:
        self._setup, self._plan, self._bench = setup, plan, bench
        self._checks, self._patterns, self._journal = checks, patterns, journal
        self._cell, self._candidate = bench.stack.cell.id, plan.candidate.commit
        self._seen: dict[tuple[str, Check], list[Sample]] = defaultdict(list)
        self._elsewhere = False

    def run(self, scope: Scope, stored: BaselineRead | None, rebuildable: bool) -> None:
        """`rebuildable` is whether a stored run's revision and environment are both at hand."""
        baseline = self._plan.baseline.commit
        live = self._plan.baseline.kind is not Kind.RUN and not scope.no_baseline
        checks = [check for check in self._checks if check != BUILD]
        built = []
        # The candidate goes first, so that its signatures are those that a stored run would have.
        for commit in filter(self._builds, [self._candidate, *[baseline] * live]):
            built.append(commit)
            self._round(commit, checks)
            self._tell(commit, checks)
        before = by_check(stored.samples if stored else ())
        self._repeat(built, [check for check in checks if self._has_failed(check, built, before)])
        timed = [check for check in checks if self._has_figure(self._candidate, check)]
        paired = [check for check in timed if live and self._has_figure(baseline, check)]
        alone = self._time_alone([check for check in timed if check not in paired])
        if stored and rebuildable and not stored.unlike:
            doubted = [it.check for it in alone if self._is_in_doubt(it, before.get(it.check))]
            paired = doubted if doubted and self._builds(baseline) else []
        self._time_in_pairs(paired)
        self._journal.append(CellChecked(self._cell))

    def _builds(self, commit: str) -> bool:
        if BUILD not in self._checks:
            return True
        last = self._round(commit, [BUILD])[BUILD]
        for _ in range(self._plan.rules.repeats - 1 if last.observation.verdict.is_failure else 0):
            self._bench.forget(commit)
            last = self._round(commit, [BUILD])[BUILD]
        if last.observation.verdict is not Verdict.PASS:
            label = self._setup.source.label(commit)
            self._setup.progress.say(f"  {label}  {last.observation.summary}")
        return last.observation.verdict is Verdict.PASS

    def _round(self, commit: str, checks: Sequence[Check]) -> dict[Check, Sample]:
        """Each check once. Those of the suite share their launches."""
        samples = {}
        for number, check in enumerate(checks):
            along = [self._checks[it] for it in checks[number:] if it.device is check.device]
            own = check.probe in (ShellCommand.name, Script.name)
            reading = (self._patterns if own else Patterns()).read
            device = check.device or Device.CPU
            trial = self._bench.trial(commit, self._checks[check], device, reading, along=along)
            self._elsewhere |= any(node.name for node in trial.nodes)
            samples[check] = sample_of(trial, self._setup.host)
            self._seen[commit, check].append(samples[check])
        return samples

    def _repeat(self, commits: Sequence[str], checks: Sequence[Check]) -> None:
        more = self._plan.rules.repeats - 1
        if checks and more:
            what = count(len(checks), "check")
            self._setup.progress.say(f"  repeating {what} that failed, {count(more, 'more time')}")
        for commit, _ in product(commits, range(more)):
            self._round(commit, [check for check in checks if self._side(commit, check).runs])

    def _time_alone(self, checks: Sequence[Check]) -> list[Timed]:
        """Also where there is nothing to compare with, since this run may be the next baseline."""
        loads = []
        self._announce(checks)
        for _ in range(self._plan.rules.timings if checks else 0):
            loads.append(0 if self._elsewhere else psutil.cpu_percent(_SECONDS_TO_SEE_THE_LOAD))
            self._round(self._candidate, checks)
        timed = []
        for check in checks:
            warm = self._side(self._candidate, check).passes[1:]
            figures = tuple(figure for it in warm if (figure := it.observation.metric) is not None)
            timed.append(Timed(self._cell, check, figures, busy=median(loads) / 100))
            self._journal.append(timed[-1])
        return timed

    def _time_in_pairs(self, checks: Sequence[Check]) -> None:
        """Further batches are taken only while a slowdown is neither shown nor ruled out."""
        timed = {check: Timed(self._cell, check, ()) for check in checks}
        order = [self._plan.baseline.commit, self._candidate]
        for _ in range(_MOST_BATCHES):
            self._announce(checks)
            for _ in range(self._plan.rules.timings if checks else 0):
                order.reverse()  # So that going first favours neither.
                seen = {commit: self._round(commit, checks) for commit in order}
                new, old = seen[self._candidate], seen[self._plan.baseline.commit]
                timed |= {it: _with_pair(timed[it], new[it], old[it]) for it in checks}
            checks = [check for check in checks if self._needs_more(timed[check])]
        for each in timed.values():
            self._journal.append(each)

    def _needs_more(self, timed: Timed) -> bool:
        stick = yardstick(self._plan, timed.check)
        return not stick.is_settled(stick.in_pairs(timed.candidate, timed.baseline))

    def _is_in_doubt(self, timed: Timed, before: Side | None) -> bool:
        now = self._side(self._candidate, timed.check)
        if before is None or not before.passes or why_unlike(now, before):
            return False
        found = yardstick(self._plan, timed.check).judge(replace(timed, busy=0), now, before)
        return found.finding is not Finding.WITHIN

    def _has_failed(self, check: Check, commits: Sequence[str], stored: dict[Check, Side]) -> bool:
        sides = [stored.get(check), *(self._side(commit, check) for commit in commits)]
        return any(side.failures for side in sides if side)

    def _has_figure(self, commit: str, check: Check) -> bool:
        side = self._side(commit, check)
        return not side.failures and any(it.observation.metric is not None for it in side.passes)

    def _side(self, commit: str, check: Check) -> Side:
        seen = self._seen[commit, check]
        return Side(tuple(seen)) if seen else Side.absent(check, "")

    def _tell(self, commit: str, checks: Sequence[Check]) -> None:
        verdicts = [self._seen[commit, check][0].observation.verdict for check in checks]
        tally = ", ".join(f"{verdicts.count(it)} {it}" for it in Verdict if it in verdicts)
        self._setup.progress.say(f"  {self._setup.source.label(commit)}  {tally or 'builds'}")

    def _announce(self, timed: Sequence[Check]) -> None:
        if timed:
            times = count(self._plan.rules.timings, "time")
            self._setup.progress.say(f"  timing {count(len(timed), 'check')}, {times}")


def _with_pair(timed: Timed, new: Sample, old: Sample) -> Timed:
    after, before = new.observation.metric, old.observation.metric
    if after is None or before is None or new.hardware != old.hardware:
        return timed
    return replace(timed, candidate=(*timed.candidate, after), baseline=(*timed.baseline, before))
