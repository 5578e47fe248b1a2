"""Types a command of the README or the tutorial into a shell, as a reader would.

tests/docs/test_coverage.py finds each call of `typed`, and fails for a command that has none.
"""

import os
import re
import shlex
import subprocess
from pathlib import Path

from tests.support.commands import Ran
from tests.support.repositories import NO_FORGE
from tests.support.starters import with_the_commands_on_path

# The flags that a test may add. The first stands in for GitHub, and the others bound the cost.
_ADDABLE = ("--repo", "--cell", "--probe", "--sizes", "--jobs", "--no-explain", "--explain-time")


def typed(command, *added, fill=None, cwd=None, env=None, first=None, meanwhile=None):
    """Runs the command in bash. Unless `env` says otherwise, no forge or Docker daemon answers.

    `fill` has the words for its placeholders. `first` is a directory to put first on the PATH, as
    an active venv is. `meanwhile` is given the running process.
    """
    assert all(it.partition("=")[0] in _ADDABLE for it in added)
    for placeholder, words in (fill or {}).items():
        assert placeholder in command
        command = command.replace(placeholder, str(words))
    path = ":".join([*map(str, filter(None, [first])), with_the_commands_on_path()])
    alone = NO_FORGE | {"PATH": path, "DOCKER_HOST": "unix:///dev/null/no-daemon"}
    with subprocess.Popen(
        ["bash", "-c", f"{command} {shlex.join(added)}"],
        cwd=cwd,
        env=os.environ | alone | (env or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            if meanwhile:
                meanwhile(process)
            text = process.stdout.read()
            process.wait()
        finally:
            process.kill()
    print(text)
    assert "stackbisect/cli/main.py" not in text, "a traceback reached the user"
    reports = re.findall(r"^report: (.*)/index\.html$", text, re.MULTILINE)
    return Ran(process.returncode, text, Path(cwd or "", reports[-1]) if reports else None)
