"""The connection to one node's agent. It is made again whenever it breaks."""

import base64
import json
import shlex
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from stackbisect.executors.remote.agent.spec import MARK, Spec
from stackbisect.executors.remote.cluster import Channel, Job, Machine, NodeLostError

_BEAT_SECONDS = 1
_MUTE_SECONDS = 20  # After which the connection is given up, and another is tried.
_LOST_SECONDS = 90  # After which the node is.
_SECONDS_TO_CLEAR = 12
_BOOT = """\
import importlib.util, json, os, sys
if sys.version_info < (3, 7): sys.exit("its Python is older than 3.7")
data = b""
while len(data) < {size}: data += os.read(0, {size} - len(data)) or sys.exit(1)
sources = json.loads(data)
class Agent:
    def find_spec(name, *_):
        if name in sources:
            return importlib.util.spec_from_loader(name, Agent, is_package="." not in name)
    def create_module(spec): pass
    def exec_module(it): exec(compile(sources[it.__name__], it.__name__, "exec"), vars(it))
sys.meta_path.insert(0, Agent)
importlib.import_module("stackbisect_agent.session").main()
"""


@cache
def _sources() -> bytes:
    files = Path(__file__).with_name("agent").glob("*.py")
    texts = {f"stackbisect_agent.{it.stem}": it.read_text(encoding="utf-8") for it in files}
    return json.dumps({**texts, "stackbisect_agent": ""}).encode()


class Connection:
    """Follows the task in a node's `directory`, in a thread of its own.

    `state` is the latest that the agent has sent. `error` says why the node was given up.
    """

    def __init__(
        self,
        job: Job,
        machine: Machine,
        python: str,
        directory: str,
        on_output: Callable[[bytes], object],
    ) -> None:
        self.name, self._job, self._machine = machine.name, job, machine
        self._directory, self._on_output = directory, on_output
        boot = _BOOT.format(size=len(_sources()))
        self._script = f"exec {shlex.join([python, '-ISB', '-Xutf8', '-c', boot])}"
        self.state: dict[str, Any] = {}
        self.error: BaseException | None = None
        self.is_cleared = False
        self._spec: Spec | None = None
        self._offset, self._heard = 0, 0.0
        self._clearing, self._given_up = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def open(self, spec: Spec | None) -> None:
        """Starts the task, or with no spec finds the one that was started before."""
        self._spec, self._heard = spec, time.monotonic()
        self._thread.start()

    def clear(self) -> None:
        """Tells the agent to end the task and delete its files. `close` waits for that."""
        self._clearing.set()

    def close(self) -> None:
        if self._thread.is_alive():
            self._thread.join(_SECONDS_TO_CLEAR)
        self._given_up.set()

    def _follow(self) -> None:
        try:
            while not self._given_up.is_set():
                is_last = self._clearing.is_set()
                try:
                    with self._machine.shell(self._script) as channel:
                        return self._talk(channel)
                except (NodeLostError, OSError) as error:
                    is_late = time.monotonic() - self._heard > _LOST_SECONDS
                    if is_last or is_late or self._job.why_lost():
                        why = error.cause if isinstance(error, NodeLostError) else f"{error}."
                        cause = f"{self.name} cannot be reached: {why}"
                        raise NodeLostError(cause, "Check that node.", [self.name]) from error
                self._clearing.wait(1)
        except _NoAgentError as error:
            cause = f"The agent does not run on {self.name}: {error}."
            self.error = NodeLostError(cause, "It needs Python 3.7 or later.", [self.name])
        except BaseException as error:
            self.error = error

    def _talk(self, channel: Channel) -> None:
        """Passes on what the agent says, until it has cleared the task away."""
        stream, pending = channel.stream, b""
        spec = asdict(self._spec) if self._spec and not self.state else None
        with suppress(ConnectionError):  # The status says why.
            _send(stream, _sources(), directory=self._directory, spec=spec, offset=self._offset)
            beaten = heard = time.monotonic()
            is_told = False
            while not self._given_up.is_set():
                if time.monotonic() - heard > _MUTE_SECONDS:
                    raise TimeoutError("it does not answer")
                if self._clearing.is_set() and not is_told:
                    _send(stream, clear=(is_told := True))
                elif time.monotonic() - beaten > _BEAT_SECONDS and not is_told:
                    _send(stream, beat=(beaten := time.monotonic()))
                stream.settimeout(0.02)
                try:
                    chunk = stream.recv(1 << 20)
                except TimeoutError:
                    continue
                if not chunk:
                    break
                heard = time.monotonic()
                *lines, pending = (pending + chunk).split(b"\n")
                if any(map(self._accept, lines)):
                    return
        status, errors = channel.wait(5)
        if status and errors.strip() and not self.state:
            raise _NoAgentError(errors.strip().splitlines()[-1].rstrip("."))
        raise ConnectionError("the connection ended")

    def _accept(self, line: bytes) -> bool:
        """Takes in a line, and returns whether it is the last."""
        if not line.startswith(MARK.encode()):
            return False
        message, self._heard = json.loads(line[len(MARK) :]), time.monotonic()
        if "output" in message:
            self._on_output(chunk := base64.b64decode(message["output"]))
            self._offset += len(chunk)
        self.state = message.get("state", self.state)
        self.is_cleared = bool(message.get("cleared"))
        return "cleared" in message


class _NoAgentError(Exception):
    """The node's Python could not run the agent, and would not on another connection."""


def _send(stream: socket.socket, before: bytes = b"", **message: object) -> None:
    stream.settimeout(_MUTE_SECONDS)
    stream.sendall(before + json.dumps(message).encode() + b"\n")
