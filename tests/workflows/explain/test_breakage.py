"""Parts of a diff that cannot build are foreseen, and the answer does not rest on that."""

import pytest

from stackbisect.sources.changes import read_diff
from stackbisect.sources.repository import Repository
from stackbisect.workflows.explain.breakage import Breakage
from tests.support.in_process import stackbisect
from tests.support.repositories import Repo

GAP = "\n" * 4
OLD = {
    "CMakeLists.txt": f"add_definitions(-DWIDTH=1){GAP}old_library(a){GAP}old_library(b)\n",
    "main.c": f"int base = 1;{GAP}int main(void) {{{GAP}return WIDTH - base;\n}}\n",
}
NEW = {
    "CMakeLists.txt": f"add_definitions(-DBREADTH=1){GAP}add_library(a){GAP}add_library(b)\n",
    "main.c": f"int base = 1;\nint twice(int x) {{ return 2 * x; }}{GAP}"
    f"int main(void) {{\nbase = twice(base);{GAP}return BREADTH - base;\n}}\n",
}


@pytest.fixture
def diff(tmp_path):
    repo, mirror = Repo(tmp_path), Repository(tmp_path)
    old, new = repo.commit(OLD), repo.commit(NEW)
    files = read_diff(mirror, old, new)

    def part(*words):
        edits = (it for file in files for it in file.edits)
        return frozenset(it for it in edits if any(word in it.new_text for word in words))

    return Breakage(mirror, files, old, new), part


@pytest.mark.parametrize(
    ("words", "undone", "broken"),
    [
        (["-DBREADTH"], False, True),
        (["return BREADTH"], True, True),
        (["BREADTH"], False, False),
        (["int twice"], True, True),
        (["int twice"], False, False),
        (["= twice"], True, False),
        (["= twice"], False, True),
    ],
)
def test_a_name_that_is_used_must_be_defined(diff, words, undone, broken):
    breakage, part = diff
    assert breakage.foresees(part(*words), undone) is broken


def test_a_definition_and_its_use_are_tried_together(diff):
    breakage, part = diff
    groups = breakage.ties().groups
    assert groups.keys() == part("twice")
    assert len(set(groups.values())) == 1


def test_an_error_is_not_repeated_unless_another_edit_may_mend_it(diff):
    breakage, part = diff
    assert not breakage.foresees(part("library(b)"), undone=True)

    breakage.learn(part("add_library"), True, 'Unknown CMake command "old_library".')

    assert breakage.foresees(part("library(b)"), undone=True)
    assert not breakage.foresees(part("library(b)", "BREADTH"), undone=True)
    assert not breakage.foresees(part("library(b)"), undone=False)


def test_the_line_is_found_among_new_functions_with_no_build_in_vain(tmp_path):
    repo, numbers = Repo(tmp_path / "repo"), range(6)
    main = '#include "sums.h"\nint main(void) {{\nint sum = 0;\n{}\nreturn sum;\n}}\n'
    repo.commit({"sums.h": "", "main.c": main.format("")})
    functions = "".join(f"int part_{it}(void) {{ return 0; }}\n" for it in numbers)
    calls = "".join(f"sum += part_{it}() + {int(it == 4)};\n" for it in numbers)
    repo.commit({"sums.h": functions, "main.c": main.format(calls)})
    flags = ["--repo", repo.path, "--runtime=host", "--build=cc main.c", "--run=./a.out"]

    ran = stackbisect("explain", "HEAD", *flags, out=tmp_path / "out")

    assert "sum += part_4() + 1;" in [it["text"] for it in ran.result["lines"]]
    assert sum(bool(it["failure"]) for it in ran.events("build-ended")) <= 1
