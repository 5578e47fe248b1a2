"""The cache's location, and the locks, atomic writes and work directories for sharing it."""

import hashlib
import itertools
import json
import os
import shutil
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

from stackbisect.model.errors import UsageError
from stackbisect.system.process import raise_if_cancelled

_removals: set[threading.Thread] = set()


def cache_root() -> Path:
    """Returns the cache's directory, which may not exist yet."""
    return _real_path(
        os.environ.get("STACKBISECT_CACHE")
        or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stackbisect"
    )


def cache_directory(kind: str) -> Path:
    """Returns the cache's subdirectory of this name, and creates it if it is missing."""
    root = cache_root()
    directory = root / kind
    try:
        if not directory.is_dir():
            directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"The cache at {root} cannot be created: {error.strerror}.",
            "Set STACKBISECT_CACHE to a directory that you can write to.",
        ) from error
    return directory


def content_key(*parts: object) -> str:
    """Returns a short hash of JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Locks `path` against other threads and runs. The kernel frees a killed run's locks."""
    lock = FileLock(f"{path}.lock")
    while not _acquire(lock, timeout=0.5):
        raise_if_cancelled()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def locked_if_free(path: Path) -> Iterator[bool]:
    """Locks `path` if that needs no waiting, and yields whether it did."""
    lock = FileLock(f"{path}.lock")
    if not _acquire(lock, timeout=0):
        yield False
        return
    try:
        yield True
    finally:
        lock.release()


def marker_of(entry: Path) -> Path:
    """Returns the file that marks an entry as whole.

    It holds the entry's listing, and its time is that of the entry's last use.
    """
    return entry.with_name(f"{entry.name}.complete")


def short_name(entry: Path) -> str:
    """Returns the entry's `kind/name`, which is the same on every machine that mounts the cache."""
    return f"{entry.parent.name}/{entry.name}"


@contextmanager
def work_directory(*, removed_in_background: bool = False) -> Iterator[Path]:
    """Yields an empty directory for one task, and removes it afterwards.

    Paths are reused, so what killed runs leave does not pile up.
    """
    directory, lock = _free_directory("")
    try:
        remove_tree(directory)
        directory.mkdir()
        yield directory
    finally:
        if removed_in_background:
            _hand_over_for_removal(directory)
        remove_tree(directory)
        lock.release()


def finish_removals() -> None:
    """Waits for the work directories that are being removed in the background."""
    for thread in list(_removals):
        thread.join()
        _removals.discard(thread)


def write_atomically(path: Path, text: str, *, synced: bool = False) -> None:
    """Replaces a file in one step. If `synced`, a power cut too leaves the old or the new one."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        partial.write_text(text, encoding="utf-8", errors="replace")
        if synced:
            _sync(partial)
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    if synced:
        sync_directory(path.parent)


def sync_directory(path: Path) -> None:
    """Writes a directory's list of names to the disk."""
    with suppress(OSError):  # Some network file systems refuse, and a parent may be unreadable.
        _sync(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def files_in(directory: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Yields the files and links at any depth, by relative path. It skips those that vanish."""
    waiting = [""]
    while waiting:
        inner = waiting.pop()
        with suppress(OSError), os.scandir(directory / inner) as children:
            for child in children:
                if child.is_dir(follow_symlinks=False):
                    waiting.append(f"{inner}{child.name}/")
                else:
                    with suppress(FileNotFoundError):
                        yield inner + child.name, child.stat(follow_symlinks=False)


def remove_tree(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    if directory.is_dir() and not directory.is_symlink():
        _make_writable(directory)  # Some build tools leave read-only directories.
        shutil.rmtree(directory)


@cache
def _real_path(path: str | Path) -> Path:
    return Path(path).expanduser().resolve()


def _free_directory(suffix: str) -> tuple[Path, FileLock]:
    """Locks the first work directory with this suffix that nobody uses."""
    for number in itertools.count():
        directory = cache_directory("work") / f"{number}{suffix}"
        lock = FileLock(f"{directory}.lock", thread_local=False)
        if _acquire(lock, timeout=0):
            break
    return directory, lock


def _hand_over_for_removal(directory: Path) -> None:
    """Frees the path at once. Some disks take seconds to unlink a large checkout."""
    doomed, lock = _free_directory("-old")

    def remove() -> None:
        with suppress(OSError):
            remove_tree(doomed)
        lock.release()

    with suppress(OSError):
        remove_tree(doomed)
        directory.rename(doomed)
    thread = threading.Thread(target=remove, daemon=True)  # Ctrl-C need not wait for it.
    thread.start()
    _removals.add(thread)


def _make_writable(directory: Path) -> None:
    directory.chmod(stat.S_IRWXU)
    for child in directory.iterdir():
        if child.is_dir() and not child.is_symlink():
            _make_writable(child)


def _acquire(lock: FileLock, timeout: float) -> bool:
    try:
        lock.acquire(timeout=timeout)
    except Timeout:
        return False
    return True
