"""`stackbisect inspect` against cuobjdump on a large library: `python -m benchmarks.inspect_speed`.

Both come from the default cell, which is installed if it is not in the cache: its cuobjdump, and
its torch's libtorch_cuda.so. Exits with 1 if the two list different kernels.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from stackbisect.binaries.inventory import read_inventory
from stackbisect.binaries.kernels import base_name
from stackbisect.config.matrix import load_matrix
from stackbisect.config.project import load_project
from stackbisect.runner.stack import cell_with_packages
from stackbisect.runtimes.base import Task
from stackbisect.runtimes.conda import CondaRuntime
from tests.support.commands import STACKBISECT
from tests.support.quiet import Quiet

_ROUNDS = 3
_LOCATE = """
import importlib.util, pathlib, shutil
print(shutil.which("cuobjdump"))
print(pathlib.Path(importlib.util.find_spec("torch").origin).parent / "lib/libtorch_cuda.so")
"""
_LINE = re.compile(r"arch = sm_(?P<target>\w+)|.*STO_ENTRY +(?P<cubin>\S+)$|.*\.entry (?P<ptx>\w+)")

Code = set[tuple[str, str]]  # A kernel, and a target for which it is ready to run.


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    megabytes: float


def from_the_default_cell(scratch: Path) -> tuple[Path, Path]:
    """cuobjdump and the library."""
    cell = cell_with_packages(load_project("horovod"), load_matrix("default").cells[0])
    environment = CondaRuntime().prepare(cell, Quiet(), scratch / "log")
    found = environment.run(Task([environment.contents.python, "-c", _LOCATE], scratch, 60))
    cuobjdump, library = found.output.splitlines()
    return Path(cuobjdump), Path(library)


def measure(command: Sequence[str | Path], output: Path) -> Cost:
    output.unlink(missing_ok=True)
    started = time.perf_counter()
    with output.open("w") as file:
        child = subprocess.Popen(command, stdout=file, stderr=subprocess.PIPE, text=True)
    with child:
        said = child.stderr.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed: {said}")
    cpu = usage.ru_utime + usage.ru_stime
    return Cost(time.perf_counter() - started, cpu, usage.ru_maxrss * 1024 / 1e6)


def cuobjdump_code(cuobjdump: Path, library: Path) -> Code:
    code, target = set(), ""
    command = [cuobjdump, "-symbols", "-ptx", library]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "errors": "replace"}
    with subprocess.Popen(command, **streams) as child:
        for found in filter(None, map(_LINE.match, child.stdout)):
            target = found["target"] or target
            if found["cubin"]:
                code.add((found["cubin"], f"sm_{target}"))
            elif found["ptx"]:
                code.add((found["ptx"], f"PTX {target}"))
    return code


def compare(cuobjdump: Path, library: Path, printed: Path) -> tuple[bool, str]:
    """The reader symbol by symbol, and the timed command's output name by name."""
    theirs = cuobjdump_code(cuobjdump, library)
    kernels = read_inventory(library).kernels
    ours = {(kernel.symbol, code.label) for kernel in kernels for code in kernel.ready}
    listed = json.loads(printed.read_text())["kernels"]
    by_name = {(kernel["name"], label) for kernel in listed for label in kernel["ready"]}
    differing = len(ours ^ theirs) + len(by_name ^ {(base_name(it), to) for it, to in theirs})
    if differing or not theirs:
        return False, f"{differing:,} pairs of kernel and target differ, of {len(theirs):,}"
    symbols = len({symbol for symbol, _ in theirs})
    return True, f"the same {symbols:,} symbols, {len(theirs):,} with their targets"


def _median(costs: Sequence[Cost]) -> Cost:
    return Cost(*map(median, zip(*(vars(cost).values() for cost in costs), strict=True)))


def _print_table(ours: Cost, peer: Cost) -> None:
    times = (f"{it.seconds:.1f} s ({it.cpu_seconds:.1f} s of CPU)" for it in (ours, peer))
    sizes = (f"{it.megabytes:,.0f} MB" for it in (ours, peer))
    print("| | `stackbisect inspect` | `cuobjdump -ltext` |\n|---|---|---|")
    for cells in (("time", *times), ("peak memory", *sizes)):
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", nargs="?", type=Path, help="in place of libtorch_cuda.so")
    parser.add_argument("--cuobjdump", type=Path, help="in place of the default cell's")
    args = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    with tempfile.TemporaryDirectory() as directory:
        scratch, given = Path(directory), (args.cuobjdump, args.library)
        usual = given if all(given) else from_the_default_cell(scratch)
        cuobjdump, library = args.cuobjdump or usual[0], args.library or usual[1]
        commands = {
            "ours": [*STACKBISECT, "inspect", library, "--json"],
            "peer": [cuobjdump, "-ltext", library],  # Its fastest way to name the kernels.
        }
        costs = defaultdict(list)
        for _ in range(_ROUNDS):  # In turns. The median passes over the first read from disk.
            for name, command in commands.items():
                costs[name].append(measure(command, scratch / name))
        same, answer = compare(cuobjdump, library, scratch / "ours")
    print(f"{library.name}, {library.stat().st_size / 1e6:,.0f} MB:\n")
    _print_table(_median(costs["ours"]), _median(costs["peer"]))
    print(f"\nThe answers: {answer}.")
    sys.exit(not same)


if __name__ == "__main__":
    main()
