"""Imports point one way: `cli` to `jobs` to the rest."""

import ast
import sys
from pathlib import Path

import pytest

import stackbisect

PACKAGE = Path(stackbisect.__file__).parent


def imported_by(directory):
    names = set()
    for file in directory.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names


def parts_used_by(part):
    names = imported_by(PACKAGE / part)
    return {name.split(".")[1] for name in names if name.startswith("stackbisect.")} - {part}


PARTS = sorted(file.parent.name for file in PACKAGE.glob("*/__init__.py"))


@pytest.mark.parametrize("part", [part for part in PARTS if part != "cli"])
def test_nothing_imports_upwards(part):
    assert not parts_used_by(part) & {"cli", "jobs"}


@pytest.mark.parametrize("part", ["search", "binaries"])
def test_the_pure_parts_stand_alone(part):
    assert parts_used_by(part) == set()


def test_scripts_for_the_cell_need_only_torch_and_horovod():
    tops = {name.split(".")[0] for name in imported_by(PACKAGE / "probes/in_cell")}
    assert tops - sys.stdlib_module_names == {"torch", "horovod"}
