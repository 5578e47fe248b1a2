"""Versions, GPUs and keywords mean the same however they are written."""

import pytest

from stackbisect.errors import UsageError
from stackbisect.jobs.axis_plan import between
from stackbisect.runtimes.catalog import Release
from tests.config.matrices import SPELLINGS, ids, matrix_of, only_cell
from tests.in_process import stackbisect


@pytest.mark.parametrize(("axis", "plain", "others"), SPELLINGS, ids=[it[1] for it in SPELLINGS])
def test_each_spelling_gives_the_same_cell(axis, plain, others):
    cells = [only_cell(**{"cuda": "12.4", axis: it}) for it in (plain, *others)]
    assert cells[1:] == cells[:1] * len(others)


_CELLS = """
[axes]
cuda = ["11.8", "12.0"]
gpu = ["V100", "A100"]
torch = "2.1"
"""
_ALL = [
    f"cuda{cuda}-torch2.1-py3.8-gcc11-{gpu}"
    for cuda in ("11.8", "12.0")
    for gpu in ("v100", "a100")
]
_ALL = [f"{it}-nvidia-ubuntu22.04" if "11.8" in it else it for it in _ALL]


@pytest.mark.parametrize(
    ("selector", "left"),
    [
        ("cuda = 'CU118'", [2, 3]),
        ("cuda = '>=cu120, <V13'", [0, 1]),
        ("python = 'py38'\ngpu = 'SM_70'", [1, 3]),
        ("gpu = 8.0", [0, 2]),
        ("cell = '*A100*'", [0, 2]),
        ("cell = 'cu120-*'", [0, 1]),
    ],
)
def test_a_selector_reads_them_too(selector, left):
    assert ids(matrix_of(f"{_CELLS}[[exclude]]\n{selector}")) == [_ALL[it] for it in left]


@pytest.mark.parametrize(
    ("glob", "meant"),
    [
        ("CUDA12*", [2, 3]),
        ("cu118*V100*", [0]),
        ("Cu120", [2, 3]),
        *[(gpu, [1, 3]) for gpu in ("A100", "*A100*", "SM_80", "*sm_80*", "8.0")],
    ],
)
def test_so_does_the_cell_flag(tmp_path, empty_cache, glob, meant):
    (tmp_path / "m.toml").write_text(_CELLS)
    flags = ["--runtime", "conda", "--matrix", tmp_path / "m.toml", "--cell", glob]
    ran = stackbisect("matrix", "--list", *flags)
    assert ran.code == 0
    assert [number for number, name in enumerate(_ALL) if name in ran.text] == meant


def test_a_number_that_is_a_cuda_and_a_gpu_is_not_guessed_at():
    matrix = matrix_of("[axes]\ncuda = ['12.0', '12.8']\ngpu = ['sm_120', 'V100']")
    with pytest.raises(UsageError, match="whole IDs"):
        matrix.select(["12.0"])


def test_letter_case_still_tells_two_values_of_a_variable_apart():
    matrix = matrix_of("[axes]\nenv.MODE = ['ll', 'LL']")
    assert [cell.env["MODE"] for cell in matrix.select(["*=LL"])] == ["LL"]


@pytest.mark.parametrize(
    ("axis", "old", "new", "known"),
    [
        ("cuda", "cu113", "CUDA12.4", ["11.3", "11.8", "12.4"]),
        ("python", "py39", "CP311", ["3.9", "3.10", "3.11"]),
        ("torch", "V1.9.0+CU111", "v1.10.2+cu111", ["1.9.0+cu111", "1.10.2+cu111"]),
        ("nccl", "v2.21.5-1", "V2.26.2-1", ["2.21.5.1", "2.26.2.1"]),
    ],
)
def test_the_ends_of_an_axis(axis, old, new, known):
    releases = [Release(it) for it in ("0.1", *known, "99")]
    assert [it.version for it in between(releases, axis, old, new)] == known
