"""Makes the Job of a launch from the user's template.

A pod only holds its node: every command, file and secret reaches it through a shell. It ends by
itself once nobody looks after it.
"""

import math
import os
import socket
from copy import deepcopy

from stackbisect.config.cell import Base
from stackbisect.executors.kubernetes.objects import Json, field, items
from stackbisect.executors.kubernetes.template import PREFIX, REQUIRED, Template
from stackbisect.executors.remote.cluster import JobRequest
from stackbisect.storage.cache.files import content_key

RUN_LABEL, JOB_LABEL, SPEC_ANNOTATION = f"{PREFIX}run", f"{PREFIX}job", f"{PREFIX}spec"
DIRECTORY, _HOME = "/stackbisect", "/home/stackbisect"
HEARTBEAT = f"echo >{_HOME}/.heartbeat"

_NON_ROOT_USER = 65532
_TTL_SECONDS = 300
_QUEUE_MARKS = "kueue.x-k8s.io/"
_KEPT_OF_A_JOB = ("suspend", "managedBy")
_REPLACED = ("args", "livenessProbe", "readinessProbe", "startupProbe", "stdin", "stdinOnce", "tty")
# It ends after $1 seconds without a heartbeat, or after $2 if no other process runs in it either.
# Kubernetes would expand two dollar signs, so the shell finds itself through /proc/self.
_HOLD = f"""\
trap 'exit 143' TERM
silent=0 idle=0
while [ $silent -lt $1 ] && [ $idle -lt $2 ]; do
  sleep 2 & wait $! || exit
  silent=$((silent + 2)) idle=$((idle + 2))
  if [ -s {_HOME}/.heartbeat ]; then : >{_HOME}/.heartbeat; silent=0 idle=0; fi
  for p in /proc/[0-9]*; do
    if [ $p/ns/mnt -ef /proc/self/ns/mnt ] && ! [ $p -ef /proc/self ]; then idle=0; fi
  done
done
echo nobody looked after it >/dev/termination-log
"""


def run_label(run: str) -> str:
    """Returns what marks a run's jobs. Others in the namespace may have a run of the same name."""
    return content_key(run, socket.gethostname(), os.getuid())


def job_manifest(template: Template, request: JobRequest, name: str) -> Json:
    settings, image = template.settings, request.image or template.image or Base().image
    ours = {RUN_LABEL: run_label(request.run), JOB_LABEL: name}
    # What a resumed run needs of a job to take it over. It may know other nodes by then.
    spec_key = content_key(template.spec, image, request.nodes, request.gpus_each, request.alone)
    job_marks = _joined(_queue_marks(template.pod, True), template.job)
    job_marks = _joined(job_marks, {"labels": ours, "annotations": {SPEC_ANNOTATION: spec_key}})
    # An autoscaler that packs nodes would else end a trial that it could have waited for.
    staying = {"karpenter.sh/do-not-disrupt": "true"}
    staying["cluster-autoscaler.kubernetes.io/safe-to-evict"] = "false"
    pod_marks = _joined({"labels": ours, "annotations": staying}, _queue_marks(template.pod, False))
    spec = {key: template.job_spec[key] for key in _KEPT_OF_A_JOB if key in template.job_spec}
    spec |= {
        "completionMode": "Indexed",
        "completions": request.nodes,
        "parallelism": request.nodes,
        "backoffLimit": 0,
        "activeDeadlineSeconds": settings.queue_seconds + _seconds(template, request),
        "ttlSecondsAfterFinished": _TTL_SECONDS,
        "template": {"metadata": pod_marks, "spec": _pod_spec(template, request, name, image)},
    }
    metadata = {"name": name, **job_marks}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def _seconds(template: Template, request: JobRequest) -> int:
    return math.ceil(min(request.seconds, 365 * 24 * 3600)) + template.settings.idle_seconds


def _joined(first: Json, second: Json) -> Json:
    return {kind: first.get(kind, {}) | second.get(kind, {}) for kind in ("labels", "annotations")}


def _queue_marks(marks: Json, wanted: bool) -> Json:
    """Returns Kueue's labels and annotations, or all others. Kueue reads its labels on the Job,
    and the annotations about a set of pods on those."""
    return {
        kind: {
            key: value
            for key, value in table.items()
            if (key.startswith(_QUEUE_MARKS) and "/podset-" not in key) == wanted
        }
        for kind, table in marks.items()
    }


