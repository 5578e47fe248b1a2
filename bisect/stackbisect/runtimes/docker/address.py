"""Where the daemon is: as DOCKER_HOST says, or else as the current context does."""

import atexit
import os
import shutil
import socket
import subprocess
import tempfile
import threading
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from docker.context import ContextAPI
from docker.context.config import get_current_context_name
from docker.errors import DockerException
from docker.utils import kwargs_from_env

from stackbisect.errors import InfraError


def connection_settings() -> dict[str, Any]:
    """`base_url` and `tls`, where they are not the defaults."""
    settings = dict(kwargs_from_env())
    if "base_url" in settings:
        return settings
    name = os.environ.get("DOCKER_CONTEXT") or get_current_context_name()
    if name == "default":
        return settings
    with suppress(DockerException):
        if of_context := ContextAPI.kwargs_from_context(name):
            return {**of_context, **settings}
    # The SDK would go on with this machine's daemon, and its GPUs.
    raise InfraError(f"Docker has no context {name!r}.", "`docker context ls` lists them.")


def reachable(settings: dict[str, Any]) -> dict[str, Any]:
    """The SDK's own SSH transport cannot cut a stream, on which every deadline relies."""
    url = settings.get("base_url", "")
    return {"base_url": _through_ssh(url)} if url.startswith("ssh://") else settings


@cache
def _through_ssh(url: str) -> str:
    """A private socket. As with the `docker` command, each connection is an `ssh` of its own."""
    parts = urlsplit(url)
    if not shutil.which("ssh"):
        raise InfraError(f"{url} needs `ssh`, which is not on PATH.", "Install OpenSSH's client.")
    argv = ["ssh", "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=30"]
    argv += ["-l", parts.username] if parts.username else []
    argv += ["-p", str(parts.port)] if parts.port else []
    argv += ["--", parts.hostname or "", "docker", "system", "dial-stdio"]
    directory = tempfile.mkdtemp(prefix="stackbisect-ssh-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    server = socket.socket(socket.AF_UNIX)
    server.bind(f"{directory}/docker.sock")
    server.listen(64)
    threading.Thread(target=_serve, args=(server, argv), daemon=True).start()
    return f"unix://{directory}/docker.sock"


def _serve(server: socket.socket, argv: list[str]) -> None:
    """Each `ssh` ends when its connection does. Ctrl-C must leave it for the cleaning up."""
    while True:
        with server.accept()[0] as connection, suppress(OSError):
            end = connection.fileno()
            child = subprocess.Popen(
                argv, stdin=end, stdout=end, stderr=subprocess.DEVNULL, start_new_session=True
            )
            threading.Thread(target=child.wait, daemon=True).start()
