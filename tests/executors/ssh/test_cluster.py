"""The ssh cluster, on real hosts."""

import os
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack
from dataclasses import replace

import pytest

from stackbisect.executors.remote.cluster import JobRequest, NodeLostError
from stackbisect.model.errors import InfraError
from tests.support.quiet import Quiet
from tests.support.sshd import BARE, Host
from tests.support.waiting import wait_until

ONE = JobRequest("run", "trial", 1, 0, 600)
DETACH = "setsid sleep 600 </dev/null >/dev/null 2>&1 &"
pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture(scope="module")
def fleet(module_ssh_fleet):
    shells = [Host(it, shell=shutil.which(it) or "/bin/sh") for it in ("fish", "zsh")]
    fleet = module_ssh_fleet(Host("a"), Host("b", BARE), *shells)
    banner = "echo Welcome; printf 'no newline'; echo 'stty: not a tty' >&2\n"
    (fleet.home("zsh") / ".zshenv").write_text(banner)
    (fleet.home("fish") / ".config/fish").mkdir(parents=True)
    (fleet.home("fish") / ".config/fish/config.fish").write_text(banner)
    return fleet


@pytest.fixture
def config(fleet):
    """A function that puts lines first in the user's config, for one test."""
    before = fleet.config.read_text()
    yield lambda text: fleet.config.write_text(f"{text}\n{before}")
    fleet.config.write_text(before)


def run(machine, script, sent=b""):
    with machine.shell(script) as channel:
        channel.stream.sendall(sent)
        with channel.stream.makefile("rb") as output:
            return output.read(), *channel.wait(60)


def test_a_script_and_its_bytes_arrive_intact_under_any_login_shell(fleet, connect):
    script = """text='a  "b" \\ $c !d
e'
printf %s "$text"; dd bs=256 count=1 iflag=fullblock 2>/dev/null; printf oops >&2; exit 255"""
    with connect(fleet, "a,b,fish,zsh").job(replace(ONE, nodes=4)) as job:
        for machine in job.machines:
            said = b'a  "b" \\ $c !d\ne' + bytes(range(256))
            assert run(machine, script, bytes(range(256))) == (said, 255, "oops")
            assert machine.address == fleet.addresses[machine.name]


def test_shells_share_one_connection_which_ends_with_the_cluster(fleet, connect):
    cluster = connect(fleet, "a")
    with cluster.job(ONE) as job:
        assert len({run(job.machines[0], "echo $SSH_CLIENT") for _ in range(3)}) == 1
    cluster.close()
    wait_until(lambda: not fleet.connections("a") and not fleet.processes("a"))


def test_the_users_config_is_followed(fleet, connect, config):
    inner = f"Host inner\n HostName {fleet.addresses['b']}\n ProxyJump a\n"
    config(f"{inner} RemoteCommand tmux attach\n RequestTTY force")
    with connect(fleet, "ssh://guest@inner:2222").job(ONE) as job:
        source, _, _, port = run(job.machines[0], "echo $SSH_CONNECTION")[0].decode().split()
    assert (source, port) == (fleet.addresses["a"], "2222")


def test_a_connection_that_the_user_keeps_open_is_used_and_left_open(fleet, connect, config):
    config(f"ControlPath {fleet.directory}/shared")
    env = os.environ | fleet.variables
    with subprocess.Popen(["ssh", "-M", "a", "cat"], env=env, stdin=subprocess.PIPE) as theirs:
        wait_until((fleet.directory / "shared").exists)
        config(f"ControlPath {fleet.directory}/shared\nPubkeyAuthentication no")
        cluster = connect(fleet, "a")
        assert cluster.node_names() == ["a"]
        cluster.close()
        assert theirs.poll() is None


def test_hosts_that_cannot_be_reached_are_named_and_left_out(fleet, connect, config):
    config("Host zsh\n UserKnownHostsFile /dev/null\nHost fish\n PubkeyAuthentication no")
    progress = Quiet()
    cluster = connect(fleet, "zsh,fish,ssh://b:23,a", progress)
    with cluster.job(ONE) as job:
        assert job.machines[0].name == "a"
    assert cluster.node_names() == ["a"]
    reasons = ("Host key verification failed", "Permission denied", "Connection refused")
    for line, name, reason in zip(progress.lines, ("zsh", "fish", "b:23"), reasons, strict=True):
        assert line.startswith(f"warning: {name} cannot be reached") and reason in line
    with pytest.raises(InfraError, match="leaves 1 of the 2") as raised:
        cluster.job(replace(ONE, nodes=2)).__enter__()
    assert not isinstance(raised.value, NodeLostError)
    assert "log in once with `ssh zsh`" in raised.value.remedy


