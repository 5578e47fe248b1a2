"""The first node's part of a task: it runs the command, and has the others do theirs.

A result counts only if every node answers after the command has ended. So the ranks that outlive a
lost node, and fail for want of it, never give a verdict.
"""

from __future__ import annotations

import array
import json
import os
import select
import socket
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable

from .link import Link, in_background
from .mirror import Mirror, is_for_all
from .node import free_port, interfaces, kill, start
from .ranks import run_ranks, with_place
from .spec import LostError, Spec, update_state

_POLL_SECONDS = 0.01
_SECONDS_FOR_THE_REST = 10  # The node that caused a failure may be the last to exit.
_CREDENTIALS = struct.Struct("3i")


def run(directory: Path, spec: Spec, env: dict[str, str], output: int) -> dict[str, Any]:
    """Runs the task, and returns the status of each command that ended in time, by its node."""
    lead = _Lead(spec, env, output, _gather(directory, spec))
    began = time.monotonic()
    exits = lead.run_everywhere() if spec.everywhere else lead.run_here()
    seconds = time.monotonic() - began
    expected = len(spec.nodes) if spec.everywhere else 1
    return {"exits": exits, "expected": expected, "seconds": seconds, "silence": lead.finish()}


def _gather(directory: Path, spec: Spec) -> list[Link]:
    """Waits for the other nodes to connect, and returns their links in order."""
    links: dict[int, Link] = {}
    if not spec.nodes[1:]:
        return []
    with socket.socket() as server:
        server.bind(("", 0))
        server.listen(len(spec.nodes))
        # First the address that ssh came to, which the other nodes most likely reach too.
        own = [*os.environ.get("SSH_CONNECTION", "").split()[2:3], *interfaces()]
        addresses = sorted(dict.fromkeys(own), key=lambda it: it.startswith("127."))
        update_state(directory, port=server.getsockname()[1], addresses=addresses)
        while len(links) < len(spec.nodes) - 1:
            connection = server.accept()[0]
            try:
                link = Link(connection, spec)
                index = link.receive()[0]["index"]
            except OSError:
                connection.close()
                continue
            link.peer = spec.nodes[index]
            link.send()
            link.keep_alive()
            links[index] = link
    return [links[index] for index in sorted(links)]


