"""A package's release archives on PyPI, as a git history with one tagged commit per release.

Each release is a commit with no parent, so its ID does not depend on which others were fetched.
Git's replacement refs then join neighbours into a history.
"""

import io
from itertools import pairwise
from pathlib import Path

from packaging.version import Version
from pydantic import TypeAdapter

from stackbisect import network
from stackbisect.cache import locked, write_atomically
from stackbisect.errors import InfraError, UsageError
from stackbisect.progress import Progress
from stackbisect.sources.mirror import open_mirror
from stackbisect.sources.origin import spellings, unknown_revision
from stackbisect.sources.pypi_index import Release, list_releases
from stackbisect.sources.snapshots import commit_archive

_VERSIONS = TypeAdapter(list[str])


class ReleaseOrigin:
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
        tags = list(self._releases)
        start, end = sorted(tags.index(self.mirror.label(commit)) for commit in (first, second))
        commits = [self._commit(self._releases[tag]) for tag in tags[start : end + 1]]
        with locked(self.mirror.path):
            for parent, child in pairwise(commits):
                if self.mirror.find_commit(f"{child}^") != parent:
                    self.mirror.git("replace", "--force", "--graft", child, parent)

    def _list(self) -> list[Release]:
        """With no network, the releases that were fetched before still work."""
        remembered = self.mirror.path / "versions.json"
        try:
            releases = list_releases(self._package)
        except InfraError:
            if not (versions := _as_last_listed(remembered)):
                raise
            self.description += ", as last listed" + " (it does not answer now)" * (
                not network.is_offline()
            )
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
                cause = f"{title} cannot be fetched: no index answers with its SHA-256 hash."
                raise InfraError(cause, network.REMEDY)
            with self._progress.activity(f"fetching {title}"):
                archive = network.fetch(release.url, sha256=release.sha256).content
                commit = commit_archive(self.mirror, io.BytesIO(archive), title)
            self.mirror.git("update-ref", f"refs/tags/{release.tag}", commit)
            return commit


def _as_last_listed(file: Path) -> list[str]:
    try:
        return [str(Version(it)) for it in _VERSIONS.validate_json(file.read_bytes())]
    except (OSError, ValueError):
        return []
