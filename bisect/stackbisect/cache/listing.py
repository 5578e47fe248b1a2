"""The record of an entry's files, against which damage is noticed."""

import json
import os
import re
import stat
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stackbisect.cache.files import files_in, marker_of, write_atomically

BYTECODE = re.compile(r"(^|/)__pycache__/[^/]+\.pyc$")
_SMALL_BYTES, _SMALL_FILES = 128 << 20, 3000
_READ_AT_ONCE = 1 << 20
_MODE = 0o170000 | stat.S_IXUSR  # The type of the file, and whether it can be run.


class _File(NamedTuple):
    size: int
    nanoseconds: int
    mode: int
    checksum: int | None


class Listing:
    """A small entry's files have checksums. A large one's are known by their size and time."""

    def __init__(self, entry: Path, files: dict[str, _File] | None = None) -> None:
        self._entry, self._files = entry, files or {}
        self.is_stale = False

    @classmethod
    def read(cls, entry: Path) -> "Listing | None":
        """None for an entry from before listings were kept. Raises ValueError for a broken one."""
        if not (text := marker_of(entry).read_bytes()):
            return None
        try:
            return cls(entry, {name: _File(*it) for name, it in json.loads(text)["files"].items()})
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError(error) from error

    def write(self) -> None:
        write_atomically(marker_of(self._entry), json.dumps({"files": self._files}))
        self.is_stale = False

    @property
    def is_small(self) -> bool:
        return _is_small([file.size for file in self._files.values()])

    def add(self, only: re.Pattern[str] | None = None) -> int:
        """List the files that are new, and return their size. Those that a pattern picks always
        get checksums: git touches the objects that it writes a second time."""
        new = {
            name: status
            for name, status in files_in(self._entry)
            if name not in self._files and (only is None or only.search(name))
        }
        summed = only is not None or _is_small([status.st_size for status in new.values()])
        for name, status in new.items():
            checksum = self._checksum(name, status) if summed or _is_link(status) else None
            self._files[name] = _File(*_facts(status), checksum)
        self.is_stale |= bool(new)
        return sum(status.st_size for status in new.values())

    def damage(self, thoroughly: bool) -> str | None:
        """What is wrong, if anything. Only files with another time are read, unless `thoroughly`.

        Files that were added do not count, and bytecode that differs is just removed.
        """
        top, retimed, unsummed = f"{self._entry}/", [], 0
        for name, file in list(self._files.items()):
            try:
                status = os.lstat(top + name)
            except (FileNotFoundError, NotADirectoryError):
                problem: str | None = "is missing"
            else:
                problem = self._difference(name, file, status, thoroughly)
            if problem and BYTECODE.search(name):
                self._drop(name)
            elif problem:
                return f"{name} {problem}"
            elif file.checksum is None:
                unsummed += 1
                if status.st_mtime_ns // 10**9 != file.nanoseconds // 10**9:  # tar keeps seconds.
                    retimed.append(name)
        return self._judge_times(retimed, unsummed)

    def _difference(
        self, name: str, file: _File, status: os.stat_result, thoroughly: bool
    ) -> str | None:
        size, nanoseconds, mode = _facts(status)
        if size != file.size:
            return f"has {size} bytes, not {file.size}"
        if mode not in (file.mode, file.mode | stat.S_IXUSR):
            return "is no longer the same kind of file"
        if file.checksum is not None and (thoroughly or nanoseconds != file.nanoseconds):
            if self._checksum(name, status) != file.checksum:
                return "was altered"
            self._retime(name, nanoseconds)
        return None

    def _judge_times(self, retimed: list[str], unsummed: int) -> str | None:
        """When most times have moved, the cache was copied."""
        altered = [name for name in retimed if not BYTECODE.search(name)]
        if altered and (len(retimed) <= unsummed / 2 or len(retimed) == 1):
            return f"{altered[0]} was altered"
        for name in retimed:
            if BYTECODE.search(name):
                self._drop(name)
            else:
                self._retime(name, (self._entry / name).lstat().st_mtime_ns)
        return None

    def _retime(self, name: str, nanoseconds: int) -> None:
        self.is_stale |= nanoseconds != self._files[name].nanoseconds
        self._files[name] = self._files[name]._replace(nanoseconds=nanoseconds)

    def _drop(self, name: str) -> None:
        with suppress(OSError):
            (self._entry / name).unlink()
        del self._files[name]
        self.is_stale = True

    def _checksum(self, name: str, status: os.stat_result) -> int | None:
        path, checksum = self._entry / name, 0
        try:
            if _is_link(status):
                return zlib.crc32(os.fsencode(path.readlink()))
            if not stat.S_ISREG(status.st_mode):
                return None
            with path.open("rb", buffering=0) as file:
                while block := file.read(_READ_AT_ONCE):
                    checksum = zlib.crc32(block, checksum)
        except OSError:
            return None
        return checksum


def _facts(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_mode & _MODE


def _is_link(status: os.stat_result) -> bool:
    return stat.S_ISLNK(status.st_mode)


def _is_small(sizes: list[int]) -> bool:
    return len(sizes) <= _SMALL_FILES and sum(sizes) <= _SMALL_BYTES
