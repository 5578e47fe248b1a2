"""Writes a bisection's result.json and index.html."""

import json
import math
from dataclasses import asdict

from stackbisect.cache import write_atomically
from stackbisect.record.directory import RunDirectory
from stackbisect.report.bisection import Bisection, percent, read_bisection
from stackbisect.report.html import render
from stackbisect.search.model import Conclusion, MetricChange, Outcome


def write_bisection_files(run: RunDirectory) -> None:
    bisection = read_bisection(run)
    write_atomically(run.path / "result.json", json.dumps(_result(bisection), indent=2) + "\n")
    page = render("bisection.html.j2", run=bisection, percent=percent)
    write_atomically(run.path / "index.html", page)


def _result(run: Bisection) -> dict[str, object]:
    conclusion = run.conclusion or Conclusion(Outcome.INCONCLUSIVE, run.stopped)
    culprits = [
        {"commit": it.commit, "label": run.label(it.commit), "confidence": it.confidence}
        for it in conclusion.culprits
    ]
    symptom = run.symptom
    return {
        "schema": 1,
        "outcome": run.outcome,
        "culprits": culprits,
        "candidates": conclusion.candidates or [it.commit for it in conclusion.culprits],
        "lines": [],
        "builds": run.build_count,
        "runs": run.run_count,
        "finished": run.conclusion is not None,
        "reason": run.reason,
        "find": run.plan.find if run.plan else None,
        "source": run.plan.source if run.plan else None,
        "cell": run.environment.cell if run.environment else None,
        "runtime": run.environment.lock.runtime if run.environment else None,
        "probe": run.chosen.probe if run.chosen else None,
        "also_differ": run.chosen.also_differ if run.chosen else [],
        "symptom": {"commit": symptom.commit, **asdict(symptom.observation)} if symptom else None,
        "adjacent_failures": [asdict(failure) for failure in conclusion.adjacent_failures],
        "change": _change(conclusion.change) if conclusion.change else None,
        "fixups": [{**asdict(fixup), "revisions": labels} for fixup, labels in run.fixups.items()],
    }


def _change(change: MetricChange) -> dict[str, object]:
    """JSON has no infinity, which is the ratio to a metric of zero."""
    return {name: it if math.isfinite(it) else None for name, it in asdict(change).items()}
