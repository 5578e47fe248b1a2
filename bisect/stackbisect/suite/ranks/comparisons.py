"""Compares a collective's result with the right one, on each rank.

A mismatch is noted and never raised, so that the ranks stay in step.
"""

from __future__ import annotations

import time
from dataclasses import dataclass
from functools import reduce
from typing import Any, Callable, Sequence

import torch

from ..events import is_there
from ..outcome import magnitude
from .world import World

_KEPT_FAULTS = 50
_LATENESS_SECONDS, _MIRRORED_LATENESS_SECONDS = 0.1, 0.5
_EXACT: dict[str, Callable[[Any], Any]] = {
    "SUM": lambda stacked: stacked.sum(0),
    "AVG": lambda stacked: stacked.mean(0),
    "MIN": lambda stacked: stacked.min(0)[0],
    "MAX": lambda stacked: stacked.max(0)[0],
    "PRODUCT": lambda stacked: stacked.prod(0),
    "BAND": lambda stacked: reduce(torch.bitwise_and, stacked.long()),
    "BOR": lambda stacked: reduce(torch.bitwise_or, stacked.long()),
    "BXOR": lambda stacked: reduce(torch.bitwise_xor, stacked.long()),
}


@dataclass(frozen=True)
class Case:
    """The type and shape of a tensor to check with."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def type(self) -> Any:
        return getattr(torch, self.dtype)

    def with_rows(self, rows: int) -> Case:
        return Case(self.dtype, (rows, *self.shape[1:]))

    def of_rank(self, rank: int, ranks: int, seed: int = 0) -> Any:
        """Returns that rank's input, which any rank can work out.

        Its numbers are never 0, differ by rank, and are small enough for their sum to fit the type.
        """
        random = torch.Generator().manual_seed(100_000 * seed + rank)
        if self.dtype == "bool":
            return torch.rand(self.shape, generator=random) < 0.5
        if self.type.is_floating_point:
            return (0.5 + torch.rand(self.shape, generator=random)).to(self.type)
        largest = max(min(torch.iinfo(self.type).max, 10_000) // (2 * ranks), 2)
        return torch.randint(1, largest + 1, self.shape, generator=random).to(self.type)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def reduced(inputs: Sequence[Any], op: str = "Sum") -> Any:
    """Returns the exact reduction of all ranks' inputs. `op` is in a framework's own spelling."""
    stacked = torch.stack([each.double() for each in inputs])
    return _EXACT[op.upper().replace("AVERAGE", "AVG")](stacked) if stacked.numel() else stacked[0]


def tolerance(dtype: Any, ranks: int) -> float:
    """Returns the relative error that a reduction may have.

    The inputs are positive, so each addition and scaling rounds by at most the type's epsilon.
    """
    return float((ranks + 2) * torch.finfo(dtype).eps) if dtype.is_floating_point else 0.0


class Comparisons:
    """One check's comparisons on one rank."""

    def __init__(self, world: World, operation: str) -> None:
        self._world, self._operation = world, operation
        self._compared = 0
        self._dtypes: list[str] = []
        self._lacking: list[str] = []
        self._faults: list[dict[str, Any]] = []

    def inputs(self, case: Case, seed: int = 0) -> list[Any]:
        """Returns every rank's input, on the CPU."""
        return [case.of_rank(rank, self._world.size, seed) for rank in range(self._world.size)]

    def mine(self, inputs: Sequence[Any]) -> Any:
        """Returns a copy of this rank's input, on its device."""
        return inputs[self._world.rank].clone().to(self._world.device)

    def compare(
        self,
        case: Case,
        observed: Any,
        expected: Any,
        rounded: bool = False,
        note: str = "",
        within: float = 0.0,
    ) -> None:
        """Notes a fault if a tensor differs from the exact one that is `expected`.

        A `rounded` result was worked out, not merely moved, and may differ by the tolerance. Any
        element may also be off by `within`.
        """
        what = f"{case} {note}".strip()
        form = (observed.dtype, tuple(observed.shape), observed.device.type)
        wanted = (case.type, tuple(expected.shape), self._world.device.type)
        if form != wanted:
            self.expect(what, form, wanted, "type, shape or device")
            return
        self._compared += 1
        observed, expected = observed.cpu().double().reshape(-1), expected.double().reshape(-1)
        allowed = expected.abs() * tolerance(case.type, self._world.size) * rounded + within
        if rounded and not case.type.is_floating_point:  # Integers are truncated after scaling.
            allowed = allowed + (expected != expected.round()) * 0.999
        differing = (~((observed - expected).abs() <= allowed)).nonzero(as_tuple=False)
        if len(differing):
            at = int(differing[0])
            ratios = observed / expected
            errors = (observed - expected).abs() / expected.abs().clamp(min=1)
            uniform = len(observed) > 1 and float(ratios.max() - ratios.min()) < 0.01 * abs(
                ratios[0]
            )
            self._faults.append(
                {
                    "case": what,
                    "dtype": case.dtype,
                    "kind": "values" if torch.isfinite(observed).all() else "NaN or infinity",
                    "where": f"{len(differing)} of {len(observed)} elements, the first at {at}",
                    "observed": f"{float(observed[at]):.7g}",
                    "expected": f"{float(expected[at]):.7g}",
                    "error": magnitude(float(errors[differing].max())),
                    "ratio": float(ratios.mean()) if uniform else None,
                }
            )

    def expect(self, what: str, observed: Any, expected: Any, kind: str) -> None:
        """Notes a fault if two values differ. For a tensor's elements, use `compare`."""
        self._compared += 1
        if observed != expected:
            values = {"observed": str(observed), "expected": str(expected)}
            self._faults.append({"case": what, "kind": kind, **values})

    def report(self) -> dict[str, Any]:
        return {
            "operation": self._operation,
            "compared": self._compared,
            "dtypes": self._dtypes,
            "lacking": list(dict.fromkeys(self._lacking)),
            "faults": self._faults[:_KEPT_FAULTS],
            "fault_count": len(self._faults),
        }


def compare_barrier(world: World, comparisons: Comparisons, wait: Callable[[], object]) -> None:
    """Notes a fault if a rank leaves the barrier `wait` before the first or the last has entered.

    A late rank makes a file before it enters, so the verdict rests on no clock.
    """
    for late in sorted({0, world.size - 1}):
        world.step(f"barrier, with rank {late} late")
        if not world.shares_files:
            _compare_departures(world, comparisons, wait, late)
            continue
        entered = world.scratch / f"entered-{late}"
        if world.rank == late:
            time.sleep(_LATENESS_SECONDS)
            entered.touch()
        wait()
        left = "after it" if is_there(entered) else "before it"
        comparisons.expect(f"leaving, with rank {late} late", left, "after it", "order")


def _compare_departures(
    world: World, comparisons: Comparisons, wait: Callable[[], object], late: int
) -> None:
    """Has the late rank look for one that has left, since a mirrored file may arrive after the
    barrier. That delay can hide a fault, but not make one up."""
    left = world.scratch / f"left-{late}"
    if world.rank == late:
        time.sleep(_MIRRORED_LATENESS_SECONDS)
    when = "before it" if world.rank == late and is_there(left) else "after it"
    wait()
    left.touch()
    comparisons.expect(f"leaving, with rank {late} late", when, "after it", "order")
