"""What a cluster's nodes have, and whether that lets their trials be compared."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from stackbisect.builds.builders import Build
from stackbisect.builds.cpu_features import features_used
from stackbisect.config.cell import Cell
from stackbisect.config.compatibility import gpu_access
from stackbisect.journal.journal import stored_as
from stackbisect.model.errors import InfraError
from stackbisect.system.host import Host, Node

ANY_GPU = "any"  # In place of a UUID, since the GPUs are chosen when the job starts.


@dataclass(frozen=True)
class Hardware:
    """What must be equal on two nodes for their trials to be compared."""

    cpu: str
    driver: str | None = None
    gpus: tuple[str, ...] = ()

    @staticmethod
    def of(host: Host, with_gpus: bool) -> "Hardware":
        cpu = host.cpu_model or host.machine
        models = tuple(sorted({gpu.name for gpu in host.gpus}))
        return Hardware(cpu, host.driver, models) if with_gpus and models else Hardware(cpu)

    def __str__(self) -> str:
        gpus = f"{' and '.join(self.gpus)} with driver {self.driver}, on " if self.gpus else ""
        return f"{gpus}{self.cpu}"


WhyUnsuited = Callable[[Host], str | None]
"""Returns why a host does not suit a cell, or None if it does."""


@stored_as("node-seen")
@dataclass(frozen=True)
class NodeSeen:
    """A job found a node whose hardware is new or has changed. `choice` names its inventory."""

    choice: str
    with_gpus: bool
    node: Node


class SeenNodes:
    """The nodes of one pool that jobs have seen, oldest first. One that changed is in it twice."""

    def __init__(self, with_gpus: bool) -> None:
        self._with_gpus = with_gpus
        self.seen: list[Node] = []

    @property
    def latest(self) -> dict[str, Hardware]:
        return {node.name: Hardware.of(node.host, self._with_gpus) for node in self.seen}

    def record(self, node: Node) -> bool:
        """Records the node, and returns whether its hardware is new or has changed."""
        if changed := self.latest.get(node.name) != Hardware.of(node.host, self._with_gpus):
            self.seen.append(node)
        return changed

    def choose(self, why_unsuited: WhyUnsuited, nodes: int) -> Node | None:
        """Returns a node of the first suitable hardware that was seen on `nodes` nodes. Nodes that
        are seen later never change the choice."""
        alike: dict[Hardware, set[str]] = defaultdict(set)
        for node in self.seen:
            if not why_unsuited(node.host):
                names = alike[Hardware.of(node.host, self._with_gpus)]
                names.add(node.name)
                if len(names) >= nodes:
                    return node
        return None


def why_unsuited(cell: Cell, host: Host) -> str | None:
    """Returns why the cell cannot use a node's GPUs, in words that follow the node's name."""
    why_not = gpu_access(cell, host).why_not
    return why_not and why_not.replace("; this host", ", and it").replace("this host", "it")


def require_cpu_features(build: Build, host: Host) -> None:
    """Raises InfraError if the build uses instructions that the nodes' CPUs lack."""
    if lacking := set(features_used(build.cpu_features, build.commands)) - set(host.cpu_features):
        cpu = Hardware.of(host, with_gpus=False)
        raise InfraError(
            f"The build uses {', '.join(sorted(lacking))}, which {cpu} lacks.",
            "Run stackbisect on a machine like the nodes, or choose other nodes.",
        )
