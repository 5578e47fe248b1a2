"""A shallow clone's history is completed in the mirror, and the clone stays as it is."""

import shutil
from urllib.parse import quote

import pytest

from stackbisect.config.project import Project
from stackbisect.model.errors import UsageError
from stackbisect.sources.patches import picked
from stackbisect.sources.repository import read_history
from stackbisect.sources.source import open_source
from tests.support.git_server import PASSWORD, TOKEN, USER, serving_git
from tests.support.in_process import stackbisect
from tests.support.quiet import Quiet
from tests.support.repositories import Repo, snapshot
from tests.support.web import serving

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def remote(tmp_path):
    repo = Repo(tmp_path / "remote")
    repo.commits = repo.line(6, {3: {"bug": ""}})
    repo.git("tag", "--annotate", "-m", "a release", "v1.0", repo.commits[1])
    repo.git("branch", "stable", repo.commits[2])
    return repo


@pytest.fixture
def clone(remote, tmp_path):
    remote.git("clone", "--quiet", "--depth=2", f"file://{remote.path}", tmp_path / "a clone")
    return Repo(tmp_path / "a clone")


def source_of(clone):
    return open_source(Project(name="toy"), Quiet(), str(clone.path))


def test_names_beyond_the_cut_are_found_and_head_is_the_users(remote, clone):
    remote.commit()
    clone.commit({"mine": "not pushed"})
    before, source = snapshot(clone.path), source_of(clone)
    names = ["HEAD~6", "1.0", "stable", "origin/stable~1", remote.commits[3][:8], "HEAD^^^"]
    found = [source.resolve(name) for name in names]
    assert found == [remote.commits[it] for it in (0, 1, 2, 1, 3, 3)]
    assert snapshot(clone.path) == before


def test_a_pull_requests_checkout_is_bisected(remote, tmp_path):
    """As CI makes it: one merge commit, which is on no branch."""
    remote.git("checkout", "--quiet", "--detach", remote.commits[2])
    remote.commit()
    remote.git("update-ref", "refs/pull/1/merge", remote.merge("main"))
    remote.git("checkout", "--quiet", "main")
    checkout = Repo(tmp_path / "checkout")
    checkout.git("remote", "add", "origin", f"file://{remote.path}")
    checkout.git("fetch", "--quiet", "--no-tags", "--depth=1", "origin", "refs/pull/1/merge")
    checkout.git("checkout", "--quiet", "FETCH_HEAD")
    before = snapshot(checkout.path)
    check = "git describe >/dev/null && test ! -e bug"

    flags = ["--repo", checkout.path, "--run", check, "--no-explain"]
    ran = stackbisect("bisect", "v1.0", "HEAD", *flags, out=tmp_path / "out")

    assert (ran.code, ran.blamed) == (0, [remote.commits[3]])
    assert snapshot(checkout.path) == before


def test_a_gap_between_two_fetched_ends_is_filled_and_stays_so(remote, clone):
    clone.git("fetch", "--quiet", "--depth=1", "origin", "tag", "v1.0")
    for _ in ("from the remote", "from the mirror"):
        source = source_of(clone)
        ends = source.resolve("v1.0"), source.resolve("HEAD")
        source.origin.connect(*ends)
        assert set(read_history(source.mirror, *ends).parents) == set(remote.commits[2:])
        shutil.rmtree(remote.path, ignore_errors=True)


def test_a_fix_at_the_cut_is_only_its_own_change(clone):
    source = source_of(clone)
    assert picked(source.mirror, source.resolve_change("HEAD~1")).diff.count("diff --git") == 1


def test_the_remote_is_not_asked_for_what_the_clone_has(remote, clone, tmp_path):
    with serving(tmp_path) as server:
        clone.git("remote", "set-url", "origin", f"{server.url}/remote/.git")
        source = source_of(clone)
        source.origin.connect(source.resolve("HEAD~1"), source.resolve("HEAD"))
        source.check_out(remote.commits[4], tmp_path / "checkout")
    assert (server.requested, (tmp_path / "checkout/bug").exists()) == ([], True)


