"""The `gradient-average` probe: are gradients averaged over the ranks?

One weight starts at 0 and is fitted to a target by SGD. Each rank has its own target, so ranks
that do not communicate drift apart; the targets' mean is 1, so the right weights have a formula.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from stackbisect.observation import Observation, Table, Verdict
from stackbisect.probes.base import Target, Traits
from stackbisect.probes.exit_status import judge_exit
from stackbisect.probes.ranks import DEFAULT_RANKS, run_on_ranks

_SCRIPT = Path(__file__).parent / "in_cell" / "train_one_weight.py"
_LEARNING_RATE = 0.1
_STEPS = 4
_TOLERANCE = 1e-4  # Far above float32's rounding over any number of ranks, far below any fault.

Weights = Sequence[float]


class GradientAverage:
    name = "gradient-average"
    traits = Traits(uses_gpus=True)

    def observe(self, target: Target) -> Observation:
        ranks = target.ranks or DEFAULT_RANKS
        if 0 < len(target.gpus) < ranks:
            reason = f"{ranks} ranks need {ranks} GPUs, and the cell has {len(target.gpus)} here"
            return Observation(Verdict.NOT_RUN, reason)
        plan = target.scratch / "plan.json"
        targets = [(2 * rank + 1) / ranks for rank in range(ranks)]
        settings = {"learning_rate": _LEARNING_RATE, "steps": _STEPS, "on_gpus": bool(target.gpus)}
        plan.write_text(json.dumps({"targets": targets, **settings}))
        completed = run_on_ranks(target, _SCRIPT, [str(plan)])
        if not completed.ok:
            return judge_exit("training", completed, Verdict.CRASH, target.usual)
        observation = _read_and_judge(target.scratch, ranks, "GPU" if target.gpus else "CPU")
        return replace(observation, command_line=completed.command_line)


def expected_weights(scale: float = 1.0) -> list[float]:
    """The weight after each step, when updates are `scale` times the averaged one."""
    return [1 - (1 - 2 * _LEARNING_RATE * scale) ** step for step in range(1, _STEPS + 1)]


def judge_weights(by_rank: Sequence[Weights], device: str) -> Observation:
    ranks = len(by_rank)
    evidence = (_table(by_rank, device),)
    if all(_close(weights, expected_weights()) for weights in by_rank):
        summary = f"gradients are averaged on {ranks} {device} rank{'s' * (ranks > 1)}"
        caveat = "On one rank a sum and an average are the same." if ranks == 1 else ""
        return Observation(Verdict.PASS, summary, evidence=evidence, caveat=caveat)
    finding, summary = _diagnose(by_rank)
    return Observation(Verdict.WRONG, summary, f"wrong: {finding}", evidence)


def _read_and_judge(scratch: Path, ranks: int, device: str) -> Observation:
    files = [scratch / f"rank-{rank}.json" for rank in range(ranks)]
    if missing := sum(not file.exists() for file in files):
        summary = f"{missing} of {ranks} ranks reported nothing: they did not form one job"
        return Observation(Verdict.WRONG, summary, "wrong: ranks missing")
    by_rank = [json.loads(file.read_text()) for file in files]
    if None in by_rank:
        return Observation(Verdict.NOT_RUN, "torch cannot use the GPUs that the cell was given")
    return judge_weights(by_rank, device)


def _diagnose(by_rank: Sequence[Weights]) -> tuple[str, str]:
    """The kind of fault, and a sentence on it."""
    ranks, weights = len(by_rank), by_rank[0]
    if not all(math.isfinite(weight) for each in by_rank for weight in each):
        return "not finite", f"weights become NaN or infinite on {ranks} ranks"
    if not all(_close(each, weights) for each in by_rank):
        return "ranks differ", f"the {ranks} ranks end with different weights: gradients not shared"
    if not any(weights):
        return "no updates", f"the weight never changes on {ranks} ranks"
    scale = weights[0] / expected_weights()[0]
    finding, summary = _describe_scale(scale, ranks)
    if _close(weights, expected_weights(scale)):
        return finding, summary
    frozen = _close(weights, [weights[0]] * _STEPS)
    later = "updates stop after the first" if frozen else "later updates go wrong"
    if _close([scale], [1]):
        return later, f"{later} on {ranks} ranks"
    return f"{finding}, and {later}", f"{summary}, and {later}"


def _describe_scale(scale: float, ranks: int) -> tuple[str, str]:
    if _close([scale], [ranks]):
        finding = "summed, not averaged"
        return finding, f"updates are {scale:.1f}x too large on {ranks} ranks: {finding}"
    if _close([scale * ranks], [1]):
        finding = "divided twice"
        return finding, f"updates are {1 / scale:.1f}x too small on {ranks} ranks: {finding}"
    finding = "updates too large" if scale > 1 else "updates too small"
    return finding, f"updates are {scale:.4g} times the right size on {ranks} ranks"


def _close(observed: Weights, expected: Weights) -> bool:
    pairs = zip(observed, expected, strict=True)
    return all(math.isclose(a, b, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE / 10) for a, b in pairs)


def _table(by_rank: Sequence[Weights], device: str) -> Table:
    rows = [("expected", expected_weights())]
    if all(each == by_rank[0] for each in by_rank):
        rows.append(("observed", list(by_rank[0])))
    else:
        rows += [(f"observed on rank {rank}", list(each)) for rank, each in enumerate(by_rank)]
    return Table(
        f"The weight after each step, on {device}s",
        ("", *(f"step {step}" for step in range(1, _STEPS + 1))),
        tuple((name, *(f"{weight:.6g}" for weight in weights)) for name, weights in rows),
    )
