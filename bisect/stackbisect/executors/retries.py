"""A lost job is run again, so that a cluster's mishap is never a revision's verdict."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from stackbisect.model.errors import InfraError
from stackbisect.model.progress import Progress
from stackbisect.system.process import pause

Result = TypeVar("Result")


class LostJobError(InfraError):
    """A job ended without a usable result. Submitting it again may help.

    `nodes` are those at fault, if that is known.
    """

    def __init__(
        self,
        cause: str,
        remedy: str = "`stackbisect resume` tries it again.",
        nodes: Sequence[str] = (),
    ) -> None:
        super().__init__(cause, remedy)
        self.nodes = tuple(nodes)


def retrying(
    attempt: Callable[[], Result], retries: int, progress: Progress, log: Path | None
) -> Result:
    """Calls `attempt`, and again after each lost job, up to `retries` times."""
    for number in range(retries):
        try:
            return attempt()
        except LostJobError as error:
            line = f"infra: {error.cause.rstrip('.')}; trying again"
            progress.say(line)
            if log:
                with log.open("a", encoding="utf-8", errors="replace") as file:
                    file.write(f"{line}\n")
            pause(min(60, number**3))
    return attempt()
