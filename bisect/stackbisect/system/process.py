"""Starts every process that stackbisect needs, and cancels them when the user interrupts.

`run` is the way to run a command. It has a deadline and a bounded log, and works under
`subreaper.py`, so that nothing that the command starts outlives it. Three cases cannot wait for
captured output: `attach` gives a command the terminal, `start` connects one to a socket or a pipe,
and `become` replaces this process.
"""

import atexit
import codecs
import json
import os
import selectors
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn, Self

from stackbisect.model.errors import InfraError
from stackbisect.suite.credentials import KEY_START
from stackbisect.system import leftovers
from stackbisect.system.redaction import redact, remember_private_keys

KEPT_CHARACTERS = 2_000_000
_LOGGED_BYTES = 50_000_000
_LONGEST_LINE, _LONGEST_WORD = 100_000, 10_000
_POLL_SECONDS = 0.1
_SECONDS_TO_END = 4
_SUBREAPER_PROGRAM = Path(__file__).with_name("subreaper.py")

_cancelled = threading.Event()
_own_stop: ContextVar[threading.Event | None] = ContextVar("own stop", default=None)
_idle: list["Subreaper"] = []

LineHandler = Callable[[str], None]
Excerpting = Callable[[str], str]
"""Returns the few lines of a text that matter for judging it."""


@dataclass(frozen=True)
class Command:
    """A program to run, with its deadline in seconds.

    `env` is added to this process's environment, or replaces it if `sealed`. A command that
    `tidies` cleans up after an interruption, so it is not cancelled with the others. One that
    `outlives` goes on when the run is killed, for the resumed run to wait for.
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
        """Returns the command as a line to paste into a shell, with secrets masked."""
        settings = [f"{name}={value}" for name, value in self.env.items()]
        prefix = ["env", "-i"] if self.sealed else ["env"] if settings else []
        line = shlex.join([*prefix, *settings, *self.argv])
        return redact(f"cd {shlex.quote(str(self.cwd))} && {line}" if self.cwd else line)


@dataclass(frozen=True)
class Completed:
    """How a command ended. `status` is negative for a signal; `output` is both streams' end."""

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
    """Runs a command until it ends or its deadline passes.

    Its output is appended to `log`, and each line is passed to `on_line`. As in a shell, a missing
    program gives status 127.
    """
    check: Callable[[], None] = (lambda: None) if command.tidies else raise_if_cancelled
    check()
    started = time.monotonic()
    with Output(command.shell_line, log, on_line) as output:
        ended = _follow(command, output, started + command.timeout, check)
    status, timed_out = -signal.SIGKILL if ended is None else ended, ended is None
    return Completed(status, output.text, timed_out, time.monotonic() - started, command.shell_line)


def attach(command: Command) -> int:
    """Runs an interactive command on the terminal, with no deadline, and returns its exit code."""
    previous = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        status = subprocess.call(command.argv, cwd=command.cwd, env=command.environment)
    finally:
        signal.signal(signal.SIGINT, previous)
    return status if status >= 0 else 128 - status


def start(
    argv: Sequence[str],
    *,
    stdout: int,
    stdin: int = subprocess.DEVNULL,
    stderr: int = subprocess.DEVNULL,
    env: Mapping[str, str] | None = None,
    own_session: bool = False,
) -> subprocess.Popen[bytes]:
    """Starts a program on these file descriptors, and returns without waiting for it.

    It has no deadline, log or subreaper, so the caller must see that it ends. `env` replaces this
    process's environment. In its `own_session`, it does not get the terminal's Ctrl-C.
    """
    return subprocess.Popen(
        argv, stdin=stdin, stdout=stdout, stderr=stderr, env=env, start_new_session=own_session
    )


def stop(child: subprocess.Popen[bytes], seconds: float) -> None:
    """Ends a program from `start` with SIGTERM, or with SIGKILL if it takes longer than this."""
    child.terminate()
    try:
        child.wait(seconds)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()


