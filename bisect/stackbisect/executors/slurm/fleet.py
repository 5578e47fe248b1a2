"""Slurm as a `Fleet`: each task is a job on the chosen nodes, with the stack that they have."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Self

from stackbisect.config.slurm import Request, SlurmFile, load_slurm_file
from stackbisect.executors.base import ExecutorOptions
from stackbisect.executors.fleet import Group, Seen
from stackbisect.executors.hardware import ANY_GPU
from stackbisect.executors.retries import retrying
from stackbisect.executors.slurm.commands import ListedNode, require_controller, require_slurm
from stackbisect.executors.slurm.environment import JobEnvironment
from stackbisect.executors.slurm.executor import check_options
from stackbisect.executors.slurm.jobs import JobResult, JobSpec
from stackbisect.executors.slurm.spool import JobSpool
from stackbisect.executors.slurm.submission import (
    Allocation,
    NoSuchNodesError,
    Queue,
    Submitter,
    raise_if_spoiled,
)
from stackbisect.failures.host_names import remember_hosts
from stackbisect.journal.directory import RunDirectory
from stackbisect.model.progress import Progress
from stackbisect.model.wording import count, some_of
from stackbisect.probes.base import Target
from stackbisect.probes.suite import WORK
from stackbisect.storage.cache.files import remove_tree
from stackbisect.suite.settings import DEFAULT_RANKS
from stackbisect.system.host import Node


class SlurmFleet:
    """The nodes of the Slurm file's partition, or of the allocation that this process is in."""

    def __init__(self, file: SlurmFile, nodes: int, progress: Progress) -> None:
        require_slurm()
        require_controller()
        self._file, self._progress = file, progress
        inside = file.use_allocation and os.environ.get("SLURM_JOB_ID")
        self._submitter: Submitter = (
            Allocation(nodes, progress) if inside else Queue(file.queue_seconds, progress)
        )
        held = os.environ.get("SLURM_GPUS_ON_NODE", "") if inside else ""
        self._most_gpus = int(held) if held.isdecimal() else sys.maxsize
        self._submitter.check(Request(file, nodes))
        self._spools: dict[Path, JobSpool] = {}
        remember_hosts(self.node_names())
        progress.say(f"Slurm: probes run {self._submitter.description}")

    @classmethod
    def from_options(cls, options: ExecutorOptions, progress: Progress) -> Self:
        check_options(options)
        return cls(load_slurm_file(options.config), options.nodes, progress)

    @contextmanager
    def attached(self, run: RunDirectory) -> Iterator[None]:
        """Cancels the jobs of an earlier attempt: they are short, and are run again."""
        self._spools[run.path] = spool = JobSpool(run.path, self._progress)
        try:
            spool.cancel_earlier_jobs()
            yield
        finally:
            self._spools.pop(run.path).close(keep_results=False)

    def node_names(self) -> Sequence[str]:
        return [node.name for node in self._submitter.nodes(self._file) if node.up]

    def run_on(
        self, group: Group, target: Target, observe: Callable[[Target], Seen], run: RunDirectory
    ) -> tuple[Seen, tuple[Node, ...]]:
        def attempt() -> tuple[Seen, tuple[Node, ...]]:
            request, among = self._request(group, on_cpus=target.settings.device == "cpu")
            remove_tree(target.scratch)
            target.scratch.mkdir()
            environment = JobEnvironment(
                target.environment,
                None,
                request,
                own_srun=False,
                submit=lambda spec: self._run_job(request, among, spec, target.log, run),
            )
            ranks = request.ranks * request.nodes
            launcher = "srun" if request.nodes > 1 else target.settings.launcher
            seen = observe(
                replace(
                    target,
                    environment=environment,
                    ranks=ranks,
                    gpus=(ANY_GPU,) * request.gpus,
                    settings=replace(target.settings, ranks=ranks, launcher=launcher),
                    in_a_job=True,
                )
            )
            return seen, environment.result.nodes if environment.result else ()

        return retrying(attempt, self._file.retries, self._progress, target.log)

    def _request(self, group: Group, on_cpus: bool) -> tuple[Request, list[str]]:
        """Returns what to ask Slurm for, and the nodes that the job may get."""
        nodes = self._usable(group)
        gpus = 0 if on_cpus else group.gpus_each
        if gpus is None:
            counts = sorted((node.gpus for node in nodes), reverse=True)
            gpus = min(counts[group.size - 1], self._most_gpus)
        pool = self._file if gpus or group.names else self._file.cpu_pool
        if group.alone and not any(it.startswith("--exclusive") for it in pool.options):
            pool = pool.model_copy(update={"options": (*pool.options, "--exclusive")})
        if not gpus:
            pool = pool.model_copy(update={"gres": self._file.cpu.gres})
        ranks = group.ranks_each or gpus or (DEFAULT_RANKS if group.size == 1 else 1)
        request = Request(pool, group.size, ranks, gpus)
        return request, list(group.names) or [it.name for it in self._submitter.nodes(pool)]

    def _usable(self, group: Group) -> list[ListedNode]:
        """Returns the group's nodes that are up. A job would wait for ever for one that is not."""
        listed = self._submitter.nodes(self._file)
        nodes = [it for it in listed if it.up and (it.name in group.names or not group.names)]
        if lacking := sorted(set(group.names) - {node.name for node in nodes}):
            raise NoSuchNodesError(f"{some_of(lacking)} is down or drained")
        if len(nodes) < group.size:
            raise NoSuchNodesError(f"only {count(len(nodes), 'node')} can take one")
        return nodes

    def _run_job(
        self, request: Request, among: Sequence[str], spec: JobSpec, log: Path, run: RunDirectory
    ) -> JobResult:
        assert spec.work
        # The suite has the agent start its ranks. Any other command runs srun itself.
        work = replace(spec.work, own_srun=WORK not in spec.work.command.env)
        with self._spools[run.path].job(replace(spec, work=work), log=log) as directory:
            result = self._submitter.run(request, among, directory)
        raise_if_spoiled(result)
        return result
