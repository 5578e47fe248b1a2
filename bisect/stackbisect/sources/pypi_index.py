"""Lists a package's source archives from the simple index, as JSON or as HTML."""

import json
from contextlib import suppress
from dataclasses import dataclass
from html.parser import HTMLParser
from urllib.parse import parse_qs, urldefrag, urljoin

from packaging.utils import InvalidSdistFilename, canonicalize_name, parse_sdist_filename
from packaging.version import Version

from stackbisect import network

_ACCEPT = "application/vnd.pypi.simple.v1+json, text/html;q=0.1"


@dataclass(frozen=True)
class Release:
    version: Version
    url: str
    sha256: str | None

    @property
    def tag(self) -> str:
        return f"v{self.version}"


def list_releases(package: str) -> list[Release]:
    url = f"{network.package_index()}/{canonicalize_name(package)}/"
    response = network.fetch(url, accept=_ACCEPT)
    return parse_index(response.text, response.url)


def parse_index(page: str, page_url: str) -> list[Release]:
    """Oldest first, one archive for each version."""
    releases: dict[Version, Release] = {}
    for url, sha256 in _links(page):
        with suppress(InvalidSdistFilename):
            _, version = parse_sdist_filename(url.partition("?")[0].rpartition("/")[2])
            releases.setdefault(version, Release(version, urljoin(page_url, url), sha256))
    return [releases[version] for version in sorted(releases)]


def _links(page: str) -> list[tuple[str, str | None]]:
    with suppress(ValueError, LookupError, TypeError):
        return [(file["url"], file["hashes"].get("sha256")) for file in json.loads(page)["files"]]
    anchors = _Anchors()
    anchors.feed(page)
    return anchors.links


class _Anchors(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[tuple[str, str | None]] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (href := dict(attrs).get("href")):
            url, fragment = urldefrag(href)
            self.links.append((url, next(iter(parse_qs(fragment).get("sha256", [])), None)))
