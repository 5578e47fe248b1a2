"""The Slurm executor: it turns each launch into a job, and submits the job again if it is lost."""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from stackbisect.config.compatibility import GpuAccess, gpu_access
from stackbisect.config.slurm import Request, SlurmFile, load_slurm_file
from stackbisect.executors.base import ExecutorOptions, Launch, Placed, Placement
from stackbisect.executors.hardware import ANY_GPU, Hardware, NodeSeen, require_cpu_features
from stackbisect.executors.homes import HomeNodes, Names
from stackbisect.executors.retries import LostJobError, retrying
from stackbisect.executors.slurm.commands import require_controller, require_slurm
from stackbisect.executors.slurm.environment import JobEnvironment
from stackbisect.executors.slurm.jobs import JobResult, JobSpec
from stackbisect.executors.slurm.nodes import NodeInventories, NodeSelection, NodeSelector
from stackbisect.executors.slurm.spool import JobKey, JobSpool
from stackbisect.executors.slurm.submission import (
    Allocation,
    NoSuchNodesError,
    Queue,
    Submitter,
    raise_if_spoiled,
)
from stackbisect.journal.directory import RunDirectory
from stackbisect.model.errors import InfraError, UsageError
from stackbisect.model.progress import Progress
from stackbisect.model.wording import some_of
from stackbisect.probes.commands import ShellCommand
from stackbisect.probes.suite import observe_all
from stackbisect.storage.cache.files import cache_directory, remove_tree
from stackbisect.suite.settings import DEFAULT_RANKS

_MOST_MISSES = 2  # After so many jobs on other hardware, only nodes that were seen are asked for.


