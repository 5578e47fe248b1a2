"""Keeps a launch's directories the same on all nodes, in place of a shared file system.

Each file has one writer, and its node sends what changes. A file that signals something never
arrives before the files that were written ahead of it.
"""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

_GROWING = (
    ".events",
    ".steps",
    ".stack",
    ".log",
)  # Only appended to, and only the lead reads them.
_CHUNK_BYTES = 1 << 18


def is_for_all(name: str) -> bool:
    """Returns whether other nodes than the lead may read the file."""
    return not name.endswith(_GROWING)


class Mirror:
    """Sends this node's files under `root` with `send`, and writes those of the other nodes."""

    def __init__(self, root: str, send: Callable[..., None]) -> None:
        self._root, self._send = Path(root), send
        self._sent: dict[str, tuple[int, int]] = {}
        self._theirs: set[str] = set()

    def push(self, folders: Sequence[str]) -> bool:
        """Sends what has changed in these folders of the root, and returns whether anything had."""
        earlier = dict(self._changes(folders))
        if not earlier:
            return False
        data = {name: it for name, it in self._changes(folders) if not _is_signal(name, it[0])}
        signals = {name: it for name, it in earlier.items() if _is_signal(name, it[0])}
        for name, stamp in (*data.items(), *(it for it in signals.items() if it[0] not in data)):
            with suppress(FileNotFoundError):
                self._send_file(name, stamp)
        return True

    def accept(self, message: dict[str, Any], payload: bytes) -> None:
        name = message["file"]
        if name in self._sent:  # Each node has made its own, as of a lock.
            return
        self._theirs.add(name)
        file = self._root / name
        file.parent.mkdir(parents=True, exist_ok=True)
        written = file.with_name(f"{file.name}.mirrored.partial") if is_for_all(name) else file
        with written.open("ab" if message["at"] else "wb") as stream:
            stream.write(payload)
        if message["last"] and written != file:
            written.replace(file)

    def _send_file(self, name: str, stamp: tuple[int, int]) -> None:
        size, at = stamp[0], 0
        if not is_for_all(name) and name in self._sent and self._sent[name][0] <= size:
            at = self._sent[name][0]
        with (self._root / name).open("rb") as file:
            file.seek(at)
            self._sent[name], last = stamp, False
            while not last:
                chunk = file.read(min(_CHUNK_BYTES, size - at))
                last = not chunk or at + len(chunk) == size
                self._send(chunk, file=name, at=at, last=last)
                at += len(chunk)

    def _changes(self, folders: Sequence[str]) -> Iterator[tuple[str, tuple[int, int]]]:
        """Yields the name, size and time of each of this node's files that has changed."""
        for folder in folders:
            with suppress(FileNotFoundError), os.scandir(self._root / folder) as entries:
                for entry in entries:
                    name = f"{folder}/{entry.name}"
                    if name in self._theirs or name.endswith((".partial", "__pycache__")):
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        yield from self._changes([name])
                    elif entry.is_file(follow_symlinks=False):
                        with suppress(FileNotFoundError):
                            stamp = entry.stat().st_size, entry.stat().st_mtime_ns
                            if stamp != self._sent.get(name):
                                yield name, stamp


def _is_signal(name: str, size: int) -> bool:
    return name.endswith(".events") or not size
