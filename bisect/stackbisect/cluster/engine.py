"""What gets a job its nodes: the queue, or an allocation that is there already."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from stackbisect.cluster import orders
from stackbisect.cluster.commands import Listed, cancel
from stackbisect.cluster.orders import Answer
from stackbisect.config.slurm import Pool, Request
from stackbisect.errors import InfraError
from stackbisect.host import Node
from stackbisect.progress import Progress
from stackbisect.redaction import shortened


class LostJobError(InfraError):
    """The job gave no result, and another may."""

    def __init__(self, cause: str, remedy: str = "`stackbisect resume` tries it again.") -> None:
        super().__init__(cause, remedy)


class NoSuchNodesError(InfraError):
    def __init__(self, why: str) -> None:
        super().__init__(f"Slurm has no nodes for the job: {why}.", "See docs/slurm.md.")
        self.why = why


class Engine(Protocol):
    @property
    def description(self) -> str: ...

    def check(self, request: Request) -> None:
        """Raises UsageError for what Slurm does not know, or could never grant."""

    def name_of(self, pool: Pool) -> str: ...

    def nodes(self, pool: Pool) -> list[Listed]: ...

    def gpus_of(self, node: Node, listed: Sequence[Listed]) -> int:
        """How many a job can have there."""

    def run(self, request: Request, among: Collection[str], directory: Path) -> Answer:
        """Has an agent carry out the order in `directory`, on some of those nodes."""


def job_name(directory: Path) -> str:
    return f"stackbisect-{directory.name}"


@contextmanager
def cancelled_if_left(directory: Path, progress: Progress) -> Iterator[None]:
    try:
        yield
    except BaseException:
        cancel_job(directory, progress)
        raise


def cancel_job(directory: Path, progress: Progress) -> None:
    if not cancel(name := job_name(directory)):
        progress.say(f"warning: Slurm does not answer. Later, run: scancel --name={name}")


def last_words(directory: Path) -> str:
    """What the agent printed, as the end of a sentence."""
    log = directory / orders.AGENT_LOG
    lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
    return f": {shortened(lines[-1], 300).rstrip('.')}" if lines else ""
