"""Reads the daemon's streams, which can block for ever, under a deadline."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, Full, Queue
from typing import TypeVar

from stackbisect.process import raise_if_cancelled

T = TypeVar("T")
_POLL_SECONDS = 0.1


class DeadlineError(Exception):
    pass


@dataclass(frozen=True)
class _End:
    error: Exception | None = None


def follow(open_stream: Callable[[], Iterable[T]], deadline: float) -> Iterator[T]:
    """The stream's items, until it ends, the run is cancelled or `time.monotonic()` is past.

    A thread does the reading. It ends when the caller cuts the connection.
    """
    queue: Queue[T | _End] = Queue(maxsize=256)
    abandoned = threading.Event()
    threading.Thread(target=_read, args=(open_stream, queue, abandoned), daemon=True).start()
    try:
        while not isinstance(item := _take(queue, deadline), _End):
            yield item
    finally:
        abandoned.set()
    if item.error:
        raise item.error


def _take(queue: Queue[T | _End], deadline: float) -> T | _End:
    while time.monotonic() < deadline:
        raise_if_cancelled()
        with suppress(Empty):
            return queue.get(timeout=_POLL_SECONDS)
    raise DeadlineError


def _read(
    open_stream: Callable[[], Iterable[T]], queue: Queue[T | _End], abandoned: threading.Event
) -> None:
    def hand_over(item: T | _End) -> bool:
        while not abandoned.is_set():
            with suppress(Full):
                queue.put(item, timeout=_POLL_SECONDS)
                return True
        return False

    try:
        if all(map(hand_over, open_stream())):
            hand_over(_End())
    except Exception as error:
        hand_over(_End(error))
