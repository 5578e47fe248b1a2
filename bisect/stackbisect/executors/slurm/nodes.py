"""Keeps an inventory of what jobs have seen of the nodes, and selects those that suit a cell."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stackbisect.config.cell import Cell
from stackbisect.config.slurm import Pool, Request, SlurmFile
from stackbisect.executors import hardware
from stackbisect.executors.hardware import Hardware, NodeSeen, SeenNodes, WhyUnsuited
from stackbisect.executors.slurm.commands import ListedNode
from stackbisect.executors.slurm.submission import NoSuchNodesError, Submitter
from stackbisect.failures.host_names import remember_hosts
from stackbisect.model.wording import count
from stackbisect.system.host import Host


class NodeInventory(SeenNodes):
    """The nodes that were seen, set against those that Slurm lists."""

    def unseen(self, listed: Sequence[ListedNode]) -> list[ListedNode]:
        latest = self.latest
        return [node for node in listed if node.up and node.name not in latest]

    def next_to_inspect(
        self, listed: Sequence[ListedNode], why_unsuited: WhyUnsuited
    ) -> list[list[str]]:
        """Returns the unseen nodes in groups, in the order to inspect them. First come those whose
        GRES or features differ from all that did not suit."""
        unsuited = {node.name for node in self.seen if why_unsuited(node.host)}
        kinds = {node.kind for node in listed if node.name in unsuited}
        left = self.unseen(listed)
        likely = [node.name for node in left if node.kind not in kinds]
        others = [node.name for node in left if node.kind in kinds]
        return [names for names in (likely, others) if names]

    def candidates(
        self, listed: Sequence[ListedNode], wanted: Hardware, seen_only: bool
    ) -> list[str]:
        """Returns the nodes that have the hardware and, unless `seen_only`, those that may."""
        latest, unknown = self.latest, None if seen_only else wanted
        return [node.name for node in listed if latest.get(node.name, unknown) == wanted]


class NodeInventories:
    """An inventory for each set of nodes that requests can get. Threads may share it."""

    def __init__(self) -> None:
        self._inventories: dict[str, NodeInventory] = {}
        self._lock = threading.Lock()

    def of(self, request: Request) -> NodeInventory:
        return self._inventories.setdefault(request.choice, NodeInventory(request.holds_gpus))

    def record(self, seen: NodeSeen) -> bool:
        """Records the node, and returns whether its hardware is new or has changed."""
        with self._lock:
            inventory = self._inventories.setdefault(seen.choice, NodeInventory(seen.with_gpus))
            return inventory.record(seen.node)


_MOST_UNSUITED = 16

Inspect = Callable[[Request, Sequence[str]], object]
"""Adds one of the named nodes to the inventory, or raises NoSuchNodesError."""


@dataclass(frozen=True)
class NodeSelection:
    """Where a cell's jobs go: the nodes of `pool` that are like `host`, and have `gpus` each."""

    pool: Pool
    hardware: Hardware
    host: Host
    gpus: int = 0


class NodeSelector:
    """Inspects nodes until it has found `nodes` that are alike and suit a cell."""

    def __init__(
        self, file: SlurmFile, nodes: int, submitter: Submitter, inventories: NodeInventories
    ) -> None:
        self._file, self._nodes = file, nodes
        self._submitter, self._inventories = submitter, inventories
        self._pool_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def find(self, cell: Cell, on_gpus: bool, inspect: Inspect) -> NodeSelection | str:
        """Returns the cell's nodes in the first pool that has some, or why none has."""

        def why_not(host: Host) -> str | None:
            return hardware.why_unsuited(cell, host) if on_gpus else None

        reasons = []
        for pool in self._file.gpu_pools(cell) if on_gpus else [self._file.cpu_pool]:
            request = Request(pool, gpus=int(on_gpus))
            with self._pool_locks[request.choice]:
                found = self._find_in(request, why_not, inspect)
            if isinstance(found, NodeSelection):
                return found
            reasons.append(found)
        return "; ".join(dict.fromkeys(reasons)) or "no [[gpus]] of the Slurm file is for the cell"

    def _find_in(
        self, request: Request, why_unsuited: WhyUnsuited, inspect: Inspect
    ) -> NodeSelection | str:
        inventory = self._inventories.of(request)
        listed = [it for it in self._submitter.nodes(request.pool) if it.gpus >= request.gpus]
        remember_hosts(it.name for it in listed)
        refusals: list[str] = []

        def try_inspecting(among: Sequence[str]) -> bool:
            try:
                inspect(request, among)
            except NoSuchNodesError as error:
                refusals.append(error.why)
                return False
            return True

        while not (node := inventory.choose(why_unsuited, self._nodes)):
            if len(inventory.latest) >= _MOST_UNSUITED + self._nodes and inventory.unseen(listed):
                why = self._why_none(request, inventory, why_unsuited, listed)
                return (
                    f"{why} ({len(inventory.latest)} of {len(listed)} seen: name yours in [[gpus]])"
                )
            if not any(map(try_inspecting, inventory.next_to_inspect(listed, why_unsuited))):
                why = self._why_none(request, inventory, why_unsuited, listed)
                return f"{why}: {refusals[-1]}" if refusals and not inventory.seen else why
        gpus = self._submitter.gpus_of(node, listed) if request.gpus else 0
        return NodeSelection(
            request.pool, Hardware.of(node.host, request.holds_gpus), node.host, gpus
        )

    def _why_none(
        self,
        request: Request,
        inventory: NodeInventory,
        why_unsuited: WhyUnsuited,
        listed: Sequence[ListedNode],
    ) -> str:
        """Explains why the request's pool has no nodes for the cell."""
        where = self._submitter.name_of(request.pool)
        if not listed:
            return f"{where} has no {'GPUs' if request.gpus else 'nodes'}"
        reasons = {why_unsuited(node.host): node.name for node in reversed(inventory.seen)}
        if reasons and all(reasons):
            why = "; ".join(sorted(f"on {name}, {it}" for it, name in reasons.items()))
        elif reasons:
            why = f"{where} has no {self._nodes} nodes that suit the cell and are alike"
        else:
            why = f"no node of {where} can take {' '.join(request.options)}"
        down = [node for node in listed if not node.up and node.name not in inventory.latest]
        return f"{why} ({count(len(down), 'node')} down or drained)" if down else why
