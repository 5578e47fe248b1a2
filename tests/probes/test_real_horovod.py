"""The probes on a real CPU build of Horovod with real torch, with faults planted in it."""

import shutil
from dataclasses import replace

import pytest

from stackbisect.config.matrix import load_matrix
from stackbisect.config.project import load_project
from stackbisect.observation import Verdict
from stackbisect.probes.base import Target
from stackbisect.probes.commands import Script
from stackbisect.probes.nccl_loaded import NcclLoaded
from stackbisect.probes.suite import SuiteCheck
from stackbisect.sources.source import open_source
from tests.commands import stackbisect
from tests.horovod import (
    CPU_CELL,
    OPTIMIZER,
    SUM_FOR_AVERAGE,
    SUMMED,
    built_horovod,
    edited,
    horovod_repository,
)
from tests.quiet import Quiet


@pytest.fixture(scope="module")
def repo(cache_for_tests, tmp_path_factory):
    repo = horovod_repository(tmp_path_factory.mktemp("horovod") / "repository")
    repo.commit({OPTIMIZER: edited(repo.path / OPTIMIZER, *SUM_FOR_AVERAGE)}, tag="summed")
    return repo


@pytest.fixture(scope="module")
def bench(repo, tmp_path_factory):
    source = open_source(load_project("horovod"), Quiet(), str(repo.path))
    (cell,) = load_matrix("default").select([CPU_CELL])
    with built_horovod(source, "start", cell, tmp_path_factory.mktemp("run")) as bench:
        yield bench


@pytest.fixture
def target(bench, tmp_path):
    """A copy of the build, for a test to damage."""
    workbench, build = bench
    stack = workbench.stack
    copy = replace(build, directory=shutil.copytree(build.directory, tmp_path / "built"))
    (tmp_path / "scratch").mkdir()
    places = (copy.directory, tmp_path / "scratch", tmp_path / "log")
    variables = stack.expose(copy).variables
    return Target(stack.cell, stack.environment, *places, timeout=300, variables=variables)


def plant(target, file, old, new):
    (target.built / file).write_text(edited(target.built / file, old, new))


def test_the_command_blames_the_commit_that_sums(repo, bench, tmp_path):
    where = ["--repo", repo.path, "--cell", CPU_CELL, "--runtime", "conda"]
    ran = stackbisect("bisect", "start", "summed", *where, out=tmp_path / "out")
    assert (ran.code, ran.blamed) == (0, [repo.git("rev-parse", "summed")])
    assert SUMMED in ran.text
    assert ran.result["symptom"]["evidence"][0]["rows"] == [
        ["expected", "0.2", "0.36", "0.488", "0.5904"],
        ["observed", "0.4", "0.64", "0.784", "0.8704"],
    ]
    assert "cpu-only" in [fixup["name"] for fixup in ran.result["fixups"]]


def test_a_command_in_the_checkout_imports_the_built_horovod(repo, bench, tmp_path):
    where = ["--project", "horovod", "--repo", repo.path, "--cell", CPU_CELL, "--runtime", "conda"]
    check = ["--run", "python -c 'import horovod.torch.mpi_lib_v2'", "--max-runs", "2"]
    ran = stackbisect("bisect", "start", "summed", *where, *check, out=tmp_path / "out")
    assert [it["observation"]["verdict"] for it in ran.events("trial-ran")] == ["pass", "pass"]


def test_three_ranks_average_too(target):
    observation = SuiteCheck("gradient-average").observe(replace(target, ranks=3))
    assert observation.summary == "gradients are averaged on 3 CPU ranks"


def test_ranks_that_do_not_share_gradients_are_caught(target):
    plant(target, OPTIMIZER, "if self.process_set.included() and", "if False and")
    assert SuiteCheck("gradient-average").observe(target).signature == "wrong: ranks differ"


def test_an_import_error_is_not_reported_as_missing_gloo(target):
    plant(target, "horovod/torch/mpi_ops.py", "import torch\n", "import torch, no_such_module\n")
    observation = SuiteCheck("gradient-average").observe(target)
    assert observation.verdict is Verdict.CRASH
    assert "no_such_module" in observation.summary


def test_a_horovod_without_nccl_does_not_pass_for_one_with_it(target, cuda_environment):
    library = cuda_environment.contents.nccl_library
    preloaded = {**target.variables, "LD_PRELOAD": library}
    observation = NcclLoaded().observe(replace(target, variables=preloaded, nccl_library=library))
    assert observation.signature == "wrong: no shared NCCL"


@pytest.mark.parametrize(
    ("on_last_rank", "verdict", "summary"),
    [
        ("assert hvd.size() == 3", Verdict.PASS, "exits with 0"),
        ("raise ValueError('bad sum')", Verdict.WRONG, "exits with 1: ValueError: bad sum"),
        ("os.kill(os.getpid(), 11)", Verdict.CRASH, "killed by SIGSEGV"),
        ("os._exit(125)", Verdict.NOT_RUN, "untestable"),
    ],
)
def test_a_script_is_judged_by_the_rank_that_fails(
    target, tmp_path, on_last_rank, verdict, summary
):
    script = tmp_path / "my repro.py"
    script.write_text(
        "import os, torch, horovod.torch as hvd\nhvd.init()\n"
        f"if hvd.rank() == hvd.size() - 1: {on_last_rank}\nhvd.allreduce(torch.ones(1))\n"
    )
    observation = Script(script).observe(replace(target, ranks=3))
    assert (observation.verdict, summary in observation.summary) == (verdict, True), observation
