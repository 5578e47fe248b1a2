"""Only `system/process.py` starts processes, apart from a short list of exceptions."""

import ast
import re
from pathlib import Path

import pytest

import stackbisect

_SOURCE = Path(stackbisect.__file__).parent
_GATEWAY = ("system/process.py", "system/subreaper.py")
# These run alone on another Python, where stackbisect cannot be imported.
_ALONE = (
    "suite/",
    "executors/remote/agent/",
    "/import_hook.py",
    "/pytest_plugin.py",
    "/rattler_child.py",
)
_ALONE += ("overlay/assemble.py", "overlay/compile_cache.py", "overlay/startup.py")
_GITPYTHON = "sources/"  # It starts git itself.

_STARTS_A_PROCESS = re.compile(
    r"subprocess\.(Popen|run|call|check_call|check_output|getoutput|getstatusoutput)"
    r"|os\.(system|popen|exec\w+|spawn\w+|posix_spawnp?|fork|forkpty)"
    r"|(multiprocessing|pty|webbrowser|git)\..+"
    r"|psutil\.Popen|asyncio\.create_subprocess_\w+|concurrent\.futures\.ProcessPoolExecutor"
)


def process_starts(source):
    """Returns the full names of what the source calls that starts a process."""
    nodes, imported = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            for it in node.names:
                top = it.name.partition(".")[0]
                imported[it.asname or top] = it.name if it.asname else top
        elif isinstance(node, ast.ImportFrom):
            imported |= {it.asname or it.name: f"{node.module}.{it.name}" for it in node.names}
    calls = [ast.unparse(node.func).partition(".") for node in nodes if isinstance(node, ast.Call)]
    names = {imported[first] + dot + rest for first, dot, rest in calls if first in imported}
    return sorted(filter(_STARTS_A_PROCESS.fullmatch, names))


def test_no_other_module_starts_a_process():
    found = []
    for file in _SOURCE.rglob("*.py"):
        name = file.relative_to(_SOURCE).as_posix()
        if name in _GATEWAY or name.startswith(_ALONE) or name.endswith(_ALONE):
            continue
        for call in process_starts(file.read_text()):
            if not (call.startswith("git.") and name.startswith(_GITPYTHON)):
                found.append(f"{name} calls {call}")
    assert found == [], "use stackbisect.system.process"


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("import subprocess; subprocess.run([])", ["subprocess.run"]),
        ("import subprocess as sp; sp.Popen([])", ["subprocess.Popen"]),
        ("from os import execv as go; go()", ["os.execv"]),
        ("import os.path; os.fork()", ["os.fork"]),
        ("from git import Git; Git('.')", ["git.Git"]),
        ("import subprocess\ndef end(git: subprocess.Popen): git.kill()", []),
    ],
)
def test_a_start_is_found_however_it_is_imported(source, found):
    assert process_starts(source) == found
