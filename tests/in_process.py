"""Runs the command in this process, which saves the second that its imports take."""

import io
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout

import pytest

from stackbisect.cli.main import main
from tests.commands import Ran


def stackbisect(*arguments, out=None, env=None):
    argv = [*map(str, arguments), *(["--out", str(out)] if out else [])]
    printed = io.StringIO()
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(printed), redirect_stderr(printed):
        patch.setattr(sys, "argv", ["stackbisect", *argv])
        patch.setattr(signal, "signal", lambda *_: None)
        for name, value in (env or {}).items():
            patch.setenv(name, value)
        code = main(argv)
    print(printed.getvalue())
    return Ran(code, printed.getvalue(), out)
