"""The executor and fleet over any `Cluster`. Each launch is a job, and a lost one is run again."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from stackbisect.config.compatibility import GpuAccess, gpu_access
from stackbisect.executors.base import ExecutorOptions, Launch, Placed, Placement, Shape
from stackbisect.executors.fleet import Group, Seen
from stackbisect.executors.hardware import ANY_GPU, Hardware, require_cpu_features
from stackbisect.executors.homes import HomeNodes, Names
from stackbisect.executors.remote.cluster import (
    Cluster,
    JobRequest,
    NodeLostError,
    NoOtherNodesError,
)
from stackbisect.executors.remote.description import DEFAULT_PYTHONS, describe
from stackbisect.executors.remote.environment import Allocation, HeldNode, RemoteEnvironment
from stackbisect.executors.remote.selection import Choice, NodeSelector
from stackbisect.executors.remote.spool import TaskSpool
from stackbisect.executors.remote.tasks import OutOfTurnError, on_each
from stackbisect.executors.retries import retrying
from stackbisect.failures.host_names import remember_hosts
from stackbisect.journal.directory import RunDirectory
from stackbisect.model.errors import InfraError, UsageError
from stackbisect.model.progress import Progress
from stackbisect.model.wording import count, duration, some_of
from stackbisect.probes.base import Target
from stackbisect.probes.commands import ShellCommand
from stackbisect.probes.suite import LAST_RESORT_SECONDS, observe_all
from stackbisect.runtimes.base import Environment, Task, unwrapped
from stackbisect.storage.cache.files import remove_tree, work_directory
from stackbisect.storage.stores.store import Store
from stackbisect.storage.stores.table import current_store, is_registry
from stackbisect.suite.settings import DEFAULT_RANKS
from stackbisect.system.host import Host, Node

_RETRIES = 3
_MOST_MISSES = 2  # After so many jobs on other hardware, only nodes that were seen are asked for.
_SECONDS_TO_INSPECT = 600
_SECONDS_TO_STAGE = 3600
_LONGEST_SILENCE = 10  # Nodes that did not hear each other for longer may have made ranks time out.


class RemoteExecutor:
    """Runs probes on a cluster's nodes, which see none of this machine's files."""

    default_runtime = "conda"

    def __init__(self, cluster: Cluster, options: ExecutorOptions, progress: Progress) -> None:
        options.require_even_spread(launcher=None)
        self._cluster, self._options, self._progress = cluster, options, progress
        self._nodes = options.nodes
        self.cells_at_once = max(1, cluster.jobs_at_once // options.nodes)
        self._selector = NodeSelector(cluster, options.nodes, progress)
        self._homes = HomeNodes(options.timed, _RETRIES, progress, self._selector.note_lost)
        self._hosts: dict[tuple[str, bool, bool], Host | str] = {}
        self._spools: dict[Path, TaskSpool] = {}
        self._require_runtime(options.runtime)

    @contextmanager
    def attached(self, run: RunDirectory) -> Iterator[None]:
        self._spools[run.path] = spool = TaskSpool(run.path, self._cluster, self._progress)
        self._selector.recall(run)
        self._homes.recall(run)
        finished = False
        try:
            if run.resumed:
                spool.reattach()
            else:
                spool.forget_earlier()
            self._cluster.cancel(spool.run_name)
            yield
            finished = True
        finally:
            self._spools.pop(run.path).close(keep_results=not finished)
            if not finished:
                self._cluster.cancel(spool.run_name)

    def checkouts(self, run: RunDirectory) -> AbstractContextManager[Path]:
        return work_directory()

    def select_gpus(self, placement: Placement) -> GpuAccess:
        cell = placement.cell
        if not (cell.cuda or cell.any_gpu):  # No node could change the reason, so none is asked.
            return gpu_access(cell, placement.host)
        host = cell.static_only or self._host_for(placement, on_gpus=True)
        if isinstance(host, str):
            return GpuAccess(why_not=host)
        if (there := gpu_access(cell, host)).why_not:
            return there
        return GpuAccess((ANY_GPU,) * self._gpus_each(host, placement) * self._nodes)

    def run(self, launch: Launch, placement: Placement) -> Placed:
        host = self._host_for(placement, launch.on_gpus)
        if isinstance(host, str):
            raise InfraError(f"There are no nodes for the job: {host}.", "See docs/clusters.md.")
        require_cpu_features(launch.build, host)
        gpus = self._gpus_each(host, placement) if launch.on_gpus else 0
        shape = placement.shape(launch, self._nodes, gpus)

        def attempt(launch: Launch, home: Names) -> Placed:
            try:
                return self._attempt(launch, placement, host, shape, home)
            except NoOtherNodesError as error:  # Those that were lost must do after all.
                self._selector.forget_losses()
                raise NodeLostError(error.cause, error.remedy) from error
            except NodeLostError as error:
                self._selector.note_lost(error.nodes)
                raise

        return self._homes.run(launch, placement, shape.nodes, attempt)

    def node_names(self) -> Sequence[str]:
        remember_hosts(names := self._cluster.node_names())
        return names

    def run_on(
        self, group: Group, target: Target, observe: Callable[[Target], Seen], run: RunDirectory
    ) -> tuple[Seen, tuple[Node, ...]]:
        def attempt() -> tuple[Seen, tuple[Node, ...]]:
            with suppress(OutOfTurnError):
                return in_order(group.names)
            return in_order(())

        def in_order(order: Sequence[str]) -> tuple[Seen, tuple[Node, ...]]:
            _empty(target.scratch)
            gpus = 0 if target.settings.device == "cpu" else self._gpus_for(group)
            seconds = LAST_RESORT_SECONDS + target.timeout
            request = self._request(run, group.size, gpus or 0, seconds, Choice(group.names))
            python = target.environment.contents.python
            with self._held(replace(request, alone=group.alone), gpus != 0, python, order) as held:
                fewest = min(len(it.offered) for it in held.nodes)
                if gpus is None:
                    held = replace(held, request=replace(held.request, gpus_each=fewest))
                elif fewest < gpus:
                    raise _too_few_gpus(held, gpus)
                each, spool = held.request.gpus_each, self._spools[run.path]
                usual = each or (DEFAULT_RANKS if group.size == 1 else 1)
                ranks = (group.ranks_each or usual) * group.size
                remote = RemoteEnvironment(
                    target.environment, lambda: held, spool, self._progress, installed=True
                )
                settings = replace(target.settings, ranks=ranks)
                there = replace(target, environment=remote, ranks=ranks, settings=settings)
                seen = observe(replace(there, gpus=(ANY_GPU,) * each, in_a_job=True))
                return seen, remote.nodes or tuple(it.description.node for it in held.nodes)

        return retrying(attempt, 1, self._progress, target.log)

    def _gpus_for(self, group: Group) -> int | None:
        """Returns the GPUs to ask for on each node, or None for all that they turn out to have."""
        if group.gpus_each is not None or not self._cluster.assigns_gpus:
            return group.gpus_each
        try:
            counts = [self._cluster.gpus_on(it) for it in group.names or self.node_names()]
        except UsageError:
            counts = [None]
        if None in counts:
            raise UsageError(
                "The cluster does not tell you how many GPUs its nodes have.",
                "Give --gpus, or --device cpu.",
            )
        most_first = sorted(filter(None, counts), reverse=True)
        return most_first[group.size - 1] if len(most_first) >= group.size else 0

    def _require_runtime(self, runtime: str | None) -> None:
        if runtime == "apptainer" or (runtime == "docker" and not self._cluster.runs_images):
            raise UsageError(
                f"The {runtime} runtime cannot be copied to these nodes.",
                "Use --runtime conda, or --runtime host for your own Python.",
            )
        if runtime == "docker":
            _registry()

    def _gpus_each(self, host: Host, placement: Placement) -> int:
        """Returns how many GPUs a launch can have on each node that is like the host."""
        if not self._cluster.assigns_gpus:
            return len(gpu_access(placement.cell, host).uuids)
        alike = self._selector.choice(Hardware.of(host, True), True, 1, seen_only=True).among
        if told := max(self._cluster.gpus_on(name) or 0 for name in alike):
            return told
        return -(-(placement.gpus or placement.ranks or DEFAULT_RANKS) // self._nodes)

    def _host_for(self, placement: Placement, on_gpus: bool) -> Host | str:
        """Returns a host like all that the cell gets, or why it gets none."""
        cell, run = placement.nodes_of, placement.run

        def inspect(size: int, choice: Choice) -> None:
            request = self._request(run, size, int(on_gpus), _SECONDS_TO_INSPECT, choice)
            with self._held(request, on_gpus) as held:
                for it in held.nodes:
                    self._selector.record(it.description.node, on_gpus, run)

        # A probe that needs only the driver comes with the cell less its torch.
        if (key := (cell.id, bool(cell.torch), on_gpus)) not in self._hosts:
            with self._progress.activity(f"finding nodes for {cell.id}"):
                self._hosts[key] = self._selector.find(cell, on_gpus, inspect)
            if on_gpus and isinstance(self._hosts[key], str):
                self._progress.say(f"no GPUs for {cell.id}: {self._hosts[key]}")
        return self._hosts[key]

    def _attempt(
        self, launch: Launch, placement: Placement, host: Host, shape: Shape, home: Names
    ) -> Placed:
        """Observes the probes in one job, which is asked for when the first task needs it."""
        target, run = launch.target(), placement.run
        _empty(target.scratch)
        is_command = isinstance(launch.probes[0], ShellCommand)
        seconds = _SECONDS_TO_STAGE + target.timeout + (0 if is_command else LAST_RESORT_SECONDS)
        request = self._request(run, shape.nodes, shape.gpus, seconds, Choice(home))
        image = _image(target.environment)
        request = replace(request, alone=self._homes.is_timed(launch), image=image)
        with ExitStack() as stack:
            python = target.environment.contents.python
            allocate = partial(self._like_nodes, request, placement, host, python)
            remote = RemoteEnvironment(
                target.environment,
                cache(lambda: stack.enter_context(allocate())),
                self._spools[run.path],
                self._progress,
                trial=launch.key(target),
                scope=target.scope,
            )
            there = replace(target, environment=remote, gpus=(ANY_GPU,) * shape.gpus)
            observations = observe_all(launch.probes, replace(there, in_a_job=True))
        if any(it.verdict.is_failure for it in observations) and remote.silence > _LONGEST_SILENCE:
            nodes, silence = some_of([it.name for it in remote.nodes]), duration(remote.silence)
            cause = f"{nodes} did not hear each other for {silence}."
            raise NodeLostError(cause, "Check their network with `stackbisect nodes`.")
        return Placed(observations, remote.nodes, remote.job)

    @contextmanager
    def _like_nodes(
        self, request: JobRequest, placement: Placement, host: Host, python: str
    ) -> Iterator[Allocation]:
        """Asks for jobs until one has the hardware of the cell's other trials."""
        with_gpus, home = bool(request.gpus_each), request.among
        wanted = Hardware.of(host, with_gpus)
        for misses in range(2 * _MOST_MISSES + 1):
            choice = self._selector.choice(wanted, with_gpus, request.nodes, misses >= _MOST_MISSES)
            asked = replace(request, key=_new_key(), among=choice.among, avoid=choice.avoid)
            if home:
                asked = replace(asked, among=home, avoid=())
            with self._held(asked, with_gpus, python) as held:
                nodes = [it.description.node for it in held.nodes]
                for node in nodes:
                    self._selector.record(node, with_gpus, placement.run)
                unlike = [it.name for it in nodes if Hardware.of(it.host, with_gpus) != wanted]
                if not unlike:
                    yield _with_suitable_gpus(held, placement)
                    return
            if home:
                break
        raise NodeLostError(f"{some_of(unlike)} does not have {wanted}.", "Check it.", unlike)

    def _request(
        self, run: RunDirectory, nodes: int, gpus: int, seconds: float, choice: Choice
    ) -> JobRequest:
        name = self._spools[run.path].run_name
        return JobRequest(name, _new_key(), nodes, gpus, seconds, choice.among, avoid=choice.avoid)

    @contextmanager
    def _held(
        self,
        request: JobRequest,
        with_gpus: bool,
        python: str = DEFAULT_PYTHONS[0],
        order: Sequence[str] = (),
    ) -> Iterator[Allocation]:
        """Holds a job's nodes, and describes them. They get their ranks in `order`, or by name."""
        places = {name: at for at, name in enumerate(order)}
        with self._cluster.job(request) as job:
            machines = sorted(job.machines, key=lambda it: (places.get(it.name, 0), it.name))
            remember_hosts(it.name for it in machines)
            try:
                described = on_each(lambda it: describe(it, with_gpus, python), machines)
                nodes = [
                    HeldNode(machine, it, tuple(it.cuda_names))
                    for machine, it in zip(machines, described, strict=True)
                ]
                yield Allocation(request, job, nodes, not self._cluster.assigns_gpus)
            except NodeLostError as error:
                if not (why := job.why_lost()):
                    raise
                cause = f"The job {job.name} {why.rstrip('.')}."
                raise NodeLostError(cause, error.remedy, error.nodes) from error


