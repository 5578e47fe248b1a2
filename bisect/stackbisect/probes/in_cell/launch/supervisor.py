"""Runs the jobs of one venue in lock-step, and launches again after one crashes or hangs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Iterator, Sequence

from ..judges.worlds import judge_worlds
from ..outcome import BROKEN, HANG, INFRA, LACKING, NOT_RUN, Outcome, listing
from ..plan import Context, Job, Result, Venue
from ..proof import prove
from .blame import describe_death, describe_rank, gave_up, guilty_rank, is_bystander
from .events import Rank, order
from .hangs import describe_hang
from .launch import Launch
from .launchers import LAUNCHERS

# On GPUs, the first use of a kernel may have the driver compile it for minutes.
_PATIENCE = {"cpu": 60.0, "gpu": 300.0}
_LEAST_PATIENCE_TO_START = 60.0
_MOST_HANGS = 3
_SHOWN_WARNINGS = 10
_SECONDS_FOR_THE_CAUSE, _SECONDS_FOR_THE_REST = 15, 2


def run_jobs(jobs: Sequence[Job], context: Context) -> Iterator[Result]:
    """In the order given, in which one that judges the exit is last."""
    waiting, hangs = list(jobs), 0
    while waiting and hangs < _MOST_HANGS:
        for result in _launch_once(tuple(waiting), context):
            del waiting[0]
            hangs += result.failure is not None and result.failure.verdict == HANG
            yield result
    for job in waiting:
        yield Result(job, failure=Outcome(NOT_RUN, f"{hangs} checks hung before this one"))


def start(venue: Venue, context: Context, **plan: Any) -> Launch:
    invocation = LAUNCHERS[venue.launcher].command(venue.ranks, context.facts)
    # The user's variables replace the suite's own choices, but not the values of a sweep.
    swept = {name: value for name, value in venue.variables if name in context.settings.sweeps}
    variables = {**dict(venue.variables), **context.settings.env, **swept}
    in_a_job = context.facts.relay or "SLURM_JOB_ID" in context.facts.slurm
    if venue.launcher == "srun" and context.device == "gpu" and not in_a_job:
        variables.setdefault("SLURM_GPUS", str(venue.ranks))
    plan = {**vars(venue), "device": context.device, "program": None, **plan}
    plan["hosts"] = _needs_hosting(venue, context, bool(plan["program"]))
    return Launch(context.work, invocation, plan, variables, context.echo)


def _needs_hosting(venue: Venue, context: Context, is_program: bool) -> str:
    """Whose ranks cannot find each other from what srun tells them."""
    facts = context.facts
    if not (venue.horovod or (is_program and facts.horovod)):
        return "torch" if is_program else ""
    by_itself = LAUNCHERS["srun"].starts_horovod(facts)
    return "horovod" if "Gloo" in facts.horovod_built and not by_itself else ""


def await_cause(launch: Launch) -> None:
    """The rank that began a failure may be the last to say so."""

    def over() -> bool:
        return launch.status is not None or launch.all_have(lambda it: "ended" in it.latest)

    def explained() -> bool:
        ended = [rank for rank in launch.ranks if "ended" in rank.latest]
        return any(rank.failed and not (is_bystander(rank) or gave_up(rank)) for rank in ended)

    launch.wait(lambda: over() or explained(), _SECONDS_FOR_THE_CAUSE)
    launch.wait(over, _SECONDS_FOR_THE_REST)


def describe_launcher(launch: Launch, name: str) -> Outcome:
    """For a launcher that left while no rank had failed."""
    launch.stop()
    outcome = describe_death(name, launch.status or 0, launch.output)
    if name == "srun" and not launch.ranks:
        last_line = launch.output.strip().rpartition("\n")[2]
        return Outcome(INFRA, f"srun started nothing: {last_line}", evidence=outcome.evidence)
    return outcome


def _launch_once(jobs: Sequence[Job], context: Context) -> Iterator[Result]:
    """Stops at the first job that fails. A failure to start is that of every job."""
    venue = jobs[0].venue
    patience = context.settings.timeout or _PATIENCE[context.device]
    tasks = [[job.function, job.arguments] for job in jobs]
    with start(venue, context, jobs=tasks) as launch:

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
                prove(venue, context, launch.ranks, launch.nccl_log),
                len({rank.latest["started"]["host"] for rank in launch.ranks}),
            )

        failure = _await(launch, venue, "ready", max(patience, _LEAST_PATIENCE_TO_START))
        failure = failure or judge_worlds(venue, [rank.latest for rank in launch.ranks])
        if failure:
            yield from (result(job, replace(failure, obstacle=BROKEN)) for job in jobs)
            return
        for number, job in enumerate(jobs):
            launch.give(order(number))
            failure = _await(launch, venue, "done", patience, number)
            if job.judges_exit and not failure:
                launch.give(order(number + 1))
                failure = _await(launch, venue, "ended", max(patience, _LEAST_PATIENCE_TO_START))
                failure = failure and replace(failure, summary=f"at exit, {failure.summary}")
            yield result(job, failure)
            if failure:
                return


def _await(
    launch: Launch, venue: Venue, event: str, patience: float, job: int = 0
) -> Outcome | None:
    """None once every rank has reported `event`, or else what went wrong."""

    def arrived(rank: Rank) -> bool:
        reported = rank.has_done(job) if event == "done" else event in rank.latest
        return reported and not rank.failed

    def lost() -> list[Rank]:
        gone = [it for it in launch.ranks if it.failed or "ended" in it.latest]
        return [rank for rank in gone if rank.failed or not arrived(rank)]

    in_time = launch.wait(
        lambda: launch.all_have(arrived) or bool(lost()) or launch.status is not None,
        patience,
        renewed=True,
    )
    if launch.all_have(arrived):
        return None
    if not in_time:
        launch.take_stacks()
        return describe_hang(launch.ranks, launch.size, f"no progress for {patience:g} s")
    await_cause(launch)
    failed = lost()
    launch.stop()
    if not failed:
        return describe_launcher(launch, venue.launcher)
    return describe_rank(guilty_rank(failed))
