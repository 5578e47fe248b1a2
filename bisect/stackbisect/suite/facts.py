"""What the stack and its host have, as far as that decides which checks can run."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Mapping, Sequence

from .outcome import Outcome

TORCH = "torch"
_FROM_IMPORTS = ("frameworks", "lightning", "gpus", "torch_cuda", "torchrun")


@dataclass(frozen=True)
class Build:
    """How an installed framework was built. Every field is empty for one that is not installed."""

    version: str = ""
    features: Sequence[str] = ()  # In the framework's own words.
    details: str = ""
    has_nccl: bool = False
    joins_by_mpi: bool = False  # Its ranks find each other when MPI starts them.


@dataclass(frozen=True)
class Facts:
    """The result of the survey. A field is empty where the stack lacks the thing."""

    # Both are keyed by the adapter's name. A broken framework is installed, and fails to import.
    frameworks: Mapping[str, Build] = field(default_factory=dict)
    broken: Mapping[str, Outcome] = field(default_factory=dict)
    lightning: Sequence[str] = ()  # The names that Lightning is installed under.

    gpus: Sequence[str] = ()  # Those that torch can use.
    torch_cuda: str = ""
    host_gpus: Sequence[str] = ()  # Those that nvidia-smi lists.
    driver: str = ""
    driver_error: str = ""  # What nvidia-smi prints when it fails.
    unreached_driver: str = ""  # The directory of its libraries, if the loader does not look there.

    torchrun: bool = False
    mpirun: str = ""  # Its version text.
    srun: str = ""  # Its list of MPI types.
    slurm: Mapping[str, str] = field(default_factory=dict)  # The caller's variables for srun.
    # In a Slurm job of stackbisect's: the command that stands in for srun.
    relay: Sequence[str] = ()
    agent: Sequence[str] = ()  # Over ssh or in pods: the command that has agents start the ranks.
    nodes: int = 1  # Those of a job of stackbisect's.

    def build(self, framework: str) -> Build:
        return self.frameworks.get(framework, Build())

    @property
    def in_allocation(self) -> bool:
        """Whether srun would start ranks at once, and not queue a Slurm job."""
        return bool(self.relay) or "SLURM_JOB_ID" in self.slurm


def imported_facts(answer: Mapping[str, Any]) -> Facts:
    """Returns the facts that importing the frameworks gave, from their JSON."""
    builds = {name: Build(**build) for name, build in answer["frameworks"].items()}
    return Facts(**{**answer, "frameworks": builds})


def imported_json(facts: Facts) -> dict[str, Any]:
    return {name: value for name, value in asdict(facts).items() if name in _FROM_IMPORTS}
