"""Small projects of each kind that `init` knows. Each prints 3 until `break_it` is called."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.repositories import Repo

_C = '#include <stdio.h>\nint main(void) { printf("%d\\n", 1 + 2); }\n'
_CMAKE = "cmake_minimum_required(VERSION 3.15)\nproject(sum C)\n"
_CMAKE += """add_library(nothing SHARED nothing.c)
add_executable(sum sum.c)
target_link_libraries(sum -Wl,--no-as-needed nothing)
enable_testing()
add_test(NAME three COMMAND sh ${CMAKE_SOURCE_DIR}/three.sh $<TARGET_FILE:sum>)
"""
_WITH_CMAKE = {"CMakeLists.txt": _CMAKE, "nothing.c": "int nothing;", "three.sh": '"$1" | grep 3'}
_PACKAGE = '[project]\nname = "adding"\nversion = "1"\ndependencies = ["six"]\n'
_TEST = "import six\nfrom adding import SUM\n\ndef test_sum():\n    assert SUM == 3\n"

# The files, the one with the sum, and the flags for `init`.
PROJECTS = {
    "make": ({"sum.c": _C, "Makefile": "sum: sum.c\ntest:\n\t./sum | grep 3\n"}, "sum.c", []),
    "cmake": ({"sum.c": _C, **_WITH_CMAKE}, "sum.c", []),
    "python": (
        {"src/adding.py": "SUM = 1 + 2\n", "pyproject.toml": _PACKAGE, "tests/test_sum.py": _TEST},
        "src/adding.py",
        [],
    ),
    "own commands": (
        {"sum.c": _C},
        "sum.c",
        ["--build", "cc sum.c -o 'it'''\\''s' # é", "--run", "\"./it's\" | grep '\\b3'"],
    ),
}


def broken_project(directory, kind):
    """The repository, the commit after the tag v1 that breaks it, and the flags for `init`."""
    files, source, flags = PROJECTS[kind]
    repo = Repo(directory)
    repo.commit(files, tag="v1")
    return repo, repo.line(2, {0: {source: files[source].replace("1 + 2", "1 - 2")}})[0], flags


def with_the_commands_on_path():
    """`stackbisect` and `nox`, as the tests' own environment has them."""
    return f"{Path(sys.executable).parent}:{os.environ['PATH']}"


def nox(repo, *arguments):
    env = os.environ | {"PATH": with_the_commands_on_path()}
    return subprocess.run(["nox", *map(str, arguments)], cwd=repo.path, env=env).returncode
