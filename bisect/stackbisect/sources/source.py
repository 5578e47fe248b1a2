"""A project's source: chooses its origin, resolves and checks out its revisions, and fetches them
into the cache for an offline run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from stackbisect.config.cell import NcclSource
from stackbisect.config.project import Project, VersionSection, is_url
from stackbisect.model.errors import InfraError, StackbisectError, UsageError
from stackbisect.model.progress import Progress
from stackbisect.sources.checkout import check_out, fetch_parts, uses_lfs
from stackbisect.sources.git_origins import LocalOrigin, RemoteOrigin
from stackbisect.sources.mirror import shallow_boundary
from stackbisect.sources.origin import Origin
from stackbisect.sources.releases import ReleaseOrigin
from stackbisect.sources.repository import SUBMODULE_MODE, Repository
from stackbisect.sources.snapshots import SnapshotOrigin


class SourceKind(StrEnum):
    """The values of `--source`."""

    AUTO = "auto"
    GIT = "git"
    RELEASES = "releases"


@dataclass(frozen=True)
class Source:
    """The revisions of one project. `labels` name the commits that stand for something else, such
    as a wheel."""

    origin: Origin
    version_file: VersionSection | None = None
    labels: dict[str, str] = field(default_factory=dict, hash=False)

    @property
    def description(self) -> str:
        return self.origin.description

    @property
    def mirror(self) -> Repository:
        return self.origin.mirror

    @cached_property
    def local_files(self) -> list[str]:
        """The paths that the user's own copy tracks, if there is one."""
        local = self.origin.local
        listed = Repository(local).ask("ls-files", "-z") if local and local.is_dir() else None
        return (listed or "").split("\0")[:-1]

    def resolve(self, name: str | None) -> str:
        """Returns the commit that a name means. None means the newest release, or the repository's
        HEAD."""
        if name and name.endswith("^") and (child := name[:-1]):
            self.resolve(child)  # If that is the one unknown, its error says so.
            try:
                return self.origin.resolve(name)
            except UsageError:
                cause = f"{child} has no parent in {self.description}."
                remedy = "Name a later revision; a shallow clone needs `git fetch --unshallow`."
                raise UsageError(cause, remedy) from None
        return self.origin.resolve(name)

    def resolve_change(self, name: str) -> str:
        """Returns the commit that a name means, and makes sure that the mirror has its parent.

        At a shallow clone's boundary, a commit would seem to add every file.
        """
        commit = self.resolve(name)
        if commit in shallow_boundary(self.mirror.path):
            self.resolve(f"{name}^")
        return commit

    def label(self, commit: str) -> str:
        return self.labels.get(commit) or self.mirror.label(commit)

    def version(self, commit: str) -> str | None:
        """Returns the version that the revision's own files state, if they do."""
        if self.version_file is None:
            return None
        text = self.mirror.ask("cat-file", "blob", f"{commit}:{self.version_file.file}")
        found = re.search(self.version_file.pattern, text or "")
        if found and "major" in found.groupdict():
            return ".".join(filter(None, map(found.groupdict().get, ("major", "minor", "patch"))))
        return found[found.lastindex or 0] if found else None

    def check_out(self, commit: str, destination: Path, spare: Path | None = None) -> None:
        origin = self.origin
        check_out(self.mirror, commit, destination, origin.submodule_base, origin.local, spare)


def open_source(
    project: Project,
    progress: Progress,
    repo: str | None = None,
    kind: SourceKind = SourceKind.AUTO,
) -> Source:
    """Opens the source at `repo`, or else the repository or the releases that the project names."""
    return Source(_choose_origin(project, progress, repo, kind), project.version)


def open_nccl_source(nccl: NcclSource, progress: Progress) -> Source:
    """Opens NCCL's source: a git repository, or a directory or archive taken as it is."""
    if nccl.revision is None and not is_url(nccl.location):
        return Source(SnapshotOrigin(Path(nccl.location)))
    return Source(_git_origin(nccl.location, progress))


def _choose_origin(
    project: Project, progress: Progress, repo: str | None, kind: SourceKind
) -> Origin:
    """Returns the git repository, or the releases on PyPI if they are asked for, or if the
    project's own repository cannot be reached."""
    if kind is SourceKind.RELEASES and repo is not None:
        raise UsageError("--source releases does not read --repo.", "Leave out one of them.")
    location = project.repository if repo is None else repo
    if kind is SourceKind.RELEASES or (location is None and kind is SourceKind.AUTO):
        if project.pypi is None:
            raise UsageError(
                f"{project.name} names no package on PyPI.", "Give --repo PATH or URL."
            )
        return ReleaseOrigin(project.pypi, progress)
    if not location:
        raise UsageError(f"No repository is named for {project.name}.", "Give --repo PATH or URL.")
    try:
        return _git_origin(location, progress)
    except StackbisectError:
        if repo is not None or kind is SourceKind.GIT or project.pypi is None:
            raise
    origin = ReleaseOrigin(project.pypi, progress)
    origin.description += f" ({location} cannot be reached)"
    return origin


def _git_origin(location: str, progress: Progress) -> Origin:
    if location.startswith("file://"):
        return LocalOrigin(Path(unquote(location.removeprefix("file://"))), progress)
    if is_url(location):
        return RemoteOrigin(location, progress)
    return LocalOrigin(Path(location).expanduser(), progress)


def commits_between(source: Source, first: str, second: str) -> list[str]:
    """Returns both ends, the commits that only one of them has, and those at which their histories
    fork."""
    source.origin.connect(first, second)
    listed = source.mirror.git("rev-list", "--boundary", f"{first}...{second}", "--").split()
    return list(dict.fromkeys([first, second, *(commit.removeprefix("-") for commit in listed)]))


def gather_parts(source: Source, commits: Sequence[str]) -> list[InfraError]:
    """Fetches the submodules and LFS content of these commits, and returns each distinct error. One
    failure does not stop the other fetches."""
    failures = {}
    for commit in _commits_changing_parts(source.mirror, commits):
        origin = source.origin
        for error in fetch_parts(source.mirror, commit, origin.submodule_base, origin.local):
            failures[error.cause] = error
    return list(failures.values())


def _commits_changing_parts(mirror: Repository, commits: Sequence[str]) -> list[str]:
    """Returns `commits`, less those that have the same submodules and LFS files as their first
    parent, where that parent is among them."""
    feed = "".join(f"{commit}\n" for commit in commits).encode()
    parents = mirror.exchange("rev-list", "--no-walk", "--parents", "--stdin", feed=feed)
    among, rows = set(commits), [line.split()[:2] for line in parents.decode().splitlines()]
    pairs = [row for row in rows if row[1:] and row[1] in among]
    feed = "".join(f"{commit} {parent}\n" for commit, parent in pairs).encode()
    changes = mirror.exchange("diff-tree", "--stdin", "-r", "--no-renames", feed=feed)
    same, commit = {child for child, _ in pairs}, ""
    for line in changes.decode(errors="replace").splitlines():
        if not line.startswith(":"):
            commit = line
        elif SUBMODULE_MODE in line[1:].split()[:2] or line.endswith("\t.gitmodules"):
            same.discard(commit)
    if any(uses_lfs(mirror, end) for end in commits[:2]):
        pointers = ("diff-tree", "--stdin", "-r", "--name-only", "--text", "-G^oid sha256:")
        same -= {*mirror.exchange(*pointers, feed=feed).decode(errors="replace").split()}
    return [commit for commit in commits if commit not in same]
