"""A store in one repository of a container registry, reached by the OCI distribution API with the
credentials of `docker login`.
"""

import hashlib
import ipaddress
import json
import platform
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from datetime import datetime
from pathlib import Path
from urllib.parse import urljoin, urlsplit

import requests
from docker import auth
from docker.errors import DockerException

from stackbisect.model.errors import InfraError
from stackbisect.storage.stores.store import OCI_MANIFEST, Blob, Manifest
from stackbisect.system import network
from stackbisect.system.downloads import again_if_transient

_SECONDS = (10, 300)
_REMEDY = "Check the name, the proxy settings, SSL_CERT_FILE and `docker login`."


class RegistryAccess:
    """Sends authorised requests to one registry.

    As Docker does, it accepts plain HTTP from a registry on loopback, and from no other.
    """

    def __init__(self, host: str) -> None:
        self._host = host
        self._on_loopback = _is_loopback(urlsplit(f"//{host}").hostname or "")
        self._site = f"https://{'registry-1.docker.io' if host == 'docker.io' else host}"
        self._authorization: dict[str, str] = {}

    def request(
        self, method: str, path: str, body: bytes | Path = b"", **headers: str
    ) -> requests.Response:
        """Returns a success or a 404, with its body unread. `path` may be a whole URL."""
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
            self._authorization = self._authorization_for(
                response.headers.get("WWW-Authenticate", "")
            )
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

    def _authorization_for(self, challenge: str) -> dict[str, str]:
        """Returns the header that answers a WWW-Authenticate challenge."""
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
        session.trust_env = not self._on_loopback  # A proxy cannot reach our loopback.
        session.verify = str(network.ca_bundle() or "") or True
        return session

    def _is_own(self, url: str) -> bool:
        """Returns whether the URL is the registry's. A blob's other host gets no credentials."""
        return urlsplit(url).netloc == urlsplit(self._site).netloc


def _is_loopback(hostname: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(hostname).is_loopback
    return hostname == "localhost"


_ACCEPT = ", ".join(
    [
        OCI_MANIFEST,
        "application/vnd.oci.image.index.v1+json",
        "application/vnd.docker.distribution.manifest.v2+json",
        "application/vnd.docker.distribution.manifest.list.v2+json",
    ]
)
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


class RegistryBackend:
    def __init__(self, repository: str) -> None:
        self.location = repository
        host, _, path = repository.partition("/")
        self._access, self._root = RegistryAccess(host), f"/v2/{path}"

    def names(self, prefix: str) -> list[str]:
        page: str | None = f"{self._root}/tags/list"
        found: list[str] = []
        while page and (response := self._access.request("GET", page)).ok:
            with suppress(ValueError, AttributeError):
                found += json.loads(self._content(response)).get("tags") or ()
            page = response.links.get("next", {}).get("url")
        return sorted(name for name in found if name.startswith(prefix))

    def digest(self, name: str) -> str | None:
        """Returns the digest that a tag stands for now, or None if it has no manifest.

        It asks with HEAD, which Docker Hub does not count as a pull.
        """
        path = f"{self._root}/manifests/{name}"
        with self._access.request("HEAD", path, Accept=_ACCEPT) as response:
            told = response.headers.get("Docker-Content-Digest", "")
            if not response.ok or re.fullmatch(r"sha256:[0-9a-f]{64}", told):
                return told if response.ok else None
        with self._access.request("GET", path, Accept=_ACCEPT) as response:
            text = self._content(response)
            return f"sha256:{hashlib.sha256(text).hexdigest()}" if response.ok else None

    def created(self, name: str) -> float:
        """Returns the time at which an image was made, or 0 if it does not say."""
        with suppress(ValueError, LookupError, TypeError):
            config = Blob.model_validate(json.loads(self.read_manifest(name) or b"")["config"])
            told = json.loads(b"".join(self.read_blob(config)))["created"]
            return datetime.fromisoformat(told).timestamp()
        return 0

    def read_manifest(self, name: str) -> bytes | None:
        response = self._access.request("GET", f"{self._root}/manifests/{name}", Accept=_ACCEPT)
        if not response.ok:
            return None
        text = self._content(response)
        promised = name if ":" in name else response.headers.get("Docker-Content-Digest", "")
        if promised.startswith("sha256:") and promised[7:] != hashlib.sha256(text).hexdigest():
            return b""  # The caller reports this as a damaged manifest.
        chosen = _for_this_machine(text)
        return self.read_manifest(chosen) if chosen else text

    def write_manifest(self, name: str, manifest: Manifest) -> None:
        path = f"{self._root}/manifests/{name}"
        self._write("PUT", path, manifest.as_bytes(), Content_Type=manifest.media_type)

    def read_blob(self, blob: Blob) -> Iterator[bytes]:
        with self._access.request("GET", f"{self._root}/blobs/{blob.digest}") as response:
            yield from self._chunks(response) if response.ok else ()

    def write_blob(self, blob: Blob, file: Path) -> None:
        if self._access.request("HEAD", f"{self._root}/blobs/{blob.digest}").ok:
            return
        begun = self._write("POST", f"{self._root}/blobs/uploads/")
        url = urljoin(begun.url, begun.headers.get("Location", ""))
        url += f"{'&' if '?' in url else '?'}digest={blob.digest}"
        self._write("PUT", url, file, Content_Type="application/octet-stream")

    def _write(
        self, method: str, path: str, body: bytes | Path = b"", **headers: str
    ) -> requests.Response:
        with self._access.request(method, path, body, **headers) as response:
            if not response.ok:
                raise InfraError(f"There is no repository {self.location}.", "Create it.")
            return response

    def _content(self, response: requests.Response) -> bytes:
        return b"".join(self._chunks(response))

    def _chunks(self, response: requests.Response) -> Iterator[bytes]:
        try:
            yield from response.iter_content(1 << 20)
        except requests.RequestException as error:
            raise self._access.failure(error) from error


def _for_this_machine(text: bytes) -> str | None:
    """Returns the digest of this machine's image if `text` is an index, as newer daemons push."""
    wanted = _ARCHITECTURES.get(platform.machine(), platform.machine())
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        for listed in json.loads(text)["manifests"]:
            if listed.get("platform", {}).get("architecture", wanted) == wanted:
                return Blob.model_validate(listed).digest
    return None
