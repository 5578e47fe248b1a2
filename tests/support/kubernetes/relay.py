"""Passes connections from this machine's loopback into a network that has no link to it."""

import ctypes
import os
import socket
import threading
from contextlib import suppress
from pathlib import Path

_CLONE_NEWNET = 0x40000000


class Relay:
    """Listens on `address`. While `is_down`, it drops each new connection."""

    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._open = set()
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.is_down = False

    def start(self, pid, port):
        """Leads to this port in the network of that process."""
        threading.Thread(target=self._serve, args=(pid, port), daemon=True).start()

    def cut(self):
        """Drops every open connection."""
        for connection in self._open.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _serve(self, pid, port):
        # Only this thread and those it starts change their network. The listener keeps its own.
        with Path(f"/proc/{pid}/ns/net").open("rb") as network:
            if ctypes.CDLL(None, use_errno=True).setns(network.fileno(), _CLONE_NEWNET):
                raise OSError(os.strerror(ctypes.get_errno()))
        with suppress(OSError):
            while True:
                outer, _ = self._listener.accept()
                threading.Thread(target=self._join, args=(outer, port), daemon=True).start()

    def _join(self, outer, port):
        with suppress(OSError), outer, socket.create_connection(("127.0.0.1", port)) as inner:
            if self.is_down:
                return
            for end in (outer, inner):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._open |= {outer, inner}
            back = threading.Thread(target=_copy, args=(inner, outer), daemon=True)
            back.start()
            _copy(outer, inner)
            back.join()
            self._open -= {outer, inner}


def _copy(source, sink):
    with suppress(OSError):
        while data := source.recv(1 << 18):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
