"""Carries images through a registry under their own tags, leaving no other name behind."""

from pathlib import Path

from stackbisect.errors import UsageError
from stackbisect.runtimes.docker import names, transfers
from stackbisect.runtimes.docker.daemon import Daemon
from stackbisect.runtimes.docker.environment import content_name
from stackbisect.runtimes.docker.inventory import remove_image


def push(daemon: Daemon, name: str, repository: str, log: Path) -> str:
    """Returns the name in the registry."""
    remote = names.in_repository(name, repository)
    daemon.tag(name, remote)
    try:
        transfers.push(daemon, remote, log)
    finally:
        remove_image(daemon, remote)
    return remote


def pull(daemon: Daemon, name: str, repository: str, log: Path) -> str:
    """Returns the content tag of what came."""
    remote = names.in_repository(name, repository)
    transfers.pull(daemon, remote, log)
    try:
        content = content_name(daemon.require_image(remote))
        if content is None:
            raise UsageError(
                f"{remote} was not made by stackbisect.",
                "Replace it with `stackbisect images push`.",
            )
        for local in (content, name):
            daemon.tag(remote, local)
    finally:
        remove_image(daemon, remote)
    return content
