"""What `init` writes, in the cells that it chose, with conda-forge's tools."""

import pytest

from tests.support.in_process import stackbisect
from tests.support.manual import typed
from tests.support.starters import broken_project

pytestmark = pytest.mark.e2e


@pytest.mark.parametrize("kind", ["make", "cmake", "python"])
def test_each_cell_passes_before_the_bug_and_the_bug_is_found(kind, tmp_path):
    repo, culprit, flags = broken_project(tmp_path / "project", kind)
    assert stackbisect("init", repo.path, *flags).code == 0

    ran = typed("nox -s bisect -- GOOD BAD", fill={"GOOD": "v1", "BAD": "HEAD"}, cwd=repo.path)
    assert (ran.code, ran.blamed, ran.result["runtime"]) == (0, [culprit], "conda")
    repo.git("checkout", "--quiet", "v1")
    assert_both_cells_pass(typed("nox -s matrix", cwd=repo.path))


def test_a_repository_keeps_its_own_noxfile(tmp_path):
    repo, _, _ = broken_project(tmp_path / "project", "make")
    repo.git("checkout", "--quiet", "v1")
    repo.commit({"noxfile.py": "import nox\n"})
    assert stackbisect("init", repo.path).code == 0
    assert_both_cells_pass(typed("nox -f stackbisect-noxfile.py -s matrix", cwd=repo.path))


def assert_both_cells_pass(ran):
    checks = [(it["probe"], it["verdict"]) for cell in ran.result["cells"] for it in cell["checks"]]
    assert (ran.code, checks) == (0, [("run", "pass")] * 2)
