"""The commands of the README and the tutorial that need no more than git, make and Python.

The others are typed beside the tests of their subject, which have the clusters and the builds.
"""

import json
import subprocess

import pytest

from stackbisect import __version__
from stackbisect.cli.main import COMMANDS
from tests.runtimes.docker.stand_ins import private_mirror
from tests.support.cells import Tiny, kill_after
from tests.support.manual import typed
from tests.support.repositories import Repo
from tests.support.starters import broken_project

pytestmark = pytest.mark.usefixtures("empty_cache")

FORGE = "https://github.com/team/app"
CHECK = "from adding import SUM\n\nassert SUM == 3\n"
TEST = "from adding import SUM\n\ndef test_sum():\n    assert SUM == 3\n"


def test_the_version_and_the_help():
    assert typed("stackbisect --version").text == f"stackbisect {__version__}\n"
    helped = typed("stackbisect COMMAND --help", fill={"COMMAND": "bisect"})
    assert helped.code == 0 and "examples:" in helped.text and "--help-all" in helped.text


def test_the_doctor_says_what_this_machine_lacks(tmp_path):
    with private_mirror({"/pip/": b"<html>", "/noarch/repodata.json": b"{}"}) as url:
        mirrors = {"UV_DEFAULT_INDEX": url, "STACKBISECT_CONDA_CHANNEL": url}
        ran = typed("stackbisect doctor", cwd=tmp_path, env=mirrors)
    assert ran.code == 0
    assert "No Docker daemon" in ran.unwrapped and "releases come from PyPI" in ran.unwrapped


def test_each_shell_finds_its_completion_where_it_is_written(tmp_path):
    env = {"HOME": str(tmp_path)}
    folders = (".local/share/bash-completion/completions", ".zfunc", ".config/fish/completions")
    for folder in folders:
        (tmp_path / folder).mkdir(parents=True)
    typed(
        "stackbisect completion bash > ~/.local/share/bash-completion/completions/stackbisect",
        env=env,
    )
    typed("stackbisect completion zsh > ~/.zfunc/_stackbisect", env=env)
    typed("stackbisect completion fish > ~/.config/fish/completions/stackbisect.fish", env=env)

    bash, zsh, fish = (next((tmp_path / folder).iterdir()) for folder in folders)
    assert all(name in it.read_text() for it in (bash, zsh, fish) for name in COMMANDS)
    assert subprocess.run(["bash", "-c", f". {bash}; complete -p stackbisect"]).returncode == 0
    assert zsh.read_text().startswith("#compdef stackbisect")
    assert "complete -c stackbisect" in fish.read_text()


def test_a_red_nightly_is_resumed_and_triaged(tmp_path, open_report):
    tiny = Tiny.make(tmp_path, "a")
    green = tiny.run("green", "matrix").out
    tiny.repo.git("remote", "add", "origin", f"{FORGE}.git")
    culprit = tiny.repo.commit({"broken": "a\n"}, "Add badly (#7)")
    red = tiny.run("red", "matrix").out
    lines = (red / "journal.jsonl").read_text().splitlines()
    kill_after(red, [json.loads(line)["event"] for line in lines].index("trial-ran") - 1)

    resumed = typed("stackbisect resume RUN", fill={"RUN": red})
    assert (resumed.code, resumed.out, resumed.result["outcome"]) == (1, red, "failed")
    ran = typed("stackbisect triage GREEN_RUN RED_RUN", fill={"GREEN_RUN": green, "RED_RUN": red})
    assert (ran.code, ran.blamed) == (0, [culprit])
    links = open_report(ran.out).locator(".culprit a[href^=http]").all()
    assert [it.get_attribute("href") for it in links] == [
        f"{FORGE}/commit/{culprit}",
        f"{FORGE}/pull/7",
    ]


@pytest.mark.e2e
def test_any_repository(tmp_path):
    repo, culprit, _ = broken_project(tmp_path / "project", "make")
    (repo.path / "check.sh").write_text("#!/bin/sh\n./sum | grep -x 3\n")
    (repo.path / "check.sh").chmod(0o755)
    ran = typed(
        "stackbisect bisect GOOD BAD --build make --run ./check.sh",
        fill={"GOOD": "v1", "BAD": "HEAD"},
        cwd=repo.path,
    )
    assert_the_line_is_named(ran, culprit, "sum.c")


def assert_the_line_is_named(ran, culprit, path="src/adding/__init__.py"):
    assert (ran.code, ran.blamed) == (0, [culprit])
    assert {line["path"] for line in ran.result["lines"]} == {path}


@pytest.mark.e2e
class TestInAPythonRepository:
    """The package is not installed, and the reproducers are not committed."""

    @pytest.fixture
    def repo(self, tmp_path, monkeypatch):
        monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # Ours are slow to import.
        repo = Repo(tmp_path / "adding")
        files = {"pyproject.toml": '[project]\nname = "adding"\nversion = "1"\n'}
        files |= {"src/adding/__init__.py": "SUM = 3\n", "tests/test_sum.py": TEST}
        repo.commit(files, tag="v1.0")
        repo.culprit = repo.line(3, {1: {"src/adding/__init__.py": "SUM = 4\n"}})[1]
        (repo.path / "repro.py").write_text(CHECK)
        (repo.path / "test_repro.py").write_text(TEST)
        return repo

    def test_its_own_test(self, repo):
        ran = typed("stackbisect bisect v1.0 HEAD --run 'pytest tests/test_sum.py'", cwd=repo.path)
        assert_the_line_is_named(ran, repo.culprit)

    def test_a_new_test_and_no_good_revision(self, repo):
        ran = typed("stackbisect bisect --bad HEAD --run 'pytest test_repro.py'", cwd=repo.path)
        assert_the_line_is_named(ran, repo.culprit)

    def test_a_script_and_no_good_revision(self, repo):
        ran = typed("stackbisect bisect --bad HEAD --script repro.py", cwd=repo.path)
        assert_the_line_is_named(ran, repo.culprit)
