"""Among ranks that fail together, finds the one that began it, and words how it ended."""

from __future__ import annotations

import re
import signal
from typing import Sequence

from ..masking import masked
from ..outcome import CRASH, WRONG, Outcome, Table, listing
from .events import Rank

# What the other ranks say when one of them is gone.
_COLLATERAL = re.compile(
    r"Horovod has been shut down|Connection (closed|reset) by peer|Broken pipe|Socket closed"
    r"|remote process exit|ncclRemoteError"
)
_EXCEPTION = re.compile(r"^(?:\w+\.)*\w*(?:Error|Exception)\b.*", re.MULTILINE)
_SHOWN_LINES = 25
_UNTESTABLE = 125


def is_bystander(rank: Rank) -> bool:
    if "raised" in rank.latest:
        return bool(_COLLATERAL.search(rank.latest["raised"]["message"]))
    ended = rank.latest.get("ended", {})
    # Gloo aborts on a lost peer.
    return ended.get("status") == -signal.SIGABRT and bool(_COLLATERAL.search(ended["output"]))


def gave_up(rank: Rank) -> bool:
    """Its program says that it cannot test, which must not hide another rank's failure."""
    return ending(rank)[0] == _UNTESTABLE


def guilty_rank(ranks: Sequence[Rank]) -> Rank:
    """The first to fail of its own accord; among those that fail alike, the lowest."""
    pool = [rank for rank in ranks if not is_bystander(rank)] or ranks
    pool = [rank for rank in pool if not gave_up(rank)] or pool
    first = min(pool, key=lambda rank: (rank.latest.get("raised") or rank.latest["ended"])["time"])
    return next(rank for rank in pool if _manner(rank) == _manner(first))


def ending(rank: Rank) -> tuple[int, str]:
    """Its status and output. An exception counts before whatever happened on the way out."""
    ended = rank.latest.get("ended", {})
    return (rank.latest.get("raised") or ended)["status"], ended.get("output", "")


def describe_rank(rank: Rank) -> Outcome:
    """For a rank that raised an exception or is gone."""
    status, output = ending(rank)
    step = rank.latest.get("step", {}).get("what")
    subject, during = f"rank {rank.number}", f" in {step}" if step else ""
    raised = rank.latest.get("raised")
    if not raised:
        return describe_death(subject, status, output, during)
    error = f"{raised['kind']}: {raised['message']}".strip(": ").splitlines()[0][:300]
    verdict = WRONG if raised["kind"] == "AssertionError" else CRASH
    summary = f"{subject} fails{during}: {error}"
    return Outcome(verdict, summary, f"{verdict}: {_steady(error)}", _last_lines(subject, output))


def describe_death(subject: str, status: int, output: str, during: str = "") -> Outcome:
    how = f"exits with {status}" if status else "exits without reporting"
    if status < 0:
        how = f"is killed by {_signal_name(-status)}"
    output = masked(output)
    errors = _EXCEPTION.findall(output) if status > 0 else []
    cause = f": {errors[-1][:300]}" if errors else ""
    summary, signature = f"{subject} {how}{during}{cause}", f"{CRASH}: {how}{_steady(cause)}"
    return Outcome(CRASH, summary, signature, _last_lines(subject, output))


def _manner(rank: Rank) -> tuple[str, int]:
    return rank.latest.get("raised", {}).get("kind", ""), ending(rank)[0]


def _signal_name(number: int) -> str:
    return next((it.name for it in signal.Signals if it == number), f"signal {number}")


def _steady(text: str) -> str:
    """Horovod numbers its tensors, so their names depend on which checks came before."""
    return re.sub(r"\b(0x[0-9a-f]+|\d+(\.\d+)?(e[+-]?\d+)?)\b", "N", text)


def _last_lines(subject: str, output: str) -> Sequence[Table]:
    lines = output.strip().splitlines()[-_SHOWN_LINES:]
    return [listing(f"The output of {subject}", lines)] if lines else []