class _Lead:
    def __init__(self, spec: Spec, env: dict[str, str], output: int, links: list[Link]) -> None:
        self._spec, self._env, self._output, self._links = spec, env, output, links
        self._deadline = time.monotonic() + spec.timeout
        self._mirror = Mirror(spec.scratch, self._send)
        self._ranks_output = output
        self._exits: dict[int, int] = {}  # By node, for the command or for the launch under way.
        self._finished: set[int] = set()
        self._lost: LostError | None = None
        for index, link in enumerate(links, 1):
            link.silence = 0
            in_background(self._listen, index, link)

    def run_here(self) -> list[tuple[int, int]]:
        """Runs the command on this node, and starts ranks on all of them whenever it asks."""
        spec, name = self._spec, f"stackbisect-{os.urandom(8).hex()}"
        with socket.socket(socket.AF_UNIX) as relay:
            relay.bind(f"\0{name}")  # No file, so a container needs no mount for it.
            relay.listen()
            offer = {"STACKBISECT_RELAY": f"{name} {len(spec.nodes)} agent"} if self._links else {}
            command = start(spec.argv, spec.cwd, {**self._env, **offer}, self._output)
            while command.poll() is None and self._is_in_time():
                if select.select([relay], [], [], _POLL_SECONDS)[0]:
                    with relay.accept()[0] as caller:
                        self._serve(caller)
        status = command.poll()
        kill(command)
        return [] if status is None else [(0, status)]

    def run_everywhere(self) -> list[tuple[int, int]]:
        """Runs the command on every node, until all have ended or one has failed."""
        spec, address = self._spec, self._links[0].own_address if self._links else "127.0.0.1"
        master = [address, free_port()]
        self._send(master=master)
        env = with_place(spec, self._env, master, address)
        command = start(spec.argv, spec.cwd, env, self._output)
        while len(self._exits) < len(spec.nodes) and self._is_in_time():
            time.sleep(_POLL_SECONDS)
            if command.poll() is not None:
                self._exits.setdefault(0, command.returncode)
            if any(list(self._exits.values())):
                self._deadline = min(self._deadline, time.monotonic() + _SECONDS_FOR_THE_REST)
        exits = list(self._exits.items())
        kill(command)
        return exits

    def finish(self) -> float:
        """Waits for each node to answer, and returns the longest that one has gone unheard."""
        self._send(finish=True)
        self._await(lambda: len(self._finished) == len(self._links))
        return max((link.silence for link in self._links), default=0)

    def _is_in_time(self) -> bool:
        if self._lost:
            raise self._lost
        return time.monotonic() < self._deadline

    def _await(self, holds: Callable[[], bool]) -> None:
        while not holds():
            self._is_in_time()
            time.sleep(_POLL_SECONDS)

    def _serve(self, caller: socket.socket) -> None:
        """Launches ranks for the suite, which sends where they print and then what to run."""
        peer = caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(peer)[1] != os.getuid():
            return
        passed = caller.recvmsg(1, socket.CMSG_LEN(4))[1]
        with caller.makefile("rb") as stream:
            line = stream.readline()
        if not (passed and line.endswith(b"\n")):  # The suite was quick to end its launcher.
            return
        self._ranks_output = array.array("i", passed[0][2])[0]
        try:
            self._launch(json.loads(line), caller)
        finally:
            descriptor, self._ranks_output = self._ranks_output, self._output
            os.close(descriptor)
        with suppress(OSError):
            caller.sendall(b"0")

    def _launch(self, launch: dict[str, Any], caller: socket.socket) -> None:
        spec, address, exits = self._spec, self._links[0].own_address, self._exits
        root = os.path.realpath(spec.scratch)
        for key in ("copied", "shared"):
            launch[key] = [os.path.relpath(it, root) for it in launch[key]]
        launch["store"] = f"tcp://{address}:{free_port()}"
        exits.clear()
        self._mirror.push([*launch["copied"], *launch["shared"]])
        self._send(launch=launch)

        def goes_on(has_ranks: bool) -> bool:
            is_wanted = self._is_in_time() and not select.select([caller], [], [], 0)[0]
            is_running = has_ranks or len(exits) < len(self._links)
            return is_wanted and is_running and not any(list(exits.values()))

        own = run_ranks(spec, self._env, launch, address, self._ranks_output, self._mirror, goes_on)
        self._send(end=True)
        self._await(lambda: len(exits) == len(self._links))
        # A rank's wrapper exits with 0 however the rank ends.
        for index, status in ((0, own), *exits.items()):
            if status:
                node = spec.nodes[index]
                raise LostError(f"lost the ranks on {node} (status {status})", node)

    def _send(self, payload: bytes = b"", **message: Any) -> None:
        if is_for_all(message.get("file", "")):
            for link in self._links:
                link.send(payload, **message)

    def _listen(self, index: int, link: Link) -> None:
        try:
            for message, payload in link.messages():
                if "file" in message:
                    self._mirror.accept(message, payload)
                    for other in self._links if is_for_all(message["file"]) else ():
                        if other is not link:
                            other.send(payload, **message)
                elif "status" in message:
                    self._exits[index] = message["status"]
                elif "finished" in message:
                    self._finished.add(index)
                    return
                with suppress(OSError):
                    while payload and "output" in message:
                        payload = payload[os.write(self._ranks_output, payload) :]
        except LostError as error:
            self._lost = self._lost or error
        except OSError as error:
            self._lost = self._lost or LostError(f"failed: {error}")
