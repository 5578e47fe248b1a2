"""The agent's side of one connection: it starts or finds a task, and reports on it.

Each message is a line of JSON. The task does not depend on the session, so another can take over.
"""

from __future__ import annotations

import base64
import json
import os
import select
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterator

from . import guard
from .spec import HEARD, MARK, OUTPUT, STOP, Spec, read_state

_POLL_SECONDS = 0.02
_SECONDS_TO_END = 8
_LONGEST_SILENCE = 120
_CHUNK_BYTES = 1 << 18


def main() -> None:
    """Serves one connection. Its first message names the task's directory, and may bring its spec.

    Later ones only show that stackbisect is there, until one says to `clear` the task away.
    """
    messages = _messages()
    first = next(filter(None, messages), None)
    if first is None:
        return
    directory = Path(first["directory"])
    if first["spec"] and not (directory / HEARD).exists():
        (directory / OUTPUT).touch()
        (directory / HEARD).touch()
        guard.detach(directory, Spec(**first["spec"]))
    if _follow(directory, first["offset"], messages):
        _clear(directory)
        _send(cleared=not directory.exists())


def _follow(directory: Path, offset: int, messages: Iterator[dict[str, Any]]) -> bool:
    """Sends the task's output and state. Returns whether it was told to clear the task."""
    sent: dict[str, Any] | None = None
    for message in messages:
        if message.get("clear"):
            return True
        is_alive = guard.is_alive(read_state(directory))
        state = read_state(directory)  # Before the output, which is whole once the task has ended.
        if not (is_alive or state.get("ended")):
            why = "lost its agent" if state else "no longer has the task"
            state = {"ended": True, "lost": why}
        with suppress(OSError), (directory / OUTPUT).open("rb") as output:
            if message:
                os.utime(directory / HEARD)
            output.seek(offset)
            for chunk in iter(lambda: output.read(_CHUNK_BYTES), b""):
                _send(output=base64.b64encode(chunk).decode())
                offset += len(chunk)
        if message or state != sent:
            _send(state=state)
            sent = state
    return False


def _clear(directory: Path) -> None:
    """Has the guard end the task and delete its files, and waits for that."""
    state, give_up = read_state(directory), time.monotonic() + _SECONDS_TO_END
    with suppress(OSError):
        (directory / STOP).touch()
    while guard.is_alive(state) and directory.exists() and time.monotonic() < give_up:
        time.sleep(_POLL_SECONDS)
    if not guard.is_alive(state):
        shutil.rmtree(directory, ignore_errors=True)


def _messages() -> Iterator[dict[str, Any]]:
    """Yields each message, and an empty one now and then, until the connection ends or is mute."""
    pending, heard = b"", time.monotonic()
    while time.monotonic() - heard < _LONGEST_SILENCE:
        if select.select([0], [], [], _POLL_SECONDS)[0]:
            chunk = os.read(0, 1 << 16)
            if not chunk:
                return
            pending, heard = pending + chunk, time.monotonic()
        *lines, pending = pending.split(b"\n")
        yield from map(json.loads, lines or [b"{}"])


def _send(**message: Any) -> None:
    sys.stdout.write(f"\n{MARK}{json.dumps(message)}\n")
    sys.stdout.flush()
