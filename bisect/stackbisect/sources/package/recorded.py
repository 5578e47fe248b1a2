"""Finds the commit that a built package records, and the commit that a nightly snapshot copies.

PyTorch and its libraries build their nightlies from a branch of snapshots. Each has the files of a
commit of the main branch, names that commit in its subject, and has the last snapshot as its
parent. Between two of them there are thus no commits to bisect.
"""

import re
from collections.abc import Iterable, Sequence

from stackbisect.sources.mirror import fetch_untrusted_commits, is_out_of_reach, open_mirror
from stackbisect.sources.repository import Repository

# Such as torch's git_version, NumPy's git_revision, setuptools-scm's commit_id, JAX's _git_hash,
# and versioneer's full-revisionid.
_RECORD = re.compile(
    r"""(?im)^\s*["']?_*(?:git_?(?:version|revision|hash|sha|commit\w*?)|commit(?:_id|_hash|_sha)?"""
    r"""|full-revisionid)_*["']?\s*[:=][^"'\n]*["']g?([0-9a-f]{7,40})["']"""
)
_WHOLE_ID = re.compile(r"\b[0-9a-f]{40}\b")


def commit_in(files: Iterable[str]) -> str | None:
    """Returns the commit that the first of these version files to name one names."""
    return next((found[1] for found in map(_RECORD.search, files) if found), None)


def originals(url: str, commits: Sequence[str]) -> list[str] | None:
    """Returns each commit, or the one that it is a snapshot of. None means that the repository
    could not be asked for them."""
    if is_out_of_reach(url) or not all(map(_WHOLE_ID.fullmatch, commits)):
        return None
    mirror = open_mirror(url, "commits")
    if not fetch_untrusted_commits(mirror, url, commits):
        return None
    return [_original(mirror, url, commit) for commit in commits]


def _original(mirror: Repository, url: str, commit: str) -> str:
    """Returns the commit that the subject names, if that has the very same files."""
    tree, subject = _tree_and_subject(mirror, commit)
    named = _WHOLE_ID.search(subject)
    if named and fetch_untrusted_commits(mirror, url, [named[0]]):
        return named[0] if _tree_and_subject(mirror, named[0])[0] == tree else commit
    return commit


def _tree_and_subject(mirror: Repository, commit: str) -> tuple[str, str]:
    # Any other command might fetch the tree.
    headers, _, message = (mirror.ask("cat-file", "commit", commit) or "").partition("\n\n")
    return headers.partition("\n")[0], message.partition("\n")[0]
