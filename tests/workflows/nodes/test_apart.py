from stackbisect.workflows.nodes.apart import sets_apart


def stack(number, driver="535.1", mtu="9000", **variables):
    own = {"NCCL_HOSTID": f"id{number}", "SLURM_STEP_ID": "0", "NCCL_ALGO": "Ring"}
    return {
        "host": {"name": f"gpu{number}", "driver": driver},
        "hardware": {"ib0 MTU": mtu},
        "variables": own | variables,
    }


def listed(own, peers, slow=False):
    found = (it.difference for it in sets_apart(own, peers, "", slow))
    return [(it.name, it.old, it.new) for it in found]


def test_what_differs_on_every_node_is_left_out():
    peers = [stack(1), stack(2), stack(3)]
    assert listed(stack(4, SLURM_STEP_ID="7"), peers) == []
    assert listed(stack(4, driver="550.2"), peers) == [("driver", "535.1", "550.2")]


def test_what_a_healthy_peer_has_too_does_not_set_a_node_apart():
    assert listed(stack(4, driver="550.2"), [stack(1), stack(2), stack(3, driver="550.2")]) == []


def test_hardware_comes_first_for_a_slow_node():
    own, peers = stack(3, mtu="1500", NCCL_IB_DISABLE="1"), [stack(1), stack(2)]
    differences = [("ib0 MTU", "9000", "1500"), ("NCCL_IB_DISABLE", None, "1")]
    assert listed(own, peers, slow=True) == differences == listed(own, peers)[::-1]


def test_a_secret_is_masked():
    ((name, _, value),) = listed(stack(3, NCCL_API_TOKEN="hunter2-hunter2"), [stack(1), stack(2)])
    assert name == "NCCL_API_TOKEN"
    assert value.startswith("***")
