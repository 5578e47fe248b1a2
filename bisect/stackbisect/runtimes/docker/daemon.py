"""The connection to the Docker daemon: what it is like, and calls that outlast a hiccup."""

import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

import docker
import requests
import urllib3
from docker.errors import APIError, DockerException, NotFound
from docker.types import CancellableStream
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from stackbisect.cache import cache_directory
from stackbisect.errors import InfraError
from stackbisect.process import pause
from stackbisect.redaction import redact
from stackbisect.runtimes.docker import address
from stackbisect.runtimes.docker.streams import DeadlineError, follow

T = TypeVar("T")

# docker-py lets through the errors of the libraries under it. Those of requests are OSErrors.
FAILURES = (DockerException, OSError, urllib3.exceptions.HTTPError)
REMEDY = "Run `stackbisect doctor`, or use --runtime conda."
_GREETING_SECONDS = 5
_GREETING_SECONDS_FROM_AFAR = 30
_CALL_SECONDS = 120
_RESTART_SECONDS = 120
TRANSFER_SECONDS = 2 * 3600
_LOCAL = "unix:///var/run/docker.sock"


@dataclass(frozen=True)
class DaemonFacts:
    """`security` has such names as `rootless`, `userns` and `selinux`.

    From `name` on, they are those of its machine.
    """

    version: str
    api_version: str
    data_root: Path
    runtimes: frozenset[str]
    security: frozenset[str]
    name: str = ""
    system: str = ""
    machine: str = ""
    cores: int = 1
    memory: int = 0


class Daemon:
    """The daemon that the `docker` command would use. Making one fails at once if none answers."""

    def __init__(self) -> None:
        self.address = _LOCAL
        try:
            settings = address.connection_settings()
            self.address = settings.get("base_url", _LOCAL)
            self._settings = address.reachable(settings)
            is_near = self.address.startswith("unix://")
            patience = _GREETING_SECONDS if is_near else _GREETING_SECONDS_FROM_AFAR
            self.api = self._client("auto", patience)
            self.facts = _facts(self.api.info(), self.api.api_version)
        except (*FAILURES, ValueError) as error:
            raise _no_daemon(error, self.address) from error
        self.api.timeout = _CALL_SECONDS
        self._away_since: float | None = None

    def describe(self) -> str:
        return f"the Docker daemon of {self.facts.name} at {redact(self.address)}"

    def call(self, doing: str, request: Callable[[docker.APIClient], T]) -> T:
        """Make a request that is safe to repeat. `doing` completes "Docker could not ..."."""
        try:
            return retrying()(request, self.api)
        except FAILURES as error:
            raise InfraError(f"Docker could not {doing}: {explain(error)}.", REMEDY) from error

    def wait_if_restarting(self) -> None:
        """One outage is waited for once, however many tasks meet it."""
        since = self._away_since = self._away_since or time.monotonic()
        while not self._answers():
            if time.monotonic() - since > _RESTART_SECONDS:
                return
            pause(0.5)
        self._away_since = None

    def _answers(self) -> bool:
        """On a new connection: a daemon that is going down still serves its old ones."""
        with suppress(*FAILURES), self.private_connection(_GREETING_SECONDS) as api:
            return bool(api.ping())
        return False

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
        api = self._client(self.facts.api_version, timeout)
        responses: list[requests.Response] = []
        api.hooks["response"].append(lambda response, **_: responses.append(response))
        try:
            yield api
        finally:
            for response in responses:
                with suppress(*FAILURES, AttributeError):  # It has ended by itself.
                    CancellableStream(iter(()), response).close()
            api.close()

    @contextmanager
    def download(
        self, doing: str, request: Callable[[docker.APIClient], Iterable[bytes]]
    ) -> Iterator[IO[bytes]]:
        """A file with the whole of the answer, however long that takes to come."""
        with tempfile.TemporaryFile(dir=cache_directory("work")) as file:

            def attempt(_: docker.APIClient) -> None:
                file.seek(0)
                file.truncate()
                with self.private_connection() as api:
                    deadline = time.monotonic() + TRANSFER_SECONDS
                    file.writelines(follow(lambda: request(api), deadline))

            try:
                self.call(doing, attempt)
            except DeadlineError:
                raise InfraError(f"Docker could not {doing} in time.", REMEDY) from None
            file.seek(0)
            yield file

    def _client(self, version: str, timeout: int | None) -> docker.APIClient:
        api = docker.APIClient(version=version, timeout=timeout, **self._settings)  # type: ignore[arg-type]
        api.trust_env = False  # The user's HTTP proxy is not the way to the daemon.
        return api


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


def _facts(info: dict[str, Any], api_version: str) -> DaemonFacts:
    options = info.get("SecurityOptions") or ()
    return DaemonFacts(
        version=info.get("ServerVersion", "unknown"),
        api_version=api_version,
        data_root=Path(info.get("DockerRootDir") or "/var/lib/docker"),
        runtimes=frozenset(info.get("Runtimes") or ()),
        security=frozenset(option.split(",")[0].removeprefix("name=") for option in options),
        name=info.get("Name", ""),
        system=f"Linux-{info.get('KernelVersion', '')}-{info.get('Architecture', '')}",
        machine=info.get("Architecture", ""),
        cores=info.get("NCPU", 1),
        memory=info.get("MemTotal", 0),
    )


def _no_daemon(error: BaseException, location: str) -> InfraError:
    where = f" at {redact(location)}" * (location != _LOCAL)
    if location.startswith("ssh://"):
        remedy = f"Check that `docker --host {redact(location)} info` works without a prompt."
        return InfraError(f"No Docker daemon answers{where}.", remedy)
    if "Permission denied" in str(error):
        return InfraError(
            f"This user may not use the Docker daemon{where}.",
            "Join the `docker` group and log in again, or set up rootless Docker.",
        )
    return InfraError(
        f"No Docker daemon answers{where}.",
        "Install and start Docker, or point DOCKER_HOST at a daemon.",
    )
