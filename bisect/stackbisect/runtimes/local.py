"""Runs tasks as processes of this machine, for the conda and host runtimes."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from stackbisect import network, process
from stackbisect.output import LineHandler
from stackbisect.process import Command, Completed
from stackbisect.runtimes.base import Contents, Task

_KEPT_WHEN_SEALED = ("HOME", "USER", "LOGNAME", "TERM", "TMPDIR")


@dataclass(frozen=True)
class LocalEnvironment:
    contents: Contents
    sealed: bool

    def run(
        self, task: Task, log: Path | None = None, on_line: LineHandler | None = None
    ) -> Completed:
        return process.run(self._command(task), log, on_line)

    def attach(self, task: Task) -> int:
        return process.attach(self._command(task))

    def elsewhere(self, task: Task, with_gpus: bool = False) -> Command:
        command = self._command(task)
        env = {name: it for name, it in command.env.items() if name != "CUDA_VISIBLE_DEVICES"}
        return replace(command, env=env)

    def _command(self, task: Task) -> Command:
        env = {**self.contents.variables, **task.env}
        if self.sealed:
            kept = {name: os.environ[name] for name in _KEPT_WHEN_SEALED if name in os.environ}
            env = kept | network.proxy_variables() | env
        else:
            env = {name: value for name, value in env.items() if os.environ.get(name) != value}
        if task.gpus or self.sealed:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(task.gpus)
        return Command(task.argv, task.timeout, task.cwd, env, self.sealed)
