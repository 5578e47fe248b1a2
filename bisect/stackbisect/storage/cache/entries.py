"""Fills the entries of the cache, finds them, and checks them for damage.

Each entry has a listing of its files to be checked against. An entry that is handed out is whole,
and stays until the command ends.
"""

import json
import os
import re
import stat
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from stackbisect.model.errors import InfraError
from stackbisect.storage.cache import holds
from stackbisect.storage.cache.files import (
    cache_root,
    files_in,
    finish_removals,
    locked,
    marker_of,
    remove_tree,
    short_name,
    write_atomically,
)
from stackbisect.storage.cache.usage import ENTRY_KINDS, Trimmer, size_limit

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
    """The files of an entry, each with its size, time and mode, and a checksum if it is small."""

    def __init__(self, entry: Path, files: dict[str, _File] | None = None) -> None:
        self._entry, self._files = entry, files or {}
        self.is_stale = False

    @classmethod
    def read(cls, entry: Path) -> Self:
        """Reads the listing from the entry's marker. Raises ValueError if it is broken or empty."""
        text = marker_of(entry).read_bytes()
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
        """Adds the entry's new files, or `only` those that match, and returns their size.

        Those that a pattern picks always get checksums, since git touches an object that it writes
        a second time.
        """
        new = {
            name: status
            for name, status in files_in(self._entry)
            if name not in self._files and (only is None or only.search(name))
        }
        summed = only is not None or _is_small([status.st_size for status in new.values()])
        for name, status in new.items():
            checksum = self._checksum(name, status) if summed or _is_link(status) else None
            self._files[name] = _File(*_size_time_mode(status), checksum)
        self.is_stale |= bool(new)
        return sum(status.st_size for status in new.values())

    def damage(self, thoroughly: bool) -> str | None:
        """Returns what is wrong with the entry's files, or None.

        It reads only the files whose time has changed, unless `thoroughly`. Added files are not
        damage, and bytecode that differs is removed.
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
        return self._check_times(retimed, unsummed)

    def _difference(
        self, name: str, file: _File, status: os.stat_result, thoroughly: bool
    ) -> str | None:
        size, nanoseconds, mode = _size_time_mode(status)
        if size != file.size:
            return f"has {size} bytes, not {file.size}"
        if mode not in (file.mode, file.mode | stat.S_IXUSR):
            return "is no longer the same kind of file"
        if file.checksum is not None and (thoroughly or nanoseconds != file.nanoseconds):
            if self._checksum(name, status) != file.checksum:
                return "was altered"
            self._retime(name, nanoseconds)
        return None

    def _check_times(self, retimed: list[str], unsummed: int) -> str | None:
        """Returns the damage that changed times show, for files with no checksum.

        If most times have changed, the cache was copied, and the listing takes the new ones.
        """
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


def _size_time_mode(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_mode & _MODE


def _is_link(status: os.stat_result) -> bool:
    return stat.S_ISLNK(status.st_mode)


def _is_small(sizes: list[int]) -> bool:
    return len(sizes) <= _SMALL_FILES and sum(sizes) <= _SMALL_BYTES


_CLAIM_TIMEOUT_SECONDS = 5  # Another run may hold a damaged entry only to check it.


@dataclass(frozen=True)
class Growing:
    """Describes an entry that is written to after it is filled, such as a git mirror.

    Only the files that match `lasting` are listed. `find_damage` checks the others.
    """

    lasting: re.Pattern[str]
    find_damage: Callable[[Path], str | None]


@dataclass(frozen=True)
class _Use:
    """How this command has checked an entry. `new_files` picks those to list when it ends."""

    thorough: bool
    growing: Growing | None
    new_files: re.Pattern[str] | None


class _Session:
    def __init__(self, say: Callable[[str], None]) -> None:
        self.say = say
        self.trimmer = Trimmer(say)
        self.used: dict[Path, _Use] = {}


_session = _Session(lambda _: None)
_checking = threading.RLock()


@contextmanager
def using_cache(say: Callable[[str], None]) -> Iterator[None]:
    """Holds the entries that a command uses until the block ends, and trims the cache.

    `say` reports what was damaged, and what was removed.
    """
    global _session
    size_limit()  # A bad setting is refused before any work is done.
    before, _session = _session, _Session(say)
    try:
        yield
        _session.trimmer.grown(_list_new_files(), last=True)
    finally:
        _session = _Session(before.say)
        holds.release_all()
        finish_removals()


def is_complete(entry: Path) -> bool:
    """Returns whether the entry exists and is undamaged. If so, it is held and counts as used."""
    return _is_marked(entry) and _hold_and_check(entry, thoroughly=False) is None


def fill_once(entry: Path, fill: Callable[[Path], None], growing: Growing | None = None) -> Path:
    """Has `fill` write the directory `entry`, unless it exists and is undamaged. Returns `entry`.

    Installed programs remember their own paths, so an entry is filled where it stays, and a marker
    written afterwards tells a whole entry from one that was interrupted. Its files must not be
    changed afterwards, unless it is `growing`.
    """
    with locked(entry):
        if _is_marked(entry):
            if (damage := _hold_and_check(entry, True, growing)) is None:
                return entry
            _invalidate(entry, damage)
        size = _fill(entry, fill, growing)
    _session.trimmer.grown(size)
    return entry


def damage_to(*paths: Path) -> str | None:
    """Checks the entries with these paths, and those they link to. Returns the damage, or None."""
    for entry in _entries_behind(paths):
        with _checking:
            use = _forget(entry, keep_holding=True)
            try:
                damage = _hold_and_check(entry, True, use.growing if use else None)
            finally:
                if use:
                    holds.release(entry)
        if damage:
            return f"the cache's {short_name(entry)} is damaged: {damage}"
    return None


def discard(entry: Path) -> None:
    """Marks the entry to be made again when next asked for, after its reader has found damage."""
    with _checking:
        _forget(entry)
        marker_of(entry).unlink(missing_ok=True)


def _is_marked(entry: Path) -> bool:
    return marker_of(entry).exists() and entry.is_dir()


def _hold_and_check(entry: Path, thoroughly: bool, growing: Growing | None = None) -> str | None:
    """Holds the entry and returns None, or returns what is wrong with it."""
    with _checking:
        if (use := _session.used.get(entry)) and (use.thorough or not thoroughly):
            return None
        if not use:
            holds.hold(entry)
        _session.used[entry] = _Use(False, growing, None)
        try:
            damage = _check(entry, thoroughly, growing)
        except BaseException:
            _forget(entry)
            raise
        if damage:
            _forget(entry)
        return damage


def _check(entry: Path, thoroughly: bool, growing: Growing | None) -> str | None:
    try:
        listing = Listing.read(entry)
    except FileNotFoundError:
        return "it was removed"
    except ValueError:
        return "its listing cannot be read"
    if damage := listing.damage(thoroughly and listing.is_small):
        return damage
    if growing and (damage := growing.find_damage(entry)):
        return damage
    with suppress(OSError):  # The entry may be another user's.
        if listing.is_stale:
            listing.write()
        os.utime(marker_of(entry))
    _record_use(entry, listing, thoroughly, growing)
    return None


def _invalidate(entry: Path, damage: str) -> None:
    """Removes a damaged entry's marker, so that it can be filled again.

    Raises InfraError if another run uses it: a probe would fail there, and its commit be blamed.
    """
    what = f"cache's {short_name(entry)} is damaged ({damage})"
    with holds.claimed(entry, _CLAIM_TIMEOUT_SECONDS) as alone:
        if not alone or short_name(entry) in holds.held_for_jobs():
            raise InfraError(
                f"The {what}, and another run is using it.", "Try again when that run has ended."
            )
        with _checking:
            marker_of(entry).unlink(missing_ok=True)
    _session.say(f"the {what}; making it again")


def _fill(entry: Path, fill: Callable[[Path], None], growing: Growing | None) -> int:
    discard(entry)
    remove_tree(entry)
    entry.mkdir(parents=True)
    try:
        fill(entry)
        listing = Listing(entry)
        size = listing.add(growing.lasting if growing else None)
        with _checking:
            holds.hold(entry)
            _record_use(entry, listing, True, growing)
            listing.write()
    except BaseException:
        discard(entry)
        remove_tree(entry)
        raise
    return size


def _record_use(entry: Path, listing: Listing, thorough: bool, growing: Growing | None) -> None:
    is_run = thorough and listing.is_small  # Python may then leave bytecode in it.
    new_files = growing.lasting if growing else BYTECODE if is_run else None
    _session.used[entry] = _Use(thorough, growing, new_files)


def _forget(entry: Path, keep_holding: bool = False) -> _Use | None:
    if (use := _session.used.pop(entry, None)) and not keep_holding:
        holds.release(entry)
    return use


def _list_new_files() -> int:
    """Adds what the entries in use have gained to their listings, and returns its size."""
    size = 0
    for entry, use in list(_session.used.items()):
        with suppress(OSError, ValueError):  # Damage is for the next run to find.
            if use.new_files:
                listing = Listing.read(entry)
                size += listing.add(use.new_files)
                if listing.is_stale:
                    listing.write()
            os.utime(marker_of(entry))
    return size


def _entries_behind(paths: tuple[Path, ...]) -> list[Path]:
    root = cache_root()
    inside = [path.relative_to(root).parts[:2] for path in paths if path.is_relative_to(root)]
    named = [root.joinpath(*parts) for parts in inside if parts[1:] and parts[0] in ENTRY_KINDS]
    linked = [it.readlink() for entry in named for it in entry.glob("*") if it.is_symlink()]
    return list(dict.fromkeys([*named, *(it for it in linked if it.parent.parent == root)]))
