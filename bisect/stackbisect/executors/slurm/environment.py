"""An environment whose tasks run as Slurm jobs, so that probes need not know about Slurm."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from stackbisect.config.slurm import Request
from stackbisect.executors.hardware import Hardware
from stackbisect.executors.slurm.jobs import JobCommand, JobResult, JobSpec
from stackbisect.runtimes.base import Contents, Environment, Task
from stackbisect.suite.launch.launchers import launcher_variables
from stackbisect.system.process import KEPT_CHARACTERS, Command, Completed, LineHandler


class JobEnvironment:
    """Wraps a cell's environment, and submits each task as a job.

    `result` is that of the last job. With `own_srun`, a task starts any ranks itself.
    """

    def __init__(
        self,
        inner: Environment,
        hardware: Hardware | None,
        request: Request,
        own_srun: bool,
        submit: Callable[[JobSpec], JobResult],
    ) -> None:
        self._inner, self._hardware, self._request = inner, hardware, request
        self._own_srun, self._submit = own_srun, submit
        self.result: JobResult | None = None

    @property
    def contents(self) -> Contents:
        return self._inner.contents

    def run(
        self, task: Task, log: Path | None = None, on_line: LineHandler | None = None
    ) -> Completed:
        request = self._request
        command = self.wrap_command(task, bool(request.gpus))
        work = JobCommand(
            command, len(command.argv) - len(task.argv), self._hardware, self._own_srun
        )
        paths = tuple(it for it in (task.cwd, *task.reads, *task.writes) if it.exists())
        logged = log.stat().st_size if log and log.exists() else 0
        self.result = self._submit(JobSpec(request.nodes, request.holds_gpus, paths, work))
        assert self.result.completed
        if self.contents.lock.runtime == "apptainer":
            from stackbisect.runtimes.apptainer import start_failure  # Slow to import.

            if failure := start_failure(self.result.completed):
                raise failure
        if on_line:
            for line in _lines(self.result.completed, log, logged):
                on_line(line)
        return self.result.completed

    def attach(self, task: Task) -> int:
        return self._inner.attach(task)

    def wrap_command(self, task: Task, with_gpus: bool = False) -> Command:
        command = self._inner.wrap_command(task, with_gpus)
        # The agent unsets all inherited launcher variables, so the task's own are set explicitly.
        env = {**command.env, **{name: task.env[name] for name in launcher_variables(task.env)}}
        if command.sealed and not with_gpus:
            env["CUDA_VISIBLE_DEVICES"] = ""
        return replace(command, env=env)


def _lines(completed: Completed, log: Path | None, start: int) -> Iterator[str]:
    """Yields the lines that the job printed. A result has only the end of a long output, so that is
    read from the log, starting at the offset `start`."""
    if log is None or len(completed.output) < KEPT_CHARACTERS:
        yield from completed.output.splitlines()
        return
    with log.open("rb") as file:
        file.seek(start)
        for line in islice(file, completed.command_line.count("\n") + 1, None):
            yield from line.decode(errors="replace").splitlines()
