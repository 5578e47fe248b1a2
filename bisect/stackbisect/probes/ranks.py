"""Runs a Python program on several ranks, and finds the real error behind the launcher's."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from stackbisect.launchers.horovodrun import horovodrun
from stackbisect.probes.base import Target
from stackbisect.process import Completed
from stackbisect.search.signature import error_line

DEFAULT_RANKS = 2
_RANK_LINE = re.compile(r"^\[(?:\d+,)?(\d+)\]<std(?:out|err)>: ?(.*)$", re.MULTILINE)
_FIRST_STATUS = re.compile(r"^\s*Exit code: +(-?\d+)", re.MULTILINE)
_MPI_SIGNAL = re.compile(r"exited on signal (\d+)")
# What the other ranks say when one of them dies.
_COLLATERAL = re.compile(
    r"Horovod has been shut down|Connection (closed|reset) by peer|Broken pipe"
)
_MISREPORTED_IMPORT_ERROR = re.compile(r"(Gloo|MPI) support has not been built")


def run_on_ranks(target: Target, script: Path, arguments: Sequence[str] = ()) -> Completed:
    """A failure comes back with the status and output of the rank that caused it."""
    python = target.environment.contents.python
    program = [python, str(script), *arguments]
    launch = horovodrun(target.ranks or DEFAULT_RANKS, target.cell.controller, program)
    completed = target.run(launch, reads=[_with_neighbours(script)])
    if completed.ok or completed.timed_out:
        return completed
    if _MISREPORTED_IMPORT_ERROR.search(completed.output):
        imported = target.run([python, "-c", "import horovod.torch.mpi_ops"])
        return completed if imported.ok else imported
    return blame_rank(completed)


def _with_neighbours(script: Path) -> Path:
    """A script may import what lies beside it, but a container keeps its own system directories."""
    return script if str(script.parent) in ("/", "/tmp", "/usr", "/etc", "/opt") else script.parent


def blame_rank(launched: Completed) -> Completed:
    by_rank: dict[int, list[str]] = defaultdict(list)
    for rank, line in _RANK_LINE.findall(launched.output):
        if line != "Terminated":  # The launcher's shell says so of any rank, the guilty one too.
            by_rank[int(rank)].append(line)
    outputs = ["\n".join(lines) for _, lines in sorted(by_rank.items())]
    own = [output for output in outputs if not _COLLATERAL.search(output)]
    guilty = next((output for output in own if error_line(output)), own[0] if own else "")
    if killed := _MPI_SIGNAL.search(launched.output):
        return replace(launched, status=-int(killed[1]), output=guilty)
    if status := _FIRST_STATUS.search(launched.output):
        return replace(launched, status=int(status[1]), output=guilty)
    return launched
