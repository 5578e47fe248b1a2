"""The spool: what a run must remember of its remote tasks, so that `resume` finds them again."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from stackbisect.executors.messages import read, write
from stackbisect.executors.remote.cluster import Cluster, JobRequest
from stackbisect.executors.remote.staging import reopen
from stackbisect.executors.remote.tasks import Part, TaskResult, run_task
from stackbisect.model.errors import StackbisectError
from stackbisect.model.progress import Progress
from stackbisect.model.wording import count
from stackbisect.storage.cache.files import cache_directory, content_key, remove_tree
from stackbisect.system.host import Node

_TASK, _RESULT, _LOG, _FILES = "task.json", "result.json", "output.log", "files"


@dataclass(frozen=True)
class StartedPart:
    """A node that has a part of a task. `paths` has its place for each of this machine's."""

    node: Node
    python: str
    paths: dict[str, str]


@dataclass(frozen=True)
class StartedTask:
    """A task that was handed to the agents of a job. It holds no secret.

    `trial` is equal for tasks that run the same probes on the same build. `returning` has the names
    of the directories that its files come back to.
    """

    trial: str
    request: JobRequest
    job: str
    key: str
    command_line: str
    parts: tuple[StartedPart, ...]
    returning: tuple[str, ...]


class TaskSpool:
    """Holds a note of each task that is under way, and the results of an earlier attempt's."""

    def __init__(self, run: Path, cluster: Cluster, progress: Progress) -> None:
        self.run_name = content_key(str(run.resolve()))
        self._cluster, self._progress = cluster, progress
        self._root = cache_directory("jobs") / f"{self.run_name}-remote"
        self._root.mkdir(mode=0o700, exist_ok=True)
        self._earlier: list[Path] = []

    def reattach(self) -> None:
        """Waits for the tasks that an earlier attempt left, and frees their nodes."""
        notes = {it: read(it / _TASK, StartedTask) for it in self._root.iterdir()}
        left = {it: task for it, task in notes.items() if task and not (it / _RESULT).exists()}
        if left:
            self._progress.say(f"picking up {count(len(left), 'job')}")
        for directory, task in left.items():
            with suppress(StackbisectError):  # Its trial is then run again.
                self._collect(task, directory)
        self._earlier = [it for it in notes if (it / _RESULT).exists()]

    def forget_earlier(self) -> None:
        """Deletes what another command left, which a `resume` of this one would take as its own."""
        for directory in self._root.iterdir():
            remove_tree(directory)

    @contextmanager
    def noting(self, task: StartedTask) -> Iterator[None]:
        directory = self._root / task.key
        directory.mkdir()
        try:
            write(directory / _TASK, task)
            yield
        finally:
            remove_tree(directory)

    def take(
        self, trial: str, returning: Sequence[Path]
    ) -> tuple[StartedTask, TaskResult, str] | None:
        """Returns an earlier attempt's task for the trial, its result and its log, if there is one.
        Its files are put in the `returning` directories, as if it had just run."""
        for directory in list(self._earlier):
            task = read(directory / _TASK, StartedTask)
            result = task and task.trial == trial and read(directory / _RESULT, TaskResult)
            if task and result and len(task.returning) == len(returning):
                self._earlier.remove(directory)
                for source, target in zip(_places(task, directory), returning, strict=True):
                    shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
                log = (directory / _LOG).read_text(encoding="utf-8", errors="replace")
                remove_tree(directory)
                return task, result, log
        return None

    def close(self, keep_results: bool) -> None:
        """Deletes the spool. With `keep_results` it stays if the run had no time to use some."""
        if not (keep_results and self._earlier):
            remove_tree(self._root)

    def _collect(self, task: StartedTask, directory: Path) -> None:
        names = tuple(it.node.name for it in task.parts)
        for place in (places := _places(task, directory)):
            place.mkdir(parents=True, exist_ok=True)
        with self._cluster.job(replace(task.request, among=names, was_started=True)) as job:
            machines, parts = {it.name: it for it in job.machines}, []
            if sorted(machines) != sorted(names):
                return
            for it in task.parts:
                staged = reopen(machines[it.node.name], task.key, it.paths, places)
                parts.append(Part(machines[it.node.name], staged, it.python))
            log = directory / _LOG
            result = run_task(job, parts, task.command_line, log, None, self._progress)
        write(directory / _RESULT, result)


def _places(task: StartedTask, directory: Path) -> list[Path]:
    return [directory / _FILES / str(index) / name for index, name in enumerate(task.returning)]
