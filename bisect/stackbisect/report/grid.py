"""A grid of cells against checks, as grid.html.j2 draws and filters it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from stackbisect.report.matrix_result import Standing

_MOST_PLAIN_COLUMNS = 5
_MOST_CELLS_ACROSS = 8


@dataclass(frozen=True)
class Square:
    """`anchor` is the ID of its evidence. `kinds` are the keys of `Grid.kinds` that show it.
    One that `blocks` comes before the others of its standing."""

    standing: Standing
    words: str
    anchor: str
    kinds: frozenset[str]
    blocks: bool = False


@dataclass(frozen=True)
class GridRow:
    """One square for each column, or None where the check does not apply."""

    name: str
    anchor: str
    squares: Sequence[Square | None]

    @cached_property
    def kinds(self) -> list[str]:
        return sorted({kind for square in self.squares if square for kind in square.kinds})

    @cached_property
    def standing(self) -> Standing:
        return min((it.standing for it in self.squares if it), default=Standing.ABSENT)

    @property
    def urgency(self) -> tuple[Standing, bool]:
        return self.standing, not any(it.blocks for it in self.squares if it)


@dataclass(frozen=True)
class Grid:
    """`kinds` has a label for each choice of the filter, by a key of letters and dashes."""

    columns: Sequence[str]
    rows: Sequence[GridRow]
    kinds: Mapping[str, str]

    @cached_property
    def cells(self) -> list[GridRow]:
        """Failures first."""
        return sorted(self.rows, key=lambda row: row.urgency)

    @cached_property
    def checks(self) -> list[GridRow]:
        """The grid on its side, failures first, for a few cells with many checks."""
        turned = (
            GridRow(name, "", [cell.squares[index] for cell in self.cells])
            for index, name in enumerate(self.columns)
        )
        return sorted(turned, key=lambda row: row.urgency)

    @property
    def is_wide(self) -> bool:
        return len(self.columns) > _MOST_PLAIN_COLUMNS

    @cached_property
    def has_room_for_words(self) -> bool:
        """A wide grid spells out its failures only while they are in a few columns."""
        return sum(check.standing < Standing.GOOD for check in self.checks) <= _MOST_PLAIN_COLUMNS

    @cached_property
    def across(self) -> list[tuple[Square | None, ...]]:
        """The squares of each of `cells`, in the order of `checks`."""
        return list(zip(*(check.squares for check in self.checks), strict=True))

    @property
    def is_turned(self) -> bool:
        return self.is_wide and len(self.rows) <= _MOST_CELLS_ACROSS

    @property
    def choices(self) -> list[tuple[str, str, int]]:
        """Each kind that occurs, with its label and its number of cells."""
        cells = Counter(kind for row in self.rows for kind in row.kinds)
        return [(kind, label, cells[kind]) for kind, label in self.kinds.items() if cells[kind]]
