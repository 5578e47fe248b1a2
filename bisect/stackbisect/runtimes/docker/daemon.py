"""The connection to the Docker daemon: what it is like, and calls that outlast a hiccup."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import docker
import requests
import urllib3
from docker.errors import APIError, DockerException, NotFound
from docker.types import CancellableStream
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from stackbisect.errors import InfraError
from stackbisect.redaction import redact

T = TypeVar("T")

# docker-py lets through the errors of the libraries under it. Those of requests are OSErrors.
FAILURES = (DockerException, OSError, urllib3.exceptions.HTTPError)
REMEDY = "Run `stackbisect doctor`, or use --runtime conda."
_GREETING_SECONDS = 5
_CALL_SECONDS = 120


@dataclass(frozen=True)
class DaemonFacts:
    """`security` has such names as `rootless`, `userns` and `selinux`."""

    version: str
    api_version: str
    data_root: Path
    runtimes: frozenset[str]
    security: frozenset[str]


class Daemon:
    """The daemon that the `docker` command would use. Making one fails at once if none answers."""

    def __init__(self) -> None:
        try:
            self.api = _client(version="auto", timeout=_GREETING_SECONDS)
            self.facts = _facts(self.api.info(), self.api.api_version)
        except (*FAILURES, ValueError) as error:
            raise _no_daemon(error) from error
        self.api.timeout = _CALL_SECONDS

    def call(self, doing: str, request: Callable[[docker.APIClient], T]) -> T:
        """Make a request that is safe to repeat. `doing` completes "Docker could not ..."."""
        try:
            return retrying()(request, self.api)
        except FAILURES as error:
            raise InfraError(f"Docker could not {doing}: {explain(error)}.", REMEDY) from error

    def image(self, name: str) -> dict[str, Any] | None:
        """What `docker inspect` says of a local image."""

        def inspect(api: docker.APIClient) -> dict[str, Any] | None:
            try:
                return dict(api.inspect_image(name))  # type: ignore[no-untyped-call]
            except NotFound:
                return None

        return self.call(f"inspect the image {name}", inspect)

    def require_image(self, name: str) -> dict[str, Any]:
        if inspected := self.image(name):
            return inspected
        raise InfraError(f"The image {name} was removed while in use.", "Run the command again.")

    def tag(self, image: str, name: str) -> None:
        repository, _, tag = name.rpartition(":")
        self.call(f"tag {name}", lambda api: api.tag(image, repository, tag, force=True))

    @contextmanager
    def private_connection(self, timeout: int | None = None) -> Iterator[docker.APIClient]:
        """A client whose streams are cut afterwards, which makes the daemon drop their work."""
        api = _client(self.facts.api_version, timeout)
        responses: list[requests.Response] = []
        api.hooks["response"].append(lambda response, **_: responses.append(response))
        try:
            yield api
        finally:
            for response in responses:
                with suppress(*FAILURES, AttributeError):  # It has ended by itself.
                    CancellableStream(iter(()), response).close()
            api.close()


def retrying() -> Retrying:
    return Retrying(
        retry=retry_if_exception(_is_hiccup),
        stop=stop_after_attempt(4),
        wait=wait_exponential(multiplier=0.25),
        reraise=True,
    )


def explain(error: BaseException) -> str:
    """Never `str(error)` of a request: it quotes the URL, which may hold build arguments."""
    if isinstance(error, APIError):
        return redact(str(error.explanation or f"status {error.status_code}")).rstrip(".")
    if isinstance(error, requests.Timeout):
        return "the daemon took too long to answer"
    if isinstance(error, DockerException):
        return redact(str(error)).rstrip(".")
    return "the connection to the daemon broke"


def _is_hiccup(error: BaseException) -> bool:
    if isinstance(error, APIError):
        return error.is_server_error()
    return isinstance(error, requests.ConnectionError | ConnectionError)


def _client(version: str, timeout: int | None) -> docker.APIClient:
    api = docker.from_env(version=version, timeout=timeout).api  # type: ignore[arg-type]
    api.trust_env = False  # The user's HTTP proxy is not the way to the daemon.
    return api


def _facts(info: dict[str, Any], api_version: str) -> DaemonFacts:
    options = info.get("SecurityOptions") or ()
    return DaemonFacts(
        version=info.get("ServerVersion", "unknown"),
        api_version=api_version,
        data_root=Path(info.get("DockerRootDir") or "/var/lib/docker"),
        runtimes=frozenset(info.get("Runtimes") or ()),
        security=frozenset(option.split(",")[0].removeprefix("name=") for option in options),
    )


def _no_daemon(error: BaseException) -> InfraError:
    address = os.environ.get("DOCKER_HOST")
    where = f" at {redact(address)}" if address else ""
    if "Permission denied" in str(error):
        return InfraError(
            f"This user may not use the Docker daemon{where}.",
            "Join the `docker` group and log in again, or set up rootless Docker.",
        )
    return InfraError(
        f"No Docker daemon answers{where}.",
        "Install and start Docker, or point DOCKER_HOST at a daemon on this machine.",
    )
