"""What a probe is, and what it is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from stackbisect.config.cell import Cell
from stackbisect.observation import Observation
from stackbisect.probes.failure_text import NOTHING_USUAL, Usual
from stackbisect.process import Completed
from stackbisect.runtimes.base import Environment, Task


@dataclass(frozen=True)
class Target:
    """One build in its environment, ready for one run of a probe.

    `built` holds the files that the build made, and is readable from the host. `scratch` is
    empty, and is kept after a failure. `gpus` is empty for a run on CPUs. `checkout` is there only
    for probes that ask for it. `nccl_library` is the NCCL that is meant to be loaded.
    `usual` is what the probe prints when it passes.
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
    usual: Usual = NOTHING_USUAL

    def run(self, argv: Sequence[str], reads: Sequence[Path] = ()) -> Completed:
        task = Task(
            argv,
            cwd=self.checkout or self.scratch,
            timeout=self.timeout,
            env=self.variables,
            reads=[*self.reads, *reads],
            writes=[self.scratch],
            gpus=self.gpus,
        )
        completed = self.environment.run(task, self.log)
        if self.on_output:
            self.on_output(completed.output)
        return completed


@dataclass(frozen=True)
class Traits:
    """A `static` probe reads files and runs nothing. One that `uses_gpus` can use CPUs too."""

    static: bool = False
    uses_gpus: bool = False
    needs_cuda: bool = False
    needs_checkout: bool = False


class Probe(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def traits(self) -> Traits: ...

    def observe(self, target: Target) -> Observation: ...
