"""Runs git on one repository, and reads its commits."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

from stackbisect.errors import InfraError
from stackbisect.leftovers import mark_of
from stackbisect.process import raise_if_cancelled
from stackbisect.redaction import redact

# The user's hooks and line-ending habits must not change what is built.
GIT_SETTINGS = (
    *("-c", "core.hooksPath=/dev/null"),
    *("-c", "core.autocrlf=false"),
    *("-c", "core.fsmonitor=false"),
    *("-c", "gc.auto=0"),
    *("-c", "maintenance.auto=false"),
)
GIT_VARIABLES = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_LFS_SKIP_SMUDGE": "1",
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


@dataclass(frozen=True)
class CommitInfo:
    """A release archive has no author, and no date."""

    commit: str
    label: str
    subject: str
    author: str
    date: str
    parents: tuple[str, ...]


def forget_enclosing_repository() -> None:
    """Inside a hook or an alias, git's variables would aim every command at the user's checkout."""
    for name in _REDIRECTING_VARIABLES:
        os.environ.pop(name, None)


@dataclass(frozen=True)
class Repository:
    """Holds no open processes, so threads may share it."""

    path: Path

    def git(self, *arguments: str, stdin: IO[bytes] | None = None, **variables: str) -> str:
        return self._checked(arguments, stdin, variables).removesuffix("\n")

    def exchange(self, *arguments: str, feed: bytes = b"", **variables: str) -> bytes:
        """As `git`, for contents, in which every byte counts."""
        with tempfile.TemporaryFile() as stdin:
            stdin.write(feed)
            stdin.seek(0)
            return os.fsencode(self._checked(arguments, stdin, variables))

    def ask(self, *arguments: str) -> str | None:
        """The output, or None when git says no."""
        status, output, _ = self._execute(arguments, None, {})
        return output.removesuffix("\n") if status == 0 else None

    def objection(self, *arguments: str) -> str | None:
        """What git says when it fails, or None when it does not."""
        status, _, errors = self._execute(arguments, None, {})
        return errors if status != 0 else None

    def find_commit(self, name: str) -> str | None:
        found = self.ask("rev-parse", "--verify", "--quiet", "--end-of-options", name)
        if found is None or found.startswith("^"):
            return None
        return self.ask("rev-parse", "--verify", "--quiet", f"{found}^{{commit}}")

    def is_ancestor(self, older: str, newer: str) -> bool:
        return self.ask("merge-base", "--is-ancestor", older, newer) is not None

    def ref_names(self) -> list[str]:
        kinds = ("refs/tags", "refs/heads", "refs/remotes")
        return self.git("for-each-ref", "--format=%(refname:short)", *kinds).splitlines()

    def label(self, commit: str) -> str:
        """The commit's tag, or else its short ID."""
        tags = self.git("tag", "--no-column", "--sort=-version:refname", "--points-at", commit)
        return tags.splitlines()[0] if tags else commit[:10]

    def describe(self, commit: str) -> CommitInfo:
        shape = ("--no-show-signature", "--encoding=UTF-8", "--format=%s%x00%an%x00%as%x00%P")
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
                "Check that the disk has room and that the repository is whole.",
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
            output, errors = _wait_for(started.proc)
        finally:
            _end(started.proc)
        return started.proc.returncode, os.fsdecode(output), os.fsdecode(errors).strip()


def _wait_for(git: "subprocess.Popen[bytes]") -> tuple[bytes, bytes]:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        try:
            return git.communicate(timeout=_POLL_SECONDS)
        except subprocess.TimeoutExpired:
            raise_if_cancelled()
    raise InfraError(
        f"git gave no answer in {_TIMEOUT_SECONDS} s.", "Check the network and the disk."
    )


def _end(git: "subprocess.Popen[bytes]") -> None:
    """With its helpers, such as ssh. It is asked first, so that it can remove its lock files."""
    if git.poll() is not None:
        return
    family = []
    with suppress(psutil.Error):
        family = psutil.Process(git.pid).children(recursive=True)
    git.terminate()
    with suppress(subprocess.TimeoutExpired):
        git.wait(1)
    for helper in family:
        with suppress(psutil.Error):
            helper.kill()
    git.kill()
    git.wait()
