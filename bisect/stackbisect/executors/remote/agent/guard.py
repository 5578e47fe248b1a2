"""The detached process that looks after a task: its GPUs, its output, its end and its files.

The kernel hands it every orphan of the task, so it leaves no process behind. If stackbisect is not
heard of for long, it ends the task and deletes its files.
"""

from __future__ import annotations

import os
import select
import shutil
import signal
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from . import follower, lead
from .node import Opens, adopt_orphans, end_descendants, free_bytes, lease, start_time, variables
from .spec import HEARD, OUTPUT, STOP, LostError, Spec, update_state

_POLL_SECONDS = 0.02
_KEPT_BYTES, _KEPT_END_BYTES = 256 << 20, 4 << 20


def detach(directory: Path, spec: Spec) -> None:
    """Starts the guard in a session of its own."""
    started, has_started = os.pipe()
    if os.fork():
        os.close(has_started)
        os.read(started, 1)
        return
    try:
        os.setsid()
        os.chdir("/")
        for stream in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        update_state(directory, guard=[os.getpid(), start_time(os.getpid())])
        os.close(has_started)
        _Guard(directory, spec).run()
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        os._exit(0)


def is_alive(state: dict[str, Any]) -> bool:
    pid, started = state.get("guard") or (0, "")
    return bool(pid) and start_time(pid) == started


class _Guard:
    def __init__(self, directory: Path, spec: Spec) -> None:
        self._directory, self._spec = directory, spec
        self._signalled = False
        self._word, self._heard = 0, time.monotonic()
        self._end = b""

    def run(self) -> None:
        adopt_orphans()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        try:
            ending = self._run_task()
        except LostError as error:
            ending = {"lost": error.args[0]}
        except OSError as error:
            ending = {"lost": f"failed: {error}"}
        update_state(self._directory, ended=True, **ending)
        while not (self._signalled or self._why_stop()):
            time.sleep(_POLL_SECONDS)

    def _on_signal(self, *_: object) -> None:
        self._signalled = True

    def _why_stop(self) -> str:
        """Returns why the task may not go on, or nothing. It trusts no other machine's clock."""
        try:
            word = (self._directory / HEARD).stat().st_mtime_ns
        except OSError:
            return "lost the task's files"
        if word != self._word:
            self._word, self._heard = word, time.monotonic()
        if time.monotonic() - self._heard > self._spec.abandon_seconds:
            return "heard nothing from stackbisect"
        return "was told to stop" if (self._directory / STOP).exists() else ""

    def _pause(self) -> None:
        time.sleep(_POLL_SECONDS)
        self._raise_if_over()

    def _raise_if_over(self) -> None:
        why = "was signalled, as in a shutdown" if self._signalled else self._why_stop()
        if why:
            raise LostError(why)

    def _run_task(self) -> dict[str, Any]:
        spec = self._spec
        with lease(spec, self._await_gpus) as gpus, Opens(spec.watched) as opens:
            update_state(self._directory, waiting=False, gpus=gpus)
            env = variables(spec, gpus, self._directory)
            if spec.stamp:
                Path(spec.stamp).touch()
            pipe, output = os.pipe()
            child = os.fork()
            if not child:
                _work(self._directory, spec, env, output)
            with (self._directory / OUTPUT).open("ab", buffering=0) as file:
                try:
                    status = self._await(child, pipe, file)
                finally:
                    end_descendants()
                    give_up = time.monotonic() + 1
                    while self._copy(pipe, file, 0) and time.monotonic() < give_up:
                        pass
                    file.write(self._end)
            if status:
                raise LostError("lost its agent")
            self._raise_if_over()
            room = free_bytes([str(self._directory), env.get("TMPDIR") or "/tmp"])
            return {"opened": opens.files(), "room": room}

    def _await_gpus(self) -> None:
        update_state(self._directory, waiting=True)
        for _ in range(5):
            self._pause()

    def _await(self, child: int, pipe: int, file: BinaryIO) -> int:
        """Keeps the task's output and reaps its orphans, until the child ends."""
        while True:
            self._copy(pipe, file, _POLL_SECONDS)
            self._raise_if_over()
            for pid, status in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
                if pid == child:
                    return status

    def _copy(self, pipe: int, file: BinaryIO, wait: float) -> bool:
        """Appends what the task has printed. Of too much, the start and the end are kept."""
        chunk = os.read(pipe, 1 << 16) if select.select([pipe], [], [], wait)[0] else b""
        if file.tell() < _KEPT_BYTES:
            file.write(chunk)
        elif chunk:
            self._end = (self._end + chunk)[-_KEPT_END_BYTES:]
        return bool(chunk)


def _work(directory: Path, spec: Spec, env: dict[str, str], output: int) -> None:
    """Runs the task in the guard's child, and exits with 0 once the state says how it went."""
    status = 1
    try:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        try:
            role = follower if spec.index else lead
            update_state(directory, **role.run(directory, spec, env, output))
        except LostError as error:
            update_state(directory, lost=error.args[0], suspects=error.args[1:])
        except OSError as error:
            update_state(directory, lost=f"failed: {error}")
        status = 0
    except BaseException:
        with suppress(OSError):
            os.write(output, traceback.format_exc().encode())
    finally:
        os._exit(status)
