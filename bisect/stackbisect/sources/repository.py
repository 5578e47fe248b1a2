"""Runs git on one repository, and reads its commits and the history between two of them.

GitPython only starts the commands. Its Repo, Commit, Tree, Diff, index and blame objects all fail
on a SHA-256 repository, so git's own machine-readable output is read instead.
"""

import os
import re
import selectors
import shutil
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import psutil

from stackbisect.model.errors import InfraError, UsageError
from stackbisect.search.model import History
from stackbisect.system.leftovers import mark_of
from stackbisect.system.process import raise_if_cancelled
from stackbisect.system.redaction import redact

# The user's hooks, line endings and encodings must not change what is built or read.
GIT_SETTINGS = (
    *("-c", "core.hooksPath=/dev/null"),
    *("-c", "core.autocrlf=false"),
    *("-c", "core.fsmonitor=false"),
    *("-c", "gc.auto=0"),
    *("-c", "i18n.commitEncoding=UTF-8"),
    *("-c", "i18n.logOutputEncoding=UTF-8"),
    *("-c", "maintenance.auto=false"),
)
GIT_VARIABLES = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_LFS_SKIP_SMUDGE": "1",
    # A partial clone would download the objects that it lacks, into the user's repository.
    "GIT_NO_LAZY_FETCH": "1",
    # The user's values would change a patch's context lines, and which files a pathspec matches.
    "GIT_DIFF_OPTS": "",
    **{f"GIT_{kind}_PATHSPECS": "0" for kind in ("LITERAL", "GLOB", "NOGLOB", "ICASE")},
    "GIT_AUTHOR_NAME": "stackbisect",
    "GIT_AUTHOR_EMAIL": "stackbisect@localhost",
    "GIT_COMMITTER_NAME": "stackbisect",
    "GIT_COMMITTER_EMAIL": "stackbisect@localhost",
    "LC_ALL": "C",
}
_REDIRECTING_VARIABLES = (
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_COMMON_DIR",
)
_TIMEOUT_SECONDS = 1800
_POLL_SECONDS = 0.2
_FIXED_DATES = {"GIT_AUTHOR_DATE": "@0 +0000", "GIT_COMMITTER_DATE": "@0 +0000"}
_BUILD_FILE = re.compile(
    r"(?:^|/)(?:CMakeLists\.txt|(?:GNU)?[Mm]akefile[^/]*|setup\.(?:py|cfg)|pyproject\.toml"
    r"|meson\.build|configure[^/]*|BUILD(?:\.bazel)?)$|\.(?:cmake|mk|bzl|lds)$|(?:^|/)cmake/"
)

FILE_MODE, EXECUTABLE_MODE, LINK_MODE, SUBMODULE_MODE = "100644", "100755", "120000", "160000"
REGULAR_MODES = (FILE_MODE, EXECUTABLE_MODE)


@dataclass(frozen=True)
class TreeEntry:
    """A path in a git tree, with its mode and the ID of its object."""

    path: str
    mode: str
    object: str


@dataclass(frozen=True)
class CommitInfo:
    """What a report shows of a commit. One that stackbisect made, such as a release archive's, has
    no author and no date."""

    commit: str
    label: str
    subject: str
    author: str
    date: str
    parents: tuple[str, ...]


def is_build_file(path: str) -> bool:
    """Returns whether a file tells a build system what to do, going by its path."""
    return bool(_BUILD_FILE.search(path))


def forget_enclosing_repository() -> None:
    """Removes the variables that point git at a repository from this process's environment.

    Inside a hook or an alias, they would aim every command at the user's checkout.
    """
    for name in _REDIRECTING_VARIABLES:
        os.environ.pop(name, None)


