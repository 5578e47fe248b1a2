"""Every trial of a bisection runs the same check, whatever the history does to it."""

import shlex
import sys

import pytest

from tests.support.in_process import stackbisect
from tests.support.repositories import Repo, snapshot
from tests.support.reproducers import reproduce, results
from tests.support.schemas import validate

pytestmark = pytest.mark.usefixtures("empty_cache")

PYTHON = f"{shlex.quote(sys.executable)} -S -B"
GOOD, BAD = {"state": "good\n"}, {"state": "bad\n"}
BLIND, WATCHFUL = {"check.sh": "exit 0\n"}, {"check.sh": "grep good state\n"}
DOUBLES = {"sums.py": "def double(n): return 2 * n\n"}
FORGETS = {"sums.py": "def double(n): return n\n"}
STANDS_ALONE = "import unittest\nclass T(unittest.TestCase):\n def test(self): assert {} == 1\n"


def unit_tests(*numbers):
    cases = [f" def test_{n}(self): self.assertEqual(double({n}), {2 * n})\n" for n in numbers]
    imports = "import unittest\nfrom sums import double\n"
    return {"test_sums.py": f"{imports}class T(unittest.TestCase):\n{''.join(cases)}"}


def with_doctest(code, example=""):
    docstring = f'"""Doubles.\n\n    >>> double(0)\n    0\n    {example}"""'
    return {"sums.py": f"def double(n):\n    {docstring}\n    return {code}\n"}


def with_unit_test(code, number):
    case = f" def test_{number}(self): assert double({number}) == {2 * number}\n"
    tests = f"import unittest\nclass T(unittest.TestCase):\n{case}"
    return {"sums.py": f"def double(n): return {code}\n{tests}"}


@pytest.fixture
def repo(tmp_path, monkeypatch):
    repo = Repo(tmp_path / "a repository")
    monkeypatch.chdir(repo.path)
    return repo


def bisect(repo, commits, run, *flags, explain=False):
    flags = [*flags, *([] if explain else ["--no-explain"])]
    out = repo.path.parent / "out"
    return stackbisect("bisect", commits[0], commits[-1], "--run", run, *flags, out=out)


def carried(ran):
    return [(it["commit"], it["files"]) for it in ran.result["check"]["carried"]]


def test_uncommitted_files_of_the_check_are_laid_stored_and_packed(repo):
    commits = repo.line(4, {0: GOOD, 2: BAD})
    (repo.path / "check.sh").write_text('. ./.env; test "$KEY" && grep -f wanted state\n')
    (repo.path / "wanted").write_text("good\n")
    (repo.path / ".env").write_text("KEY=hunter2hunter2\n")
    (repo.path / "state").write_text("good, as the user is trying a fix\n")
    (repo.path / "diary").write_text("private")
    before = snapshot(repo.path)
    ran = bisect(repo, commits, "sh check.sh")
    assert (ran.blamed, snapshot(repo.path)) == ([commits[2]], before)
    assert ran.result["check"]["laid"] == [".env", "check.sh", "wanted"]
    assert "uncommitted changes to state are left out" in ran.text
    assert {it.name for it in (ran.out / "check").iterdir()} == {"check.sh", "wanted"}
    assert not any(b"hunter2" in it for it in snapshot(ran.out).values())
    assert ".env" in (ran.out / "reproducer/report.md").read_text()


def test_with_takes_the_check_from_a_branch_and_the_reproducer_has_it(repo):
    commits = repo.line(4, {0: GOOD, 2: BAD})
    repo.branch("new-test", commits[-1])
    repo.commit(WATCHFUL)
    repo.git("checkout", "--quiet", "main")
    ran = bisect(repo, commits, "sh check.sh", "--with", "new-test:check.sh")
    assert ran.blamed == [commits[2]]
    shown = reproduce(ran.out)
    assert (shown.code, results(shown)) == (0, ["pass", "fail"])


