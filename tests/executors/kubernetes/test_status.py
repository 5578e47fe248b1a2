"""States that the tests' cluster cannot reach, as Kubernetes and its add-ons word them."""

import pytest

from stackbisect.executors.kubernetes import status
from stackbisect.executors.kubernetes.status import Outlook

JOB = {"metadata": {"uid": "job"}, "spec": {"completions": 2}}
NO_HELP = "Preemption is not helpful for scheduling"
SELECTOR = "node(s) didn't match Pod's node affinity/selector"


def pod(node=None, **state):
    return {"metadata": {"uid": "pod"}, "spec": {"nodeName": node}, "status": state}


def pending(message, reason="Unschedulable"):
    return pod(conditions=[{"type": "PodScheduled", "reason": reason, "message": message}])


def waiting(reason, message=""):
    state = {"waiting": {"reason": reason, "message": message}}
    return pod("gpu1", containerStatuses=[{"name": "main", "state": state}])


def event(reason, message="", of="pod"):
    return {"involvedObject": {"uid": of}, "reason": reason, "message": message}


BUSY = pending(f"0/9 nodes are available: 2 Insufficient nvidia.com/gpu, 7 {SELECTOR}.")
UNSUITED = pending(f"0/9 nodes are available: 9 {SELECTOR}.")
TOO_SMALL = f"0/2 nodes are available: 2 Insufficient cpu. preemption: 0/2 nodes: 2 {NO_HELP}."
QUOTA = "is forbidden: exceeded quota: q, requested: memory=3Gi, used: memory=6Gi, limited: memory="
CREATING = waiting("ContainerCreating")


@pytest.mark.parametrize(
    ("pods", "events", "outlook"),
    [
        ([BUSY, BUSY], [], Outlook.QUEUED),
        ([CREATING, BUSY], [], Outlook.PARTLY_PLACED),
        ([UNSUITED], [], Outlook.UNSCHEDULABLE),
        ([pending(TOO_SMALL)], [], Outlook.UNSCHEDULABLE),
        ([CREATING, UNSUITED], [event("TriggeredScaleUp")], Outlook.QUEUED),
        ([pending("pod group is not ready, 2 Pending")], [], Outlook.QUEUED),
        ([pending("Scheduling is blocked", "SchedulingGated")], [], Outlook.QUEUED),
        ([], [event("FailedCreate", f"{QUOTA}8Gi", "job")], Outlook.QUEUED),
        ([], [event("FailedCreate", f"{QUOTA}5000Mi", "job")], Outlook.REFUSED),
        ([], [event("FailedCreate", "failed calling webhook: timeout", "job")], Outlook.STUCK),
        ([waiting("ErrImagePull", "dial tcp: i/o timeout")], [], Outlook.STUCK),
        (
            [waiting("ImagePullBackOff")],
            [event("Failed", "Failed to pull: 401 Unauthorized")],
            Outlook.REFUSED,
        ),
        ([waiting("CreateContainerConfigError", 'secret "hf" not found')], [], Outlook.REFUSED),
        ([CREATING], [event("FailedMount")], Outlook.STUCK),
        ([CREATING], [event("FailedMount"), event("Pulling")], Outlook.STARTING),
        ([pod("gpu1")], [], Outlook.STUCK),
    ],
)
def test_whether_a_job_will_start(pods, events, outlook):
    assert status.obstacle(JOB, pods, events).outlook is outlook


def ready(**conditions):
    return [{"type": kind, "status": it} for kind, it in conditions.items()]


OUT_OF_MEMORY = {"name": "main", "state": {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}}


@pytest.mark.parametrize(
    ("state", "said"),
    [
        ({"phase": "Failed", "reason": "Evicted", "message": "Low on disk."}, "Low on disk"),
        ({"phase": "Failed", "containerStatuses": [OUT_OF_MEMORY]}, "exit 137, OOMKilled"),
        ({"conditions": ready(Ready="False", ContainersReady="True")}, "gpu1, which is not ready"),
    ],
)
def test_a_loss_has_the_clusters_own_reason(state, said):
    assert said in status.pod_loss(pod("gpu1", **state), "main").reason


def test_a_sidecar_that_is_not_ready_is_no_loss():
    state = {"phase": "Running", "conditions": ready(Ready="False", ContainersReady="False")}
    assert status.pod_loss(pod("gpu1", **state), "main") is None
