"""The gateway that starts processes: each has a deadline, and nothing outlives it."""

import os
import selectors
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stackbisect import wardens
from stackbisect.output import LineHandler, Output
from stackbisect.redaction import redact

_POLL_SECONDS = 0.1
_cancelled = threading.Event()


@dataclass(frozen=True)
class Command:
    """`env` is added to this process's environment, or replaces it when `sealed`.

    One that `tidies` up after an interruption runs also while all others are being cancelled.
    One that `outlives` a killed run is left for the resumed run to wait for.
    """

    argv: Sequence[str]
    timeout: float
    cwd: Path | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    sealed: bool = False
    tidies: bool = False
    outlives: bool = False

    @property
    def environment(self) -> dict[str, str]:
        return {**({} if self.sealed else os.environ), **self.env}

    @property
    def shell_line(self) -> str:
        """The same command, to paste into a shell."""
        settings = [f"{name}={value}" for name, value in self.env.items()]
        prefix = ["env", "-i"] if self.sealed else ["env"] if settings else []
        line = shlex.join([*prefix, *settings, *self.argv])
        return redact(f"cd {shlex.quote(str(self.cwd))} && {line}" if self.cwd else line)


@dataclass(frozen=True)
class Completed:
    """`status` is negative for a signal. `output` is the end of both streams."""

    status: int
    output: str
    timed_out: bool
    seconds: float
    command_line: str

    @property
    def ok(self) -> bool:
        return self.status == 0 and not self.timed_out

    def last_lines(self, count: int = 5) -> str:
        if self.timed_out:
            return f"no result after {self.seconds:.0f} s"
        return redact("\n".join(self.output.strip().splitlines()[-count:]))


def run(command: Command, log: Path | None = None, on_line: LineHandler | None = None) -> Completed:
    """Run to the end or to the deadline. As in a shell, a missing program gives status 127."""
    check: Callable[[], None] = (lambda: None) if command.tidies else raise_if_cancelled
    check()
    started = time.monotonic()
    with Output(command.shell_line, log, on_line) as output:
        ended = _follow(command, output, started + command.timeout, check)
    status, timed_out = -signal.SIGKILL if ended is None else ended, ended is None
    return Completed(status, output.text, timed_out, time.monotonic() - started, command.shell_line)


def attach(command: Command) -> int:
    """Hand the terminal to an interactive command, which the user ends; its timeout is unused."""
    previous = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        status = subprocess.call(command.argv, cwd=command.cwd, env=command.environment)
    finally:
        signal.signal(signal.SIGINT, previous)
    return status if status >= 0 else 128 - status


def cancel_all(cancelled: bool = True) -> None:
    """Make every thread that waits for a command end it. Only the main thread sees Ctrl-C."""
    if cancelled:
        _cancelled.set()
    else:
        _cancelled.clear()


def raise_if_cancelled() -> None:
    if _cancelled.is_set():
        raise KeyboardInterrupt


def pause(seconds: float) -> None:
    """A sleep that an interruption ends, in any thread."""
    _cancelled.wait(seconds)
    raise_if_cancelled()


def _follow(
    command: Command, output: Output, deadline: float, check: Callable[[], None]
) -> int | None:
    """The status, or None at the deadline. By then, all that the command started has ended."""
    pipe, their_end = os.pipe()
    try:
        os.set_blocking(pipe, False)
        with wardens.engaged() as warden:
            warden.start(
                command.argv, command.cwd, command.environment, their_end, command.outlives
            )
            in_time = _read_until_ended(pipe, warden, output, deadline, check)
            status = _status(warden, output) if in_time else None
        give_up = time.monotonic() + 1
        while _read(pipe, output) and time.monotonic() < give_up:
            pass
    finally:
        os.close(pipe)
        os.close(their_end)
    return status


def _read_until_ended(
    pipe: int, warden: wardens.Warden, output: Output, deadline: float, check: Callable[[], None]
) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        selector.register(warden, selectors.EVENT_READ)
        while True:
            is_late = time.monotonic() > deadline
            ready = selector.select(0 if is_late else _POLL_SECONDS)
            if any(key.fileobj is warden for key, _ in ready):
                return True
            if is_late:
                return False
            check()
            _read(pipe, output)


def _status(warden: wardens.Warden, output: Output) -> int:
    try:
        return warden.status()
    except (FileNotFoundError, PermissionError) as error:
        output.feed(os.fsencode(error.filename or "") + f": {error.strerror}\n".encode())
        return 127


def _read(pipe: int, output: Output) -> bool:
    try:
        chunk = os.read(pipe, 1 << 16)
    except BlockingIOError:
        return False
    output.feed(chunk)
    return bool(chunk)
