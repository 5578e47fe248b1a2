"""The `Fleet` interface: running on chosen nodes, with the stack that is installed there."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, TypeVar

from stackbisect.journal.directory import RunDirectory
from stackbisect.probes.base import Target
from stackbisect.system.host import Node

Seen = TypeVar("Seen")


@dataclass(frozen=True)
class Group:
    """The nodes of one launch, and the ranks and GPUs on each.

    With no `names`, any `size` nodes will do. `gpus_each` is None for all that a node has, and
    `ranks_each` is None for one on each GPU. If `alone`, no other launch shares the nodes.
    """

    size: int
    names: tuple[str, ...] = ()
    ranks_each: int | None = None
    gpus_each: int | None = None
    alone: bool = False


class Fleet(Protocol):
    """The nodes of a cluster, for workflows that build nothing. Threads may share one."""

    def attached(self, run: RunDirectory) -> AbstractContextManager[None]:
        """Looks after the run's jobs, as an `Executor` does."""

    def node_names(self) -> Sequence[str]:
        """Returns the nodes that a launch may get."""

    def run_on(
        self, group: Group, target: Target, observe: Callable[[Target], Seen], run: RunDirectory
    ) -> tuple[Seen, tuple[Node, ...]]:
        """Calls `observe` with a target whose tasks run on the group, and returns what it saw and
        the nodes. Only the task's own files are copied: its Python is the nodes'.

        Raises InfraError if the nodes could not be had or were lost.
        """
