"""The interface between the suite and a training framework."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Sequence

from ..facts import TORCH, Build, Facts
from ..outcome import BrokenStackError, NotRunError, PrerequisiteError
from ..plan import Check, Configure, Context, LaunchConfig, Launcher
from ..rendezvous import Rendezvous

if TYPE_CHECKING:
    from ..ranks.world import Session, World


@dataclass(frozen=True)
class Backend:
    """A way to run collectives, which the speed checks time.

    `function` is the job that times it, given `collective`, `backend` and `sizes`. One that
    `uses_nccl` on GPUs is meant to be fast, and is judged; the others are there to compare with.
    `fixed_seconds` of each call are not held against it.
    """

    configure: Configure
    function: str
    uses_nccl: bool = False
    fixed_seconds: float = 0.0


class Adapter(ABC):
    """A framework needs only `name`, `title`, `describe` and `checks`. The rest has defaults.

    Every process of the suite imports every adapter, so an adapter imports torch and its framework
    only inside `describe` and `start`, and in the modules that its jobs name.
    """

    name: str  # Of the framework's top-level package.
    title: str  # As messages name it.
    alias = ""  # The attribute of `world` that holds the framework's module.
    # Its variables begin so. They are withheld from ranks, listed with the stack, and not masked.
    variable_prefix = ""
    variables: tuple[tuple[str, str], ...] = ()  # What its checks set in each launch.
    # To find the guilty rank: what the others raise when it is gone, and where they wait for it.
    lost_peer_errors: Sequence[str] = ()
    waiting_functions: Sequence[str] = ()

    @abstractmethod
    def describe(self) -> Build:
        """Imports the framework and returns how it was built. It runs in a process of its own."""

    @abstractmethod
    def checks(self) -> Sequence[Check]:
        """Returns the framework's checks, other than those of training."""

    def training_checks(self) -> Sequence[Check]:
        """Returns the checks that train a model. Those of all frameworks are listed first."""
        return ()

    def backends(self) -> dict[str, Backend]:
        """Returns the back ends that the speed checks time, by name."""
        return {}

    def launchers(self) -> dict[str, Launcher]:
        """Returns the launchers that come with the framework, by name."""
        return {}

    def default_launcher(self, facts: Facts) -> str:
        return "torchrun"

    def proof(self, build: Build) -> dict[str, str]:
        """Returns the lines that describe the framework in each result's proof."""
        return {
            self.title: build.version or "none",
            f"{self.title} built with": ", ".join(build.features) or "nothing",
        }

    def start(self, world: World) -> Session | None:
        """Initialises the framework on a rank, if it needs that before the first job."""
        return None

    def needs_rendezvous(self, facts: Facts, is_program: bool) -> bool:
        """Returns whether the suite must tell ranks that srun started how to find each other."""
        return False

    def require_own_rendezvous(self, facts: Facts) -> None:
        """Raises if only MPI can join the framework's ranks, since agents start them without it."""
        if facts.build(self.name).joins_by_mpi and not self.needs_rendezvous(facts, True):
            raise NotRunError(f"this {self.title} has only MPI, which spans nodes only under Slurm")

    def rendezvous(self, directory: Path, rank: int, size: int, needed: bool) -> Rendezvous:
        """Returns what sets the variables of a rank that srun started."""
        return Rendezvous(directory, rank, size)

    def configure(self, context: Context) -> LaunchConfig:
        """Returns the launch that the framework's checks share."""
        launcher = context.settings.launcher or self.default_launcher(context.facts)
        return self.configure_under(launcher, context)

    def configure_under(self, launcher: str, context: Context) -> LaunchConfig:
        """Returns a launch of the framework by that launcher. Raises if either cannot be used."""
        self.require(context.facts)
        absent = context.launchers[launcher].why_absent(context.facts)
        if absent:
            raise NotRunError(absent)
        if context.facts.agent and launcher == context.settings.launcher:
            self.require_own_rendezvous(context.facts)
        return LaunchConfig(launcher, context.ranks, self.name, variables=self.variables)

    def require(self, facts: Facts) -> None:
        """Raises unless torch and the framework are installed and can be imported."""
        for name, title in ((TORCH, TORCH), (self.name, self.title)):
            if name in facts.broken:
                raise BrokenStackError(facts.broken[name])
            if name not in facts.frameworks:
                raise PrerequisiteError(not_installed(title))


def not_installed(title: str) -> str:
    return f"{title} is not installed"