@dataclass(frozen=True)
class Repository:
    """A git repository on this machine. It holds no open process, so threads may share it."""

    path: Path
    _labels: dict[str, str] = field(default_factory=dict, compare=False, repr=False)

    def git(self, *arguments: str, stdin: IO[bytes] | None = None, **variables: str) -> str:
        """Runs a git command, and returns its output less the last newline. Raises if it fails."""
        return self._checked(arguments, stdin, variables).removesuffix("\n")

    def exchange(self, *arguments: str, feed: bytes = b"", **variables: str) -> bytes:
        """Runs a git command with `feed` as its input, and returns its exact output as bytes."""
        with tempfile.TemporaryFile() as stdin:
            stdin.write(feed)
            stdin.seek(0)
            return os.fsencode(self._checked(arguments, stdin, variables))

    def ask(self, *arguments: str) -> str | None:
        """Runs a git command that may fail, and returns its output, or None if it failed."""
        status, output, _ = self._execute(arguments, None, {})
        return output.removesuffix("\n") if status == 0 else None

    def stderr_if_failed(self, *arguments: str) -> str | None:
        """Runs a git command, and returns its standard error if it failed, or else None."""
        status, _, errors = self._execute(arguments, None, {})
        return errors if status != 0 else None

    def records(self, command: str, *arguments: str) -> list[str]:
        """Runs a git command with `-z`, and returns its records, in which no path is quoted."""
        return self.git(command, "-z", *arguments).split("\0")[:-1]

    def read_blob(self, name: str) -> bytes:
        """Returns a file's content, given its object ID or COMMIT:PATH."""
        # GitPython's persistent cat-file has no deadline, and threads cannot share it.
        return self.exchange("cat-file", "blob", name)

    def write_blob(self, content: bytes) -> str:
        """Stores the content as it is, and returns its object ID."""
        return self.exchange("hash-object", "-w", "--stdin", feed=content).decode().strip()

    def commit_tree(self, tree: str, parent: str | None = None, message: str = "Trial") -> str:
        """Commits a tree, under no ref. The dates are fixed, so equal arguments give one commit."""
        options = ["--no-gpg-sign", "-m", message, *(["-p", parent] if parent else [])]
        return self.git("commit-tree", *options, tree, stdin=None, **_FIXED_DATES)

    @cached_property
    def object_format(self) -> str:
        return self.git("rev-parse", "--show-object-format")

    def find_commit(self, name: str) -> str | None:
        """Returns the ID of the commit that a name means, or None if there is none."""
        found = self.ask("rev-parse", "--verify", "--quiet", "--end-of-options", name)
        if found is None or found.startswith("^"):
            return None
        return self.ask("rev-parse", "--verify", "--quiet", f"{found}^{{commit}}")

    def is_ancestor(self, older: str, newer: str) -> bool:
        return self.ask("merge-base", "--is-ancestor", older, newer) is not None

    def files_containing(
        self, commit: str, words: Sequence[str], *pathspecs: str
    ) -> dict[str, set[str]]:
        """Returns the commit's text files that have each whole word. A word that none has is left
        out."""
        shape = ("-IzowF", "--no-line-number", "--no-column", "--no-color")
        patterns = [f"-e{word}" for word in words if word]
        found = patterns and self.ask("grep", *shape, *patterns, commit, "--", *pathspecs)
        files = defaultdict(set)
        for name, word in re.findall("([^\0]*)\0(.*)\n?", found or ""):
            files[word].add(name.removeprefix(f"{commit}:"))
        return dict(files)

    def ref_names(self) -> list[str]:
        kinds = ("refs/tags", "refs/heads", "refs/remotes")
        return self.git("for-each-ref", "--format=%(refname:short)", *kinds).splitlines()

    def label(self, commit: str) -> str:
        """Returns the commit's highest tag, or else its short ID."""
        if commit not in self._labels:
            tags = self.git("tag", "--no-column", "--sort=-version:refname", "--points-at", commit)
            self._labels[commit] = tags.splitlines()[0] if tags else commit[:10]
        return self._labels[commit]

    def forget_labels(self) -> None:
        """Makes `label` ask git again, as it must once tags have changed."""
        self._labels.clear()

    def describe(self, commit: str) -> CommitInfo:
        # GitPython's Commit garbles Latin-1 messages, and gives parents that a shallow clone lacks.
        shape = ("--no-show-signature", "--format=%s%x00%an%x00%as%x00%P")
        subject, author, date, parents = self.git("log", "-1", *shape, commit, "--").split("\0")
        if author == GIT_VARIABLES["GIT_AUTHOR_NAME"]:
            author = date = ""
        return CommitInfo(commit, self.label(commit), subject, author, date, tuple(parents.split()))

    def _checked(
        self, arguments: tuple[str, ...], stdin: IO[bytes] | None, variables: dict[str, str]
    ) -> str:
        status, output, errors = self._execute(arguments, stdin, variables)
        if status != 0:
            raise InfraError(
                redact(f"git {arguments[0]} failed in {self.path}: {errors or status}"),
                "Check that the disk has free space and that the repository is not damaged.",
            )
        return output

    def _execute(
        self, arguments: tuple[str, ...], stdin: IO[bytes] | None, variables: dict[str, str]
    ) -> tuple[int, str, str]:
        if not shutil.which("git"):
            raise InfraError("git is not installed.", "Install git 2.30 or newer.")
        from git import Git  # It is slow to import, and raises where there is no git.

        # GitPython's own timeout is a thread, which an interrupted process would wait for.
        execute: Callable[..., Any] = Git(self.path).execute
        started = execute(
            ["git", *GIT_SETTINGS, *arguments],
            istream=stdin,
            env=GIT_VARIABLES | mark_of(os.getpid()) | variables,
            as_process=True,
        )
        try:
            output, errors = _communicate(started.proc)
        finally:
            _terminate(started.proc)
        return started.proc.returncode, os.fsdecode(output), os.fsdecode(errors).strip()


