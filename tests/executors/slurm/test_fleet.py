"""Slurm's `Fleet`, on the real test cluster."""

import sys

import pytest

from stackbisect.config.cell import Cell
from stackbisect.config.slurm import SlurmFile
from stackbisect.executors.fleet import Group
from stackbisect.executors.slurm.fleet import SlurmFleet
from stackbisect.journal.directory import RunDirectory
from stackbisect.model.errors import InfraError
from stackbisect.probes.base import Target
from stackbisect.runtimes.base import Contents, Toolchain
from stackbisect.runtimes.host import LocalEnvironment
from stackbisect.runtimes.packages.lock import Lock
from tests.support.quiet import Quiet


@pytest.fixture
def run_on(cluster, tmp_path, monkeypatch):
    for name, value in cluster.variables.items():
        monkeypatch.setenv(name, value)

    def run_on(group, command):
        fleet, run = SlurmFleet(SlurmFile(), 1, Quiet()), RunDirectory(tmp_path)
        contents = Contents("", Lock("host"), Toolchain.SYSTEM, {}, {}, sys.executable)
        places = (tmp_path / "scratch", tmp_path / "scratch", tmp_path / "log")
        target = Target(Cell("host"), LocalEnvironment(contents, sealed=False), *places, 120)
        with fleet.attached(run):
            ran, nodes = fleet.run_on(group, target, lambda it: it.run(["sh", "-c", command]), run)
        return sorted(ran.output.split()), [node.name for node in nodes]

    return run_on


def test_a_task_runs_on_the_named_node_with_all_its_gpus(run_on):
    command = "hostname; echo $CUDA_VISIBLE_DEVICES"
    assert run_on(Group(1, ("right",), alone=True), command) == (["0,1", "right"], ["right"])


def test_a_command_reaches_each_node_of_its_group_with_srun(run_on):
    both = ["left", "right"]
    assert run_on(Group(2, gpus_each=0), "srun -N2 -n2 hostname") == (both, both)


def test_a_drained_node_is_named_and_not_waited_for(run_on, cluster):
    cluster.run("scontrol", "update", "NodeName=right", "State=DRAIN", "Reason=test")
    with pytest.raises(InfraError, match="right is down or drained"):
        run_on(Group(1, ("right",)), "true")
