"""Runs the command in this process, which saves the second that its imports take."""

import io
import signal
from contextlib import chdir, contextmanager, nullcontext, redirect_stderr, redirect_stdout

import pytest

from stackbisect.cli.main import main
from stackbisect.suite.masking import known
from tests.support.commands import Ran


def stackbisect(*arguments, out=None, cwd=None, env=None):
    argv = [*map(str, arguments), *(["--out", str(out)] if out else [])]
    printed = io.StringIO()
    with chdir(cwd) if cwd else nullcontext():
        code = _main(argv, env, printed, printed)
    print(printed.getvalue())
    return Ran(code, printed.getvalue(), out)


def apart(*arguments, env=None):
    """The exit code, the standard output and the standard error."""
    stdout, stderr = io.StringIO(), io.StringIO()
    code = _main([*map(str, arguments)], env, stdout, stderr)
    print(stderr.getvalue())
    return code, stdout.getvalue(), stderr.getvalue()


@contextmanager
def forgetting():
    """Forgets the secrets that were met meanwhile, as a process does when it ends."""
    before = dict(vars(known))
    try:
        yield
    finally:
        vars(known).update(before, version=known.version + 1)


def _main(argv, env, stdout, stderr):
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(stdout), redirect_stderr(stderr):
        patch.setattr(signal, "signal", lambda *_: None)
        for name, value in (env or {}).items():
            patch.setenv(name, value)
        with forgetting():
            return main(argv)
