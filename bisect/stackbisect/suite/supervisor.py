"""Runs jobs, or the user's own program, on ranks.

Jobs that share a launch go in lock-step, and are launched again after one crashes or hangs.
"""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any, Callable, Iterator, Sequence

from .adapters.table import ADAPTERS
from .checks.launchers import judge_worlds
from .events import Rank, job_signal
from .facts import TORCH, Facts
from .launch.blame import (
    describe_crash,
    describe_hang,
    describe_rank,
    ending,
    gave_up,
    guilty_rank,
    is_bystander,
    timed_out,
)
from .launch.launch import Launch
from .launch.launchers import launcher_named
from .outcome import BROKEN, HANG, INFRA, LACKING, NOT_RUN, Outcome, listing
from .plan import Context, Job, LaunchConfig, Result
from .proof import prove

# On GPUs, the first use of a kernel may have the driver compile it for minutes.
_TIMEOUT = {"cpu": 60.0, "gpu": 300.0}
_LEAST_TIMEOUT_TO_START = 60.0
_PROGRAM_SECONDS = 600
_MOST_HANGS = 3
_SHOWN_WARNINGS = 10
_SECONDS_FOR_THE_CAUSE, _SECONDS_FOR_THE_REST = 15, 2


def run_jobs(jobs: Sequence[Job], context: Context) -> Iterator[Result]:
    """Runs jobs that share a launch configuration, and yields their results in the order given.

    A job that judges the exit must be last.
    """
    waiting, hangs = list(jobs), 0
    while waiting and hangs < _MOST_HANGS:
        for result in _launch_once(tuple(waiting), context):
            del waiting[0]
            hangs += result.failure is not None and result.failure.verdict == HANG
            yield result
    for job in waiting:
        yield Result(job, failure=Outcome(NOT_RUN, f"{hangs} checks hung before this one"))


def start(config: LaunchConfig, context: Context, **plan: Any) -> Launch:
    """Launches the ranks. `plan` adds to what each rank wrapper reads: `jobs`, or a `program`."""
    invocation = launcher_named(config.launcher).command(config.ranks, context.facts)
    # The user's variables replace the suite's own choices, but not the values of a sweep.
    swept = {name: value for name, value in config.variables if name in context.settings.sweeps}
    variables = {**dict(config.variables), **context.settings.env, **swept}
    if config.launcher == "srun" and context.device == "gpu" and not context.facts.in_allocation:
        variables.setdefault("SLURM_GPUS", str(config.ranks))
    plan = {**vars(config), "device": context.device, "program": None, **plan}
    is_program = bool(plan["program"])
    plan["needs_rendezvous"] = _needs_rendezvous(config, context.facts, is_program)
    return Launch(context.work, invocation, plan, variables, context.echo)


def _needs_rendezvous(config: LaunchConfig, facts: Facts, is_program: bool) -> bool:
    """Returns whether ranks that srun or agents start need the suite's help to find each other."""
    framework = config.framework
    joins_by_itself = TORCH != framework == launcher_named(config.launcher).framework(facts)
    return not joins_by_itself and ADAPTERS[framework].needs_rendezvous(facts, is_program)


def await_cause(launch: Launch) -> None:
    """Waits for the rank that caused a failure to end, since it may be the last to report."""

    def over() -> bool:
        return launch.status is not None or launch.all_have(lambda it: "ended" in it.latest)

    def explained() -> bool:
        ended = [rank for rank in launch.ranks if "ended" in rank.latest]
        return any(rank.failed and not (is_bystander(rank) or gave_up(rank)) for rank in ended)

    launch.wait(lambda: over() or explained(), _SECONDS_FOR_THE_CAUSE)
    launch.wait(over, _SECONDS_FOR_THE_REST)


def describe_timeout(launch: Launch, failed: Sequence[Rank]) -> Outcome | None:
    """Returns a hang if torch's own timeout is all that failed. Who timed out is only a victim."""
    if not (failed and timed_out(guilty_rank(failed))):
        return None
    launch.take_stacks()
    return describe_hang(launch.ranks, launch.size, "a collective timed out")


def describe_launcher(launch: Launch, name: str) -> Outcome:
    """Returns the outcome of a launcher that exited while no rank had failed."""
    launch.stop()
    outcome = describe_crash(name, launch.status or 0, launch.output)
    if name == "srun" and not launch.ranks:
        last_line = launch.output.strip().rpartition("\n")[2]
        return Outcome(INFRA, f"srun started nothing: {last_line}", evidence=outcome.evidence)
    return outcome


