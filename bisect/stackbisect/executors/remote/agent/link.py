"""A TCP connection between the lead and another node of the task.

Nodes talk to each other directly, so that ranks go on while stackbisect is cut off. Each message is
signed with the task's key, since it can start a program.
"""

from __future__ import annotations

import hmac
import itertools
import json
import socket
import struct
import threading
import time
from contextlib import suppress
from typing import Any, Callable, Iterator

from .spec import LostError, Spec

_HEADER = struct.Struct("!II32s")
_LARGEST_PART = 8 << 20
_BEAT_SECONDS = 1
_LONGEST_SILENCE = 60
SECONDS_TO_GREET = 5


class Link:
    """`peer` is the other node's name. `silence` is the longest that it has gone unheard."""

    def __init__(self, connection: socket.socket, spec: Spec, peer: str = "") -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(SECONDS_TO_GREET)
        self.peer, self.silence = peer, 0.0
        self.own_address, self.peer_address = (
            connection.getsockname()[0],
            connection.getpeername()[0],
        )
        self._connection, self._spec = connection, spec
        self._sending, self._closed = threading.Lock(), threading.Event()
        # The numbers keep a message from being repeated, or sent back to its sender.
        self._sent = itertools.count(int(not spec.index), 2)
        self._received = itertools.count(int(bool(spec.index)), 2)

    def send(self, payload: bytes = b"", **message: Any) -> None:
        """Sends a message. A failure is left for the reader to notice."""
        text = json.dumps(message).encode()
        with self._sending, suppress(OSError):
            signature = self._sign(next(self._sent), text + payload)
            self._connection.sendall(
                _HEADER.pack(len(text), len(payload), signature) + text + payload
            )

    def receive(self) -> tuple[dict[str, Any], bytes]:
        length, size, signature = _HEADER.unpack(self._read(_HEADER.size))
        if max(length, size) > _LARGEST_PART:
            raise ConnectionError("a message is too long")
        body = self._read(length + size)
        if not hmac.compare_digest(signature, self._sign(next(self._received), body)):
            raise ConnectionError("a message is not signed with the task's key")
        return json.loads(body[:length]), body[length:]

    def keep_alive(self) -> None:
        """Ends the greeting: from now on each side shows the other that it lives."""
        self._connection.settimeout(_LONGEST_SILENCE)
        in_background(self._beat)

    def messages(self) -> Iterator[tuple[dict[str, Any], bytes]]:
        """Yields what the peer sends. Raises LostError."""
        try:
            while True:
                yield self.receive()
        except OSError as error:
            self._closed.set()
            raise LostError(f"lost its connection to {self.peer} ({error})", self.peer) from None

    def close(self) -> None:
        """Lets what was sent arrive. To exit with unread input would reset the connection."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)
        self._closed.wait(SECONDS_TO_GREET)

    def _beat(self) -> None:
        while True:
            time.sleep(_BEAT_SECONDS)
            self.send()

    def _sign(self, number: int, body: bytes) -> bytes:
        return hmac.new(self._spec.key.encode(), b"%d " % number + body, "sha256").digest()

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            began = time.monotonic()
            chunk = self._connection.recv(size - len(data))
            if not chunk:
                raise ConnectionError("it was closed")
            self.silence = max(self.silence, time.monotonic() - began)
            data += chunk
        return bytes(data)


def in_background(work: Callable[..., object], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread
