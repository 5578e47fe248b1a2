"""`bisect --bad` on real git repositories."""

import shlex
import sys

import pytest

from stackbisect.config.project import Project
from stackbisect.sources.landmarks import find_landmarks
from stackbisect.sources.source import open_source
from tests.support.in_process import stackbisect
from tests.support.quiet import Quiet
from tests.support.repositories import Repo, snapshot

pytestmark = pytest.mark.usefixtures("empty_cache")

E2E = pytest.mark.e2e
GOOD, BAD = {"code": "true"}, {"code": "echo 'error: the sum is wrong'; exit 1"}
ABSENT = {"code": "echo 'error: no such feature'; exit 1"}


@pytest.fixture
def repo(tmp_path):
    return Repo(tmp_path / "repo")


def grow(repo, length, changes, tags=()):
    commits = repo.line(length, changes)
    for number, position in enumerate(tags):
        repo.git("tag", f"v1.{number}", commits[position])
    return commits


def bisect(repo, *arguments, run="sh code"):
    flags = ["--repo", repo.path, "--run", run, "--no-explain"]
    return stackbisect("bisect", *arguments, *flags, out=repo.path.parent / "out")


def steps(ran):
    return [(it["label"], it["seen"]) for it in ran.result["steps"]]


def test_it_steps_through_tags_past_one_that_does_not_build(repo):
    changes = {0: GOOD | {"make": "true"}, 3: BAD, 6: {"make": "exit 2"}, 7: {"make": "true"}}
    commits = grow(repo, 10, changes, tags=(0, 2, 4, 6, 8))
    ran = bisect(repo, "--bad", "HEAD", "--build", "sh make")
    assert (ran.code, ran.blamed) == (0, [commits[3]])
    assert steps(ran) == [("v1.4", "fails"), ("v1.3", "untestable"), ("v1.1", "passes")]
    assert "Steps to an end that passes" in (ran.out / "index.html").read_text()
    assert "did not build" in (ran.out / "summary.md").read_text()


@pytest.mark.parametrize("tags", [(1,), *(pytest.param(it, marks=E2E) for it in [(), (7, 8)])])
def test_commits_are_tried_where_no_release_passes(repo, tags):
    commits = grow(repo, 10, {0: ABSENT, 4: GOOD, 5: BAD}, tags)
    assert bisect(repo, "--bad", "HEAD").blamed == [commits[5]]


def test_nothing_is_blamed_if_nothing_passes(repo):
    commits = grow(repo, 6, {0: ABSENT, 2: BAD}, tags=(3,))
    ran = bisect(repo, "--bad", "HEAD")
    assert (ran.result["outcome"], ran.blamed, ran.code != 0) == ("inconclusive", [], True)
    assert "No revision was found that passes" in ran.text
    assert f"The same failure shows as far back as {commits[2][:10]}" in ran.unwrapped


def branch_releases(repo, commits, cuts, changes=None):
    """Tags each release on a branch of its own, as torch does."""
    for minor, position in enumerate(cuts):
        repo.branch(f"release/2.{minor}", commits[position])
        repo.commit(tag=f"v2.{minor}.0-rc1")
        repo.commit((changes or {}).get(minor), tag=f"v2.{minor}.0")
    repo.git("checkout", "--quiet", "main")
    repo.git("tag", "ciflow/trunk/12345", commits[-2])


def test_releases_on_side_branches_are_in_order_and_later_ones_are_left_out(repo):
    branch_releases(repo, grow(repo, 7, {}), cuts=(1, 3, 5))
    source = open_source(Project(name="toy"), Quiet(), str(repo.path))

    def releases(name, forward=False):
        return [*map(source.label, find_landmarks(source, source.resolve(name), forward).releases)]

    assert releases("main") == ["v2.2.0", "v2.1.0", "v2.0.0"]
    assert releases("v2.1.0") == ["v2.0.0"]
    assert releases("v2.0.0", forward=True) == ["v2.1.0", "v2.2.0"]


def test_a_release_that_passes_by_a_fix_of_its_own_is_no_end(repo):
    commits = grow(repo, 7, {0: GOOD, 3: BAD})
    branch_releases(repo, commits, cuts=(1, 4), changes={1: GOOD})
    ran = bisect(repo, "--bad", "main")
    assert ran.blamed == [commits[3]] and "beyond v2.1.0 after all" in ran.text


