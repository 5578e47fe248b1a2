"""Ranks that crash, hang or vanish, under the real horovodrun."""

import signal
import subprocess
import time

import psutil
import pytest

from stackbisect.probes.suite import suite_source
from stackbisect.suite.adapters.horovod import adapter
from stackbisect.suite.events import Rank
from stackbisect.suite.launch.blame import describe_hang
from tests.support.planted import MPI_OPS
from tests.support.stacks import checks_of

FAULTS = """
import ctypes, os, time
_right = dict(globals())

def allreduce(tensor, op=None, **options):
    if rank() == 1 and tensor.dtype == torch.int32:
        if op == Min:
            ctypes.string_at(0)
        if op == Max:
            os._exit(0)
        if op == Product:
            time.sleep(3600)
        if op == Average:
            raise ValueError("no average of " + str(id(tensor)))
    return _right["allreduce"](tensor, op=op, **options)
"""
SCRIPT = (
    "import os, time, torch, horovod.torch as hvd\nhvd.init()\n{}\nhvd.allreduce(torch.ones(1))\n"
)


def left_running(stack):
    mine = (it for it in psutil.process_iter(["cmdline"]) if it.info["cmdline"])
    return [it for it in mine if str(stack.directory) in " ".join(it.info["cmdline"])]


def test_the_suite_goes_on_after_a_crash_a_silent_exit_and_a_hang(stack):
    stack.append(MPI_OPS, FAULTS)
    names = ["average", "min", "max", "product", "sum"]
    ran = stack.probe("--timeout=15", *(f"--probe=allreduce/{name}" for name in names))
    average, least, most, product, total = checks_of(ran).values()
    assert average["signature"] == "crash: ValueError: no average of N"
    assert least["summary"] == "rank 1 is killed by SIGSEGV in allreduce(Min) of int32[1]"
    assert most["summary"].startswith("rank 1 exits without reporting in allreduce(Max)")
    assert (product["verdict"], total["verdict"]) == ("hang", "pass")
    assert "rank 1 is behind, in allreduce(Product) of int32[1], at allreduce" in product["summary"]
    tops = [stack["rows"][0][0].split()[0] for stack in product["evidence"]]
    assert tops == ["synchronize", "allreduce"]
    assert not left_running(stack)


@pytest.mark.parametrize(
    ("on_last_rank", "verdict", "summary"),
    [
        ("assert hvd.size() == 3", "pass", "exits with 0"),
        pytest.param(
            "raise ValueError('bad sum')",
            "wrong",
            "exits with 1: ValueError: bad sum",
            marks=pytest.mark.e2e,
        ),
        ("os.kill(os.getpid(), 11)", "crash", "killed by SIGSEGV"),
        ("os._exit(125)", "not-run", "untestable"),
        ("time.sleep(1); assert 0, 'late'\nelse: os._exit(125)", "wrong", "AssertionError: late"),
    ],
)
def test_a_script_is_judged_by_the_rank_that_fails(stack, on_last_rank, verdict, summary):
    script = stack.directory / "my repro.py"
    script.write_text(SCRIPT.format(f"if hvd.rank() == hvd.size() - 1: {on_last_rank}"))
    seen = checks_of(stack.probe("--script", script, "--ranks=3"))["script"]
    assert (seen["verdict"], summary in seen["summary"]) == (verdict, True), seen
    assert seen["proof"]["world size"] == "3"


def test_a_rank_that_waits_inside_a_call_to_c_is_not_the_one_behind(tmp_path):
    (tmp_path / "own.py").write_text("work.wait()\nload_the_data()\n")
    ranks = [Rank(tmp_path / f"{it}.events", {"started": {"rank": it}}) for it in range(2)]
    for line, rank in enumerate(ranks, 1):
        rank.file.with_suffix(".stack").write_text(f'File "{tmp_path}/own.py", line {line} in main')
    assert "rank 1 is behind, at main" in describe_hang(ranks, 2, "").summary


def test_the_adapters_own_code_is_not_taken_for_horovods(tmp_path):
    files = ["/site/horovod/torch/mpi_ops.py", adapter.__file__]
    ranks = [Rank(tmp_path / f"{it}.events", {"started": {"rank": it}}) for it in range(2)]
    for file, rank in zip(files, ranks, strict=True):
        rank.file.with_suffix(".stack").write_text(f'File "{file}", line 1 in barrier')
    assert "rank 1 is behind, at barrier" in describe_hang(ranks, 2, "").summary


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_no_rank_outlives_the_exported_file(stack, ending):
    (stack.directory / "suite.py").write_text(suite_source())
    waiting = stack.directory / "waiting"
    (stack.directory / "own.py").write_text(
        f"import time\ndef wait(world):\n    open({str(waiting)!r}, 'w')\n    time.sleep(3600)\n"
    )
    argv = [stack.python, "suite.py", "--function", "own", "own.py", "wait"]
    env = {"STACKBISECT_WORK": str(stack.directory)}
    with subprocess.Popen(argv, cwd=stack.directory, env=env) as suite:
        while not waiting.exists():
            assert suite.poll() is None
            time.sleep(0.1)
        ranks = left_running(stack)
        suite.send_signal(ending)
    _, alive = psutil.wait_procs(ranks, timeout=60)
    assert len(ranks) >= 4
    assert not [it for it in alive if it.status() != psutil.STATUS_ZOMBIE]
