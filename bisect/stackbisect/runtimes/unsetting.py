"""An environment whose tasks lack some of its variables, which a cell can only set."""

from dataclasses import dataclass, replace
from pathlib import Path

from stackbisect.output import LineHandler
from stackbisect.process import Command, Completed
from stackbisect.runtimes.base import Contents, Environment, Task


@dataclass(frozen=True)
class Unsetting:
    inner: Environment
    names: tuple[str, ...]

    @property
    def contents(self) -> Contents:
        return self.inner.contents

    def run(
        self, task: Task, log: Path | None = None, on_line: LineHandler | None = None
    ) -> Completed:
        return self.inner.run(self._without(task), log, on_line)

    def attach(self, task: Task) -> int:
        return self.inner.attach(self._without(task))

    def elsewhere(self, task: Task, with_gpus: bool = False) -> Command:
        return self.inner.elsewhere(self._without(task), with_gpus)

    def _without(self, task: Task) -> Task:
        flags = [word for name in self.names if name not in task.env for word in ("-u", name)]
        return replace(task, argv=["env", *flags, *task.argv])
