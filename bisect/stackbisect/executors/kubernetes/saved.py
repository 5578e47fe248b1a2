"""Takes out of a template what belongs to the workload that it was copied from.

An object from `kubectl get -o yaml` has what the cluster decided for that one object, such as its
node and its address. A trial's pod must get its own.
"""

import re

from stackbisect.executors.kubernetes.objects import Json, field, items

# Labels and annotations that controllers, queues and network plugins write.
_WRITTEN_BY_THE_CLUSTER = re.compile(
    r"""controller-uid|job-name|pod-template-hash|controller-revision-hash
    |(batch|apps|deployment|statefulset)\.kubernetes\.io/.*
    |kubectl\.kubernetes\.io/last-applied-configuration
    |topology\.kubernetes\.io/.*
    |(training\.kubeflow\.org|(jobset|leaderworkerset)\.sigs\.k8s\.io)/.*
    |kueue\.x-k8s\.io/(managed|podset|workload|role-hash|(local|cluster)-queue-name|pod-group-.*)
    |cni\.projectcalico\.org/(podIPs?|containerID)|k8s\.ovn\.org/pod-networks
    |k8s\.v1\.cni\.cncf\.io/networks?-status|openshift\.io/scc""",
    re.VERBOSE,
)
_DECIDED_FOR_A_POD = (
    *("nodeName", "priority", "preemptionPolicy", "overhead", "schedulingGates"),
    *("ephemeralContainers", "hostname", "subdomain"),
)
_TOKEN_VOLUME = re.compile(r"kube-api-access-\w{5}")


def is_the_users(key: str) -> bool:
    """Returns whether a label or an annotation is one that people write."""
    return not _WRITTEN_BY_THE_CLUSTER.fullmatch(key)


def forget_origin(top: Json, pod: Json, spec: Json) -> None:
    """Changes a file's object `top`, the `pod` in it and that pod's `spec`, in place."""
    # A Service finds a Deployment's pods by these labels, and would send requests to a trial's.
    for key in field(top, "spec", "selector", "matchLabels") or ():
        (field(pod, "metadata", "labels") or {}).pop(key, None)
    if pod is not top or not (field(top, "metadata", "uid") or top.get("status")):
        return
    for key in _DECIDED_FOR_A_POD:
        spec.pop(key, None)
    for key in ("serviceAccountName", "serviceAccount"):
        if spec.get(key) == "default":
            del spec[key]
    containers = items(spec, "containers") + items(spec, "initContainers")
    for holder, key in [(spec, "volumes"), *((it, "volumeMounts") for it in containers)]:
        if key in holder:
            holder[key] = [
                it for it in holder[key] if not _TOKEN_VOLUME.fullmatch(str(it.get("name")))
            ]
