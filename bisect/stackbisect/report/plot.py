"""A plot's geometry, for plot.html.j2.

Places are in percent of the plot's width and height. The drawing then fills any window while its
text and marks keep their size.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

_MARGIN = 4
_STEPS = 4
_MOST_TICKS = 5
_LARGEST = 1e150

Point = tuple[float, float]


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    joined: bool = True
    marked: bool = True


@dataclass(frozen=True)
class Rule:
    """A named line across the plot."""

    name: str
    at: float


@dataclass(frozen=True)
class Plot:
    """Every value is `plottable`. `level` is a horizontal rule, and `events` are vertical."""

    title: str
    series: Sequence[Series]
    x_ticks: Sequence[Rule]
    level: Rule | None = None
    events: Sequence[Rule] = ()
    from_zero: bool = False
    note: str = ""

    def x(self, value: float) -> str:
        low, high = self._x_range
        share = (value - low) / (high - low) if high > low else 0.5
        return f"{_MARGIN + share * (100 - 2 * _MARGIN):.1f}"

    def y(self, value: float) -> str:
        low, high = self.y_ticks[0].at, self.y_ticks[-1].at
        return f"{100 - 100 * (value - low) / (high - low):.1f}"

    @cached_property
    def y_ticks(self) -> list[Rule]:
        """Round numbers that enclose every value."""
        values = [y for series in self.series for _, y in series.points]
        values += [*([self.level.at * 1.05] if self.level else []), *[0.0] * self.from_zero]
        low, high = min(values), max(values)
        if high - low <= max(abs(high) * 1e-9, 1 / _LARGEST):
            half = max(abs(high) / 10, 1 / _LARGEST) if high else 1
            low, high = low - half * (not self.from_zero), high + half
        power = 10.0 ** math.floor(math.log10((high - low) / _STEPS))
        step = next(it * power for it in (1, 2, 5, 10, 20) if it * power * _STEPS >= high - low)
        multiples = range(math.floor(low / step), math.ceil(high / step) + 1)
        digits = max(len(str(abs(it))) for it in multiples) + 1
        return [Rule(f"{it * step:.{max(digits, 6)}g}", it * step) for it in multiples]

    @property
    def shown_x_ticks(self) -> Sequence[Rule]:
        """Few enough for a narrow window, counted from the last."""
        return self.x_ticks[:: -math.ceil(len(self.x_ticks) / _MOST_TICKS)]

    @cached_property
    def _x_range(self) -> tuple[float, float]:
        values = [x for series in self.series for x, _ in series.points]
        values += [rule.at for rule in (*self.x_ticks, *self.events)]
        return min(values), max(values)


def plottable(value: str | float | None) -> float | None:
    """None for what is no number, or has no place on an axis."""
    try:
        number = math.nan if value is None else float(value)
    except ValueError:
        return None
    return number if abs(number) < _LARGEST else None
