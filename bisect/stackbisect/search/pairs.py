"""Measurements taken two at a time, so that the machine's drift cancels out of each difference."""

import math

import numpy as np

from stackbisect.search.arrays import Floats, Ints, Mask
from stackbisect.search.model import MetricChange
from stackbisect.search.robust import Estimate, estimate

# Sampling stops once the interval looks narrow, so one drawn at 5% would miss about 7% of the time.
_STATED = 0.025


class Pairs:
    """Consecutive measurements of two different nodes. No measurement is in two pairs.

    `rises` holds each pair's second value less its first. Noise and drift usually scale with the
    value, so these are differences of logarithms unless some value is zero or negative.
    """

    def __init__(self) -> None:
        self.waiting: int | None = None
        self._waiting_value = 0.0
        self.nodes: Ints = np.zeros((0, 2), dtype=np.intp)
        self.rises: Floats = np.zeros(0)
        self._values: Floats = np.zeros((0, 2))
        self._logarithmic = True

    def add(self, node: int, value: float) -> list[int]:
        """Take in a measurement, and return the nodes of the pair that it completes, if any."""
        if self.waiting is None or self.waiting == node:
            self.waiting, self._waiting_value = node, value
            return []
        self.nodes = np.concatenate([self.nodes, [[self.waiting, node]]])
        self._values = np.concatenate([self._values, [[self._waiting_value, value]]])
        self._logarithmic &= min(self._waiting_value, value) > 0
        scaled = np.log(self._values) if self._logarithmic else self._values
        self.rises = scaled[:, 1] - scaled[:, 0]
        pair, self.waiting = [self.waiting, node], None
        return pair

    def from_reference(self, reference: int) -> tuple[Ints, Floats]:
        """The partner in each of the reference's pairs, and how far above the reference it was."""
        first, second = self.nodes[:, 0] == reference, self.nodes[:, 1] == reference
        partners = np.concatenate([self.nodes[first, 1], self.nodes[second, 0]])
        return partners, np.concatenate([self.rises[first], -self.rises[second]])

    def rise(self, low: int, high: int, direction: float = 1.0) -> Estimate:
        """How far `high` measures above `low`, from the pairs that compare them directly."""
        partners, rises = self.from_reference(low)
        return estimate(direction * rises[partners == high])

    def within(self, nodes: Mask) -> tuple[Ints, Floats]:
        inside = nodes[self.nodes[:, 0]] & nodes[self.nodes[:, 1]]
        return self.nodes[inside], self.rises[inside]

    def count_with(self, node: int) -> int:
        return int(np.count_nonzero(self.nodes == node))

    def level(self, node: int) -> float:
        return float(np.median(self._values[self.nodes == node]))

    def change(self, low: int, high: int) -> MetricChange | None:
        """None until there is an interval, and where a ratio to zero would be needed."""
        rise = self.rise(low, high)
        if math.isinf(rise.error) or not (before := self.level(low)):
            return None
        rises = (rise.mean - rise.margin(_STATED), rise.mean, rise.mean + rise.margin(_STATED))
        ratios = sorted(math.exp(r) if self._logarithmic else 1 + r / before for r in rises)
        # The ratio is free of drift, but magnifies any noise in `before`, as with a fixed delay.
        seen = self._values[self.nodes == high]
        after = float(np.clip(before * ratios[1], seen.min(), seen.max()))
        return MetricChange(before, after, ratios[1], ratios[0], ratios[2])

    def describe(self, low: int, high: int) -> str:
        if change := self.change(low, high):
            return (
                f"{change.ratio - 1:+.1%} "
                f"(95% interval {change.ratio_low - 1:+.1%} to {change.ratio_high - 1:+.1%})"
            )
        rise = self.rise(low, high)
        return f"{rise.mean:+.4g} (95% interval ±{rise.margin(_STATED):.2g})"
