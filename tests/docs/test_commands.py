"""Runs each command of the guides and of `--help` that needs only git and a shell.

test_coverage.py sees to those of the README and the tutorial.
"""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from stackbisect.cli.examples import EXAMPLES, examples_of
from stackbisect.model.errors import UsageError
from tests.docs.pages import PAGES, README, TUTORIAL, commands_of
from tests.support.cells import Tiny
from tests.support.in_process import stackbisect
from tests.support.repositories import Repo
from tests.support.shell_lines import commands_in, parsed
from tests.support.starters import with_the_commands_on_path

SOURCE = {
    "Makefile": "sum: sum.txt\n\tcp sum.txt sum\n",
    "check.sh": '#!/bin/sh\ngrep -qx 3 sum || { echo "error: the sum is $(cat sum)"; exit 1; }\n',
    "bench.sh": '#!/bin/sh\necho "took $(cat sum.txt) s"\n',
    "sum.txt": "3\n",
}
TEST = "def test_sum():\n    assert open('sum.txt').read() == '3\\n'\n"
# The names that the docs give to the good revision, and to the one that breaks it.
GOOD, BAD = ("v1.0", "v1.2", "GOOD"), ("BAD", "3f2a1c9")
SEARCHES, OF_RUNS = ("bisect", "explain", "qualify"), ("report", "resume", "triage")
RUNS = ("reports/", "shards/")


def runs_here(arguments):
    try:
        given = vars(parsed(arguments))
    except (UsageError, TypeError):  # A mention, or `--help`.
        return False
    name, paths = arguments[0], [it for it in arguments[1:] if not it.startswith("-")]
    placeholders = {it for it in paths if re.fullmatch(r"[A-Z_]+\.*", it)} - {*GOOD, *BAD, "HEAD"}
    if placeholders or any(it.endswith(".toml") for it in paths):
        return False
    if name in OF_RUNS:
        return paths[0].startswith(RUNS)
    if name in SEARCHES:
        return bool(given["run"]) and not (given["project"] or given["repo"] or given["slurm"])
    if name == "cache":
        return given["action"] != "fetch" and not given.get("store")
    return name in ("init", "completion") or bool(given.get("list") or given.get("export"))


def expanded(word):
    return sorted(Path().glob(word)) if word.startswith(RUNS) and "*" in word else [word]


def chosen():
    lines = [
        it.arguments
        for page in PAGES
        for it in commands_of(page)
        if page not in (README, TUTORIAL) and it.words[0] == "stackbisect" and it.arguments[1:]
    ]
    lines += [words[1:] for command in EXAMPLES for words in commands_in(examples_of(command))]
    for line in sorted({shlex.join(it) for it in lines if it[0] != "COMMAND" and runs_here(it)}):
        needs_trials = line.split()[0] in SEARCHES + OF_RUNS
        yield pytest.param(line, marks=[pytest.mark.e2e] * needs_trials)


@pytest.fixture(scope="module")
def surroundings(tmp_path_factory):
    """Nothing of this machine's is in reach: no daemon, and no cache or store but the test's."""
    directory = tmp_path_factory.mktemp("docs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STACKBISECT_CACHE", str(directory / "cache"))
        patch.setenv("DOCKER_HOST", f"unix://{directory}/no-daemon")
        patch.delenv("STACKBISECT_STORE", raising=False)
        yield directory


@pytest.fixture(scope="module")
def checkout(surroundings):
    repo = Repo(surroundings / "checkout")
    for name, text in SOURCE.items():
        (repo.path / name).write_text(text)
        (repo.path / name).chmod(0o755)
    for names, files in ((GOOD, None), (BAD, {"sum.txt": "4\n"})):
        repo.commit(files)
        for name in names:
            repo.git("tag", name)
    repo.branch("my-branch", "main")
    repo.commit({"tests/test_sum.py": TEST})
    repo.git("checkout", "--quiet", "main")
    (repo.path / "test_repro.py").write_text(TEST)
    return repo


@pytest.fixture(scope="module")
def nightlies(surroundings):
    """A green run in two shards, and a red one."""
    tiny = Tiny.make(surroundings / "nightlies", "ab")
    tiny.merge("reports/monday", *tiny.shards("shards", 2, "matrix"))
    tiny.repo.commit({"broken": "b\n"})
    tiny.run("reports/tuesday", "matrix")
    return tiny


def bring_runs(arguments, nightlies):
    """Each that the command names is there: a green one to render, or else a red one."""
    for runs in RUNS:
        shutil.copytree(nightlies.directory / runs, runs)
    for run in (it for it in arguments if it.startswith("reports/") and not Path(it).exists()):
        shutil.copytree("reports/monday" if arguments[0] == "report" else "reports/tuesday", run)


@pytest.mark.parametrize("line", [*chosen()])
def test_a_command_does_its_job(line, checkout, request, monkeypatch, tmp_path):
    name, *_ = arguments = shlex.split(line)
    monkeypatch.chdir(shutil.copytree(checkout.path, tmp_path / "here"))
    if name in OF_RUNS:
        bring_runs(arguments, request.getfixturevalue("nightlies"))
    arguments = [path for word in arguments for path in expanded(word)]
    out = tmp_path / "out" if name in SEARCHES else None

    ran = stackbisect(*arguments, out=out, env={"PATH": with_the_commands_on_path()})

    assert ran.code == (1 if name in ("qualify", "resume") else 0)
    if name in SEARCHES:
        assert checkout.git("rev-parse", "BAD") in json.dumps(ran.result)
