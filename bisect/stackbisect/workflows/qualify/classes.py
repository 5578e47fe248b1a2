"""Classifies one check in one cell, as a new failure, a known failure, a pass and so on.

It compares the candidate's runs with the baseline's, and applies the policy's waivers.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from stackbisect.failures.exit_status import could_not_start
from stackbisect.journal.events.matrix import Check, Expectation
from stackbisect.journal.events.qualification import (
    PlannedWaiver,
    RegressionTested,
    Rules,
    Ruling,
    Sample,
)
from stackbisect.model.observation import Observation, Obstacle, Verdict
from stackbisect.model.wording import count
from stackbisect.search.fisher import chance_of_so_many
from stackbisect.workflows.qualify.known_failures import (
    is_alike,
    looks_like_an_outage,
    why_new,
    why_unproven,
)
from stackbisect.workflows.qualify.samples import Side, is_the_users, signature_of
from stackbisect.workflows.qualify.timing import Finding, Timing

_CHANCE_OF_A_WORSE_RATE = 0.01


class Status(StrEnum):
    """The class of a check. Those that most need a reader's attention come first."""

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
    """Everything that bears on one check in one cell.

    `waivers` are those in force, and `expired` those past their date. `named` says that the policy
    requires the check by its full name. `owes_a_timing` says that `--metric` expects a number from
    it.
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
    tested: RegressionTested | None = None
    owes_a_timing: bool = False


@dataclass(frozen=True)
class Entry:
    """A classified check.

    `faulty` says that it would block a go if it were required. `sample` is the candidate's run that
    the class rests on.
    """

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
    """Returns the class of one check, with the reason for it."""
    if not case.candidate.runs:
        return _without_result(case)
    entry = _failed(case, rules) if case.candidate.failures else _passed(case)
    return entry if entry.faulty else _timed(_with_test_count(entry), rules)


def is_suspect(case: Case) -> bool:
    """Returns whether the runs so far suggest a regression that fresh runs have yet to test."""
    now, before, failures = case.candidate, case.baseline, unwaived(case)
    if case.tested or not (failures and before.runs):
        return False
    is_more_often = len(now.failures) * before.runs > len(before.failures) * now.runs
    return is_more_often or any(_why_new(case, it) for it in failures)


def shows_the_regression(case: Case, failure: Sample) -> bool:
    """Returns whether a later failure is the suspected one, and not a known or waived one."""
    if _waiver_for(failure.observation, case.waivers):
        return False
    return bool(_why_new(case, failure)) or not any(_why_new(case, it) for it in unwaived(case))


def unwaived(case: Case) -> list[Sample]:
    """Returns the candidate's failures that no waiver covers, the commonest kind first."""
    rest = [it for it in case.candidate.failures if not _waiver_for(it.observation, case.waivers)]
    kinds = Counter(map(signature_of, rest))
    return sorted(rest, key=lambda it: -kinds[signature_of(it)])


def _without_result(case: Case) -> Entry:
    sample = case.candidate.shown
    reason = sample.observation.summary
    if case.baseline.runs:
        return Entry(case, Status.NOT_RUN, f"{reason}; the baseline ran it", sample, faulty=True)
    if sample.observation.obstacle is Obstacle.LACKING and not case.named:
        return Entry(case, Status.NOT_APPLICABLE, reason, sample)
    return Entry(case, Status.NOT_RUN, reason, sample, faulty=True)


def _failed(case: Case, rules: Rules) -> Entry:
    """Classifies a check that failed. Each way in which it fails needs an excuse of its own."""
    failures, rest = case.candidate.failures, unwaived(case)
    waived = (_waiver_for(it.observation, case.waivers) for it in failures)
    used = tuple(dict.fromkeys(filter(None, waived)))
    if rest and (entry := _regressed(case, rest)):
        return replace(entry, waivers=used)
    if stuck := next((it for it in failures if _never_started(it.observation)), None):
        reason = f"the check cannot start: {stuck.observation.summary}"
        return Entry(case, Status.NOT_RUN, reason, stuck, True, used)
    if not rest:
        return Entry(case, Status.KNOWN_FAILURE, _waiver_note(used), failures[0], waivers=used)
    expected = [_expectation(case, failure) for failure in rest]
    for failure, excuse in zip(rest, expected, strict=True):
        if is_the_users(case.check) and not excuse and (why := why_unproven(failure.observation)):
            reason = f"{why}: {failure.observation.summary}"
            return Entry(case, Status.NOT_RUN, reason, failure, True, used)
    if not (all(expected) or case.candidate.passes) and looks_like_an_outage(rest[0].observation):
        reason = f"both sides fail with what looks like an outage: {rest[0].observation.summary}"
        return Entry(case, Status.UNDECIDED, reason, rest[0], True, used)
    faulty = not (rules.allow_known_failures or all(expected))
    reason = f"expected: {expected[0]}" if all(expected) else "the baseline fails in the same way"
    reason += ", and the policy allows no known failures" * faulty
    reason += _expiry_note(rest[0].observation, case)
    return Entry(case, Status.KNOWN_FAILURE, reason, rest[0], faulty, used)