def _communicate(git: "subprocess.Popen[bytes]") -> tuple[bytes, bytes]:
    """Returns git's output and errors once it ends. A cancellation or the deadline raises."""
    # `Popen.communicate` with a timeout sleeps until git has ended, for as long as most calls take.
    assert git.stdout
    assert git.stderr
    deadline, output, errors = time.monotonic() + _TIMEOUT_SECONDS, bytearray(), bytearray()
    with selectors.PollSelector() as pipes:
        pipes.register(git.stdout, selectors.EVENT_READ, output)
        pipes.register(git.stderr, selectors.EVENT_READ, errors)
        while pipes.get_map():
            if time.monotonic() > deadline:
                cause = f"git did not finish in {_TIMEOUT_SECONDS} s."
                raise InfraError(cause, "Check the network and the disk.")
            if not (ready := pipes.select(_POLL_SECONDS)):
                raise_if_cancelled()
            for pipe, _ in ready:
                if chunk := os.read(pipe.fd, 1 << 16):
                    pipe.data.extend(chunk)
                else:
                    pipes.unregister(pipe.fd)
    git.wait()
    return bytes(output), bytes(errors)


def _terminate(git: "subprocess.Popen[bytes]") -> None:
    """Ends git and its children, such as ssh. SIGTERM comes first, so that git can remove its lock
    files."""
    if git.poll() is not None:
        return
    children = []
    with suppress(psutil.Error):
        children = psutil.Process(git.pid).children(recursive=True)
    git.terminate()
    with suppress(subprocess.TimeoutExpired):
        git.wait(1)
    for child in children:
        with suppress(psutil.Error):
            child.kill()
    git.kill()
    git.wait()


def read_history(
    mirror: Repository, old: str, new: str, first_parent: bool = False, paths: Sequence[str] = ()
) -> History:
    """Returns the commits that `new` has and `old` lacks, each with its parents. With `paths`, the
    suspects are the commits that change them."""
    merge_bases = _check_ends(mirror, old, new)
    walk = [*(["--first-parent"] if first_parent else []), new, f"^{old}", "--"]
    parents = {}
    # GitPython's iter_commits reads each commit by itself, which takes seven times as long.
    for line in mirror.git("rev-list", "--topo-order", "--parents", *walk).splitlines():
        commit, *its_parents = line.split()
        parents[commit] = its_parents[:1] if first_parent else its_parents
    suspects = None
    if paths:
        suspects = frozenset(
            (mirror.ask("rev-list", "--full-history", *walk, *paths) or "").split()
        )
        if not suspects:
            raise UsageError(
                f"No commit between the two ends changes {' or '.join(paths)}.",
                "Give --path as seen from the top of the repository.",
            )
    return History(old, new, parents, merge_bases, suspects)


def _check_ends(mirror: Repository, old: str, new: str) -> tuple[str, ...]:
    """Raises if there is no range between the two ends. Returns their merge bases if `old` is not
    an ancestor of `new`."""
    first, second = mirror.label(old), mirror.label(new)
    if old == new:
        raise UsageError(
            f"Both ends are the same revision, {first}.",
            "Name an older revision first and a newer one second.",
        )
    merge_bases = tuple((mirror.ask("merge-base", "--all", old, new) or "").split())
    if not merge_bases:
        raise UsageError(
            f"{first} and {second} share no history.", "Name two revisions of the same project."
        )
    if new in merge_bases:
        raise UsageError(
            f"The ends are swapped: {second} is older than {first}.",
            f"Name the older one first: {second} {first}. "
            "If the older one fails and the newer one passes, add --find fix.",
        )
    return () if old in merge_bases else merge_bases
