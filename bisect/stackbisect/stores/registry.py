"""A store in one repository of a container registry, by the OCI distribution API."""

import hashlib
import json
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import urljoin

import requests

from stackbisect.errors import InfraError
from stackbisect.stores.manifest import OCI_MANIFEST, Blob, Manifest
from stackbisect.stores.registry_access import RegistryAccess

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

    def read_manifest(self, name: str) -> bytes | None:
        response = self._access.request("GET", f"{self._root}/manifests/{name}", Accept=_ACCEPT)
        if not response.ok:
            return None
        text = self._content(response)
        promised = name if ":" in name else response.headers.get("Docker-Content-Digest", "")
        if promised.startswith("sha256:") and promised[7:] != hashlib.sha256(text).hexdigest():
            return b""  # Which is no manifest.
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
    """The digest of this machine's image, if `text` is an index, as newer daemons push."""
    wanted = _ARCHITECTURES.get(platform.machine(), platform.machine())
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        for listed in json.loads(text)["manifests"]:
            if listed.get("platform", {}).get("architecture", wanted) == wanted:
                return Blob.model_validate(listed).digest
    return None
