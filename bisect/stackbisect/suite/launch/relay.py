"""The launcher in a job of stackbisect's: it asks the job's agent to start the ranks."""

from __future__ import annotations

import array
import json
import os
import socket
import sys
from pathlib import Path

from .launchers import RELAYED


def main(name: str, ranks: str = "0", mpi: str = "none", *argv: str) -> None:
    """Asks the agent to run `argv` on that many ranks, and exits with their launcher's status.

    With no ranks, srun lists its MPI types.
    """
    request = {"ranks": int(ranks), "mpi": mpi, "argv": argv, "cwd": str(Path.cwd())}
    request.update(json.loads(os.environ.get(RELAYED, "{}")))
    with socket.socket(socket.AF_UNIX) as agent:
        agent.connect(f"\0{name}")
        output = array.array("i", [sys.stdout.fileno()])
        agent.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, output)])
        agent.sendall(json.dumps(request).encode() + b"\n")
        status = agent.recv(16)
    sys.exit(int(status or 1))