def test_a_remote_that_refuses_is_named_without_its_password(clone, tmp_path):
    clone.git("fetch", "--quiet", "--depth=1", "origin", "tag", "v1.0")
    with serving(tmp_path) as server:
        url = f"{server.url}/absent".replace("://", "://me:hunter2@")
        clone.git("remote", "set-url", "origin", url)
        source = source_of(clone)
        with pytest.raises(UsageError, match=r"lacks commits.*absent failed") as refusal:
            source.origin.connect(source.resolve("v1.0"), source.resolve("HEAD"))
    assert "--unshallow" in refusal.value.remedy and "hunter2" not in str(refusal.value)


WAYS_IN = ("header", "included", "global too", "helper", "address", "insteadOf", "ssh")


def let_in(way, clone, server, tmp_path, monkeypatch):
    """Sets the clone's remote to the private server, with credentials given in one way."""
    url, header = f"{server.url}/remote/.git", f"http.{server.url}/.extraheader"
    with_password = url.replace("://", f"://{USER}:{quote(PASSWORD, safe='')}@")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "global"))
    addresses = {"address": with_password, "insteadOf": "work:it", "ssh": "forge.invalid:it"}
    clone.git("remote", "set-url", "origin", addresses.get(way, url))
    if way == "header":  # As actions/checkout writes it, and next as its later releases do.
        clone.git("config", header, f"AUTHORIZATION: basic {TOKEN}")
    elif way == "included":
        clone.git("config", "--file", tmp_path / "secret", header, f"AUTHORIZATION: basic {TOKEN}")
        clone.git("config", f"includeIf.gitdir:{clone.path}/.git.path", tmp_path / "secret")
    elif way == "global too":
        clone.git("config", "--global", header, f"AUTHORIZATION: basic {TOKEN}")
    elif way == "helper":
        (clone.path / ".git/it's mine").write_text(f"username={USER}\npassword={PASSWORD}\n")
        clone.git("config", "credential.helper", '!cat ".git/it\'s mine" #')
    elif way == "insteadOf":
        clone.git("config", f"url.{with_password}.insteadOf", "work:it")
    elif way == "ssh":
        clone.git("config", "core.sshCommand", f"git upload-pack {tmp_path}/remote #")
        clone.git("config", "ssh.variant", "simple")


@pytest.mark.parametrize("way", WAYS_IN)
def test_the_clones_own_credentials_are_used_and_shown_nowhere(
    way, remote, clone, tmp_path, monkeypatch, empty_cache
):
    with serving_git(tmp_path) as server:
        let_in(way, clone, server, tmp_path, monkeypatch)
        before = snapshot(clone.path)
        assert source_of(clone).resolve("v1.0") == remote.commits[1]
    assert snapshot(clone.path) == before
    assert way == "ssh" or any("fetch" in it for it in server.command_lines)
    seen = repr([server.command_lines, snapshot(empty_cache)])
    assert TOKEN not in seen and "sesame" not in seen


def test_credentials_that_are_refused_are_not_shown(clone, tmp_path):
    with serving_git(tmp_path) as server:
        clone.git("remote", "set-url", "origin", f"{server.url}/remote/.git")
        clone.git("config", "http.extraheader", "AUTHORIZATION: basic ZXhwaXJlZDp0b2tlbg==")
        ran = stackbisect("bisect", "v1.0", "HEAD", "--repo", clone.path, "--run", "true")
    assert ran.code == 2 and "--unshallow" in ran.text and "ZXhw" not in ran.text


def test_offline_the_remote_is_left_alone(clone, tmp_path):
    with serving(tmp_path) as server:
        clone.git("remote", "set-url", "origin", f"{server.url}/remote/.git")
        flags = ["--repo", clone.path, "--run", "true", "--offline"]
        ran = stackbisect("bisect", "HEAD~4", "HEAD", *flags, out=tmp_path / "out")
    assert (ran.code, "while offline" in ran.text, server.requested) == (2, True, [])


def test_what_cannot_be_found_is_explained(clone):
    with pytest.raises(UsageError, match=r"Did you mean v1\.0\?.*was searched too"):
        source_of(clone).resolve("v1.1")
    clone.git("remote", "remove", "origin")
    with pytest.raises(UsageError, match=r"shallow clone, and it has no remote.*--unshallow"):
        source_of(clone).resolve("HEAD~20")
