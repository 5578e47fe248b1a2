"""The environments between two locks, resolved by the real solvers and never installed."""

from dataclasses import replace
from itertools import combinations

import pytest

from stackbisect.config.cell import Cell, Controller, Packages
from stackbisect.runtimes.packages.differences import (
    Difference,
    EnvironmentSpec,
    Kind,
    conda_packages,
    differences,
    likeliest_first,
)
from stackbisect.runtimes.packages.installers import solve_conda
from stackbisect.runtimes.packages.mixing import LockMixer
from stackbisect.runtimes.packages.resolve import resolve, wanted_by
from tests.support.packages import package_index

SMALL = Cell("small", python="3.8")


def spec(cell, log):
    return EnvironmentSpec(cell, resolve(wanted_by(cell), log))


def test_every_mixture_has_its_choice_and_what_that_requires_and_no_more(tmp_path, monkeypatch):
    small = spec(SMALL, tmp_path / "log")
    old = ("sb-dial==1.0", "sb-gauge==1.0", "sb-spring==1.0")
    new = ("sb-dial==2.0", "sb-gauge==1.3", "sb-needle==1.0", "sb-spring==2.0")
    sides = [EnvironmentSpec(SMALL, replace(small.lock, pip=pins)) for pins in (old, new)]
    requires = {"sb-dial": {"sb-spring"}, "sb-gauge": {"sb-needle"}}
    mixer = LockMixer(*sides, tmp_path / "log")
    with package_index(tmp_path / "index") as variables:
        monkeypatch.setenv(*variables.popitem())
        for chosen in (it for size in (1, 2) for it in combinations(mixer.units, size)):
            names = {it.name for it in chosen}
            expected = names.union(*(requires.get(name, ()) for name in names))
            assert {it.name for it in mixer.taken(chosen)} == expected
            assert set(mixer.mix(chosen).lock.pip) <= {*old, *new}


@pytest.mark.e2e
def test_a_compiler_a_controller_and_a_conda_package_can_each_be_taken_alone(tmp_path):
    log = tmp_path / "log"
    old = spec(replace(SMALL, packages=Packages(conda=("jq=1.6",))), log)
    changes = {"gcc": "12", "controller": Controller.MPI, "packages": Packages(conda=("jq=1.7",))}
    new = spec(replace(SMALL, **changes), log)
    mixer = LockMixer(old, new, log)
    units = {it.name: it for it in mixer.units}
    for name, expected in [("gcc", "12 1.6"), ("controller", "11 1.6 mpi"), ("jq", "11 1.7")]:
        lock = mixer.mix([units[name]]).lock
        toolchain, python = conda_packages(lock, "toolchain"), conda_packages(lock, "python")
        found = [toolchain["gxx_linux-64"].version[:2], python["jq"].version[:3]]
        assert " ".join(found + ["mpi"] * ("openmpi" in toolchain)) == expected


def test_secrets_are_compared_and_not_shown_and_what_the_failure_names_comes_first():
    old = EnvironmentSpec(
        replace(SMALL, env={"API_TOKEN": "a", "HOSTNAME": "a", "NCCL_ALGO": "ring"})
    )
    new = EnvironmentSpec(replace(SMALL, env={"API_TOKEN": "b", "HOSTNAME": "b", "COLOUR": "red"}))
    ranked = [it.difference for it in likeliest_first(differences(old, new), "bad COLOUR")]
    assert [it.name for it in ranked] == ["COLOUR", "NCCL_ALGO", "API_TOKEN", "HOSTNAME"]
    assert (ranked[2].kind, ranked[2].old[:4], ranked[2].new[:4]) == (Kind.VARIABLE, "***#", "***#")


def test_the_packages_and_variables_of_a_shipped_project_are_part_of_the_stack():
    found = [
        Difference(Kind.PYPI, "attrs", "1.0.0", "1.0.1"),
        Difference(Kind.PYPI, "horovod", "1.0.0", "1.0.1"),
        Difference(Kind.VARIABLE, "COLOUR", "a", "b"),
        Difference(Kind.VARIABLE, "HOROVOD_CYCLE_TIME", "1", "2"),
    ]
    ranked = [it.difference.name for it in likeliest_first(found)]
    assert ranked == ["horovod", "HOROVOD_CYCLE_TIME", "attrs", "COLOUR"]


@pytest.mark.e2e
def test_a_cuda_build_that_is_named_is_solved_with_no_driver(tmp_path):
    layer = solve_conda({"": ["python=3.11", "pytorch ==2.5.1 cuda*"]}, "2.28", tmp_path / "log")[
        ""
    ]
    assert [it.build[:4] for it in layer if it.name == "pytorch"] == ["cuda"]
