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


SPELLINGS = [
    ("cuda", "11.3", ["cu113", "CU113", "v11.3", "CUDA 11.3", "cuda-11.3", " 11.3", 11.3]),
    ("cuda", "none", ["None", "CPU"]),
    ("torch", "1.10.2+cu113", ["v1.10.2+CU113", "PyTorch 1.10.2+cu113"]),
    ("python", "3.10", ["py310", "cp310", "Python 3.10", "V3.10"]),
    ("gcc", "12", ["GCC-12", "gcc12", "v12"]),
    ("driver", "550", ["R550", "v550"]),
    ("driver", "any", ["ANY"]),
    ("nccl", "2.26.2", ["v2.26.2", "V2.26.2-1", "NCCL 2.26.2"]),
    ("gpu", "A100", ["a100", "NVIDIA A100"]),
    ("gpu", "sm_80", ["SM_80", "sm80", "compute_80", "8.0", 8.0]),
    ("gpu", "sm_70+sm_90", ["7.0 + SM_90a"]),
    ("os", "ubuntu22.04", ["Ubuntu 22.04", "ubuntu:22.04", "ubuntu-22.04"]),
    ("base", "nvidia", ["NVIDIA"]),
    ("controller", "mpi", ["MPI"]),
]
