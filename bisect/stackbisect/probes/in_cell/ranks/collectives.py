"""Horovod's collectives that move data: allgather, broadcast, alltoall and reducescatter."""

from __future__ import annotations

from typing import Any

import torch

from .allreduce import reduced
from .cases import Ledger
from .world import World


def allgather(world: World) -> dict[str, Any]:
    """Each rank gives a different number of rows."""
    ledger = Ledger(world, "allgather", "allgather")
    for case in ledger.cases():
        rows = [case.shape[0] and case.shape[0] + rank for rank in range(world.size)]
        inputs = [case.with_rows(n).of_rank(rank, world.size) for rank, n in enumerate(rows)]
        ledger.compare(case, world.hvd.allgather(ledger.mine(inputs)), torch.cat(inputs))
    return ledger.report()


def broadcast(world: World) -> dict[str, Any]:
    ledger = Ledger(world, "broadcast", "broadcast")
    for case in ledger.cases():
        inputs = ledger.inputs(case)
        handles = [
            world.hvd.broadcast_async(ledger.mine(inputs), root) for root in range(world.size)
        ]
        for root, handle in enumerate(handles):
            result = world.hvd.synchronize(handle)
            ledger.compare(case, result, inputs[root], note=f"from root {root}")
    return ledger.report()


def alltoall(world: World) -> dict[str, Any]:
    """In equal shares, and in shares that depend on both the sender and the receiver."""
    exchange = world.needs("alltoall")
    ledger, everyone = Ledger(world, "alltoall", "alltoall"), range(world.size)
    for case in ledger.cases():
        share = -(-case.shape[0] // world.size)
        for uneven in (False, True) if share else (False,):
            splits = [[share + uneven * ((2 * by + to) % 3) for to in everyone] for by in everyone]
            inputs = [case.with_rows(sum(splits[by])).of_rank(by, world.size) for by in everyone]
            asked = torch.tensor(splits[world.rank], dtype=torch.int32) if uneven else None
            result = exchange(ledger.mine(inputs), asked)
            if isinstance(result, tuple):  # With the sizes received, in later revisions.
                result, received = result
                wanted = [splits[by][world.rank] for by in everyone]
                ledger.expect(str(case), received.tolist(), wanted, "received splits")
            pieces = [inputs[by].split(splits[by])[world.rank] for by in everyone]
            ledger.compare(case, result, torch.cat(pieces), note="uneven" * uneven)
    return ledger.report()


def reducescatter(world: World) -> dict[str, Any]:
    """The first ranks get a row more, where the rows do not divide evenly."""
    scatter = world.needs("reducescatter")
    ledger = Ledger(world, "reducescatter", "reducescatter")
    for case in ledger.cases():
        inputs = ledger.inputs(case)
        share, spare = divmod(case.shape[0], world.size)
        rows = [share + (rank < spare) for rank in range(world.size)]
        for op in ("Sum", "Average"):
            result = scatter(ledger.mine(inputs), op=getattr(world.hvd, op))
            expected = reduced(inputs, op).split(rows)[world.rank]
            ledger.compare(case, result, expected, rounded=True, note=op)
    return ledger.report()
