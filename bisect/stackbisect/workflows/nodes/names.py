"""Writes lists of nodes: as Slurm's ranges, and as what keeps a job off them."""

import json
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby

from stackbisect.search.fleet.model import Finding

_NUMBERED = re.compile(r"([\w.-]*?)([0-9]{1,9})", re.ASCII)


def compressed(names: Iterable[str]) -> str:
    """Returns the names as Slurm writes them, as in `gpu[01-04,17],login`."""
    numbers: dict[tuple[str, int], list[int]] = defaultdict(list)
    parts = []
    split = [(name, _NUMBERED.fullmatch(name)) for name in dict.fromkeys(names)]
    padded = {(it[1], len(it[2])) for _, it in split if it and it[2].startswith("0") and it[2][1:]}
    for name, found in split:
        if found:
            shape = (found[1], len(found[2]))
            numbers[shape if shape in padded else (found[1], 1)].append(int(found[2]))
        else:
            parts.append(name)
    for (prefix, width), its in numbers.items():
        ranges = []
        for _, run in groupby(enumerate(sorted(its)), lambda it: it[1] - it[0]):
            first, *rest = (f"{number:0{width}}" for _, number in run)
            ranges.append(f"{first}-{rest[-1]}" if rest else first)
        parts.append(f"{prefix}[{','.join(ranges)}]" if its[1:] else f"{prefix}{ranges[0]}")
    return ",".join(sorted(parts))


def to_exclude(culprits: Sequence[Finding], order: Sequence[str]) -> list[str]:
    """Returns the bad nodes, and as few more as take an end off each bad link."""
    chosen = {it.nodes[0] for it in culprits if it.kind == "node"}
    while links := [it.nodes for it in culprits if chosen.isdisjoint(it.nodes)]:
        chosen.add(Counter(node for link in links for node in link).most_common(1)[0][0])
    return [it for it in order if it in chosen]


def exclusions(nodes: Sequence[str]) -> dict[str, object]:
    """Returns the nodes in the forms that Slurm and Kubernetes take, which are None for no nodes.

    Kubernetes takes one value in each requirement on a field, and joins those of a term with AND.
    """
    fields = [{"key": "metadata.name", "operator": "NotIn", "values": [it]} for it in nodes]
    required = {"nodeSelectorTerms": [{"matchFields": fields}]}
    forms = {
        "slurm": f"--exclude={compressed(nodes)}",
        "kubectl": f"--field-selector={','.join(f'metadata.name!={it}' for it in nodes)}",
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}},
    }
    return {"nodes": list(nodes), **(forms if nodes else dict.fromkeys(forms))}


def advice(nodes: Sequence[str], cluster: str, others: Sequence[str]) -> list[tuple[str, str]]:
    """Returns what to give the user's own kind of cluster, each after what it is for."""
    forms = exclusions(nodes)
    if not nodes:
        return []
    if cluster == "kubernetes":
        return [
            (
                "To list the other nodes",
                shlex.join(["kubectl", "get", "nodes", str(forms["kubectl"])]),
            ),
            ("For a pod's spec", f"affinity: {json.dumps(forms['affinity'])}"),
        ]
    if cluster == "slurm":
        return [("For sbatch or srun", f"--exclude={shlex.quote(compressed(nodes))}")]
    return [("To leave out", compressed(nodes)), ("The other hosts", compressed(others) or "none")]
