"""The choice among nodes, and the reading of Slurm's listings."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stackbisect.builds.cpu_features import features_used
from stackbisect.config.slurm import Pool, Request
from stackbisect.executors.hardware import Hardware
from stackbisect.executors.slurm.commands import ListedNode, parse_nodes
from stackbisect.executors.slurm.nodes import NodeInventory
from stackbisect.system.host import Host, HostGpu, Node


def node(name, driver):
    return Node(name, Host("Linux", "x86_64", 1, (), driver, (HostGpu(name, "A100", 80),)))


def too_old(host):
    return "too old" if host.driver == "470" else None


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from("abcdef"), st.sampled_from(["470", "535", "550"]))),
    st.integers(1, 3),
)
def test_a_choice_suits_has_enough_nodes_and_is_never_taken_back(sightings, needed):
    inventory, first = NodeInventory(with_gpus=True), None
    listed = [ListedNode(name) for name in "abcdef"]
    for name, driver in sightings:
        inventory.record(node(name, driver))
        chosen = inventory.choose(too_old, needed)
        first = first or chosen
        assert chosen == first
    if first:
        kind = first.host.driver
        assert kind != "470" and len({name for name, it in sightings if it == kind}) >= needed
        now, wanted = dict(sightings), Hardware.of(first.host, True)
        assert inventory.candidates(listed, wanted, True) == sorted(
            it for it in now if now[it] == kind
        )
        assert inventory.candidates(listed, wanted, False) == [
            it for it in "abcdef" if now.get(it, kind) == kind
        ]


def test_nodes_unlike_an_unsuited_one_are_inspected_first():
    inventory = NodeInventory(with_gpus=True)
    inventory.record(node("a", "470"))
    listed = [
        ListedNode("a", 1, "x"),
        ListedNode("b", 1, "x"),
        ListedNode("c", 1, "y"),
        ListedNode("d", up=False),
    ]
    assert inventory.next_to_inspect(listed, too_old) == [["c"], ["b"]]


def test_sinfo_is_read():
    text = (
        "sinfo: warning: anything\n"
        "n1|gpu*|mix|gpu:a100:4(S:0-1),gpu:1g.5gb:2(S:0),shard:16|a|b\n"
        "n2|gpu*|drain|gpu:8|(null)\nn3|gpu*|idle*|(null)|(null)\nn4|gpu*|idle~|mps:100|(null)\n"
        "n5|other|idle|gpu:1|(null)\n"
    )
    read = [(it.name, it.gpus, it.up) for it in parse_nodes(text, default_only=True)]
    assert read == [("n1", 6, True), ("n2", 8, False), ("n3", 0, False), ("n4", 0, True)]


@pytest.mark.parametrize(
    ("given_gres", "gpus", "asked"),
    [
        (None, 0, None),
        (None, 2, "gpu:2"),
        ("gpu:a100", 2, "gpu:a100:2"),
        ("gpu:a100:8", 2, "gpu:a100:8"),
        ("gpu,nic:1", 4, "gpu:4,nic:1"),
    ],
)
def test_a_gres_gets_its_count(given_gres, gpus, asked):
    pool = Pool.model_validate({"gres": given_gres} if given_gres else {})
    assert Request(pool, gpus=gpus).gres == asked


def test_a_node_needs_only_the_extensions_that_were_compiled_for():
    cpu = ("avx", "avx512f", "f16c")
    assert features_used(cpu, ["g++ -mavx -mf16c -c a.cc"]) == ("avx", "f16c")
    assert features_used(cpu, ["g++ -march=native -c a.cc"]) == cpu
