"""The executor that runs probes on this machine, each on GPUs that no other probe holds."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Self

from stackbisect.config.compatibility import GpuAccess, gpu_access
from stackbisect.executors.base import ExecutorOptions, Launch, Placed, Placement
from stackbisect.journal.directory import RunDirectory
from stackbisect.model.errors import UsageError
from stackbisect.model.progress import Progress
from stackbisect.probes.suite import observe_all
from stackbisect.storage.cache.files import work_directory
from stackbisect.system.gpu_leases import inside_a_lease, leased
from stackbisect.system.host import Node


class LocalExecutor:
    cells_at_once = 1
    default_runtime = None

    @classmethod
    def from_options(cls, options: ExecutorOptions, progress: Progress) -> Self:
        if options.nodes > 1:
            raise UsageError("--nodes needs a cluster.", "Add --ssh, --kubernetes or --slurm.")
        return cls()

    def attached(self, run: RunDirectory) -> AbstractContextManager[None]:
        """Does nothing, since a local probe ends with the process that started it."""
        return nullcontext()

    def checkouts(self, run: RunDirectory) -> AbstractContextManager[Path]:
        return work_directory()

    def select_gpus(self, placement: Placement) -> GpuAccess:
        return gpu_access(placement.cell, placement.host)

    def run(self, launch: Launch, placement: Placement) -> Placed:
        target, host = launch.target(), placement.host
        if not launch.on_gpus:
            return Placed(observe_all(launch.probes, target))
        usable = self.select_gpus(placement).uuids
        wanted = min(placement.gpus_for(launch.probes) or len(usable), len(usable))
        target = replace(target, variables={**target.variables, **inside_a_lease()})
        with leased(usable, wanted, placement.progress) as uuids:
            observations = observe_all(launch.probes, replace(target, gpus=uuids))
        held = tuple(gpu for gpu in host.gpus if gpu.uuid in uuids)
        return Placed(observations, (Node("", replace(host, gpus=held)),))
