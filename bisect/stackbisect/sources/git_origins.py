"""Revisions from a git repository, on this machine or at a URL."""

import re
from collections.abc import Iterable
from pathlib import Path

from stackbisect import network
from stackbisect.errors import InfraError, StackbisectError, UsageError
from stackbisect.process import Completed
from stackbisect.progress import Progress
from stackbisect.redaction import redact
from stackbisect.sources.mirror import (
    ALL_BRANCHES,
    ALL_TAGS,
    cut_commits,
    fetch,
    is_out_of_reach,
    open_mirror,
    pinned,
    reach,
)
from stackbisect.sources.origin import spellings, unknown_revision
from stackbisect.sources.repository import Repository
from stackbisect.sources.upstream import Upstream

_REMOTE_HEAD = "refs/remote-head"


class LocalOrigin:
    """Names are looked up in the user's repository, where `HEAD~3` and `@{u}` have a meaning."""

    def __init__(self, path: Path, progress: Progress | None = None) -> None:
        self._theirs = _existing_repository(path)
        git_directory = (path / self._theirs.git("rev-parse", "--git-common-dir")).resolve()
        cut_at = cut_commits(git_directory)
        self._location = str(git_directory)
        self.local = Path(self._theirs.ask("rev-parse", "--show-toplevel") or git_directory)
        self.description = f"the git repository {self.local}"
        self.submodule_base = self._theirs.ask("config", "remote.origin.url") or str(self.local)
        object_format = self._theirs.git("rev-parse", "--show-object-format")
        identity = (self._location, object_format, *cut_at)
        self.mirror = open_mirror(str(self.local), *identity, object_format=object_format)
        self._upstream = Upstream(Repository(self.local), progress) if cut_at else None

    def resolve(self, name: str | None) -> str:
        name = "HEAD" if name is None else name
        if commit := _find(self._theirs, spellings(name)):
            return self._copy(commit)
        if self._upstream is None:
            raise unknown_revision(name, self._theirs.ref_names(), self.description)
        return self._resolve_beyond_the_cut(name, self._upstream)

    def connect(self, first: str, second: str) -> None:
        if self._upstream and self._is_cut_between(first, second):
            self._upstream.deepen(self.mirror)
            if self._is_cut_between(first, second):
                cause = f"{self.local} lacks commits between the two ends."
                raise UsageError(cause, self._upstream.advice)

    def _is_cut_between(self, first: str, second: str) -> bool:
        between = self.mirror.git("rev-list", f"{first}...{second}", "--").split()
        return not set(between).isdisjoint(cut_commits(self.mirror.path))

    def _resolve_beyond_the_cut(self, name: str, upstream: Upstream) -> str:
        """`HEAD~20` starts at the user's HEAD, and goes on in the mirror."""
        start = re.split(r"[~^]", name)[0]
        steps = name.removeprefix(start)
        if commit := _find(self._theirs, spellings(start)):
            starts = [self._copy(commit)]
        else:
            starts = [*spellings(start), f"refs/remotes/{upstream.remote}/{start}"]
        upstream.deepen(self.mirror)
        if commit := _find(self.mirror, (it + steps for it in starts)):
            return commit
        known = sorted({*self._theirs.ref_names(), *self.mirror.ref_names()})
        raise unknown_revision(name, known, self.description, upstream.advice)

    def _copy(self, commit: str) -> str:
        refspecs = [pinned(commit), ALL_TAGS]
        # Tags that a shallow clone lacks may have come from its remote.
        fetched = fetch(self.mirror, self._location, refspecs, prune=self._upstream is None)
        if not fetched.ok:
            raise InfraError(
                f"Copying from {self.description} failed: {fetched.last_lines()}",
                "If it is a partial clone, give --repo its URL.",
            )
        return commit


class RemoteOrigin:
    local = None

    def __init__(self, url: str, progress: Progress) -> None:
        self.submodule_base = url
        self.description = f"the git repository {redact(url)}"
        self.mirror = open_mirror(url)
        if is_out_of_reach(url) and self.mirror.ref_names():
            self.description += ", as last fetched"
            return
        answer = reach(url)
        if answer.ok:
            head = [f"+HEAD:{_REMOTE_HEAD}"] if "\tHEAD" in answer.output else []
            with progress.activity(f"fetching {redact(url)}"):
                answer = fetch(self.mirror, url, [ALL_BRANCHES, ALL_TAGS, *head])
        if not answer.ok:
            if not self.mirror.ref_names():
                raise _unreachable(url, answer)
            self.description += ", as last fetched (it does not answer now)"

    def resolve(self, name: str | None) -> str:
        name = "HEAD" if name is None else name
        in_mirror = [re.sub(r"^HEAD(?=$|[~^])", _REMOTE_HEAD, it) for it in spellings(name)]
        offline = is_out_of_reach(self.submodule_base)
        if re.fullmatch(r"[0-9a-f]{40}", name) and not (offline or self.mirror.find_commit(name)):
            fetch(self.mirror, self.submodule_base, [pinned(name)])  # A pull request's, perhaps.
        commit = _find(self.mirror, in_mirror)
        if commit is None and offline:
            raise network.OfflineError(f"the revision {name!r} of {self.submodule_base}")
        if commit is None:
            raise unknown_revision(name, self.mirror.ref_names(), self.description)
        return commit

    def connect(self, first: str, second: str) -> None:
        """The whole history came with the fetch."""


def _find(repository: Repository, names: Iterable[str]) -> str | None:
    return next(filter(None, map(repository.find_commit, names)), None)


def _existing_repository(path: Path) -> Repository:
    remedy = "Give --repo the path or URL of a git repository."
    if not path.is_dir():
        raise UsageError(f"There is no repository at {path}.", remedy)
    repository = Repository(path)
    if objection := repository.objection("rev-parse", "--git-dir"):
        if "not a git repository" in objection:
            raise UsageError(f"{path.resolve()} is not a git repository.", remedy)
        raise UsageError(f"git cannot read {path.resolve()}: {objection}", remedy)
    return repository


def _unreachable(url: str, answer: Completed) -> StackbisectError:
    detail = redact(answer.output.strip().partition("\n")[0]) or answer.last_lines()
    if re.search(
        r"not found|not appear to be|could not read Username|Authentication", answer.output
    ):
        remedy = "Check the URL, and that `git ls-remote` can read it without a prompt."
        return UsageError(f"There is no repository to read at {redact(url)} ({detail}).", remedy)
    return InfraError(f"{redact(url)} cannot be reached ({detail}).", network.REMEDY)