def test_a_commit_that_sharpens_the_check_is_not_blamed(repo):
    commits = repo.line(6, {0: GOOD | BLIND, 2: BAD | {"idle": "x"}, 4: WATCHFUL})
    ran = bisect(repo, commits, "sh check.sh", explain=True)
    assert (ran.code, ran.blamed) == (0, [commits[2]])
    assert carried(ran) == [(commits[4], ["check.sh"])]
    assert {line["path"] for line in ran.result["lines"]} == {"state"}
    assert validate(ran.result, closed=True)["probe"] == "run"
    assert results(reproduce(ran.out)) == ["pass", "fail"]
    again = stackbisect("resume", ran.out)
    assert (again.code, ran.blamed, "the check of" in again.text) == (0, [commits[2]], True)


@pytest.mark.parametrize(
    ("changes", "run", "flags", "culprit"),
    [
        pytest.param(
            {0: DOUBLES | unit_tests(0), 1: FORGETS, 3: unit_tests(0, 2)},
            f"{PYTHON} -m unittest",
            [],
            1,
            id="a test is added to a suite",
        ),
        pytest.param(
            {0: DOUBLES | unit_tests(0, 2), 1: unit_tests(0), 2: FORGETS, 4: unit_tests(0, 2)},
            f"{PYTHON} -m unittest -v",
            [],
            2,
            id="the test is switched off for a while",
        ),
        pytest.param(
            {0: FORGETS | unit_tests(0), 1: DOUBLES, 3: unit_tests(0, 2)},
            f"{PYTHON} -m unittest test_sums.T.test_2",
            ["--find", "fix"],
            1,
            id="the fix comes before its test",
        ),
        pytest.param(
            {0: FORGETS, 2: DOUBLES | unit_tests(2)},
            f"{PYTHON} -m unittest test_sums",
            ["--find", "fix"],
            2,
            id="the fix comes with its test",
        ),
        pytest.param(
            {
                0: with_doctest("2 * n"),
                1: with_doctest("n"),
                3: with_doctest("n", ">>> double(2)\n    4") | {"NEWS": "More examples."},
            },
            f"{PYTHON} -m doctest sums.py",
            [],
            1,
            id="an example is added to a doctest",
        ),
        pytest.param(
            {
                0: with_doctest("2 * n"),
                2: with_doctest("n + 1", ">>> double(2)\n    5"),
            },
            f"{PYTHON} -m doctest sums.py",
            [],
            2,
            id="one commit breaks the code and adds an example",
        ),
        pytest.param(
            {0: with_unit_test("2 * n", 0), 1: with_unit_test("n", 0), 3: with_unit_test("n", 2)},
            f"{PYTHON} -m unittest sums",
            [],
            1,
            id="a test is added beside the code",
        ),
        pytest.param(
            {
                0: DOUBLES | {"README.md": ">>> 1\n1\n"},
                2: FORGETS,
                3: {"README.md": ">>> import sums; sums.double(2)\n4\n"},
            },
            f"{PYTHON} -m doctest README.md",
            [],
            2,
            id="an example is added to a page",
        ),
        pytest.param(
            {
                0: {"sums.py": "", "test_sums.py": STANDS_ALONE.format(1)},
                1: DOUBLES,
                2: FORGETS,
                4: {
                    "test_sums.py": STANDS_ALONE.format(1)
                    + " def test_2(self): import sums; assert sums.double(1) == 2\n"
                },
            },
            f"{PYTHON} -m unittest",
            [],
            2,
            id="the new test's subject is younger than the old end",
        ),
        pytest.param(
            {0: GOOD, 1: BAD, 3: WATCHFUL}, "sh check.sh", [], 1, id="the old end has no check"
        ),
        pytest.param(
            {0: GOOD | BLIND, 2: BAD | WATCHFUL},
            "sh check.sh",
            [],
            2,
            id="one commit changes the code and the check",
        ),
        pytest.param(
            {
                0: GOOD | BLIND | {"make.sh": "cp state made"},
                1: BAD,
                3: {"check.sh": "grep -q good m*"},
            },
            "sh check.sh",
            ["--build", "sh make.sh"],
            1,
            id="the check reads what the build made",
        ),
        pytest.param(
            {0: {"test_it.py": STANDS_ALONE.format(1)}, 2: {"test_it.py": STANDS_ALONE.format(2)}},
            f"{PYTHON} -m unittest",
            [],
            2,
            id="the tests are themselves the program",
        ),
        pytest.param(
            {0: {"check.sh": "exit 0"}, 2: {"check.sh": "expr 1 / 0"}},
            "sh check.sh",
            [],
            2,
            id="the script is itself the program",
        ),
    ],
)
def test_the_commit_that_changed_the_code_is_named(repo, changes, run, flags, culprit):
    commits = repo.line(5, changes)
    ran = bisect(repo, commits, run, *flags)
    assert (ran.code, ran.blamed) == (0, [commits[culprit]])


