"""Says which launches are slow, with the fleet as its own baseline.

A cost is compared only with those of the same check, on as many nodes of the same hardware.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from statistics import median

from stackbisect.search.fleet.model import Launch, Names

_MANY_GROUPS = 20
_SPREADS = 3  # A slow launch is so many standard deviations from the usual.
_LEAST_COST = 1e-300
_MOST_LIMIT = 5  # A few wild repeats must not hide a gross slowdown.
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


def like(launch: Launch) -> tuple[str, ...]:
    """Returns what is equal for two launches whose costs can be compared."""
    return tuple(sorted(launch.kinds.get(node, "") for node in launch.nodes))


def slowness(launches: Iterable[Launch], tolerance: float) -> dict[tuple[Launch, str], Slowness]:
    """Returns the slowness of each launch and check. A cost with no peer's beside it has none."""
    alike: dict[object, dict[Names, list[tuple[Launch, float]]]] = defaultdict(dict)
    checks = {}
    for launch in launches:
        for check, reading in launch.readings.items():
            if reading.cost is not None:
                checks[key := (check, like(launch))] = check
                logarithm = math.log(min(max(reading.cost, _LEAST_COST), 1 / _LEAST_COST))
                alike[key].setdefault(tuple(sorted(launch.nodes)), []).append((launch, logarithm))
    found = {}
    for key, check in checks.items():
        groups = list(alike[key].values())
        if groups[1:]:
            usual, limit = _baseline([[it for _, it in group] for group in groups], tolerance)
            for launch, logarithm in (each for group in groups for each in group):
                found[launch, check] = Slowness(_factor(logarithm - usual), _factor(limit))
    return found


def _factor(logarithm: float) -> float:
    return math.exp(max(min(logarithm, 100), -100))


def _baseline(groups: Sequence[Sequence[float]], tolerance: float) -> tuple[float, float]:
    """Returns the usual logarithm of the cost, and the distance from it at which one is slow.

    The median of all will not do: one bad node of four is in half of the pairs. So the usual cost
    is that of the groups near the fastest, or in a large fleet near the fastest fiftieth.
    """
    typical = sorted(map(median, groups))
    spread = _across(typical) if len(groups) >= _MANY_GROUPS else _within(groups)
    limit = max(math.log1p(tolerance), min(_SPREADS * spread, math.log(_MOST_LIMIT)))
    usual = typical[len(typical) // 50]
    for _ in range(2):
        usual = median([it for it in typical if abs(it - usual) <= limit])
    return usual, limit


def _across(ordered: Sequence[float]) -> float:
    """Estimates the noise from the smaller distances between groups, as Rousseeuw and Croux's Qn
    does. Slow groups hardly change it, however slow they are."""
    sample = ordered[:: math.ceil(len(ordered) / _SAMPLED)]
    distances = sorted(high - low for low, high in combinations(sample, 2))
    return distances[len(distances) // 4] / _LOWER_QUARTILE


def _within(groups: Sequence[Sequence[float]]) -> float:
    """Estimates the noise from repeats of one group, since a few groups may differ for a reason."""
    distances = sorted(abs(a - b) for group in groups for a, b in pairwise(group))
    return distances[len(distances) * 3 // 4] / _UPPER_QUARTILE if distances else 0
