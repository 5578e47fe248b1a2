"""What the state of a Job, its pods and their events means, in Kubernetes' own words."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from kubernetes.utils.quantity import parse_quantity

from stackbisect.executors.kubernetes.objects import Json, condition, field, items

_INDEX = "batch.kubernetes.io/job-completion-index"
_NEW_NODES = ("TriggeredScaleUp", "Nominated")  # By the Cluster Autoscaler, and by Karpenter.
_DISRUPTIONS = {
    "PreemptionByScheduler": "was preempted",
    "Preempted": "was preempted",
    "EvictionByEvictionAPI": "was evicted",
    "TerminationByKubelet": "was evicted",
    "Evicted": "was evicted",
    "DeletionByTaintManager": "was evicted",
    "TaintManagerEviction": "was evicted",
    "DeletionByPodGC": "lost its node",
    "NodeNotReady": "lost its node",
}
_PULL_FAILED = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_NO_SUCH_IMAGE = re.compile(
    r"InvalidImageName|ErrImageNeverPull|: not found|manifest unknown|unauthorized|access denied"
    r"|authorization failed|no basic auth|forbidden|no match for platform",
    re.IGNORECASE,
)
_OCCUPIED = re.compile(
    r"Insufficient|Too many pods|anti-affinity|free ports|ReadWriteOncePod|max volume count"
    r"|topology spread constraints$|cannot allocate all claims"
)


class Outlook(Enum):
    """Whether a job that has not started will do so."""

    STARTING = auto()
    QUEUED = auto()
    """It waits for its turn at the nodes, a queue or a quota."""
    PARTLY_PLACED = auto()
    """It holds some nodes and waits for others, perhaps for those of a job that does the same."""
    STUCK = auto()
    """A pod has a node and cannot start there. Another attempt may fare better."""
    UNSCHEDULABLE = auto()
    """The cluster has too few nodes that suit, busy or not."""
    REFUSED = auto()
    """No attempt will start."""


@dataclass(frozen=True)
class Obstacle:
    """Why a job has not started. `reason` follows the job's name in a sentence."""

    outlook: Outlook
    reason: str = ""
    remedy: str = ""
    node: str | None = None


@dataclass(frozen=True)
class Loss:
    """How a job was disturbed, as in "was deleted", and the node that is at fault, if one is."""

    reason: str
    node: str | None = None


def name_of(of: Json) -> str:
    return str(of["metadata"]["name"])


def node_of(pod: Json) -> str:
    return field(pod, "spec", "nodeName") or ""


def index_of(pod: Json) -> int:
    return int(field(pod, "metadata", "annotations", _INDEX))


def is_deleted(of: Json) -> bool:
    return bool(field(of, "metadata", "deletionTimestamp"))


def is_running(pod: Json, container: str) -> bool:
    has_address = field(pod, "status", "podIP") and not is_deleted(pod)
    return bool(has_address and "running" in _state(pod, container))


def job_loss(job: Json | None) -> Loss | None:
    """Returns how the Job itself has ended, or None."""
    if job is None or is_deleted(job):
        return Loss("was deleted")
    for kind in ("Failed", "FailureTarget", "Complete"):
        if (ended := condition(job, kind)).get("status") == "True":
            return Loss(f"has ended ({_words(ended) or kind})")
    return None


def suspension(job: Json, events: Sequence[Json]) -> str:
    """Returns that the job is suspended, with a queue's reason if there is one, or else nothing."""
    if not field(job, "spec", "suspend"):
        return ""
    stopped = _latest(events, job, "Stopped")
    return f"is suspended ({stopped['message']})" if stopped else "is suspended"


