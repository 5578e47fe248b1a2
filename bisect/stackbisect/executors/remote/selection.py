"""Chooses the nodes of each trial, so that the hardware never decides between two revisions."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from stackbisect.config.cell import Cell
from stackbisect.executors.hardware import Hardware, NodeSeen, SeenNodes, why_unsuited
from stackbisect.executors.remote.cluster import Cluster, NodeLostError, NoOtherNodesError
from stackbisect.failures.host_names import remember_hosts
from stackbisect.journal.directory import RunDirectory
from stackbisect.model.progress import Progress
from stackbisect.model.wording import count
from stackbisect.system.host import Host, Node

_MOST_UNSUITED = 16


@dataclass(frozen=True)
class Choice:
    """The nodes that a job may get: those `among` if there are any, and none to `avoid`."""

    among: tuple[str, ...] = ()
    avoid: tuple[str, ...] = ()


Inspect = Callable[[int, Choice], object]
"""Has so many nodes described and recorded, or raises NodeLostError."""


class NodeSelector:
    """Knows the nodes that jobs have seen, and those that were lost. Threads may share it."""

    def __init__(self, cluster: Cluster, nodes: int, progress: Progress) -> None:
        self._cluster, self._nodes, self._progress = cluster, nodes, progress
        self._seen = {with_gpus: SeenNodes(with_gpus) for with_gpus in (False, True)}
        self._losses: Counter[str] = Counter()
        self._lock, self._searching = threading.Lock(), threading.Lock()

    def recall(self, run: RunDirectory) -> None:
        for seen in run.earlier(NodeSeen):
            self._seen[seen.with_gpus].record(seen.node)

    def record(self, node: Node, with_gpus: bool, run: RunDirectory) -> None:
        remember_hosts([node.name])
        with self._lock:
            is_news = self._seen[with_gpus].record(node)
        if is_news:
            run.journal.append(NodeSeen("with GPUs" * with_gpus, with_gpus, node))
            self._progress.say(f"node {node.name}: {Hardware.of(node.host, with_gpus)}")

    def note_lost(self, names: Collection[str]) -> None:
        self._losses.update(names)

    def forget_losses(self) -> None:
        self._losses.clear()

    def find(self, cell: Cell, with_gpus: bool, inspect: Inspect) -> Host | str:
        """Returns a host of the first hardware that suits the cell and that enough nodes have, or
        why there is none. Raises NodeLostError if that may be for want of nodes that answer."""
        seen, failures = self._seen[with_gpus], list[NodeLostError]()

        def why_not(host: Host) -> str | None:
            return why_unsuited(cell, host) if with_gpus else None

        with self._searching:
            for _ in range(_MOST_UNSUITED + self._nodes):
                if seen.choose(why_not, self._nodes) or not (choice := self._next(seen, failures)):
                    break
                try:
                    inspect(1 if seen.latest or failures else self._nodes, choice)
                except NoOtherNodesError:
                    break
                except NodeLostError as error:
                    self._progress.say(f"infra: {error.cause.rstrip('.')}")
                    self.note_lost(error.nodes)
                    failures.append(error)
            if node := seen.choose(why_not, self._nodes):
                return node.host
        if unanswered := [it for it in failures if not seen.latest.keys() >= set(it.nodes or [""])]:
            raise unanswered[-1]
        reasons = {why_not(it.host): it.name for it in reversed(seen.seen)}
        if all(reasons):
            why = "; ".join(sorted(f"on {name}, {it}" for it, name in reasons.items()))
            return why or "the cluster has no usable node"
        nodes = count(len(seen.latest), "node")
        return f"of {nodes} seen, no {self._nodes} suit the cell and are alike"

    def _next(self, seen: SeenNodes, failures: Sequence[NodeLostError]) -> Choice | None:
        """Returns the nodes to inspect next, if any. One that failed has one more turn, last."""
        failed = Counter(name for it in failures for name in it.nodes or [""])
        done = {*seen.latest, *(name for name in failed if failed[name] > 1)}
        if "" in done:
            return None
        if (names := self._names()) is None:
            return Choice((), tuple(sorted(done)))
        left = [name for name in names if name not in done]
        return Choice(tuple([it for it in left if not failed[it]] or left)) if left else None

    def choice(self, wanted: Hardware, with_gpus: bool, size: int, seen_only: bool) -> Choice:
        """Returns the nodes that have the hardware and, unless `seen_only`, those that may. Nodes
        that were lost are left out, as long as that leaves enough."""
        latest, names = self._seen[with_gpus].latest, self._names()
        unlike = [name for name, it in latest.items() if it != wanted]
        if names is None and not seen_only:
            sound = [it for it in latest if it not in unlike and not self._losses[it]]
            lost = [it for it, times in self._losses.items() if len(sound) >= size or times > 1]
            return Choice((), (*unlike, *lost))
        known = latest if seen_only or names is None else names
        fit = [it for it in known if it not in unlike and it in (names or known)]
        if len(fit) < size:
            raise NodeLostError(f"Too few nodes are left that have {wanted}.", "Add such nodes.")
        fewest = sorted(self._losses[it] for it in fit)[size - 1]
        return Choice(tuple(it for it in fit if self._losses[it] <= fewest), tuple(unlike))

    def _names(self) -> Sequence[str] | None:
        """Returns the cluster's nodes, or None if its scheduler knows better: it may add some."""
        return None if self._cluster.assigns_gpus else self._cluster.node_names()
