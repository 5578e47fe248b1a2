"""Runs a short script on a node, with bytes going to it or coming from it."""

import io
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, TypeVar

from stackbisect.executors.remote.cluster import Channel, Machine, NodeLostError
from stackbisect.system.process import raise_if_cancelled

Result = TypeVar("Result")

RECEIVE = """
receive() {
    while read -r size; do
        [ "$size" != 0 ] || return 0
        dd bs="$size" count=1 iflag=fullblock 2>/dev/null || return 1
    done
    return 1
}
"""
"""A shell function that prints what `framed` has sent, and fails if that is cut short."""
_FRAME = 1 << 22
_STALL_SECONDS = 900
_NO_ROOM = ("No space left on device", "Disk quota exceeded")


class NodeFullError(NodeLostError):
    """A node's disk has no room for a launch's files."""


def framed(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Yields the pieces in frames that say their size, since a script may see no end of input."""
    held = bytearray()
    for piece in pieces:
        held += piece
        if len(held) >= _FRAME:
            yield b"%d\n%s" % (len(held), held)
            held.clear()
    yield b"%d\n%s0\n" % (len(held), held) if held else b"0\n"


def ask(machine: Machine, doing: str, script: str, sent: Iterable[bytes] = ()) -> bytes:
    """Sends bytes to a script, and then returns what it prints."""
    with answering(machine, doing, script, sent) as answer:
        return answer.read()


@contextmanager
def answering(
    machine: Machine, doing: str, script: str, sent: Iterable[bytes] = ()
) -> Iterator[IO[bytes]]:
    """Sends bytes to a script, and yields its output. Raises NodeLostError if the script fails."""
    with machine.shell(script) as channel:
        stream = _Stream(machine.name, doing, channel.stream)
        with suppress(ConnectionError):  # The script has ended, and its status says why.
            for piece in sent:
                stream.send(piece)
        answer = io.BufferedReader(stream, 1 << 20)
        try:
            yield answer
            answer.read()
        except Exception:
            if stream.has_ended:  # The reader may only have seen the effect of a failure.
                _raise_if_failed(machine, doing, channel)
            raise
        _raise_if_failed(machine, doing, channel)


def _raise_if_failed(machine: Machine, doing: str, channel: Channel) -> None:
    status, errors = channel.wait(60)
    if not status:
        return
    if any(it in errors for it in _NO_ROOM):
        raise NodeFullError(
            f"The disk of {machine.name} is full, so {doing} failed.",
            "Free some space there, or keep the copies on a larger disk.",
            [machine.name],
        )
    why = " ".join(errors.strip().splitlines()[-3:]) or f"status {status}"
    raise NodeLostError(
        f"On {machine.name}, {doing} failed: {why.rstrip('.')}.",
        "A node needs a directory that it can write to and run programs from, and the usual "
        "utilities, such as tar, dd and find.",
        [machine.name],
    )


class _Stream(io.RawIOBase):
    """A socket that heeds Ctrl-C, and gives up on a node that stalls."""

    def __init__(self, node: str, doing: str, connection: socket.socket) -> None:
        self._node, self._doing, self._connection = node, doing, connection
        self.has_ended = False
        connection.settimeout(0.2)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        size = 0
        with suppress(ConnectionError):
            size = self._patiently(lambda: self._connection.recv_into(buffer))
        self.has_ended = not size
        return size

    def send(self, data: bytes) -> None:
        left = memoryview(data)
        while left:
            left = left[self._patiently(lambda: self._connection.send(left)) :]  # noqa: B023

    def _patiently(self, operation: Callable[[], Result]) -> Result:
        give_up = time.monotonic() + _STALL_SECONDS
        while time.monotonic() < give_up:
            raise_if_cancelled()
            with suppress(TimeoutError):
                return operation()
        raise NodeLostError(
            f"On {self._node}, {self._doing} stalled.", "Check its disk.", [self._node]
        )
