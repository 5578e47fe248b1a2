"""One run's directories on the nodes: its jobs and checkouts. They outlast a killed run."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from stackbisect.cache import cache_directory, content_key, remove_tree
from stackbisect.cache.holds import hold_for_job
from stackbisect.cluster import orders
from stackbisect.cluster.engine import cancel_job
from stackbisect.cluster.orders import Answer, Order
from stackbisect.cluster.queue import Queue
from stackbisect.errors import StackbisectError
from stackbisect.progress import Progress
from stackbisect.wording import count

_TICKET = "ticket"


@dataclass(frozen=True)
class Ticket:
    """`trial` is equal for jobs that ask the same question. The probe writes to `scratch`."""

    trial: str
    scratch: Path


class Desk:
    """In the cache and private, not in the run directory: an order holds the cell's secrets."""

    def __init__(self, run: Path, progress: Progress) -> None:
        self._progress = progress
        self._root = cache_directory("jobs") / content_key(str(run))
        self._jobs, self._checkouts = self._root / "jobs", self._root / "checkouts"
        for directory in (self._root, self._jobs, self._checkouts):
            directory.mkdir(mode=0o700, exist_ok=True)
        self._left = list(self._jobs.iterdir())

    def pick_up(self, queue: Queue) -> None:
        """Waits for what an earlier attempt left, before any build can change files under it."""
        trials = [job for job in self._left if (job / _TICKET).exists()]
        if trials:
            self._progress.say(f"picking up {count(len(trials), 'Slurm job')}")
        for job in trials:
            with suppress(StackbisectError):  # Its trial is then run again.
                queue.follow(job)

    def finished(self, ticket: Ticket, log: Path) -> Answer | None:
        """The result of a job that was picked up, as if it had run with this ticket and log."""
        for job in list(self._left):
            earlier, answer = orders.read(job / _TICKET, Ticket), None
            if earlier and earlier.trial == ticket.trial and earlier.scratch.is_dir():
                answer = orders.read(job / orders.ANSWER, Answer)
            if earlier and answer and answer.completed:
                self._left.remove(job)
                shutil.copytree(earlier.scratch, ticket.scratch, symlinks=True, dirs_exist_ok=True)
                remove_tree(earlier.scratch)
                _close(job, log)
                return answer
        return None

    @contextmanager
    def job(
        self, order: Order, ticket: Ticket | None = None, log: Path | None = None
    ) -> Iterator[Path]:
        directory = self._jobs / os.urandom(6).hex()
        directory.mkdir()
        try:
            orders.write(directory / orders.ORDER, order)
            hold_for_job(directory, until=orders.ANSWER)
            if ticket:
                orders.write(directory / _TICKET, ticket)
            yield directory
        finally:
            _close(directory, log)

    @contextmanager
    def checkouts(self) -> Iterator[Path]:
        """Never a path that another run may take while a job of a killed run is still in it."""
        directory = Path(tempfile.mkdtemp(dir=self._checkouts))
        try:
            yield directory
        finally:
            remove_tree(directory)

    def drop_what_was_left(self) -> None:
        while self._left:
            job = self._left.pop()
            if not (job / orders.ANSWER).exists():
                cancel_job(job, self._progress)

    def close(self, keep_answers: bool) -> None:
        """An interrupted run keeps the results that it picked up and had no time to use."""
        kept = [job for job in self._left if keep_answers and (job / orders.ANSWER).exists()]
        self.drop_what_was_left()
        if not kept:
            with suppress(OSError):  # A job that is being cancelled may still write.
                remove_tree(self._root)


def _close(job: Path, log: Path | None) -> None:
    if log and (job / orders.OUTPUT).exists():
        with (job / orders.OUTPUT).open("rb") as output, log.open("ab") as kept:
            shutil.copyfileobj(output, kept)
    shutil.rmtree(job, ignore_errors=True)
