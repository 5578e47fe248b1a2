"""A matrix: the cells of a matrix file."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from stackbisect.config.cell import Cell, Controller
from stackbisect.config.gpus import find_gpu
from stackbisect.config.toml_file import Section, read_toml
from stackbisect.errors import UsageError, suggest
from stackbisect.resources import shipped


class _File(Section):
    defaults: dict[str, str]
    include: list[dict[str, str]]


@dataclass(frozen=True)
class Dropped:
    cell: Cell
    reason: str


@dataclass(frozen=True)
class Matrix:
    path: Path
    cells: tuple[Cell, ...]
    dropped: tuple[Dropped, ...] = ()
    warnings: tuple[str, ...] = ()

    def select(self, globs: Sequence[str]) -> tuple[Cell, ...]:
        ids = [cell.id for cell in self.cells]
        for glob in globs:
            if not any(fnmatchcase(name, glob) for name in ids):
                raise UsageError(f"No cell of {self.path} matches {glob!r}.", suggest(glob, ids))
        return tuple(c for c in self.cells if any(fnmatchcase(c.id, g) for g in globs or ["*"]))


def load_matrix(name_or_path: str) -> Matrix:
    path = Path(name_or_path)
    if not path.is_file():
        path = shipped("matrices") / f"{name_or_path}.toml"
    file = read_toml(path, _File)
    return Matrix(path, tuple(_cell(file.defaults | values) for values in file.include))


def _cell(values: dict[str, str]) -> Cell:
    cuda = None if values["cuda"] == "none" else values["cuda"]
    gpus = (find_gpu(values["gpu"]),) if cuda else ()
    words = [f"cuda{cuda}" if cuda else "cpu", f"torch{values['torch']}", f"py{values['python']}"]
    words += [f"gcc{values['gcc']}", *(gpu.name.lower() for gpu in gpus)]
    return Cell(
        "-".join(words),
        values["python"],
        values["torch"],
        cuda,
        gpus=gpus,
        gcc=values["gcc"],
        controller=Controller(values["controller"]),
    )
