import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stackbisect.sources.forge import forge_of


@pytest.mark.parametrize(
    ("remote", "commit", "request_"),
    [
        ("https://me:secret@github.com/a/b.git", "github.com/a/b/commit", "pull"),
        ("git@github.com:a/b.git", "github.com/a/b/commit", "pull"),
        ("ssh://git@ssh.github.com:443/a/b", "github.com/a/b/commit", "pull"),
        ("https://gitlab.com/a/b/c.git?token=x", "gitlab.com/a/b/c/-/commit", "-/merge_requests"),
        ("https://gitlab.corp:8443/a/b/", "gitlab.corp:8443/a/b/-/commit", "-/merge_requests"),
        ("git@bitbucket.org:a/b.git", "bitbucket.org/a/b/commits", "pull-requests"),
        ("ssh://git@git.corp:7999/a/b.git", "git.corp/projects/a/repos/b/commits", "pull-requests"),
        (
            "https://bitbucket.corp/scm/a/b.git",
            "bitbucket.corp/projects/a/repos/b/commits",
            "pull-requests",
        ),
        ("ssh://git@gitea.corp:2222/a/b.git", "gitea.corp/a/b/commit", "pulls"),
        ("https://codeberg.org/a/b", "codeberg.org/a/b/commit", "pulls"),
    ],
)
def test_each_forge_has_its_own_addresses(remote, commit, request_):
    forge = forge_of(remote)

    assert forge.commit_url("abc") == f"https://{commit}/abc"
    assert forge.pull_request_url(7) == f"{forge.home}/{request_}/7"


@pytest.mark.parametrize(
    "remote",
    ["", "/srv/app", "../a:b", "file:///srv/app", "me@server.corp:app", "work:a/b", "javascript:a"],
)
def test_what_has_no_pages_has_no_links(remote):
    assert forge_of(remote) is None


@pytest.mark.parametrize(
    ("host", "message", "number"),
    [
        ("github.com", "Fuse tensors (#12)\n\nSee (#3)", 12),
        ("github.com", "Merge pull request #12 from a/b", 12),
        ("github.com", "Fix #12", None),
        ("gitlab.com", "Merge branch 'a' into 'main'\n\nSee merge request a/b!12", 12),
        ("gitlab.com", "Fuse tensors (#12)", None),
        ("bitbucket.org", "Merged in a (pull request #12)", 12),
        ("gitea.com", "Merge pull request 'Fix (#3)' (#12) from a into main", 12),
        ("git.corp", "Fuse tensors (#12)", None),
    ],
)
def test_a_pull_request_is_read_only_from_what_its_forge_writes(host, message, number):
    assert forge_of(f"https://{host}/a/b").pull_request_in(message) == number


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(["", "https://", "ssh://", "git@", "https://github.com/"]), st.text())
def test_any_remote_gives_a_web_address_without_credentials_or_nothing(start, rest):
    forge = forge_of(start + rest)

    assert forge is None or (forge.home.startswith("http") and not set('@"<> ') & set(forge.home))
