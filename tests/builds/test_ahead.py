"""Builds that are made early: handed over, waited for, or cancelled with all that they started."""

import os
from concurrent.futures import wait
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

from stackbisect.builds import ahead as module
from stackbisect.builds.ahead import BuildsAhead, Wanted
from stackbisect.builds.builders import Build
from stackbisect.builds.compiler import judge_build
from stackbisect.builds.shortcuts import ShortcutBuilder
from stackbisect.model.observation import Observation, Verdict
from stackbisect.system.process import Command, run

NOW, EARLY, LATER = (Wanted(it, plain=True) for it in ("now", "early", "later"))


class Builds:
    """Each build runs a real shell, which writes its ID to a pipe and then runs `script`."""

    def __init__(self, directory):
        self.directory, self.script, self.begun, self.ended = directory, "true", [], []
        os.mkfifo(directory / "pid")
        self.ahead = BuildsAhead(self._build, directory)

    def _build(self, wanted, log):
        self.begun.append(wanted)
        done = run(Command(["sh", "-c", f"echo $$ > pid; {self.script}"], 600, self.directory), log)
        self.ended.append(wanted)
        failure = judge_build(done)
        return Build(Path(wanted.commit), True, failure=failure)

    def start(self, script, *planned):
        """Plans these, and returns the process of the first once it has begun."""
        self.script = script
        self.ahead.plan([NOW, *planned])
        assert self.take(NOW) is None
        return int((self.directory / "pid").read_text())

    def take(self, wanted):
        return self.ahead.take(wanted, self.directory / "taken.log")


@pytest.fixture
def builds(tmp_path):
    builds = Builds(tmp_path)
    yield builds
    builds.ahead.close()


def test_a_build_is_handed_over_once_with_its_log(builds):
    builds.start("echo compiled $((6 * 7))", EARLY)
    assert builds.take(EARLY).directory == Path("early")
    assert "compiled 42" in (builds.directory / "taken.log").read_text()
    assert builds.take(EARLY) is None
    assert builds.begun == [EARLY]


def test_a_plan_alone_starts_nothing(builds):
    builds.ahead.plan([EARLY])
    builds.ahead.close()
    assert builds.begun == []


def test_a_failure_is_left_for_the_caller_to_repeat(builds):
    builds.start("false", EARLY)
    assert builds.take(EARLY) is None


def test_no_build_follows_one_that_the_machine_failed(tmp_path):
    build = Mock(return_value=Build(Path(), True, failure=Observation(Verdict.INFRA, "killed")))
    ahead = BuildsAhead(build, tmp_path)
    ahead.plan([EARLY, LATER], beside_probes=True)
    ahead.make_way()
    wait([job.result for job in ahead._jobs.values()])
    ahead.close()
    assert build.call_count == 1


def test_quick_flags_are_not_given_up_in_the_background(tmp_path):
    plain, quick = Mock(), Mock()
    plain.niced().is_cached_or_stored.return_value = False
    failed = Build(Path(), True, failure=Observation(Verdict.BUILD_FAILED, "no"))
    quick.niced().build.return_value = failed
    assert ShortcutBuilder(plain, quick, None).niced().build("early", tmp_path, print) is failed


@pytest.mark.parametrize("end", [BuildsAhead.close, lambda it: it.plan([LATER])])
def test_a_build_that_is_no_longer_wanted_is_ended(builds, end):
    pid = builds.start("sleep 600", EARLY)
    end(builds.ahead)
    assert not psutil.pid_exists(pid)
    assert builds.ended == []


def test_a_probe_waits_for_the_build_under_way_and_no_other_begins(builds):
    builds.start("sleep 0.2", EARLY, LATER)
    builds.ahead.make_way()
    assert builds.begun == builds.ended == [EARLY]


def test_a_build_that_other_programs_starve_is_not_waited_for(builds, monkeypatch):
    monkeypatch.setattr(module, "_SECONDS_BETWEEN_LOOKS", 0.05)
    monkeypatch.setattr(module, "_LEAST_PERCENT_LEFT", 101)
    pid = builds.start("sleep 600", EARLY)
    assert builds.take(EARLY) is None
    assert not psutil.pid_exists(pid)


def test_idle_cpus_that_the_build_may_not_use_do_not_count(monkeypatch):
    busy, idle = (Mock(nice=0, idle=it, iowait=0) for it in (2, 100))
    monkeypatch.setattr(psutil, "cpu_times_percent", lambda percpu: [idle, busy, idle])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1})
    assert module._percent_left() == 2
