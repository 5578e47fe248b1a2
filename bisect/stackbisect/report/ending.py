"""Why a run has no answer."""

from stackbisect.record.events import RunStopped
from stackbisect.record.journal import Journal

_UNEXPLAINED = "It was killed, or is still running."


def why_stopped(journal: Journal, finished: bool) -> str | None:
    """None only for a run that did all its work. A kill leaves no word in the journal."""
    reasons = " ".join(stop.reason for stop in journal.read(RunStopped))
    return reasons or (None if finished else _UNEXPLAINED)
