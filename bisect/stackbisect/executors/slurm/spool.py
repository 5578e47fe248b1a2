"""The spool: a run's job directories and checkouts on the shared disk. It survives a kill."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from stackbisect.executors.messages import read, write
from stackbisect.executors.slurm.jobs import OUTPUT, RESULT, SPEC, JobResult, JobSpec
from stackbisect.executors.slurm.submission import Queue, cancel_job
from stackbisect.model.errors import StackbisectError
from stackbisect.model.progress import Progress
from stackbisect.model.wording import count
from stackbisect.storage.cache.files import cache_directory, content_key, remove_tree
from stackbisect.storage.cache.holds import hold_for_job

_KEY = "key.json"


@dataclass(frozen=True)
class JobKey:
    """Tells a resumed run what a job was for.

    `trial` is equal for jobs that run the same probes on the same build. They write to `scratch`.
    """

    trial: str
    scratch: Path


class JobSpool:
    """Holds the files of one run's jobs, including those that earlier attempts left.

    It is a private part of the cache, and not of the run directory, as a spec holds secrets.
    """

    def __init__(self, run: Path, progress: Progress) -> None:
        self._progress = progress
        self._root = cache_directory("jobs") / content_key(str(run))
        self._jobs, self._checkouts = self._root / "jobs", self._root / "checkouts"
        for directory in (self._root, self._jobs, self._checkouts):
            directory.mkdir(mode=0o700, exist_ok=True)
        self._earlier_jobs = list(self._jobs.iterdir())

    def reattach(self, queue: Queue) -> None:
        """Waits for the trials that an earlier attempt left, before a build can change their files.

        A job with no readable key, such as one in another release's format, is cancelled.
        """
        trials = [job for job in self._earlier_jobs if read(job / _KEY, JobKey)]
        self._cancel([job for job in self._earlier_jobs if job not in trials])
        if trials:
            self._progress.say(f"picking up {count(len(trials), 'Slurm job')}")
        for job in trials:
            with suppress(StackbisectError):  # Its trial is then run again.
                queue.wait_for(job)

    def take_earlier_result(self, key: JobKey, log: Path) -> JobResult | None:
        """Returns the result of an earlier attempt's job for the same trial, if there is one. Its
        output goes to `log` and its files to the key's scratch, as if it had just run."""
        for job in list(self._earlier_jobs):
            earlier, result = read(job / _KEY, JobKey), None
            if earlier and earlier.trial == key.trial and earlier.scratch.is_dir():
                result = read(job / RESULT, JobResult)
            if earlier and result and result.completed:
                self._earlier_jobs.remove(job)
                shutil.copytree(earlier.scratch, key.scratch, symlinks=True, dirs_exist_ok=True)
                remove_tree(earlier.scratch)
                _close(job, log)
                return result
        return None

    @contextmanager
    def job(
        self, spec: JobSpec, key: JobKey | None = None, log: Path | None = None
    ) -> Iterator[Path]:
        """Provides a new job's directory. Then moves its output to `log`, and deletes it."""
        directory = self._jobs / os.urandom(6).hex()
        directory.mkdir()
        try:
            write(directory / SPEC, spec)
            hold_for_job(directory, until=RESULT)
            if key:
                write(directory / _KEY, key)
            yield directory
        finally:
            _close(directory, log)

    @contextmanager
    def checkouts(self) -> Iterator[Path]:
        """Provides a directory for checkouts. Its path is never reused, since a job of a killed
        run may still be working in it."""
        directory = Path(tempfile.mkdtemp(dir=self._checkouts))
        try:
            yield directory
        finally:
            remove_tree(directory)

    def cancel_earlier_jobs(self) -> None:
        self._cancel(list(self._earlier_jobs))

    def close(self, keep_results: bool) -> None:
        """Cancels the earlier attempts' jobs and deletes the spool. With `keep_results` it stays
        if it holds results that the run had no time to use."""
        kept = [job for job in self._earlier_jobs if keep_results and (job / RESULT).exists()]
        self.cancel_earlier_jobs()
        if not kept:
            with suppress(OSError):  # A job that is being cancelled may still write.
                remove_tree(self._root)

    def _cancel(self, jobs: list[Path]) -> None:
        for job in jobs:
            self._earlier_jobs.remove(job)
            if not (job / RESULT).exists():
                cancel_job(job, self._progress)


def _close(job: Path, log: Path | None) -> None:
    """Appends the job's output to `log`, and deletes its directory."""
    if log and (job / OUTPUT).exists():
        with (job / OUTPUT).open("rb") as output, log.open("ab") as kept:
            shutil.copyfileobj(output, kept)
    shutil.rmtree(job, ignore_errors=True)
