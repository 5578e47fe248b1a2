"""Ctrl-C and SIGTERM, while a build or a probe ignores both."""

import shlex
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
