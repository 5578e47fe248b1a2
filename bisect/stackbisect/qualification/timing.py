"""Whether the candidate is slower than is allowed, by statistics that assume no kind of noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from statistics import median

from stackbisect.config.policy import FEWEST_TIMINGS
from stackbisect.qualification.events import Timed
from stackbisect.qualification.samples import Side
from stackbisect.wording import count

_DOUBT = 0.001  # The chance that a bound is on the wrong side of the true median.
_BUSIEST = 0.25


class Finding(StrEnum):
    SLOWER = "slower"
    WITHIN = "within"
    UNCLEAR = "unclear"
    NOT_COMPARED = "not-compared"


@dataclass(frozen=True)
class Timing:
    """`ratio` is how many times slower the candidate is, and lies from `low` to `high`."""

    finding: Finding
    reason: str
    before: float | None = None
    after: float | None = None
    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    samples: int = 0
    paired: bool = False


@dataclass(frozen=True)
class Yardstick:
    """`slowdown` is the share that is allowed."""

    slowdown: float
    higher_is_better: bool = False

    def judge(self, timed: Timed, candidate: Side, baseline: Side, unlike: str = "") -> Timing:
        """`unlike` is a reason not to compare with the figures that `baseline` holds."""
        if timed.baseline:
            return self.in_pairs(timed.candidate, timed.baseline)
        before = [it.observation.metric for it in baseline.passes if it.observation.metric]
        if reason := unlike or why_unlike(candidate, baseline) or _why_too_few(before, "baseline"):
            return Timing(Finding.NOT_COMPARED, reason)
        timing = self.apart(timed.candidate, before)
        if timing.finding is Finding.SLOWER and timed.busy > _BUSIEST:
            reason = f"{timing.reason}, but other work was using {timed.busy:.0%} of the CPUs"
            return replace(timing, finding=Finding.UNCLEAR, reason=reason)
        return timing

    def is_settled(self, timing: Timing) -> bool:
        """Whether its whole interval lies on one side of what is allowed."""
        return timing.finding is Finding.SLOWER or (timing.high or math.inf) <= self._limit

    def in_pairs(self, after: Sequence[float], before: Sequence[float]) -> Timing:
        """A sign test. Load that comes and goes is as likely to fall on either of a pair."""
        if unfit := _unfit(after, before):
            return unfit
        ratios = [self._cost(new) / self._cost(old) for new, old in zip(after, before, strict=True)]
        return self._found(after, before, (median(ratios), *median_bounds(ratios)), paired=True)

    def apart(self, after: Sequence[float], before: Sequence[float]) -> Timing:
        """For figures of another day: each median is taken at the end that least favours a call."""
        if unfit := _unfit(after, before):
            return unfit
        new, old = list(map(self._cost, after)), list(map(self._cost, before))
        (new_low, new_high), (old_low, old_high) = median_bounds(new), median_bounds(old)
        ratios = (median(new) / median(old), new_low / old_high, new_high / old_low)
        return self._found(after, before, ratios, paired=False)

    @property
    def _limit(self) -> float:
        return (1 + self.slowdown) * (1 + 1e-9)  # Exactly the allowance is allowed.

    def _cost(self, figure: float) -> float:
        return 1 / figure if self.higher_is_better else figure

    def _found(
        self,
        after: Sequence[float],
        before: Sequence[float],
        ratios: tuple[float, float, float],
        paired: bool,
    ) -> Timing:
        ratio, low, high = ratios
        limit = self._limit
        over = Finding.SLOWER if low > limit else Finding.UNCLEAR
        reason = (
            f"{ratio:.2f} times the baseline's cost ({low:.2f} to {high:.2f} over "
            f"{count(len(after), 'pair' if paired else 'run')}; {limit:.2f} is allowed)"
        )
        finding = over if ratio > limit else Finding.WITHIN
        return Timing(finding, reason, median(before), median(after), *ratios, len(after), paired)


def median_bounds(values: Sequence[float]) -> tuple[float, float]:
    """Two of the values, each beyond the true median but for `_DOUBT`. Needs ten or more."""
    ordered, total = sorted(values), len(values)
    skipped, ways = 0, 1
    while (ways := ways + math.comb(total, skipped + 1)) / 2**total <= _DOUBT:
        skipped += 1
    return ordered[skipped], ordered[-1 - skipped]


def why_unlike(candidate: Side, baseline: Side) -> str:
    now, then = ({it.hardware for it in side.passes} for side in (candidate, baseline))
    if not then or len(now | then) == 1:
        return ""
    return f"the baseline ran on {_listed(then)}, and the candidate on {_listed(now)}"


def _listed(hardware: set[str]) -> str:
    return " and on ".join(sorted(hardware))


def _why_too_few(figures: Sequence[float], side: str) -> str:
    if len(figures) >= FEWEST_TIMINGS:
        return ""
    return f"the {side} has {count(len(figures), 'timing')}, and {FEWEST_TIMINGS} are needed"


def _unfit(after: Sequence[float], before: Sequence[float]) -> Timing | None:
    reason = _why_too_few(after, "candidate") or _why_too_few(before, "baseline")
    if not all(0 < figure < math.inf for figure in (*after, *before)):
        reason = "only figures above zero have a ratio"
    return Timing(Finding.NOT_COMPARED, reason) if reason else None
