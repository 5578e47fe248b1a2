"""The files through which ranks report to the supervisor, and get its signals.

Files work under every launcher and across nodes, and need nothing of the stack under test.
"""

from __future__ import annotations

import json
import os
import socket
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PLAN, DUMP, STOP = "plan.json", "dump", "stop"


def job_signal(number: int) -> str:
    """Returns the name of the file that lets the ranks begin a job.

    The one past the last job lets them exit.
    """
    return f"job-{number}"


def is_there(file: Path) -> bool:
    """Returns whether the file exists, though another node may have just made it.

    NFS remembers for up to a minute that a name was missing, unless the directory is opened.
    """
    with suppress(OSError):
        os.close(os.open(file.parent, os.O_RDONLY))
    return file.exists()


def node_name() -> str:
    """Returns this node's name as the user knows it. A pod's host name is not its node's."""
    return os.environ.get("STACKBISECT_NODE") or socket.gethostname()


def own_file(directory: Path, suffix: str) -> Path:
    """Returns a file of this process's own, whichever nodes write to the directory."""
    return directory / f"{node_name().replace('/', '-')}-{os.getpid()}{suffix}"


class Reporter:
    """Writes one rank's events. The rank and its wrapper append to the same file."""

    def __init__(self, directory: Path, across_nodes: bool = False) -> None:
        self._across_nodes = across_nodes
        self.file = own_file(directory, ".events")
        self._descriptor = os.open(self.file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)

    def report(self, event: str, **fields: Any) -> None:
        os.write(self._descriptor, json.dumps({"event": event, **fields}).encode() + b"\n")
        if self._across_nodes:
            os.fsync(self._descriptor)


@dataclass
class Rank:
    """What one rank has reported so far: the latest event of each kind, and how many steps."""

    file: Path
    latest: dict[str, Any] = field(default_factory=dict)
    steps: int = 0
    _read: int = 0

    @property
    def number(self) -> int:
        """The rank that the launcher gave it, or -1 before it has started."""
        return int(self.latest.get("started", {}).get("rank", -1))

    @property
    def failed(self) -> bool:
        return "raised" in self.latest or bool(self.latest.get("ended", {}).get("status"))

    @property
    def stack(self) -> str:
        file = self.file.with_suffix(".stack")
        return file.read_text(errors="replace") if file.exists() else ""

    def has_done(self, job: int) -> bool:
        return bool(self.latest.get("done", {}).get("job", -1) >= job)

    def catch_up(self) -> bool:
        """Reads the events that are new, and returns whether there were any."""
        with self.file.open("rb") as file:
            file.seek(self._read)
            lines = file.read().split(b"\n")[:-1]
        for line in lines:
            self._read += len(line) + 1
            event = json.loads(line)
            self.latest[event["event"]] = event
            self.steps += event["event"] == "step"
        return bool(lines)


def fingerprints(env: dict[str, str]) -> dict[str, int]:
    """Returns a checksum of each variable.

    That tells which ones a launcher changed, with no secret written to a file.
    """
    return {name: fingerprint(value) for name, value in env.items()}


def fingerprint(value: str) -> int:
    return zlib.crc32(os.fsencode(value))
