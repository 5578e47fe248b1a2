"""From each rank's samples to one figure with its interval."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import median
from typing import Sequence

from ..bandwidth import bus_factor


@dataclass(frozen=True)
class Timing:
    """In seconds: the median, and the ends of its 95% interval."""

    size: int
    seconds: float
    low: float
    high: float
    bus_factor: float

    @property
    def algbw(self) -> float:
        return self.size / self.seconds / 1e9

    @property
    def busbw(self) -> float:
        return self.algbw * self.bus_factor


def timing(collective: str, size: int, by_rank: Sequence[Sequence[float]]) -> Timing:
    """A collective is over when its slowest rank is."""
    samples = sorted(map(max, zip(*by_rank)))
    outside = _outside_interval(len(samples))
    interval = (samples[outside], samples[-1 - outside])
    return Timing(size, median(samples), *interval, bus_factor(collective, len(by_rank)))


def _outside_interval(count: int) -> int:
    """How many samples at each end the median's interval leaves out, in any distribution."""
    chance, outside = 0.0, -1
    while chance <= 0.025:
        outside += 1
        ways = math.factorial(count) // math.factorial(outside) // math.factorial(count - outside)
        chance += ways / 2**count
    return max(outside - 1, 0)
