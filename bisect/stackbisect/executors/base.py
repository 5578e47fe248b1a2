"""The `Executor` interface, and what goes in and out of it."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from stackbisect.builds.builders import Build
from stackbisect.config.cell import Cell
from stackbisect.config.compatibility import GpuAccess
from stackbisect.journal.directory import RunDirectory
from stackbisect.model.errors import UsageError
from stackbisect.model.observation import Observation
from stackbisect.model.progress import Progress
from stackbisect.probes.base import Probe, Target
from stackbisect.probes.commands import ShellCommand
from stackbisect.storage.cache.files import content_key
from stackbisect.suite.settings import DEFAULT_RANKS
from stackbisect.system.host import Host, Node


@dataclass(frozen=True)
class ExecutorOptions:
    """The user's flags that set up an executor, or that it may have to refuse.

    `config` is the executor's own settings file, and `hosts` is the value of `--ssh`. None stands
    for a flag that was not given. In a `dry_run`, nothing may be asked of the cluster.
    """

    config: Path | None = None
    hosts: str | None = None
    nodes: int = 1
    ranks: int | None = None
    gpus: int | None = None
    runtime: str | None = None
    launcher: str | None = None
    dry_run: bool = False
    timed: bool = False  # The check's output has a timing.

    def require_even_spread(self, launcher: str | None) -> None:
        """Raises UsageError unless the ranks can be spread over the nodes. No other launcher than
        this one, if any, spans them."""
        if self.nodes > 1 and self.launcher not in (None, launcher):
            raise UsageError(f"{self.launcher} starts ranks on one node.", "Leave out --launcher.")
        for flag, number in (("--ranks", self.ranks), ("--gpus", self.gpus)):
            if number and number % self.nodes:
                raise UsageError(
                    f"{flag} {number} cannot be divided among {self.nodes} nodes.",
                    f"Give a multiple of {self.nodes}.",
                )


@dataclass(frozen=True)
class Shape:
    """The size of one launch on a cluster. `ranks` and `gpus` are for each node."""

    nodes: int = 1
    ranks: int = 1
    gpus: int = 0


@dataclass(frozen=True)
class Placement:
    """What a run asks of an executor for the trials of one cell.

    `host` is the machine that builds. Nodes are selected for the cell `nodes_of`, so that all
    variants of a cell run on the same hardware. `gpus` and `ranks` are the user's, if given.
    """

    cell: Cell
    nodes_of: Cell
    host: Host
    gpus: int | None
    ranks: int | None
    run: RunDirectory
    progress: Progress

    def ranks_for(self, probe: Probe) -> int:
        return _ranks_of(probe, self.ranks)

    def gpus_for(self, probes: Sequence[Probe]) -> int | None:
        """Returns the number of GPUs that the probes need. A shell command's need is unknown, so
        it is None unless the user gave one."""
        if self.gpus or isinstance(probes[0], ShellCommand):
            return self.gpus
        return max(gpus_needed(probe, self.ranks) for probe in probes)

    def shape(self, launch: "Launch", most_nodes: int, most_gpus: int) -> Shape:
        """Returns what the launch needs of nodes that have `most_gpus` each."""
        probe, gpus = launch.probes[0], self.gpus_for(launch.probes)
        if not probe.traits.uses_gpus:
            return Shape()
        if isinstance(probe, ShellCommand):
            nodes, ranks = most_nodes, gpus or most_nodes
        else:
            one_is_enough = launch.on_gpus and gpus == 1 and not self.gpus
            ranks = 1 if one_is_enough else self.ranks_for(probe)
            nodes = min(most_nodes, ranks)
        gpus_each = min(math.ceil((gpus or nodes) / nodes), most_gpus)
        return Shape(nodes, math.ceil(ranks / nodes), gpus_each)


def gpus_needed(probe: Probe, ranks: int | None) -> int:
    """Returns the fewest GPUs on which the probe can run. `ranks` are the user's, if given."""
    return 1 if probe.traits.one_gpu_is_enough else _ranks_of(probe, ranks)


def _ranks_of(probe: Probe, ranks: int | None) -> int:
    """Returns the number of ranks: the probe's own, or else the user's or the default."""
    return getattr(probe, "ranks", None) or ranks or DEFAULT_RANKS


@dataclass(frozen=True)
class Launch:
    """Probes that run together on one build. Each call of `target` prepares their files afresh,
    so that a retry starts clean."""

    cell: Cell
    commit: str
    build: Build
    probes: Sequence[Probe]
    on_gpus: bool
    log: Path
    target: Callable[[], Target]

    def key(self, target: Target) -> str:
        """Returns what is equal for launches of the same probes on the same build."""
        names = [probe.name for probe in self.probes]
        trial = content_key(self.cell.id, target.environment.contents.key, self.commit, names)
        return f"{trial} {self.on_gpus}"


@dataclass(frozen=True)
class Placed:
    """The result of a launch: an observation for each probe, and the nodes and job it ran in."""

    observations: Sequence[Observation]
    nodes: tuple[Node, ...] = ()
    job: str | None = None


class Executor(Protocol):
    """Runs probes on suitable hardware. Threads may share one.

    Building and judging stay in this process. To run a probe's commands on other machines, an
    executor gives its `Target` another `Environment`. Each `Task` names the paths that it reads
    and writes: those are what to stage where there is no shared file system.
    """

    @property
    def cells_at_once(self) -> int:
        """How many cells of a matrix may run at the same time."""

    @property
    def default_runtime(self) -> str | None:
        """The runtime that `--runtime auto` stands for, or None to leave the choice open."""

    def attached(self, run: RunDirectory) -> AbstractContextManager[None]:
        """Looks after the run's jobs for the length of a block.

        Entering reattaches to the jobs that an earlier attempt left if the run is resumed, and
        cancels them if it is not. Leaving cancels any job that still runs.
        """

    def checkouts(self, run: RunDirectory) -> AbstractContextManager[Path]:
        """Provides an empty directory on this machine for checkouts, and deletes it afterwards."""

    def select_gpus(self, placement: Placement) -> GpuAccess:
        """Selects nodes with GPUs for a cell, and returns the GPUs that one launch can have
        there, or why it can have none."""

    def run(self, launch: Launch, placement: Placement) -> Placed:
        """Submits the launch and waits for its result. An interruption cancels it.

        Raises InfraError if the machines failed, so that their fault never counts as a revision's.
        """
