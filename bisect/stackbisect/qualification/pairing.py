"""Finds the cell of a stored run that stands for a cell of today's matrix."""

from collections.abc import Mapping
from difflib import SequenceMatcher

from stackbisect.runtimes.lock import Lock
from stackbisect.runtimes.resolve import locked_versions, version_of

Axes = Mapping[str, str]
_AXIS_OF = {"python": "Python", "torch": "torch", "cuda": "CUDA"}
_MOST_CHANGES = 12


def counterpart(cell: str, axes: Axes, stored: Mapping[str, Axes]) -> str | None:
    """The cell of that ID, or else the nearest that has the same job: versions are what an
    upgrade changes, so they count least. A CPU cell never stands for a CUDA cell."""
    if cell in stored:
        return cell
    alike = [name for name, theirs in stored.items() if _has_cuda(theirs) == _has_cuda(axes)]
    return min(alike, key=lambda name: _distance(axes, stored[name]), default=None)


def versions_of(axes: Axes, lock: Lock | None) -> dict[str, str]:
    """The cell's axes, made exact by its lock, and then its other packages."""
    if lock is None:
        return dict(axes)
    exact = {_AXIS_OF[name]: version for name, version in locked_versions(lock).items()}
    if nccl := lock.nccl_commit or version_of("nccl", lock.conda.get("nccl", ())):
        exact["NCCL"] = nccl
    packages = {name: pin.partition("==")[2] or pin for name, pin in lock.pins.items()}
    return {**axes, "runtime": lock.runtime, **packages, **exact}


def changes_between(before: Axes, after: Axes) -> list[str]:
    changes = [
        f"{name} {before.get(name, 'none')} to {after.get(name, 'none')}"
        for name in {**after, **before}
        if before.get(name, "none") != after.get(name, "none")
    ]
    more = len(changes) - _MOST_CHANGES
    return [*changes[:_MOST_CHANGES], f"and {more} more"] if more > 1 else changes


def _has_cuda(axes: Axes) -> bool:
    return axes.get("CUDA", "none") != "none"


def _distance(ours: Axes, theirs: Axes) -> tuple[float, ...]:
    differing = [name for name in sorted({*ours, *theirs}) if ours.get(name) != theirs.get(name)]
    return (
        "controller" in differing,
        "GPU" in differing,
        sum(name.startswith("env.") for name in differing),
        len(differing),
        -sum(
            SequenceMatcher(None, ours.get(it, ""), theirs.get(it, "")).ratio() for it in differing
        ),
    )
