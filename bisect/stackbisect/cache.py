"""The cache: directories named by what is in them, safe to share between runs."""

import hashlib
import itertools
import json
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

from stackbisect.errors import UsageError
from stackbisect.process import raise_if_cancelled


def cache_directory(kind: str) -> Path:
    root = os.environ.get("STACKBISECT_CACHE") or (
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stackbisect"
    )
    directory = _real_path(root) / kind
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
    """A short hash of JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold `path` against other threads and runs. The kernel frees a killed run's locks."""
    lock = FileLock(f"{path}.lock")
    while not _acquire(lock, patience=0.5):
        raise_if_cancelled()
    try:
        yield
    finally:
        lock.release()


def is_complete(entry: Path) -> bool:
    return _marker(entry).exists() and entry.is_dir()


def fill_once(entry: Path, fill: Callable[[Path], None]) -> Path:
    """Have `fill` write the directory `entry`, unless that was done before.

    Installed programs remember their own paths, so an entry is filled where it stays, and a
    marker written afterwards tells a whole entry from one that was interrupted.
    """
    with locked(entry):
        if not is_complete(entry):
            _marker(entry).unlink(missing_ok=True)
            remove_tree(entry)
            entry.mkdir(parents=True)
            try:
                fill(entry)
            except BaseException:
                remove_tree(entry)
                raise
            _marker(entry).touch()
    return entry


@contextmanager
def work_directory() -> Iterator[Path]:
    """An empty directory for one task. Paths are reused, so a killed run leaves nothing to grow."""
    for number in itertools.count():
        directory = cache_directory("work") / str(number)
        lock = FileLock(f"{directory}.lock", thread_local=False)
        if _acquire(lock, patience=0):
            break
    try:
        remove_tree(directory)
        directory.mkdir()
        yield directory
    finally:
        remove_tree(directory)
        lock.release()


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    partial.write_text(text, encoding="utf-8", errors="replace")
    partial.replace(path)


def remove_tree(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    if directory.is_dir() and not directory.is_symlink():
        _make_writable(directory)  # Some build tools leave read-only directories.
        shutil.rmtree(directory)


@cache
def _real_path(path: str | Path) -> Path:
    return Path(path).expanduser().resolve()


def _make_writable(directory: Path) -> None:
    directory.chmod(stat.S_IRWXU)
    for child in directory.iterdir():
        if child.is_dir() and not child.is_symlink():
            _make_writable(child)


def _marker(entry: Path) -> Path:
    return entry.with_name(f"{entry.name}.complete")


def _acquire(lock: FileLock, patience: float) -> bool:
    try:
        lock.acquire(timeout=patience)
    except Timeout:
        return False
    return True
