"""One launch of N ranks, seen from the supervisor."""

from __future__ import annotations

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, Mapping

from ..events import DUMP, PLAN, STOP, Rank, fingerprints
from ..hangs.flight_recorder import EVENT
from ..masking import without_secrets
from ..plan import Invocation
from .launchers import ENTRY, RELAYED

_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.005, 0.1
_KEPT_BYTES = 1 << 16
_SETTLING_SECONDS = 10


class Launch:
    """Starts the launcher, and collects its output and the ranks' events.

    Leaving the `with` block ends every rank. `echo` passes the output on to standard error.
    """

    def __init__(
        self,
        work: Path,
        invocation: Invocation,
        plan: Mapping[str, Any],
        variables: Mapping[str, str],
        echo: bool,
    ) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="launch-", dir=work))
        self.size: int = plan["ranks"]
        self._ranks: dict[str, Rank] = {}
        self._tail, self._echo = b"", echo
        added = {**invocation.env, **variables}
        if plan["device"] == "gpu":
            added.update(self._nccl_logging({**os.environ, **added}))
        env = {**os.environ, "PYTHONUNBUFFERED": "1", **added}
        facts = {"given": fingerprints(env), "supervisor": [socket.gethostname(), os.getpid()]}
        (self.directory / PLAN).write_text(json.dumps({**plan, **facts}))
        if invocation.relayed:
            env[RELAYED] = json.dumps(self._for_other_nodes(env))
        argv = [*invocation.argv, str(ENTRY), "launch.wrapper", str(self.directory)]
        words = [*map("=".join, added.items()), *argv]
        self._accept(f"launching: {' '.join(map(shlex.quote, words))}\n".encode(errors="replace"))
        self._tail = b""
        self._launcher = subprocess.Popen(
            argv,
            cwd=None if plan["program"] else self.directory,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self) -> Launch:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        if self._tail[-1:] not in (b"", b"\n"):  # A rank was ended in the middle of a line.
            self._accept(b"\n")
        self._accept(self.nccl_log.encode())

    @property
    def ranks(self) -> list[Rank]:
        return sorted((it for it in self._ranks.values() if it.latest), key=lambda it: it.number)

    @property
    def status(self) -> int | None:
        """The launcher's exit status, or None while it runs."""
        return self._launcher.poll()

    @property
    def output(self) -> str:
        return self._tail.decode(errors="replace")

    @property
    def nccl_log(self) -> str:
        logs = sorted(self.directory.glob("nccl.*.log"))
        return "".join(log.read_text(errors="replace") for log in logs)

    def all_have(self, holds: Callable[[Rank], bool]) -> bool:
        return len(self.ranks) >= self.size and all(map(holds, self.ranks))

    def send(self, name: str) -> None:
        """Signals all ranks, by making a file of that name."""
        (self.directory / name).touch()

    def wait(self, until: Callable[[], bool], timeout: float, renewed: bool = False) -> bool:
        """Reads events until the condition holds. Returns False after `timeout` seconds.

        With `renewed`, each new event starts that time again.
        """
        started = time.monotonic()
        deadline = started + timeout
        while True:
            late = time.monotonic() > deadline
            if self._catch_up() and renewed:
                deadline, late = time.monotonic() + timeout, False
            if until():
                self._catch_up()
                return True
            if late:
                return False
            waited = time.monotonic() - started  # A long wait must not take the ranks' processor.
            time.sleep(min(max(_POLL_SECONDS, waited / 100), _SLOWEST_POLL_SECONDS))

    def take_stacks(self) -> None:
        """Has each living rank write its Python stack, and report its collectives."""
        self.send(DUMP)
        living = [rank for rank in self.ranks if "ended" not in rank.latest]
        self.wait(lambda: all(it.stack and EVENT in it.latest for it in living), _SETTLING_SECONDS)
        time.sleep(0.2)  # A stack is written line by line.

    def stop(self) -> None:
        """Has the wrappers end their ranks, and kills the launcher if it does not then exit."""
        self.send(STOP)
        self.wait(
            lambda: self.status is not None or all("ended" in it.latest for it in self.ranks),
            _SETTLING_SECONDS,
        )
        for number, seconds in ((0, 2), (signal.SIGTERM, 2), (signal.SIGKILL, 10)):
            if self.status is None:
                with suppress(OSError, subprocess.TimeoutExpired):
                    os.killpg(self._launcher.pid, number)
                    self._launcher.wait(seconds)
        self._reader.join(1)

    def _for_other_nodes(self, env: Mapping[str, str]) -> dict[str, object]:
        """Returns what a relay's ranks need beyond the task: the variables that the suite has set,
        the suite itself, and the directories that they share."""
        changed = [name for name in env if name == "PATH" or env[name] != os.environ.get(name)]
        shared = [self.directory, *self.directory.parent.glob("recorder-*")]
        return {
            "env": {name: env[name] for name in changed},
            "copied": [str(ENTRY.parent)],
            "shared": list(map(str, shared)),
        }

    def _nccl_logging(self, env: Mapping[str, str]) -> dict[str, str]:
        """Returns the variables that make NCCL log its INIT subsystem, which the proof is read
        from.
        """
        logging = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": f"{self.directory}/nccl.%h.%p.log"}
        chosen = env.get("NCCL_DEBUG_SUBSYS")
        if chosen:
            logging["NCCL_DEBUG_SUBSYS"] = "INIT" if chosen.startswith("^") else f"{chosen},INIT"
        return logging

    def _catch_up(self) -> bool:
        for name in os.listdir(self.directory):  # noqa: PTH208 (a glob costs ten times as much)
            if name.endswith(".events") and name not in self._ranks:
                self._ranks[name] = Rank(self.directory / name)
        return sum(rank.catch_up() for rank in self._ranks.values()) > 0

    def _read(self) -> None:
        assert self._launcher.stdout
        with self._launcher.stdout as pipe:
            for chunk in iter(lambda: os.read(pipe.fileno(), 1 << 16), b""):
                self._accept(chunk)

    def _accept(self, chunk: bytes) -> None:
        self._tail = (self._tail + chunk)[-_KEPT_BYTES:]
        chunk = without_secrets(chunk) if self._echo else b""
        with suppress(OSError):
            while chunk:
                chunk = chunk[os.write(sys.stderr.fileno(), chunk) :]
