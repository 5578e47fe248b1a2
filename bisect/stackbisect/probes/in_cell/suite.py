"""Runs checks: plans their jobs, shares launches between them, and judges what came back."""

from __future__ import annotations

import os
from collections import defaultdict
from dataclasses import replace
from typing import Callable, Sequence

from .launch.supervisor import run_jobs
from .outcome import BROKEN, FAILURES, NOT_RUN, PASS, NotRunError, Outcome, UnfitError, wrong
from .plan import BrokenStackError, Check, Context, Job, Result, Venue
from .proof import fallback


def run_checks(
    checks: Sequence[Check], context: Context, show: Callable[[str, Outcome], None]
) -> dict[str, Outcome]:
    """`show` gets each outcome as soon as it is known."""
    outcomes: dict[str, Outcome] = {}
    by_venue: dict[Venue, list[tuple[Check, Job]]] = defaultdict(list)
    expected: dict[str, int] = {}
    results: dict[str, list[Result]] = defaultdict(list)

    def conclude(check: Check, outcome: Outcome) -> None:
        outcomes[check.name] = outcome
        show(check.name, outcome)

    for check in checks:
        try:
            jobs = check.plan(context)
            for job in jobs:
                require_gpus(job.venue, context)
        except (NotRunError, BrokenStackError) as error:
            conclude(check, as_outcome(error))
            continue
        expected[check.name] = len(jobs)
        for job in jobs:
            by_venue[job.venue].append((check, job))
    for sharing in by_venue.values():
        sharing.sort(key=lambda pair: pair[1].judges_exit)
        for number, result in enumerate(run_jobs([job for _, job in sharing], context)):
            check = sharing[number][0]
            results[check.name].append(result)
            if len(results[check.name]) == expected[check.name]:
                conclude(check, _judge(check, results[check.name], context))
    return {check.name: _placed(check.name, outcomes) for check in checks}


def as_outcome(error: NotRunError | BrokenStackError) -> Outcome:
    if isinstance(error, BrokenStackError):
        return replace(error.outcome, obstacle=BROKEN)
    return Outcome(NOT_RUN, str(error), obstacle=error.obstacle)


def require_gpus(venue: Venue, context: Context) -> None:
    facts, ranks = context.facts, venue.ranks
    by_slurm = venue.launcher == context.settings.launcher == "srun"
    if context.device != "gpu" or (by_slurm and not facts.relay):
        return  # Slurm gives each rank its GPU, on whichever node.
    if facts.driver_error and not facts.gpus:
        summary = f"nvidia-smi fails: {facts.driver_error} (--device cpu checks without GPUs)"
        raise BrokenStackError(wrong("the driver does not work", summary))
    if not facts.host_gpus and not facts.gpus:
        raise UnfitError("this host has no GPU")
    if not facts.gpus:
        build = f"for CUDA {facts.torch_cuda}" if facts.torch_cuda else "without CUDA"
        summary = f"torch, built {build}, cannot use this host's GPUs with driver {facts.driver}"
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        summary += f" and CUDA_VISIBLE_DEVICES={visible}" if visible else ""
        raise BrokenStackError(wrong("torch sees no GPU", summary))
    gpus = len(facts.gpus) * (facts.nodes if by_slurm else 1)
    if gpus < ranks:
        raise UnfitError(f"{ranks} ranks need {ranks} GPUs, and there are {gpus} here")


def _judge(check: Check, results: Sequence[Result], context: Context) -> Outcome:
    ran = [result for result in results if not result.failure]
    for result in results:
        if result.failure and result.failure.verdict != NOT_RUN:
            return _of_job(result, result.failure)
    if not ran:
        assert results[0].failure
        return results[0].failure
    outcome = check.judge(results, context)
    for result in ran if outcome.verdict == PASS else ():
        fell_back = fallback(result, context)
        if fell_back:
            return _of_job(result, replace(fell_back, evidence=outcome.evidence))
    return replace(outcome, proof=ran[0].proof)


def _of_job(result: Result, outcome: Outcome) -> Outcome:
    summary = ": ".join(filter(None, [result.job.label, outcome.summary]))
    return replace(outcome, summary=summary, proof=result.proof)


def _placed(name: str, outcomes: dict[str, Outcome]) -> Outcome:
    """The same check through torch DDP shows whether a fault is in Horovod or below it."""
    outcome = outcomes[name]
    twin_name = "ddp/average" if name == "gradient-average" else name.replace("training/", "ddp/")
    twin = outcomes.get(twin_name)
    if twin is None or twin is outcome or outcome.verdict not in FAILURES:
        return outcome
    if twin.verdict == PASS:
        place = f"{twin_name} is right without Horovod, so the fault is in Horovod or its build."
    elif twin.signature == outcome.signature:
        place = f"{twin_name} fails alike without Horovod, so the fault is below Horovod."
    else:
        return outcome
    return replace(outcome, caveat=f"{outcome.caveat} {place}".strip())
