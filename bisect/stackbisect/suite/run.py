"""Runs checks: plans their jobs, shares launches between them, and judges what came back."""

from __future__ import annotations

import os
from collections import defaultdict
from dataclasses import replace
from typing import Any, Callable, Sequence

from .catalogue import NOT_INSTALLED
from .checks.users import users_config
from .facts import TORCH, Facts
from .launch.launchers import AGENT
from .outcome import (
    BROKEN,
    FAILURES,
    NOT_RUN,
    PASS,
    BrokenStackError,
    NotRunError,
    Outcome,
    PrerequisiteError,
    wrong,
)
from .plan import Check, Context, Job, LaunchConfig, Result
from .proof import fallback
from .supervisor import run_jobs, run_program

_ERRORS_OF_TOO_FEW_GPUS = ("Duplicate GPU detected", "invalid device ordinal")  # NCCL's, CUDA's.
Show = Callable[[Sequence[str], Outcome], None]


def run_checks(checks: Sequence[Check], context: Context, show: Show) -> dict[str, Outcome]:
    """Runs the checks, and returns their outcomes by name.

    `show` gets each outcome once it is known, with the checks that have it: one, or all those of a
    framework that is not installed. Raises WrongAssumptionError before any job has run.
    """
    outcomes: dict[str, Outcome] = {}
    by_config: dict[LaunchConfig, list[tuple[Check, Job]]] = defaultdict(list)
    expected: dict[str, int] = {}
    results: dict[str, list[Result]] = defaultdict(list)

    def conclude(check: Check, outcome: Outcome) -> None:
        outcomes[check.name] = outcome
        if outcome.summary not in NOT_INSTALLED:
            show([check.name], outcome)

    for check in checks:
        try:
            jobs = check.plan(context)
            for job in jobs:
                require_gpus(job.config, context)
        except (NotRunError, BrokenStackError) as error:
            conclude(check, as_outcome(error))
            continue
        expected[check.name] = len(jobs)
        for job in jobs:
            by_config[job.config].append((check, job))
    _show_not_installed(outcomes, show)
    for sharing in by_config.values():
        sharing.sort(key=lambda pair: pair[1].judges_exit)
        for number, result in enumerate(run_jobs([job for _, job in sharing], context)):
            check = sharing[number][0]
            results[check.name].append(result)
            if len(results[check.name]) == expected[check.name]:
                conclude(check, _judge(check, results[check.name], context))
    return {check.name: _compared_with_control(check, outcomes) for check in checks}


def _show_not_installed(outcomes: dict[str, Outcome], show: Show) -> None:
    for reason in NOT_INSTALLED:
        names = [name for name, outcome in outcomes.items() if outcome.summary == reason]
        if names:
            show(names, outcomes[names[0]])


def run_users_program(
    program: Sequence[str],
    context: Context,
    config: LaunchConfig | None = None,
    is_done: Callable[[], bool] = bool,
) -> dict[str, Any]:
    """Runs the user's program on each rank, and returns the result as JSON.

    Raises PrerequisiteError if its ranks are more than the GPUs that they use.
    """
    config = config or users_config(context)
    require_gpus(config, context)
    result = run_program(config, program, context, is_done)
    # A run that is meant for CPUs may still see the host's GPUs, and take them.
    took_gpus = any(error in result.get("output", "") for error in _ERRORS_OF_TOO_FEW_GPUS)
    if took_gpus and result["status"] and context.facts.gpus:
        require_gpus(config, replace(context, device="gpu"))
    return result


def as_outcome(error: NotRunError | BrokenStackError) -> Outcome:
    if isinstance(error, BrokenStackError):
        return replace(error.outcome, obstacle=BROKEN)
    return Outcome(NOT_RUN, str(error), obstacle=error.obstacle)


def require_gpus(config: LaunchConfig, context: Context) -> None:
    """Raises if a launch on GPUs cannot have one for each rank."""
    facts, ranks = context.facts, config.ranks
    by_slurm = config.launcher == context.settings.launcher == "srun"
    if context.device != "gpu" or (by_slurm and not facts.relay):
        return  # Slurm gives each rank its GPU, on whichever node.
    if facts.driver_error and not facts.gpus:
        summary = f"nvidia-smi fails: {facts.driver_error} (--device cpu checks without GPUs)"
        raise BrokenStackError(wrong("the driver does not work", summary))
    if not facts.host_gpus and not facts.gpus:
        raise PrerequisiteError("this host has no GPU")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if not facts.gpus and _cannot_count(facts, visible):
        raise PrerequisiteError("torch 1.13 counts no GPU that CUDA_VISIBLE_DEVICES names by UUID")
    if not facts.gpus:
        build = f"for CUDA {facts.torch_cuda}" if facts.torch_cuda else "without CUDA"
        summary = f"torch, built {build}, cannot use this host's GPUs with driver {facts.driver}"
        summary += f" and CUDA_VISIBLE_DEVICES={visible}" if visible else ""
        if facts.unreached_driver:
            summary += f": add {facts.unreached_driver} to LD_LIBRARY_PATH"
        raise BrokenStackError(wrong("torch sees no GPU", summary))
    gpus = len(facts.gpus) * (facts.nodes if by_slurm or config.launcher == AGENT else 1)
    if gpus < ranks:
        raise PrerequisiteError(f"{ranks} ranks need {ranks} GPUs, and there are {gpus} here")


def _cannot_count(facts: Facts, visible: str) -> bool:
    """Returns whether the GPUs are named in a way that this torch does not read."""
    is_affected = facts.torch_cuda and facts.build(TORCH).version.startswith("1.13.")
    return bool(is_affected) and visible.startswith(("GPU-", "MIG-"))


def _judge(check: Check, results: Sequence[Result], context: Context) -> Outcome:
    """Returns a check's outcome: a job's failure, or else its judge's verdict.

    A pass becomes a failure if the ranks fell back from NCCL.
    """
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


def _compared_with_control(check: Check, outcomes: dict[str, Outcome]) -> Outcome:
    """Returns the check's outcome. If it failed and its control ran too, a caveat says whether the
    fault is in the framework or below it."""
    outcome = outcomes[check.name]
    if not (check.control and check.control.check in outcomes and outcome.verdict in FAILURES):
        return outcome
    name, framework = check.control.check, check.control.without
    if outcomes[name].verdict == PASS:
        place = f"{name} is right without {framework}, so the fault is in {framework} or its build."
    elif outcomes[name].signature == outcome.signature:
        place = f"{name} fails alike without {framework}, so the fault is below {framework}."
    else:
        return outcome
    return replace(outcome, caveat=f"{outcome.caveat} {place}".strip())
