"""Ctrl-C and SIGTERM, while a build or a probe ignores both."""

import shlex
import shutil
import signal

import psutil
import pytest

from tests.faults.bench import Bench, on_visit

_PLACES = [
    ("in_build", signal.SIGINT),
    pytest.param("in_probe", signal.SIGTERM, marks=pytest.mark.e2e),
]


def assert_stopped(bench, ran):
    assert (ran.code, ran.result["finished"]) == (130, False)
    assert (bench.out / "index.html").exists()
    assert shlex.join(["stackbisect", "resume", str(bench.out)]) in ran.text


@pytest.mark.parametrize(("place", "sent"), _PLACES)
def test_on_the_host(tmp_path, empty_cache, place, sent):
    pids = tmp_path / "pids"
    stubborn = f"trap : INT TERM; echo $$ $(setsid env -i sleep 600 >&- & echo $!) > {pids}"
    hang = on_visit(3, tmp_path / "visits", f"{stubborn}; while :; do sleep 1; done")
    bench = Bench(tmp_path, **{place: hang})
    bench.flags.append("--jobs=2" if place == "in_build" else "--jobs=1")
    with bench.started() as process:
        bench.wait_for(process, lambda: pids.exists() and pids.read_text())
        process.send_signal(sent)
        assert_stopped(bench, bench.finish(process))
    assert [psutil.pid_exists(int(pid)) for pid in pids.read_text().split()] == [False, False]
    assert bench.verdicts[:2] == ["pass", "wrong"]
    bench.assert_answer(bench.resume())


def test_while_git_hangs(tmp_path, empty_cache):
    bench, pids, git = Bench(tmp_path), tmp_path / "pids", tmp_path / "bin/git"
    hang = f"trap '' INT TERM; sleep 600 & echo $$ $! > {pids}; wait"
    git.parent.mkdir()
    git.write_text(
        f'#!/bin/sh\ncase "$PWD $*" in */source*) {hang};; esac\nexec {shutil.which("git")} "$@"\n'
    )
    git.chmod(0o755)
    bench.env["PATH"] = f"{git.parent}:{bench.env['PATH']}"
    with bench.started() as process:
        bench.wait_for(process, lambda: pids.exists() and pids.read_text())
        started = [psutil.Process(int(pid)) for pid in pids.read_text().split()]
        process.send_signal(signal.SIGINT)
        assert_stopped(bench, bench.finish(process))
    assert psutil.wait_procs(started, 30)[1] == []


@pytest.mark.parametrize(("place", "sent"), _PLACES)
def test_in_docker(tmp_path, empty_cache, docker_daemon, slim_cell, place, sent):
    def containers():
        listed = docker_daemon.client.api.containers(all=True)
        return [it for it in listed if str(tmp_path) in str(it["Mounts"])]

    bench = Bench(tmp_path, **{place: "trap : INT TERM; touch waiting; while :; do sleep 1; done"})
    bench.cell = [*slim_cell.flags[2:], "--runtime=docker", "--store", slim_cell.store]
    bench.env["DOCKER_HOST"] = docker_daemon.host
    with bench.started() as process:
        bench.wait_for(process, lambda: any(empty_cache.glob("work/*/*/waiting")))
        assert len(containers()) == 1
        process.send_signal(sent)
        assert_stopped(bench, bench.finish(process))
    assert containers() == []