def pod_loss(pod: Json, container: str) -> Loss | None:
    """Returns what has ended a pod or cut it off, or None."""
    node, status = node_of(pod), pod.get("status", {})
    lost = f"lost its pod on {node}, which" if node else "lost a pod, which"
    if (disruption := condition(pod, "DisruptionTarget")).get("status") == "True":
        what = _DISRUPTIONS.get(disruption.get("reason", ""), "was disrupted")
        return Loss(f"{lost} {what} ({_words(disruption)})")
    if status.get("phase") == "Failed" and status.get("reason"):
        return Loss(f"{lost} failed ({_words(status)})", node)
    if is_deleted(pod):
        return Loss(f"{lost} was deleted")
    failed = items(status, "initContainerStatuses") if status.get("phase") == "Failed" else []
    ends = [(container, _state(pod, container).get("terminated"))]
    ends += [(it["name"], field(it, "state", "terminated")) for it in failed]
    for name, end in ends:
        if end and (end["exitCode"] or name == container):
            how = f"exit {end['exitCode']}, {_words(end)}"
            return Loss(f"{lost} ended with its container {name} ({how})")
    if status.get("phase") in ("Failed", "Succeeded", "Unknown"):
        return Loss(f"{lost} has ended ({status['phase']})")
    # The node's controller says so when the kubelet, which reports the containers, has gone quiet.
    ready, containers = condition(pod, "Ready"), condition(pod, "ContainersReady")
    is_gated = ready.get("reason") == "ReadinessGatesNotReady"
    if (ready.get("status"), containers.get("status")) == ("False", "True") and not is_gated:
        return Loss(f"lost the node {node}, which is not ready", node)
    return None


def vanished(pod: Json, events: Sequence[Json]) -> Loss:
    """Returns what became of a pod that no longer exists."""
    event = _latest(events, pod, *_DISRUPTIONS)
    what = f"{_DISRUPTIONS[event['reason']]} ({_words(event)})" if event else "was deleted"
    return Loss(f"lost its pod on {node_of(pod)}, which {what}")


def cannot_start(pod: Json, container: str) -> Obstacle | None:
    """Returns an obstacle if the image lacks what a pod needs to hold its node."""
    end = _state(pod, container).get("terminated", {})
    is_missing = re.search(r'"sh"|sleep: .*not found|exec format error', end.get("message", ""))
    if end.get("exitCode") and is_missing:
        remedy = "Use an image for this node's CPU that has sh and sleep."
        return Obstacle(Outlook.REFUSED, f"cannot start: {_words(end)}", remedy)
    return None


def obstacle(job: Json, pods: Sequence[Json], events: Sequence[Json]) -> Obstacle:
    """Returns the worst of what keeps a job from running. `pods` are those that are not deleted."""
    if reason := suspension(job, events):
        return Obstacle(Outlook.QUEUED, f"{reason} until a queue admits it", "Check that queue.")
    placed = [pod for pod in pods if node_of(pod)]
    found = [_on_its_node(pod, events) for pod in placed]
    found += [_unplaced(pod, events, len(placed)) for pod in pods if not node_of(pod)]
    if len(pods) < job["spec"]["completions"] and (event := _latest(events, job, "FailedCreate")):
        found.append(_not_created(event["message"], len(pods), job["spec"]["completions"]))
    return max(found, key=lambda it: it.outlook.value, default=Obstacle(Outlook.STARTING))


def _not_created(message: str, created: int, wanted: int) -> Obstacle:
    reason = f"cannot create its pods: {message.rpartition('is forbidden: ')[2].rstrip('.')}"
    if quota := re.search(r"requested: (\S+), used: \S+, limited: (\S+)", message):
        each, most = (dict(it.split("=") for it in text.split(",")) for text in quota.groups())
        if any(parse_quantity(each[it]) * wanted > parse_quantity(most[it]) for it in each):
            return Obstacle(Outlook.REFUSED, reason, "Ask for less, or have the quota raised.")
        outlook = Outlook.PARTLY_PLACED if created else Outlook.QUEUED
        return Obstacle(outlook, reason, "Try again when less of the quota is in use.")
    is_final = re.search(r"is forbidden: (?!status unknown)|is invalid|denied the request", message)
    return Obstacle(Outlook.REFUSED if is_final else Outlook.STUCK, reason, "Check the template.")


