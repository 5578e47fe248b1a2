"""Lending nodes on the real cluster, under the shipped Role and the restricted security level."""

import json
import random
import re
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from stackbisect.executors.base import ExecutorOptions
from stackbisect.executors.kubernetes.cluster import KubernetesCluster
from stackbisect.executors.remote.cluster import JobRequest, NodeLostError, NoOtherNodesError
from stackbisect.model.errors import InfraError, UsageError
from tests.support.kubernetes.cluster import CORE, GPUS_EACH, JOBS
from tests.support.quiet import Quiet


@pytest.fixture
def progress():
    return Quiet()


@pytest.fixture
def connect(kubernetes, tmp_path, progress):
    def connected(container=None, spec=None, **settings):
        named = {f"stackbisect/{key.replace('_', '-')}": it for key, it in settings.items()}
        file = kubernetes.template(tmp_path / "pod.yaml", container, named, **spec or {})
        return KubernetesCluster.from_options(ExecutorOptions(config=file), progress)

    return connected


def request(nodes=1, gpus=0, key="trial", **more):
    return JobRequest("run", key, nodes, gpus, 600, **more)


def output_of(machine, script):
    with machine.shell(script) as channel:
        output = channel.stream.makefile().read()
        assert channel.wait(120) == (0, "")
    return output.strip()


def failure_of(cluster, wanted):
    with pytest.raises(InfraError) as failed, cluster.job(wanted):
        pass
    return failed.value


def test_two_pods_hold_gpus_meet_by_address_and_carry_bytes(kubernetes, connect):
    with connect().job(request(2, GPUS_EACH)) as job:
        second, first = sorted(job.machines, key=lambda it: it.name)
        assert [output_of(it, "echo $NODE_NAME") for it in (first, second)] == ["node2", "node1"]
        assert (first.name, second.name) == ("node2", "node1")
        for pod in kubernetes.pods():
            limits = pod["spec"]["containers"][0]["resources"]["limits"]
            assert limits == {"nvidia.com/gpu": str(GPUS_EACH)}
        facts = f"id -u; df -k --output=size /dev/shm | tail -1; touch {first.directory}/a ~/a"
        user, shared_kib = map(int, output_of(first, facts).split())
        assert user > 0 and shared_kib > 64 * 1024
        with first.shell("echo hello | /busybox/nc -l -p 7000"):
            call = f"until /busybox/nc {first.address} 7000 2>/dev/null; do sleep 0.1; done"
            assert output_of(second, call) == "hello"

        data = random.Random(1).randbytes(8 << 20)
        with first.shell("cat; echo oops >&2; exit 7") as channel, ThreadPoolExecutor() as pool:
            echoed = pool.submit(channel.stream.makefile("rb").read)
            channel.stream.sendall(data)
            channel.stream.shutdown(socket.SHUT_WR)
            assert echoed.result() == data
            assert channel.wait(120) == (7, "oops\n")

        with second.shell("echo started; sleep 1000") as channel:
            assert channel.stream.recv(100)
            kubernetes.api.cut()
            with pytest.raises(NodeLostError, match=r"on node1 was lost"):
                channel.wait(120)
        assert job.why_lost() == ""
    assert not kubernetes.jobs()
    kubernetes.wait_until(lambda: not kubernetes.pods())


def test_an_evicted_and_a_preempted_pod_are_named(kubernetes, connect):
    kubernetes.create("/apis/scheduling.k8s.io/v1/priorityclasses", "urgent", value=10)
    cluster, urgent = connect(), connect(spec={"priorityClassName": "urgent"})
    with cluster.job(request(2)) as job:
        name = next(it for it in job.machines if it.name == "node2").pod_name
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        kubernetes.admin("POST", f"{CORE}/pods/{name}/eviction", eviction)
        assert "on node2, which was evicted (EvictionByEvictionAPI" in job.why_lost()
    wanted = {"gpus": GPUS_EACH, "among": ("node1",)}
    with cluster.job(request(**wanted)) as job, urgent.job(request(key="other", **wanted)):
        assert "on node1, which was preempted (" in job.why_lost()


