"""Lines like a guilty one are tried in the project's variants, and named only if guilty."""

import pytest

from stackbisect.cli.main import main
from tests.support.commands import Ran
from tests.support.repositories import Repo
from tests.support.schemas import validate

pytestmark = pytest.mark.usefixtures("empty_cache")

# The build installs the settings of one target, and the check fails if those are unsafe.
PROJECT = """
name = "toy"
repository = "code"
run.prepend.BUILT = "."
variants = [{ name = "debug", title = "debugging on" }]

[build]
command = 'sh make > "$STACKBISECT_OUTPUT/settings"'
"""
BY_VARIABLE = 'variables = [{ when.variant = "debug", set.TARGET = "debug" }]'
BY_FIXUP = """
[[fixups]]
name = "debug"
reason = "It builds the other target."
when.variant = "debug"
files = ["make"]
find = ':-release'
replace = ":-debug"
"""
MAKE = 'grep "^${TARGET:-release}" targets\n'
CHECK = '! grep -q unsafe "${BUILT%%:*}/settings"'


def targets(**extra):
    """Four targets of two lines each, and then the extra line of each target that has one."""
    names = ("debug", "docs", "release", "debugger")
    lines = [f"{it} compiles\n{it} links\n{extra.get(it, '')}" for it in names]
    return {"targets": "".join(lines)}


def unsafe(*names):
    return {it: f"{it} has the option unsafe math\n" for it in names}


@pytest.fixture
def repo(tmp_path):
    repo = Repo(tmp_path / "code")
    repo.commit(targets() | {"make": MAKE}, tag="good")
    return repo


@pytest.fixture
def bisect(repo, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def bisect(*flags, ends=("good", "HEAD"), project=PROJECT + BY_VARIABLE, check=CHECK):
        (tmp_path / "toy.toml").write_text(project)
        where = ["--project=toy.toml", "--runtime=host", "--out=out", "--repro-rate=0.9"]
        code = main(["bisect", *ends, "--run", check, *where, *flags])
        print(text := "".join(capsys.readouterr()))
        ran = Ran(code, text, tmp_path / "out")
        validate(ran.result, closed=True)
        return ran

    return bisect


def named(lines):
    return [(line["text"].split()[0], line.get("variant")) for line in lines]


def patched(ran):
    rows = (ran.out / "fix.patch").read_text().splitlines()
    return [row.split()[0] for row in rows if row[0] in "+-" and row[1] not in "+-"]


def account(ran):
    return ran.result["explanation"]["culprits"][0]


def in_variants(ran):
    return [it["passes"] for it in ran.result["explanation"]["fix"]["variants"]]


def test_a_twin_is_named_and_mended_and_an_innocent_look_alike_is_not(repo, bisect):
    repo.commit(targets(**unsafe("debug", "docs", "release")), tag="culprit")
    repo.commit({"later": "work"})
    ran = bisect()

    assert named(ran.result["lines"]) == [("release", None), ("debug", "debug")]
    assert named(account(ran)["look_alikes"]) == [("docs", None)]
    assert (patched(ran), in_variants(ran)) == (["-debug", "-release"], [True])
    proof = "With debugging on, culprit still fails, and passes once this is undone too."
    assert proof in ran.unwrapped and proof in (ran.out / "index.html").read_text()
    assert "which then passes. It also passes with debugging on." in ran.unwrapped
    assert "left out of the patch: targets:6." in ran.unwrapped
    assert "targets:3, in the variant debug" in (ran.out / "summary.md").read_text()


def test_twins_that_each_fail_are_all_found(repo, bisect):
    repo.commit(targets(**unsafe("debug", "docs", "release", "debugger")))
    ran = bisect(project=PROJECT + BY_FIXUP)
    assert (patched(ran), in_variants(ran)) == (["-debug", "-release", "-debugger"], [True])


def test_without_a_variant_a_look_alike_is_only_mentioned(repo, bisect):
    repo.commit(targets(**unsafe("debug", "release")))
    ran = bisect(project=PROJECT.replace("variants =", "#"))
    assert (named(ran.result["lines"]), patched(ran)) == ([("release", None)], ["-release"])
    assert named(account(ran)["look_alikes"]) == [("debug", None)]


def test_a_variant_is_not_built_for_a_line_that_has_no_like(repo, bisect):
    repo.commit(targets(**unsafe("release"), debug="debug keeps symbols\n"))
    ran = bisect()
    assert (account(ran)["variants"], in_variants(ran)) == ([], [])
    assert "debugging on" not in ran.text


def test_a_variant_that_fails_for_another_reason_blames_no_look_alike(repo, bisect):
    repo.commit({"make": MAKE + '[ -z "$TARGET" ] || echo unsafe\n'}, tag="always")
    repo.commit(targets(**unsafe("debug", "release")))
    ran = bisect(ends=("always", "HEAD"))
    assert (patched(ran), in_variants(ran)) == (["-release"], [False])
    assert "With debugging on, it still does not" in ran.unwrapped


def test_a_variant_that_does_not_build_proves_nothing(repo, bisect):
    repo.commit({"make": MAKE + '[ -z "$TARGET" ]\n'}, tag="broken")
    repo.commit(targets(**unsafe("debug", "release")))
    ran = bisect(ends=("broken", "HEAD"))
    assert (patched(ran), in_variants(ran)) == (["-release"], [])
    assert "With debugging on, the trial gave no answer." in ran.unwrapped


def test_an_end_that_the_variant_does_not_fit_is_not_said_to_pass_in_it(repo, bisect):
    repo.commit(targets(**unsafe("debug", "release")))
    repo.commit({"make": "grep ^release targets\n"})
    ran = bisect(project=PROJECT + BY_FIXUP)
    assert (patched(ran), in_variants(ran)) == (["-debug", "-release"], [None])


def test_a_backport_takes_the_twin_of_the_fix_with_the_users_own_build(repo, bisect):
    repo.commit(targets(**unsafe("debug", "release")), tag="broken")
    repo.commit(targets())
    flags = ["--find=fix", "--build", "sh make > settings"]
    ran = bisect(*flags, ends=("broken", "HEAD"), check="! grep -q unsafe settings")
    assert (patched(ran), in_variants(ran)) == (["-debug", "-release"], [True])
    assert "broken still fails, and passes once this is applied too" in ran.unwrapped
