"""A checkout that is made from another commit's holds just what a new one does."""

import pytest

from stackbisect.sources.git_origins import LocalOrigin
from stackbisect.sources.source import Source
from tests.support.in_process import stackbisect
from tests.support.repositories import Repo, snapshot

BEFORE = {"same.txt": "one\n", "changed.txt": "old\n", "gone/file": "", ".gitignore": "*.laid\n"}


def files_of(checkout):
    inside = (it for it in checkout.rglob("*") if ".git" not in it.parts)
    return {str(it.relative_to(checkout)): it.is_file() and it.read_bytes() for it in inside}


@pytest.mark.parametrize("attributes", [{}, {".gitattributes": "*.txt eol=crlf\n"}])
def test_nothing_of_the_other_commit_is_left(tmp_path, attributes):
    repo = Repo(tmp_path / "repo")
    first = repo.commit(BEFORE)
    repo.git("rm", "-r", "gone")
    second = repo.commit({"changed.txt": "new\n", **attributes})
    source = Source(LocalOrigin(repo.path))
    source.resolve(second)
    spare, switched, new = (tmp_path / name for name in ("spare", "switched", "new"))
    source.check_out(first, spare)
    for name in ("check.laid", "untracked", "changed.txt"):
        (spare / name).write_text("of the other revision")
    written = (spare / "same.txt").stat().st_mtime_ns

    source.check_out(second, switched, spare)
    source.check_out(second, new)

    assert files_of(switched) == files_of(new)
    assert ((switched / "same.txt").stat().st_mtime_ns == written) == (not attributes)
    assert not spare.exists()


def test_what_a_check_writes_into_its_checkout_reaches_no_other_revision(tmp_path):
    repo = Repo(tmp_path / "repo")
    commits = repo.line(12, {7: {"bug": ""}})
    check = "test ! -e bug -a ! -e .git/spoilt || { touch .git/spoilt; exit 1; }"
    flags = ["--repo", repo.path, "--runtime=host", "--run", check, "--no-explain"]
    ran = stackbisect("bisect", commits[0], "HEAD", *flags, out=tmp_path / "out")
    assert ran.blamed == [commits[7]]


def test_the_mirror_gets_no_commit_that_was_not_asked_for(tmp_path):
    repo = Repo(tmp_path / "repo")
    wanted = repo.commit()
    repo.branch("private", "main")
    other = repo.commit()
    source = Source(LocalOrigin(repo.path))
    assert source.resolve("main") == wanted
    assert source.mirror.find_commit(other) is None


def test_a_mirror_outlasts_a_gc_of_the_clone_that_it_never_wrote_to(tmp_path):
    repo = Repo(tmp_path / "repo")
    first = repo.commit(BEFORE)
    repo.git("tag", "--annotate", "-m", "A release", "v1")
    second = repo.commit({"changed.txt": "new\n"})
    before, source = snapshot(repo.path), Source(LocalOrigin(repo.path))
    assert source.resolve("main") == second
    assert snapshot(repo.path) == before
    repo.git("reset", "--hard", first)
    repo.git("reflog", "expire", "--expire=now", "--all")
    repo.git("gc", "--quiet", "--prune=now")

    source.check_out(second, tmp_path / "checkout")

    assert (tmp_path / "checkout/changed.txt").read_text() == "new\n"
    assert source.label(first) == "v1"
    assert source.mirror.stderr_if_failed("fsck", "--connectivity-only") is None
