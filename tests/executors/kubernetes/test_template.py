"""From the user's file to a Job, with no cluster."""

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from stackbisect.executors.base import ExecutorOptions
from stackbisect.executors.kubernetes import nodes
from stackbisect.executors.kubernetes.cluster import ROLE, KubernetesCluster
from stackbisect.executors.kubernetes.template import REQUIRED, load_template
from stackbisect.executors.remote.cluster import JobRequest
from stackbisect.model.errors import UsageError
from tests.docs.pages import ROOT, blocks
from tests.support.quiet import Quiet

SPEC = "containers: [{name: main, image: torch:2, env: [{name: RATE, value: 1.10}]}]"


@pytest.fixture
def job_of(tmp_path):
    def describe(text, nodes=1, gpus=1, **request):
        (file := tmp_path / "pod.yaml").write_text(text)
        options = ExecutorOptions(config=file, dry_run=True)
        cluster = KubernetesCluster.from_options(options, Quiet())
        return yaml.safe_load(cluster.describe(JobRequest("r", "k", nodes, gpus, 60, **request)))

    return describe


def pod_of(job):
    return job["spec"]["template"]["spec"]


def main_of(job):
    (main,) = pod_of(job)["containers"]
    return main


@pytest.mark.parametrize(
    "text",
    [
        SPEC,
        f"spec: {{{SPEC}}}",
        f"---\napiVersion: v1\nkind: Pod\nmetadata:\nspec: {{{SPEC}}}\nstatus: {{}}\n---\n",
        f"kind: PodTemplate\ntemplate: {{spec: {{{SPEC}}}}}",
        f"kind: Job\nspec: {{backoffLimit: 6, template: {{spec: {{{SPEC}}}}}}}",
        f"kind: List\nitems: [{{kind: Pod, spec: {{{SPEC}}}}}]",
        f"kind: Deployment\nspec: {{replicas: 3, template: {{spec: {{{SPEC}}}}}}}",
        f"\ufeffspec:\r\n  <<: {{{SPEC}}}\r\n  tolerations:\r\n",
    ],
)
def test_each_way_to_write_a_pod_gives_an_indexed_job(job_of, text):
    job = job_of(text, nodes=3, gpus=2)
    wanted = {"completionMode": "Indexed", "completions": 3, "parallelism": 3, "backoffLimit": 0}
    assert wanted.items() <= job["spec"].items()
    assert job["spec"]["activeDeadlineSeconds"] > 60 and job["spec"]["ttlSecondsAfterFinished"]
    assert main_of(job)["image"] == "torch:2"
    assert main_of(job)["env"][0] == {"name": "RATE", "value": "1.10"}
    assert main_of(job)["resources"]["limits"] == {"nvidia.com/gpu": 2}
    assert {"name": "stackbisect-shm", "emptyDir": {"medium": "Memory"}} in pod_of(job)["volumes"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "pod.yaml holds no pod"),
        ('image = "torch"', "pod.yaml holds no pod"),
        ("spec:\n\tcontainers: []", "pod.yaml:2: this is not valid YAML"),
        ("kind: Pod\n---\nkind: ConfigMap", "pod.yaml:3: a second object"),
        ("kind: List\nitems:\n- kind: Pod\n- kind: Pod", "pod.yaml:4: a second object"),
        ("apiVersion: v1\nkind: PyTorchJob", "pod.yaml:2: the kind PyTorchJob"),
        ("kind: Pod\nspecs: {}", "pod.yaml:2: unknown field 'specs'. Did you mean 'spec'"),
        ("metadata:\n  label: {a: b}", "pod.yaml:2: unknown field 'label'"),
        ("volumes: []\nvolumes: []", "pod.yaml:2: volumes is given twice"),
        ("spec:\n  containers:\n    name: a", "pod.yaml:2: containers must be a list"),
        ("containers:\n- env:\n  - A=1", "pod.yaml:2: each item of env must be a mapping"),
        ("containers:\n- image: {{ image }}", "pod.yaml:2: this key is not text"),
        ("volumes: &a\n- *a", "pod.yaml:1: this is too large, or holds itself"),
        ("metadata:\n  annotations:\n    stackbisect/job: 1", ":3: unknown setting .*/jobs'"),
        ("metadata:\n  annotations:\n    stackbisect/jobs: 0", ":3: stackbisect/jobs cannot be"),
        ("containers:\n- resources:\n    limits: {nvidia.com/gpu: all}", ":3: nvidia.com/gpu"),
        ("containers:\n- resources:\n    requests: {memory: 8GB}", ":3: memory cannot be '8GB'"),
        ("containers:\n- env:\n  - name: HF_TOKEN\n    value: hunter22", ":4: HF_TOKEN holds a"),
    ],
)
def test_a_mistake_is_named_with_its_line(job_of, text, said):
    with pytest.raises(UsageError, match=said) as refused:
        job_of(text)
    assert "hunter22" not in str(refused.value)


