"""What a check found, and the errors that keep one from running.

The fields of `Outcome` are those of the host's `Observation`.
"""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass, field
from typing import Iterable, Mapping, Sequence

PASS, WRONG, CRASH, HANG, SLOW = "pass", "wrong", "crash", "hang", "slow"
INFRA, NOT_RUN = "infra", "not-run"
NOT_FINITE = sys.float_info.max
FAILURES = (WRONG, CRASH, HANG, SLOW)
LACKING, BROKEN = "lacking", "broken"


class NotRunError(Exception):
    """The stack lacks what a check needs. The message says what."""

    obstacle = LACKING


class PrerequisiteError(NotRunError):
    """The GPUs or the stack itself are missing. Unlike a missing feature, that leaves a gap."""

    obstacle = ""


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Extent:
    """How large a failure is: the `parts` that are wrong, and measured `sizes`."""

    parts: Mapping[str, int] = field(default_factory=dict)
    sizes: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    """A check's verdict with its evidence. Two failures with one `signature` are the same."""

    verdict: str
    summary: str
    signature: str = ""
    evidence: Sequence[Table] = ()
    caveat: str = ""
    metric: float | None = None
    proof: Mapping[str, str] = field(default_factory=dict)
    obstacle: str = ""
    extent: Extent | None = None
    unit: str = ""


class BrokenStackError(Exception):
    """Something that a check needs is installed and fails. That failure is the check's outcome."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def magnitude(value: float) -> float:
    """Returns the absolute value, for an `Extent`.

    NaN and infinity, which JSON lacks, become `NOT_FINITE`.
    """
    return abs(value) if math.isfinite(value) else NOT_FINITE


def wrong(finding: str, summary: str, *evidence: Table) -> Outcome:
    """Returns a `wrong` outcome. `finding` is the kind of fault, the same in every run."""
    return Outcome(WRONG, summary, f"{WRONG}: {finding}", evidence)


def listing(title: str, lines: Iterable[str]) -> Table:
    """Returns a table of one column."""
    return Table(title, ("",), [(line[:300],) for line in lines])


def on_ranks(ranks: int, device: str = "") -> str:
    kind = f"{device.upper()} " if device else ""
    return f"on {ranks} {kind}rank{'s' * (ranks != 1)}"


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) != 1)} {', '.join(map(str, ranks))}"
