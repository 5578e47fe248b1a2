"""The files that a failure points to, on real repositories and real tracebacks."""

import sys
from types import SimpleNamespace

import pytest

from stackbisect.model.observation import Observation, Verdict
from stackbisect.probes.suite import SuiteCheck
from stackbisect.sources.repository import Repository
from stackbisect.workflows.bisect.hints import _guesses, _Tree
from tests.support.in_process import stackbisect
from tests.support.repositories import Repo

PACKAGE = {
    "src/sums/__init__.py": "from .core import mean\n",
    "src/sums/core/__init__.py": "from sums.core.stats import average as mean\n",
    "src/sums/core/stats.py": "from sums import limits\ndef average(): return 6 / limits.RANKS\n",
    "src/sums/limits.py": "RANKS = 2\n",
    "tests/test_mean.py": "import sums\ndef test_mean(): assert sums.mean() == 3\n",
}
STATS = "src/sums/core/stats.py"
CHECK = f"PYTHONPATH=src {sys.executable} -B -c 'import sums; sums.mean()'"
PYTEST = f"PYTHONPATH=src {sys.executable} -B -m pytest -q tests"


def bisected(tmp_path, check, changes):
    repo = Repo(tmp_path / "repo")
    good, commits = repo.commit(PACKAGE), repo.line(32, changes)
    flags = ["--repo", repo.path, "--runtime=host", "--run", check, "--no-explain"]
    ran = stackbisect("bisect", good, "HEAD", *flags, out=tmp_path / "out")
    tried = [it["commit"] for it in ran.events("trial-ran") if it["commit"] in commits[:-1]]
    return ran, commits, list(dict.fromkeys(map(commits.index, tried)))


@pytest.mark.parametrize(("check", "body"), [(CHECK, "1 / 0"), (PYTEST, "6")])
def test_the_traceback_or_the_tests_imports_lead_to_the_commit(tmp_path, check, body):
    ran, commits, tried = bisected(tmp_path, check, {4: {STATS: f"def average(): return {body}\n"}})
    assert ran.blamed == [commits[4]]
    assert f"the failure points to {STATS}: trying 1 commit first" in ran.text
    assert sorted(tried) == [3, 4]


def test_a_commit_that_only_touches_the_file_of_the_traceback_is_not_blamed(tmp_path):
    changes = {4: {STATS: f"{PACKAGE[STATS]}# A note.\n"}, 20: {"src/sums/limits.py": "RANKS = 0"}}
    ran, commits, tried = bisected(tmp_path, CHECK, changes)
    assert ran.blamed == [commits[20]]
    assert tried[0] == 4
    assert len(tried) <= 5 + 2


@pytest.fixture
def tree(tmp_path):
    repo = Repo(tmp_path)
    files = {
        "ops/cuda/scale.cu": "__global__ void scale_k() {}",
        "ops/cuda/other.cu": "__global__ void rescale_k() {}",
        "ops/cuda/CMakeLists.txt": "cuda_add_library(kernels scale.cu)",
        "ops/CMakeLists.txt": "add_subdirectory(cuda)",
        "docs/kernels.md": "scale_k is in scale.cu",
    }
    return _Tree(Repository(tmp_path), repo.commit(PACKAGE | files))


def test_a_kernel_leads_to_its_source_and_to_the_file_that_builds_it(tree):
    assert tree.behind_kernels(["scale_k"]) == {"ops/cuda/scale.cu", "ops/cuda/CMakeLists.txt"}


def test_an_installed_copy_is_recognised_and_another_packages_file_is_not(tree):
    names = ["/env/site-packages/sums/core/stats.py", "/env/site-packages/scipy/limits.py"]
    assert tree.find_all(names) == {STATS}


@pytest.mark.parametrize(("verdict", "hints"), [(Verdict.CRASH, True), (Verdict.WRONG, False)])
def test_errors_in_the_log_of_a_check_that_only_compared_values_are_no_hint(
    tree, tmp_path, verdict, hints
):
    (tmp_path / "log").write_text(f"[{STATS}:2] Connection closed by peer\n")
    failing = SimpleNamespace(observation=Observation(verdict, "it failed"), log="log")
    ends = SimpleNamespace(
        probe=SuiteCheck("gradient-average"), failing=failing, passing=SimpleNamespace(log=None)
    )
    assert any(_guesses(tree, ends, SimpleNamespace(path=tmp_path))) == hints
