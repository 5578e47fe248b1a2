"""A run's directory, with its journal, logs, lock and reports."""

import itertools
import json
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from stackbisect.config.cell_id import with_values_withheld
from stackbisect.journal.attempts import ReplayLog
from stackbisect.journal.clock import Clock
from stackbisect.journal.events.dependency import INSIDE
from stackbisect.journal.events.matrix import hosts_by_cell, read_sharding
from stackbisect.journal.events.trials import EnvironmentReady, RunStarted
from stackbisect.journal.journal import Journal
from stackbisect.journal.secrets import remember_credentials
from stackbisect.model.errors import UsageError
from stackbisect.runtimes.packages.lock import Lock
from stackbisect.storage.cache.files import (
    cache_directory,
    content_key,
    sync_directory,
    write_atomically,
)


def copy_run(source: Path, target: Path) -> None:
    """Copies a run directory, without the earlier runs that were set aside in it. A link stays a
    link, so that a downloaded run cannot draw this machine's files into the copy.
    """

    def left_out(folder: str, names: list[str]) -> list[str]:
        paths = [Path(folder, name) for name in names]
        odd = [it.name for it in paths if not (it.is_symlink() or it.is_dir() or it.is_file())]
        return [*odd, *["earlier"] * (Path(folder) == source)]

    shutil.copytree(
        source,
        target,
        symlinks=True,
        ignore=left_out,
        copy_function=shutil.copyfile,
        dirs_exist_ok=True,
    )
    for folder in (target, *target.rglob("*")):
        if folder.is_dir() and not folder.is_symlink():  # The source may be read-only.
            folder.chmod(folder.stat().st_mode | 0o700)


def check_apart(out: Path, runs: list[Path]) -> None:
    """Raises UsageError if writing to `out` would touch one of the `runs` that it is made from."""
    for run in runs:
        if run.resolve().is_relative_to(out.resolve()):
            raise UsageError(f"{out} holds a run that is to be read.", "Give another --out.")
        if out.resolve().is_relative_to(run.resolve()):
            raise UsageError(f"{out} is inside {run}, which is to be read.", "Give another --out.")


SIDES = "sides"  # The folder in which a comparison keeps the files that it compares.
_JOURNAL = "journal.jsonl"
_FIRST_WORDS = b'{"event": "run-started"'
_LOCK = "lock.json"
_ATTEMPTS = "attempts"
Event = TypeVar("Event")
_OWN_FILES = (
    *(_LOCK, _ATTEMPTS, "result.json", "index.html", "junit.xml", "summary.md", "logs"),
    *("fix.patch", "reproducer", "commits", "releases", "bisections", "shards", "check"),
    INSIDE,
    SIDES,
    _JOURNAL,  # Moved last: it is what marks the directory as a run's.
)


class RunDirectory:
    """An open run: its journal, clock, logs and lock. `attempts` are the journals of a resumed
    run's earlier attempts, oldest first.
    """

    def __init__(self, path: Path, attempts: Sequence[Journal] = ()) -> None:
        self.path = path
        self.journal = Journal(path / _JOURNAL)
        self.clock = Clock(self.journal.append)
        self._attempts = attempts
        self.replay = ReplayLog(self.journal, attempts)
        self._log_numbers = itertools.count(_last_log_number(path) + 1 if attempts else 1)
        self._numbering = threading.Lock()

    @property
    def resumed(self) -> bool:
        return bool(self._attempts)

    def earlier(self, kind: type[Event]) -> list[Event]:
        """Returns the events of one kind from all earlier attempts."""
        return [event for journal in self._attempts for event in journal.read(kind)]

    def new_log(self, *words: str) -> Path:
        with self._numbering:
            number = next(self._log_numbers)
        name = re.sub(r"[^A-Za-z0-9_.]+", "-", "-".join(words))[:120]
        return self.path / "logs" / f"{number:03}-{name}.log"

    def relative(self, log: Path) -> str:
        return log.relative_to(self.path).as_posix()

    def write_lock(self) -> None:
        cells = {ready.cell: asdict(ready.lock) for ready in self.journal.read(EnvironmentReady)}
        host = asdict(self.journal.read(RunStarted)[0].host)
        document = {"schema": 1, "host": host, "cells": cells}
        if read_sharding(self.journal).merged:  # `host` is then only the first shard's.
            hosts = hosts_by_cell(self.journal, list(cells))
            document["hosts"] = {cell: asdict(it) for cell, it in hosts.items()}
        write_atomically(self.path / _LOCK, json.dumps(document, indent=1) + "\n")


