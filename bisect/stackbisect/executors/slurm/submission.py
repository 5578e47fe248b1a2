"""Submits a job and waits for its end: through the queue with sbatch, or as a step of the
allocation that stackbisect was started in.
"""

import os
import re
import shlex
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from stackbisect.config.slurm import Pool, Request
from stackbisect.executors.messages import read
from stackbisect.executors.retries import LostJobError
from stackbisect.executors.slurm import commands
from stackbisect.executors.slurm.commands import ListedNode, QueuedJob, Steps, cancel, error_message
from stackbisect.executors.slurm.jobs import AGENT_LOG, RESULT, JobResult, agent_command
from stackbisect.model.errors import ExitCode, InfraError, UsageError
from stackbisect.model.progress import Progress
from stackbisect.model.wording import count, duration
from stackbisect.suite.launch.launchers import for_srun
from stackbisect.system.host import Node
from stackbisect.system.leftovers import MARK
from stackbisect.system.process import Command, pause, run
from stackbisect.system.redaction import shortened


class NoSuchNodesError(InfraError):
    """Slurm has no nodes of the kind that a job needs."""

    def __init__(self, why: str) -> None:
        super().__init__(f"Slurm has no nodes for the job: {why}.", "See docs/clusters.md.")
        self.why = why


def raise_if_spoiled(result: JobResult) -> None:
    """Raises what went wrong on a job's nodes, if anything did."""
    if result.why_lost:
        raise LostJobError(f"Slurm job {result.job} {result.why_lost.rstrip('.')}.")
    if error := result.error:
        if error.exit_code is ExitCode.INFRASTRUCTURE:  # Another job may fare better.
            raise LostJobError(error.cause, error.remedy)
        raise error.as_exception()


class Submitter(Protocol):
    """A way to start jobs: the `Queue`, or an `Allocation`."""

    @property
    def description(self) -> str:
        """The words that follow "probes run" in a message."""

    def check(self, request: Request) -> None:
        """Raises UsageError for what Slurm does not know, or could never grant."""

    def name_of(self, pool: Pool) -> str:
        """Returns what messages call the pool's nodes."""

    def nodes(self, pool: Pool) -> list[ListedNode]:
        """Lists the nodes that a job in the pool may get."""

    def gpus_of(self, node: Node, listed: Sequence[ListedNode]) -> int:
        """Returns the number of GPUs that a job can have on the node."""

    def run(
        self, request: Request, among: Collection[str], directory: Path, pinned: bool = False
    ) -> JobResult:
        """Runs the job in `directory` on nodes from `among`, and waits for its result.

        A job that is `pinned` could do with others, so it is lost if those are not to be had.
        """


def job_name(directory: Path) -> str:
    return f"stackbisect-{directory.name}"


@contextmanager
def _cancelled_on_error(directory: Path, progress: Progress) -> Iterator[None]:
    try:
        yield
    except BaseException:
        cancel_job(directory, progress)
        raise


def cancel_job(directory: Path, progress: Progress) -> None:
    if not cancel(name := job_name(directory)):
        progress.say(f"warning: Slurm does not answer. Later, run: scancel --name={name}")


def _last_agent_line(directory: Path) -> str:
    """Returns the agent's last line after a colon, to end a message with, if it printed any."""
    log = directory / AGENT_LOG
    lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
    return f": {shortened(lines[-1], 300).rstrip('.')}" if lines else ""


_POLL_SECONDS = 0.05
_YEAR = 365 * 24 * 3600  # No limit here: the agent and Slurm enforce their own.


class Allocation:
    """Runs jobs as steps of the allocation that stackbisect was started in.

    Steps must overlap, since the one that runs stackbisect may hold every resource. Slurm then
    does not keep two trials off one GPU, so each trial gets its nodes to itself.
    """

    def __init__(self, nodes_needed: int, progress: Progress) -> None:
        self._job, self._progress = for_srun(os.environ), progress
        number = self._job["SLURM_JOB_ID"]
        asked = commands.run_slurm(
            ["squeue", f"--jobs={number}", "--states=RUNNING", "-h", "-o", "%N"]
        )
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
        """Accepts any request, since the allocation's settings are already fixed."""

    def name_of(self, pool: Pool) -> str:
        return "the allocation"

    def nodes(self, pool: Pool) -> list[ListedNode]:
        return self._nodes

    def gpus_of(self, node: Node, listed: Sequence[ListedNode]) -> int:
        return len(node.host.gpus)

    def run(
        self, request: Request, among: Collection[str], directory: Path, pinned: bool = False
    ) -> JobResult:
        if len(among) < request.nodes:
            raise NoSuchNodesError("the allocation has too few of the kind")
        with self._holding(request.nodes, among) as names:
            steps = Steps(self._job, names)
            argv = [*steps.srun(1), f"--job-name={job_name(directory)}", "--chdir=/"]
            argv += agent_command("lead", directory, *names)
            # Through a file: srun would end its step if a killed run's pipe broke.
            argv = ["sh", "-c", 'exec "$@" >"$0" 2>&1', str(directory / AGENT_LOG), *argv]
            srun = Command(argv, _YEAR, None, steps.variables, True, tidies=True, outlives=True)
            with _cancelled_on_error(directory, self._progress):
                _wait_for(srun)
        if result := read(directory / RESULT, JobResult):
            return result
        raise LostJobError(
            f"The step on {names[0]} ended with no result{_last_agent_line(directory)}."
        )

    @contextmanager
    def _holding(self, number: int, among: Collection[str]) -> Iterator[list[str]]:
        """Waits until `number` of the nodes are free, and reserves them for the block."""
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
    """Runs srun to its end. An interruption leaves it alive, so the agent can end its command."""
    waiter = threading.Thread(target=run, args=[srun], daemon=True)
    waiter.start()
    while waiter.is_alive():
        pause(_POLL_SECONDS)


