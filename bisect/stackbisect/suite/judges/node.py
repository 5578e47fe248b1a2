"""Judges the `node` family. Its rates are for comparing nodes, so none of them is `slow` here."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable, Sequence

from ..outcome import PASS, Outcome, Table, on_ranks
from ..plan import Context, Result
from ..settings import write_size
from ..topology import bus_factor
from .comparisons import judge_comparisons


def judge_matmul(results: Sequence[Result], context: Context) -> Outcome:
    """Returns the products' verdict, and for a pass the rate of the slowest rank."""
    outcome = judge_comparisons(results, context)
    if outcome.verdict != PASS:
        return outcome
    rates = [it["flop"] / _undisturbed(it["seconds"]) for it in results[0].reports]
    rows = [[str(rank), f"{rate / 1e9:.4g}"] for rank, rate in enumerate(rates)]
    return replace(
        outcome,
        summary=f"{outcome.summary}; the slowest does {min(rates) / 1e9:.4g} Gflop/s",
        evidence=[Table("Each rank's rate", ("rank", "Gflop/s"), rows)],
        metric=min(rates),
        unit="flop/s",
    )


def judge_allreduce(results: Sequence[Result], context: Context) -> Outcome:
    reports = results[0].reports
    size, seconds = reports[0][0], _undisturbed(map(max, zip(*(it[1] for it in reports))))
    rate = size / seconds * bus_factor("allreduce", len(reports))
    summary = (
        f"allreduce of {write_size(size)} {on_ranks(len(reports), context.device)} has a bus "
        f"bandwidth of {rate / 1e9:.3g} GB/s"
    )
    return Outcome(PASS, summary, metric=rate, unit="B/s")


def _undisturbed(seconds: Iterable[float]) -> float:
    """Returns the lower quartile. Other work delays some samples, and bad hardware all of them."""
    ordered = sorted(seconds)
    return ordered[len(ordered) // 4]