@pytest.mark.parametrize(
    ("container", "wanted", "said"),
    [
        ({"image": "{store}:absent"}, request(), "cannot pull an image on node.*not found"),
        ({}, request(gpus=GPUS_EACH + 1), "cannot be scheduled: .*2 Insufficient nvidia.com/gpu"),
        ({}, request(nodes=3), "cannot be scheduled: .*anti-affinity"),
        ({"securityContext": {"runAsUser": 0}}, request(), 'violates PodSecurity "restricted'),
        ({"env": [{"name": "PATH", "value": "/none"}]}, request(), 'cannot start: .*"sh"'),
    ],
    ids=["pull", "gpus", "nodes", "security", "shell"],
)
def test_a_job_that_cannot_start_has_the_clusters_reason(
    kubernetes, connect, container, wanted, said
):
    if "image" in container:
        container = {"image": container["image"].format(store=kubernetes.store)}
    failure = failure_of(connect(container, stuck_seconds="2"), wanted)
    assert re.search(said, failure.cause) and not isinstance(failure, NodeLostError)
    assert not kubernetes.jobs()


def test_a_job_says_when_other_nodes_may_do_or_it_is_gone(connect):
    cluster = connect(stuck_seconds="2")
    assert failure_of(cluster, request(2, among=("node1", "gone"))).nodes == ("gone",)
    assert isinstance(failure_of(cluster, request(2, avoid=("node1",))), NoOtherNodesError)
    assert "has ended" in failure_of(cluster, request(was_started=True)).cause


def test_a_quota_is_waited_for_unless_it_is_too_small(kubernetes, connect, progress):
    kubernetes.create(
        f"{CORE}/resourcequotas", "gpus", spec={"hard": {"requests.nvidia.com/gpu": 1}}
    )
    kubernetes.wait_until(lambda: kubernetes.admin("GET", f"{CORE}/resourcequotas/gpus")["status"])
    cluster = connect()
    assert "exceeded quota: gpus" in failure_of(cluster, request(gpus=2)).cause

    def second():
        with cluster.job(request(gpus=1, key="second")) as job:
            return job.why_lost()

    with ThreadPoolExecutor() as pool:
        with cluster.job(request(gpus=1)):
            waiting = pool.submit(second)
            kubernetes.wait_until(lambda: any("exceeded quota" in it for it in progress.lines))
        assert waiting.result() == ""


def test_a_job_gives_back_half_of_its_nodes_and_then_gets_all(kubernetes, connect, progress):
    cluster = connect(stuck_seconds="4")

    def whole():
        with cluster.job(request(2, key="whole")) as job:
            return {it.name for it in job.machines}

    with ThreadPoolExecutor() as pool:
        with cluster.job(request(alone=True)):
            waiting = pool.submit(whole)
            kubernetes.wait_until(lambda: any("gives back" in it for it in progress.lines))
        assert waiting.result() == set(kubernetes.nodes)


def test_a_suspended_job_waits_for_its_queue(kubernetes, tmp_path, progress):
    pod = kubernetes.template(tmp_path / "pod.yaml").read_text().replace("\n", "\n    ")
    (file := tmp_path / "job.yaml").write_text(
        f"kind: Job\nspec:\n  suspend: true\n  template:\n    {pod}"
    )
    cluster = KubernetesCluster.from_options(ExecutorOptions(config=file), progress)

    def suspend(value):
        name = kubernetes.jobs()[0]["metadata"]["name"]
        kubernetes.admin("PATCH", f"{JOBS}/{name}", {"spec": {"suspend": value}})

    def admit():
        kubernetes.wait_until(lambda: any("until a queue admits" in it for it in progress.lines))
        suspend(False)

    threading.Thread(target=admit).start()
    with cluster.job(request()) as job:
        suspend(True)
        assert job.why_lost() == "is suspended"


def test_a_job_outlasts_an_outage_is_taken_over_and_expires_when_abandoned(kubernetes, connect):
    cluster = connect(idle_seconds="8")
    kubernetes.api.is_down = True
    kubernetes.api.cut()
    threading.Timer(1, setattr, (kubernetes.api, "is_down", False)).start()
    with ExitStack() as held:
        (machine,) = held.enter_context(cluster.job(request())).machines
        output_of(machine, "echo kept >~/file")
        job = held.enter_context(connect(idle_seconds="8").job(request()))
        assert output_of(job.machines[0], "cat ~/file") == "kept"
        kubernetes.api.is_down = True
        kubernetes.api.cut()
        kubernetes.wait_until(lambda: kubernetes.jobs()[0]["status"].get("succeeded"))
        kubernetes.api.is_down = False
        assert "nobody looked after it" in job.why_lost()
        cluster.cancel("another run")
        assert kubernetes.jobs()
        cluster.cancel("run")
        assert not kubernetes.jobs()


