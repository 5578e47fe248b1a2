"""Classes one check of one cell, from what the candidate and the baseline did."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from stackbisect.observation import Observation, Obstacle, Verdict
from stackbisect.probes.exit_status import could_not_start
from stackbisect.qualification.events import PlannedWaiver, Rules, Sample
from stackbisect.qualification.samples import Side, signature_of
from stackbisect.qualification.timing import Finding, Timing
from stackbisect.report.matrix_events import Check, Expectation

_CHANCE_OF_A_WORSE_RATE = 0.01


class Status(StrEnum):
    """Those that most need a reader's attention come first."""

    NEW_FAILURE = "new-failure"
    SLOWER = "slower"
    NOT_RUN = "not-run"
    UNDECIDED = "undecided"
    KNOWN_FAILURE = "known-failure"
    FIXED = "fixed"
    PASSED = "passed"
    NOT_APPLICABLE = "not-applicable"

    @property
    def words(self) -> str:
        return self.replace("-", " ")

    @property
    def is_open(self) -> bool:
        """Whether the question that the check asks is still unanswered."""
        return self in (Status.NOT_RUN, Status.UNDECIDED)


@dataclass(frozen=True)
class Case:
    """All that bears on one check. `waivers` are those in force, and `expired` those no more.

    `named` is for a check that the policy requires by its whole name.
    """

    cell: str
    check: Check
    candidate: Side
    baseline: Side
    required: bool = True
    named: bool = False
    timing: Timing | None = None
    waivers: Sequence[PlannedWaiver] = ()
    expired: Sequence[PlannedWaiver] = ()
    expectations: Sequence[Expectation] = ()


@dataclass(frozen=True)
class Entry:
    """`faulty` is for what would stand in the way of a go, were the check required. `sample` is
    the candidate's run that the class rests on."""

    case: Case
    status: Status
    reason: str
    sample: Sample
    faulty: bool = False
    waivers: tuple[PlannedWaiver, ...] = ()

    @property
    def blocks(self) -> bool:
        return self.faulty and self.case.required

    @property
    def is_flaky(self) -> bool:
        return self.case.candidate.is_flaky or self.case.baseline.is_flaky

    @property
    def signature(self) -> str:
        slower = self.status is Status.SLOWER
        return f"slower: {self.case.check.title}" if slower else signature_of(self.sample)


def classify(case: Case, rules: Rules) -> Entry:
    if case.candidate.failures:
        return _failed(case, rules)
    return _passed(case, rules) if case.candidate.passes else _without_result(case)


def _without_result(case: Case) -> Entry:
    sample = case.candidate.shown
    reason = sample.observation.summary
    if case.baseline.runs:
        return Entry(case, Status.NOT_RUN, f"{reason}; the baseline ran it", sample, faulty=True)
    if sample.observation.obstacle is Obstacle.LACKING and not case.named:
        return Entry(case, Status.NOT_APPLICABLE, reason, sample)
    return Entry(case, Status.NOT_RUN, reason, sample, faulty=True)


def _failed(case: Case, rules: Rules) -> Entry:
    """Each way in which the candidate fails needs an excuse of its own."""
    failures = case.candidate.failures
    waived = [_waiver_for(it.observation, case.waivers) for it in failures]
    used = tuple(dict.fromkeys(filter(None, waived)))
    rest = [failure for failure, waiver in zip(failures, waived, strict=True) if not waiver]
    if not rest:
        return Entry(case, Status.KNOWN_FAILURE, _in_force(used), failures[0], waivers=used)
    for failure in rest:
        if novelty := _why_new(case, failure):
            reason = novelty + _lapsed(failure.observation, case)
            spoiled = case.baseline.shown.observation.verdict is Verdict.INFRA
            status = Status.UNDECIDED if spoiled else Status.NEW_FAILURE
            return Entry(case, status, reason, failure, True, used)
    if stuck := next((it for it in rest if _never_started(it.observation)), None):
        reason = f"the check cannot start: {stuck.observation.summary}"
        return Entry(case, Status.NOT_RUN, reason, stuck, True, used)
    expected = [_expectation(case, failure) for failure in rest]
    faulty = not (rules.allow_known_failures or all(expected))
    reason = f"expected: {expected[0]}" if all(expected) else "the baseline fails in the same way"
    reason += ", and the policy allows no known failures" * faulty
    reason += _lapsed(rest[0].observation, case)
    return Entry(case, Status.KNOWN_FAILURE, reason, rest[0], faulty, used)