def _pod_spec(template: Template, request: JobRequest, name: str, image: str) -> Json:
    spec = deepcopy(template.spec)
    main, *sidecars = spec["containers"]
    spec["containers"] = [main]
    for sidecar in sidecars:  # As an ordinary container, it would keep the pod and its GPUs.
        sidecar["restartPolicy"] = "Always"
        spec.setdefault("initContainers", []).append(sidecar)
    spec["restartPolicy"] = "Never"
    spec.pop("activeDeadlineSeconds", None)
    spec.setdefault("terminationGracePeriodSeconds", 5)
    spec.setdefault("enableServiceLinks", False)
    if "serviceAccountName" not in spec:
        spec.setdefault("automountServiceAccountToken", False)
    for key in _REPLACED:
        main.pop(key, None)
    main.setdefault("name", "trial")
    limits = [str(_seconds(template, request)), str(template.settings.idle_seconds)]
    main.update(image=image, command=["sh", "-c", _HOLD, "hold", *limits])
    main["terminationMessagePolicy"] = "FallbackToLogsOnError"
    main.pop("terminationMessagePath", None)
    _add_gpus(spec, main, template.gpu_resource, request)
    _add_volume(spec, main, "files", DIRECTORY, {})
    _add_volume(spec, main, "home", _HOME, {})
    _add_volume(spec, main, "shm", "/dev/shm", {"medium": "Memory"})
    _restrict(spec, main)
    _keep_apart(spec, name, request.alone)
    _keep_to(spec, request.among or template.settings.nodes, request.avoid)
    return spec


def _add_gpus(spec: Json, main: Json, resource: str | None, request: JobRequest) -> None:
    """Asks for the launch's GPUs, or for the template's if those are more."""
    if not resource:
        return
    given = [field(main, "resources", key, resource) or 0 for key in ("limits", "requests")]
    if count := max(request.gpus_each, *map(int, given)):
        for key in ("limits", "requests"):
            main.setdefault("resources", {}).setdefault(key, {})[resource] = count
        # An image that is not NVIDIA's might get nvidia-smi, and no CUDA driver.
        _add_variable(main, "NVIDIA_DRIVER_CAPABILITIES", "compute,utility")
    else:
        # NVIDIA's images ask for all GPUs, and many nodes would give a pod those of others.
        _add_variable(main, "NVIDIA_VISIBLE_DEVICES", "void")
    is_tolerated = any(it.get("key") == resource for it in items(spec, "tolerations"))
    if (count or request.among) and not is_tolerated:
        toleration = {"key": resource, "operator": "Exists", "effect": "NoSchedule"}
        spec.setdefault("tolerations", []).append(toleration)


def _add_variable(container: Json, name: str, value: str) -> None:
    if not any(it.get("name") == name for it in items(container, "env")):
        container.setdefault("env", []).append({"name": name, "value": value})


def _add_volume(spec: Json, main: Json, name: str, path: str, empty_dir: Json) -> None:
    """Mounts an empty directory, unless the template mounts something there."""
    if not any(it.get("mountPath", "").rstrip("/") == path for it in items(main, "volumeMounts")):
        name = f"stackbisect-{name}"
        spec.setdefault("volumes", []).append({"name": name, "emptyDir": empty_dir})
        main.setdefault("volumeMounts", []).append({"name": name, "mountPath": path})


def _restrict(spec: Json, main: Json) -> None:
    """Fills in what the restricted Pod Security level asks for, unless the template wants more."""
    given = spec.get("securityContext", {}) | main.get("securityContext", {})
    is_root = given.get("runAsUser") == 0 or given.get("runAsNonRoot") is False
    if is_root or given.get("privileged") or field(given, "capabilities", "add"):
        return
    restricted = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    if not {"runAsUser", "runAsNonRoot"} & given.keys():
        restricted["runAsUser"] = _NON_ROOT_USER
    missing = {key: value for key, value in restricted.items() if key not in given}
    main.setdefault("securityContext", {}).update(missing)
    # The image may not know this user, and torch fails without a name and a home for it.
    _add_variable(main, "HOME", _HOME)
    _add_variable(main, "USER", "stackbisect")


def _keep_apart(spec: Json, name: str, alone: bool) -> None:
    """Gives each pod a node of its own. The scheduler holds other pods to this rule as well."""
    others = {"operator": "Exists"} if alone else {"operator": "In", "values": [name]}
    selector = {"matchExpressions": [{"key": JOB_LABEL, **others}]}
    rules = spec.setdefault("affinity", {}).setdefault("podAntiAffinity", {})
    rule = {"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"}
    rules.setdefault(REQUIRED, []).append(rule)


def _keep_to(spec: Json, among: tuple[str, ...], avoid: tuple[str, ...]) -> None:
    """Narrows the template's own terms to these nodes. A requirement can name only one."""

    def name(operator: str, node: str) -> Json:
        return {"key": "metadata.name", "operator": operator, "values": [node]}

    if among or avoid:
        required = spec["affinity"].setdefault("nodeAffinity", {}).setdefault(REQUIRED, {})
        choices = [[name("In", node)] for node in among if node not in avoid]
        otherwise = [name("In", node) for node in among] + [name("NotIn", node) for node in avoid]
        required["nodeSelectorTerms"] = [
            term | {"matchFields": items(term, "matchFields") + choice}
            for term in required.get("nodeSelectorTerms") or [{}]
            for choice in choices or [otherwise]
        ]
