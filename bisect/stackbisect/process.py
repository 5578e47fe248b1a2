"""The gateway that starts processes: each has a deadline, and nothing outlives it."""

import os
import selectors
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from stackbisect.output import LineHandler, Output
from stackbisect.redaction import redact

# Descendants inherit this variable, which finds them after they leave the process group.
MARK = "STACKBISECT_PROCESS"
_POLL_SECONDS = 0.1
_cancelled = threading.Event()


@dataclass(frozen=True)
class Command:
    """`env` is added to this process's environment, or replaces it when `sealed`.

    One that `tidies` up after an interruption runs also while all others are being cancelled.
    """

    argv: Sequence[str]
    timeout: float
    cwd: Path | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    sealed: bool = False
    tidies: bool = False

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
    mark = os.urandom(8).hex()
    with Output(command.shell_line, log, on_line) as output, _ended_if_left(mark):
        try:
            child = _start(command, mark)
        except (FileNotFoundError, PermissionError) as error:
            output.feed(f"{error.filename}: {error.strerror}\n".encode())
            status, timed_out = 127, False
        else:
            timed_out = not _follow(child, mark, output, started + command.timeout, check)
            status = child.returncode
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


def _start(command: Command, mark: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command.argv,
        cwd=command.cwd,
        env=command.environment | {MARK: mark},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )


def _follow(
    child: subprocess.Popen[bytes],
    mark: str,
    output: Output,
    deadline: float,
    check: Callable[[], None],
) -> bool:
    """Read until the child exits (True) or the deadline passes, then end what it started."""
    assert child.stdout
    pipe = child.stdout.fileno()
    os.set_blocking(pipe, False)
    with child, selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        try:
            while child.poll() is None and time.monotonic() < deadline:
                check()
                if selector.select(_POLL_SECONDS) and not _read(pipe, output):
                    with suppress(subprocess.TimeoutExpired):
                        child.wait(_POLL_SECONDS)
            in_time = child.poll() is not None
        finally:
            _end_tree(child, mark)
        give_up = time.monotonic() + 1
        while _read(pipe, output) and time.monotonic() < give_up:
            pass
    return in_time


def _read(pipe: int, output: Output) -> bool:
    try:
        chunk = os.read(pipe, 1 << 16)
    except BlockingIOError:
        return False
    output.feed(chunk)
    return bool(chunk)


@contextmanager
def _ended_if_left(mark: str) -> Iterator[None]:
    """A signal may come while the child is being started, before anyone knows its ID."""
    try:
        yield
    except BaseException:
        _kill([], mark)
        raise


def _end_tree(child: subprocess.Popen[bytes], mark: str) -> None:
    victims = []
    if child.poll() is None:
        with suppress(psutil.Error):
            victims = psutil.Process(child.pid).children(recursive=True)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    _kill(victims, mark)


def _kill(victims: list[psutil.Process], mark: str) -> None:
    for _ in range(10):  # A dying process may still fork.
        victims += _marked(mark)
        if not victims:
            return
        while victims:
            with suppress(psutil.Error):
                victims.pop().kill()


def _marked(mark: str) -> list[psutil.Process]:
    needle = f"{MARK}={mark}".encode()
    found = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if needle in Path(f"/proc/{pid}/environ").read_bytes():
                found.append(psutil.Process(pid))
    return found
