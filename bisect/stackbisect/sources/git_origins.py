"""Revisions from a git repository, on this machine or at a URL.

The commits that a shallow clone lacks are fetched from its remote, into the mirror.
"""

import re
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path

from stackbisect.model.errors import InfraError, StackbisectError, UsageError
from stackbisect.model.progress import Progress
from stackbisect.sources.access import access_to
from stackbisect.sources.mirror import (
    ALL_BRANCHES,
    ALL_TAGS,
    fetch,
    fetch_whole_history,
    is_out_of_reach,
    open_mirror,
    pinned,
    reach,
    seed,
    shallow_boundary,
)
from stackbisect.sources.origin import spellings, unknown_revision
from stackbisect.sources.repository import Repository
from stackbisect.system import network
from stackbisect.system.process import Completed
from stackbisect.system.redaction import redact

_REMOTE_HEAD = "refs/remote-head"
_UNSHALLOW_REMEDY = "run `git fetch --unshallow --tags` there, or give --repo a URL."


class Upstream:
    """The remote of a shallow clone. It is contacted only when a revision or a range needs it, and
    not again after a failure."""

    def __init__(self, clone: Repository, mirror: Repository, progress: Progress | None) -> None:
        self._mirror, self._progress = mirror, progress
        remotes = clone.git("remote").split()
        self.remote = "origin" if "origin" in remotes or not remotes else remotes[0]
        self._access = access_to(self.remote, clone, mirror)
        self.failure = ""

    @property
    def advice(self) -> str:
        """The remedy to show for a commit that is still missing after `deepen`."""
        if self.failure or not self._access:
            return f"It is a shallow clone, and {self.failure}: {_UNSHALLOW_REMEDY}"
        return f"It is a shallow clone; the history of {redact(self._access.url)} was searched too."

    def deepen(self) -> None:
        """Fetches the remote's whole history into the mirror. A failure is kept for `advice`."""
        if not self.failure:
            self.failure = redact(self._why_not_fetched())

    def _why_not_fetched(self) -> str:
        """Fetches the history, and returns why that failed, or "" if it did not."""
        if not self._access:
            return "it has no remote"
        if is_out_of_reach(url := self._access.url):
            return f"{url} is not contacted while offline"
        refspecs = [f"+refs/heads/*:refs/remotes/{self.remote}/*", ALL_TAGS]
        label = f"fetching older commits from {redact(url)}"
        with self._progress.activity(label) if self._progress else nullcontext():
            answer = fetch_whole_history(self._mirror, self._access, refspecs)
        if answer.ok:
            return ""
        detail = answer.output.strip().partition("\n")[0] or answer.last_lines()
        return f"fetching from {url} failed ({detail})"


