"""Gives each run in a checkout the files that the build left, whatever earlier runs did there."""

import os
from pathlib import Path

from stackbisect.cache import remove_tree
from stackbisect.errors import InfraError
from stackbisect.process import Command, run

_COPY_SECONDS = 1800


class Pristine:
    """Builds remember their paths, so runs stay in `directory` and the copy is the spare."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._spare = _spare_of(directory)
        _copy(directory, self._spare)
        self._listing = _list(directory)

    def restore(self) -> None:
        if _list(self._directory) != self._listing:
            _copy(self._spare, self._directory)
            self._listing = _list(self._directory)


def as_built(directory: Path) -> Path:
    """Where a checkout's files are as the build left them."""
    return _spare_of(directory) if _spare_of(directory).is_dir() else directory


def _spare_of(directory: Path) -> Path:
    return directory.with_name(f"{directory.name}.pristine")


def _copy(source: Path, destination: Path) -> None:
    remove_tree(destination)
    argv = ["cp", "-a", "--reflink=auto", "--", str(source), str(destination)]
    if not (copied := run(Command(argv, _COPY_SECONDS))).ok:
        cause = f"The checkout could not be copied: {copied.last_lines(1)}"
        raise InfraError(cause, "Check that the cache's disk has room.")


def _list(directory: Path) -> dict[str, tuple[int, int]]:
    paths = (
        f"{parent}/{name}"
        for parent, directories, files in os.walk(directory)
        for name in (*directories, *files)
    )
    return {path: ((it := os.lstat(path)).st_mtime_ns, it.st_ctime_ns) for path in paths}
