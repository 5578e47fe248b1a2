"""Times `stackbisect matrix --list` on 10,000 cells, start-up included.

    python benchmarks/matrix_list.py [more flags for the command]

The second matrix is the worst case: no two cells share an environment, so the runtime is asked
about each.
"""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_REPEATS = 5
_SHARED = """
[axes]
cuda = ["12.4", "12.5", "12.6", "12.8", "12.9"]
torch = ["2.5.0", "2.5.1", "2.6.0", "2.7.0", "2.7.1"]
python = ["3.9", "3.10", "3.11", "3.12", "3.13"]
controller = ["gloo", "mpi"]
"""
_MATRICES = {
    "250 environments": _SHARED
    + """
gpu = ["V100", "T4", "A100", "L4", "H100"]
driver = ["535", "550", "570", "580"]
env.NCCL_IB_DISABLE = [0, 1]
""",
    "10,000 environments": _SHARED
    + """
gcc = [9, 10, 11, 12, 13]
nccl = ["2.26.2", "2.26.5", "2.27.3", "2.27.5", "2.27.7", "2.28.9", "2.29.2", "2.29.3"]
""",
}


def list_once(matrix: Path) -> tuple[float, float, str]:
    """Seconds on the clock, seconds of CPU, and the first line printed."""
    program = str(Path(sys.executable).with_name("stackbisect"))
    command = [program, "matrix", "--list", "--matrix", str(matrix), *sys.argv[1:]]
    started, cpu = time.perf_counter(), _cpu_seconds()
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return time.perf_counter() - started, _cpu_seconds() - cpu, printed.partition("\n")[0]


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in _MATRICES.items():
            matrix = Path(scratch, "large.toml")
            matrix.write_text(text)
            wall, cpu, heading = zip(*(list_once(matrix) for _ in range(_REPEATS)), strict=True)
            cells = heading[0].rpartition(": ")[2]
            print(
                f"{name} ({cells}): median {statistics.median(wall):.2f} s, "
                f"slowest {max(wall):.2f} s, CPU {statistics.median(cpu):.2f} s"
            )


if __name__ == "__main__":
    main()