def become(argv: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    """Replaces this process with the program, which keeps its process ID and its streams."""
    os.execvpe(argv[0], list(argv), env)


def cancel_all(cancelled: bool = True) -> None:
    """Makes every thread that waits for a command end it, as only the main thread sees Ctrl-C."""
    if cancelled:
        _cancelled.set()
    else:
        _cancelled.clear()


@contextmanager
def cancelled_by(stop: threading.Event) -> Iterator[None]:
    """Lets `stop` interrupt this thread alone, as `cancel_all` does every thread."""
    before = _own_stop.set(stop)
    try:
        yield
    finally:
        _own_stop.reset(before)


def raise_if_cancelled() -> None:
    if _cancelled.is_set() or ((stop := _own_stop.get()) and stop.is_set()):
        raise KeyboardInterrupt


def pause(seconds: float) -> None:
    """Sleeps, and raises KeyboardInterrupt as soon as the run is cancelled, in any thread."""
    _cancelled.wait(seconds)
    raise_if_cancelled()


class Output:
    """Appends the command line and what it prints to `log`, and keeps the end for judging."""

    def __init__(self, command_line: str, log: Path | None, on_line: LineHandler | None) -> None:
        self._on_line = on_line
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unfinished_line = ""
        self._tail: deque[str] = deque()
        self._tail_size = 0
        self._total_size = 0
        self._log = log.open("a", encoding="utf-8", errors="replace", buffering=1) if log else None
        self._write(f"$ {command_line}\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._accept(self._unfinished_line + self._decoder.decode(b"", final=True))
        if self._total_size > _LOGGED_BYTES:
            self._write(f"\n[the log is cut here; the end follows]\n{self.text}")
        if self._log:
            self._log.close()

    @property
    def text(self) -> str:
        """Returns the end of the output, which is complete only after the `with` block."""
        return "".join(self._tail)

    def feed(self, chunk: bytes) -> None:
        pending = self._unfinished_line + self._decoder.decode(chunk)
        end = pending.rfind("\n") + 1
        if len(pending) - end > _LONGEST_LINE:  # Cut between words, to keep a secret whole.
            end = max(pending.rfind(gap, -_LONGEST_WORD) for gap in " \r") + 1 or len(pending)
        if key := KEY_START.search(pending, max(pending.rfind("-----END"), 0)):
            end = min(end, key.start()) if len(pending) - key.start() < _LONGEST_WORD else end
        self._unfinished_line = pending[end:]
        self._accept(pending[:end])

    def _accept(self, text: str) -> None:
        if not text:
            return
        remember_private_keys(text)
        if self._total_size <= _LOGGED_BYTES:
            self._total_size += len(text.encode())
        if self._total_size <= _LOGGED_BYTES:
            self._write(text)
        self._tail.append(text)
        self._tail_size += len(text)
        while self._tail_size - len(self._tail[0]) > KEPT_CHARACTERS:
            self._tail_size -= len(self._tail.popleft())
        if self._on_line:
            for line in text.splitlines():
                self._on_line(line)

    def _write(self, text: str) -> None:
        if self._log:
            self._log.write(redact(text))


class EarlierLines:
    """Keeps an excerpt of an output's lines, for when only its end is kept as a whole."""

    def __init__(self, excerpt: Excerpting) -> None:
        self._excerpt, self._kept = excerpt, ""
        self._lines: list[str] = []
        self._size = self._total_size = 0

    def add(self, line: str) -> None:
        self._lines.append(line)
        self._size += len(line) + 1
        if self._size > KEPT_CHARACTERS // 4:  # Later lines are still in the kept end.
            self._kept = self._excerpt(self._kept + "\n".join([*self._lines, ""]))
            self._total_size += self._size
            self._lines, self._size = [], 0

    def before(self, end: str) -> str:
        """Returns the end of the output, after the excerpt if the end is not all of it."""
        return self._kept + end if self._total_size + self._size > len(end) + 1 else end


class Subreaper:
    """A running `subreaper.py`, which runs one command at a time and is then reused."""

    def __init__(self) -> None:
        self._directory = _current_directory()
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-Xutf8", str(_SUBREAPER_PROGRAM)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._mark = leftovers.mark_of(self._process.pid)
        self._busy = False
        leftovers.end_processes()

    @property
    def is_ready(self) -> bool:
        alive = self._process.poll() is None
        return alive and not self._busy and self._directory == _current_directory()

    def fileno(self) -> int:
        """Returns a descriptor that is readable once the command and its descendants have ended."""
        return self._socket.fileno()

    def start(
        self,
        argv: Sequence[str],
        cwd: Path | None,
        env: Mapping[str, str],
        output: int,
        outlives: bool,
    ) -> None:
        marked = env if outlives else {**env, **self._mark}
        encoded = {_as_utf8(name): _as_utf8(value) for name, value in marked.items()}
        request = ([*map(_as_utf8, argv)], cwd and _as_utf8(cwd), encoded, outlives)
        self._busy = True
        with suppress(ConnectionError):  # `status` reports it.
            socket.send_fds(self._socket, [b"."], [output])
            self._socket.sendall(f"{json.dumps(request)}\n".encode())

    def status(self) -> int:
        """Waits for the command's exit status. Raises the error that kept it from starting."""
        try:
            with self._socket.makefile("rb") as stream:
                reply = json.loads(stream.readline())
        except (json.JSONDecodeError, ConnectionError) as error:
            raise InfraError(
                "The process that watches over a command was killed.",
                "Check that the machine has memory to spare.",
            ) from error
        self._busy = False
        if "os_error" in reply:
            number, why, file = reply["os_error"]
            raise OSError(number, why, file.encode(errors="surrogateescape") or None)
        if "value_error" in reply:
            raise ValueError(reply["value_error"])
        return int(reply["status"])

    def close(self) -> None:
        """Ends the subreaper, and its command if one is running."""
        with suppress(OSError), self._socket:
            self._socket.send(b".")
        with suppress(subprocess.TimeoutExpired):
            if self._process.wait(_SECONDS_TO_END):
                leftovers.end_processes()


def _as_utf8(word: str | Path) -> str:
    """Returns the text that the subreaper, which is in UTF-8 mode, encodes to the same bytes."""
    return os.fsencode(word).decode(errors="surrogateescape")


@contextmanager
def _borrowed_subreaper() -> Iterator[Subreaper]:
    subreaper = _idle_or_new_subreaper()
    try:
        yield subreaper
    finally:
        if subreaper.is_ready:
            _idle.append(subreaper)
        else:
            subreaper.close()


def _idle_or_new_subreaper() -> Subreaper:
    with suppress(IndexError):
        while not (subreaper := _idle.pop()).is_ready:
            subreaper.close()
        return subreaper
    return Subreaper()


def _current_directory() -> tuple[int, int]:
    """Returns the identity of the working directory, which a subreaper's commands inherit."""
    found = Path("/proc/self/cwd").stat()
    return found.st_dev, found.st_ino


@atexit.register
def _close_idle_subreapers() -> None:
    while _idle:
        _idle.pop().close()


def _follow(
    command: Command, output: Output, deadline: float, check: Callable[[], None]
) -> int | None:
    """Runs the command and reads its output. Returns its status, or None at the deadline.

    By then, all that the command started has ended.
    """
    pipe, write_end = os.pipe()
    try:
        os.set_blocking(pipe, False)
        with _borrowed_subreaper() as subreaper:
            subreaper.start(
                command.argv, command.cwd, command.environment, write_end, command.outlives
            )
            in_time = _read_until_ended(pipe, subreaper, output, deadline, check)
            status = _status(subreaper, output) if in_time else None
        give_up = time.monotonic() + 1
        while _read(pipe, output) and time.monotonic() < give_up:
            pass
    finally:
        os.close(pipe)
        os.close(write_end)
    return status


def _read_until_ended(
    pipe: int, subreaper: Subreaper, output: Output, deadline: float, check: Callable[[], None]
) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        selector.register(subreaper, selectors.EVENT_READ)
        while True:
            is_late = time.monotonic() > deadline
            ready = selector.select(0 if is_late else _POLL_SECONDS)
            if any(key.fileobj is subreaper for key, _ in ready):
                return True
            if is_late:
                return False
            check()
            _read(pipe, output)


def _status(subreaper: Subreaper, output: Output) -> int:
    try:
        return subreaper.status()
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
