"""The suite's checks as probes. Several can be observed in one run of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stackbisect.observation import Observation
from stackbisect.probes.base import Probe, Target, Traits
from stackbisect.probes.suite_run import (
    observations_in,
    run_suite,
    with_neighbours,
)


@dataclass(frozen=True)
class SuiteCheck:
    """One that was not `named` came with its family, and so may not queue a Slurm job."""

    name: str
    named: bool = True

    @property
    def traits(self) -> Traits:
        one_gpu = self.name.startswith("kernels/")
        return Traits(uses_gpus=True, in_suite=True, one_gpu_is_enough=one_gpu)

    def observe(self, target: Target) -> Observation:
        return observe_all([self], target)[0]


@dataclass(frozen=True)
class UsersFunction:
    name: str
    file: Path
    function: str
    ranks: int | None = None
    traits = Traits(uses_gpus=True)

    @property
    def flags(self) -> list[str]:
        return ["--function", self.name, str(self.file), self.function]

    def observe(self, target: Target) -> Observation:
        target = replace(target, ranks=self.ranks or target.ranks)
        document, completed = run_suite(target, self.flags, [with_neighbours(self.file)])
        return observations_in(document, completed.command_line)[self.name]


def observe_all(probes: Sequence[Probe], target: Target) -> list[Observation]:
    """Checks of the suite in one run of it, or else each probe by itself."""
    checks = [probe for probe in probes if isinstance(probe, SuiteCheck)]
    if len(checks) < len(probes):
        return [probe.observe(target) for probe in probes]
    return list(run_checks(checks, target)[1].values())


def run_checks(checks: Sequence[SuiteCheck], target: Target) -> tuple[Any, dict[str, Observation]]:
    """The suite's document, and each check's observation with the command that repeats it alone."""
    named = [f"--named={check.name}" for check in checks if check.named]
    asked = [f"--probe={check.name}" for check in checks]
    document, completed = run_suite(target, ["--named=", *named, *asked])
    start = completed.command_line.rpartition(" --named= ")[0]
    return document, {
        name: replace(observation, command_line=f"{start} --probe={name}")
        for name, observation in observations_in(document).items()
    }
