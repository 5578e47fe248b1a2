"""Says which launches are slow, with the fleet as its own baseline.

A cost is compared only with those of the same check, on as many nodes of the same hardware.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from statistics import median, median_low

from stackbisect.search.fleet.model import Launch, Names

_MANY_GROUPS = 20
_SPREADS = 3  # A slow launch is so many standard deviations from the usual.
_LEAST_COST = 1e-300
_MOST_LIMIT = 5  # A few wild repeats must not hide a gross slowdown.
_MOST_LEAD = 2  # A few that are faster than the rest by more show that the rest are slow.
_SAMPLED = 64
# The quartiles of the distance between two draws from a normal distribution, in its deviations.
_LOWER_QUARTILE, _UPPER_QUARTILE = 0.451, 1.627


@dataclass(frozen=True)
class Slowness:
    """A cost against its baseline. It is `times` the usual one, and is slow from `limit` times."""

    times: float
    limit: float

    @property
    def is_slow(self) -> bool:
        return self.times > self.limit


def slowness(launches: Iterable[Launch], tolerance: float) -> dict[tuple[Launch, str], Slowness]:
    """Returns the slowness of each launch and check. A cost with no peer's beside it has none."""
    alike: dict[tuple[str, object], dict[Launch, float]] = defaultdict(dict)
    for launch in launches:
        for check, reading in launch.readings.items():
            if reading.cost is not None:
                cost = min(max(reading.cost, _LEAST_COST), 1 / _LEAST_COST)
                alike[check, launch.like][launch] = math.log(cost)
    found = {}
    for (check, _), logarithms in alike.items():
        _take_off_warm_up(logarithms, tolerance)
        groups: dict[Names, list[float]] = defaultdict(list)
        for launch, logarithm in logarithms.items():
            groups[launch.members].append(logarithm)
        if len(groups) > 1:
            usual, distance = _baseline(groups, tolerance)
            limit = _factor(distance)
            for launch, logarithm in logarithms.items():
                found[launch, check] = Slowness(_factor(logarithm - usual), limit)
    return found


def _factor(logarithm: float) -> float:
    return math.exp(logarithm if abs(logarithm) < 100 else math.copysign(100, logarithm))


def _take_off_warm_up(logarithms: dict[Launch, float], tolerance: float) -> None:
    """Lowers the first round's costs by what nearly all of its groups gained when they ran again.

    Cold caches would otherwise count as noise, and that would hide a slow node.
    """
    first = min(it.round for it in logarithms)
    cold = {it.members: it for it in logarithms if it.round == first}
    gains: dict[Names, float] = {}
    for launch, logarithm in logarithms.items():
        if launch.round > first and launch.members in cold:
            gains.setdefault(launch.members, logarithms[cold[launch.members]] - logarithm)
    if len(gains) > 1 and sorted(gains.values())[len(gains) // 4] > math.log1p(tolerance):
        gain = median_low(gains.values())
        for launch in cold.values():
            logarithms[launch] -= gain


def _baseline(groups: Mapping[Names, Sequence[float]], tolerance: float) -> tuple[float, float]:
    """Returns the usual logarithm of the cost, and the distance from it at which one is slow.

    The median of all will not do: one bad node of four is in half of the pairs. So the usual cost
    is that of the groups near the fastest quarter of the nodes. Where the fastest group, or in a
    large fleet the fastest fiftieth, is far ahead of those, it is that of the groups near it.
    """
    ranked = sorted((median(its) if its[1:] else its[0], nodes) for nodes, its in groups.items())
    typical = [it for it, _ in ranked]
    spread = _across(typical) if len(groups) >= _MANY_GROUPS else _within(groups.values())
    limit = max(math.log1p(tolerance), min(_SPREADS * spread, math.log(_MOST_LIMIT)))
    best = sorted({node: it for it, nodes in reversed(ranked) for node in nodes}.values())
    fastest, quarter = typical[len(typical) // 50], best[(len(best) - 1) // 4]
    usual = quarter if quarter - fastest <= math.log(_MOST_LEAD) else fastest
    for _ in range(2):
        usual = median([it for it in typical if abs(it - usual) <= limit] or [usual])
    return usual, limit


def _across(ordered: Sequence[float]) -> float:
    """Estimates the noise from the smaller distances between groups, as Rousseeuw and Croux's Qn
    does. Slow groups hardly change it, however slow they are."""
    sample = ordered[:: math.ceil(len(ordered) / _SAMPLED)]
    distances = sorted(high - low for low, high in combinations(sample, 2))
    return distances[len(distances) // 4] / _LOWER_QUARTILE


def _within(groups: Iterable[Sequence[float]]) -> float:
    """Estimates the noise from repeats of one group, since a few groups may differ for a reason."""
    distances = sorted(abs(a - b) for group in groups for a, b in pairwise(group))
    return distances[len(distances) * 3 // 4] / _UPPER_QUARTILE if distances else 0
