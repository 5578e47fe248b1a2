"""`nodes` on real ssh hosts, with a shell command as the check. tests/e2e has those with torch."""

import json
import os
import signal
import subprocess

import pytest

from tests.support.commands import STACKBISECT
from tests.support.in_process import stackbisect
from tests.support.nvidia import A100, write_nvidia_smi
from tests.support.sshd import Host
from tests.support.waiting import wait_until

SECRET = "hunter2-hunter2"
SLOW_ON_GPU3 = '[ "$NCCL_ALGO" = Tree ] && echo took 9 s || echo took 1 s'


@pytest.fixture(scope="module")
def fleet(module_ssh_fleet):
    odd = {"NCCL_ALGO": "Tree", "NCCL_API_TOKEN": SECRET}
    variables = [{"NCCL_HOSTID": f"id{it}", **(odd if it == 3 else {})} for it in range(1, 5)]
    return module_ssh_fleet(*(Host(f"gpu{n}", variables=it) for n, it in enumerate(variables, 1)))


@pytest.fixture
def nodes(fleet, tmp_path):
    def nodes(*flags):
        return stackbisect(
            "nodes", "--ssh=gpu[1-4]", *flags, out=tmp_path / "out", env=fleet.variables
        )

    return nodes


def test_a_slow_node_is_named_after_a_kill_with_what_sets_it_apart(fleet, tmp_path):
    out, journal = tmp_path / "out", tmp_path / "out/journal.jsonl"
    flags = ["--ssh=gpu[1-4]", "--run", SLOW_ON_GPU3, "--metric=took (.+)", "--rounds=2"]
    argv = [*STACKBISECT, "nodes", *flags, "--no-at-scale", f"--out={out}"]
    with subprocess.Popen(argv, env=os.environ | fleet.variables) as first:
        wait_until(lambda: journal.exists() and journal.read_text().count("group-ran") >= 4)
        first.send_signal(signal.SIGKILL)
    before = {json.loads(it).get("log") for it in journal.read_text().splitlines()} - {None}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        ran = stackbisect("resume", out, env=fleet.variables)
    result = json.loads((out / "result.json").read_text())
    assert before < {json.loads(it).get("log") for it in journal.read_text().splitlines()}
    (culprit,) = result["culprits"]
    assert (ran.code, culprit["node"], round(culprit["times_slower"])) == (1, "gpu3", 9)
    assert {it["name"] for it in culprit["differences"]} == {"NCCL_ALGO", "NCCL_API_TOKEN"}
    assert "The other hosts: gpu[1-2,4]" in ran.text
    assert not [it for it in out.rglob("*") if it.is_file() and SECRET in it.read_text()]


def test_a_host_that_is_not_offered_is_not_called_healthy(nodes):
    ran = nodes("gpu[1-2]", "gpu[4-5]", "--run=true")
    states = {it["name"]: it["state"] for it in ran.result["nodes"]}
    assert states == {"gpu1": "healthy", "gpu2": "healthy", "gpu4": "healthy", "gpu5": "unknown"}
    assert (ran.code, ran.result["outcome"], len(ran.result["pairs"])) == (4, "incomplete", 3)
    assert ran.events("group-ran")[-1]["nodes"] == ["gpu1", "gpu2", "gpu4"]


def test_a_host_that_cannot_be_reached_keeps_the_fleet_from_passing(fleet, tmp_path):
    flags = ["--ssh=gpu[1-2],ssh://gpu3:2", "--run=true"]
    ran = stackbisect("nodes", *flags, out=tmp_path / "out", env=fleet.variables)
    assert (ran.code, ran.result["nodes"][2]["state"]) == (4, "unknown")
    assert "gpu3:2: it cannot be reached" in ran.text


def test_two_names_of_one_machine_are_refused(ssh_fleet, tmp_path):
    fleet = ssh_fleet(Host("gpu1"))
    write_nvidia_smi(fleet.files("gpu1") / "opt/bin", [A100])
    flags = ["--ssh=gpu1,ssh://gpu1:2222", "--run=true"]
    ran = stackbisect("nodes", *flags, out=tmp_path / "out", env=fleet.variables)
    assert (ran.code, "are one machine" in ran.text) == (2, True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["gpu1"], "That is 1 node"),
        (["gpus1"], "Did you mean 'gpu1'?"),
        (["gpu[3-1]"], "rising ranges"),
        (["--min-nodes=5"], "the search needs 5"),
        (["--metric=took (.+)"], "Add --run or --script"),
        (["--probe=kernel-coverage"], "builds nothing"),
        (["gpu[1-2]", "--run=echo score 5", "--metric=score (.+)"], "--better higher"),
    ],
)
def test_bad_input_gets_its_remedy(nodes, flags, words):
    ran = nodes(*flags)
    assert (ran.code, words in ran.text) == (2, True)


def test_a_cluster_must_be_named():
    assert "Add --ssh" in stackbisect("nodes").text


@pytest.mark.e2e
def test_each_node_of_a_pair_gets_to_lead_it(nodes):
    check = '[ "$(hostname) $NODE_RANK $NNODES" != "gpu3 0 2" ]'
    ran = nodes("gpu[1-3]", "--run", check, "--no-at-scale")
    assert [it.get("node") for it in ran.result["culprits"]] == ["gpu3"]


def test_a_credential_that_only_a_node_has_is_masked(nodes):
    ran = nodes("gpu[2-3]", "--run", 'echo "error: refused $NCCL_API_TOKEN"', "--no-at-scale")
    texts = [ran.text, *(it.read_text() for it in ran.out.rglob("*") if it.is_file())]
    assert [it for it in texts if "error: refused ***" in it]
    assert not [it for it in texts if SECRET in it]
