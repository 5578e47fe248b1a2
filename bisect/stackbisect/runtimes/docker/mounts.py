"""The host's directories that a task sees, each at the path that it has outside."""

import os
import socket
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import docker
from docker.errors import APIError, NotFound

from stackbisect.cache import cache_directory
from stackbisect.errors import UsageError
from stackbisect.runtimes.docker.daemon import Daemon

_OF_THE_IMAGE = tuple(map(Path, ("/etc", "/usr/bin", "/usr/lib", "/usr/local/bin", "/opt/stack")))
_NO_IMAGE = "sha256:" + "0" * 64


@dataclass(frozen=True)
class Mount:
    path: Path
    writable: bool


def plan_mounts(reads: Iterable[Path], writes: Iterable[Path]) -> tuple[Mount, ...]:
    """Outermost first, and without those that another already provides."""
    readable = _with_link_targets(reads)
    writable = _with_link_targets(writes) | (readable & {Path("/tmp")})  # Programs rely on that.
    mounts: list[Mount] = []
    for path in sorted(writable | readable):
        refuse_to_hide_the_image(path)
        around = [mount for mount in mounts if path.is_relative_to(mount.path)]
        if not around or (path in writable and not around[-1].writable):
            mounts.append(Mount(path, path in writable))
    return tuple(mounts)


def is_remote(daemon: Daemon) -> bool:
    """Whether the daemon is on another machine, or for another reason cannot see these files."""
    if not daemon.address.startswith("unix://") or daemon.facts.name != socket.gethostname():
        return True
    with tempfile.NamedTemporaryFile(dir=cache_directory("images")) as token:
        return not has_path(daemon, token.name)


def has_path(daemon: Daemon, path: str) -> bool:
    """The daemon checks a container's mounts before it looks for the image, so nothing is made."""

    def ask(api: docker.APIClient) -> bool:
        config = api.create_host_config(mounts=[docker.types.Mount("/shared", path, "bind")])
        try:
            with suppress(NotFound):
                api.create_container(_NO_IMAGE, ["true"], host_config=config)
        except APIError as error:
            if is_about_a_missing_path(error):
                return False
            raise
        return True

    return daemon.call(f"look for {path}", ask)


def is_about_a_missing_path(error: APIError) -> bool:
    return "source path does not exist" in str(error.explanation)


def _with_link_targets(paths: Iterable[Path]) -> set[Path]:
    present = [Path(os.path.normpath(path.absolute())) for path in paths if path.exists()]
    return {*present, *(path.resolve() for path in present)}


def refuse_to_hide_the_image(path: Path) -> None:
    if any(inside.is_relative_to(path) for inside in _OF_THE_IMAGE):
        raise UsageError(
            f"{path} cannot be shared with a container, where it would hide the image's own.",
            "Move the files that the task needs into a directory of their own.",
        )
