"""Does for ranks that srun started what horovodrun and torchrun do for theirs.

They learn each other's places through the launch's directory. Horovod's Gloo also wants a store
that speaks HTTP: each keeper serves its own rank one, on the loopback, from that directory.
"""

from __future__ import annotations

import fcntl
import json
import os
import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

from .events import is_there

_POLL_SECONDS = 0.01
_SIOCGIFADDR = 0x8915
_LOOPBACK = "127.0.0.1"


class Meeting:
    """Made before the keeper forks. `hosts` names whose variables the rank gets, if any."""

    def __init__(self, directory: Path, rank: int, size: int, hosts: str) -> None:
        self._directory, self._rank, self._size = directory / "meeting", rank, size
        self._directory.mkdir(exist_ok=True)
        self._hosts = hosts
        self._store = _Store(self._directory) if hosts == "horovod" else None

    def serve(self) -> None:
        """In the keeper."""
        if self._store:
            threading.Thread(target=self._store.serve_forever, daemon=True).start()

    def attend(self) -> None:
        """In the rank. The user's own variables stay as they are."""
        own = [os.environ["SLURM_NODEID"], os.environ.get("SLURM_LAUNCH_NODE_IPADDR", _LOOPBACK)]
        nodes, launched_from = zip(*self._gather("place", own))
        # A node's own name often means its loopback, so the network is the one that srun used.
        far = [address for address in launched_from if not address.startswith("127.")]
        address = _own_address(far[0]) if far and len(set(nodes)) > 1 else _LOOPBACK
        interface = _interface_of(address)
        variables = {"GLOO_SOCKET_IFNAME": interface, "HOROVOD_GLOO_IFACE": interface}
        if address != _LOOPBACK and "OMPI_MCA_btl_tcp_if_exclude" not in os.environ:
            # As horovodrun does. Open MPI waits for ever on a network that others cannot reach.
            variables["OMPI_MCA_btl_tcp_if_include"] = interface
        if self._store:
            self._store.server_close()
            variables.update(self._for_horovod(nodes, self._store.server_address[1]))
        elif self._hosts == "torch":
            variables.update(self._for_torch(nodes, address))
        for name, value in variables.items():
            if value:
                os.environ.setdefault(name, value)

    def _for_horovod(self, nodes: tuple[str, ...], port: int) -> dict[str, str]:
        local = [nodes[:rank].count(node) for rank, node in enumerate(nodes)]
        node, local_rank = nodes[self._rank], local[self._rank]
        variables = {
            "CONTROLLER": "gloo",
            "CPU_OPERATIONS": "gloo",
            "GLOO_RENDEZVOUS_ADDR": _LOOPBACK,
            "GLOO_RENDEZVOUS_PORT": port,
            "HOSTNAME": f"node{node}",
            "RANK": self._rank,
            "SIZE": self._size,
            "LOCAL_RANK": local_rank,
            "LOCAL_SIZE": nodes.count(node),
            "CROSS_RANK": local[: self._rank].count(local_rank),
            "CROSS_SIZE": local.count(local_rank),
        }
        return {f"HOROVOD_{name}": str(value) for name, value in variables.items()}

    def _for_torch(self, nodes: tuple[str, ...], address: str) -> dict[str, str]:
        with socket.socket() as placeholder:
            placeholder.bind((address, 0))
            master = self._gather("master", placeholder.getsockname())[0]
        variables = {
            "MASTER_ADDR": master[0],
            "MASTER_PORT": master[1],
            "RANK": self._rank,
            "WORLD_SIZE": self._size,
            "LOCAL_RANK": nodes[: self._rank].count(nodes[self._rank]),
            "LOCAL_WORLD_SIZE": nodes.count(nodes[self._rank]),
        }
        return {name: str(value) for name, value in variables.items()}

    def _gather(self, what: str, own: object) -> list[Any]:
        files = [self._directory / f"{what}-{rank}" for rank in range(self._size)]
        _put(files[self._rank], json.dumps(own).encode())
        for file in files:
            while not is_there(file):
                time.sleep(_POLL_SECONDS)
        return [json.loads(file.read_bytes()) for file in files]


class _Store(HTTPServer):
    """A rank deletes a scope when it has met the others there, and may then meet them again."""

    def __init__(self, directory: Path) -> None:
        super().__init__((_LOOPBACK, 0), _Request)
        self.directory = directory
        self.rounds: Counter[str] = Counter()

    def server_bind(self) -> None:
        self.socket.bind(self.server_address)  # Without looking up the host's name.
        self.server_address = self.socket.getsockname()


class _Request(BaseHTTPRequestHandler):
    server: _Store

    def do_GET(self) -> None:
        self._answer(self._file.read_bytes() if is_there(self._file) else None)

    def do_PUT(self) -> None:
        _put(self._file, self.rfile.read(int(self.headers["Content-Length"])))
        self._answer(b"")

    def do_DELETE(self) -> None:
        self.server.rounds[self._scope] += 1
        self._answer(b"")

    def log_message(self, *_: object, **__: object) -> None:
        pass

    @property
    def _scope(self) -> str:
        return self.path.strip("/").partition("/")[0]

    @property
    def _file(self) -> Path:
        name = f"store-{self.server.rounds[self._scope]}-{self.path.encode().hex()}"
        return self.server.directory / name

    def _answer(self, body: bytes | None) -> None:
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        self.wfile.write(body or b"")


def _put(file: Path, content: bytes) -> None:
    partial = file.with_name(f"{file.name}.partial")
    partial.write_bytes(content)
    partial.replace(file)


def _own_address(peer: str) -> str:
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
