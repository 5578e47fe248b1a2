"""Revisions from a git repository, on this machine or at a URL."""

import re
from pathlib import Path

from stackbisect import network
from stackbisect.errors import InfraError, StackbisectError, UsageError
from stackbisect.process import Completed
from stackbisect.progress import Progress
from stackbisect.redaction import redact
from stackbisect.sources.mirror import (
    ALL_BRANCHES,
    ALL_TAGS,
    fetch,
    is_out_of_reach,
    open_mirror,
    pinned,
    reach,
)
from stackbisect.sources.origin import spellings, unknown_revision
from stackbisect.sources.repository import Repository

_REMOTE_HEAD = "refs/remote-head"
_DEEPEN = "It is a shallow clone: run `git fetch --unshallow --tags` there."


class LocalOrigin:
    """Names are looked up in the user's repository, where `HEAD~3` and `@{u}` have a meaning."""

    def __init__(self, path: Path) -> None:
        self._theirs = _existing_repository(path)
        git_directory = (path / self._theirs.git("rev-parse", "--git-common-dir")).resolve()
        shallow = git_directory / "shallow"
        self._cut_at = shallow.read_text().split() if shallow.exists() else []
        self._location = str(git_directory)
        self.local = Path(self._theirs.ask("rev-parse", "--show-toplevel") or git_directory)
        self.description = f"the git repository {self.local}"
        self.submodule_base = self._theirs.ask("config", "remote.origin.url") or str(self.local)
        object_format = self._theirs.git("rev-parse", "--show-object-format")
        identity = (self._location, object_format, *self._cut_at)
        self.mirror = open_mirror(str(self.local), *identity, object_format=object_format)

    def resolve(self, name: str | None) -> str:
        name = "HEAD" if name is None else name
        commit = next(filter(None, map(self._theirs.find_commit, spellings(name))), None)
        if commit is None:
            hint = _DEEPEN if self._cut_at else ""
            raise unknown_revision(name, self._theirs.ref_names(), self.description, hint)
        fetched = fetch(self.mirror, self._location, [pinned(commit), ALL_TAGS])
        if not fetched.ok:
            raise InfraError(
                f"Copying from {self.description} failed: {fetched.last_lines()}",
                "If it is a partial clone, give --repo its URL.",
            )
        return commit

    def connect(self, first: str, second: str) -> None:
        if self._cut_at:
            between = self.mirror.git("rev-list", f"{first}...{second}", "--").split()
            if set(between).intersection(self._cut_at):
                raise UsageError(f"{self.local} lacks commits between the two ends.", _DEEPEN)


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
        commit = next(filter(None, map(self.mirror.find_commit, in_mirror)), None)
        if commit is None and offline:
            raise network.OfflineError(f"the revision {name!r} of {self.submodule_base}")
        if commit is None:
            raise unknown_revision(name, self.mirror.ref_names(), self.description)
        return commit

    def connect(self, first: str, second: str) -> None:
        """The whole history came with the fetch."""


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