class SlurmExecutor:
    """Runs each launch as a job. `nodes` is the number that a probe's ranks are spread over."""

    default_runtime = "conda"

    def __init__(
        self, file: SlurmFile, nodes: int, progress: Progress, timed: bool = False
    ) -> None:
        require_slurm()
        require_controller()
        self.cells_at_once = file.jobs
        self._retries, self._nodes, self._progress = file.retries, nodes, progress
        self._queue = Queue(file.queue_seconds, progress)
        inside = file.use_allocation and os.environ.get("SLURM_JOB_ID")
        self._submitter: Submitter = Allocation(nodes, progress) if inside else self._queue
        for request in file.samples(nodes):
            self._submitter.check(request)
        self._inventories = NodeInventories()
        self._selector = NodeSelector(file, nodes, self._submitter, self._inventories)
        self._selections: dict[tuple[str, bool, bool], NodeSelection | str] = {}
        self._suspects: set[str] = set()
        self._homes = HomeNodes(timed, file.retries, progress, self._suspects.update)
        self._spools: dict[Path, JobSpool] = {}
        progress.say(f"Slurm: probes run {self._submitter.description}")

    @classmethod
    def from_options(cls, options: ExecutorOptions, progress: Progress) -> Self:
        check_options(options)
        return cls(load_slurm_file(options.config), options.nodes, progress, options.timed)

    @contextmanager
    def attached(self, run: RunDirectory) -> Iterator[None]:
        self._spools[run.path] = spool = JobSpool(run.path, self._progress)
        for seen in run.earlier(NodeSeen):
            self._inventories.record(seen)
        self._homes.recall(run)
        finished = False
        try:
            if run.resumed:
                spool.reattach(self._queue)
            else:
                spool.cancel_earlier_jobs()
            yield
            finished = True
        finally:
            self._spools.pop(run.path).close(keep_results=not finished)

    def checkouts(self, run: RunDirectory) -> AbstractContextManager[Path]:
        return self._spools[run.path].checkouts()

    def select_gpus(self, placement: Placement) -> GpuAccess:
        cell = placement.cell
        if not (cell.cuda or cell.any_gpu):  # No node could change the reason, so none is asked.
            return gpu_access(cell, placement.host)
        selection = cell.static_only or self._select_nodes(placement, on_gpus=True)
        if isinstance(selection, str):
            return GpuAccess(why_not=selection)
        if (there := gpu_access(cell, selection.host)).why_not:
            return there
        return GpuAccess((ANY_GPU,) * selection.gpus * self._nodes)

    def run(self, launch: Launch, placement: Placement) -> Placed:
        selection = self._select_nodes(placement, launch.on_gpus)
        if isinstance(selection, str):
            raise NoSuchNodesError(selection)
        require_cpu_features(launch.build, selection.host)
        shape = placement.shape(launch, self._nodes, selection.gpus)
        request = Request(selection.pool, shape.nodes, shape.ranks, shape.gpus)
        attempt = partial(self._run_once, request, selection.hardware, placement.run)
        return self._homes.run(launch, placement, shape.nodes, attempt)

    def _select_nodes(self, placement: Placement, on_gpus: bool) -> NodeSelection | str:
        """Returns the cell's nodes, or why there are none. The first call may submit jobs."""
        cell, inspect = placement.nodes_of, partial(self._inspect_node, placement.run)
        # A probe that needs only the driver comes with the cell less its torch.
        if (key := (cell.id, bool(cell.torch), on_gpus)) not in self._selections:
            with self._progress.activity(f"finding nodes for {cell.id}"):
                self._selections[key] = self._selector.find(cell, on_gpus, inspect)
            if on_gpus and isinstance(self._selections[key], str):
                self._progress.say(f"no GPUs for {cell.id}: {self._selections[key]}")
        return self._selections[key]

    def _inspect_node(self, run: RunDirectory, request: Request, among: Sequence[str]) -> None:
        """Runs a short job that adds one of the nodes to the inventory."""

        def once() -> None:
            spec = JobSpec(1, request.holds_gpus, (run.path, cache_directory("builds")))
            with self._spools[run.path].job(spec) as directory:
                result = self._submitter.run(request.briefly(), among, directory)
            self._accept(result, request, among, run)

        retrying(once, self._retries, self._progress, None)

    def _run_once(
        self, request: Request, hardware: Hardware, run: RunDirectory, launch: Launch, home: Names
    ) -> Placed:
        """Observes the probes in an environment that runs each of their tasks as a job."""
        target = launch.target()
        remove_tree(target.scratch)
        target.scratch.mkdir()
        key = JobKey(launch.key(target), target.scratch)
        environment = JobEnvironment(
            target.environment,
            hardware,
            request,
            own_srun=isinstance(launch.probes[0], ShellCommand),
            submit=lambda spec: self._run_job(request, spec, key, launch.log, run, home),
        )
        target = replace(
            target, environment=environment, gpus=(ANY_GPU,) * request.gpus, in_a_job=True
        )
        if request.nodes > 1:
            target = replace(target, settings=replace(target.settings, launcher="srun"))
        try:
            observations = observe_all(launch.probes, target)
        except UsageError as error:  # It is about these nodes, and other cells may get others.
            raise InfraError(error.cause, error.remedy) from error
        if environment.result is None:
            return Placed(observations)
        return Placed(observations, environment.result.nodes, environment.result.job)

    def _run_job(
        self,
        request: Request,
        spec: JobSpec,
        key: JobKey,
        log: Path,
        run: RunDirectory,
        home: Names,
    ) -> JobResult:
        """Submits the job until it lands on the right hardware, and returns its completed result.
        Raises LostJobError if it was cut short."""
        assert spec.work
        assert spec.work.hardware
        spool, inventory, misses = self._spools[run.path], self._inventories.of(request), 0
        result = spool.take_earlier_result(key, log)
        while not (result and result.completed):
            listed = self._submitter.nodes(request.pool)
            among = inventory.candidates(listed, spec.work.hardware, misses >= _MOST_MISSES)
            if len(among) < request.nodes:
                raise NoSuchNodesError(f"too few are left that have {spec.work.hardware}")
            usable = {it.name for it in listed if it.up}.intersection(among)
            if gone := [it for it in home if it not in usable]:
                raise LostJobError(f"Slurm can no longer give {some_of(gone)}.", nodes=gone)
            sound = [it for it in among if it not in self._suspects]
            if len(usable.intersection(sound)) >= request.nodes:
                among = sound
            with spool.job(spec, key, log) as directory:
                among = list(home) or among
                result = self._submitter.run(request, among, directory, pinned=bool(home))
            self._accept(result, request, among, run)
            misses += 1
        return result

    def _accept(
        self, result: JobResult, request: Request, among: Sequence[str], run: RunDirectory
    ) -> None:
        """Records the job's nodes in the inventory, or raises what went wrong on them."""
        raise_if_spoiled(result)
        for node in result.nodes:
            if self._inventories.record(seen := NodeSeen(request.choice, request.holds_gpus, node)):
                run.journal.append(seen)
                self._progress.say(f"node {node.name}: {Hardware.of(node.host, seen.with_gpus)}")
            if node.name not in among and not result.completed:
                raise NoSuchNodesError(f"it went to {node.name}, which was excluded")


def describe_slurm_job(options: ExecutorOptions, progress: Progress) -> str:
    """Returns the sbatch command of a trial in each pool of the Slurm file."""
    check_options(options)
    ranks = (options.ranks or max(options.nodes, DEFAULT_RANKS)) // options.nodes
    gpus = (options.gpus or 0) // options.nodes or ranks
    samples = load_slurm_file(options.config).samples(options.nodes)
    requests = [replace(it, ranks=ranks, gpus=it.gpus and gpus) for it in samples]
    return "\n".join(shlex.join(["sbatch", *it.options]) for it in requests)


def check_options(options: ExecutorOptions) -> None:
    """Raises UsageError for flags that cannot work on a cluster."""
    if options.runtime == "docker":
        raise UsageError(
            "The docker runtime runs only where its daemon is, and not on a cluster's nodes.",
            "Use --runtime apptainer, which runs the same images, or --runtime conda.",
        )
    options.require_even_spread(launcher="srun")
