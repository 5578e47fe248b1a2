"""One multiplexed connection to each host, and shells over it.

It is the system's ssh with the user's config. No option here bears on host keys.
"""

import ipaddress
import os
import re
import shlex
import socket
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from stackbisect.executors.remote.cluster import NodeLostError
from stackbisect.executors.ssh.hosts import SshHost
from stackbisect.system import process
from stackbisect.system.redaction import redact

OPTIONS = (
    "-T",
    "-oBatchMode=yes",
    "-oConnectTimeout=20",
    "-oServerAliveInterval=10",
    "-oServerAliveCountMax=3",
    "-oLogLevel=ERROR",
    # What a config sets up for a person's login.
    "-oRemoteCommand=none",
    "-oClearAllForwardings=yes",
    "-oForwardAgent=no",
    "-oForwardX11=no",
    "-oPermitLocalCommand=no",
)
CONNECTS_AT_ONCE = 16
_ATTEMPTS, _LOGIN_SECONDS = 3, 120
_MARK = "stackbisect-shell"
# The login shell may be fish or csh, so it gets only these lines, which all of them read alike. The
# script follows on the input, once what the login's files print has gone by.
_HOLD = "exec sh -c 'read -r line'"
_START = (
    f"exec sh -c 'echo {_MARK} >&2; echo {_MARK} $SSH_CONNECTION.; "
    """read -r line && eval "$line"'"""
)
_STARTED = re.compile(rf"{_MARK} (.*)\.\n".encode())
_ENDED = re.compile(rf"\n?{_MARK} ended with (\d+)\n")
# What ssh says after a jump host's own reason, or alone when a busy server drops a login.
_HUNG_UP = re.compile(r"(kex|ssh)_exchange_identification|Connection (closed|reset) by")
_REMEDIES = {
    "Host key verification failed": "Check its key, and log in once with `{ssh}` to record it.",
    "Permission denied": "`{ssh} true` must work with no password: add your key to ssh-agent.",
}
_SAYS_LITTLE = re.compile(r"@@@|(mux_client|muxclient|Control socket)")


class Connections:
    """Makes connections, a few at a time, and closes them all at the end."""

    def __init__(self) -> None:
        # A socket's path must be short, which TMPDIR may not be.
        self.directory = Path(tempfile.mkdtemp(prefix="stackbisect-ssh-", dir="/tmp"))
        self.turns = threading.Semaphore(CONNECTS_AT_ONCE)
        # The connections and the directory end with this input, so also if this process is killed.
        self.lifeline, held = os.pipe()
        self.masters: list[subprocess.Popen[bytes]] = []
        tidy = ["sh", "-c", 'read -r _; rm -rf "$0"', str(self.directory)]
        tidier = process.start(
            tidy, stdin=self.lifeline, stdout=subprocess.DEVNULL, own_session=True
        )
        self.close = weakref.finalize(self, _close, tidier, (self.lifeline, held), self.masters)


def _close(
    tidier: subprocess.Popen[bytes], pipe: tuple[int, int], masters: list[subprocess.Popen[bytes]]
) -> None:
    for end in pipe:
        os.close(end)
    for master in masters:
        master.terminate()
    for master in masters:
        process.stop(master, 2)
    with suppress(subprocess.TimeoutExpired):
        tidier.wait(5)


class Connection:
    """The way to one host. `address` is the host's end of it, once a shell has started."""

    def __init__(self, host: SshHost, connections: Connections) -> None:
        self.host, self._all = host, connections
        self.address: str | None = None
        self._socket = connections.directory / os.urandom(6).hex()
        self._master: subprocess.Popen[bytes] | None = None
        self._opening = threading.Lock()

    @property
    def is_open(self) -> bool:
        return bool(self._master and self._master.poll() is None and self._socket.exists())

    def stop_connecting(self) -> None:
        """Ends a login that another thread is waiting for."""
        if self._master and not self.is_open:
            self._master.terminate()

    @contextmanager
    def shell(self, script: str, variables: Mapping[str, str]) -> Iterator["SshChannel"]:
        """Starts a script, and first the connection if it is down. Raises NodeLostError if the host
        cannot be reached."""
        options = self._open()
        ours, theirs = socket.socketpair()
        with ours, self._errors() as errors:
            with theirs:
                ends = {"stdin": theirs.fileno(), "stdout": theirs.fileno()}
                client = self._start([*options, *self.host.destination, _START], errors, ends)
            try:
                channel = SshChannel(self.host, ours, client, errors)
                self.address = channel.begin(script, variables)
                yield channel
            finally:
                ours.close()
                process.stop(client, 2)

    def _open(self) -> list[str]:
        """Opens the connection if need be, and returns the options that share it."""
        with self._opening:
            if not self.is_open:
                with self._all.turns:
                    if self._user_has_one():
                        return ["-oControlMaster=no"]
                    self._connect()
        return ["-oControlMaster=no", "-S", str(self._socket)]

    def _user_has_one(self) -> bool:
        """Returns whether the user keeps a shared connection open. Where a login needs a second
        factor, that is the only way in."""
        check = self._start(["-O", "check", *self.host.destination], None, {})
        try:
            return check.wait(_LOGIN_SECONDS) == 0
        except subprocess.TimeoutExpired:
            return False
        finally:
            process.stop(check, 2)

    def _connect(self) -> None:
        options = ["-oControlMaster=yes", "-oControlPersist=no", "-S", str(self._socket)]
        for attempt in range(1, _ATTEMPTS + 1):
            self._socket.unlink(missing_ok=True)
            with self._errors() as errors:
                ends = {"stdin": self._all.lifeline, "stdout": errors.fileno()}
                master = self._start([*options, *self.host.destination, _HOLD], errors, ends)
                self._master = master
                self._all.masters.append(master)
                give_up = time.monotonic() + _LOGIN_SECONDS
                while master.poll() is None and time.monotonic() < give_up:
                    if self._socket.exists():
                        return
                    process.pause(0.02)
                process.stop(master, 2)
                said = _text_of(errors)
            if attempt == _ATTEMPTS or not _HUNG_UP.match(_reason_in(said)):
                raise _unreachable(self.host, said)
            process.pause(attempt)

    def _errors(self) -> IO[bytes]:
        return tempfile.TemporaryFile("a+b", dir=self._all.directory)

    def _start(
        self, arguments: list[str], errors: IO[bytes] | None, ends: Mapping[str, int]
    ) -> subprocess.Popen[bytes]:
        # A jump host's ssh gets none of the options. With no terminal, it cannot prompt either.
        return process.start(
            ["ssh", *OPTIONS, *arguments],
            stdin=ends.get("stdin", subprocess.DEVNULL),
            stdout=ends.get("stdout", subprocess.DEVNULL),
            stderr=errors.fileno() if errors else subprocess.DEVNULL,
            env={**os.environ, "SSH_ASKPASS_REQUIRE": "never"},
            own_session=True,
        )