class LocalOrigin:
    """A git repository on this machine. Names are resolved there, where `HEAD~3` and `@{u}` have
    their meaning, and the commits are copied into the mirror."""

    def __init__(self, path: Path, progress: Progress | None = None) -> None:
        self._clone = _existing_repository(path)
        git_directory = (path / self._clone.git("rev-parse", "--git-common-dir")).resolve()
        boundary = shallow_boundary(git_directory)
        self._location = str(git_directory)
        self.local = Path(self._clone.ask("rev-parse", "--show-toplevel") or git_directory)
        self.description = f"the git repository {self.local}"
        self.submodule_base = self._clone.ask("config", "remote.origin.url") or str(self.local)
        object_format = self._clone.object_format
        identity = (self._location, object_format, *boundary)
        self.mirror = open_mirror(str(self.local), *identity, object_format=object_format)
        self._upstream = (
            Upstream(Repository(self.local), self.mirror, progress) if boundary else None
        )

    def resolve(self, name: str | None) -> str:
        name = "HEAD" if name is None else name
        if commit := _find(self._clone, spellings(name)):
            return self._copy(commit)
        if self._upstream is None:
            raise unknown_revision(name, self._clone.ref_names(), self.description)
        return self._resolve_past_boundary(name, self._upstream)

    def connect(self, first: str, second: str) -> None:
        if self._upstream and self._lacks_commits_between(first, second):
            self._upstream.deepen()
            if self._lacks_commits_between(first, second):
                cause = f"{self.local} lacks commits between the two ends."
                raise UsageError(cause, self._upstream.advice)

    def deepen(self) -> str:
        """Completes a shallow clone's history in the mirror. Returns why it could not, or ""."""
        if self._upstream is None:
            return ""
        self._upstream.deepen()
        return self._upstream.advice if self._upstream.failure else ""

    def _lacks_commits_between(self, first: str, second: str) -> bool:
        between = self.mirror.git("rev-list", f"{first}...{second}", "--").split()
        return not set(between).isdisjoint(shallow_boundary(self.mirror.path))

    def _resolve_past_boundary(self, name: str, upstream: Upstream) -> str:
        """Resolves a name that the shallow clone cannot, with its remote's history. `HEAD~20`
        starts at the user's HEAD, and goes on in the mirror."""
        start = re.split(r"[~^]", name)[0]
        steps = name.removeprefix(start)
        if commit := _find(self._clone, spellings(start)):
            starts = [self._copy(commit)]
        else:
            starts = [*spellings(start), f"refs/remotes/{upstream.remote}/{start}"]
        upstream.deepen()
        if commit := _find(self.mirror, (it + steps for it in starts)):
            return commit
        known = sorted({*self._clone.ref_names(), *self.mirror.ref_names()})
        raise unknown_revision(name, known, self.description, upstream.advice)

    def _copy(self, commit: str) -> str:
        if self._upstream is None:
            seed(self.mirror, self._clone, Path(self._location, "objects"), commit)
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
    """A git repository at a URL. If it cannot be reached, the mirror serves as it was last
    fetched."""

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
            self.description += ", as last fetched (it cannot be reached now)"

    def resolve(self, name: str | None) -> str:
        name = "HEAD" if name is None else name
        in_mirror = [re.sub(r"^HEAD(?=$|[~^])", _REMOTE_HEAD, it) for it in spellings(name)]
        offline = is_out_of_reach(self.submodule_base)
        if re.fullmatch(r"[0-9a-f]{40}", name) and not (offline or self.mirror.find_commit(name)):
            fetch(self.mirror, self.submodule_base, [pinned(name)])  # It may be on no branch.
        commit = _find(self.mirror, in_mirror)
        if commit is None and offline:
            raise network.OfflineError(f"the revision {name!r} of {self.submodule_base}")
        if commit is None:
            raise unknown_revision(name, self.mirror.ref_names(), self.description)
        return commit

    def connect(self, first: str, second: str) -> None:
        """Does nothing, since the whole history is fetched at the start."""


def _find(repository: Repository, names: Iterable[str]) -> str | None:
    """Returns the commit of the first name that means one."""
    return next(filter(None, map(repository.find_commit, names)), None)


def _existing_repository(path: Path) -> Repository:
    remedy = "Give --repo the path or URL of a git repository."
    if not path.is_dir():
        raise UsageError(f"There is no repository at {path}.", remedy)
    repository = Repository(path)
    if stderr := repository.stderr_if_failed("rev-parse", "--git-dir"):
        if "not a git repository" in stderr:
            raise UsageError(f"{path.resolve()} is not a git repository.", remedy)
        raise UsageError(f"git cannot read {path.resolve()}: {stderr}", remedy)
    return repository


def _unreachable(url: str, answer: Completed) -> StackbisectError:
    detail = redact(answer.output.strip().partition("\n")[0]) or answer.last_lines()
    if re.search(
        r"not found|not appear to be|could not read Username|Authentication", answer.output
    ):
        remedy = "Check the URL, and that `git ls-remote` can read it without a prompt."
        return UsageError(f"There is no repository to read at {redact(url)} ({detail}).", remedy)
    return InfraError(f"{redact(url)} cannot be reached ({detail}).", network.REMEDY)
