"""Runs srun for the probe suite, which may be in a container that has no Slurm.

The suite's end is `probes/in_cell/launch/relay.py`. It sends a request and its own standard output,
gets srun's exit status back, and hangs up to end the step.
"""

import json
import os
import select
import socket
import struct
import subprocess
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from stackbisect.cluster.orders import agent_command
from stackbisect.cluster.steps import Steps

_POLL_SECONDS = 0.02
_SECONDS_TO_END = 10
_CREDENTIALS = struct.Struct("3i")


class Relay:
    """`failure` says if Slurm failed the ranks. The suite starts one set of ranks at a time."""

    def __init__(self, directory: Path, steps: Steps) -> None:
        self._directory, self._steps = directory, steps
        self.name, self.failure = f"stackbisect-{os.urandom(8).hex()}", ""
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(f"\0{self.name}")  # No file, so a container needs no mount for it.
        self._socket.listen()
        self._thread = threading.Thread(target=self._accept, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join(2 * _SECONDS_TO_END)
        self._socket.close()

    def _accept(self) -> None:
        while True:
            try:
                caller, _ = self._socket.accept()
            except OSError:
                return
            with caller, suppress(OSError, ValueError):
                peer = caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                if _CREDENTIALS.unpack(peer)[1] == os.getuid():
                    self._serve(caller)

    def _serve(self, caller: socket.socket) -> None:
        _, (output,), _, _ = socket.recv_fds(caller, 1, 1)
        with caller.makefile("rb") as stream, open(output, "wb") as sink:  # noqa: PTH123
            request = json.loads(stream.readline())
            srun = subprocess.Popen(
                self._argv(request),
                env=self._steps.variables,
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=sink,
            )
        while srun.poll() is None:
            if select.select([caller], [], [], _POLL_SECONDS)[0]:
                _end(srun)
                return
        # A rank's keeper exits with 0 however the rank ends. Only MPI ends a step of its own.
        if srun.returncode and request["ranks"] and request["mpi"] == "none":
            self.failure = f"lost its ranks (srun exits with {srun.returncode})"
        caller.sendall(str(srun.returncode).encode())

    def _argv(self, request: dict[str, Any]) -> list[str]:
        if not request["ranks"]:
            return ["srun", "--mpi=list"]
        srun = [*self._steps.srun(request["ranks"], request["mpi"]), f"--chdir={request['cwd']}"]
        return [*srun, *agent_command("rank", self._directory, *request["argv"])]


def _end(srun: subprocess.Popen[bytes]) -> None:
    srun.terminate()
    try:
        srun.wait(_SECONDS_TO_END)
    except subprocess.TimeoutExpired:
        srun.kill()
        srun.wait()
