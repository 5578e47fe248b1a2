"""A Slurm cluster as a run sees it: seats for cells, and jobs that are retried when lost."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from stackbisect.cache import cache_directory
from stackbisect.cluster.allocation import Allocation
from stackbisect.cluster.commands import require_controller, require_slurm
from stackbisect.cluster.desk import Desk, Ticket
from stackbisect.cluster.engine import Engine, LostJobError, NoSuchNodesError
from stackbisect.cluster.orders import Answer, Hardware, Order
from stackbisect.cluster.queue import Queue
from stackbisect.cluster.roster import NodeSeen, Rosters
from stackbisect.cluster.seats import Seat, Seats
from stackbisect.config.cell import Cell
from stackbisect.config.slurm import Request, SlurmFile
from stackbisect.errors import UsageError
from stackbisect.process import pause
from stackbisect.progress import Progress
from stackbisect.record.directory import RunDirectory

_MOST_MISSES = 2  # After so many jobs on other hardware, only nodes that were seen are asked for.
Result = TypeVar("Result")


class Cluster:
    """Threads may share one. `nodes` is how many a probe's ranks are spread over."""

    def __init__(self, file: SlurmFile, nodes: int, progress: Progress) -> None:
        require_slurm()
        self.file, self.nodes, self._progress = file, nodes, progress
        self._queue = Queue(file.queue_seconds, progress)
        inside = file.use_allocation and os.environ.get("SLURM_JOB_ID")
        require_controller()
        self._engine: Engine = Allocation(nodes, progress) if inside else self._queue
        for request in file.samples(nodes):
            self._engine.check(request)
        self._rosters = Rosters()
        self._seats = Seats(file, nodes, self._engine, self._rosters)
        self._found: dict[tuple[str, bool], Seat | str] = {}
        self._desks: dict[Path, Desk] = {}
        progress.say(f"Slurm: probes run {self._engine.description}")

    @contextmanager
    def serving(self, run: RunDirectory) -> Iterator[None]:
        """No job outlives the block."""
        self._desks[run.path] = desk = Desk(run.path, self._progress)
        for seen in run.earlier(NodeSeen):
            self._rosters.note(seen)
        finished = False
        try:
            if run.resumed:
                desk.pick_up(self._queue)
            else:
                desk.drop_what_was_left()
            yield
            finished = True
        finally:
            self._desks.pop(run.path).close(keep_answers=not finished)

    def desk(self, run: RunDirectory) -> Desk:
        return self._desks[run.path]

    def seat(self, cell: Cell, on_gpus: bool, run: RunDirectory) -> Seat | str:
        """Or else why there is none. It may take jobs to find out."""
        if (key := (cell.id, on_gpus)) not in self._found:
            with self._progress.activity(f"finding nodes for {cell.id}"):
                self._found[key] = self._seats.find(cell, on_gpus, partial(self._look, run))
            if on_gpus and isinstance(self._found[key], str):
                self._progress.say(f"no GPUs for {cell.id}: {self._found[key]}")
        return self._found[key]

    def run(
        self, request: Request, order: Order, ticket: Ticket, log: Path, run: RunDirectory
    ) -> Answer:
        """The answer has a result. Raises LostJobError if the job was cut short."""
        assert order.work
        desk, roster, misses = self.desk(run), self._rosters.of(request), 0
        answer = desk.finished(ticket, log)
        while not (answer and answer.completed):
            listed = self._engine.nodes(request.pool)
            among = roster.among(listed, order.work.hardware, misses >= _MOST_MISSES)
            if len(among) < request.nodes:
                raise NoSuchNodesError(f"too few are left that have {order.work.hardware}")
            with desk.job(order, ticket, log) as directory:
                answer = self._engine.run(request, among, directory)
            self._accept(answer, request, among, run)
            misses += 1
        return answer

    def retrying(self, work: Callable[[], Result], log: Path | None = None) -> Result:
        for number in range(self.file.retries):
            try:
                return work()
            except LostJobError as error:
                line = f"infra: {error.cause.rstrip('.')}; trying again"
                self._progress.say(line)
                if log:
                    with log.open("a", encoding="utf-8", errors="replace") as file:
                        file.write(f"{line}\n")
                pause(min(60, number**3))
        return work()

    def _look(self, run: RunDirectory, request: Request, among: Sequence[str]) -> None:
        def once() -> None:
            order = Order(1, request.holds_gpus, (run.path, cache_directory("builds")))
            with self.desk(run).job(order) as directory:
                answer = self._engine.run(request.briefly(), among, directory)
            self._accept(answer, request, among, run)

        self.retrying(once)

    def _accept(
        self, answer: Answer, request: Request, among: Sequence[str], run: RunDirectory
    ) -> None:
        if answer.spoiled:
            raise LostJobError(f"Slurm job {answer.job} {answer.spoiled.rstrip('.')}.")
        if answer.unseen:
            raise UsageError(
                f"The node {answer.unseen}.",
                "Keep --out, STACKBISECT_CACHE and your scripts on a file system that it shares.",
            )
        for node in answer.nodes:
            if self._rosters.note(seen := NodeSeen(request.choice, request.holds_gpus, node)):
                run.journal.append(seen)
                self._progress.say(f"node {node.name}: {Hardware.of(node.host, seen.with_gpus)}")
            if node.name not in among and not answer.completed:
                raise NoSuchNodesError(f"it went to {node.name}, which was excluded")
