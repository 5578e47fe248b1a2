"""Trials on real sshd hosts: where they run, and what happens when they are cut short."""

import fcntl
import signal
from pathlib import Path

import psutil
import pytest

from tests.support.nvidia import A100, V100, gpu_uuid, write_nvidia_smi
from tests.support.venvs import site_of
from tests.support.waiting import wait_until


def verdicts(ran):
    return [trial["observation"]["verdict"] for trial in ran.events("trial-ran")]


def test_a_bad_node_makes_no_commit_guilty(bench):
    (bench.board / "bad-b").touch()
    (bench.board / "bad-c").touch()
    ran = bench.run(bench.bisect("--ssh=a,b,c", "--jobs=3"))
    assert (ran.code, ran.blamed) == (0, [bench.commits[3]])
    assert {host for _, host in bench.runs} > {"a"}
    nodes = {it["commit"]: it["nodes"][0]["name"] for it in ran.events("trial-ran")}
    assert nodes[bench.commits[2]] == nodes[bench.commits[3]] == "a"
    assert not bench.leftovers


def test_a_command_runs_on_every_node_and_the_cause_of_its_failure_is_judged(bench):
    bench.env["MY_TOKEN"] = secret = "s3cr3t-0123456789abcdef"
    command = """
    echo "$NODE_RANK of $PET_NNODES at $PET_MASTER_ADDR with ${#MY_TOKEN}"
    cat /proc/[0-9]*/cmdline > $BOARD/lines-$NODE_RANK
    [ $NODE_RANK = 1 ] || { echo "error: Connection reset by peer"; exit 1; }
    sleep 0.5; echo "error: the sum is wrong"; exit 3"""
    bench.check = ["--run", command, "--env=MY_TOKEN"]
    ran = bench.run(bench.matrix("--ssh=a,b", "--nodes=2"))
    (trial,) = ran.events("trial-ran")
    assert "the sum is wrong" in trial["observation"]["summary"]
    assert [node["name"] for node in trial["nodes"]] == ["a", "b"]
    for rank in (0, 1):
        assert f"{rank} of 2 at {bench.hosts.addresses['a']} with {len(secret)}" in bench.logs
        assert secret.encode() not in (bench.board / f"lines-{rank}").read_bytes()


def test_a_node_that_dies_gives_no_verdict_though_the_others_fail_first(bench):
    command = """
    [ $(hostname) != b ] || { mv $BOARD/hold $BOARD/held; echo b > $BOARD/holder; sleep 600; }
    [ ! -e $BOARD/died ] || exit 0
    until [ -e $BOARD/died ]; do sleep 0.1; done; echo "error: Connection reset by peer"; exit 1"""
    bench.check = ["--run", command]
    with bench.held(bench.matrix("--ssh=a,b,c", "--nodes=2")) as process:
        (bench.board / "died").touch()
        bench.hosts.kill("b")
        ran = bench.finish(process)
    assert (ran.code, verdicts(ran)) == (0, ["pass"])
    assert [node["name"] for node in ran.events("trial-ran")[0]["nodes"]] == ["a", "c"]
    assert "trying again" in ran.text


def test_a_check_that_fills_a_nodes_disk_is_run_elsewhere(bench):
    bench.hosts.run("a", "mount -t tmpfs -o size=1m small /var/tmp")
    bench.check = ["--run", "head -c 2M /dev/zero >$TMPDIR/big", "--env=TMPDIR=/var/tmp"]
    ran = bench.run(bench.matrix("--ssh=a,b"))
    assert (ran.code, verdicts(ran)) == (0, ["pass"])
    assert "The disk of a is full" in ran.text