def describe_job(cluster: Cluster, options: ExecutorOptions) -> str:
    """Returns what the cluster would get for one trial."""
    options.require_even_spread(launcher=None)
    gpus = (options.gpus or options.ranks or options.nodes) // options.nodes
    seconds = _SECONDS_TO_STAGE + LAST_RESORT_SECONDS
    return cluster.describe(
        JobRequest("run", "trial", options.nodes, gpus, seconds, alone=options.timed)
    )


def _with_suitable_gpus(held: Allocation, placement: Placement) -> Allocation:
    if not (gpus := held.request.gpus_each):
        return held
    nodes = [
        replace(it, offered=gpu_access(placement.cell, it.description.node.host).uuids)
        for it in held.nodes
    ]
    if any(len(it.offered) < gpus for it in nodes):
        raise _too_few_gpus(replace(held, nodes=nodes), gpus)
    return replace(held, nodes=nodes)


def _too_few_gpus(held: Allocation, gpus: int) -> NodeLostError:
    short = [it.machine.name for it in held.nodes if len(it.offered) < gpus]
    cause = f"{some_of(short)} has fewer than {count(gpus, 'usable GPU')}."
    return NodeLostError(cause, "Run nvidia-smi there, or ask for fewer.", short)


def _image(environment: Environment) -> str | None:
    """Returns the name, in the store's registry, of the image that holds the environment."""
    if environment.contents.lock.runtime != "docker":
        return None
    # Docker's SDK is slow to import.
    from stackbisect.runtimes.docker.daemon import Daemon
    from stackbisect.runtimes.docker.runtime import DockerEnvironment
    from stackbisect.runtimes.docker.transfers import pinned_in_store

    inner = unwrapped(environment, Task([], Path(), 0))[0]
    assert isinstance(inner, DockerEnvironment)
    return pinned_in_store(Daemon(), inner.image, _registry())


def _registry() -> Store:
    if not ((store := current_store()) and is_registry(store.location)):
        raise UsageError(
            "The nodes pull a cell's image from a registry, and the store is not in one.",
            "Give --store a repository, such as registry.example.com/ml/stackbisect.",
        )
    return store


def _empty(scratch: Path) -> None:
    remove_tree(scratch)
    scratch.mkdir()


def _new_key() -> str:
    return os.urandom(6).hex()