def test_a_new_test_that_fails_everywhere_blames_nobody(repo):
    commits = repo.line(3, {0: BAD | BLIND, 1: WATCHFUL})
    ran = bisect(repo, commits, "sh check.sh")
    assert (ran.code, ran.result["outcome"], ran.blamed) == (4, "no-regression", [])
    assert "changed the check" in ran.result["reason"]


def test_a_new_test_of_an_old_fault_is_told_in_few_runs(repo):
    old = with_unit_test("n", 0)
    new = {"sums.py": old["sums.py"] + " def test_2(self): assert double(2) == 4\n"}
    ran = bisect(repo, repo.line(3, {0: old, 2: new}), f"{PYTHON} -m unittest sums")
    assert (ran.result["outcome"], ran.blamed) == ("no-regression", [])
    assert sum("@" in it["probe"] for it in ran.events("trial-ran")) < 12


def test_a_test_that_cannot_be_taken_from_among_the_code_blames_nobody(repo):
    program = (
        'selftest() { [ $2 = 0 ] || printf "not "; echo "ok $((n += 1)) - $1"; }\n'
        "trap 'echo 1..$n' EXIT\n"
    )
    old = {"app.sh": f"{program}selftest zero 0\n"}
    commits = repo.line(3, {0: old, 1: {"app.sh": old["app.sh"] + "selftest two 2\n"}})
    ran = bisect(repo, commits, "sh app.sh | cat")
    assert (ran.code, ran.blamed) == (4, [])
    assert "adds two to app.sh" in ran.result["reason"]


def test_to_drop_a_failing_test_is_no_fix(repo):
    commits = repo.line(3, {0: FORGETS | unit_tests(0, 2), 1: unit_tests(0)})
    ran = bisect(repo, commits, f"{PYTHON} -m unittest", "--find", "fix")
    assert (ran.code, ran.blamed) == (4, [])


def test_a_benchmark_that_does_more_work_is_no_slowdown(repo):
    def benchmark(rounds):
        return {"bench.sh": f'echo "took $(($(cat cost) * {rounds})) ms"'}

    commits = repo.line(4, {0: {"cost": "10"} | benchmark(1), 1: {"cost": "15"}, 3: benchmark(9)})
    ran = bisect(repo, commits, "sh bench.sh", "--metric", r"took (\d+) ms")
    assert ran.blamed == [commits[1]]
    assert ran.result["change"]["ratio"] == pytest.approx(1.5)


@pytest.mark.parametrize(
    ("breaks_a", "breaks_b", "tests_b"), [(4, 1, 2), pytest.param(1, 2, 4, marks=pytest.mark.e2e)]
)
def test_a_test_that_is_added_late_gets_its_own_culprit(repo, breaks_a, breaks_b, tests_b):
    def test_of(name):
        case = f" def test_{name}(self): self.assertEqual(open('{name}').read(), 'good')\n"
        return {f"test_{name}.py": f"import unittest\nclass T(unittest.TestCase):\n{case}"}

    first = {"a": "good", "b": "good"} | test_of("a")
    later = {breaks_a: {"a": "bad"}, breaks_b: {"b": "bad"}, tests_b: test_of("b")}
    commits = repo.line(5, {0: first} | later)
    ran = bisect(repo, commits, f"{PYTHON} -m unittest")
    assert set(ran.blamed) == {commits[breaks_a], commits[breaks_b]}
