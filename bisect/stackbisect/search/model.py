"""The types that go into the search and come out of it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

CONFIRMING = "confirming"  # The purpose of the steps that repeat runs around the answer.
NOT_FINITE = "the metric is not finite"  # The signature of a run whose metric is nan or inf.


class Find(StrEnum):
    REGRESSION = "regression"
    FIX = "fix"


class Outcome(StrEnum):
    FOUND = "found"
    RANGE = "range"
    NO_REGRESSION = "no-regression"
    NOT_REPRODUCED = "not-reproduced"
    INCONCLUSIVE = "inconclusive"


class Status(StrEnum):
    """What one trial did, before it is compared with the failure being looked for."""

    PASSED = "passed"
    FAILED = "failed"
    TIMED_OUT = "timed-out"
    BUILD_FAILED = "build-failed"
    SKIPPED = "skipped"
    INFRA = "infra"


@dataclass(frozen=True)
class History:
    """The commits between the two ends.

    `parents` has a key for each commit that `new` reaches and `old` does not, children first.
    A parent that is not a key lies outside the range, and can still be tested. `merge_bases` is
    empty when `old` is an ancestor of `new`. `suspects`, when given, are searched first.
    `hinted` commits are a guess, which changes the order of the trials and nothing else.
    """

    old: str
    new: str
    parents: Mapping[str, Sequence[str]]
    merge_bases: Sequence[str] = ()
    suspects: frozenset[str] | None = None
    hinted: frozenset[str] = frozenset()


class Reverts(Protocol):
    """Tells the search about a commit's change, so that it can check a culprit at the new end."""

    def without(self, revision: str, commit: str) -> str | None:
        """Returns the revision with the commit reverted, or None if that cannot be made."""

    def reworking(self, commit: str) -> Mapping[str, float]:
        """Returns the later commits that changed the commit's lines.

        Each has a weight, which says how much that overlap stands out.
        """


@dataclass(frozen=True)
class Options:
    """The user's settings for a search."""

    find: Find = Find.REGRESSION
    confidence: float = 0.99
    repro_rate: float = 0.3
    max_runs: int | None = None
    max_seconds: float | None = None
    any_failure: bool = False
    by_metric: bool = False
    jobs: int = 1

    @property
    def passes_to_rule_out(self) -> int:
        """How many passes in a row make it unlikely that a failure occurs at `repro_rate`."""
        missed = max(1 - self.repro_rate, 0.01)
        return math.ceil(math.log(1 - self.confidence) / math.log(missed))


@dataclass(frozen=True)
class Trial:
    """One run of one commit. `build_seconds` is None when the build was already there.

    `other_failure` is the signature of a failure that was skipped as not the one asked for.
    A `crowded` trial ran while others did.
    """

    commit: str
    status: Status
    signature: str = ""
    metric: float | None = None
    build_seconds: float | None = None
    run_seconds: float = 0.0
    other_failure: str = ""
    crowded: bool = False
    unit: str = ""


@dataclass(frozen=True)
class Step:
    """The commits to try next, at most `Options.jobs`, and an estimate of what is left.

    `pause` is how many seconds to wait first.
    """

    commits: tuple[str, ...]
    purpose: str
    suspects_left: int
    builds_left: float
    runs_left: float
    pause: float = 0.0


@dataclass(frozen=True)
class Culprit:
    """A commit that the search blames.

    `tests` are the tests that it broke or fixed, if the check names its tests.
    """

    commit: str
    confidence: float
    tests: tuple[str, ...] = ()


@dataclass(frozen=True)
class Failure:
    """One way of failing, and the earliest commit at which it was seen."""

    signature: str
    first_seen: str


@dataclass(frozen=True)
class MetricChange:
    """The new end's metric against the old end's; the ratio comes with its 95% interval."""

    before: float
    after: float
    ratio: float
    ratio_low: float
    ratio_high: float
    spread: bool = False
    unit: str = ""
    timed_out: bool = False  # An end ran out of time, so its figure is only a bound.


@dataclass(frozen=True)
class Conclusion:
    """How a search ended.

    `reason` is for the user. Commits appear in it by their full IDs, for the caller to label.
    `set_aside` are the tests that did not count, because they fail at the end that should pass.
    """

    outcome: Outcome
    reason: str
    culprits: tuple[Culprit, ...] = ()
    candidates: tuple[str, ...] = ()
    failure: Failure | None = None
    adjacent_failures: tuple[Failure, ...] = ()
    change: MetricChange | None = None
    set_aside: tuple[str, ...] = ()


class Seen(StrEnum):
    """What a revision did, compared with the one that is known to fail."""

    FAILS = "fails"
    PASSES = "passes"
    UNTESTABLE = "untestable"


@dataclass(frozen=True)
class Visit:
    """One revision that `--bad` stepped to, `distance` revisions away.

    `why` says why it is untestable.
    """

    revision: str
    distance: int
    seen: Seen
    runs: int
    why: str = ""
