"""The rank wrapper, which the launcher starts for each rank: it forks the rank, and outlives it.

A launcher ends every rank when one fails, and then reports whichever it noticed first. The wrapper
records how its rank really ended, and holds the launcher back until the supervisor has seen that.
"""

from __future__ import annotations

import atexit
import ctypes
import faulthandler
import json
import os
import runpy
import select
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any

from .. import libraries
from ..adapters.table import ADAPTERS
from ..events import DUMP, PLAN, STOP, Reporter, fingerprint, is_there, node_name
from ..hangs.flight_recorder import Recorder
from ..masking import masked
from .blame import is_failed_wait
from .launchers import BARE_LAUNCHERS, launcher_named

_POLL_SECONDS = 0.05
_KEPT_BYTES = 1 << 18
_PR_SET_PDEATHSIG = 1


def main(directory_name: str) -> None:
    directory = Path(directory_name)
    plan = json.loads((directory / PLAN).read_text())
    reporter = Reporter(directory, os.environ.get("SLURM_STEP_NUM_NODES", "1") != "1")
    rank, size, local_rank = launcher_named(plan["launcher"]).place(os.environ)
    leaked = sorted(
        name for name, it in os.environ.items() if plan["given"].get(name) != fingerprint(it)
    )
    reporter.report("started", rank=rank, size=size, host=node_name())
    rendezvous = None
    if plan["launcher"] in BARE_LAUNCHERS:
        adapter = ADAPTERS[plan["framework"]]
        rendezvous = adapter.rendezvous(directory, rank, size, plan["needs_rendezvous"])
    output, child_output = os.pipe()
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    recorder = Recorder(reporter)
    child = os.fork()
    if child:
        os.close(child_output)
        if rendezvous:
            rendezvous.serve()
        _watch(child, output, directory, plan["supervisor"], reporter, recorder)
        return
    os.close(output)
    _become_rank(child_output, reporter)
    recorder.start(plan)
    try:
        if rendezvous:
            rendezvous.join()
        if plan["program"]:
            atexit.register(lambda: reporter.report("loaded", files=libraries.loaded()))
            _run_program(plan["program"])
        else:
            from .serve import serve

            serve(directory, plan, reporter, (rank, size, local_rank), leaked)
    except BaseException as error:
        if is_failed_wait(str(error)):
            recorder.report_failed_wait(error)
        _report_error(error, reporter)
        if not isinstance(error, Exception):
            raise
        sys.excepthook(type(error), error.with_traceback(_own_frames(error)), _own_frames(error))
        sys.exit(1)


def _become_rank(output: int, reporter: Reporter) -> None:
    """Sets up the forked child: it dies with its wrapper, and writes its stack on SIGUSR1."""
    os.setpgid(0, 0)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    faulthandler.enable()
    stack = os.open(reporter.file.with_suffix(".stack"), os.O_WRONLY | os.O_CREAT, 0o666)
    faulthandler.register(signal.SIGUSR1, stack)


def _run_program(program: list[str]) -> None:
    """Runs the user's program as `python SCRIPT ...` or `python -m MODULE ...` would.

    It may begin with `--chdir DIRECTORY`.
    """
    if program[0] == "--chdir":
        os.chdir(program[1])
        program = program[2:]
    sys.dont_write_bytecode = True  # Nothing is left beside the user's files.
    if program[0] == "-m":
        sys.argv, sys.path[0] = program[1:], str(Path.cwd())
        runpy.run_module(program[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = program, str(Path(program[0]).resolve().parent)
        runpy.run_path(program[0], run_name="__main__")


def _report_error(error: BaseException, reporter: Reporter) -> None:
    """Reports the exception that ends the rank.

    This comes before the exit handlers tell the other ranks, which may then die first.
    """
    code = error.code if isinstance(error, SystemExit) else 1
    status = code % 256 if isinstance(code, int) else int(code is not None)
    if status:
        kind, message = type(error).__name__, masked(str(error))[:2000]
        reporter.report("raised", kind=kind, message=message, status=status, time=time.time())


def _own_frames(error: Exception) -> TracebackType | None:
    """Returns the error's traceback, less the frames that only lead to the user's program."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    return frames


def _watch(
    child: int,
    output: int,
    directory: Path,
    supervisor: Any,
    reporter: Reporter,
    recorder: Recorder,
) -> None:
    """Passes on the rank's output until it ends or is to be stopped, and reports how it ended."""
    tail, status, dumped = b"", None, False
    while status is None:
        tail = (tail + _pass_on(output, _POLL_SECONDS))[-_KEPT_BYTES:]
        if not dumped and is_there(directory / DUMP):
            os.kill(child, signal.SIGUSR1)
            recorder.ask()
            dumped = True
        status = _status(child)
        if status is None and _is_over(directory, supervisor):
            break
    ended = time.time()
    for end in (os.killpg, os.kill) if status is None else (os.killpg,):
        with suppress(OSError):
            end(child, signal.SIGKILL)
    for _ in range(4):  # What the pipe still holds.
        tail = (tail + _pass_on(output, 0))[-_KEPT_BYTES:]
    said = masked(tail.decode(errors="replace"))
    reporter.report("ended", status=status, output=said, time=ended)
    while status and not _is_over(directory, supervisor):
        time.sleep(_POLL_SECONDS)


def _pass_on(output: int, wait: float) -> bytes:
    if not select.select([output], [], [], wait)[0]:
        return b""
    chunk = os.read(output, 1 << 16)
    if not chunk:
        time.sleep(wait / 10)
    with suppress(OSError):
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
    return chunk


def _status(child: int) -> int | None:
    """Returns the child's exit status, negative for a signal, or None while it runs."""
    pid, status = os.waitpid(child, os.WNOHANG)
    if not pid:
        return None
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def _is_over(directory: Path, supervisor: Any) -> bool:
    """Returns whether the supervisor has stopped the launch, or is gone."""
    host, pid = supervisor
    orphaned = host == node_name() and not Path(f"/proc/{pid}").exists()
    return orphaned or is_there(directory / STOP) or not directory.exists()
