"""Makes Horovod launch its scaling kernel, which it does without checking that the launch works."""

from __future__ import annotations

from typing import Any

from ..driver import interrogate_driver
from .allreduce import reduced
from .cases import Case, Ledger
from .world import World

_FACTOR = 0.25


def scale(world: World) -> dict[str, Any]:
    """On one rank the sum is the input, so whatever else is in the result is the kernel's work."""
    allreduce = world.needs("allreduce", "postscale_factor")
    ledger = Ledger(world, f"allreduce scaled by {_FACTOR}")
    for dtype in ledger.dtypes(floats_only=True):
        for length in (1024, 1025):  # float16 has one kernel for pairs, and one for the rest.
            case = Case(dtype, (length,))
            world.step(f"scaling {case}")
            inputs = ledger.inputs(case)
            result = allreduce(ledger.mine(inputs), op=world.hvd.Sum, postscale_factor=_FACTOR)
            ledger.compare(case, result, reduced(inputs) * _FACTOR, rounded=True)
    report = ledger.report()
    driver = interrogate_driver() if report["faults"] else []
    return {**report, "factor": _FACTOR, "driver": driver}