def new_run_path(parent: Path, workflow: str) -> Path:
    """Makes a directory in `parent`, named for the time and the workflow."""
    try:
        _make_directory(parent)
        path = Path(
            tempfile.mkdtemp(prefix=f"{datetime.now():%Y%m%d-%H%M%S}-{workflow}-", dir=parent)
        )
    except OSError as error:
        raise _unwritable(parent, error) from error
    path.chmod(parent.stat().st_mode & 0o7777)
    return path


def holds_run(path: Path) -> bool:
    return (path / _JOURNAL).is_file()


def check_usable(path: Path) -> None:
    """Raises UsageError if `path` holds anything but an earlier run."""
    if path.exists() and not path.is_dir():
        raise UsageError(f"{path} is a file.", "Give --out a new or empty directory.")
    # A kill while the journal is being begun leaves only its first line, under a hidden name.
    names = (it.name for it in path.iterdir()) if path.is_dir() else ()
    if any(not name.startswith(f".{_JOURNAL}.") for name in names) and not _has_our_journal(path):
        raise UsageError(f"{path} holds other files.", "Give --out a new or empty directory.")


def _has_our_journal(path: Path) -> bool:
    """Returns whether the journal there is stackbisect's, even if it was cut short. Other programs
    use that file name too.
    """
    if not holds_run(path):
        return False
    with (path / _JOURNAL).open("rb") as journal:
        return _FIRST_WORDS.startswith(journal.read(len(_FIRST_WORDS)).rstrip(b"\0"))


@contextmanager
def open_run(path: Path, started: RunStarted, resume: bool = False) -> Iterator[RunDirectory]:
    """Starts a run in `path`. An earlier run there is resumed, or else moved to `earlier/N`."""
    path = path.resolve()
    check_usable(path)
    try:
        claim = FileLock(cache_directory("claims") / content_key(str(path))).acquire(timeout=0)
    except Timeout as error:
        remedy = "Let it finish, or stop it first." if resume else "Give another --out."
        raise UsageError(f"Another run is writing to {path}.", remedy) from error
    with claim:
        try:
            _make_directory(path)
            attempts = _keep_attempt(path) if resume and holds_run(path) else []
            if not attempts:
                _set_aside(path)
            run = RunDirectory(path, attempts)
            run.journal.start(started)
            (path / "logs").mkdir(exist_ok=True)
        except OSError as error:
            raise _unwritable(path, error) from error
        yield run


def saved_run(path: Path) -> RunDirectory:
    """Opens an earlier run for reading."""
    if not holds_run(path):
        raise UsageError(f"{path} holds no {_JOURNAL}.", "Name the directory of a run.")
    remember_credentials(path / _JOURNAL)
    return RunDirectory(path)


def read_locks(run: Path) -> dict[str, Lock]:
    """Reads the lock of each cell from a run directory or its lock file."""
    file = run / _LOCK if run.is_dir() else run
    try:
        locks = TypeAdapter(dict[str, Lock]).validate_python(json.loads(file.read_bytes())["cells"])
    except (OSError, ValueError, LookupError, TypeError, ValidationError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not a stackbisect lock"
        raise UsageError(
            f"{file} cannot be read: {why}.", "Give --lock the directory of an earlier run."
        ) from error
    return {with_values_withheld(cell): it for cell, it in locks.items()} | locks


def _make_directory(path: Path) -> None:
    """Makes a directory and its parents, so that they survive a power cut."""
    made = [parent for parent in path.parents if not parent.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for each in (path, *made):
        sync_directory(each.parent)


def _keep_attempt(path: Path) -> list[Journal]:
    """Copies the journal, so that a kill at any moment leaves a run that can be resumed."""
    folder = path / _ATTEMPTS
    _make_directory(folder)
    kept = sorted(folder.glob("[0-9]*.jsonl"))
    kept.append(folder / f"{len(kept) + 1:04}.jsonl")
    write_atomically(kept[-1], (path / _JOURNAL).read_text("utf-8", "replace"), synced=True)
    return [Journal(file) for file in kept]


def _last_log_number(path: Path) -> int:
    numbers = (log.name.partition("-")[0] for log in (path / "logs").glob("*"))
    return max((int(number) for number in numbers if number.isdecimal()), default=0)


def _set_aside(path: Path) -> None:
    if not holds_run(path):
        return
    places = (path / "earlier" / str(number) for number in itertools.count(1))
    place = next(place for place in places if not place.exists())
    place.mkdir(parents=True)
    for name in _OWN_FILES:
        if (path / name).exists():
            (path / name).rename(place / name)


def _unwritable(path: Path, error: OSError) -> UsageError:
    return UsageError(
        f"{path} cannot be written: {error.strerror}.", "Give --out a directory you can write to."
    )
