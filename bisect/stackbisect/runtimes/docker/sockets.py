"""Finds the daemons' sockets in a container's mounts, so that each can be covered.

Whoever reaches one can start a privileged container, and a read-only mount does not prevent it.
"""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from docker.errors import DockerException

from stackbisect.errors import InfraError
from stackbisect.runtimes.docker.address import connection_settings

COVER = "/dev/null"
_OF_AN_ENGINE = re.compile(r"(docker|containerd|podman|buildkitd)[\w.-]*\.sock(\.ttrpc)?")
# These may be missing from the kernel's list, which is of this network namespace only.
_USUAL = ("/var/run/docker.sock", "/run/containerd/containerd.sock")
_LISTENING = Path("/proc/net/unix")


def sockets_within(shared: Iterable[Path]) -> tuple[Path, ...]:
    """As the container would name them, which a link or a second mount may do differently."""
    tops = [(top, identity) for top in shared if (identity := _identity(top))]
    found = {
        top / socket.relative_to(above)
        for socket in _engine_sockets()
        for above in (socket, *socket.parents)
        for top, identity in tops
        if _identity(above) == identity
    }
    return tuple(sorted(filter(_is_socket, found)))


def _engine_sockets() -> set[Path]:
    return {Path(os.path.realpath(name)) for name in (*_USUAL, *_configured(), *_listening())}


def _configured() -> Iterator[str]:
    with suppress(
        InfraError, DockerException
    ):  # Apptainer runs whatever is wrong with Docker's settings.
        if (address := connection_settings().get("base_url", "")).startswith("unix://"):
            yield "/" + address.removeprefix("unix://").lstrip("/")


def _listening() -> Iterator[str]:
    with suppress(OSError):
        for line in _LISTENING.read_text(errors="surrogateescape").splitlines():
            _, is_in_the_file_system, path = line.partition(" /")
            if is_in_the_file_system and _OF_AN_ENGINE.fullmatch(path.rpartition("/")[2]):
                yield f"/{path}"


def _identity(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


def _is_socket(path: Path) -> bool:
    with suppress(OSError):
        return stat.S_ISSOCK(path.stat().st_mode)
    return False
