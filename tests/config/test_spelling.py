"""Versions, GPUs and keywords mean the same however they are written."""

import re
from contextlib import nullcontext

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import PydanticCustomError

from stackbisect.config import axes, versions
from stackbisect.model.errors import UsageError
from stackbisect.runtimes.docker.inspection import Observed, check_base
from stackbisect.runtimes.packages.catalog import Release
from stackbisect.runtimes.packages.lock import pip_specs
from stackbisect.workflows.environment.release_range import between
from tests.config.matrices import SPELLINGS, ids, matrix_of, only_cell
from tests.support.in_process import stackbisect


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
        ("gpu = 'NVIDIA A100-SXM4-80GB'\ngcc = '11.4.0'", [0, 2]),
        ("gpu = 'A100'\ngcc = '>=11.4'", [0, 1, 2, 3]),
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
        *[
            (gpu, [1, 3])
            for gpu in ("A100", "*A100*", "SM_80", "*sm_80*", "8.0", "NVIDIA A100 80GB")
        ],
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


def test_a_part_of_an_id_that_starts_with_a_gpu_does_not_mean_all_its_cells():
    with pytest.raises(UsageError):
        matrix_of(_CELLS).select(["*v100-driver450*"])


def test_a_nightly_is_installed_and_selected_exactly():
    nightly = "2.7.0.dev20250218+cu128"
    cells = f"[axes]\ncuda = ['11.8', '12.8']\ntorch = ['2.6.0', '{nightly}']\n"
    old, new = matrix_of(f"{cells}[[exclude]]\ntorch = '2.6'").cells
    assert pip_specs(new) == (f"torch=={nightly}",)
    assert ("is for CUDA 12.8" in old.static_only, new.static_only) == (True, "")
    left = matrix_of(f"{cells}[[exclude]]\ntorch = '{nightly}'").cells
    assert {cell.torch for cell in left} == {"2.6.0"}


@pytest.mark.parametrize(
    ("wanted", "found", "agrees"),
    [
        ("2.6.0a0+ecf3bae40a.nv25.01", "2.6.0a0+ecf3bae40a.nv25.01", True),
        ("2.6.0a0+ecf3bae40a", "2.6.0a0+ecf3bae40a.nv25.01", True),
        ("2.6", "2.6.0a0+ecf3bae40a.nv25.01", True),
        ("1.10.2+cu113", "1.10.2+cu113", True),
        ("2.6.0a0+ecf3bae40a", "2.6.0a0+df5bbc09d1.nv24.12", False),
        ("1.10.2+cu113", "1.10.2+cu102", False),
        ("2.6", "2.5.1", False),
    ],
)
def test_an_images_torch_is_held_to_the_cells(wanted, found, agrees):
    cell = only_cell(image="ours", torch=wanted)
    seen = Observed(python="3.12.3", torch=found)
    with nullcontext() if agrees else pytest.raises(UsageError, match="asks for torch"):
        check_base(cell, "ours", seen)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.sampled_from(["cuda", "torch", "python", "gcc", "driver", "nccl_version"]),
    st.sampled_from([str(it) for _, plain, others in SPELLINGS for it in (plain, *others)]),
    st.integers(0, 40),
    st.text("0123456789.+-: (acuv\u0663\n", max_size=3),
)
def test_a_mistyped_version_is_refused_or_read_as_one_that_reads_the_same(axis, text, at, typo):
    read = getattr(axes, axis)
    try:
        version = read(text[:at] + typo + text[at + 1 :])
    except PydanticCustomError:
        return
    if version is not None:
        assert re.fullmatch(r"[0-9][0-9a-z.+]*", version)
        assert read(version) == version
        assert versions.parts(version)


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


@pytest.mark.parametrize("targets", ["8.0+PTX", "8.0;9.0", "7.5 8.0 9.0+ptx"])
def test_a_list_of_targets_to_compile_for_is_refused_as_that(targets):
    with pytest.raises(UsageError, match="is a list of targets to compile for"):
        only_cell(cuda="12.4", gpu=targets)


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(
    ("read", "column", "value", "other"),
    [
        (axes.gpu, "name", "NVIDIA A100-SXM4-80GB", "Tesla T4"),
        (axes.gpu, "compute_cap", "8.0", "7.5"),
        (axes.driver, "driver_version", "550.54.15", "535.104.05"),
    ],
)
def test_a_query_of_nvidia_smi_is_read_if_its_lines_agree(read, column, value, other, header):
    printed = f"{column}\r\n" * header + f"{value}\r\n" * 8
    assert read(printed) == read(value)
    with pytest.raises(PydanticCustomError):
        read(printed + other)