class SshChannel:
    """A shell on a host. It reports its own status, since ssh's 255 could be either's."""

    def __init__(
        self,
        host: SshHost,
        stream: socket.socket,
        client: subprocess.Popen[bytes],
        errors: IO[bytes],
    ) -> None:
        self.stream = stream
        self._host, self._client, self._errors = host, client, errors

    def begin(self, script: str, variables: Mapping[str, str]) -> str | None:
        """Waits for the login and sends the script. Returns the address that it came in on."""
        printed, give_up = b"", time.monotonic() + _LOGIN_SECONDS
        try:
            while not (started := _STARTED.search(printed)):
                self.stream.settimeout(max(give_up - time.monotonic(), 0.01))
                if not (more := self.stream.recv(1 << 16)):
                    raise ConnectionError
                printed = printed[-4096:] + more
            self.stream.sendall(os.fsencode(_as_one_line(script, variables)))
        except OSError as error:
            with suppress(subprocess.TimeoutExpired):
                self._client.wait(2)
            said = f"{printed.decode(errors='replace')}\n{_text_of(self._errors)}"
            raise _unreachable(self._host, said) from error
        self.stream.settimeout(None)
        with suppress(ValueError, IndexError):
            address = ipaddress.ip_address(started[1].decode().split()[2])
            return None if address.is_loopback else str(address)
        return None

    def wait(self, seconds: float) -> tuple[int, str]:
        with suppress(subprocess.TimeoutExpired):
            self._client.wait(seconds)
        said, name = _text_of(self._errors).rpartition(f"{_MARK}\n")[2], self._host.name
        if ended := _ENDED.search(said):
            return int(ended[1]), said[: ended.start()]
        how = "gave no answer" if self._client.poll() is None else "was lost"
        why = f" ({reason})" if (reason := _reason_in(said)) else ""
        raise NodeLostError(
            f"The connection to {name} {how}{why}.", "Check that host and the network.", [name]
        )


def _as_one_line(script: str, variables: Mapping[str, str]) -> str:
    settings = "".join(f"{name}={shlex.quote(value)} " for name, value in variables.items())
    quoted = '"$n"'.join(map(shlex.quote, script.split("\n")))
    report = rf"printf '\n{_MARK} ended with %d\n' $? >&2"
    return rf"n=$(printf '\n.'); n=${{n%.}}; {settings}sh -c {quoted}; {report}" + "\n"


def _text_of(errors: IO[bytes]) -> str:
    size = os.fstat(errors.fileno()).st_size
    return os.pread(errors.fileno(), 1 << 14, max(size - (1 << 14), 0)).decode(errors="replace")


def _reason_in(said: str) -> str:
    lines = [it.strip() for it in said.splitlines() if it.strip() and not _SAYS_LITTLE.match(it)]
    telling = [it for it in lines if not _HUNG_UP.match(it)] or lines
    return redact(" ".join(telling[-2:])).rstrip(".")


def _unreachable(host: SshHost, said: str) -> NodeLostError:
    remedy = next((it for sign, it in _REMEDIES.items() if sign in said), "Try `{ssh} true`.")
    ssh = shlex.join(["ssh", *(it for it in host.destination if it != "--")])
    return NodeLostError(
        f"{host.name} cannot be reached: {_reason_in(said) or 'it gave no answer'}.",
        remedy.format(ssh=ssh),
        [host.name],
    )
