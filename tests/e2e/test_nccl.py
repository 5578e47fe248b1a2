"""Real torch and Horovod over an NCCL that is built from source."""

from dataclasses import replace

import pytest

from stackbisect.config.matrix import load_matrix
from stackbisect.probes.base import Target
from stackbisect.probes.nccl_loaded import NcclLoaded
from tests.small_nccl.history import SOURCE, cell_flags, change, nccl_repository, project_flags
from tests.support.commands import stackbisect
from tests.support.horovod import built_horovod, releases
from tests.support.manual import typed

pytestmark = pytest.mark.e2e

CELL = f"""[[include]]
cuda = "12.4"
torch = "1.10.2"
gpu = "V100"
nccl = {{ directory = "{SOURCE}" }}
"""


def test_horovod_calls_the_nccl_built_here_and_another_is_caught(cuda_environment, tmp_path):
    (tmp_path / "matrix.toml").write_text(CELL)
    (cell,) = load_matrix(str(tmp_path / "matrix.toml")).cells
    with built_horovod(releases(), "v0.28.1", cell, tmp_path / "run") as (bench, build):
        stack, exposure = bench.stack, bench.stack.expose(build)
        places = (build.directory, tmp_path, tmp_path / "log")
        target = Target(stack.cell, stack.environment, *places, timeout=300)
        target = replace(target, variables=exposure.variables, nccl_library=exposure.nccl_library)
        assert NcclLoaded().observe(target).summary == "Horovod calls the cell's NCCL, 2.99.7"
        prebuilt = {**exposure.variables, "LD_PRELOAD": cuda_environment.contents.nccl_library}
        shadowed = NcclLoaded().observe(replace(target, variables=prebuilt))
        assert shadowed.signature == "wrong: another NCCL"


def ignoring_the_gpus(repo):
    return change(repo, "makefiles/common.mk", "NVCC_GENCODE ?=", "override NVCC_GENCODE =")


def test_nccls_commits_are_bisected_under_torch_alone(tmp_path):
    repo = nccl_repository(tmp_path / "nccl")
    commits = repo.line(4, {2: ignoring_the_gpus(repo)})
    repo.git("tag", "v2.25.1-1", "start")
    repo.git("tag", "v2.26.2-1")
    added = [f"--repo={repo.path}", "--no-explain"]
    ran = typed("stackbisect bisect v2.25.1-1 v2.26.2-1 --project nccl", *added, cwd=tmp_path)
    assert (ran.blamed, ran.result["probe"]) == ([commits[2]], "kernel-coverage")
    assert {build["project"] for build in ran.events("build-ended")} == {"nccl"}
    assert "torch calls the cell's NCCL, 2.99.7" in ran.text


def test_a_script_on_ranks_is_bisected_through_torch(tmp_path):
    repo = nccl_repository(tmp_path / "nccl")
    fault = change(repo, "src/init.cc", "if (pthread_setattr", "if (!pthread_setattr")
    commits = repo.line(3, {1: fault})
    (script := tmp_path / "start.py").write_text("import torch\ntorch.cuda.nccl.unique_id()\n")
    flags = ["--project", "nccl", "--repo", repo.path, "--runtime", "conda", "--script", script]
    ran = stackbisect("bisect", "start", "HEAD", *flags, "--no-explain", out=tmp_path / "out")
    assert ran.blamed == [commits[1]]
    proof = ran.events("trial-ran")[0]["observation"]["proof"]
    assert proof["NCCL under test"] == "started 2 times on 1 host, and no other NCCL"


def test_the_line_is_found_in_a_commit_of_several_files(tmp_path):
    repo = nccl_repository(tmp_path / "nccl")
    release = change(repo, "src/device/symmetric.cu", "return 4;", "return 3;")
    release |= change(repo, "makefiles/version.mk", "7", "8")
    repo.commit(release | change(repo, "src/init.cc", "cannot", "can never"))
    check = """python -c 'import ctypes; exit(ctypes.CDLL("libnccl.so.2").ncclChannels() != 4)'"""
    flags = [*project_flags(repo), *cell_flags(tmp_path), "--run", check]
    ran = stackbisect("bisect", "start", "HEAD", *flags, out=tmp_path / "out")
    patch = (ran.out / "fix.patch").read_text()
    assert "return 4;" in patch and patch.count("diff --git") == 1


def test_nccls_commits_are_bisected_under_one_build_of_horovod(tmp_path):
    repo = nccl_repository(tmp_path / "nccl")
    commits = repo.line(4, {2: ignoring_the_gpus(repo)})
    flags = ["--project", "nccl", "--repo", repo.path, "--runtime", "conda", "--hold", "v0.28.1"]
    ran = stackbisect("bisect", "start", "HEAD", *flags, "--no-explain", out=tmp_path / "out")
    assert (ran.blamed, ran.result["probe"]) == ([commits[2]], "kernel-coverage")
    assert [build["project"] for build in ran.events("build-ended")].count("horovod") == 1
    assert "Horovod calls the cell's NCCL, 2.99.7" in ran.text
