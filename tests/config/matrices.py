"""Matrices for tests."""

import tempfile
from pathlib import Path

from stackbisect.config.cell import Cell
from stackbisect.config.matrix import Matrix, load_matrix


def matrix_of(text: str, directory: Path | None = None) -> Matrix:
    with tempfile.TemporaryDirectory() as scratch:
        path = (directory or Path(scratch)) / "mine.toml"
        path.write_text(text, encoding="utf-8")
        return load_matrix(str(path))


def axes(**values: object) -> Matrix:
    """Python's literals for text and lists are TOML's too."""
    return matrix_of("[axes]\n" + "".join(f"{key} = {value!r}\n" for key, value in values.items()))


def only_cell(**values: object) -> Cell:
    (cell,) = axes(**values).select([])
    return cell


def ids(matrix: Matrix) -> list[str]:
    return [cell.id for cell in matrix.cells]
