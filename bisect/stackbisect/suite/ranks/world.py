"""What a check is given on each rank. Users' probes get it too: see docs/probes.md."""

from __future__ import annotations

import inspect
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, NoReturn, Sequence

import torch

from ..events import Reporter, is_there
from ..outcome import NotRunError


@dataclass(frozen=True)
class Session:
    """A framework that is initialised on this rank, with the rank and size that it reports."""

    title: str
    module: Any
    rank: int
    size: int
    allgather: Callable[[Any], Any]
    shut_down: Callable[[], None]


class World:
    """One rank's place in the launch, its device, and its framework.

    `directory` is shared by the ranks. `leaked` are the variables that the launcher set.
    """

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
        self.session: Session | None = None
        self.job = 0
        self.modules: dict[str, Any] = {}
        self._plan, self._reporter = plan, reporter
        self._groups: dict[str, Any] = {}
        torch.set_num_threads(1)
        if self.on_gpus and not torch.cuda.device_count():
            raise RuntimeError("this rank was given no GPU")
        if self.on_gpus:  # Slurm may show each rank its own GPU only.
            self.device = torch.device("cuda", max(local_rank, 0) % torch.cuda.device_count())
            torch.cuda.set_device(self.device)

    def __getattr__(self, alias: str) -> Any:
        """Returns a framework's module by its adapter's alias, or None if it was not started."""
        if alias not in vars(self).get("modules", ()):
            raise AttributeError(f"'World' object has no attribute {alias!r}")
        return self.modules[alias]

    def step(self, what: str) -> None:
        """Marks progress. A crash or a hang is reported with the last step."""
        self._reporter.report("step", what=what)

    def not_run(self, reason: str) -> NoReturn:
        """Ends the check as not run. Every rank must come to the same conclusion."""
        raise NotRunError(reason)

    def needs(self, name: str, parameter: str = "") -> Any:
        """Returns the framework's attribute of that name, which an old revision may lack.

        The check ends as not run if the attribute is missing, or does not take `parameter`.
        """
        if not self.session:
            self.not_run(f"{name} needs a framework, and this stack has only torch")
        title, module = self.session.title, self.session.module
        if not hasattr(module, name):
            self.not_run(f"this {title} has no {name}")
        found = getattr(module, name)
        if parameter and parameter not in inspect.signature(found).parameters:
            self.not_run(f"this {title}'s {name} has no {parameter}")
        return found

    def group(self, backend: str = "") -> Any:
        """Returns a torch.distributed group of all ranks; by default, on the device's back end."""
        import torch.distributed as dist

        backend = backend or ("nccl" if self.on_gpus else "gloo")
        if not self._groups:
            self.step("joining torch.distributed")
            default = self._plan["backend"]
            if default == "mpi" or self._plan["launcher"] == "torchrun":
                dist.init_process_group(default)
            else:
                file = f"file://{self.directory / 'torch-store'}"
                store = file if self.shares_files else os.environ["STACKBISECT_TORCH_STORE"]
                dist.init_process_group(default, store, rank=self.rank, world_size=self.size)
            self._groups[default] = dist.group.WORLD
        if backend not in self._groups:
            self._groups[backend] = dist.new_group(backend=backend)
        return self._groups[backend]

    @property
    def shares_files(self) -> bool:
        """Whether a file is there for all ranks once it is written. A mirrored one comes later."""
        return bool(self._plan["launcher"] != "agent")

    @property
    def scratch(self) -> Path:
        """A directory that the ranks share, and that is this job's alone."""
        directory = self.directory / f"scratch-{self.job}"
        directory.mkdir(exist_ok=True)
        return directory

    @property
    def has_groups(self) -> bool:
        return bool(self._groups)

    def synchronize(self) -> None:
        if self.on_gpus:
            torch.cuda.synchronize()

    def wait_for(self, name: str) -> None:
        """Waits until a file of that name is in the shared directory."""
        while not is_there(self.directory / name):
            time.sleep(0.005)