@E2E
def test_a_flaky_failure_that_spares_a_release_blames_the_right_commit(repo, tmp_path):
    commits = grow(repo, 6, {0: GOOD, 2: BAD}, tags=(0, 3))
    count = f"echo >> {tmp_path}/runs; test $(wc -l < {tmp_path}/runs) -le 4"
    ran = bisect(
        repo,
        "--bad",
        "HEAD",
        run=f"git tag --points-at HEAD | grep -q 1.1 && {{ {count}; }} || sh code",
    )
    assert steps(ran) == [("v1.1", "passes"), ("v1.0", "passes")]
    assert ran.blamed == [commits[2]]


def test_a_test_that_is_newer_than_the_fault_is_carried_back(repo):
    test = "import unittest, adding\nclass T(unittest.TestCase):\n def test_{}(self): {}\n"
    old = {"adding.py": "SUM = 3", "test_old.py": test.format("old", "pass")}
    new = {"test_new.py": test.format("new", "self.assertEqual(adding.SUM, 3)")}
    commits = grow(repo, 6, {0: old, 1: {"adding.py": "SUM = 4"}, 5: new}, tags=(0, 3))
    ran = bisect(repo, "--bad", "HEAD", run=f"{shlex.quote(sys.executable)} -S -m unittest -v")
    assert steps(ran) == [("v1.1", "fails"), ("v1.0", "passes")]
    assert ran.blamed == [commits[1]]


@E2E
def test_a_fix_is_sought_forward(repo):
    commits = grow(repo, 8, {0: BAD, 3: GOOD, 7: ABSENT}, tags=(0, 2, 5))
    ran = bisect(repo, "--bad", "v1.0", "--find", "fix")
    assert (ran.result["find"], ran.blamed) == ("fix", [commits[3]])


@E2E
def test_a_shallow_clone_steps_beyond_its_cut(repo, tmp_path):
    commits = grow(repo, 5, {0: GOOD, 2: BAD}, tags=(0,))
    repo.git("clone", "--quiet", "--depth=1", f"file://{repo.path}", tmp_path / "clone")
    clone = Repo(tmp_path / "clone")
    before = snapshot(clone.path)
    assert bisect(clone, "--bad", "HEAD").blamed == [commits[2]]
    assert snapshot(clone.path) == before
    clone.git("remote", "remove", "origin")
    clone.git("fetch", "--quiet", "--depth=2", f"file://{repo.path}", "main")
    assert "shallow clone, and it has no remote" in bisect(clone, "--bad", "HEAD").unwrapped


def test_both_ends_failing_leads_to_the_command_that_steps_back(repo):
    commits = grow(repo, 5, {0: GOOD, 1: BAD}, tags=(0, 3))
    ran = bisect(repo, "--first-parent", "1.1", "HEAD")
    (advised,) = [it.strip() for it in ran.text.splitlines() if "--bad" in it]
    assert advised.startswith("stackbisect bisect --bad 1.1 --first-parent --repo")
    again = stackbisect(*shlex.split(advised)[1:], out=ran.out.with_name("again"))
    assert again.blamed == [commits[1]]


def test_an_interrupted_run_repeats_no_step(repo, tmp_path):
    commits = grow(repo, 7, {0: GOOD, 1: BAD}, tags=(0, 2, 4))
    whole = bisect(repo, "--bad", "HEAD", run=f"echo >> {tmp_path}/runs; sh code")
    lines = (journal := whole.out / "journal.jsonl").read_text().splitlines(keepends=True)
    trials = [at for at, line in enumerate(lines) if '"trial-ran"' in line]
    journal.write_text("".join(lines[: trials[4]]))
    (tmp_path / "runs").unlink()
    assert stackbisect("resume", whole.out).code == 0
    assert whole.blamed == [commits[1]]
    assert (tmp_path / "runs").read_text().count("\n") == len(whole.events("trial-ran")) - 4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["HEAD"], "give --bad HEAD alone"),
        (["v1.0", "--bad", "HEAD"], "--bad takes the place of GOOD and BAD"),
        (["--bad", "HEAD", "--metric", "(.)"], "--metric compares each run with the good end"),
        (["--bad", ""], "--bad is empty"),
        (["--bad", "HEAD"], "Check the names in the command"),
    ],
)
def test_bad_input_is_explained(repo, arguments, cause):
    grow(repo, 2, {}, tags=(0,))
    ran = bisect(repo, *arguments, run="no-such-program")
    assert ran.code == 2 and cause in ran.text
