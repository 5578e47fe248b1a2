"""The lines that give a failing source its new flags are tried first, and decide nothing."""

import pytest

from stackbisect.journal.events.bisection import FlagChange
from stackbisect.sources.changes import read_diff
from stackbisect.sources.repository import Repository
from stackbisect.workflows.explain.flags import setting_flags_of
from tests.support.in_process import stackbisect
from tests.support.repositories import Repo

LINES = [
    "set_property(TARGET k PROPERTY CUDA_SEPARABLE_COMPILATION ON)",
    "set(CMAKE_CUDA_STANDARD 11)",
    'add_compile_options("--use_fast_math")',
    "add_definitions(-DOTHER)",
    "add_library(k-rdc=true k.cu)",
]


@pytest.mark.parametrize(
    ("added", "removed", "found"),
    [
        (["-rdc=true", "-std=c++11"], ["--std=c++11"], [0]),
        (["-std=c++11"], ["-std=c++14"], [1]),
        (['-Xcompiler ,"-use_fast_math","-g"'], [], [2]),
        ([], [], []),
    ],
)
def test_a_line_sets_a_flag_by_spelling_it_or_through_cmake(tmp_path, added, removed, found):
    repo = Repo(tmp_path)
    old, new = (repo.commit({"CMakeLists.txt": it}) for it in ("", "\n".join(LINES)))
    (file,) = read_diff(Repository(tmp_path), old, new)
    changes = [
        FlagChange("compiling", ("src/k.cu",), tuple(added), tuple(removed)),
        FlagChange("compiling", ("src/other.cc",), ("-DOTHER",), ()),
    ]
    edits = setting_flags_of(["k.cu"], changes, file.edits)
    assert sorted(LINES.index(it.new_text) for it in edits) == found


@pytest.mark.parametrize(("flag", "guilty"), [("-DFAST", "Makefile"), ("-DIDLE", "one.h")])
def test_the_flags_line_is_tried_first_and_blamed_only_if_guilty(tmp_path, flag, guilty):
    repo, rule = Repo(tmp_path / "repo"), "sum: sum.c\n\tcc $(FLAGS) -c sum.c\n\tcc sum.o\n"
    main = '#include <assert.h>\n#include "one.h"\n#ifdef FAST\n#undef ONE\n#define ONE 0\n#endif\n'
    main += "int main(void) { assert(ONE == 1); }\n"
    repo.commit({"Makefile": rule, "sum.c": main, "one.h": "#define ONE 1\n"})
    others = "".join(f"UNUSED_{it} = {it}\n" for it in range(8))
    one = f"#define ONE {1 if guilty == 'Makefile' else 2}\n"
    repo.commit({"Makefile": f"{others}FLAGS = {flag}\n{rule}", "one.h": one})
    flags = ["--repo", repo.path, "--runtime=host", "--build=make", "--run=./a.out"]

    ran = stackbisect("explain", "HEAD", *flags, out=tmp_path / "out")

    assert ran.events("part-tried")[0]["description"] == "without Makefile:9"
    assert [it["path"] for it in ran.result["lines"]] == [guilty]
