"""How long the report of 500 cells and 20 probes takes to write, and how large it is.

The runs are made up, with parts as large as a real run's: a lock of 150 packages for each cell,
and a command and a proof of 3 kB for each check. Every failure differs from every other.
"""

import json
import random
import statistics
import tempfile
import time
from dataclasses import asdict
from itertools import product
from pathlib import Path

from stackbisect.host import Host
from stackbisect.observation import Device, Observation, Table, Verdict
from stackbisect.record.directory import RunDirectory
from stackbisect.record.events import EnvironmentReady, RunStarted, TrialRan
from stackbisect.report.matrix_events import Check, MatrixPlanned, PlannedCell
from stackbisect.report.rendering import render
from stackbisect.runtimes.lock import CondaPackage, Lock

AXES = {
    "CUDA": ["11.1", "11.3", "11.8", "12.1", "12.4"],
    "torch": ["1.10.2", "1.11.0", "1.12.1", "1.13.1", "2.0.1"],
    "Python": ["3.8", "3.9", "3.10", "3.11"],
    "GPU": ["v100", "t4", "a100", "l4", "h100"],
}
CELL_ID = "cuda{}-torch{}-py{}-gcc11-{}"
CHECKS = tuple(Check(f"probe-{letter}", Device.GPU) for letter in "abcdefghijklmnopqrst")
PACKAGES = tuple(CondaPackage(f"p{it}", "1.0", "h0_0", "p" * 50, "0" * 64) for it in range(150))
PROOF = {f"fact {it}": "/a/library" * 8 for it in range(15)}
NOISE = "[1,0]<stdout>: NCCL INFO Channel 00/02 : 0 1 via P2P/IPC, with no error so far\n" * 12_500


def write_run(path: Path, failing: float, locks: bool = True) -> RunDirectory:
    """`failing` is the share of checks that fail. Each has a log of 2 MB, its error halfway."""
    (path / "logs").mkdir(parents=True)
    run, chance = RunDirectory(path), random.Random(1).random
    cells = [
        PlannedCell(CELL_ID.format(*it), CHECKS, (), dict(zip(AXES, it, strict=True)))
        for it in product(*AXES.values())
    ]
    run.journal.append(RunStarted("matrix", ("matrix",), "0", Host("Linux", "x86_64", 2, ())))
    run.journal.append(MatrixPlanned("m.toml", "horovod", "git", "0" * 40, "v1", (*cells,), (), ()))
    lines = []
    for number, cell in enumerate(cells):
        if locks:
            run.journal.append(
                EnvironmentReady(cell.id, Lock("conda", {"python": PACKAGES}), 1, "")
            )
        for check in CHECKS:
            log = f"logs/{number:03}-{check.probe}-v1-{cell.id}.log"
            seen = _wrong(f"{number}{check.probe}") if chance() < failing else _right()
            where = (cell.id, "0" * 40, "v1", check.probe, check.device)
            trial = asdict(TrialRan(*where, seen, True, 1, log))
            lines.append(json.dumps({"event": "trial-ran", **trial}) + "\n")
            _link_log(path, log)
    with (path / "journal.jsonl").open("a") as journal:
        journal.writelines(lines)
    return run


def _right() -> Observation:
    summary = "gradients are averaged on 2 GPU ranks"
    return Observation(Verdict.PASS, summary, "", (_weights(1),), "", None, "env " * 360, PROOF)


def _wrong(name: str) -> Observation:
    summary = f"updates of <{name}> are 2 times the right size: gradients are summed" * 4
    return Observation(Verdict.WRONG, summary, name, (_weights(2),), "", None, "env " * 360, PROOF)


def _weights(scale: int) -> Table:
    steps, scales = range(1, 5), {"expected": 1, "observed": scale}
    rows = [(name, *(f"{0.2 * by * it:.2g}" for it in steps)) for name, by in scales.items()]
    return Table("The weight after each step", ("", *(f"step {it}" for it in steps)), (*rows,))


def _link_log(run: Path, log: str) -> None:
    """One file under many names, to spare the disk."""
    if not (first := run / "logs/first.log").exists():
        first.write_text(f"{NOISE}RuntimeError: the sum is wrong\n{NOISE}")
    (run / log).hardlink_to(first)


def main() -> None:
    for failing in (0, 0.1, 1):
        with tempfile.TemporaryDirectory() as directory:
            run, seconds = write_run(Path(directory), failing), []
            for _ in range(3):
                started = time.perf_counter(), time.process_time()
                render(RunDirectory(run.path))
                seconds.append((time.perf_counter() - started[0], time.process_time() - started[1]))
            wall, cpu = map(statistics.median, zip(*seconds, strict=True))
            size = (run.path / "index.html").stat().st_size
        print(f"{failing:.0%} failing: {wall:.1f} s ({cpu:.1f} s of CPU), {size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
