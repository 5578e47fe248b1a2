"""A Python trial imports its revision's code, however the project is installed, or stops."""

import os
import shutil
import subprocess
import sys

import pytest

from stackbisect.model.errors import UsageError
from tests.builds.isolation.bench import trying
from tests.support.in_process import stackbisect
from tests.support.repositories import Repo, snapshot
from tests.support.reproducers import reproduce

pytestmark = pytest.mark.usefixtures("empty_cache")

# As for pytest and every other console script, the working directory is not on its path.
SHOW = "python -P -c 'import toy.core; print(toy.core.VALUE)'"
PYPROJECT = '[project]\nname = "toy"\nversion = "1"\n'
# It comes before Python's own finders, as those of meson-python and scikit-build-core do.
FINDER = """
import importlib.util, os, sys
class Finder:
    def find_spec(name, path=None, target=None):
        place = os.path.join({root!r}, *name.split("."))
        for file in (place + "/__init__.py", place + ".py"):
            if name.startswith("toy") and os.path.exists(file):
                return importlib.util.spec_from_file_location(name, file)
sys.meta_path.insert(0, Finder)
"""


@pytest.fixture
def repo(tmp_path):
    return Repo(tmp_path / "my project")


@pytest.fixture
def site(repo, monkeypatch):
    """That of an active virtual environment, which lies inside the user's tree."""
    venv = repo.path / ".venv"
    subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", venv])
    (repo.path / ".git/info/exclude").write_text(".venv\n")
    monkeypatch.setenv("PATH", f"{venv}/bin:{os.environ['PATH']}")
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
        monkeypatch.delenv(name, raising=False)
    return next(venv.glob("lib/python*/site-packages"))


def history(repo, root="src/"):
    files = {"pyproject.toml": PYPROJECT, f"{root}toy/__init__.py": ""}
    for value in ("old", "new"):
        repo.commit(files | {f"{root}toy/core.py": f"VALUE = {value!r}\n"}, tag=value)
    return repo.path / root


def by_pth(root, site, _):
    (site / "toy.pth").write_text(f"{root}\n")


def by_finder(root, site, _):
    (site / "toy_finder.py").write_text(FINDER.format(root=str(root)))
    (site / "toy.pth").write_text("import toy_finder\n")


def by_last_finder(root, site, _):
    """That of setuptools comes after Python's own."""
    by_finder(root, site, _)
    (site / "toy_finder.py").write_text(FINDER.format(root=str(root)).replace("(0, ", "(9, "))


def by_link(root, site, _):
    (site / "toy").symlink_to(root / "toy")


def by_variable(root, _, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(root))


def from_another_clone(root, site, _):
    by_pth(shutil.copytree(root / "toy", site.parents[4] / "clone/toy").parent, site, _)


def by_hand(command):
    return subprocess.check_output(["sh", "-c", command], cwd="/", text=True).strip()


@pytest.mark.parametrize(
    ("install", "root"),
    [
        *((it, "src/") for it in (by_pth, by_finder, by_link, by_variable, from_another_clone)),
        *((it, "") for it in (by_pth, by_last_finder)),
    ],
)
def test_the_checkout_wins(repo, site, monkeypatch, install, root):
    install(history(repo, root), site, monkeypatch)
    assert by_hand(SHOW) == "new"
    with trying(repo, SHOW) as trial:
        assert trial("old") == "old"


def test_it_wins_over_a_path_in_the_command_and_in_child_processes(repo, site):
    root = history(repo)
    child = f"import os; os.chdir('/'); os.system({SHOW!r})"
    (script := repo.path.parent / "parent.py").write_text(child)
    with trying(repo, f"PYTHONPATH='{root}' python {script}") as trial:
        assert trial("old") == "old"


@pytest.mark.parametrize("install", [by_pth, by_finder, by_last_finder])
def test_a_package_that_moved_is_found_and_a_later_module_is_not(repo, site, install):
    history(repo, "")
    (repo.path / "src").mkdir()
    repo.git("mv", "toy", "src")
    repo.commit({"src/toy/later.py": "", "src/toy/core.py": "VALUE = 'moved'"})
    install(repo.path / "src", site, None)
    with trying(repo, f"{SHOW}; python -P -c 'import toy.later' 2>&1 | tail -n 1") as trial:
        assert trial("old") == "old\nModuleNotFoundError: No module named 'toy.later'"


def test_a_version_file_that_the_installer_wrote_is_still_there(repo, site):
    by_pth(root := history(repo), site, None)
    (root / "toy/_version.py").write_text("print('1.2')")
    before = snapshot(root)
    with trying(repo, f"python -c 'import toy._version'; {SHOW}") as trial:
        assert trial("old") == "1.2\nold"
    assert snapshot(root) == before


