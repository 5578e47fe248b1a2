"""Builds revisions before they are asked for, in the time that the cores would be idle."""

import os
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import psutil

from stackbisect.builds.builders import Build
from stackbisect.model.errors import StackbisectError
from stackbisect.model.observation import Verdict
from stackbisect.system.process import cancelled_by

_SECONDS_BETWEEN_LOOKS = 2
_LEAST_PERCENT_LEFT = 35  # Of the CPUs' time, to programs of low priority.


@dataclass(frozen=True)
class Wanted:
    """A revision's plain build, or the one that takes the search's shortcuts."""

    commit: str
    plain: bool


@dataclass(frozen=True)
class _Job:
    result: Future[Build | None]
    stop: threading.Event
    log: Path


class BuildsAhead:
    """Makes the planned builds with `build`, one at a time, and keeps their logs in `directory`.

    Nothing starts until the caller builds or probes, so a run that only replays its journal starts
    nothing. A build that fails here is dropped, and is made again when it is asked for. If the
    machine was at fault, as when memory ran out, no other is made.
    """

    def __init__(self, build: Callable[[Wanted, Path], Build], directory: Path) -> None:
        self._build, self._directory = build, directory
        self._worker = ThreadPoolExecutor(1)
        self._planned: list[Wanted] = []
        self._jobs: dict[Wanted, _Job] = {}
        self._has_room = True
        self.beside_probes = False

    def plan(self, wanted: Sequence[Wanted], beside_probes: bool = False) -> None:
        """Sets what to build, the most useful first, and cancels any other build."""
        self.keep_only(wanted)
        self._planned, self.beside_probes = list(wanted), beside_probes

    def keep_only(self, wanted: Sequence[Wanted] = ()) -> None:
        """Starts no more builds, and cancels the one under way unless it is `wanted`."""
        self._planned, self.beside_probes = [], False
        self._withdraw()
        for key, job in list(self._jobs.items()):
            if not (key in wanted or job.result.done()):
                self._drop(key)

    def take(self, wanted: Wanted, log: Path) -> Build | None:
        """Returns the build with the time that was waited for it, or None if the caller must make
        it. The rest of the plan goes on meanwhile."""
        started = time.monotonic()
        self._withdraw()
        self._planned = [it for it in self._planned if it != wanted]
        build = self._finish(wanted) if wanted in self._jobs else None
        if (job := self._jobs.pop(wanted, None)) and build and job.log.exists():
            shutil.move(job.log, log)
        self._start()
        return build and replace(build, seconds=time.monotonic() - started)

    def make_way(self) -> None:
        """Readies the machine for a probe. Unless the plan allows both, the build ends first."""
        if self.beside_probes:
            self._start()
            return
        self._withdraw()
        for wanted in list(self._jobs):
            self._finish(wanted)

    def close(self) -> None:
        self.keep_only()
        self._worker.shutdown()

    def _start(self) -> None:
        for wanted in (it for it in self._planned if it not in self._jobs):
            stop, log = threading.Event(), self._directory / f"{wanted.commit}.{wanted.plain}.log"
            log.unlink(missing_ok=True)
            self._jobs[wanted] = _Job(self._worker.submit(self._make, wanted, stop, log), stop, log)

    def _make(self, wanted: Wanted, stop: threading.Event, log: Path) -> Build | None:
        if not self._has_room:
            return None
        try:
            with cancelled_by(stop):
                build = self._build(wanted, log)
        except (KeyboardInterrupt, StackbisectError, OSError):
            return None
        if build.failure and build.failure.verdict is Verdict.INFRA:
            self._has_room = False
        return None if build.failure else build

    def _withdraw(self) -> None:
        """Takes the builds that have not begun back from the worker."""
        for wanted, job in reversed(list(self._jobs.items())):
            if job.result.cancel():
                del self._jobs[wanted]

    def _drop(self, wanted: Wanted) -> None:
        job = self._jobs.pop(wanted)
        job.stop.set()
        wait([job.result])

    def _finish(self, wanted: Wanted) -> Build | None:
        """Waits for a build that has begun.

        Its priority cannot be raised, so it is cancelled if other programs leave it little time.
        """
        job = self._jobs[wanted]
        _percent_left()  # Starts the first interval.
        while not wait([job.result], _SECONDS_BETWEEN_LOOKS).done:
            if _percent_left() < _LEAST_PERCENT_LEFT:
                job.stop.set()
        return job.result.result()


def _percent_left() -> float:
    """Returns the share of our CPUs' time since the last call that a niced program could have."""
    every, allowed = psutil.cpu_times_percent(percpu=True), os.sched_getaffinity(0)
    ours = [spent for number, spent in enumerate(every) if number in allowed] or every
    return fmean(it.nice + it.idle + it.iowait for it in ours)
