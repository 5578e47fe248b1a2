"""`nodes` with its default checks and real torch, on ssh hosts, Kubernetes and Slurm.

The nodes share this machine's cores, so their timings are noisy. That may leave a suspicion
unconfirmed, and must never name a healthy node.
"""

import pytest

from tests.support.commands import stackbisect
from tests.support.kubernetes.cluster import running_kubernetes
from tests.support.manual import typed
from tests.support.sshd import TORCH, Host
from tests.support.venvs import site_of, user_venv

pytestmark = pytest.mark.e2e

HOSTS = [f"gpu{it}" for it in range(1, 5)]
MEGABITS = 20
# On the node that it names, one element of each product is off, as with a bad core.
BAD_CORE = """
import os, socket, sys

class Finder:
    def find_spec(self, name, path, target=None):
        if name.endswith("ranks.comparisons"):
            import torch
            right = torch.matmul

            def matmul(a, b):
                product = right(a, b)
                product[3, 5] += 1
                return product

            torch.matmul = matmul

if os.environ.get("BAD_CORE") == os.environ.get("NODE_NAME", socket.gethostname()):
    sys.meta_path.insert(0, Finder())
"""


def plant(python):
    (site_of(python) / "bad_core.py").write_text(BAD_CORE)
    (site_of(python) / "bad_core.pth").write_text("import bad_core\n")


def named(ran):
    return [(it[it["kind"]], it["probe"], it["verdict"]) for it in ran.result["culprits"]]


def shape(run, *match):
    """Holds what leaves eth0 to a low rate: all of it, or what a filter matches."""
    run("tc", "qdisc", "add", "dev", "eth0", "root", "handle", "1:", "htb")
    rate = ["classid", "1:1", "htb", "rate", f"{MEGABITS}mbit", "quantum", "60000"]
    run("tc", "class", "add", "dev", "eth0", "parent", "1:", *rate)
    selector = ["protocol", "ip", "u32", "match", *(match or ("u32", "0", "0")), "flowid", "1:1"]
    run("tc", "filter", "add", "dev", "eth0", "parent", "1:", *selector)


class TestOverSsh:
    @pytest.fixture
    def fleet(self, ssh_fleet):
        return ssh_fleet(*(Host(it, TORCH) for it in HOSTS))

    @pytest.fixture
    def nodes(self, fleet, tmp_path):
        def nodes(*flags):
            flags = ["--ssh=gpu[1-4]", "--sizes=1MiB", *flags]
            return stackbisect("nodes", *flags, out=tmp_path / "out", env=fleet.variables)

        return nodes

    def test_a_healthy_fleet_names_nobody(self, nodes):
        ran = nodes()
        assert (named(ran), len(ran.result["pairs"]), ran.result["gaps"]) == ([], 6, [])

    def test_a_wrong_result(self, fleet, nodes):
        plant(fleet.files("gpu3") / "opt/venv/bin/python")
        ran = nodes("--env=BAD_CORE=gpu3", "--rounds=2")
        assert (ran.code, named(ran)) == (1, [("gpu3", "node/matmul", "wrong")])

    def test_the_whole_link_of_a_node(self, fleet, tmp_path):
        shape(lambda *argv: fleet.run("gpu2", f"PATH=/usr/sbin:$PATH {' '.join(argv)}"))
        ran = typed("stackbisect nodes --ssh 'gpu[1-4]'", cwd=tmp_path, env=fleet.variables)
        assert "faulty: At fault among 4 nodes: gpu2" in ran.text
        assert named(ran) == [("gpu2", "node/allreduce", "slow")]
        assert ran.result["culprits"][0]["differences"][0]["name"] == "eth0 shaping"

    def test_the_link_of_one_pair(self, fleet, nodes):
        fleet.shape("gpu1", "gpu4", MEGABITS)
        assert named(nodes()) == [(["gpu1", "gpu4"], "node/allreduce", "slow")]


def test_a_command_that_fails_only_at_scale_is_halved(ssh_fleet, tmp_path):
    fleet = ssh_fleet(*(Host(f"gpu{it}") for it in range(1, 7)))
    command = '[ "$NNODES" -lt 3 ] || [ "$(hostname)" != gpu5 ]'
    flags = ["--ssh=gpu[1-6]", "--run", command, "--min-nodes=3"]
    ran = stackbisect("nodes", *flags, out=tmp_path / "out", env=fleet.variables)
    assert named(ran) == [("gpu5", "run", "wrong")]


class TestOnKubernetes:
    @pytest.fixture
    def cluster(self, cache_for_tests):
        with running_kubernetes(nodes=4) as started:
            started.allow_listing_nodes()
            yield started

    @pytest.fixture
    def nodes(self, cluster, tmp_path):
        def nodes(*flags):
            template = cluster.template(tmp_path / "pod.yaml")
            flags = [f"--kubernetes-config={template}", "--device=cpu", "--sizes=1MiB", *flags]
            flags.append("--timeout=600")  # On a busy machine, torch takes a minute to import.
            return stackbisect("nodes", *flags, out=tmp_path / "out", env=cluster.variables)

        return nodes

    def test_a_healthy_fleet_names_nobody(self, nodes):
        ran = nodes()
        assert (named(ran), len(ran.result["pairs"]), ran.result["gaps"]) == ([], 6, [])

    def test_a_wrong_result_and_a_shaped_link(self, cluster, nodes):
        plant(cluster.python)
        shape(lambda *argv: cluster.run(*argv, on="node2"))
        ran = nodes("--env=BAD_CORE=node3")
        assert named(ran) == [
            ("node3", "node/matmul", "wrong"),
            ("node2", "node/allreduce", "slow"),
        ]
        assert ran.code == 1
        selector = ran.result["exclude"]["kubectl"].partition("=")[2]
        others = cluster.admin("GET", "/api/v1/nodes", fieldSelector=selector)["items"]
        assert [it["metadata"]["name"] for it in others] == ["node1", "node4"]
        container = {"name": "main", "image": "any"}
        spec = {"affinity": ran.result["exclude"]["affinity"], "containers": [container]}
        template = {"metadata": {"name": "off-them"}, "template": {"spec": spec}}
        cluster.admin("POST", "/api/v1/namespaces/default/podtemplates", template)


def test_a_wrong_result_on_slurm(slurm, tmp_path):
    plant(python := user_venv(tmp_path / "venv"))
    flags = ["--slurm", "--device=cpu", f"--python={python}", "--env=BAD_CORE=right"]
    ran = stackbisect("nodes", *flags, out=tmp_path / "out", env=slurm)
    assert named(ran) == [("right", "node/matmul", "wrong")]
    assert ran.result["exclude"]["slurm"] == "--exclude=right"
