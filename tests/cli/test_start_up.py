"""A command loads only the slow libraries that it uses. Each costs 10 to 120 ms of every start."""

import subprocess
import sys

import pytest

from tests.support.repositories import Repo

SLOW = {
    *("docker", "elftools", "git", "installer", "jinja2", "numpy"),
    *("pydantic", "rattler", "requests", "rich"),
}
ALWAYS = {"pydantic", "rich"}


@pytest.fixture(autouse=True)
def no_name_that_looks_like_a_token(monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


def slow_libraries(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "stackbisect", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    imports = [line for line in done.stderr.splitlines() if line.startswith("import time:")]
    return SLOW & {line.rpartition("|")[2].strip().partition(".")[0] for line in imports}


@pytest.mark.parametrize(
    ("arguments", "needed"),
    [
        (["--help"], set()),
        (["--version"], set()),
        (["inspect", sys.executable], ALWAYS),
        (["matrix", "--list", "--runtime=conda"], ALWAYS | {"jinja2"}),
    ],
)
def test_a_command_loads_what_it_needs(arguments, needed):
    assert slow_libraries(*arguments) == needed


def test_a_bisection_on_the_host_loads_nothing_for_the_network(tmp_path, empty_cache):
    repo = Repo(tmp_path / "repo")
    good, *_, bad = repo.line(3, {1: {"bug": ""}})
    flags = ["--repo", repo.path, "--run", "test ! -e bug", "--out", tmp_path / "out"]
    loaded = slow_libraries("bisect", good, bad, *flags)
    assert loaded == ALWAYS | {"git", "jinja2", "numpy"}
