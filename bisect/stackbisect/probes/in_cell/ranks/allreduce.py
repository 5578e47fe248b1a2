"""Horovod's allreduce: each operation, scaled, grouped and fused."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch

from .cases import Case, Ledger, fusion_threshold
from .world import World

_EXACT: dict[str, Callable[[Any], Any]] = {
    "Sum": lambda stacked: stacked.sum(0),
    "Average": lambda stacked: stacked.mean(0),
    "Min": lambda stacked: stacked.min(0)[0],
    "Max": lambda stacked: stacked.max(0)[0],
    "Product": lambda stacked: stacked.prod(0),
}
_FUSED_TENSORS = 12


def reduced(inputs: Sequence[Any], op: str = "Sum") -> Any:
    stacked = torch.stack([each.double() for each in inputs])
    return _EXACT[op](stacked) if stacked.numel() else stacked[0]


def operation(world: World, op: str) -> dict[str, Any]:
    chosen = world.needs(op)
    ledger = Ledger(world, f"allreduce({op})")
    for case in ledger.cases(with_empty=False):
        inputs = ledger.inputs(case)
        if op == "Product" and not case.type.is_floating_point:  # So that it fits 8 bits.
            inputs = [1 + each % 2 * (rank < 6) for rank, each in enumerate(inputs)]
        given = ledger.mine(inputs)
        result = world.hvd.allreduce(given, op=chosen)
        ledger.compare(case, result, reduced(inputs, op), rounded=op not in ("Min", "Max"))
        ledger.compare(case, given, inputs[world.rank], note="input afterwards")
    return ledger.report()


def empty(world: World) -> dict[str, Any]:
    """Apart from the other sizes: some builds of Gloo refuse it, which would hide their results."""
    ledger = Ledger(world, "allreduce of nothing")
    for dtype in ledger.dtypes():
        for op in ("Sum", "Average"):
            case = Case(dtype, (0,))
            world.step(f"allreduce({op}) of {case}")
            inputs = ledger.inputs(case)
            result = world.hvd.allreduce(ledger.mine(inputs), op=getattr(world.hvd, op))
            ledger.compare(case, result, inputs[0])
    return ledger.report()


def scaled(world: World, parameter: str) -> dict[str, Any]:
    allreduce = world.needs("allreduce_", parameter)
    ledger = Ledger(world, f"allreduce({parameter})")
    for case in ledger.cases(with_empty=False):
        inputs, factor = ledger.inputs(case), 0.375 if case.type.is_floating_point else 2
        in_place = ledger.mine(inputs)
        allreduce(in_place, op=world.hvd.Sum, **{parameter: factor})
        ledger.compare(case, in_place, reduced(inputs) * factor, rounded=True)
    return ledger.report()


def adasum(world: World) -> dict[str, Any]:
    """It averages what points the same way, and on CPUs adds what is at right angles."""
    op = world.needs("Adasum")
    if not world.hvd.mpi_enabled() or world.size & (world.size - 1):
        world.not_run("Adasum needs Horovod's MPI controller, and a power of two of ranks")
    ledger = Ledger(world, "allreduce(Adasum)")
    for dtype in ledger.dtypes(floats_only=True):
        case = Case(dtype, (64 * world.size,))
        world.step(f"Adasum of {case}")
        whole = ledger.inputs(case)[0]
        result = world.hvd.allreduce(whole.to(world.device), op=op)
        ledger.compare(case, result, whole, rounded=True, note="equal on all ranks")
        if not world.on_gpus:
            mine = whole * (torch.arange(len(whole)) % world.size == world.rank).to(whole.dtype)
            result = world.hvd.allreduce(mine, op=op)
            ledger.compare(case, result, whole, rounded=True, note="at right angles")
    return ledger.report()


def grouped(world: World) -> dict[str, Any]:
    allreduce = world.needs("grouped_allreduce")
    return _many(world, "grouped_allreduce", lambda given: allreduce(given, op=world.hvd.Sum))


def fused(world: World) -> dict[str, Any]:
    """Tensors that are queued together share the fusion buffer, and these overflow it."""

    def allreduce(given: Sequence[Any]) -> list[Any]:
        handles = [world.hvd.allreduce_async(each, op=world.hvd.Sum) for each in given]
        return [world.hvd.synchronize(handle) for handle in handles]

    return _many(world, "fused allreduce", allreduce)


def _many(world: World, name: str, allreduce: Callable[[Any], Any]) -> dict[str, Any]:
    ledger = Ledger(world, name)
    for dtype in ledger.dtypes():
        share = fusion_threshold() // 3 // Case(dtype, ()).of_rank(0, 1).element_size()
        lengths = [1, 7, share + 1, 1025] * (_FUSED_TENSORS // 4) + [share + 5]
        cases = [Case(dtype, (length,)) for length in lengths]
        world.step(f"{name} of {len(cases)} {dtype} tensors")
        inputs = [ledger.inputs(case, seed) for seed, case in enumerate(cases)]
        results = allreduce([ledger.mine(each) for each in inputs])
        ledger.expect(f"{dtype} tensors", len(results), len(cases), "number of results")
        for case, result, each in zip(cases, results, inputs):
            ledger.compare(case, result, reduced(each), rounded=True)
    return ledger.report()
