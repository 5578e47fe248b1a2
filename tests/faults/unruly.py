"""A probe that floods its output, reads standard input, forks daemons and ignores SIGTERM."""

import os

import psutil

from tests.faults.bench import Bench, on_visit


def assert_bounded(directory, flood, size):
    pids = directory / "pids"
    daemon = f"setsid env -i sh -c 'trap \"\" TERM; exec sleep 600' & echo $! >> {pids}"
    once = on_visit(2, directory / "visits", f"{flood} | head -c {size}; echo")
    bench = Bench(directory, in_probe=f"cat; {daemon}; {once}")
    with bench.started() as process:
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        ran = bench.finish(process)
    bench.assert_answer(ran)
    assert "the sum is wrong" in bench.trials[1]["observation"]["summary"]
    assert usage.ru_maxrss < 200 << 10  # Kilobytes.
    assert sum(it.stat().st_size for it in bench.out.rglob("*")) < 60 << 20
    assert not any(psutil.pid_exists(int(pid)) for pid in pids.read_text().split())
