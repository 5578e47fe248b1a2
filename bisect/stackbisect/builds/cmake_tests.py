"""Makes CTest work in a copy of a CMake build tree, which records where it was built."""

import os
import re
from pathlib import Path

_PLACES = re.compile(rb"(?m)^CMAKE_(CACHEFILE_DIR|HOME_DIRECTORY):INTERNAL=(.+)$")
# gtest_discover_tests and its like list their tests in files of their own.
_READ_BY_CTEST = re.compile(
    r"CTest\w+\.\w+|DartConfiguration\.tcl|.*[_-](include|tests)\b.*\.cmake"
)
_CHECKOUT = re.compile(rb".*?/work/[^/]+/source(?=/|$)")  # Where a recipe runs.


def relocate_tests(output: Path, checkout: Path) -> None:
    """Points the tests of each build tree in `output` at its copy in `checkout`."""
    for cache in (it for depth in range(3) for it in output.glob("*/" * depth + "CMakeCache.txt")):
        tree = checkout / cache.parent.relative_to(output)
        places = dict(_PLACES.findall(cache.read_bytes()))
        moves = {places[b"CACHEFILE_DIR"]: bytes(tree)} if b"CACHEFILE_DIR" in places else {}
        if top := _CHECKOUT.match(places.get(b"HOME_DIRECTORY", b"")):
            moves.setdefault(top[0], bytes(checkout))
        if moves:
            _rewrite(tree, moves)


def _rewrite(tree: Path, moves: dict[bytes, bytes]) -> None:
    old = re.compile(rb"(?:%s)(?![\w.-])" % b"|".join(map(re.escape, moves)))
    for folder, _, names in os.walk(tree):
        for file in (Path(folder, it) for it in names if _READ_BY_CTEST.fullmatch(it)):
            if not file.is_symlink():
                file.write_bytes(old.sub(lambda found: moves[found[0]], file.read_bytes()))
