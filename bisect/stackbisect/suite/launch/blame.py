"""Among ranks that fail or hang together, finds the one that began it, and says how it ended."""

from __future__ import annotations

import linecache
import re
import signal
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Sequence

from ..adapters.table import ADAPTERS
from ..events import Rank
from ..hangs import flight_recorder
from ..hangs.parting import (
    ABSENT,
    SILENT,
    STUCK,
    WORLD,
    Group,
    Parting,
    Position,
    find_parting,
    ranks_on_hosts,
)
from ..hangs.watchdog import MARKS, TIMED_OUT, Watchdogs
from ..masking import masked
from ..outcome import CRASH, HANG, WRONG, Outcome, Table, listing

# What the other ranks say when one of them is gone.
_COLLATERAL = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Socket closed"
    r"|remote process exit|ncclRemoteError"
    + "".join(f"|{re.escape(error)}" for it in ADAPTERS.values() for error in it.lost_peer_errors)
)
_EXCEPTION = re.compile(r"^(?:\w+\.)*\w*(?:Error|Exception)\b.*", re.MULTILINE)
_SHOWN_LINES = 25
_UNTESTABLE = 125


def lost_a_peer(output: str) -> bool:
    """Returns whether a program's output tells of a rank that was gone."""
    return bool(_COLLATERAL.search(output))


def is_bystander(rank: Rank) -> bool:
    """Returns whether the rank failed only because another rank was gone."""
    if "raised" in rank.latest:
        return bool(_COLLATERAL.search(rank.latest["raised"]["message"]))
    ended = rank.latest.get("ended", {})
    # Gloo aborts on a lost peer.
    return ended.get("status") == -signal.SIGABRT and bool(_COLLATERAL.search(ended["output"]))


def is_failed_wait(message: str) -> bool:
    """Returns whether an error says that a collective timed out or lost a peer."""
    return bool(TIMED_OUT.search(message) or _COLLATERAL.search(message))


def timed_out(rank: Rank) -> bool:
    """Returns whether the rank failed because torch's own timeout ended its wait for the others."""
    if "raised" in rank.latest:
        return bool(TIMED_OUT.search(rank.latest["raised"]["message"]))
    ended = rank.latest.get("ended", {})
    return ended.get("status") == -signal.SIGABRT and bool(TIMED_OUT.search(ended["output"]))


def gave_up(rank: Rank) -> bool:
    """Returns whether the rank's program exited with 125, which says that it cannot test.

    That must not hide another rank's failure.
    """
    return ending(rank)[0] == _UNTESTABLE


def guilty_rank(ranks: Sequence[Rank]) -> Rank:
    """Returns the first rank to fail of its own accord; among those that fail alike, the lowest."""
    pool = [rank for rank in ranks if not is_bystander(rank)] or ranks
    pool = [rank for rank in pool if not timed_out(rank)] or pool
    pool = [rank for rank in pool if not gave_up(rank)] or pool
    first = min(pool, key=lambda rank: (rank.latest.get("raised") or rank.latest["ended"])["time"])
    return next(rank for rank in pool if _failure_kind(rank) == _failure_kind(first))


def ending(rank: Rank) -> tuple[int, str]:
    """Returns the rank's status and output. An exception counts before what happened at exit."""
    ended = rank.latest.get("ended", {})
    return (rank.latest.get("raised") or ended)["status"], ended.get("output", "")


def describe_rank(rank: Rank) -> Outcome:
    """Returns the outcome of a rank that raised an exception or is gone."""
    status, output = ending(rank)
    step = rank.latest.get("step", {}).get("what")
    subject, during = f"rank {rank.number}", f" in {step}" if step else ""
    raised = rank.latest.get("raised")
    if not raised:
        return describe_crash(subject, status, output, during)
    error = f"{raised['kind']}: {raised['message']}".strip(": ").splitlines()[0][:300]
    verdict = WRONG if raised["kind"] == "AssertionError" else CRASH
    summary = f"{subject} fails{during}: {error}"
    return Outcome(
        verdict, summary, f"{verdict}: {_without_numbers(error)}", _last_lines(subject, output)
    )


def describe_crash(subject: str, status: int, output: str, during: str = "") -> Outcome:
    """Returns the crash of a process, from its exit status and output."""
    how = f"exits with {status}" if status else "exits without reporting"
    if status < 0:
        how = f"is killed by {_signal_name(-status)}"
    output = masked(output)
    errors = _EXCEPTION.findall(output) if status > 0 else []
    cause = f": {errors[-1][:300]}" if errors else ""
    summary, signature = (
        f"{subject} {how}{during}{cause}",
        f"{CRASH}: {how}{_without_numbers(cause)}",
    )
    return Outcome(CRASH, summary, signature, _last_lines(subject, output))


