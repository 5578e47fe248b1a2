"""A search builds ahead where the project allows it, and that changes no answer."""

import os
import subprocess
import sys
import threading
import time

import pytest

from stackbisect.builds.ahead import BuildsAhead
from stackbisect.runner import trials
from stackbisect.storage.cache import files
from stackbisect.storage.cache.files import cache_directory, remove_tree
from tests.support.in_process import stackbisect
from tests.support.shortcuts import FILES, Toy

CULPRIT = 11


@pytest.fixture
def toy(tmp_path, empty_cache, monkeypatch):
    monkeypatch.setattr(trials, "has_room_for_a_second_build", lambda _: True)
    make_way = BuildsAhead.make_way

    def let_it_begin(ahead):
        """On a busy machine, a check may be over before a niced build has its checkout."""
        make_way(ahead)
        while ahead.beside_probes and not all(it.result.done() for it in ahead._jobs.values()):
            if subprocess.call(["flock", "-n", tmp_path / "busy", "true"]):
                return
            time.sleep(0.05)

    monkeypatch.setattr(BuildsAhead, "make_way", let_it_begin)
    return Toy(tmp_path)


def bisect(toy, beside, *flags, concurrent="true", culprit=CULPRIT, before=":", first=""):
    """Returns the run, its commits and each build's niceness. The check runs `beside` if a build
    is under way, and an early build lasts until a check has begun or half a second has passed.

    Each build begins with `before`, and the check with `first`.
    """
    busy, nice, checked = (toy.directory / it for it in ("busy", "nice", "checked"))
    linger = f"rm -f {checked}; for i in 1 2 3 4 5; do [ -e {checked} ] || sleep 0.1; done"
    early = f"[ $(nice) != 19 ] || flock -s {busy} sh -c '{linger}'"
    make = f"nice >> {nice}; {before}; {early}; make -s install"
    toy.use("-O0", make, concurrent)
    changes = {n: {"src/other.c": f"int other = {n};\n"} for n in range(1, 16)}
    commits = toy.repo.line(16, {0: FILES} | changes | {culprit: {"toy/value.py": "VALUE = 1\n"}})
    check = f"flock -n {busy} true || {{ {beside}; }}; touch {checked}; {sys.executable} -S -m toy"
    where = ["--project", toy.project, "--runtime", "host", "--no-explain", "--run", first + check]
    ran = stackbisect("bisect", commits[0], commits[-1], *where, *flags, out=toy.directory / "out")
    return ran, commits, set(map(int, nice.read_text().split()))


def test_only_the_first_run_of_a_revision_between_the_ends_has_a_build_beside_it(toy):
    ran, commits, niceness = bisect(toy, "echo crow''ded")
    assert (ran.blamed, niceness) == ([commits[CULPRIT]], {os.nice(0), 19})
    tried, crowded = [commits[0], commits[-1]], []
    for trial in ran.events("trial-ran"):
        if "crowded" in (ran.out / trial["log"]).read_text():
            crowded.append(trial["commit"])
            assert trial["commit"] not in tried
        tried.append(trial["commit"])
    assert crowded
    assert {it["commit"] for it in ran.events("build-ended")} == set(tried)


def test_a_check_that_fails_beside_a_build_blames_no_other_commit(toy):
    same_failure = "echo 'VALUE = 1' > toy/value.py"
    ran, commits, _ = bisect(toy, same_failure, culprit=14)
    assert ran.blamed == [commits[14]]


def test_a_check_that_is_skipped_beside_a_build_runs_alone_from_then_on(toy):
    ran, *_ = bisect(toy, "exit 125", "--max-runs", "7")
    runs = [(it["commit"], it["observation"]["verdict"]) for it in ran.events("trial-ran")]
    skipped = [at for at, (_, verdict) in enumerate(runs) if verdict == "not-run"]
    assert len(skipped) <= 1
    assert all(commit == runs[at][0] for at in skipped for commit, _ in runs[at + 1 : at + 2])


def test_nothing_is_built_ahead_once_the_machine_has_failed_a_build(toy):
    once = toy.directory / "killed"
    killed = f"[ $(nice) = 19 ] || ! mkdir {once} || exit 137"
    bisect(toy, "true", "--max-runs", "5", before=killed)
    assert (toy.directory / "nice").read_text().split().count("19") <= 1


def test_no_checkout_is_being_removed_beside_a_check_that_is_timed(toy, monkeypatch):
    def slowly(directory):
        if threading.current_thread() is not threading.main_thread():
            time.sleep(1)
        remove_tree(directory)

    monkeypatch.setattr(files, "remove_tree", slowly)
    seen, old = toy.directory / "seen", cache_directory("work") / "*-old"
    look = f"ls -d {old} >> {seen};"
    bisect(toy, "true", "--metric", "(1)", "--max-runs", "2", concurrent="false", first=look)
    assert seen.read_text() == ""


def test_nothing_is_built_beside_a_check_that_is_timed(toy):
    seen = toy.directory / "seen"
    bisect(toy, f"touch {seen}", "--metric", "(1)", "--max-runs", "6")
    assert not seen.exists()


def test_nothing_is_built_ahead_unless_the_project_allows_it(toy):
    *_, niceness = bisect(toy, "true", "--max-runs", "5", concurrent="false")
    assert niceness == {os.nice(0)}
