"""Lets a pipe that the user names be looked into, and then read from its beginning."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from stackbisect.model.errors import UsageError

_LOOKED_AT = 32 << 20
_begun: dict[Path, Sequence[io.BufferedReader]] = {}


class _Joined(io.RawIOBase):
    """Reads several streams, one after another."""

    def __init__(self, streams: Sequence[io.BufferedReader]) -> None:
        self._streams = streams

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        return next(filter(None, (it.readinto1(buffer) for it in self._streams)), 0)


@contextmanager
def looking_into(pipe: Path, copy: Path) -> Iterator[None]:
    """Writes the start of the pipe to `copy`. Meanwhile `open_input` still gives all of it."""
    try:
        rest = pipe.open("rb")
    except OSError as error:
        raise UsageError(f"{pipe} cannot be read: {error.strerror}.", "Check the path.") from error
    with rest:
        copy.write_bytes(rest.read(_LOOKED_AT))
        with copy.open("rb") as start:
            _begun[pipe] = start, rest
            try:
                yield
            finally:
                del _begun[pipe]


def open_input(path: Path) -> io.BufferedReader:
    """Opens a file, or a pipe that is being looked into."""
    return io.BufferedReader(_Joined(_begun[path])) if path in _begun else path.open("rb")
