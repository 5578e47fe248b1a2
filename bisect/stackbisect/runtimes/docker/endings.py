"""Tells a task that ended by itself from one that Docker ended.

A daemon that restarts signals its containers, whose exit codes then look like a crash or, if they
handle the signal, like a pass. Only its events show the difference.
"""

import time
from contextlib import suppress

from stackbisect.runtimes.docker.daemon import FAILURES, Daemon
from stackbisect.runtimes.docker.streams import DeadlineError, follow

_SECONDS_FOR_AN_EVENT = 10


def ended_by_itself(daemon: Daemon, name: str) -> bool:
    """A daemon keeps its latest events in memory, so a new one knows of no such ending."""
    wanted = {"container": name, "event": ["kill", "die"]}
    deadline = time.monotonic() + _SECONDS_FOR_AN_EVENT
    with suppress(*FAILURES, DeadlineError), daemon.private_connection() as api:
        for event in follow(lambda: api.events(since=1, filters=wanted, decode=True), deadline):
            return bool(event["Action"] == "die")
    return False
