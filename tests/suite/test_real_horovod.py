"""Bisections and probes in a cell, on a real CPU build of Horovod."""

from dataclasses import replace

import pytest

from stackbisect.probes.base import Target
from stackbisect.probes.nccl_loaded import NcclLoaded
from tests.support.commands import stackbisect
from tests.support.horovod import CPU_CELL, OPTIMIZER, SUM_FOR_AVERAGE, SUMMED, edited


@pytest.fixture(scope="module")
def repo(horovod_repo, horovod_bench):
    summing = edited(horovod_repo.path / OPTIMIZER, *SUM_FOR_AVERAGE)
    horovod_repo.commit({OPTIMIZER: summing}, tag="summed")
    return horovod_repo


def test_the_command_blames_the_commit_that_sums(repo, tmp_path):
    where = ["--repo", repo.path, "--cell", CPU_CELL, "--runtime", "conda"]
    where += ["--repro-rate=1", "--confidence=0.9"]  # The e2e tier confirms it in full.
    ran = stackbisect("bisect", "start", "summed", *where, "--no-explain", out=tmp_path / "out")
    assert (ran.code, ran.blamed) == (0, [repo.git("rev-parse", "summed")])
    assert SUMMED in ran.text
    assert ran.result["symptom"]["evidence"][0]["rows"] == [
        ["expected", "0.2", "0.36", "0.488", "0.5904"],
        ["observed", "0.4", "0.64", "0.784", "0.8704"],
    ]
    assert ran.result["probe"] == "gradient-average"
    assert {name.partition("/")[0] for name in ran.result["also_differ"]} == {"training"}
    assert "cpu-only" in [fixup["name"] for fixup in ran.result["fixups"]]
    assert len(list((ran.out / "logs").glob("*-checks-*.log"))) == 2
    at_start = {it["probe"] for it in ran.events("trial-ran") if it["label"] == "start"}
    assert "allreduce/sum" not in at_start


def test_a_command_in_the_checkout_imports_the_built_horovod(repo, tmp_path):
    where = ["--project", "horovod", "--repo", repo.path, "--cell", CPU_CELL, "--runtime", "conda"]
    check = ["--run", "python -c 'import horovod.torch.mpi_lib_v2'", "--max-runs", "2"]
    ran = stackbisect("bisect", "start", "summed", *where, *check, out=tmp_path / "out")
    assert [it["observation"]["verdict"] for it in ran.events("trial-ran")] == ["pass", "pass"]


def test_a_horovod_without_nccl_does_not_pass_for_one_with_it(
    horovod_bench, cuda_environment, tmp_path
):
    runner, build = horovod_bench
    stack, library = runner.stack, cuda_environment.contents.nccl_library
    preloaded = {**stack.expose(build).variables, "LD_PRELOAD": library}
    target = Target(stack.cell, stack.environment, build.directory, tmp_path, tmp_path / "log", 300)
    observation = NcclLoaded().observe(replace(target, variables=preloaded, nccl_library=library))
    assert observation.signature == "wrong: no shared NCCL"


def test_a_secret_that_a_failing_rank_prints_stays_in_no_file(stack):
    """Not even the stump of it, where the line is cut."""
    raises = "raise ValueError('x' * 279 + os.environ['HUB_TOKEN'])"
    (file := stack.directory / "tell.py").write_text(f"import os\ndef tell(world):\n    {raises}")
    (matrix := stack.directory / "probes.toml").write_text(
        f'[[probe]]\nname = "tell"\nfunction = "{file.name}:tell"'
    )
    env = {"HUB_TOKEN": "Zq7horse-battery-staple"}
    ran = stack.probe("--matrix", matrix, "--probe=tell", env=env)
    assert ran.code == 1 and "x***" in str(ran.result)
    assert not [it for it in ran.out.rglob("*") if it.is_file() and b"Zq7h" in it.read_bytes()]
