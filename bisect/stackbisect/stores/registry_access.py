"""Requests to a container registry, with the credentials of `docker login`."""

import ipaddress
import re
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urljoin, urlsplit

import requests
from docker import auth
from docker.errors import DockerException

from stackbisect import network
from stackbisect.errors import InfraError
from stackbisect.fetching import again_if_transient

_SECONDS = (10, 300)
_REMEDY = "Check the name, the proxy settings, SSL_CERT_FILE and `docker login`."


class RegistryAccess:
    """As Docker does, it takes plain HTTP from a registry on loopback, and from no other."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._on_loopback = _is_loopback(urlsplit(f"//{host}").hostname or "")
        self._site = f"https://{'registry-1.docker.io' if host == 'docker.io' else host}"
        self._authorization: dict[str, str] = {}

    def request(
        self, method: str, path: str, body: bytes | Path = b"", **headers: str
    ) -> requests.Response:
        """A success or a 404, with the body still to be read. `path` may be a whole URL."""
        try:
            response = again_if_transient(self._authorized)(method, path, body, headers)
        except (requests.RequestException, ValueError) as error:
            raise self.failure(error) from error
        return response

    def failure(self, error: Exception) -> InfraError:
        answer = getattr(error, "response", None)
        if answer is None:  # Never the error's own text: an upload's URL holds a token.
            untrusted = isinstance(error, requests.exceptions.SSLError)
            why = "has a certificate that is not trusted" if untrusted else "does not answer"
        else:
            why = f"answers {answer.status_code} {answer.reason}"
        return InfraError(f"The registry {self._host} {why}.", _REMEDY)

    def _authorized(
        self, method: str, path: str, body: bytes | Path, headers: dict[str, str]
    ) -> requests.Response:
        response = self._send(method, path, body, headers)
        if response.status_code == 401 and self._is_own(response.url):
            self._authorization = self._answer(response.headers.get("WWW-Authenticate", ""))
            response.close()
            response = self._send(method, path, body, headers)
        if response.status_code != 404:
            response.raise_for_status()
        return response

    def _send(
        self, method: str, path: str, body: bytes | Path, headers: dict[str, str]
    ) -> requests.Response:
        url = urljoin(self._site, path)
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        named |= self._authorization if self._is_own(url) else {}
        try:
            with ExitStack() as files:
                data = files.enter_context(body.open("rb")) if isinstance(body, Path) else body
                return self._session().request(
                    method, url, data=data, headers=named, stream=True, timeout=_SECONDS
                )
        except requests.exceptions.SSLError as error:
            may_be_plain = self._on_loopback and url.startswith("https:") and path.startswith("/")
            if not may_be_plain or "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise
        self._site = f"http://{self._host}"
        return self._send(method, path, body, headers)

    def _answer(self, challenge: str) -> dict[str, str]:
        scheme, _, rest = challenge.partition(" ")
        credentials = self._credentials()
        if scheme.lower() != "bearer":
            asked = requests.Request("GET", self._site, auth=credentials).prepare()
            return {name: it for name, it in asked.headers.items() if name == "Authorization"}
        fields = dict(re.findall(r'(\w+)="([^"]*)"', rest))
        query = {name: fields[name] for name in ("service", "scope") if name in fields}
        granted = self._session().get(
            fields.get("realm", ""), params=query, auth=credentials, timeout=_SECONDS
        )
        granted.raise_for_status()
        token = granted.json()
        return {"Authorization": f"Bearer {token.get('token') or token.get('access_token')}"}

    def _credentials(self) -> tuple[str, str] | None:
        with suppress(DockerException):
            found = auth.load_config().resolve_authconfig(self._host) or {}
            found = {name.lower(): value for name, value in found.items()}
            if found.get("username") and found.get("password"):
                return found["username"], found["password"]
        return None

    def _session(self) -> requests.Session:
        session = requests.Session()
        session.trust_env = not self._on_loopback  # The user's proxy is not the way there.
        session.verify = str(network.ca_bundle() or "") or True
        return session

    def _is_own(self, url: str) -> bool:
        """Blobs may live elsewhere, where the credentials must not go."""
        return urlsplit(url).netloc == urlsplit(self._site).netloc


def _is_loopback(hostname: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(hostname).is_loopback
    return hostname == "localhost"
