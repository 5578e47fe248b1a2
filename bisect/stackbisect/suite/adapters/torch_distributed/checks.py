"""The checks of torch.distributed by name: DDP, how each back end matches messages, and the `torch`
family of collectives and sharded training.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, Callable, Sequence

from ...facts import TORCH
from ...judges.comparisons import judge_comparisons
from ...judges.node import judge_allreduce, judge_matmul
from ...judges.training import judge_reports
from ...outcome import PASS, Outcome, Table, on_ranks, wrong
from ...plan import Check, Configure, Context, Job, Judge, LaunchConfig, Result, on_the_edge
from ..training import training_family

ConfigureBackend = Callable[[Context, str], LaunchConfig]
_REDUCE_OPS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM")
_COLLECTIVES = {
    "reduce": "reduce",
    "reducescatter": "reduce_scatter",
    "reducescatter-single": "reduce_scatter_single",
    "broadcast": "broadcast",
    "allgather": "all_gather",
    "allgather-single": "all_gather_single",
    "gather": "gather",
    "scatter": "scatter",
    "alltoall": "all_to_all",
    "alltoall-single": "all_to_all_single",
}
_LAYOUTS = ("empty", "scalar", "transposed", "strided")
_SECONDS_TO_COMPILE = 600.0
_BANDWIDTH_BYTES = {"cpu": 4 << 20, "gpu": 256 << 20}


def training(configure: Configure) -> list[Check]:
    return training_family("ddp", configure, "adapters.torch_distributed.training")


def communication(configure: ConfigureBackend) -> list[Check]:
    return [
        _point_to_point("gloo", configure),
        _point_to_point("nccl", configure),
        _point_to_point("mpi", configure),
    ]


def torch_family(configure: Configure) -> list[Check]:
    """Returns the checks named `torch/...`, and their edge cases."""

    def check(
        name: str,
        function: str,
        judge: Judge = judge_comparisons,
        least_timeout: float = 0.0,
        **arguments: Any,
    ) -> Check:
        def plan(context: Context) -> Sequence[Job]:
            config = _as_for_training(configure(context), context)
            path = f"adapters.torch_distributed.{function}"
            return [Job(config, path, arguments, least_timeout=least_timeout)]

        return Check(name, plan, judge)

    def trains(name: str, function: str, means: str, **arguments: Any) -> Check:
        return check(name, function, partial(_judge_updates, means=means), **arguments)

    def of_op(op: str) -> Check:
        name = f"torch/allreduce-{op.lower().replace('_', '-')}"
        return check(name, "collectives.check", collective="all_reduce", op=op)

    ddp, fsdp = "training.train_layers", "sharding.fsdp"
    return [
        *map(of_op, _REDUCE_OPS),
        *(
            check(f"torch/{name}", "collectives.check", collective=collective)
            for name, collective in _COLLECTIVES.items()
        ),
        check("torch/barrier", "coordination.barrier"),
        check("torch/objects", "coordination.objects"),
        check("torch/send-recv", "coordination.ring"),
        check("torch/subgroups", "coordination.subgroups"),
        check("torch/async", "coordination.asynchronous"),
        trains("torch/ddp-bf16", ddp, "DDP in bf16", variant="bf16"),
        trains("torch/ddp-clipping", ddp, "DDP and clipping", variant="clipping"),
        trains("torch/fsdp", fsdp, "FSDP2", variant="average"),
        trains("torch/fsdp-bf16", fsdp, "FSDP2 in bf16", variant="bf16"),
        trains("torch/fsdp-accumulation", fsdp, "FSDP2 and accumulation", variant="accumulation"),
        trains("torch/fsdp-clipping", fsdp, "FSDP2 and clipping", variant="clipping"),
        check("torch/dtensor", "sharding.dtensor"),
        trains("torch/tensor-parallel", "sharding.tensor_parallel", "tensor parallelism"),
        check("torch/checkpoint", "checkpoints.resume", on_fewer_ranks=False),
        check("torch/checkpoint-reshard", "checkpoints.resume", on_fewer_ranks=True),
        trains(
            "torch/compile", "compiling.train", "torch.compile", least_timeout=_SECONDS_TO_COMPILE
        ),
        on_the_edge(check("edge/torch-reducescatter-ops", "collectives.scatter_ops")),
        *(
            on_the_edge(check(f"edge/torch-{it}", "collectives.unusual", layout=it))
            for it in _LAYOUTS
        ),
    ]


def node_family(configure: Configure) -> list[Check]:
    """Returns the checks that measure a node, which share the launch of the `torch` family."""

    def job(context: Context, function: str, needs_nccl: bool, **arguments: Any) -> Sequence[Job]:
        config = _as_for_training(configure(context), context)
        return [Job(config, f"adapters.torch_distributed.node.{function}", arguments, needs_nccl)]

    def allreduce(context: Context) -> Sequence[Job]:
        size = max(context.settings.sizes or [_BANDWIDTH_BYTES[context.device]])
        return job(context, "allreduce", True, size=size)

    return [
        Check("node/matmul", lambda context: job(context, "matmul", False), judge_matmul),
        Check("node/allreduce", allreduce, judge_allreduce),
    ]


def _as_for_training(config: LaunchConfig, context: Context) -> LaunchConfig:
    """Returns a launch of the family's own, whose default group has the device's back end.

    Device meshes and checkpoints use that group. What is compiled is kept in the run's directory,
    so that no other stack's code stands in for it.
    """
    variables = (
        ("TORCHINDUCTOR_CACHE_DIR", str(context.work / "compiled")),
        ("TORCHINDUCTOR_COMPILE_THREADS", "1"),
    )
    backend = "nccl" if context.device == "gpu" else "gloo"
    return replace(config, backend=backend, variables=variables, alone=TORCH)


def _judge_updates(results: Sequence[Result], context: Context, means: str) -> Outcome:
    (result,) = results
    outcome = judge_reports(result.reports, context.device)
    where = on_ranks(len(result.reports), context.device)
    said = f"updates {where} are a single process's" if outcome.verdict == PASS else outcome.summary
    return replace(outcome, summary=f"with {means}, {said}")


def _point_to_point(backend: str, configure: ConfigureBackend) -> Check:
    def plan(context: Context) -> Sequence[Job]:
        function = "adapters.torch_distributed.point_to_point.exchange"
        arguments = {"backend": backend, "sent": _SENT, "asked": _ASKED}
        return [Job(configure(context, backend), function, arguments, needs_nccl=backend == "nccl")]

    return Check(f"p2p/{backend}", plan, _judge_matching)


_SENT, _ASKED = (8, 1, 3), (1, 3, 8)
_ANSWERS = {"by tag": [200 + tag for tag in _ASKED], "by order": [200 + tag for tag in _SENT]}
_DOCUMENTED = {"gloo": "by tag", "mpi": "by tag", "nccl": "by order"}


def _judge_matching(results: Sequence[Result], context: Context) -> Outcome:
    """Judges whether the back end matches sends with receives as its documentation says."""
    (result,) = results
    backend = result.job.arguments["backend"]
    documented = _DOCUMENTED[backend]
    reports = [report for report in result.reports if report]  # An odd rank out has no partner.
    got = next((it["tagged"] for it in reports if it["tagged"] != _ANSWERS[documented]), None)
    got = got or _ANSWERS[documented]
    rows = [["sent with that tag", *map(str, _ANSWERS["by tag"])], ["received", *_numbers(got)]]
    title = f"Sent with tags {', '.join(map(str, _SENT))}, in that order"
    table = Table(title, ["", *(f"receive for tag {tag}" for tag in _ASKED)], rows)
    first = f"a receive for tag {_ASKED[0]} got {got[0]:g}"
    if got != _ANSWERS[documented]:
        way = next((way for way, answer in _ANSWERS.items() if got == answer), "neither way")
        summary = f"{backend} matches messages {way}, and is meant to {documented}: {first}"
        return wrong(f"matches {way}", f"{summary}, not {_ANSWERS[documented][0]}", table)
    for report in reports:
        if report["same tag"] != [0, 1, 2]:
            order = ", ".join(_numbers(report["same tag"]))
            summary = f"on {backend}, messages 0, 1 and 2 with one tag arrive as {order}"
            return wrong("out of order", summary, table)
    if documented == "by tag":
        return Outcome(PASS, f"{backend} matches messages by tag, in order", evidence=[table])
    summary = (
        f"known difference: {backend} ignores tags and matches by order, so {first}, not "
        f"{_ANSWERS['by tag'][0]}"
    )
    caveat = "This is documented, and no regression. Code that relies on tags needs Gloo or MPI."
    return Outcome(PASS, summary, evidence=[table], caveat=caveat)


def _numbers(values: Sequence[float]) -> list[str]:
    return [f"{value:g}" for value in values]