def test_a_cut_connection_and_a_killed_run_do_not_repeat_the_trial(bench):
    with bench.held(bench.matrix("--ssh=a,b", "--nodes=2")) as process:
        bench.hosts.cut(bench.holder)
        wait_until(lambda: bench.hosts.connections(bench.holder))
        process.kill()
    bench.let_go()
    ran = bench.run(["resume", bench.out])
    assert (ran.code, verdicts(ran), len(bench.runs)) == (0, ["pass"], 2)
    assert not bench.leftovers


def test_an_interruption_leaves_nothing(bench):
    with bench.held(bench.matrix("--ssh=a,b", "--nodes=2")) as process:
        process.send_signal(signal.SIGINT)
        assert bench.finish(process).code == 130
    assert not bench.leftovers


def test_an_abandoned_task_ends_and_clears_its_files(bench):
    bench.env["STACKBISECT_ABANDON_SECONDS"] = "5"
    with bench.held(bench.matrix("--ssh=a")) as process:
        words = [word for it in psutil.Process(process.pid).children() for word in it.cmdline()]
        sockets = next(Path(it) for it in words if it.startswith("/tmp/stackbisect-ssh-"))
        process.kill()
    assert bench.leftovers
    wait_until(lambda: not (bench.leftovers or Path(*sockets.parts[:3]).exists()))


@pytest.mark.e2e
def test_trials_lease_their_own_gpus_and_keep_to_one_model(bench):
    for name, cards in (("a", []), ("b", [A100] * 3), ("c", [V100] * 3)):
        write_nvidia_smi(bench.hosts.files(name) / "opt/bin", cards)
    lock = f"/tmp/stackbisect-{gpu_uuid(0)}.lock"
    bench.hosts.run("b", f"touch {lock}")
    with (bench.hosts.files("b") / lock[1:]).open() as other_user:
        fcntl.flock(other_user, fcntl.LOCK_EX)
        ran = bench.run(bench.bisect("--ssh=a,b,c", "--gpus=2", "--jobs=2"))
    assert ran.blamed == [bench.commits[3]]
    assert {(host, gpus) for _, host, gpus in bench.runs} == {("b", "1,2")}
    held = {gpu["uuid"] for it in ran.events("trial-ran") for gpu in it["nodes"][0]["host"]["gpus"]}
    assert held == {gpu_uuid(1), gpu_uuid(2)}


@pytest.mark.parametrize("python", [pytest.param("python", marks=pytest.mark.e2e), "python -I"])
def test_a_stale_installed_copy_is_never_what_a_node_tests(bench, python):
    files = {"pyproject.toml": '[project]\nname = "summing"\n', "src/summing/__init__.py": "n = 1"}
    bench.commits = [bench.repo.commit(files), bench.repo.commit({"other": ""})]
    culprit = bench.repo.commit({"src/summing/__init__.py": "n = 2"})
    (copy := site_of(bench.directory / "venv/bin/python") / "summing").mkdir()
    (copy / "__init__.py").write_text("n = 1 + 0")
    bench.check = ["--run", f"{python} -c 'import summing; assert summing.n == 1'"]
    ran = bench.run(bench.bisect("--ssh=a"))
    if python == "python":  # It takes the package from the checkout.
        assert ran.blamed == [culprit]
    else:
        assert ran.code == 2
        assert f"{copy}/__init__.py, and so does not test that revision" in ran.unwrapped


@pytest.mark.e2e
def test_what_a_build_installs_is_the_revisions_own_on_a_node_too(bench):
    files = {"pyproject.toml": '[project]\nname = "summing"\n', "src/summing/__init__.py": "n = 1"}
    bench.commits = [bench.repo.commit(files)]
    bad = bench.repo.commit({"src/summing/__init__.py": "n = 2"})
    site = site_of(bench.directory / "venv/bin/python")
    build = f"cp -r src/summing {site} && echo ';built = 1' >> {site}/summing/__init__.py"
    bench.check = ["--run", "python -Bc 'import summing; assert summing.n == summing.built'"]
    assert bench.run(bench.bisect("--ssh=a", "--build", build)).blamed == [bad]
