"""The interface behind which conda, Docker and the host look alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Protocol

from stackbisect.config.cell import Cell
from stackbisect.output import LineHandler
from stackbisect.process import Command, Completed
from stackbisect.progress import Progress
from stackbisect.runtimes.lock import Lock
from stackbisect.runtimes.resolve import Solver


class Toolchain(StrEnum):
    CONDA_FORGE = "conda-forge"
    SYSTEM = "system"


@dataclass(frozen=True)
class Task:
    """A command for a cell. Paths mean the same inside as outside.

    `env` is laid over the environment's own variables. The task may write to `cwd` and `writes`,
    and read `reads`. `gpus` are the UUIDs of the GPUs it gets.
    """

    argv: Sequence[str]
    cwd: Path
    timeout: float
    env: Mapping[str, str] = field(default_factory=dict)
    reads: Sequence[Path] = ()
    writes: Sequence[Path] = ()
    gpus: Sequence[str] = ()


@dataclass(frozen=True)
class Contents:
    """What an environment holds. Paths are as a task sees them.

    `key` changes whenever anything that could change a build does. `versions` has the `python`,
    `torch` and `cuda` that are really there. `variables` are what every task starts with.
    `nccl_home` has `include/` and `lib/`; `nccl_library` is the shared library to load.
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


class Environment(Protocol):
    @property
    def contents(self) -> Contents: ...

    def run(
        self, task: Task, log: Path | None = None, on_line: LineHandler | None = None
    ) -> Completed:
        """Run to the end or the deadline. Raises InfraError if the runtime itself fails."""

    def attach(self, task: Task) -> int:
        """Run on the user's terminal, with no deadline."""

    def elsewhere(self, task: Task, with_gpus: bool = False) -> Command:
        """What runs `task` on another machine that has this one's files at the same paths.

        `task.gpus` plays no part. What the caller adds to the command's variables reaches the
        task, and `CUDA_VISIBLE_DEVICES` is left for it to add. Raises UsageError if the runtime
        can only run where its daemon is.
        """


@dataclass(frozen=True)
class RuntimeOptions:
    """`base_image` replaces each cell's. `templates` is searched before the shipped ones.

    When `offline`, `why_unusable` asks no registry.
    """

    base_image: str | None = None
    templates: Path | None = None
    offline: bool = False


class Runtime(Protocol):
    @property
    def name(self) -> str: ...

    def why_unusable(self, cell: Cell) -> str | None:
        """Why this runtime cannot make the cell here, found within seconds and changing nothing."""

    def cached(self, cell: Cell) -> Environment | None:
        """The environment, if it is ready. Quick, and needs no network."""

    def plan(self, cell: Cell, log: Path, solve: Solver) -> Lock:
        """A lock for `prepare`, with the packages that `solve` chooses. Installs nothing."""

    def prepare(
        self, cell: Cell, progress: Progress, log: Path, lock: Lock | None = None
    ) -> Environment:
        """Make the environment, from `lock` if there is one, or find it in the cache."""
