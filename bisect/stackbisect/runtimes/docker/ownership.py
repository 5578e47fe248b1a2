"""Ties each container to the process that made it, to find those that a killed run has left."""

import os
import socket
from contextlib import suppress
from pathlib import Path

import docker
from docker.errors import APIError

from stackbisect.runtimes.docker.daemon import Daemon
from stackbisect.runtimes.docker.names import OWNER_LABEL


def this_process() -> str:
    return f"{_place()} {os.getpid()} {_start_time(str(os.getpid()))}"


def orphans(daemon: Daemon) -> list[str]:
    """The names of the containers whose owner is known to be dead."""
    listed = daemon.call(
        "list containers", lambda api: api.containers(all=True, filters={"label": OWNER_LABEL})
    )
    return [
        container["Names"][0].lstrip("/")
        for container in listed
        if container["Names"] and _is_dead(container["Labels"][OWNER_LABEL])
    ]


def remove_container(daemon: Daemon, name: str) -> None:
    def remove(api: docker.APIClient) -> None:
        try:
            api.remove_container(name, force=True, v=True)
        except APIError as error:
            if error.status_code not in (404, 409):  # Gone, or going.
                raise

    daemon.call(f"remove the container {name}", remove)


def _is_dead(owner: str) -> bool:
    place, _, process = owner.partition(" ")
    pid, _, started = process.partition(" ")
    return place == _place() and pid.isdigit() and _start_time(pid) != started


def _place() -> str:
    """Where a process ID means the same, and the process can be seen."""
    return f"{os.getuid()}@{socket.gethostname()}/{Path('/proc/self/ns/pid').stat().st_ino}"


def _start_time(pid: str) -> str | None:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    return None
