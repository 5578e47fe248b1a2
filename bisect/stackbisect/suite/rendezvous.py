"""Lets ranks that srun or an agent started find each other, as a framework's own launcher would.

They exchange their places through the launch's directory, and set the variables that follow.
"""

from __future__ import annotations

import fcntl
import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Sequence

from .events import is_there, node_name

_POLL_SECONDS = 0.01
_SIOCGIFADDR = 0x8915
LOOPBACK = "127.0.0.1"


class Rendezvous:
    """Chooses one rank's network interface. An adapter's subclass adds its framework's variables.

    It is made in the rank wrapper, before that forks the rank.
    """

    def __init__(self, directory: Path, rank: int, size: int) -> None:
        self.directory, self.rank, self.size = directory / "rendezvous", rank, size
        self.directory.mkdir(exist_ok=True)

    def serve(self) -> None:
        """Starts whatever server the rank needs. It is called in the rank wrapper."""

    def variables(self, nodes: Sequence[str], address: str, interface: str) -> dict[str, object]:
        """Returns the framework's variables, from each rank's node and this rank's network."""
        return {}

    def join(self) -> None:
        """Waits for all ranks, and sets the variables that the user has not. The rank calls it."""
        nodes, address = self._places()
        interface = _interface_of(address)
        variables = {"GLOO_SOCKET_IFNAME": interface, **self.variables(nodes, address, interface)}
        if address != LOOPBACK and "OMPI_MCA_btl_tcp_if_exclude" not in os.environ:
            # Open MPI waits for ever on a network that the other ranks cannot reach.
            variables["OMPI_MCA_btl_tcp_if_include"] = interface
        for name, value in variables.items():
            if value != "":
                os.environ.setdefault(name, str(value))

    def _places(self) -> tuple[Sequence[str], str]:
        """Returns each rank's node, and this rank's address.

        A node's own name often means its loopback, so the network is the launcher's.
        """
        if "STACKBISECT_ADDRESS" in os.environ:
            return self.gather("place", node_name()), os.environ["STACKBISECT_ADDRESS"]
        own = [os.environ["SLURM_NODEID"], os.environ.get("SLURM_LAUNCH_NODE_IPADDR", LOOPBACK)]
        nodes, launched_from = zip(*self.gather("place", own))
        far = [address for address in launched_from if not address.startswith("127.")]
        return nodes, _own_address(far[0]) if far and len(set(nodes)) > 1 else LOOPBACK

    def gather(self, what: str, own: object) -> list[Any]:
        """Publishes this rank's value, waits for those of all ranks, and returns them in order."""
        files = [self.directory / f"{what}-{rank}" for rank in range(self.size)]
        write_whole(files[self.rank], json.dumps(own).encode())
        for file in files:
            while not is_there(file):
                time.sleep(_POLL_SECONDS)
        return [json.loads(file.read_bytes()) for file in files]


def write_whole(file: Path, content: bytes) -> None:
    """Writes a file so that no reader sees a part of it."""
    partial = file.with_name(f"{file.name}.partial")
    partial.write_bytes(content)
    partial.replace(file)


def _own_address(peer: str) -> str:
    """Returns this host's address on the route to `peer`, or nothing if there is no route."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route, suppress(OSError):
        route.connect((peer, 9))  # Nothing is sent.
        return str(route.getsockname()[0])
    return ""


def _interface_of(address: str) -> str:
    with socket.socket() as asker:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(asker, _SIOCGIFADDR, name.encode().ljust(256, b"\0"))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return ""
