"""Which of a cluster's nodes a template's pods may get, by the scheduler's own rules."""

from collections.abc import Sequence

from stackbisect.executors.kubernetes.objects import Json, condition, field, items
from stackbisect.executors.kubernetes.template import REQUIRED, Template


def selected(nodes: Sequence[Json], template: Template) -> list[Json]:
    """Returns the nodes that the template's selector and affinity choose. If some of those have
    GPUs, it returns only these."""
    spec = template.spec
    terms = items(spec, "affinity", "nodeAffinity", REQUIRED, "nodeSelectorTerms")
    chosen = [
        node
        for node in nodes
        if spec.get("nodeSelector", {}).items() <= node["metadata"].get("labels", {}).items()
        and (not terms or any(_matches(term, node) for term in terms))
    ]
    return [node for node in chosen if gpus_of(node, template, "capacity")] or chosen


def gpus_of(node: Json, template: Template, amount: str = "allocatable") -> int:
    count = str(field(node, "status", amount, template.gpu_resource or ""))
    return int(count) if count.isdecimal() else 0


def why_unusable(node: Json, template: Template) -> str | None:
    """Returns why no pod of the template can start on the node, or None."""
    if field(node, "spec", "unschedulable"):
        return "cordoned"
    if condition(node, "Ready").get("status") != "True":
        return "not ready"
    tolerations = items(template.spec, "tolerations")
    for taint in items(node, "spec", "taints"):
        is_binding = taint["effect"] != "PreferNoSchedule" and taint["key"] != template.gpu_resource
        if is_binding and not any(_tolerates(it, taint) for it in tolerations):
            return f"tainted with {taint['key']}"
    return None


def _tolerates(toleration: Json, taint: Json) -> bool:
    applies = all(toleration.get(it) in (None, "", taint[it]) for it in ("key", "effect"))
    has_value = toleration.get("value", "") == taint.get("value", "")
    return applies and (toleration.get("operator") == "Exists" or has_value)


def _matches(term: Json, node: Json) -> bool:
    labels, names = node["metadata"].get("labels", {}), {"metadata.name": node["metadata"]["name"]}
    results = [_holds(it, labels) for it in items(term, "matchExpressions")]
    results += [_holds(it, names) for it in items(term, "matchFields")]
    return bool(results) and all(results)


def _holds(requirement: Json, labels: dict[str, str]) -> bool:
    value, values = labels.get(requirement["key"]), items(requirement, "values")
    if (operator := requirement["operator"]) in ("In", "NotIn"):
        return value in values if operator == "In" else value not in values
    if operator in ("Exists", "DoesNotExist"):
        return value is not None if operator == "Exists" else value is None
    try:
        difference = int(value or "") - int(values[0])
    except ValueError:
        return False
    return difference > 0 if operator == "Gt" else difference < 0
