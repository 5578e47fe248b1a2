"""Ties each container to the process that made it, to find those that a killed run has left."""

import os

import docker
from docker.errors import APIError

from stackbisect import leftovers
from stackbisect.runtimes.docker.daemon import Daemon
from stackbisect.runtimes.docker.names import OWNER_LABEL


def this_process() -> str:
    return leftovers.owner(os.getpid())


def orphans(daemon: Daemon) -> list[str]:
    """The names of the containers whose owner is known to be dead."""
    listed = daemon.call(
        "list containers", lambda api: api.containers(all=True, filters={"label": OWNER_LABEL})
    )
    return [
        container["Names"][0].lstrip("/")
        for container in listed
        if container["Names"] and leftovers.is_dead(container["Labels"][OWNER_LABEL])
    ]


def remove_container(daemon: Daemon, name: str) -> None:
    def remove(api: docker.APIClient) -> None:
        try:
            api.remove_container(name, force=True, v=True)
        except APIError as error:
            if error.status_code not in (404, 409):  # Gone, or going.
                raise

    daemon.call(f"remove the container {name}", remove)
