"""Horovod's calls that coordinate ranks: join, barrier and process sets."""

from __future__ import annotations

import time
from typing import Any

import torch

from .allreduce import reduced
from .cases import Case, Ledger
from .world import World

_CASE = Case("float32", (17,))
_LATENESS_SECONDS = 0.1
_ROUNDS_BESIDE_A_BARRIER = 20


def join(world: World) -> dict[str, Any]:
    """Each rank in turn joins last, after an allreduce that waits for the others to have joined."""
    join_others = world.needs("join")
    ledger = Ledger(world, "join")
    inputs = ledger.inputs(_CASE)
    for last in range(world.size):
        world.step(f"join, with rank {last} last")
        if world.rank == last:
            result = world.hvd.allreduce(ledger.mine(inputs), name=f"join.{last}", op=world.hvd.Sum)
            ledger.compare(_CASE, result, inputs[last], note="once the others have joined")
        answer = join_others(world.device.index) if world.on_gpus else join_others()
        ledger.expect(f"rank {last} joining last", answer, last, "last rank")
    return ledger.report()


def barrier(world: World) -> dict[str, Any]:
    """A late rank leaves a file before it enters, so the verdict rests on no clock."""
    wait = world.needs("barrier")
    ledger = Ledger(world, "barrier")
    for late in sorted({0, world.size - 1}):
        world.step(f"barrier, with rank {late} late")
        entered = world.directory / f"entered-barrier-{late}"
        if world.rank == late:
            time.sleep(_LATENESS_SECONDS)
            entered.touch()
        wait()
        left = "after it" if entered.exists() else "before it"
        ledger.expect(f"leaving, with rank {late} late", left, "after it", "order")
    inputs = ledger.inputs(_CASE)
    for _ in range(_ROUNDS_BESIDE_A_BARRIER):  # They must fall into one of Horovod's cycles.
        world.step("a barrier next to an allgather")
        handles = [world.hvd.allgather_async(ledger.mine(inputs)) for _ in range(2)]
        wait()
        for handle in handles:
            ledger.compare(_CASE, world.hvd.synchronize(handle), torch.cat(inputs))
    return ledger.report()


def process_sets(world: World) -> dict[str, Any]:
    """The even and the odd ranks each reduce, gather and broadcast among themselves."""
    add = world.needs("add_process_set")
    if world.size < 2:
        world.not_run("process sets need two ranks")
    ledger = Ledger(world, "work in process sets")
    world.step("add_process_set")
    halves = [add(list(range(first, world.size, 2))) for first in (0, 1)]
    mine, members = halves[world.rank % 2], list(range(world.rank % 2, world.size, 2))
    place = (members.index(world.rank), len(members))
    ledger.expect(f"set {members}", (mine.rank(), mine.size()), place, "rank and size")
    for dtype in ledger.dtypes():
        case = Case(dtype, (17, 3))
        world.step(f"collectives of {case} in a process set")
        inputs = ledger.inputs(case)
        theirs, given = [inputs[rank] for rank in members], ledger.mine(inputs)
        within = {"process_set": mine}
        average = world.hvd.allreduce(given, name=f"set.average.{dtype}", **within)
        ledger.compare(case, average, reduced(theirs, "Average"), rounded=True, note="allreduce")
        gathered = world.hvd.allgather(given, name=f"set.gather.{dtype}", **within)
        ledger.compare(case, gathered, torch.cat(theirs), note="allgather")
        sent = world.hvd.broadcast(given, members[-1], name=f"set.send.{dtype}", **within)
        ledger.compare(case, sent, theirs[-1], note="broadcast")
    return ledger.report()
