"""Runs the user's own program on ranks, and reports how the guilty rank ended."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any, Sequence

from ..outcome import Outcome
from ..plan import Context, Venue
from ..proof import prove
from .blame import ending, guilty_rank
from .hangs import describe_hang
from .supervisor import await_cause, describe_launcher, start

_SECONDS = 600


def run_program(program: Sequence[str], context: Context) -> dict[str, Any]:
    """Gives a `status` and an `output`, or else an `outcome`; and the `proof`."""
    launcher = context.users_venue().launcher
    venue = Venue(launcher, context.ranks)
    seconds = context.settings.timeout or _SECONDS
    with start(venue, context, program=program) as launch:

        def all_ended() -> bool:
            return launch.all_have(lambda rank: "ended" in rank.latest)

        def any_failed() -> bool:
            return any(rank.failed for rank in launch.ranks)

        outcome: Outcome | None = None
        if not launch.wait(
            lambda: all_ended() or any_failed() or launch.status is not None, seconds
        ):
            launch.take_stacks()
            outcome = describe_hang(launch.ranks, launch.size, f"still running after {seconds:g} s")
        elif any_failed():
            await_cause(launch)
        elif not all_ended():
            outcome = describe_launcher(launch, launcher)
        failed = [rank for rank in launch.ranks if rank.failed]
    proof = prove(venue, context, launch.ranks, launch.nccl_log)
    if outcome:
        return {"outcome": asdict(outcome), "proof": proof}
    status, output = ending(guilty_rank(failed) if failed else launch.ranks[0])
    return {"status": status, "output": output, "proof": proof}