def _launch_once(jobs: Sequence[Job], context: Context) -> Iterator[Result]:
    """Launches the ranks and yields each job's result, up to the first job that fails.

    A failure to start is that of every job.
    """
    config = jobs[0].config
    timeout = context.settings.timeout or _TIMEOUT[context.device]
    tasks = [[job.function, job.arguments] for job in jobs]
    assumption = context.assumption if context.assumption and context.assumption.is_open else None
    with start(config, context, jobs=tasks, describes=bool(assumption)) as launch:

        def result(job: Job, failure: Outcome | None) -> Result:
            reports = [] if failure else [rank.latest["done"] for rank in launch.ranks]
            lacking = next((report["lacks"] for report in reports if "lacks" in report), None)
            warnings = [line for line in launch.nccl_log.splitlines() if " WARN " in line]
            if failure and warnings:
                said = listing("NCCL's warnings", warnings[-_SHOWN_WARNINGS:])
                failure = replace(failure, evidence=[*failure.evidence, said])
            return Result(
                job,
                [] if lacking else [report["report"] for report in reports],
                Outcome(NOT_RUN, lacking, obstacle=LACKING) if lacking else failure,
                prove(config, context, launch.ranks, launch.nccl_log),
                len({rank.latest["started"]["host"] for rank in launch.ranks}),
            )

        failure = _await(launch, config, "ready", max(timeout, _LEAST_TIMEOUT_TO_START))
        if assumption:
            assumption.settle(
                [] if failure else [it.latest["ready"]["facts"] for it in launch.ranks]
            )
        failure = failure or judge_worlds(config, [rank.latest for rank in launch.ranks])
        if failure:
            yield from (result(job, replace(failure, obstacle=BROKEN)) for job in jobs)
            return
        for number, job in enumerate(jobs):
            launch.send(job_signal(number))
            failure = _await(launch, config, "done", max(timeout, job.least_timeout), number)
            if job.judges_exit and not failure:
                launch.send(job_signal(number + 1))
                failure = _await(launch, config, "ended", max(timeout, _LEAST_TIMEOUT_TO_START))
                failure = failure and replace(failure, summary=f"at exit, {failure.summary}")
            yield result(job, failure)
            if failure:
                return


def _await(
    launch: Launch, config: LaunchConfig, event: str, timeout: float, job: int = 0
) -> Outcome | None:
    """Waits for every rank to report `event`. Returns what went wrong, or None if all did."""

    def arrived(rank: Rank) -> bool:
        reported = rank.has_done(job) if event == "done" else event in rank.latest
        return reported and not rank.failed

    def lost() -> list[Rank]:
        gone = [it for it in launch.ranks if it.failed or "ended" in it.latest]
        return [rank for rank in gone if rank.failed or not arrived(rank)]

    in_time = launch.wait(
        lambda: launch.all_have(arrived) or bool(lost()) or launch.status is not None,
        timeout,
        renewed=True,
    )
    if launch.all_have(arrived):
        return None
    if not in_time:
        launch.take_stacks()
        return describe_hang(launch.ranks, launch.size, f"no progress for {timeout:g} s")
    await_cause(launch)
    failed = lost()
    hang = describe_timeout(launch, failed)
    launch.stop()
    if not failed:
        return describe_launcher(launch, config.launcher)
    return hang or describe_rank(guilty_rank(failed))


def run_program(
    config: LaunchConfig, program: Sequence[str], context: Context, is_done: Callable[[], bool]
) -> dict[str, Any]:
    """Runs the user's program on each rank, and returns the result as JSON.

    That has the `proof`, and either the deciding rank's `status` and `output` or an `outcome`.
    Once `is_done`, the ranks are ended as if they had passed.
    """
    seconds = context.settings.timeout or _PROGRAM_SECONDS
    with start(config, context, program=program) as launch:

        def all_ended() -> bool:
            return launch.all_have(lambda rank: "ended" in rank.latest)

        def any_failed() -> bool:
            return any(rank.failed for rank in launch.ranks)

        outcome: Outcome | None = None
        if not launch.wait(
            lambda: is_done() or all_ended() or any_failed() or launch.status is not None, seconds
        ):
            launch.take_stacks()
            outcome = describe_hang(launch.ranks, launch.size, f"still running after {seconds:g} s")
        elif any_failed():
            await_cause(launch)
            outcome = describe_timeout(launch, [rank for rank in launch.ranks if rank.failed])
        elif not (all_ended() or is_done()):
            outcome = describe_launcher(launch, config.launcher)
        failed = [rank for rank in launch.ranks if rank.failed]
    proof = prove(config, context, launch.ranks, launch.nccl_log)
    if outcome:
        return {"outcome": asdict(outcome), "proof": proof}
    if not failed and is_done():
        return {"status": 0, "output": "", "proof": proof}
    status, output = ending(guilty_rank(failed) if failed else launch.ranks[0])
    return {"status": status, "output": output, "proof": proof}
