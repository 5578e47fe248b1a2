"""Writes a matrix run's result.json and index.html."""

import json
from dataclasses import asdict

from stackbisect.cache import write_atomically
from stackbisect.record.directory import RunDirectory
from stackbisect.record.events import RunStarted
from stackbisect.report.html import render
from stackbisect.report.matrix_result import Entry, MatrixResult, Row
from stackbisect.runtimes.resolve import locked_versions


def write_matrix_reports(run: RunDirectory, result: MatrixResult) -> None:
    write_atomically(run.path / "result.json", json.dumps(_document(result), indent=1) + "\n")
    started = run.journal.read(RunStarted)[0]
    page = render("matrix.html.j2", result=result, started=started, versions_in=locked_versions)
    write_atomically(run.path / "index.html", page)


def _document(result: MatrixResult) -> dict[str, object]:
    plan = result.plan
    return {
        "schema": 1,
        "job": "matrix",
        "outcome": result.outcome,
        "stopped": result.stopped,
        "project": plan.project,
        "source": plan.source,
        "revision": {"commit": plan.commit, "label": plan.label},
        "matrix": plan.matrix,
        "cells": [_cell(row) for row in result.rows],
        "dropped": [asdict(dropped) for dropped in plan.dropped],
        "warnings": plan.warnings,
        "builds": result.builds,
        "runs": result.runs,
    }


def _cell(row: Row) -> dict[str, object]:
    return {
        "id": row.cell,
        "runtime": row.environment.lock.runtime if row.environment else None,
        "fixups": [fixup.name for build in row.builds for fixup in build.fixups],
        "checks": [_check(entry) for entry in row.entries.values()],
    }


def _check(entry: Entry) -> dict[str, object]:
    return {
        "probe": entry.check.probe,
        "device": entry.check.device,
        "verdict": entry.verdict,
        "summary": entry.observation.summary,
        "expected_failure": entry.expected,
        "unexpected": entry.is_unexpected_failure or entry.is_unexpected_pass,
        "log": entry.log,
    }
