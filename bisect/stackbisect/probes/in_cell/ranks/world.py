"""What a check is given on each rank. Users' probes get it too: see docs/probes.md."""

from __future__ import annotations

import inspect
import time
from pathlib import Path
from typing import Any, NoReturn, Sequence

import torch

from ..launch.events import Reporter, is_there
from ..outcome import NotRunError


class World:
    """`directory` is shared by the ranks. `leaked` are the variables that the launcher set."""

    def __init__(
        self,
        plan: dict[str, Any],
        place: tuple[int, int, int],
        directory: Path,
        reporter: Reporter,
        leaked: Sequence[str],
    ) -> None:
        self.rank, self.size, local_rank = place
        self.directory, self.leaked = directory, leaked
        self.on_gpus = plan["device"] == "gpu"
        self.device = torch.device("cpu")
        self.hvd: Any = None
        self._plan, self._reporter = plan, reporter
        self._groups: dict[str, Any] = {}
        torch.set_num_threads(1)
        if self.on_gpus and not torch.cuda.device_count():
            raise RuntimeError("this rank was given no GPU")
        if self.on_gpus:  # Slurm may show each rank its own GPU only.
            self.device = torch.device("cuda", max(local_rank, 0) % torch.cuda.device_count())
            torch.cuda.set_device(self.device)

    def step(self, what: str) -> None:
        """Marks progress. A crash or a hang is reported with the last step."""
        self._reporter.report("step", what=what)

    def not_run(self, reason: str) -> NoReturn:
        """Every rank must come to the same conclusion."""
        raise NotRunError(reason)

    def needs(self, name: str, parameter: str = "") -> Any:
        """Horovod's attribute of that name, which an old revision may lack."""
        if not hasattr(self.hvd, name):
            self.not_run(f"this Horovod has no {name}")
        found = getattr(self.hvd, name)
        if parameter and parameter not in inspect.signature(found).parameters:
            self.not_run(f"this Horovod's {name} has no {parameter}")
        return found

    def group(self, backend: str = "") -> Any:
        """A torch.distributed group of all ranks; by default, with the device's back end."""
        import torch.distributed as dist

        backend = backend or ("nccl" if self.on_gpus else "gloo")
        if not self._groups:
            self.step("joining torch.distributed")
            default = self._plan["backend"]
            if default == "mpi" or self._plan["launcher"] == "torchrun":
                dist.init_process_group(default)
            else:
                store = f"file://{self.directory / 'torch-store'}"
                dist.init_process_group(default, store, rank=self.rank, world_size=self.size)
            self._groups[default] = dist.group.WORLD
        if backend not in self._groups:
            self._groups[backend] = dist.new_group(backend=backend)
        return self._groups[backend]

    @property
    def has_groups(self) -> bool:
        return bool(self._groups)

    def synchronize(self) -> None:
        if self.on_gpus:
            torch.cuda.synchronize()

    def wait_for(self, name: str) -> None:
        """Until that file is in the shared directory."""
        while not is_there(self.directory / name):
            time.sleep(0.005)