KEYS = ["spec", "template", "metadata", "annotations", "labels", "containers", "env", "name"]
KEYS += ["value", "resources", "limits", "affinity", "securityContext", "volumeMounts", "kind"]
KEYS += ["selector", "matchLabels", "status", "volumes"]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.recursive(
        st.sampled_from([None, 0, True, "Job", "a"]),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
        max_leaves=6,
    )
)
def test_any_yaml_gives_a_job_or_a_clear_error(tmp_path_factory, document):
    (file := tmp_path_factory.getbasetemp() / "any.yaml").write_text(yaml.safe_dump(document))
    try:
        cluster = KubernetesCluster(load_template(file), Quiet())
    except UsageError as error:
        assert error.cause.startswith(str(file))
    else:
        assert "kind: Job" in cluster.describe(JobRequest("r", "k", 2, 1, 60, among=("a", "b")))


def test_a_teams_own_job_keeps_what_is_its_own(job_of):
    job = job_of(
        """
        kind: Job
        metadata:
          namespace: vision
          labels: {kueue.x-k8s.io/queue-name: team, controller-uid: old}
          annotations: {stackbisect/queue-seconds: 1000, stackbisect/idle-seconds: 10}
        spec:
          suspend: true
          template:
            metadata:
              labels: {team: vision}
            spec:
              nodeSelector: {spot: true}
              containers:
              - {name: proxy, image: envoy}
              - name: train
                image: torch
                args: [train.py]
                livenessProbe: {httpGet: {port: 80}}
                env: [{name: TOKENIZERS_PARALLELISM, value: disabled}]
                securityContext: {capabilities: {add: [IPC_LOCK]}}
                resources: {limits: {nvidia.com/mig-1g.5gb: 4, rdma/ib: 1}}
                volumeMounts: [{name: shm, mountPath: /dev/shm/}]
              volumes: [{name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}]
        """,
        image="registry/stacks@sha256:0",
    )
    main, pod = main_of(job), pod_of(job)
    assert job["metadata"]["namespace"] == "vision" and job["spec"]["suspend"]
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "team"
    assert "controller-uid" not in job["metadata"]["labels"]
    assert job["spec"]["template"]["metadata"]["labels"]["team"] == "vision"
    assert job["spec"]["activeDeadlineSeconds"] == 1000 + 60 + 10
    assert pod["nodeSelector"] == {"spot": "true"}
    assert pod["initContainers"] == [{"name": "proxy", "image": "envoy", "restartPolicy": "Always"}]
    assert (main["name"], main["image"]) == ("train", "registry/stacks@sha256:0")
    assert not {"args", "livenessProbe"} & main.keys()
    assert main["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
    assert main["resources"]["limits"] == {"nvidia.com/mig-1g.5gb": 4, "rdma/ib": 1}
    assert "stackbisect-shm" not in [it["name"] for it in pod["volumes"]]


def test_a_saved_pod_loses_what_the_cluster_decided_for_it(job_of):
    saved = """
        kind: Pod
        metadata:
          uid: 0639a190
          deletionTimestamp: "2026-01-01T00:00:00Z"
          labels:
            team: vision
            kueue.x-k8s.io/queue-name: research
            kueue.x-k8s.io/podset: main
            training.kubeflow.org/replica-type: master
          annotations:
            kueue.x-k8s.io/workload: job-train-1a2b3
            cni.projectcalico.org/podIP: 10.1.2.3/32
            k8s.v1.cni.cncf.io/networks: rdma
        spec:
          nodeName: gpu07
          priority: 1000
          activeDeadlineSeconds: 60
          schedulingGates: [{name: kueue.x-k8s.io/topology}]
          ephemeralContainers: [{name: debugger}]
          serviceAccountName: default
          containers:
          - volumeMounts:
            - {name: kube-api-access-5q6sz, mountPath: /var/run/secrets/kubernetes.io}
          volumes: [{name: kube-api-access-5q6sz, projected: {}}]
        """
    job = job_of(saved, nodes=2)
    lost = ("gpu07", "priority", "Gates", "debugger", "kube-api", "podset", "workload", "10.1.2.3")
    assert not [it for it in (*lost, "kubeflow") if it in str(job)]
    assert "activeDeadlineSeconds" not in pod_of(job)
    assert pod_of(job)["automountServiceAccountToken"] is False
    marks = job["spec"]["template"]["metadata"]
    assert marks["labels"]["team"] == "vision" and "rdma" in marks["annotations"].values()
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "research"
    assert "gpu07" in str(pod_of(job_of(saved.replace("uid: 0639a190", "")))["affinity"])


def test_the_service_of_a_deployment_does_not_select_a_trial(job_of):
    job = job_of(
        """
        kind: Deployment
        spec:
          selector: {matchLabels: {app: serve}}
          template: {metadata: {labels: {app: serve, team: vision}}}
        """
    )
    labels = job["spec"]["template"]["metadata"]["labels"]
    assert "app" not in labels and labels["team"] == "vision"


def test_the_manual_has_the_shipped_role_and_a_template_that_loads(job_of):
    role, template = (it.content for it in blocks(ROOT / "docs/clusters.md", "yaml"))
    assert role == ROLE.read_text()
    assert job_of(template)["metadata"]["namespace"] == "vision"


def test_the_queue_label_of_a_pod_goes_on_its_job(job_of):
    job = job_of("metadata: {labels: {kueue.x-k8s.io/queue-name: team}}")
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "team"
    assert "kueue.x-k8s.io/queue-name" not in job["spec"]["template"]["metadata"]["labels"]


def test_a_pod_without_gpus_is_not_given_the_nodes(job_of):
    main = main_of(job_of(SPEC, gpus=0))
    assert "resources" not in main
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"} in main["env"]


def test_a_template_that_runs_as_non_root_chooses_its_own_user(job_of):
    assert main_of(job_of(SPEC))["securityContext"]["runAsUser"] > 0
    own = main_of(job_of(f"{SPEC}\nsecurityContext: {{runAsNonRoot: true}}"))["securityContext"]
    assert "runAsUser" not in own and own["capabilities"] == {"drop": ["ALL"]}


def node(name, gpus=8, ready="True", spec=None, **labels):
    status = {"conditions": [{"type": "Ready", "status": ready}]}
    status["capacity"] = {"nvidia.com/gpu": str(gpus)}
    return {"metadata": {"name": name, "labels": labels}, "spec": spec or {}, "status": status}


ZONES = f"""
affinity:
  nodeAffinity:
    {REQUIRED}:
      nodeSelectorTerms:
      - matchExpressions: [{{key: zone, operator: In, values: [a]}}]
      - matchExpressions: [{{key: size, operator: Gt, values: [4]}}]
"""
FLEET = [node("a1", zone="a"), node("a2", zone="a"), node("big", size="8"), node("c", zone="c")]


@pytest.mark.parametrize(
    ("among", "avoid", "left"),
    [
        ((), (), ["a1", "a2", "big"]),
        (("a1", "big", "c"), (), ["a1", "big"]),
        ((), ("a1", "big"), ["a2"]),
        (("a1", "a2"), ("a1",), ["a2"]),
        (("a1",), ("a1",), []),
    ],
)
def test_pinning_narrows_the_templates_own_affinity(job_of, tmp_path, among, avoid, left):
    pod = pod_of(job_of(ZONES, among=among, avoid=avoid))
    (file := tmp_path / "pinned.yaml").write_text(yaml.safe_dump(pod))
    chosen = nodes.selected(FLEET, load_template(file))
    assert [it["metadata"]["name"] for it in chosen] == left


def test_only_nodes_that_can_take_a_pod_are_usable(tmp_path):
    (file := tmp_path / "pod.yaml").write_text("tolerations: [{key: team, value: vision}]")
    template = load_template(file)

    def tainted(key, value, effect="NoSchedule"):
        return node("n", spec={"taints": [{"key": key, "value": value, "effect": effect}]})

    fine = [tainted("team", "vision"), tainted("nvidia.com/gpu", "present")]
    fine.append(tainted("spot", "", "PreferNoSchedule"))
    unfit = [tainted("team", "speech"), node("n", ready="Unknown")]
    unfit.append(node("n", spec={"unschedulable": True}))
    reasons = [nodes.why_unusable(it, template) for it in fine + unfit]
    assert reasons == [None, None, None, "tainted with team", "not ready", "cordoned"]
    assert nodes.selected([node("cpu", gpus=0), FLEET[0]], template) == [FLEET[0]]
