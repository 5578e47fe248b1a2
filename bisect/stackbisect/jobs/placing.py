"""Gives a run of probes its hardware, for as long as it runs: this host's GPUs, or a Slurm job."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from stackbisect.builds.builders import Build
from stackbisect.builds.cpu import features_used
from stackbisect.cache import content_key, remove_tree, work_directory
from stackbisect.cluster.cluster import Cluster
from stackbisect.cluster.desk import Ticket
from stackbisect.cluster.environment import OnNodes
from stackbisect.cluster.seats import Seat
from stackbisect.config.cell import Cell
from stackbisect.config.placement import GpuAccess, gpu_access
from stackbisect.config.slurm import Request
from stackbisect.errors import InfraError, UsageError
from stackbisect.gpu_leases import leased
from stackbisect.host import Node
from stackbisect.jobs.setup import Setup
from stackbisect.observation import Observation
from stackbisect.probes.base import Probe, Target
from stackbisect.probes.commands import ShellCommand
from stackbisect.probes.in_cell.settings import DEFAULT_RANKS
from stackbisect.probes.suite import observe_all
from stackbisect.record.directory import RunDirectory

_FROM_SLURM = "any"


@dataclass(frozen=True)
class Launch:
    """Probes that run together. `target` makes their files afresh each time that it is called."""

    cell: Cell
    commit: str
    build: Build
    probes: Sequence[Probe]
    on_gpus: bool
    log: Path
    target: Callable[[], Target]


@dataclass(frozen=True)
class Placed:
    observations: Sequence[Observation]
    nodes: tuple[Node, ...] = ()
    job: str | None = None


def gpus_for(setup: Setup, cell: Cell, run: RunDirectory) -> GpuAccess:
    if not (setup.cluster and (cell.cuda or cell.any_gpu)):
        return gpu_access(cell, setup.host)
    seat = cell.static_only or setup.cluster.seat(setup.seated_as or cell, True, run)
    if isinstance(seat, str):
        return GpuAccess(why_not=seat)
    if (there := gpu_access(cell, seat.host)).why_not:
        return there
    return GpuAccess((_FROM_SLURM,) * seat.gpus * setup.cluster.nodes)


def checkouts(setup: Setup, run: RunDirectory) -> AbstractContextManager[Path]:
    return setup.cluster.desk(run).checkouts() if setup.cluster else work_directory()


def observe_placed(setup: Setup, launch: Launch, run: RunDirectory) -> Placed:
    if setup.cluster and not launch.probes[0].traits.static:
        cluster = setup.cluster
        return cluster.retrying(lambda: _as_a_job(setup, cluster, launch, run), launch.log)
    target = launch.target()
    if not launch.on_gpus:
        return Placed(observe_all(launch.probes, target))
    usable = gpu_access(launch.cell, setup.host).uuids
    wanted = min(_gpus_wanted(setup, launch.probes) or len(usable), len(usable))
    with leased(usable, wanted, setup.progress) as uuids:
        observations = observe_all(launch.probes, replace(target, gpus=uuids))
    held = tuple(gpu for gpu in setup.host.gpus if gpu.uuid in uuids)
    return Placed(observations, (Node("", replace(setup.host, gpus=held)),))


def _gpus_wanted(setup: Setup, probes: Sequence[Probe]) -> int | None:
    """None for a command, unless the user has said."""
    if setup.gpus or isinstance(probes[0], ShellCommand):
        return setup.gpus
    return 1 if all(it.traits.one_gpu_is_enough for it in probes) else _ranks(setup, probes[0])


def _ranks(setup: Setup, probe: Probe) -> int:
    return getattr(probe, "ranks", None) or setup.ranks or DEFAULT_RANKS


def _as_a_job(setup: Setup, cluster: Cluster, launch: Launch, run: RunDirectory) -> Placed:
    seat = cluster.seat(setup.seated_as or launch.cell, launch.on_gpus, run)
    if isinstance(seat, str):
        raise InfraError(f"Slurm has no nodes for the job: {seat}.", "See docs/slurm.md.")
    used = features_used(launch.build.cpu_features, launch.build.commands)
    if lacking := set(used) - set(seat.host.cpu_features):
        raise InfraError(
            f"The build uses {', '.join(sorted(lacking))}, which {seat.hardware.cpu} lacks.",
            "Run stackbisect on a machine like the nodes, or choose others with `constraint`.",
        )
    request, target = _request(setup, cluster, seat, launch), launch.target()
    remove_tree(target.scratch)
    target.scratch.mkdir()
    names = [probe.name for probe in launch.probes]
    question = content_key(launch.cell.id, target.environment.contents.key, launch.commit, names)
    ticket = Ticket(f"{question} {launch.on_gpus}", target.scratch)
    nodes = OnNodes(
        target.environment,
        seat,
        request,
        isinstance(launch.probes[0], ShellCommand),
        lambda order: cluster.run(request, order, ticket, launch.log, run),
    )
    settings = replace(target.settings, launcher="srun") if request.nodes > 1 else target.settings
    gpus = (_FROM_SLURM,) * request.gpus
    target = replace(target, environment=nodes, settings=settings, gpus=gpus, in_a_job=True)
    try:
        observations = observe_all(launch.probes, target)
    except UsageError as error:  # It is about the nodes, and other cells may have others.
        raise InfraError(error.cause, error.remedy) from error
    if nodes.answer is None:
        return Placed(observations)
    return Placed(observations, nodes.answer.nodes, nodes.answer.job)


def _request(setup: Setup, cluster: Cluster, seat: Seat, launch: Launch) -> Request:
    probe = launch.probes[0]
    if not probe.traits.uses_gpus:
        return Request(seat.pool)
    gpus = _gpus_wanted(setup, launch.probes)
    if isinstance(probe, ShellCommand):
        nodes, ranks = cluster.nodes, gpus or cluster.nodes
    else:
        ranks = 1 if launch.on_gpus and gpus == 1 and not setup.gpus else _ranks(setup, probe)
        nodes = min(cluster.nodes, ranks)
    each = min(math.ceil((gpus or nodes) / nodes), seat.gpus)
    return Request(seat.pool, nodes, math.ceil(ranks / nodes), each)
