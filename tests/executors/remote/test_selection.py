"""Which nodes a job may get, in a cluster that is only a list of names."""

from types import SimpleNamespace

import pytest

from stackbisect.config.cell import Cell
from stackbisect.executors.hardware import Hardware
from stackbisect.executors.remote.cluster import NodeLostError
from stackbisect.executors.remote.selection import Choice, NodeSelector
from stackbisect.journal.directory import RunDirectory
from stackbisect.system.host import Host, Node
from tests.support.quiet import Quiet


@pytest.fixture
def run(tmp_path):
    return RunDirectory(tmp_path)


def selected(run, cpus):
    """Looks for two like nodes among those with these CPUs. One with none is dead."""
    cluster = SimpleNamespace(node_names=lambda: list(cpus), assigns_gpus=False)
    selector = NodeSelector(cluster, 2, Quiet())

    def inspect(size, choice):
        for name in choice.among[:size]:
            if not cpus[name]:
                raise NodeLostError(f"{name} is dead.", "", [name])
            host = Host("Linux", "x86_64", 1, (), cpu_model=cpus[name])
            selector.record(Node(name, host), False, run)

    return selector, selector.find(Cell("any"), False, inspect)


def test_jobs_keep_to_like_nodes_and_off_dead_ones(run):
    selector, host = selected(run, {"a": "old", "b": None, "c": "new", "d": "new", "e": "old"})
    assert host.cpu_model == "new"
    assert selector.choice(Hardware("new"), False, 2, False) == Choice(("c", "d", "e"), ("a",))
    assert selector.choice(Hardware("new"), False, 2, True).among == ("c", "d")


def test_a_dead_node_is_named_where_it_might_have_been_the_missing_one(run):
    assert "no 2 suit the cell and are alike" in selected(run, {"a": "old", "b": "new"})[1]
    with pytest.raises(NodeLostError, match="b is dead"):
        selected(run, {"a": "old", "b": None})
