"""The ranks' part of the `node` family: each device's arithmetic and speed, and the bandwidth."""

from __future__ import annotations

import time
from typing import Any

import torch

from ...ranks.comparisons import Case, Comparisons
from ...ranks.world import World
from .speed import measure

_EXACT_ROWS = 512
# The largest entries whose products add up exactly, even where float32 is multiplied as TF32.
_LARGEST = {"float64": 64, "float32": 64, "float16": 1, "bfloat16": 1}
# The type, rows and samples. On a CPU, a sample must be short enough to escape the scheduler.
_TIMED = {"cpu": ("float32", 192, 200), "cuda": ("float16", 8192, 200)}


def matmul(world: World) -> dict[str, Any]:
    """Checks products of whole numbers, and then times one product, which must never change."""
    comparisons = Comparisons(world, "matmul")
    random = torch.Generator().manual_seed(0)
    for dtype in _types(world):
        case, most = Case(dtype, (_EXACT_ROWS, _EXACT_ROWS)), _LARGEST[dtype]
        world.step(f"matmul of {case}")
        a, b = (torch.randint(-most, most + 1, case.shape, generator=random) for _ in range(2))
        product = torch.matmul(a.to(world.device, case.type), b.to(world.device, case.type))
        # A product of integers goes through none of the libraries that are under test.
        comparisons.compare(case, product, a.mm(b))
    dtype, rows, samples = _TIMED[world.device.type]
    case = Case(dtype, (rows, rows))
    given = torch.randn(case.shape, generator=random).to(world.device, case.type)
    first, seconds, changed = torch.matmul(given, given), [], 0
    for _ in range(samples):
        world.step(f"timing matmul of {case}")
        world.synchronize()
        started = time.perf_counter()
        product = torch.matmul(given, given)
        world.synchronize()
        seconds.append(time.perf_counter() - started)
        changed += not torch.equal(product, first)
    comparisons.expect(f"{samples} repeats of {case}", f"{changed} changed", "0 changed", "repeats")
    return {**comparisons.report(), "flop": 2 * rows**3, "seconds": seconds}


def _types(world: World) -> list[str]:
    if not world.on_gpus:
        return ["float32", "float64"]
    has_bfloat16 = torch.cuda.get_device_capability(world.device)[0] >= 8
    return ["float32", "float64", "float16", *["bfloat16"] * has_bfloat16]


def allreduce(world: World, size: int) -> list[Any]:
    """Returns the bytes, and this rank's seconds in each sample, on the device's back end."""
    timed: list[Any] = measure(world, "allreduce", "nccl" if world.on_gpus else "gloo", [size])[0]
    return timed
