"""Presents a package's source releases on its index as a git history, with one tagged commit for
each release."""

import io
import json
from contextlib import suppress
from dataclasses import dataclass
from html.parser import HTMLParser
from itertools import pairwise
from pathlib import Path
from urllib.parse import parse_qs, urldefrag, urljoin

from packaging.utils import InvalidSdistFilename, canonicalize_name, parse_sdist_filename
from packaging.version import Version
from pydantic import TypeAdapter

from stackbisect.model.errors import InfraError, UsageError
from stackbisect.model.progress import Progress
from stackbisect.sources.mirror import open_mirror
from stackbisect.sources.origin import spellings, unknown_revision
from stackbisect.sources.snapshots import commit_archive
from stackbisect.storage.cache.files import locked, write_atomically
from stackbisect.system import network

_ACCEPT = "application/vnd.pypi.simple.v1+json, text/html;q=0.1"


@dataclass(frozen=True)
class Release:
    """The source archive of one version."""

    version: Version
    url: str
    sha256: str | None

    @property
    def tag(self) -> str:
        return f"v{self.version}"


def list_releases(package: str) -> list[Release]:
    url = f"{network.package_index()}/{canonicalize_name(package)}/"
    from stackbisect.system.downloads import download  # It is slow to import.

    response = download(url, accept=_ACCEPT)
    return parse_index(response.text, response.url)


def parse_index(page: str, page_url: str) -> list[Release]:
    """Returns the releases on an index page, oldest first, with one archive for each version."""
    releases: dict[Version, Release] = {}
    for url, sha256 in _links(page):
        with suppress(InvalidSdistFilename):
            _, version = parse_sdist_filename(url.partition("?")[0].rpartition("/")[2])
            releases.setdefault(version, Release(version, urljoin(page_url, url), sha256))
    return [releases[version] for version in sorted(releases)]


def _links(page: str) -> list[tuple[str, str | None]]:
    """Returns the URL and SHA-256 hash of each file on a JSON or HTML index page."""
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


_VERSIONS = TypeAdapter(list[str])


class ReleaseOrigin:
    """A package's releases. Each is downloaded and committed when it is first needed."""

    local = None
    submodule_base = ""

    def __init__(self, package: str, progress: Progress) -> None:
        self._package = package
        self._progress = progress
        self.description = f"the release archives of {package} on PyPI"
        self.mirror = open_mirror(package, network.package_index())
        self._releases = {release.tag: release for release in self._list()}

    def resolve(self, name: str | None) -> str:
        if name is None:
            final = [it for it in self._releases.values() if not it.version.is_prerelease]
            return self._commit((final or list(self._releases.values()))[-1])
        before = {f"{later.tag}^": it for it, later in pairwise(self._releases.values())}
        for tag in spellings(name):
            if tag in before:
                return self._commit(before[tag])
            if tag in self._releases:
                return self._commit(self._releases[tag])
        network.require_online(f"a release {name!r} of {self._package}")
        hint = "Commits and branches need the git repository (--repo)."
        raise unknown_revision(name, self._releases, self.description, hint)

    def connect(self, first: str, second: str) -> None:
        """Fetches the releases between two, and grafts each onto the one before it."""
        tags = list(self._releases)
        start, end = sorted(tags.index(self.mirror.label(commit)) for commit in (first, second))
        commits = [self._commit(self._releases[tag]) for tag in tags[start : end + 1]]
        with locked(self.mirror.path):
            for parent, child in pairwise(commits):
                if self.mirror.find_commit(f"{child}^") != parent:
                    self.mirror.git("replace", "--force", "--graft", child, parent)

    def final_releases_from(self, commit: str, forward: bool) -> list[str]:
        """Returns the tags before that of the commit, or after it, the nearest first."""
        tags = list(self._releases)[:: 1 if forward else -1]
        beyond = tags[tags.index(self.mirror.label(commit)) + 1 :]
        return [tag for tag in beyond if not self._releases[tag].version.is_prerelease]

    def _list(self) -> list[Release]:
        """Returns the releases on the index, or the list saved last time if it cannot be reached,
        so that those already fetched still work."""
        remembered = self.mirror.path / "versions.json"
        try:
            releases = list_releases(self._package)
        except InfraError:
            if not (versions := _as_last_listed(remembered)):
                raise
            self.description += ", as last listed"
            if not network.is_offline():
                self.description += " (it cannot be reached now)"
            return [Release(Version(version), "", None) for version in versions]
        if not releases:
            raise UsageError(f"{self._package} has no source archives on PyPI.", "Use --repo.")
        versions = [str(release.version) for release in releases]
        write_atomically(remembered, _VERSIONS.dump_json(versions).decode())
        return releases

    def _commit(self, release: Release) -> str:
        title = f"{self._package} {release.version}"
        with locked(self.mirror.path):
            if commit := self.mirror.find_commit(f"refs/tags/{release.tag}"):
                return commit
            network.require_online(title)
            if not release.sha256:
                cause = f"{title} cannot be fetched: no index gives its SHA-256 hash."
                raise InfraError(cause, network.REMEDY)
            with self._progress.activity(f"fetching {title}"):
                from stackbisect.system.downloads import download  # It is slow to import.

                archive = download(release.url, sha256=release.sha256).content
                commit = commit_archive(self.mirror, io.BytesIO(archive), title)
            self.mirror.git("update-ref", f"refs/tags/{release.tag}", commit)
            return commit


def _as_last_listed(file: Path) -> list[str]:
    try:
        return [str(Version(it)) for it in _VERSIONS.validate_json(file.read_bytes())]
    except (OSError, ValueError):
        return []
