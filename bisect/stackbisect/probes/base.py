"""The `Probe` interface, and the `Target` that a probe observes."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from stackbisect.builds.isolation.scope import RevisionScope
from stackbisect.config.cell import Cell
from stackbisect.failures.output import NO_BASELINE, BaselineOutput
from stackbisect.model.observation import Observation
from stackbisect.model.progress import Progress
from stackbisect.runtimes.base import Environment, Task
from stackbisect.suite.launch.launchers import launcher_variables
from stackbisect.suite.settings import Settings
from stackbisect.system.disks import raise_if_full
from stackbisect.system.process import Completed, LineHandler


@dataclass(frozen=True)
class Target:
    """One build in its environment, ready for one run of a probe.

    `built` holds the files that the build made, and is readable from the host. `scratch` is
    empty, and is kept after a failure. `gpus` is empty for a run on CPUs. `checkout` is there only
    for probes that ask for it. `nccl_library` is the NCCL that is meant to be loaded.
    `baseline_output` is what the probe prints when it passes. With `automatic`, the suite chooses
    the device, and the ranks if none are given. When `in_a_job`, a cluster's node runs the probe,
    and gets none of this process's launcher variables. `scope` keeps other revisions' code out.
    """

    cell: Cell
    environment: Environment
    built: Path
    scratch: Path
    log: Path
    timeout: float
    ranks: int | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    reads: Sequence[Path] = ()
    gpus: Sequence[str] = ()
    checkout: Path | None = None
    nccl_library: str | None = None
    on_output: Callable[[str], None] | None = None
    baseline_output: BaselineOutput = NO_BASELINE
    settings: Settings = field(default_factory=Settings)
    automatic: bool = False
    on_line: LineHandler | None = None
    in_a_job: bool = False
    scope: RevisionScope | None = None

    def run(self, argv: Sequence[str], reads: Sequence[Path] = ()) -> Completed:
        """Runs a command in the build's environment, without the caller's launcher variables."""
        names = [] if self.in_a_job else withheld(self.environment, self.variables)
        unset = [f"--unset={name}" for name in names]
        argv = self.scope.keeping_the_hook(argv) if self.scope else argv
        task = Task(
            ["env", *unset, *argv] if unset else argv,
            cwd=self.checkout or self.scratch,
            timeout=self.timeout,
            env=self.variables,
            reads=[*self.reads, *reads],
            writes=[self.scratch, *([self.scope.directory] if self.scope else [])],
            gpus=self.gpus,
        )
        completed = self.environment.run(task, self.log, self.on_line)
        raise_if_full(completed, [task.cwd, self.scratch])
        if self.on_output:
            self.on_output(completed.output)
        return completed


def withheld(environment: Environment, given: Mapping[str, str]) -> list[str]:
    """Returns the caller's launcher variables that the runtime would pass on unasked."""
    inherited = environment.contents.lock.runtime == "host"
    return launcher_variables(os.environ.keys() - given.keys()) if inherited else []


def say_withheld(environment: Environment, given: Mapping[str, str], progress: Progress) -> None:
    if names := withheld(environment, given):
        more = f" and {len(names) - 5} more" if names[5:] else ""
        progress.say(f"withheld from each run (--env passes one on): {', '.join(names[:5])}{more}")


@dataclass(frozen=True)
class Traits:
    """What a probe needs, and where it can run.

    A `static` probe reads files and runs nothing. One that `uses_gpus` can use CPUs too, unless it
    is `driver_only`: that needs one GPU and its driver, whether or not the cell's torch suits them.
    """

    static: bool = False
    uses_gpus: bool = False
    needs_cuda: bool = False
    needs_checkout: bool = False
    in_suite: bool = False
    one_gpu_is_enough: bool = False
    driver_only: bool = False


class Probe(Protocol):
    """Something that runs against one build and gives one observation."""

    @property
    def name(self) -> str: ...

    @property
    def traits(self) -> Traits: ...

    def observe(self, target: Target) -> Observation: ...


def has_speed_check(probes: Iterable[Probe]) -> bool:
    return any(it.name.startswith("speed/") for it in probes)