@pytest.mark.e2e
def test_a_dead_node_ends_its_shells(kubernetes, connect):
    with connect().job(request(among=("node2",))) as job:
        try:
            with job.machines[0].shell("echo started; sleep 1000") as channel:
                assert channel.stream.recv(100)
                lose_all = ("tbf", "rate", "8bit", "burst", "1", "limit", "1")
                kubernetes.run("tc", "qdisc", "add", "dev", "eth0", "root", *lose_all, on="node2")
                with pytest.raises(NodeLostError):
                    channel.wait(300)
            assert "node2" in job.why_lost()
        finally:
            kubernetes.run("tc", "qdisc", "delete", "dev", "eth0", "root", on="node2")


def test_nodes_are_listed_or_named(kubernetes, connect):
    with pytest.raises(UsageError, match=r"may not list.*stackbisect/nodes"):
        connect().node_names()
    assert connect(nodes="node2, node1").node_names() == ("node2", "node1")
    kubernetes.allow_listing_nodes()
    kubernetes.wait_until(lambda: connect().gpus_on("node1") == GPUS_EACH)
    assert connect().node_names() == ["node1", "node2"]
    assert connect(spec={"nodeSelector": {"kubernetes.io/hostname": "node2"}}).node_names() == [
        "node2"
    ]


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ("  resorces: {}", r'pod.yaml:4: .*unknown field "containers\[0\].resorces"'),
        ("  imagePullPolicy: Seldom", r"pod.yaml:4: .*imagePullPolicy: Unsupported value"),
        ("  ports:\n  - containerPort: http", r"pod.yaml:5: .*containerPort"),
        ("- name: Side_Car\n  image: a", r"pod.yaml:4: .*Side_Car"),
    ],
)
def test_what_the_cluster_refuses_is_named_with_its_line(kubernetes, tmp_path, lines, said):
    (file := tmp_path / "pod.yaml").write_text(f"containers:\n- name: a\n  image: a\n{lines}\n")
    with pytest.raises(UsageError, match=said):
        KubernetesCluster.from_options(ExecutorOptions(config=file), Quiet())


def test_the_kubeconfig_is_read_as_kubectl_reads_it(kubernetes, connect, tmp_path, monkeypatch):
    given = json.loads(Path(kubernetes.variables["KUBECONFIG"]).read_text())
    (token := tmp_path / "token").write_text(given["users"][0]["user"]["token"])
    version = "client.authentication.k8s.io/v1"
    credential = f"dict(apiVersion={version!r}, kind='ExecCredential', status=dict(token=token))"
    code = f"import json; token = open({str(token)!r}).read(); print(json.dumps({credential}))"
    plugin = {"apiVersion": version, "command": sys.executable, "args": ["-c", code]}
    context = {"cluster": "tests", "user": "plugin", "namespace": "elsewhere"}
    files = {
        "empty": None,
        "first": given | {"users": [{"name": "tests", "user": {"exec": plugin}}]},
        "last": {"current-context": "other", "contexts": [{"name": "other", "context": context}]},
    }
    files["last"]["users"] = [{"name": "plugin", "user": {"exec": plugin}}]
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content) if content else "")
    monkeypatch.setenv("KUBECONFIG", ":".join(str(tmp_path / it) for it in ("absent", *files)))
    connect()
    with pytest.raises(UsageError, match=r"elsewhere, you may not create jobs, .*role.yaml"):
        connect(context="other")
    with pytest.raises(UsageError, match=r"no context test. Did you mean 'tests'"):
        connect(context="test")
    token.write_text("expired")
    with pytest.raises(InfraError, match=r"Unauthorized. Log in again"):
        connect()
    token.unlink()
    with pytest.raises(UsageError, match=r"(?s)context tests cannot be used: .*No such file"):
        connect()
