"""A probe that floods its output, reads standard input, forks daemons and ignores SIGTERM."""

import sys

import psutil

from tests.faults.bench import Bench, on_visit

# A child's peak starts from its parent's size, so a small process stands between it and pytest.
_MEASURE = """import pathlib, resource, subprocess, sys
code = subprocess.call(sys.argv[2:])
pathlib.Path(sys.argv[1]).write_text(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))
sys.exit(code)"""


def assert_bounded(directory, flood, size):
    pids = directory / "pids"
    daemon = f"setsid env -i sh -c 'trap \"\" TERM; exec sleep 600' & echo $! >> {pids}"
    once = on_visit(2, directory / "visits", f"{flood} | head -c {size}; echo")
    bench = Bench(directory, in_probe=f"cat; {daemon}; {once}")
    with bench.started(wrapper=[sys.executable, "-c", _MEASURE, directory / "peak"]) as process:
        ran = bench.finish(process)
    bench.assert_answer(ran)
    assert "the sum is wrong" in bench.trials[1]["observation"]["summary"]
    assert int((directory / "peak").read_text()) < 200 << 10  # Kilobytes.
    assert sum(it.stat().st_size for it in bench.out.rglob("*")) < 60 << 20
    assert not any(psutil.pid_exists(int(pid)) for pid in pids.read_text().split())