def _why_new(case: Case, failure: Sample) -> str:
    """An expected failure has no last day, so it excuses nothing that the baseline got right."""
    before = case.baseline
    if signature_of(failure) in map(signature_of, before.failures):
        worse = _fails_more_often(case.candidate, before)
        return f"it fails more often: the baseline {before.tally}" if worse else ""
    if not before.passes and _expectation(case, failure):
        return ""
    if before.failures:
        return f"the baseline fails in another way: {before.shown.observation.summary}"
    if before.passes:
        return "the baseline passes"
    return f"nothing shows that it failed before: {before.shown.observation.summary}"


def _fails_more_often(candidate: Side, baseline: Side) -> bool:
    """Fisher's exact test, one-sided."""
    seen, failed = len(candidate.failures), len(candidate.failures) + len(baseline.failures)
    ways = sum(
        math.comb(candidate.runs, ours) * math.comb(baseline.runs, failed - ours)
        for ours in range(seen, failed + 1)
    )
    return ways / math.comb(candidate.runs + baseline.runs, failed) < _CHANCE_OF_A_WORSE_RATE


def _passed(case: Case, rules: Rules) -> Entry:
    before, timing = case.baseline, case.timing
    entry = Entry(case, Status.PASSED, "", case.candidate.shown)
    if before.is_flaky:
        entry = replace(entry, reason=f"the baseline is flaky: it {before.tally}")
    elif before.failures:
        reason = f"the baseline fails: {before.shown.observation.summary}"
        return replace(entry, status=Status.FIXED, reason=reason)
    elif not before.passes:
        entry = replace(entry, reason=f"no baseline: {before.shown.observation.summary}")
    return _timed(entry, timing, rules) if timing else entry


def _timed(entry: Entry, timing: Timing, rules: Rules) -> Entry:
    reason = {
        Finding.NOT_COMPARED: f"timings not compared: {timing.reason}",
        Finding.UNCLEAR: f"too noisy to call: {timing.reason}",
    }.get(timing.finding, timing.reason)
    uncompared = timing.finding is Finding.NOT_COMPARED
    if timing.finding is Finding.WITHIN or (uncompared and not rules.timings_required):
        return replace(entry, reason=reason)
    status = Status.SLOWER if timing.finding is Finding.SLOWER else Status.UNDECIDED
    slow = Observation(Verdict.SLOW, reason)
    if waiver := _waiver_for(slow, entry.case.waivers):
        reason = f"{reason}; {_in_force([waiver])}"
        return replace(entry, status=status, reason=reason, waivers=(waiver,))
    return replace(entry, status=status, reason=reason + _lapsed(slow, entry.case), faulty=True)


def _never_started(seen: Observation) -> bool:
    return seen.obstacle is Obstacle.BROKEN or could_not_start(seen)


def _expectation(case: Case, failure: Sample) -> str:
    verdict = failure.observation.verdict
    return next((it.reason for it in case.expectations if verdict in it.verdicts), "")


def _waiver_for(seen: Observation, waivers: Sequence[PlannedWaiver]) -> PlannedWaiver | None:
    text = f"{seen.summary}\n{seen.signature}"
    fitting = (it for it in waivers if seen.verdict in it.verdicts)
    return next((it for it in fitting if re.search(it.matches or "", text)), None)


def _in_force(waivers: Sequence[PlannedWaiver]) -> str:
    return "; ".join(f"waived until {it.expires}: {it.reason}" for it in waivers)


def _lapsed(seen: Observation, case: Case) -> str:
    waiver = _waiver_for(seen, case.expired)
    return f"; its waiver expired on {waiver.expires}" if waiver else ""
