"""The interface of a runtime: a `Runtime` makes an `Environment`, and that runs a `Task`.

To add a runtime, write one module with a class for each of the two protocols, and list it in
table.py. conda.py is the shortest example.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Protocol

from stackbisect.config.cell import Cell
from stackbisect.model.progress import Progress
from stackbisect.runtimes.packages.lock import Lock
from stackbisect.runtimes.packages.resolve import Solver
from stackbisect.system.process import Command, Completed, LineHandler


class Toolchain(StrEnum):
    """Where an environment's compilers come from."""

    CONDA_FORGE = "conda-forge"
    SYSTEM = "system"


@dataclass(frozen=True)
class Task:
    """A command to run in an environment. Paths mean the same inside as outside.

    `env` overrides the environment's own variables. The task may write to `cwd` and `writes`, and
    read `reads`. `gpus` are the UUIDs of the GPUs it gets. A `niced` task has lowered its own
    priority, and a container that it runs in must give way to others too.
    """

    argv: Sequence[str]
    cwd: Path
    timeout: float
    env: Mapping[str, str] = field(default_factory=dict)
    reads: Sequence[Path] = ()
    writes: Sequence[Path] = ()
    gpus: Sequence[str] = ()
    niced: bool = False


@dataclass(frozen=True)
class Contents:
    """What an environment holds. Paths are as a task sees them.

    `key` changes whenever anything that could change a build does. `versions` has the `python`,
    `torch` and `cuda` that are really there. `variables` are what every task starts with.
    `nccl_home` has `include/` and `lib/`; `nccl_library` is the shared library to load.
    In an overlay, `laid` are the modules of the packages under test, and `replaced` gives the
    module for each file of the user's own version that an import would open. `under` is the user's
    Python.
    """

    key: str
    lock: Lock
    toolchain: Toolchain
    versions: Mapping[str, str]
    variables: Mapping[str, str]
    python: str
    cuda_home: str | None = None
    nccl_home: str | None = None
    nccl_library: str | None = None
    laid: tuple[str, ...] = ()
    replaced: Mapping[str, str] = field(default_factory=dict)
    under: str | None = None


class Environment(Protocol):
    """A cell that is ready to run tasks, on this machine or on another."""

    @property
    def contents(self) -> Contents:
        """What the environment holds."""

    def run(
        self, task: Task, log: Path | None = None, on_line: LineHandler | None = None
    ) -> Completed:
        """Runs the task until it ends or times out. Raises InfraError if the runtime fails."""

    def attach(self, task: Task) -> int:
        """Runs the task on the user's terminal, with no timeout, and returns its status."""

    def wrap_command(self, task: Task, with_gpus: bool = False) -> Command:
        """Returns the command that runs `task` in this environment on another machine.

        That machine must have this one's files at the same paths. `task.gpus` is ignored: variables
        that the caller adds to the command reach the task, and `CUDA_VISIBLE_DEVICES` is for it to
        add. Raises UsageError if the runtime can only run where its daemon is.
        """


@dataclass(frozen=True)
class RuntimeOptions:
    """The user's options for the runtimes.

    `base_image` replaces each cell's. The directory `templates` is searched before the shipped
    templates. When `offline`, `why_unusable` asks no registry.
    """

    base_image: str | None = None
    templates: Path | None = None
    offline: bool = False


class Runtime(Protocol):
    """Makes the environment of a cell. Only `prepare` installs anything."""

    @property
    def name(self) -> str:
        """The value of `--runtime` that selects it."""

    @property
    def uses_containers(self) -> bool:
        """Whether it needs a container engine, whose absence is a fault of the machine."""

    def why_unusable(self, cell: Cell) -> str | None:
        """Returns why the cell cannot be made here, or None. It is quick and changes nothing."""

    def cached(self, cell: Cell) -> Environment | None:
        """Returns the cell's environment if it is ready. This is quick and needs no network."""

    def plan(self, cell: Cell, log: Path, solve: Solver) -> Lock:
        """Returns a lock for `prepare`, with the packages that `solve` chooses."""

    def prepare(
        self, cell: Cell, progress: Progress, log: Path, lock: Lock | None = None
    ) -> Environment:
        """Makes the environment, from `lock` if there is one, or finds it in the cache."""


@dataclass(frozen=True)
class Amending(ABC):
    """Wraps an environment so that each task is amended before it is run."""

    inner: Environment

    @property
    def contents(self) -> Contents:
        return self.inner.contents

    def run(
        self, task: Task, log: Path | None = None, on_line: LineHandler | None = None
    ) -> Completed:
        return self.inner.run(self._amended(task), log, on_line)

    def attach(self, task: Task) -> int:
        return self.inner.attach(self._amended(task))

    def wrap_command(self, task: Task, with_gpus: bool = False) -> Command:
        return self.inner.wrap_command(self._amended(task), with_gpus)

    @abstractmethod
    def _amended(self, task: Task) -> Task: ...


def unwrapped(environment: Environment, task: Task) -> tuple[Environment, Task]:
    """Returns the environment inside any that amend its tasks, and the task as that gets it."""
    while isinstance(environment, Amending):
        task = environment._amended(task)
        environment = environment.inner
    return environment, task


@dataclass(frozen=True)
class Unsetting(Amending):
    """Wraps an environment so that its tasks lack the variables `names`, unless they set them."""

    names: tuple[str, ...]

    def _amended(self, task: Task) -> Task:
        flags = [word for name in self.names if name not in task.env for word in ("-u", name)]
        return replace(task, argv=["env", *flags, *task.argv])
