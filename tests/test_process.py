import signal
import subprocess
import sys

import psutil
import pytest

from stackbisect import output
from stackbisect.process import Command, run


def shell(script, timeout=60, **options):
    return run(Command(["sh", "-c", script], timeout), **options)


def is_gone(pid):
    try:
        psutil.Process(pid).wait(0.5)
    except psutil.NoSuchProcess:
        return True
    except psutil.TimeoutExpired:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("start", ["", "setsid", "setsid env -i"])
def test_a_deadline_ends_the_whole_tree(start):
    completed = shell(f"trap '' TERM; {start} sleep 600 & echo $!; wait", timeout=0.5)
    assert completed.timed_out
    assert is_gone(int(completed.output))


def test_a_daemon_does_not_outlive_its_command():
    completed = shell("setsid sleep 600 & echo $!")
    assert completed.ok
    assert is_gone(int(completed.output))


def test_an_interruption_while_the_child_starts_ends_it_too(monkeypatch):
    start, started = subprocess.Popen, []

    def interrupted(*arguments, **options):
        started.append(start(*arguments, **options))
        started[0].stdout.readline()
        raise KeyboardInterrupt

    monkeypatch.setattr(subprocess, "Popen", interrupted)
    with pytest.raises(KeyboardInterrupt):
        shell("echo ready; sleep 20")
    with started[0] as child:
        assert child.wait() == -signal.SIGKILL


def test_standard_input_is_empty():
    assert shell("cat; echo done").output == "done\n"


def test_a_missing_program_is_status_127():
    completed = run(Command(["no-such-program"], 60))
    assert (completed.status, "no-such-program" in completed.output) == (127, True)


def test_the_logged_line_repeats_the_command(tmp_path):
    log = tmp_path / "it's a log"
    printing = ["sh", "-c", 'echo "$GREETING" "$1" "$PWD"', "-", "a 'quoted' $word"]
    completed = run(Command(printing, 60, tmp_path, {"GREETING": "b; c"}, sealed=True), log)
    logged = log.read_text().splitlines()[0].removeprefix("$ ")
    assert subprocess.check_output(logged, shell=True, text=True) == completed.output
    assert completed.output == f"b; c a 'quoted' $word {tmp_path}\n"


def test_endless_output_keeps_its_end_in_bounded_memory_and_log(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "_LOGGED_CHARACTERS", 1_000_000)
    flood = "import os; os.write(1, b'\\xff'); print('x' * 20_000_000); print('the end')"
    completed = run(Command([sys.executable, "-c", flood], 120), tmp_path / "log")
    assert completed.output.endswith("the end\n")
    assert len(completed.output) < 3_000_000
    assert (tmp_path / "log").stat().st_size < 4_000_000