_QUEUE_FULL = re.compile(r"(?i)MaxSubmit|GrpSubmit|temporarily un|partition not available")
_UNREACHABLE = re.compile(r"(?i)timed out|unable to contact|zero bytes|no result after")
_UNKNOWN_SETTING = re.compile(
    r"(?i)invalid (partition|account|qos|feature|generic|--)|unrecognized option|is ambiguous"
)
_NO_NODES = re.compile(r"(?i)node configuration is not available|node count spec|more processors")
_NEVER_STARTS = ("PartitionConfig", "PartitionNodeLimit", "BadConstraints")
_NODES_ARE_OUT = re.compile(r"ReqNodeNotAvail|NodeDown|DOWN, DRAINED")
_OVER_A_LIMIT = re.compile(r"(?i)time limit is invalid|partition configuration not available")
_ENDINGS = {
    "CANCELLED": "was cancelled",
    "PREEMPTED": "was pre-empted",
    "NODE_FAIL": "lost a node",
    "BOOT_FAIL": "lost a node",
    "TIMEOUT": "reached its time limit",
    "OUT_OF_MEMORY": "ran out of memory",
}
_REMEDIES = {
    "TIMEOUT": "Raise `time` in the Slurm file, or lower --timeout.",
    "OUT_OF_MEMORY": "Raise `mem` in the Slurm file.",
    "FAILED": "The nodes must see the cache and stackbisect's Python at this machine's paths.",
}
_QUIET_SECONDS = 20  # A shorter wait is not worth a line.
_LONGEST_SILENCE = 900  # Jobs run on while the controller restarts.
_LONGEST_COMPLETING = 120
_LONGEST_WAIT_FOR_HOME = 1800
_LISTING_SECONDS = 60


class Queue:
    """Submits jobs with sbatch, and gives up on one that waits longer than `queue_seconds`."""

    description = "in the queue"

    def __init__(self, queue_seconds: float, progress: Progress) -> None:
        self._queue_seconds, self._progress = queue_seconds, progress
        self._listed: dict[str | None, tuple[float, list[ListedNode]]] = {}

    def check(self, request: Request) -> None:
        tried = commands.run_slurm(["sbatch", "--test-only", *request.options, "--wrap=true"])
        too_much = _NO_NODES.search(tried.output) or _OVER_A_LIMIT.search(tried.output)
        all_up = all(node.up for node in self.nodes(request.pool))  # Or the lack may pass.
        if not tried.ok and (_UNKNOWN_SETTING.search(tried.output) or (too_much and all_up)):
            raise _refusal(error_message(tried), request)

    def name_of(self, pool: Pool) -> str:
        return f"the partition {pool.partition}" if pool.partition else "the default partition"

    def nodes(self, pool: Pool) -> list[ListedNode]:
        until, listed = self._listed.get(pool.partition, (0, []))
        if time.monotonic() > until:
            try:
                listed = commands.list_nodes(pool.partition and f"--partition={pool.partition}")
            except InfraError:
                if not until:
                    raise
            self._listed[pool.partition] = (time.monotonic() + _LISTING_SECONDS, listed)
        return listed

    def gpus_of(self, node: Node, listed: Sequence[ListedNode]) -> int:
        return next((it.gpus for it in listed if it.name == node.name), len(node.host.gpus))

    def run(
        self, request: Request, among: Collection[str], directory: Path, pinned: bool = False
    ) -> JobResult:
        with _cancelled_on_error(directory, self._progress):
            self._submit(request, among, directory, pinned)
        return self.wait_for(directory, pinned)

    def wait_for(self, directory: Path, pinned: bool = False) -> JobResult:
        """Waits for a submitted job's result. Raises LostJobError if it ends without one."""
        monitor = _JobMonitor(job_name(directory), self._queue_seconds, self._progress, pinned)
        with _cancelled_on_error(directory, self._progress):
            while True:
                ended = monitor.has_ended()
                if result := read(directory / RESULT, JobResult):
                    return result
                if ended:
                    raise _lost_job_error(monitor.seen, directory)
                pause(min(1, 0.05 + monitor.seconds / 100))

    def _submit(
        self, request: Request, among: Collection[str], directory: Path, pinned: bool
    ) -> None:
        others = sorted({it.name for it in self.nodes(request.pool)}.difference(among))
        agent = shlex.join(agent_command("lead", directory))
        script = f"exec {agent} >{shlex.quote(str(directory / AGENT_LOG))} 2>&1"
        # A job that started on this very machine would otherwise be ended with sbatch.
        argv = ["env", f"--unset={MARK}", "sbatch", *request.options]
        argv += [f"--exclude={','.join(others)}"] * bool(others)
        argv += [f"--job-name={job_name(directory)}", "--no-requeue", "--export=ALL", "--chdir=/"]
        argv += ["--output=/dev/null", "--error=/dev/null", f"--wrap={script}"]
        started, waited = time.monotonic(), 0.0
        while not (sent := commands.run_slurm(argv)).ok:
            why = error_message(sent)
            if (has_no_nodes := _NO_NODES.search(sent.output)) and not pinned:
                raise NoSuchNodesError(why)
            if has_no_nodes or _UNREACHABLE.search(sent.last_lines()):
                raise LostJobError(f"Slurm did not take the job: {why}.")
            if not _QUEUE_FULL.search(sent.output):
                raise _refusal(why, request)
            if not waited:
                self._progress.say(f"the queue takes no more jobs ({why}); waiting for room")
            if (waited := time.monotonic() - started) > self._queue_seconds:
                raise _waited_too_long(f"The queue had no room for {duration(waited)}: {why}.")
            pause(min(60, 1 + waited / 4))


