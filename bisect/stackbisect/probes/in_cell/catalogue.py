"""Every check by name, and their selection by name, family or glob."""

from __future__ import annotations

from dataclasses import replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Callable, Sequence

from .bandwidth import COLLECTIVES
from .judges.launchers import judge_frameworks, judge_launcher
from .judges.ledgers import judge_kernels, judge_ledgers
from .judges.point_to_point import ASKED, SENT, judge_matching
from .judges.training import judge_training
from .launch.launchers import LAUNCHERS
from .outcome import PASS, NotRunError, Outcome, on_ranks
from .plan import Check, Context, Job, Result, Venue
from .speed_checks import figure_check, speed_check

DEFAULT = "correctness"
Judge = Callable[[Sequence[Result], Context], Outcome]


def _simple(
    name: str,
    function: str,
    judge: Judge = judge_ledgers,
    venue: Callable[[Context], Venue] = Context.horovod_venue,
    **arguments: Any,
) -> Check:
    return Check(name, lambda context: [Job(venue(context), function, arguments)], judge)


def _training(family: str, through: str, venue: Callable[[Context], Venue]) -> list[Check]:
    trainings = [
        _simple(
            f"{family}/{it}", "training.train", judge_training, venue, through=through, variant=it
        )
        for it in ("average", "accumulation", "fp16", "predivide", "sparse")
    ]
    broadcasts = [
        _simple(
            f"{family}/broadcast-{name}", f"broadcasts.{function}", venue=venue, through=through
        )
        for name, function in (("parameters", "parameters"), ("optimizer", "optimizer_state"))
    ]
    return trainings + broadcasts


def _with_process_sets(context: Context) -> Venue:
    """They change Horovod's main loop, so the other checks do without."""
    venue = context.horovod_venue()
    return replace(venue, variables=(*venue.variables, ("HOROVOD_DYNAMIC_PROCESS_SETS", "1")))


def _on_one_gpu(context: Context) -> Venue:
    venue = context.horovod_venue()
    return replace(venue, ranks=1) if context.device == "gpu" else venue


def _point_to_point(backend: str) -> Check:
    def plan(context: Context) -> Sequence[Job]:
        arguments = {"backend": backend, "sent": SENT, "asked": ASKED}
        venue = context.torch_venue(backend)
        return [Job(venue, "point_to_point.exchange", arguments, needs_nccl=backend == "nccl")]

    return Check(f"p2p/{backend}", plan, judge_matching)


def _launcher(launcher: str) -> Check:
    name = f"launcher/{launcher}"

    def plan(context: Context) -> Sequence[Job]:
        facts = context.facts
        asked = name in context.named or context.settings.launcher == launcher
        in_a_job = facts.relay or "SLURM_JOB_ID" in facts.slurm
        if launcher == "srun" and facts.srun and not (asked or in_a_job):
            raise NotRunError(f"outside an allocation srun queues a job: ask for {name} by name")
        venue = context.venue(launcher, horovod=LAUNCHERS[launcher].starts_horovod(facts))
        arguments = {"with_torch": "gloo" in facts.backends, "installed": facts.frameworks}
        return [Job(venue, "launchers.places", arguments, needs_nccl=False, judges_exit=True)]

    return Check(name, plan, judge_launcher)


def _plan_frameworks(context: Context) -> Sequence[Job]:
    """Independent trainings under mpirun, with Horovod left for the framework to find."""
    venue = replace(context.venue("mpirun", horovod=False), alone="frameworks")
    if not context.facts.frameworks:
        raise NotRunError("Lightning is not installed")
    arguments = {"installed": context.facts.frameworks}
    return [Job(venue, "frameworks.choices", arguments, needs_nccl=False)]


_ALL = [
    _simple(
        "gradient-average",
        "training.train",
        judge_training,
        through="horovod",
        variant="one-weight",
    ),
    *_training("training", "horovod", Context.horovod_venue),
    *_training("ddp", "ddp", Context.torch_venue),
    *(
        _simple(f"allreduce/{op.lower()}", "allreduce.operation", op=op)
        for op in ("Sum", "Average", "Min", "Max", "Product")
    ),
    _simple("allreduce/adasum", "allreduce.adasum"),
    _simple("allreduce/prescale", "allreduce.scaled", parameter="prescale_factor"),
    _simple("allreduce/postscale", "allreduce.scaled", parameter="postscale_factor"),
    _simple("allreduce/empty", "allreduce.empty"),
    _simple("allreduce/grouped", "allreduce.grouped"),
    _simple("allreduce/fused", "allreduce.fused"),
    *(
        _simple(f"collective/{name}", f"collectives.{name}")
        for name in ("allgather", "broadcast", "alltoall", "reducescatter")
    ),
    _simple("collective/join", "coordination.join"),
    _simple("collective/barrier", "coordination.barrier"),
    _simple("collective/process-sets", "coordination.process_sets", venue=_with_process_sets),
    _simple("kernels/scale", "kernels.scale", judge_kernels, _on_one_gpu),
    *map(_point_to_point, ("gloo", "nccl", "mpi")),
    *map(_launcher, LAUNCHERS),
    Check("launcher/framework", _plan_frameworks, judge_frameworks),
    *map(speed_check, COLLECTIVES),
]
CHECKS = {check.name: check for check in _ALL}
FAMILIES = [DEFAULT, *dict.fromkeys(name.partition("/")[0] for name in CHECKS if "/" in name)]


def matches(pattern: str, name: str) -> bool:
    if pattern == DEFAULT:
        return name in CHECKS and not name.startswith("speed/")
    return fnmatchcase(name, pattern) or name.startswith(f"{pattern.rstrip('/')}/")


def select(patterns: Sequence[str]) -> list[Check]:
    """Each once, in the order asked for. Raises ValueError for a pattern that matches nothing."""
    chosen = {}
    for pattern in patterns:
        found = [check for name, check in CHECKS.items() if matches(pattern, name)]
        if not found and pattern.startswith("speed/") and pattern.count("/") > 1:
            found = [figure_check(pattern)]
        if not found:
            nearest = get_close_matches(pattern, [*FAMILIES, *CHECKS], n=1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else "--list names them."
            raise ValueError(f"There is no probe {pattern!r}. {hint}")
        chosen.update({check.name: check for check in found})
    return list(chosen.values())


def users_check(name: str, file: str, function: str) -> Check:
    """In a launch of its own, since it may leave the ranks in any state."""
    arguments = {"file": str(Path(file).resolve()), "function": function}

    def plan(context: Context) -> Sequence[Job]:
        venue = replace(context.users_venue(), variables=(), alone=name)
        return [Job(venue, "users.call", arguments, needs_nccl=False)]

    def judge(results: Sequence[Result], context: Context) -> Outcome:
        reports = results[0].reports
        metric = max((report["metric"] for report in reports if "metric" in report), default=None)
        ending = "returns" if metric is None else f"gives {metric:g}"
        summary = f"{function} {ending} {on_ranks(len(reports), context.device)}"
        return Outcome(PASS, reports[0].get("summary") or summary, metric=metric)

    return Check(name, plan, judge)