def _regressed(case: Case, failures: Sequence[Sample]) -> Entry | None:
    """Returns the entry for a failure that is new or undecided, or None if it is a known one."""
    now, before, tested = case.candidate, case.baseline, case.tested
    news = ((it, _why_new(case, it)) for it in failures)
    failure, difference = next((it for it in news if it[1]), (failures[0], ""))
    if tested and tested.ruling is Ruling.CONFIRMED:
        is_sure, reason = True, difference or f"it fails more often: {tested.account}"
    elif tested:
        # An outage that sets in after the baseline's pass makes the sides look alike.
        unexplained = before.passes and (not now.passes or _fails_more_often(now, before))
        if tested.ruling is Ruling.REFUTED and not (difference or unexplained):
            return None
        is_sure, reason = False, f"an outage or a rare failure could explain it: {tested.account}"
    elif difference and (now.is_flaky or looks_like_an_outage(failure.observation)):
        is_sure, reason = False, f"{difference}, but an outage could explain it: it {now.tally}"
    elif difference:
        is_sure, reason = before.shown.observation.verdict is not Verdict.INFRA, difference
    elif before.passes and (not now.passes or _fails_more_often(now, before)):
        is_sure = _fails_more_often(now, before)
        reason = f"it fails more often: the baseline {before.tally}"
    else:
        return None
    status = Status.NEW_FAILURE if is_sure else Status.UNDECIDED
    return Entry(case, status, reason + _expiry_note(failure.observation, case), failure, True)


def _why_new(case: Case, failure: Sample) -> str:
    """Returns why the failure counts as new, or "" if it does not.

    An expected failure never expires, so it excuses nothing that the baseline passes, and nothing
    that has got worse.
    """
    before, seen = case.baseline, failure.observation
    known = [it.observation for it in before.failures]
    is_unseen = not (before.passes or any(is_alike(seen, it) for it in known))
    if is_unseen and _expectation(case, failure):
        return ""
    if known:
        return why_new(seen, known)
    if before.passes:
        return "the baseline passes"
    return f"the baseline has no result that shows it failing: {before.shown.observation.summary}"


def _fails_more_often(candidate: Side, baseline: Side) -> bool:
    """Returns whether the candidate fails more often, by a one-sided Fisher's exact test."""
    ours, theirs = len(candidate.failures), len(baseline.failures)
    return chance_of_so_many(ours, candidate.runs, theirs, baseline.runs) < _CHANCE_OF_A_WORSE_RATE


def _passed(case: Case) -> Entry:
    before, entry = case.baseline, Entry(case, Status.PASSED, "", case.candidate.shown)
    said = before.shown.observation.summary
    if before.is_flaky:
        return replace(entry, reason=f"the baseline is flaky: it {before.tally}")
    if before.failures:
        return replace(entry, status=Status.FIXED, reason=f"the baseline fails: {said}")
    return entry if before.passes else replace(entry, reason=f"no baseline: {said}")


def _with_test_count(entry: Entry) -> Entry:
    """Makes the entry undecided if it runs under half as many tests as the baseline.

    Tests come and go between releases, but most of them stay.
    """
    now, before = (
        max((it.observation.cases.count for it in side.samples if it.observation.cases), default=0)
        for side in (entry.case.candidate, entry.case.baseline)
    )
    if not 0 < now < before / 2:
        return entry
    reason = f"it runs {count(now, 'test')}, and the baseline ran {before}"
    return _unless_waived(entry, Status.UNDECIDED, Observation(Verdict.WRONG, reason))


def _timed(entry: Entry, rules: Rules) -> Entry:
    """Updates the entry with the result of its timings."""
    case, timing = entry.case, entry.case.timing
    if entry.faulty or not (timing or case.owes_a_timing):
        return entry
    timing = timing or Timing(Finding.NOT_COMPARED, "a run that fails gives no timing")
    reason = {
        Finding.NOT_COMPARED: f"timings not compared: {timing.reason}",
        Finding.UNCLEAR: f"the timings are inconclusive: {timing.reason}",
    }.get(timing.finding, timing.reason)
    uncompared = timing.finding is Finding.NOT_COMPARED
    is_required = rules.timings_required or case.owes_a_timing
    if timing.finding is Finding.WITHIN or (uncompared and not is_required):
        return replace(entry, reason=reason) if entry.status is Status.PASSED else entry
    status = Status.SLOWER if timing.finding is Finding.SLOWER else Status.UNDECIDED
    return _unless_waived(entry, status, Observation(Verdict.SLOW, reason))


def _unless_waived(entry: Entry, status: Status, seen: Observation) -> Entry:
    if waiver := _waiver_for(seen, entry.case.waivers):
        reason = f"{seen.summary}; {_waiver_note([waiver])}"
        used = tuple(dict.fromkeys([*entry.waivers, waiver]))
        return replace(entry, status=status, reason=reason, waivers=used)
    reason = seen.summary + _expiry_note(seen, entry.case)
    return replace(entry, status=status, reason=reason, faulty=True)


def _never_started(seen: Observation) -> bool:
    return seen.obstacle is Obstacle.BROKEN or could_not_start(seen)


def _expectation(case: Case, failure: Sample) -> str:
    verdict = failure.observation.verdict
    return next((it.reason for it in case.expectations if verdict in it.verdicts), "")


def _waiver_for(seen: Observation, waivers: Sequence[PlannedWaiver]) -> PlannedWaiver | None:
    text = f"{seen.summary}\n{seen.signature}"
    fitting = (it for it in waivers if seen.verdict in it.verdicts)
    return next((it for it in fitting if re.search(it.matches or "", text)), None)


def _waiver_note(waivers: Sequence[PlannedWaiver]) -> str:
    return "; ".join(f"waived until {it.expires}: {it.reason}" for it in waivers)


def _expiry_note(seen: Observation, case: Case) -> str:
    waiver = _waiver_for(seen, case.expired)
    return f"; its waiver expired on {waiver.expires}" if waiver else ""
