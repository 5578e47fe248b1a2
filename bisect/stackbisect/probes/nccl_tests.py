"""Judges what nccl-tests printed, as the suite judges its own timings."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from stackbisect.errors import UsageError
from stackbisect.observation import Observation, Verdict
from stackbisect.probes.in_cell.bandwidth import COLLECTIVES, bound, bus_factor
from stackbisect.probes.in_cell.judges.speed import Curve, judge_curves
from stackbisect.probes.in_cell.judges.timings import Timing
from stackbisect.probes.in_cell.outcome import Table
from stackbisect.probes.in_cell.proof import (
    TRANSPORT,
    UNUSED,
    read_transport,
    sockets_for_infiniband,
)
from stackbisect.probes.in_cell.topology import INFINIBAND, Topology, settle
from stackbisect.probes.suite_run import as_observation
from stackbisect.search.signature import bare_lines

_PROGRAM = re.compile(
    r"(all_reduce|all_gather|alltoallv?|reduce_scatter|reduce|broadcast|gather|scatter|sendrecv"
    r"|hypercube)_perf"
)
_DEVICE = re.compile(r"#\s+Rank\s+(\d{1,7})\s.*?Pid\s+\d+ on\s+(\S+) device")
_NUMBER = r"\d{1,15}(?:\.\d+)?(?:e[+-]\d{1,2})?"
_RESULT = rf"\s+({_NUMBER})\s+({_NUMBER})\s+({_NUMBER})\s+({_NUMBER}|N/A)"
# Size, count, type, and in most versions the operation and the root; then out of place, in place.
_ROW = re.compile(
    rf"\s*(\d{{1,15}})\s+\d+\s+[a-z]\w*(?:\s+([a-z]+))?(?:\s+-?\d+)?"
    rf"{_RESULT}{_RESULT}(?:\s+[\d-]+ [\d:]+)?\s*"
)
_OUT_OF_BOUNDS = re.compile(r"Out of bounds values\s*:\s*([1-9]\d*)")
_FAILURE = re.compile(r"Test (?:NCCL |CUDA )?failure.*|exited on signal.*|Segmentation fault")
_ENDS_A_TEST = re.compile(r"(?m)(?<=# Avg bus bandwidth)")


@dataclass(frozen=True)
class _Row:
    size: int
    operation: str
    seconds: float
    algbw: float
    busbw: float
    wrong: int


def judge_nccl_tests(
    text: str, file_name: str, declared: Mapping[str, str], collective: str | None
) -> dict[str, Observation]:
    """By probe name, for each test in the text. Empty if it holds no timings."""
    judged: dict[str, Observation] = {}
    for test in _ENDS_A_TEST.split(text):
        test = re.sub(r".*Collective test concluded.*", "", test)  # It names the one before.
        rows = sorted(_rows(test), key=lambda row: row.size)
        if rows or (_FAILURE.search(test) and _DEVICE.search(test)):
            name, observation = _judge(test, rows, file_name, declared, collective)
            repeats = sum(known.startswith(f"speed/{name}") for known in judged)
            judged[f"speed/{name}" + f"-{repeats + 1}" * bool(repeats)] = observation
    return judged


def _rows(test: str) -> Iterator[_Row]:
    for found in filter(None, map(_ROW.fullmatch, bare_lines(test))):
        row = _Row(
            int(found[1]),
            found[2] or "",
            float(found[3]) / 1e6,
            float(found[4]),
            float(found[5]),
            _wrong_values(found[6], found[10]),
        )
        if row.size and row.seconds:
            yield row


def _wrong_values(*columns: str) -> int:
    """Old versions print the largest error there, which is never a whole number of digits."""
    return sum(int(column) for column in columns if column.isdigit())


def _judge(
    test: str,
    rows: Sequence[_Row],
    file_name: str,
    declared: Mapping[str, str],
    collective: str | None,
) -> tuple[str, Observation]:
    devices = _DEVICE.findall(test)
    in_text, in_name = (
        [it.replace("_", "") for it in _PROGRAM.findall(text)] for text in (test, file_name)
    )
    named = next(filter(None, [collective, *in_text[::-1], *in_name]), None)
    if failure := _FAILURE.search(test):
        summary = f"nccl-tests failed: {failure[0][:200]}"
        return named or "nccl-tests", Observation(Verdict.CRASH, summary, "crash: nccl-tests")
    if len(devices) > 1 and {rank for rank, _ in devices} == {"0"}:
        summary = (
            f"nccl-tests ran as {len(devices)} worlds of size 1, so nothing was sent: it was built "
            "without MPI=1, or for another MPI than the launcher's"
        )
        return named or "nccl-tests", Observation(Verdict.WRONG, summary, "wrong: separate worlds")
    topology = _topology(devices, declared)
    name = named or _recognise(rows[-1], topology.ranks)
    footer = _OUT_OF_BOUNDS.search(test)
    if wrong := sum(row.wrong for row in rows) or (footer and footer[1]):
        summary = f"nccl-tests found {wrong} wrong values in {name}"
        return name, Observation(Verdict.WRONG, summary, "wrong: values")
    if name not in COLLECTIVES or topology.ranks < 2:
        reason = f"there is no bound for {name}" if topology.ranks > 1 else "it ran on one rank"
        return name, Observation(Verdict.NOT_RUN, reason)
    return name, _judge_timings(name, test, rows, topology, declared)


def _judge_timings(
    name: str, test: str, rows: Sequence[_Row], topology: Topology, declared: Mapping[str, str]
) -> Observation:
    factor, transport = bus_factor(name, topology.ranks), read_transport(test)
    if not _has_factor(rows[-1], factor):
        raise UsageError(
            f"The bandwidths are not those of {name} on {topology.ranks} ranks.",
            "Correct --collective or --topology, and keep the list of devices whole.",
        )
    timings = [Timing(it.size, it.seconds, it.seconds, it.seconds, factor) for it in rows]
    outcome = judge_curves([Curve("nccl", "", timings, transport)], bound(name, topology))
    outcome = replace(
        outcome, evidence=[_without_intervals(outcome.evidence[0]), *outcome.evidence[1:]]
    )
    if sockets := sockets_for_infiniband(transport, declared):
        outcome = replace(sockets, evidence=outcome.evidence)
    elif (
        outcome.verdict == Verdict.PASS
        and declared.get("transport") == INFINIBAND
        and transport == UNUSED
    ):
        unknown = "whether it used InfiniBand shows only with NCCL_DEBUG=INFO"
        outcome = replace(outcome, verdict=Verdict.NOT_RUN, summary=f"{outcome.summary}; {unknown}")
    if "Avg bus bandwidth" not in test:
        outcome = replace(outcome, caveat=f"The output is cut short. {outcome.caveat}".strip())
    proof = {"world size": str(topology.ranks), "nodes": str(topology.nodes)}
    proof |= {TRANSPORT: transport} if "NCCL INFO" in test else {}
    summary = f"{name} on {topology.nodes} x {topology.per_node} GPUs: {outcome.summary}"
    return as_observation(asdict(replace(outcome, summary=summary, proof=proof)))


def _without_intervals(table: Table) -> Table:
    rows = [[*row[:3], *row[4:]] for row in (table.columns, *table.rows)]
    return Table("As nccl-tests timed them, out of place", rows[0], rows[1:])


def _topology(devices: Sequence[tuple[str, str]], declared: Mapping[str, str]) -> Topology:
    ranks = len({rank for rank, _ in devices})
    stated = int(declared.get("nodes", 0)) * int(declared.get("gpus-per-node", 0))
    if not (ranks or stated):
        raise UsageError(
            "The output does not list its devices.", "Add --topology nodes=N,gpus-per-node=G."
        )
    if ranks:
        declared = {
            key: it for key, it in declared.items() if key not in ("nodes", "gpus-per-node")
        }
    return settle(declared, ranks or stated, len({host for _, host in devices}), {})


def _recognise(row: _Row, ranks: int) -> str:
    """Only an allreduce can be told by its numbers."""
    if row.operation not in ("", "none") and _has_factor(row, bus_factor("allreduce", ranks)):
        return "allreduce"
    remedy = f"Add --collective with one of {', '.join(COLLECTIVES)}."
    raise UsageError("The output does not say which collective it timed.", remedy)


def _has_factor(row: _Row, factor: float) -> bool:
    """Both figures were printed with two decimals."""
    return math.isclose(row.busbw, row.algbw * factor, rel_tol=0.02, abs_tol=0.02)
