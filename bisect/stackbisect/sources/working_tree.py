"""A checkout with its uncommitted changes, as a commit of the mirror. The checkout is only read."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from stackbisect.errors import InfraError, UsageError
from stackbisect.sources.mirror import fetch, pinned
from stackbisect.sources.repository import Repository

_DATES = {"GIT_AUTHOR_DATE": "@0 +0000", "GIT_COMMITTER_DATE": "@0 +0000"}
_NOT_CHECKED_OUT = "S"


def top_of_working_tree(path: Path) -> Path:
    top = Repository(path).ask("rev-parse", "--show-toplevel") if path.is_dir() else None
    if not top:
        raise UsageError(
            f"{path} is not a git working tree.", "Name a revision, a checkout or a .whl file."
        )
    return Path(top)


def commit_working_tree(mirror: Repository, top: Path, without: Path | None = None) -> str:
    """A child of HEAD with what `git add --all` would stage, or HEAD if that is nothing. The same
    files always give the same commit. New files under `without` are left out."""
    theirs = Repository(top)
    head = _fetch_head(mirror, theirs)
    _refuse_changed_submodules(theirs)
    staged = [entry.split(" ", 1) for entry in _listed(theirs, "ls-files", "-t", "--stage")]
    present = [entry.partition("\t")[2] for tag, entry in staged if tag != _NOT_CHECKED_OUT]
    new = [
        name
        for name in _listed(theirs, "ls-files", "--others", "--exclude-standard")
        if not name.endswith("/") and not (without and (top / name).is_relative_to(without))
    ]
    with tempfile.TemporaryDirectory() as scratch:
        ours = {"GIT_DIR": str(mirror.path), "GIT_WORK_TREE": str(top)}
        ours["GIT_INDEX_FILE"] = f"{scratch}/index"
        # Their entries come first, for submodules and for what a sparse checkout leaves out.
        entries = _fed([entry for _, entry in staged])
        theirs.exchange("update-index", "-z", "--index-info", feed=entries, **ours)
        update = ("update-index", "--add", "--remove", "--replace", "-z", "--stdin")
        theirs.exchange(*update, feed=_fed([*dict.fromkeys(present), *new]), **ours)
        tree = theirs.git("write-tree", stdin=None, **ours)
    if tree == mirror.git("rev-parse", f"{head}^{{tree}}"):
        return head
    message = ("--no-gpg-sign", "-m", "uncommitted changes")
    commit = mirror.git("commit-tree", *message, "-p", head, tree, stdin=None, **_DATES)
    mirror.git("update-ref", f"refs/pinned/{commit}", commit)
    return commit


def _fetch_head(mirror: Repository, theirs: Repository) -> str:
    head = theirs.find_commit("HEAD")
    if head is None:
        raise UsageError(f"{theirs.path} has no commit yet.", "Commit once, to have a baseline.")
    fetched = fetch(mirror, str(theirs.path), [pinned(head)])
    if not fetched.ok:
        cause = f"Copying from {theirs.path} failed: {fetched.last_lines()}"
        raise InfraError(cause, "Check that the repository is whole, and no partial clone.")
    return head


def _refuse_changed_submodules(theirs: Repository) -> None:
    """A commit holds a submodule's ID alone, so the changes would go untested."""
    status = ("status", "--porcelain=v2", "--no-renames", "--ignore-submodules=untracked", "-uno")
    for entry in _listed(theirs, *status):
        fields = entry.split(" ", 8)
        if fields[0] == "1" and fields[2].startswith("S") and "M" in fields[2]:
            cause = f"The submodule {fields[8]} has uncommitted changes."
            raise UsageError(cause, "Commit them inside the submodule; they need not be pushed.")


def _listed(repository: Repository, *arguments: str) -> list[str]:
    return repository.git(*arguments, "-z").split("\0")[:-1]


def _fed(entries: Sequence[str]) -> bytes:
    return os.fsencode("".join(f"{entry}\0" for entry in entries))
