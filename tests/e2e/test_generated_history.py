"""A git history of real Horovod in which one commit's C++ turns the average into a sum."""

import pytest

from tests.support.commands import stackbisect
from tests.support.horovod import SUMMED, edited, horovod_repository
from tests.support.manual import typed

pytestmark = pytest.mark.e2e

GLOO = "horovod/common/ops/gloo_operations.cc"
AVERAGING = "postscale_factor /= process_set.controller->GetSize();"
REPRODUCER = """import torch, horovod.torch as hvd
hvd.init()
assert hvd.size() == 4
mean = hvd.allreduce(torch.tensor([float(hvd.rank())])).item()
assert mean == 1.5, f"the mean of the ranks is {mean}"
"""


@pytest.fixture(scope="module")
def history(cache_for_tests, tmp_path_factory):
    """Returns its path and its culprit. One commit on the way does not build."""
    repo = horovod_repository(tmp_path_factory.mktemp("history") / "horovod")
    setup = (repo.path / "setup.py").read_text()
    changes = {
        1: {"setup.py": "import no_such_module\n"},
        2: {"setup.py": setup},
        3: {GLOO: edited(repo.path / GLOO, AVERAGING, "")},
    }
    commits = repo.line(6, changes)
    return repo.path, commits[3]


def test_training_on_two_ranks_blames_the_commit(history, tmp_path):
    path, culprit = history
    ran = stackbisect(
        "bisect", "start", "HEAD", "--repo", path, "--runtime=conda", out=tmp_path / "out"
    )
    assert (ran.code, ran.blamed, ran.result["probe"]) == (0, [culprit], "gradient-average")
    assert SUMMED in ran.text
    assert ran.result["symptom"]["evidence"][0]["rows"] == [
        ["expected", "0.2", "0.36", "0.488", "0.5904"],
        ["observed", "0.4", "0.64", "0.784", "0.8704"],
    ]


def test_the_users_own_script_on_four_ranks_blames_it_too(history, tmp_path):
    path, culprit = history
    (tmp_path / "repro.py").write_text(REPRODUCER)
    ran = typed(
        "stackbisect bisect GOOD BAD --repo ~/horovod --script repro.py --ranks 4",
        "--no-explain",
        fill={"GOOD": "start", "BAD": "HEAD", "~/horovod": path},
        cwd=tmp_path,
    )
    assert (ran.code, ran.blamed) == (0, [culprit])
    assert "the mean of the ranks is 6.0" in ran.text
