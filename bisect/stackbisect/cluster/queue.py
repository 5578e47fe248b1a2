"""Submits each job with sbatch, and follows it to its end."""

import re
import shlex
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from stackbisect.cluster import commands, orders
from stackbisect.cluster.commands import Listed, Queued, complaint
from stackbisect.cluster.engine import (
    LostJobError,
    NoSuchNodesError,
    cancelled_if_left,
    job_name,
    last_words,
)
from stackbisect.cluster.orders import Answer
from stackbisect.config.slurm import Pool, Request
from stackbisect.errors import InfraError, UsageError
from stackbisect.host import Node
from stackbisect.leftovers import MARK
from stackbisect.process import pause
from stackbisect.progress import Progress
from stackbisect.wording import duration

_FULL = re.compile(r"(?i)MaxSubmit|GrpSubmit|temporarily un|partition not available")
_UNREACHED = re.compile(r"(?i)timed out|unable to contact|zero bytes|no result after")
_UNKNOWN_SETTING = re.compile(
    r"(?i)invalid (partition|account|qos|feature|generic|--)|unrecognized option|is ambiguous"
)
_NO_NODES = re.compile(r"(?i)node configuration is not available|node count spec|more processors")
_NEVER_STARTS = ("PartitionConfig", "PartitionNodeLimit", "BadConstraints")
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
_LISTING_SECONDS = 60


class Queue:
    description = "in the queue"

    def __init__(self, queue_seconds: float, progress: Progress) -> None:
        self._queue_seconds, self._progress = queue_seconds, progress
        self._listed: dict[str | None, tuple[float, list[Listed]]] = {}

    def check(self, request: Request) -> None:
        tried = commands.ask(["sbatch", "--test-only", *request.options, "--wrap=true"])
        too_much = _NO_NODES.search(tried.output) or _OVER_A_LIMIT.search(tried.output)
        all_up = all(node.up for node in self.nodes(request.pool))  # Or it may be just for now.
        if not tried.ok and (_UNKNOWN_SETTING.search(tried.output) or (too_much and all_up)):
            raise _refusal(complaint(tried), request)

    def name_of(self, pool: Pool) -> str:
        return f"the partition {pool.partition}" if pool.partition else "the default partition"

    def nodes(self, pool: Pool) -> list[Listed]:
        until, listed = self._listed.get(pool.partition, (0, []))
        if time.monotonic() > until:
            try:
                listed = commands.list_nodes(pool.partition and f"--partition={pool.partition}")
            except InfraError:
                if not until:
                    raise
            self._listed[pool.partition] = (time.monotonic() + _LISTING_SECONDS, listed)
        return listed

    def gpus_of(self, node: Node, listed: Sequence[Listed]) -> int:
        return next((it.gpus for it in listed if it.name == node.name), len(node.host.gpus))

    def run(self, request: Request, among: Collection[str], directory: Path) -> Answer:
        with cancelled_if_left(directory, self._progress):
            self._submit(request, among, directory)
        return self.follow(directory)

    def follow(self, directory: Path) -> Answer:
        watch = _Watch(job_name(directory), self._queue_seconds, self._progress)
        with cancelled_if_left(directory, self._progress):
            while True:
                ended = watch.has_ended()
                if answer := orders.read(directory / orders.ANSWER, Answer):
                    return answer
                if ended:
                    raise _loss(watch.seen, directory)
                pause(min(1, 0.05 + watch.seconds / 100))

    def _submit(self, request: Request, among: Collection[str], directory: Path) -> None:
        others = sorted({it.name for it in self.nodes(request.pool)}.difference(among))
        agent = shlex.join(orders.agent_command("lead", directory))
        script = f"exec {agent} >{shlex.quote(str(directory / orders.AGENT_LOG))} 2>&1"
        # A job that started on this very machine would otherwise be ended with sbatch.
        argv = ["env", f"--unset={MARK}", "sbatch", *request.options]
        argv += [f"--exclude={','.join(others)}"] * bool(others)
        argv += [f"--job-name={job_name(directory)}", "--no-requeue", "--export=ALL", "--chdir=/"]
        argv += ["--output=/dev/null", "--error=/dev/null", f"--wrap={script}"]
        started, waited = time.monotonic(), 0.0
        while not (sent := commands.ask(argv)).ok:
            why = complaint(sent)
            if _NO_NODES.search(sent.output):
                raise NoSuchNodesError(why)
            if _UNREACHED.search(sent.last_lines()):
                raise LostJobError(f"Slurm did not take the job: {why}.")
            if not _FULL.search(sent.output):
                raise _refusal(why, request)
            if not waited:
                self._progress.say(f"the queue takes no more jobs ({why}); waiting for room")
            if (waited := time.monotonic() - started) > self._queue_seconds:
                raise _waited_too_long(f"The queue had no room for {duration(waited)}: {why}.")
            pause(min(60, 1 + waited / 4))


class _Watch:
    """Asks the controller less and less often, since it serves the whole cluster."""

    def __init__(self, name: str, queue_seconds: float, progress: Progress) -> None:
        self._name, self._queue_seconds, self._progress = name, queue_seconds, progress
        self._started = time.monotonic()
        self._next_question, self._last_alive, self._last_heard = 1.0, 0.0, 0.0
        self._said = False
        self.seen: Queued | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def has_ended(self) -> bool:
        if self.seconds < self._next_question:
            return False
        self._next_question = self.seconds + min(30, 1 + self.seconds / 10)
        try:
            found = commands.find_job(self._name)
        except InfraError:
            if self.seconds - self._last_heard > _LONGEST_SILENCE:
                raise
            return False
        self.seen, self._last_heard = found or self.seen, self.seconds
        if found and found.goes_on:
            self._last_alive = self.seconds
            if found.state == "PENDING":
                self._keep_waiting(found)
            return False
        # Its processes may still write to the checkout that the next job gets.
        dying = found is not None and found.state == "COMPLETING"
        return not dying or self.seconds - self._last_alive > _LONGEST_COMPLETING

    def _keep_waiting(self, job: Queued) -> None:
        if job.reason in _NEVER_STARTS:
            raise NoSuchNodesError(job.reason)
        if job.reason == "PartitionTimeLimit":
            raise _refusal("its time is over the partition's limit")
        if "requeued" in job.reason:
            raise LostJobError(f"Slurm job {job.job} could not be started: {job.reason}.")
        if self.seconds > self._queue_seconds:
            waited = duration(self.seconds)
            raise _waited_too_long(f"Slurm job {job.job} did not start in {waited}: {job.reason}.")
        if self.seconds > _QUIET_SECONDS and not self._said:
            self._progress.say(f"Slurm job {job.job} is waiting: {job.reason}")
            self._said = True


def _loss(job: Queued | None, directory: Path) -> LostJobError:
    if job is None:
        return LostJobError(f"Slurm no longer knows the job{last_words(directory)}.")
    ending = _ENDINGS.get(job.state) or f"ended with no result{last_words(directory)}"
    cause = f"Slurm job {job.job} {ending}."
    return LostJobError(cause, *filter(None, [_REMEDIES.get(job.state)]))


def _refusal(why: str, request: Request | None = None) -> UsageError:
    job = f"a job with {' '.join(request.options)}" if request else "the job"
    return UsageError(f"Slurm refuses {job}: {why}.", "Correct --nodes or the Slurm file.")


def _waited_too_long(cause: str) -> InfraError:
    return InfraError(cause, "Raise `queue-seconds` in the Slurm file, and resume the run.")