def test_the_users_own_sitecustomize_still_runs(repo, site):
    by_pth(history(repo), site, None)
    (site / "sitecustomize.py").write_text("print('customized')")
    with trying(repo, SHOW) as trial:
        assert trial("old") == "customized\nold"


def test_a_program_of_the_users_tree_on_the_path_is_the_revisions(repo, site, monkeypatch):
    (tool := repo.path / "bin/tool").parent.mkdir()
    tool.touch(0o755)
    for value in ("old", "new"):
        repo.commit({"bin/tool": f"#!/bin/sh\necho {value}"}, tag=value)
    monkeypatch.setenv("PATH", f"{tool.parent}:{os.environ['PATH']}")
    with trying(repo, "tool") as trial:
        assert trial("old") == "old"


def test_the_checkout_wins_over_an_installed_copy_where_the_check_is_python(repo, site):
    shutil.copytree(history(repo) / "toy", site / "toy")
    with trying(repo, SHOW) as trial:
        assert trial("old") == "old"


def test_an_installed_copy_stops_the_run_even_if_the_check_hides_the_error(repo, site):
    shutil.copytree(history(repo) / "toy", site / "toy")
    with trying(repo, f"nice {SHOW} || true") as trial:
        assert trial("new") == "new"  # That copy is this very code.
        with pytest.raises(UsageError, match=r"imports toy from .*site-packages/toy/") as stopped:
            trial("old")
    assert "--build" in stopped.value.remedy


def test_a_copy_that_the_build_installed_is_the_revisions(repo, site):
    shutil.copytree(history(repo) / "toy", site / "toy")
    build = f"rm -r '{site}/toy'; cp -a src/toy '{site}'; touch '{site}/toy/generated.py'"
    with trying(repo, SHOW, build) as trial:
        assert [trial(it) for it in ("old", "new", "old")] == ["old", "new", "old"]


def test_another_projects_package_of_the_same_name_is_left_alone(repo, site):
    repo.commit({"src/utils/__init__.py": "OURS = 1", "src/utils/ours.py": ""})
    (site / "utils").mkdir()
    (site / "utils/__init__.py").write_text("print('theirs')")
    with trying(repo, "python -c 'import utils'") as trial:
        assert trial("HEAD") == "theirs"


def test_a_compiled_module_of_the_users_tree_stops_the_run(repo, site):
    by_finder(root := history(repo), site, None)
    finder = FINDER.format(root=str(root)).replace('place + ".py"', 'place + ".so"')
    (site / "toy_finder.py").write_text(finder)
    (root / "toy/native.so").touch()
    with (
        trying(repo, "python -c 'import toy.native'") as trial,
        pytest.raises(UsageError, match=r"imports toy\.native from"),
    ):
        trial("old")


@pytest.mark.parametrize("python", ["python -I", "env -u PYTHONPATH python"])
def test_a_python_that_is_out_of_reach_is_seen_to_load_the_users_tree(repo, site, python):
    by_pth(history(repo), site, None)
    check = ["--run", SHOW.replace("python", python), "--repo", repo.path]
    ran = stackbisect("bisect", "old", "new", *check, out=repo.path.parent / "out")
    assert ran.code == 2
    assert f"The check on old imports toy from {repo.path}/src/toy/__init__.py" in ran.text


def test_the_commit_that_adds_a_feature_is_not_blamed_for_its_break(repo, site):
    test = "import unittest, toy\nclass T(unittest.TestCase):\n def test_one(self): toy.one()\n"
    longer = f"{test} def test_two(self): assert toy.two() == 2\n"
    code = "def one(): return 1\ndef two(): return {}\n"
    commits = repo.line(
        6,
        {
            0: {"src/toy/__init__.py": "def one(): return 1\n", "tests/test_toy.py": test},
            2: {"src/toy/__init__.py": code.format(2), "tests/test_toy.py": longer},
            4: {"src/toy/__init__.py": code.format(3)},
        },
    )
    by_pth(repo.path / "src", site, None)
    before, out = snapshot(repo.path / "src"), repo.path.parent / "out"
    check = ["--run", "python -m unittest discover -s tests", "--repo", repo.path]
    assert stackbisect("bisect", commits[0], "HEAD", *check, out=out).blamed == [commits[4]]
    assert snapshot(repo.path / "src") == before
    assert reproduce(out, {"PATH": f"{site.parents[2]}/bin:/usr/bin:/bin"}).code == 0