def _unplaced(pod: Json, events: Sequence[Json], placed: int) -> Obstacle:
    scheduled = condition(pod, "PodScheduled")
    if not (message := scheduled.get("message", "")):
        return Obstacle(Outlook.STARTING)
    counts, _, preemption = message.partition(" preemption: ")
    words = counts.removesuffix(" no new claims to deallocate,").rstrip(".")
    reason = f"cannot be scheduled: {words}"
    is_promised = field(pod, "status", "nominatedNodeName") or _latest(events, pod, *_NEW_NODES)
    if is_promised or scheduled.get("reason") == "SchedulingGated":
        return Obstacle(Outlook.QUEUED, reason, "Try again when the cluster has room.")
    if not _may_get_room(counts, preemption, placed):
        remedy = "Check --nodes, --gpus, and the template's selectors, tolerations and resources."
        return Obstacle(Outlook.UNSCHEDULABLE, reason, remedy)
    outlook = Outlook.PARTLY_PLACED if placed else Outlook.QUEUED
    return Obstacle(outlook, reason, "Try again when the cluster has room.")


def _may_get_room(counts: str, preemption: str, placed: int) -> bool:
    """Returns whether a node that the job lacks would suit it once other pods have left.

    The scheduler counts the nodes by why each failed, and then those where no preemption helps.
    """
    if not (listed := re.match(r"0/(\d+) nodes are available: (.*)", counts)):
        return "no nodes available" not in counts  # Another scheduler has its own words.
    if "unbound immediate PersistentVolumeClaims" in counts:
        return False
    causes = re.findall(r"(?:^|, )(\d+) ([^,]*?)(?=,|\.$|\. |$)", listed[2])
    occupied = sum(int(count) for count, cause in causes if _OCCUPIED.search(cause))
    hopeless = re.search(r"(\d+) Preemption is not helpful", preemption)
    return min(occupied, int(listed[1]) - int(hopeless[1] if hopeless else 0)) > placed


def _on_its_node(pod: Json, events: Sequence[Json]) -> Obstacle:
    node, status = node_of(pod), pod.get("status", {})
    statuses = items(status, "initContainerStatuses") + items(status, "containerStatuses")
    for waiting in filter(None, (field(it, "state", "waiting") for it in statuses)):
        if waiting.get("reason") in _PULL_FAILED:
            # Once the kubelet backs off, only an event may still have the registry's answer.
            pulls = [it for it in events if it.get("message", "").startswith("Failed to pull")]
            pull = _latest(pulls, pod, "Failed")
            words = f"{waiting['reason']}: {pull['message']}" if pull else _words(waiting)
            outlook = Outlook.REFUSED if _NO_SUCH_IMAGE.search(words) else Outlook.STUCK
            remedy = "Check the image's name, and the template's imagePullSecrets."
            return Obstacle(outlook, f"cannot pull an image on {node}: {words}", remedy, node)
        if waiting.get("reason") not in ("ContainerCreating", "PodInitializing"):
            is_final = re.search(r"runAsNonRoot|not found|find key", waiting.get("message", ""))
            outlook = Outlook.REFUSED if is_final else Outlook.STUCK
            reason = f"cannot start on {node}: {_words(waiting)}"
            return Obstacle(outlook, reason, "Check the template.", node)
    if not statuses:
        reason = f"was not taken up by the kubelet of {node}"
        return Obstacle(Outlook.STUCK, reason, "Check that node.", node)
    failure = _latest(events, pod, "FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")
    if failure and not _latest(events, pod, "Pulling", "Pulled"):
        remedy = "Check that node, and the template's volumes."
        return Obstacle(Outlook.STUCK, f"cannot start on {node}: {_words(failure)}", remedy, node)
    return Obstacle(Outlook.STARTING)


def _state(pod: Json, container: str) -> Json:
    statuses = items(pod, "status", "containerStatuses")
    return next((it.get("state", {}) for it in statuses if it["name"] == container), {})


def _latest(events: Sequence[Json], of: Json, *reasons: str) -> Json | None:
    own = [it for it in events if field(it, "involvedObject", "uid") == of["metadata"]["uid"]]
    matching = [it for it in own if it.get("reason") in reasons]
    return max(matching, key=lambda it: it.get("lastTimestamp") or "", default=None)


def _words(of: Json) -> str:
    """Returns the reason and the message of a condition, a state or an event, on one line."""
    text = ": ".join(filter(None, (of.get("reason"), of.get("message"))))
    return " ".join(text.split()).rstrip(".")
