"""Restores a checkout to the state that its build left, so that no trial affects the next."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from stackbisect.model.errors import InfraError
from stackbisect.sources.repository import Repository
from stackbisect.storage.cache.files import remove_tree
from stackbisect.system.process import Command, run

_COPY_SECONDS = 1800


class Pristine:
    """Keeps a backup of a built checkout, and restores the checkout when it has changed.

    Builds remember their paths, so trials run in `directory` and never in the copy. A checkout that
    cost no build needs no backup: `remake` makes it again.
    """

    def __init__(self, directory: Path, remake: Callable[[], object] | None = None) -> None:
        if remake is None:
            _copy(directory, _backup_of(directory))
        self._directory = directory
        self._remake = remake or partial(_copy, _backup_of(directory), directory)
        self._listing = _list(directory)

    def is_untouched(self) -> bool:
        return _list(self._directory) == self._listing

    def restore(self) -> None:
        if not self.is_untouched():
            self._remake()
            self._listing = _list(self._directory)

    def touch(self, names: Iterable[str]) -> None:
        """Sets the modification time of these files to now, without counting that as a change."""
        for file in (self._directory / name for name in names):
            if str(file) in self._listing:
                os.utime(file, follow_symlinks=False)
        Repository(self._directory).ask("update-index", "-q", "--refresh")
        self._listing = _list(self._directory)


def as_built(directory: Path) -> Path:
    """Returns the directory that has a checkout's files as its build left them."""
    return _backup_of(directory) if _backup_of(directory).is_dir() else directory


def _backup_of(directory: Path) -> Path:
    return directory.with_name(f"{directory.name}.pristine")


def _copy(source: Path, destination: Path) -> None:
    remove_tree(destination)
    argv = ["cp", "-a", "--reflink=auto", "--", str(source), str(destination)]
    if not (copied := run(Command(argv, _COPY_SECONDS))).ok:
        cause = f"The checkout could not be copied: {copied.last_lines(1)}"
        raise InfraError(cause, "Check that the cache's disk has room.")


def _list(directory: Path) -> dict[str, tuple[int, int]]:
    """Returns the times of all that is in the directory, at any depth."""
    listing, waiting = {}, [str(directory)]
    while waiting:
        with suppress(OSError), os.scandir(waiting.pop()) as children:
            for child in children:
                status = child.stat(follow_symlinks=False)
                listing[child.path] = status.st_mtime_ns, status.st_ctime_ns
                if child.is_dir(follow_symlinks=False):
                    waiting.append(child.path)
    return listing