def _failure_kind(rank: Rank) -> tuple[str, int]:
    return rank.latest.get("raised", {}).get("kind", ""), ending(rank)[0]


def _signal_name(number: int) -> str:
    return next((it.name for it in signal.Signals if it == number), f"signal {number}")


def _without_numbers(text: str) -> str:
    """Replaces numbers and addresses with N, so that a signature is the same in every run.

    A framework may number its tensors, so that their names depend on which checks came before.
    """
    return re.sub(r"\b(0x[0-9a-f]+|\d+(\.\d+)?(e[+-]?\d+)?)\b", "N", text)


def _last_lines(subject: str, output: str) -> Sequence[Table]:
    lines = output.strip().splitlines()[-_SHOWN_LINES:]
    return [listing(f"The output of {subject}", lines)] if lines else []


_FRAME = re.compile(r'File "(.*)", line (\d+) in (\S+)')
_COMMUNICATES = re.compile(r"/torch/(distributed|nn/parallel|autograd|cuda)/")
_WAITS = re.compile(
    r"synchronize|join|barrier|init|wait|recv|send|_?(all_?(reduce|gather|to_all)|broadcast)\w*"
    r"|_engine_run_backward|backward|_new_process_group_helper|_store_based_barrier"
)
_SUITE = f"{Path(__file__).parents[1]}/"
# These have no frame of their own. Reading a GPU's tensor waits for its collectives.
_WAITS_IN_C = re.compile(r"\.(wait|cpu|item|tolist)\(\)|\bfloat\(")
_SHOWN_FRAMES = 12


@dataclass(frozen=True)
class _Frame:
    file: str
    line: str
    function: str

    @property
    def waits_for_others(self) -> bool:
        # An adapter's folder has the name of its framework's package, and is no part of it.
        for adapter in () if self.file.startswith(_SUITE) else ADAPTERS.values():
            if adapter.waiting_functions and f"/{adapter.name}/" in self.file:
                return self.function in adapter.waiting_functions
        line = linecache.getline(self.file, int(self.line))
        ours = self.function == "wait_for" or bool(_WAITS_IN_C.search(line))
        return ours or bool(_COMMUNICATES.search(self.file) and _WAITS.fullmatch(self.function))

    def __str__(self) -> str:
        return f"{self.function} ({'/'.join(self.file.split('/')[-3:])}:{self.line})"


def describe_hang(ranks: Sequence[Rank], size: int, opening: str) -> Outcome:
    """Returns a hang, with the rank that is behind, the collective that waits, and the stacks.

    `opening` begins the summary, and says how long the ranks were waited for.
    """
    stacks = {rank.number: _main_thread(rank.stack) for rank in ranks}
    hosts = {rank.number: rank.latest["started"].get("host", "") for rank in ranks}
    hosts = hosts if len(set(hosts.values())) > 1 else {}
    positions, parting = _read_collectives(ranks, size, stacks)
    if parting and parting.kind != STUCK and len(stacks) >= size:
        first = [it for it in ranks if it.number in parting.ranks][:1]
        found = parting.describe(hosts) + "".join(_doing(it, stacks, parting) for it in first)
    else:
        found = _who_is_behind(ranks, size, stacks, hosts)
        found += f"; {parting.describe(hosts)}" if parting else ""
    reports = [it.latest.get(flight_recorder.EVENT, {}) for it in ranks]
    if not parting and any(it.get("moves") for r in ranks for it in flight_recorder.groups_of(r)):
        found = f"collectives still end, so the job may only be slow; {found}"
    elif reports and all(it.get("is_usual_pause") for it in reports):
        found = f"the job has paused as long before, so it may only be slow; {found}"
    blamed = parting.ranks if parting else ()
    evidence = [
        listing(
            f"The stack of {ranks_on_hosts([number], hosts)}, innermost first",
            map(str, stacks[number][:_SHOWN_FRAMES]),
        )
        for number in sorted(stacks, key=lambda it: it not in blamed)
        if stacks[number]
    ]
    tables = [_table_of(positions, hosts)] if parting else []
    return Outcome(HANG, f"{opening}: {found}", HANG, [*tables, *evidence])


