"""The `Cluster` interface: it lends nodes, and starts a shell on each of them."""

import socket
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from stackbisect.executors.retries import LostJobError
from stackbisect.model.errors import InfraError

OWN_DIRECTORY = "stackbisect-node"


class NodeLostError(LostJobError):
    """A node, or the way to it, failed. Another attempt may fare better."""


class NoOtherNodesError(InfraError):
    """A job cannot be placed without the nodes that it was to avoid."""


@dataclass(frozen=True)
class JobRequest:
    """The nodes that one launch needs.

    `run` names the run, and `key` the launch: both are the same when the run is resumed. The nodes
    come from `among`, or from all if that is empty. If `alone`, no other launch shares them. The
    job ends by itself after `seconds`. `image` holds the cell's environment, if there is one.
    It gets no node to `avoid`, which matters where the nodes cannot be listed.
    If it `was_started` and is gone, the cluster need not queue it again.
    """

    run: str
    key: str
    nodes: int
    gpus_each: int
    seconds: float
    among: tuple[str, ...] = ()
    alone: bool = False
    image: str | None = None
    avoid: tuple[str, ...] = ()
    was_started: bool = False


class Channel(Protocol):
    """A running shell on a node. Closing it leaves what the shell has detached."""

    @property
    def stream(self) -> socket.socket:
        """Carries bytes to the shell's input and from its output, and ends when the shell does.

        Not every cluster can pass on the end of the input, so a reader must know when to stop.
        """

    def wait(self, seconds: float) -> tuple[int, str]:
        """Returns the shell's status and the end of its standard error.

        Raises NodeLostError if the connection ended first, or if the time runs out.
        """


class Machine(Protocol):
    """One node of a job."""

    @property
    def name(self) -> str:
        """The node's name, as the user knows it."""

    @property
    def address(self) -> str | None:
        """Where the job's other nodes reach it, or None if the cluster does not know."""

    @property
    def directory(self) -> str | None:
        """A directory for our files alone, or None for the cache in the home directory."""

    def shell(self, script: str) -> AbstractContextManager[Channel]:
        """Starts `sh -c SCRIPT`. Others can read the script, so secrets go through the stream."""


class Job(Protocol):
    """Nodes that are held for one launch. The first one leads."""

    @property
    def name(self) -> str: ...

    @property
    def machines(self) -> Sequence[Machine]: ...

    def why_lost(self) -> str:
        """Returns how the cluster disturbed the job, as in "was evicted", or else nothing."""


class Cluster(Protocol):
    """Lends nodes. Threads may share one."""

    @property
    def jobs_at_once(self) -> int:
        """How many jobs of one node may run side by side."""

    @property
    def assigns_gpus(self) -> bool:
        """Whether a job sees only its own GPUs. If not, it must lease them on each node."""

    @property
    def runs_images(self) -> bool:
        """Whether a job can run in the `image` of its request."""

    def gpus_on(self, name: str) -> int | None:
        """Returns how many GPUs it can assign on a node, or None if it cannot say."""

    def node_names(self) -> Sequence[str]:
        """Returns the nodes that a job may get. Raises UsageError if they cannot be listed."""

    def job(self, request: JobRequest) -> AbstractContextManager[Job]:
        """Waits for the nodes, or reattaches to the job with this key, and frees them afterwards.

        Raises NodeLostError if another attempt may get them, and InfraError if none can.
        """

    def describe(self, request: JobRequest) -> str:
        """Returns what `job` would send to the cluster, such as a manifest, and sends nothing."""

    def cancel(self, run: str) -> None:
        """Ends every job that is left of the run."""
