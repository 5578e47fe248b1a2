"""`RunContext`: a run's spec, with the source, runtimes and executor that carry it out."""

import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

from stackbisect.builds.failed import FailedBuilds
from stackbisect.builds.isolation.installs import Installs
from stackbisect.config.cell import Cell
from stackbisect.executors.base import Executor
from stackbisect.executors.local import LocalExecutor
from stackbisect.model.progress import Progress
from stackbisect.runner.spec import RunSpec
from stackbisect.runtimes.base import Runtime
from stackbisect.runtimes.packages.lock import Lock
from stackbisect.sources.check.overlay import Overlay
from stackbisect.sources.source import Source
from stackbisect.system.host import Host


@dataclass(frozen=True)
class RunContext:
    """What every workflow is given.

    If the `executor` runs cells at once, their builds take `build_turns`. The variants of a cell
    all run on the nodes of the one that they are `nodes_of`. Time budgets count from `started`.
    """

    spec: RunSpec
    source: Source
    runtimes: tuple[Runtime, ...]
    host: Host
    progress: Progress
    executor: Executor = field(default_factory=LocalExecutor)
    started: float = field(default_factory=time.monotonic)
    nodes_of: Cell | None = None
    build_turns: AbstractContextManager[object] = field(default_factory=nullcontext)
    installs: Installs = field(default_factory=Installs)
    failed_builds: FailedBuilds = field(default_factory=FailedBuilds)

    def with_locks(self, locks: Mapping[str, Lock]) -> "RunContext":
        return replace(self, spec=replace(self.spec, locks=locks))

    def with_overlays(self, overlays: tuple[Overlay, ...]) -> "RunContext":
        return replace(self, spec=replace(self.spec, overlays=overlays))