def test_a_jump_hosts_own_reason_is_given(fleet, connect, config):
    config("Host a\n UserKnownHostsFile /dev/null\nHost b\n ProxyJump a")
    with pytest.raises(InfraError, match=r"b cannot be reached: .*Host key verification failed"):
        connect(fleet, "b").node_names()


def test_many_hosts_are_connected_a_few_at_a_time(fleet, connect, config, tmp_path):
    (logins := tmp_path / "logins").mkdir()
    # Each login waits until 16 have been under way at once.
    (proxy := tmp_path / "proxy").write_text(f"""cd {logins}; touch $1; ls | wc -l >>../counts
        until grep -qx 16 ../counts; do sleep 0.1; done; rm $1; echo no route >&2""")
    config(f"Host far*\n ProxyCommand sh {proxy} %h")
    assert connect(fleet, "far[1-24],a").node_names() == ["a"]
    counts = [*map(int, (tmp_path / "counts").read_text().split())]
    assert (len(counts), max(counts)) == (24, 16)


def test_a_cut_is_no_status_and_the_next_shell_connects_again(fleet, connect):
    with connect(fleet, "a").job(ONE) as job:
        with job.machines[0].shell("echo; read never") as channel:
            channel.stream.recv(1)
            fleet.cut("a")
            with pytest.raises(NodeLostError, match="connection to a was lost") as raised:
                channel.wait(60)
        assert raised.value.nodes == ("a",)
        assert run(job.machines[0], "hostname") == (b"a\n", 0, "")


def test_a_host_that_failed_is_avoided(fleet, connect):
    cluster = connect(fleet, "a,b")
    with pytest.raises(NodeLostError), cluster.job(ONE):
        raise NodeLostError("Its disk is full.", "", ["a"])
    with cluster.job(ONE) as job:
        assert job.machines[0].name == "b"


def test_jobs_spread_out_share_slots_and_wait_to_be_alone(fleet, connect):
    cluster, alone = connect(fleet, "a:4,b:4"), []

    def wait_to_be_alone():
        with cluster.job(replace(ONE, key="timed", among=("b",), alone=True)) as job:
            alone.append(job.machines[0].name)

    with ExitStack() as held:
        requests = [replace(ONE, key=str(it), gpus_each=2) for it in range(3)]
        jobs = [held.enter_context(cluster.job(it)) for it in requests]
        assert [it.machines[0].name for it in jobs] == ["a", "b", "a"]
        (waiting := threading.Thread(target=wait_to_be_alone)).start()
        waiting.join(0.5)
        assert not alone
    waiting.join()
    assert alone == ["b"]
    with pytest.raises(InfraError, match="1 host with 8 slots"):
        cluster.job(replace(ONE, gpus_each=8)).__enter__()


@pytest.mark.parametrize("name", ["a", "b"])
def test_a_job_ends_its_own_processes_and_no_others(fleet, connect, name):
    def sleeping():
        return [it for it in fleet.processes(name) if it.cmdline() == ["sleep", "600"]]

    cluster = connect(fleet, f"{name}:2")
    with cluster.job(ONE) as first:
        run(first.machines[0], DETACH)
        others = wait_until(sleeping)
        with cluster.job(replace(ONE, key="second")) as second:
            run(second.machines[0], DETACH)
            wait_until(lambda: len(sleeping()) == 2)
        assert sleeping() == others
    assert not sleeping()


def test_a_killed_run_leaves_no_connection_and_its_job_is_found_again(fleet, connect):
    program = f"""
import os
from stackbisect.executors.remote.cluster import JobRequest
from stackbisect.executors.ssh.cluster import SshCluster
from stackbisect.executors.ssh.hosts import read_hosts
with SshCluster(read_hosts("b"), None).job({ONE}) as job:
    with job.machines[0].shell({DETACH!r}) as channel:
        channel.wait(60)
    os.kill(os.getpid(), 9)
"""
    for _ in range(2):
        subprocess.run([sys.executable, "-c", program], env=os.environ | fleet.variables)
        wait_until(lambda: not fleet.connections("b") and fleet.processes("b"))
        cluster = connect(fleet, "a,b")
        if _:
            cluster.cancel("run")
        else:
            with cluster.job(ONE) as job:
                assert job.machines[0].name == "b"
        cluster.close()
        wait_until(lambda: not fleet.processes("b"))
