"""Reading a job's log, against grep: `python -m benchmarks.job_logs [--megabytes N]`.

Each log is made up, and ends with a rank that falls back to sockets. The peer only counts the lines
that a person would look for. Exits with 1 if the fallback is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from tests.support.commands import STACKBISECT
from tests.support.job_logs import Job, Node, log_of

_GOOD = Job(tuple(f"gpu{it}" for it in range(32)), per_node=8)
_BAD = Job(tuple(f"node{it}" for it in range(32)), per_node=8, seed=1)
_GREP = "NCCL (WARN|version)|Using network| via |set by environment|Error|Watchdog"


@cache
def _start(launcher: str, channels: int) -> str:
    return log_of(replace(_BAD, node=Node(channels=channels)), launcher=launcher)


def _communicators(turn: int, launcher: str = "none", channels: int = 16) -> str:
    return _start(launcher, channels).replace("comm 0x55", f"comm 0x{turn:x}")


def _collectives(turn: int) -> str:
    said = f"AllReduce: opCount {turn:x} sendbuff 0x7f3a recvbuff 0x7f3a count 1024 datatype 7"
    return "".join(f"{_BAD.header(rank)} NCCL INFO {said}\n" for rank in range(_BAD.size))


_LOGS: dict[str, Callable[[int], str]] = {
    "communicators of 16 channels, made again and again": _communicators,
    "the same, of 2 channels": lambda turn: _communicators(turn, channels=2),
    "the same, with Ray's colours": lambda turn: _communicators(turn, "ray"),
    "the same, as Docker's JSON": lambda turn: _communicators(turn, "docker"),
    "a line for each collective": _collectives,
    "a training loop's own lines": lambda turn: f"step {turn}: loss 2.345, error 0.1\n" * 1000,
    "one line": lambda turn: f"{turn}% [00:01, 2.5it/s] " * 1000,
}


def _cost(argv: Sequence[object]) -> tuple[float, float]:
    """Returns a command's processor seconds, and its peak memory in megabytes."""
    with tempfile.TemporaryFile() as output:  # grep stops at once if it writes to /dev/null.
        process = subprocess.Popen([*map(str, argv)], stdout=output, stderr=output)
        _, process.returncode, usage = os.wait4(process.pid, 0)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    size, missed = parser.parse_args().megabytes * 10**6, False
    with tempfile.TemporaryDirectory() as scratch:
        good, bad, out = (Path(scratch, it) for it in ("good.log", "bad.log", "out"))
        good.write_text(log_of(_GOOD))
        start, least = _cost([*STACKBISECT, "compare", good, good, "--out", out])
        print(f"To start takes {start:.1f} s and {least:.0f} MB. The rates leave that time out.\n")
        print("| log | stackbisect | peak memory | `grep -cE` |\n|---|---|---|---|")
        for name, piece in _LOGS.items():
            with bad.open("w") as file:
                for turn in range(size):
                    if file.write(piece(turn)) and file.tell() >= size:
                        break
                file.write(f"\n{log_of(replace(_BAD, odd={'node7': {'nics': ()}}))}")
            megabytes = bad.stat().st_size / 1e6
            seconds, memory = _cost([*STACKBISECT, "compare", good, bad, "--out", out])
            peer, _ = _cost(["grep", "-acE", _GREP, bad])
            missed |= "on node7" not in json.loads((out / "result.json").read_text())["headline"]
            rate = megabytes / max(seconds - start, 0.001)
            print(
                f"| {name} | {rate:.0f} MB/s | {memory:.0f} MB | "
                f"{megabytes / max(peer, 0.001):.0f} MB/s |",
                flush=True,
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