class _JobMonitor:
    """Polls a job's state, less and less often, since one controller serves the whole cluster."""

    def __init__(self, name: str, queue_seconds: float, progress: Progress, pinned: bool) -> None:
        self._pinned = pinned
        self._name, self._queue_seconds, self._progress = name, queue_seconds, progress
        self._started = time.monotonic()
        self._next_poll, self._last_alive, self._last_heard = 1.0, 0.0, 0.0
        self._announced = False
        self.seen: QueuedJob | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def has_ended(self) -> bool:
        if self.seconds < self._next_poll:
            return False
        self._next_poll = self.seconds + min(30, 1 + self.seconds / 10)
        try:
            found = commands.find_job(self._name)
        except InfraError:
            if self.seconds - self._last_heard > _LONGEST_SILENCE:
                raise
            return False
        self.seen, self._last_heard = found or self.seen, self.seconds
        if found and found.is_active:
            self._last_alive = self.seconds
            if found.state == "PENDING":
                self._check_pending(found)
            return False
        # Its processes may still write to the checkout that the next job gets.
        dying = found is not None and found.state == "COMPLETING"
        return not dying or self.seconds - self._last_alive > _LONGEST_COMPLETING

    def _check_pending(self, job: QueuedJob) -> None:
        """Raises an error if a pending job will never start, or has waited too long."""
        is_late = self.seconds > min(_LONGEST_WAIT_FOR_HOME, self._queue_seconds)
        if self._pinned and (is_late or _NODES_ARE_OUT.search(job.reason)):
            raise LostJobError(f"Slurm job {job.job} did not get its nodes: {job.reason}.")
        if job.reason in _NEVER_STARTS:
            raise NoSuchNodesError(job.reason)
        if job.reason == "PartitionTimeLimit":
            raise _refusal("its time is over the partition's limit")
        if "requeued" in job.reason:
            raise LostJobError(f"Slurm job {job.job} could not be started: {job.reason}.")
        if self.seconds > self._queue_seconds:
            waited = duration(self.seconds)
            raise _waited_too_long(f"Slurm job {job.job} did not start in {waited}: {job.reason}.")
        if self.seconds > _QUIET_SECONDS and not self._announced:
            self._progress.say(f"Slurm job {job.job} is waiting: {job.reason}")
            self._announced = True


def _lost_job_error(job: QueuedJob | None, directory: Path) -> LostJobError:
    if job is None:
        return LostJobError(f"Slurm no longer knows the job{_last_agent_line(directory)}.")
    ending = _ENDINGS.get(job.state) or f"ended with no result{_last_agent_line(directory)}"
    cause = f"Slurm job {job.job} {ending}."
    return LostJobError(cause, *filter(None, [_REMEDIES.get(job.state)]))


def _refusal(why: str, request: Request | None = None) -> UsageError:
    job = f"a job with {' '.join(request.options)}" if request else "the job"
    return UsageError(f"Slurm refuses {job}: {why}.", "Correct --nodes or the Slurm file.")


def _waited_too_long(cause: str) -> InfraError:
    return InfraError(cause, "Raise `queue-seconds` in the Slurm file, and resume the run.")
