"""A command in a pod, as a socket: it speaks Kubernetes' exec protocol over a WebSocket."""

import json
import select
import socket
import ssl
import threading
import time
from contextlib import suppress

from websocket import ABNF, WebSocket, WebSocketException, frame_buffer

from stackbisect.executors.kubernetes.objects import field, items
from stackbisect.executors.remote.cluster import NodeLostError
from stackbisect.system.process import raise_if_cancelled

# The first byte of a message says which stream it belongs to.
_INPUT, _OUTPUT, _ERRORS, _STATUS, _CLOSE = 0, 1, 2, 3, 255
_CHUNK_BYTES, _MOST_ERROR_BYTES = 1 << 16, 4000
_PING_SECONDS, _SILENCE_SECONDS = 15, 120  # Load balancers drop a connection that is quiet.
_NOT_READY = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class ExecChannel:
    """One thread moves the bytes both ways, since a TLS connection cannot be shared by two."""

    def __init__(self, connection: WebSocket, pod: str, node: str) -> None:
        assert connection.sock
        self._socket, self._pod, self._node = connection.sock, pod, node
        self._can_end_input = str(connection.getsubprotocol()).startswith("v5")
        self.stream, self._inner = socket.socketpair()
        self._frames = frame_buffer(self._receive, skip_utf8_validation=True)
        self._outgoing = bytearray()
        self._received = {_OUTPUT: bytearray(), _ERRORS: bytearray(), _STATUS: bytearray()}
        self._current, self._input_is_open = _OUTPUT, True
        self._heard = self._pinged = time.monotonic()
        self._problem, self._ended = "", threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def wait(self, seconds: float) -> tuple[int, str]:
        give_up = time.monotonic() + seconds
        while not self._ended.wait(min(0.2, seconds)):
            raise_if_cancelled()
            if time.monotonic() > give_up:
                raise self._lost(f"it did not end within {seconds:g} s")
        try:
            status = json.loads(self._received[_STATUS])
        except ValueError:
            raise self._lost(self._problem or "the connection was closed") from None
        codes = [it for it in items(status, "details", "causes") if it.get("reason") == "ExitCode"]
        if not codes and field(status, "status") != "Success":
            raise self._lost(str(field(status, "message")))
        code = int(codes[0]["message"]) if codes else 0
        return code, self._received[_ERRORS].decode(errors="replace")

    def cut(self, problem: str) -> None:
        """Ends the connection, from any thread. `wait` then names the problem."""
        self._problem = self._problem or problem
        with suppress(OSError):
            self._inner.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.cut("it was closed")
        self._thread.join()
        self._inner.close()
        self.stream.close()

    def _lost(self, reason: str) -> NodeLostError:
        cause = f"A shell in the pod {self._pod} on {self._node} was lost: {reason.rstrip('.')}."
        return NodeLostError(cause, "Check the node, and that `kubectl exec` works.")

    def _run(self) -> None:
        self._socket.setblocking(False)
        try:
            while not self._problem:
                steps = (self._take_input, self._send, self._take_frame, self._give_output)
                if not sum(step() for step in steps):
                    self._sleep()
        except EOFError:
            pass
        except (OSError, WebSocketException) as error:
            self._problem = self._problem or str(error)
        finally:
            self._socket.close()
            self._ended.set()
            with suppress(OSError):
                self._inner.sendall(self._received[_OUTPUT])
            with suppress(OSError):
                self._inner.shutdown(socket.SHUT_RDWR)

    @property
    def _wants_input(self) -> bool:
        return self._input_is_open and not self._outgoing

    @property
    def _wants_frames(self) -> bool:
        return len(self._received[_OUTPUT]) < _CHUNK_BYTES

    def _take_input(self) -> bool:
        if not self._wants_input:
            return False
        try:
            data = self._inner.recv(_CHUNK_BYTES, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        self._input_is_open = bool(data)
        if data or self._can_end_input:
            self._queue(bytes([_INPUT]) + data if data else bytes([_CLOSE, _INPUT]))
        return True

    def _queue(self, data: bytes, opcode: int = ABNF.OPCODE_BINARY) -> None:
        self._outgoing += ABNF.create_frame(data, opcode).format()

    def _send(self) -> bool:
        if not self._outgoing:
            return False
        try:
            del self._outgoing[: self._socket.send(self._outgoing)]
        except _NOT_READY:
            return False
        except OSError:  # The command has stopped reading, and its status may still be on its way.
            self._outgoing.clear()
            self._input_is_open = False
        return True

    def _receive(self, size: int) -> bytes:
        if not (data := self._socket.recv(size)):
            raise EOFError
        self._heard = time.monotonic()
        return data

    def _take_frame(self) -> bool:
        if not self._wants_frames:
            return False
        try:
            frame = self._frames.recv_frame()
        except _NOT_READY:
            return False
        data = frame.data
        assert isinstance(data, bytes)
        if frame.opcode == ABNF.OPCODE_CLOSE:
            raise EOFError
        if frame.opcode == ABNF.OPCODE_PING:
            self._queue(data, ABNF.OPCODE_PONG)
        elif frame.opcode != ABNF.OPCODE_PONG and data:
            if frame.opcode != ABNF.OPCODE_CONT:
                self._current, data = data[0], data[1:]
            self._received.get(self._current, bytearray()).extend(data)
            del self._received[_ERRORS][:-_MOST_ERROR_BYTES]
        return True

    def _give_output(self) -> bool:
        if not (output := self._received[_OUTPUT]):
            return False
        try:
            del output[: self._inner.send(output, socket.MSG_DONTWAIT)]
        except BlockingIOError:
            return False
        return True

    def _sleep(self) -> None:
        """Waits until a step may get further, and checks that the server is still there."""
        now = time.monotonic()
        if self._outgoing or not self._wants_frames:  # One side is slow to read, which is no fault.
            self._heard = now
        elif now - self._heard > _SILENCE_SECONDS:
            raise TimeoutError(f"the API server was silent for {_SILENCE_SECONDS} s")
        elif now - self._pinged > _PING_SECONDS:
            self._pinged = now
            self._queue(b"", ABNF.OPCODE_PING)
        waiting = select.poll()
        reads, writes = select.POLLIN, select.POLLOUT
        if events := reads * self._wants_frames | writes * bool(self._outgoing):
            waiting.register(self._socket, events)
        events = reads * self._wants_input | writes * bool(self._received[_OUTPUT])
        waiting.register(self._inner, events)
        ready = dict(waiting.poll(_PING_SECONDS * 1000))
        if ready.get(self._inner.fileno(), 0) & select.POLLHUP:
            raise EOFError