def _read_collectives(
    ranks: Sequence[Rank], size: int, stacks: dict[int, list[_Frame]]
) -> tuple[list[Position], Parting | None]:
    """Returns the ranks' positions and where they part. One that NCCL's watchdog has aborted has
    left only its output."""
    watchdogs, recorded, blocked = Watchdogs(), set(), set()
    for rank in ranks:
        report = rank.latest.get(flight_recorder.EVENT, {})
        if report.get("has_recorder"):
            recorded.add(rank.number)
        waits = any(top.waits_for_others for top in stacks[rank.number][:1])
        if waits or timed_out(rank) or any(it["awaits_peer"] for it in report.get("groups", ())):
            blocked.add(rank.number)
        for line in () if report else rank.latest.get("ended", {}).get("output", "").splitlines():
            if any(mark in line for mark in MARKS):
                watchdogs.read(line, rank.number)
    positions = list(flight_recorder.positions(ranks, size))
    aborted = list(watchdogs.positions(size))
    if aborted:
        # The two sources spell a call differently, so only its number is taken from the living.
        world = Group(WORLD, tuple(range(size)))
        living = [it for it in positions if it.group == replace(world, backend="nccl")]
        blocked |= {it.rank for it in positions if it.pending}
        positions = [*aborted, *(Position(it.rank, world, it.last, {}) for it in living)]
        recorded = set()
    parting = find_parting(positions, recorded, blocked)
    if parting and parting.kind == ABSENT and blocked.issuperset(parting.ranks):
        # The absent ranks wait for a peer themselves, so any rank that is free holds them up. With
        # Gloo, one that has only begun an asynchronous collective is free.
        held = blocked | {it.rank for it in positions if it.pending and it.group.backend != "gloo"}
        if any(
            stacks[it.number] and "ended" not in it.latest for it in ranks if it.number not in held
        ):
            return positions, None
    return positions, parting


def _table_of(positions: Sequence[Position], hosts: dict[int, str]) -> Table:
    alike = defaultdict(list)
    for it in positions:
        waits = [f"{number}: {it.pending[number]}" for number in sorted(it.pending)[:1]]
        alike[str(it.group), str(it.last), "".join(waits)].append(it.rank)
    rows = [(ranks_on_hosts(ranks, hosts), *state) for state, ranks in alike.items()]
    return Table("Each rank's collectives", ("ranks", "group", "last called", "waits in"), rows)


def _doing(rank: Rank, stacks: dict[int, list[_Frame]], parting: Parting) -> str:
    """Returns the clause that says what a blamed rank is doing."""
    if "ended" in rank.latest:
        return f"; rank {rank.number} has ended"
    frames = stacks[rank.number]
    if parting.kind not in (ABSENT, SILENT):  # Its caller says more than torch's own frames.
        frames = [it for it in frames if "/torch/" not in it.file] or frames
    return f"; rank {rank.number} is {_where(rank, frames)}"


def _where(rank: Rank, frames: Sequence[_Frame]) -> str:
    step = rank.latest.get("step", {}).get("what")
    place = next(map(str, frames), "no line of Python that it could name")
    return f"in {step}, at {place}" if step else f"at {place}"


def _who_is_behind(
    ranks: Sequence[Rank], size: int, stacks: dict[int, list[_Frame]], hosts: dict[int, str]
) -> str:
    absent = sorted(set(range(size)) - set(stacks))
    if absent:
        return f"{ranks_on_hosts(absent, {})} never started"
    living = [rank for rank in ranks if "ended" not in rank.latest]
    if not living:
        why = "so none can be told to be behind" if any(map(timed_out, ranks)) else ""
        return f"every rank has ended, {why or 'and the launcher has not'}"
    busy = [it for it in living if not any(top.waits_for_others for top in stacks[it.number][:1])]
    fewest = min(rank.steps for rank in busy or living)
    behind = [rank.number for rank in busy or living if rank.steps == fewest]
    first = next(rank for rank in living if rank.number == behind[0])
    where = _where(first, stacks[first.number])
    if len(behind) == len(ranks):
        return f"no rank can be told to be behind; {ranks_on_hosts(behind[:1], hosts)} is {where}"
    gone = [rank.number for rank in ranks if rank not in living]
    verb = "is" if len(behind) == 1 else "are"
    others = f", and {ranks_on_hosts(gone, hosts)} ended" if gone else ""
    return f"{ranks_on_hosts(behind, hosts)} {verb} behind, {where}{others}"


def _main_thread(dump: str) -> list[_Frame]:
    """Returns the main thread's frames, innermost first. faulthandler writes that thread last."""
    threads = re.split(r"(?m)^(?:Current t|T)hread 0x.*$", dump)
    return [_Frame(*found) for found in _FRAME.findall(threads[-1])]
