"""Reads the stacks of ranks that hang, and names the one that the others wait for."""

from __future__ import annotations

import linecache
import re
from dataclasses import dataclass
from typing import Sequence

from ..outcome import HANG, Outcome, listing, name_ranks
from .events import Rank

_FRAME = re.compile(r'File "(.*)", line (\d+) in (\S+)')
_COMMUNICATES = re.compile(r"/(horovod|torch/(distributed|nn/parallel|autograd|cuda))/")
_WAITS = re.compile(
    r"synchronize|join|barrier|init|wait|recv|send|_?(all_?(reduce|gather|to_all)|broadcast)\w*"
    r"|_engine_run_backward|backward|_new_process_group_helper|_store_based_barrier"
)
# In Horovod, functions named after a collective only queue it.
_HOROVOD_WAITS = ("synchronize", "join", "barrier", "init", "_add_process_set_impl")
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
        if "/horovod/" in self.file:
            return self.function in _HOROVOD_WAITS
        line = linecache.getline(self.file, int(self.line))
        ours = self.function == "wait_for" or bool(_WAITS_IN_C.search(line))
        return ours or bool(_COMMUNICATES.search(self.file) and _WAITS.fullmatch(self.function))

    def __str__(self) -> str:
        return f"{self.function} ({'/'.join(self.file.split('/')[-3:])}:{self.line})"


def describe_hang(ranks: Sequence[Rank], size: int, opening: str) -> Outcome:
    """`opening` says for how long."""
    stacks = {rank.number: _main_thread(rank.stack) for rank in ranks}
    evidence = [
        listing(f"The stack of rank {number}, innermost first", map(str, stack[:_SHOWN_FRAMES]))
        for number, stack in stacks.items()
        if stack
    ]
    return Outcome(HANG, f"{opening}: {_who_is_behind(ranks, size, stacks)}", HANG, evidence)


def _who_is_behind(ranks: Sequence[Rank], size: int, stacks: dict[int, list[_Frame]]) -> str:
    absent = sorted(set(range(size)) - set(stacks))
    if absent:
        return f"{name_ranks(absent)} never started"
    living = [rank for rank in ranks if "ended" not in rank.latest]
    if not living:
        return "every rank has ended, and the launcher has not"
    busy = [it for it in living if not any(top.waits_for_others for top in stacks[it.number][:1])]
    fewest = min(rank.steps for rank in busy or living)
    behind = [rank for rank in busy or living if rank.steps == fewest]
    first = behind[0]
    step = first.latest.get("step", {}).get("what")
    place = next(map(str, stacks[first.number]), "no line of Python that it could name")
    where = f"in {step}, at {place}" if step else f"at {place}"
    if len(behind) == len(ranks):
        return f"no rank can be told to be behind; rank {first.number} is {where}"
    gone = [rank.number for rank in ranks if rank not in living]
    verb = "is" if len(behind) == 1 else "are"
    others = f", and {name_ranks(gone)} ended" if gone else ""
    return f"{name_ranks([rank.number for rank in behind])} {verb} behind, {where}{others}"


def _main_thread(dump: str) -> list[_Frame]:
    """faulthandler writes it last."""
    threads = re.split(r"(?m)^(?:Current t|T)hread 0x.*$", dump)
    return [_Frame(*found) for found in _FRAME.findall(threads[-1])]
