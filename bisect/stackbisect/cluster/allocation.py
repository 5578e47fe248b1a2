"""Runs each job as a step of the allocation that stackbisect was started in."""

import os
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from stackbisect.cluster import commands, orders
from stackbisect.cluster.commands import Listed
from stackbisect.cluster.engine import (
    LostJobError,
    NoSuchNodesError,
    cancelled_if_left,
    job_name,
    last_words,
)
from stackbisect.cluster.orders import Answer
from stackbisect.cluster.steps import Steps
from stackbisect.config.slurm import Pool, Request
from stackbisect.errors import UsageError
from stackbisect.host import Node
from stackbisect.probes.in_cell.launch.variables import for_srun
from stackbisect.process import Command, pause, run
from stackbisect.progress import Progress
from stackbisect.wording import count

_POLL_SECONDS = 0.05
_YEAR = 365 * 24 * 3600  # The agent keeps the work's deadline, and Slurm the allocation's.


class Allocation:
    """Steps overlap, since the step that runs stackbisect may hold everything. So nothing keeps
    two trials off one GPU but that each has its nodes to itself."""

    def __init__(self, nodes_needed: int, progress: Progress) -> None:
        self._job, self._progress = for_srun(os.environ), progress
        number = self._job["SLURM_JOB_ID"]
        asked = commands.ask(["squeue", f"--jobs={number}", "--states=RUNNING", "-h", "-o", "%N"])
        if not (asked.ok and asked.output.strip()):
            raise UsageError(
                f"SLURM_JOB_ID names job {number}, which is not running.", "Unset that variable."
            )
        self._nodes = commands.list_nodes(f"--nodes={asked.output.split()[0]}")
        size = count(len(self._nodes), "node")
        if nodes_needed > len(self._nodes):
            raise UsageError(
                f"--nodes is {nodes_needed}, and this allocation has {size}.",
                "Ask for fewer, or set use-allocation = false in the Slurm file.",
            )
        self.description = f"as steps of job {number}, on its {size}"
        self._busy: set[str] = set()
        self._choosing = threading.Lock()

    def check(self, request: Request) -> None:
        """The allocation has its settings already."""

    def name_of(self, pool: Pool) -> str:
        return "the allocation"

    def nodes(self, pool: Pool) -> list[Listed]:
        return self._nodes

    def gpus_of(self, node: Node, listed: Sequence[Listed]) -> int:
        return len(node.host.gpus)

    def run(self, request: Request, among: Collection[str], directory: Path) -> Answer:
        if len(among) < request.nodes:
            raise NoSuchNodesError("the allocation has too few of the kind")
        with self._holding(request.nodes, among) as names:
            steps = Steps(self._job, names)
            argv = [*steps.srun(1), f"--job-name={job_name(directory)}", "--chdir=/"]
            argv += orders.agent_command("lead", directory, *names)
            # Through a file: srun would end its step if a killed run's pipe broke.
            argv = ["sh", "-c", 'exec "$@" >"$0" 2>&1', str(directory / orders.AGENT_LOG), *argv]
            srun = Command(argv, _YEAR, None, steps.variables, True, tidies=True, outlives=True)
            with cancelled_if_left(directory, self._progress):
                _wait_for(srun)
        if answer := orders.read(directory / orders.ANSWER, Answer):
            return answer
        raise LostJobError(f"The step on {names[0]} ended with no result{last_words(directory)}.")

    @contextmanager
    def _holding(self, number: int, among: Collection[str]) -> Iterator[list[str]]:
        while not (names := self._take(number, among)):
            pause(_POLL_SECONDS)
        try:
            yield names
        finally:
            with self._choosing:
                self._busy -= set(names)

    def _take(self, number: int, among: Collection[str]) -> list[str]:
        with self._choosing:
            free = [name for name in among if name not in self._busy]
            taken = free[:number] if len(free) >= number else []
            self._busy |= set(taken)
        return taken


def _wait_for(srun: Command) -> None:
    """An interruption leaves srun alone, so that the agent has time to end the work."""
    waiter = threading.Thread(target=run, args=[srun], daemon=True)
    waiter.start()
    while waiter.is_alive():
        pause(_POLL_SECONDS)
