"""What the source may import, so that executors stay replaceable and exchange only JSON."""

import ast
from pathlib import Path

import stackbisect

SOURCE = Path(stackbisect.__file__).parent


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def files_that_import(*modules):
    prefixes = tuple(f"{module}." for module in modules)
    return {
        file.relative_to(SOURCE).as_posix()
        for file in SOURCE.rglob("*.py")
        if any(f"{name}.".startswith(prefixes) for name in imports_of(file))
    }


def test_no_pickle_goes_from_one_process_to_another():
    # A rank reads its own flight recorder, which an older torch dumps in no other form.
    importers = files_that_import("pickle", "_pickle", "cloudpickle", "dill", "shelve")
    assert importers <= {"suite/hangs/flight_recorder.py"}


def test_only_the_table_imports_the_slurm_executor():
    importers = files_that_import("stackbisect.executors.slurm")
    others = {file for file in importers if not file.startswith("executors/slurm/")}
    assert others == {"executors/table.py"}
