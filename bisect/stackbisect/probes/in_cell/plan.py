"""A check, and the jobs on ranks that it is made of. Jobs with one venue share a launch."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

from .facts import Facts
from .launch.launchers import LAUNCHERS
from .outcome import NotRunError, Outcome, UnfitError
from .settings import Settings
from .survey import Survey

# Low, so that passing it takes no time. Horovod's own is 64 or 128 MiB.
_FUSION_THRESHOLD = ("HOROVOD_FUSION_THRESHOLD", str(256 << 10))


class BrokenStackError(Exception):
    """What a check needs is there and fails, which is the check's outcome too."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


@dataclass(frozen=True)
class Venue:
    """`backend` is that of torch's default group. `alone` keeps a job from sharing."""

    launcher: str
    ranks: int
    horovod: bool = False
    backend: str = "gloo"
    variables: tuple[tuple[str, str], ...] = ()
    alone: str = ""


@dataclass(frozen=True)
class Job:
    """`function` is `module.name` in `ranks`. With `judges_exit`, the ranks must also end well."""

    venue: Venue
    function: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    needs_nccl: bool = True
    judges_exit: bool = False
    label: str = ""


@dataclass(frozen=True)
class Result:
    """Either each rank's report, or why there are none."""

    job: Job
    reports: Sequence[Any] = ()
    failure: Outcome | None = None
    proof: Mapping[str, str] = field(default_factory=dict)
    hosts: int = 1


@dataclass(frozen=True)
class Context:
    """`named` are the checks that were asked for by their whole names."""

    survey: Survey
    settings: Settings
    device: str
    ranks: int
    work: Path
    named: Sequence[str] = ()
    echo: bool = False

    @property
    def facts(self) -> Facts:
        return self.survey.facts

    def require(self, module: str) -> None:
        for needed in ("torch", module):
            if needed in self.survey.broken:
                raise BrokenStackError(self.survey.broken[needed])
            if not getattr(self.facts, needed):
                raise UnfitError(f"{needed.replace('horovod', 'Horovod')} is not installed")

    def venue(self, launcher: str, horovod: bool, backend: str = "gloo") -> Venue:
        self.require("horovod" if horovod else "torch")
        absent = LAUNCHERS[launcher].why_absent(self.facts)
        if absent:
            raise NotRunError(absent)
        return Venue(launcher, self.ranks, horovod, backend, (_FUSION_THRESHOLD,) * horovod)

    def horovod_venue(self) -> Venue:
        controller = "gloo" if "Gloo" in self.facts.horovod_built else "mpi"
        return self.venue(self.settings.launcher or f"horovodrun-{controller}", horovod=True)

    def torch_venue(self, backend: str = "") -> Venue:
        """By default, for the back end that suits the device."""
        self.require("torch")
        backend = backend or self.backend
        if backend not in self.facts.backends:
            raise NotRunError(f"torch was built without the {backend} back end")
        if backend == "nccl" and self.device != "gpu":
            raise NotRunError("NCCL needs GPUs")
        if backend == "mpi":
            return self.venue("mpirun", horovod=False, backend="mpi")
        return self.venue(self.settings.launcher or "torchrun", horovod=False)

    def users_venue(self) -> Venue:
        """With Horovod, if the stack has one."""
        has_horovod = self.facts.horovod or "horovod" in self.survey.broken
        return self.horovod_venue() if has_horovod else self.torch_venue()

    @property
    def backend(self) -> str:
        return "nccl" if self.device == "gpu" else "gloo"


@dataclass(frozen=True)
class Check:
    """`judge` gets the results of the jobs, once none has failed and some have run."""

    name: str
    plan: Callable[[Context], Sequence[Job]]
    judge: Callable[[Sequence[Result], Context], Outcome]
