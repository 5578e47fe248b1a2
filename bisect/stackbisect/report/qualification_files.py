"""Writes a qualification's result.json and index.html, from its journal alone."""

from dataclasses import asdict

from stackbisect.qualification import wording
from stackbisect.qualification.classes import Entry
from stackbisect.qualification.events import Sample
from stackbisect.qualification.rows import Row
from stackbisect.qualification.samples import Side
from stackbisect.qualification.verdict import Covered, Group, Qualification, read_qualification
from stackbisect.record.directory import RunDirectory
from stackbisect.report.html import write_page
from stackbisect.report.qualification_view import QualificationView
from stackbisect.report.result_file import write_result
from stackbisect.report.time_spent import time_fields


def write_qualification_files(run: RunDirectory) -> None:
    write_qualification_reports(run, read_qualification(run.journal))


def write_qualification_reports(run: RunDirectory, found: Qualification) -> None:
    write_result(run.path, _document(found) | time_fields(run.journal), len(found.entries))
    view = QualificationView(found)
    write_page(run, "qualification.html.j2", len(found.entries), found=found, view=view)


def _document(found: Qualification) -> dict[str, object]:
    plan = found.plan
    return {
        "schema": 1,
        "job": "qualify",
        "outcome": found.outcome,
        "headline": wording.headline(found),
        "reasons": wording.reasons(found),
        "stopped": found.stopped,
        "project": plan.project,
        "source": plan.source,
        "matrix": plan.matrix,
        "candidate": asdict(plan.candidate),
        "baseline": asdict(plan.baseline),
        "policy": asdict(plan.rules),
        "counts": found.counts,
        "culprits": [asdict(culprit) for culprit in found.culprits],
        "groups": [_group(group) for group in found.groups],
        "covers": [_covered(covered) for covered in found.covers],
        "waivers": [
            {"reason": it.waiver.reason, "expires": it.waiver.expires}
            | {"state": it.state, "checks": it.checks}
            for it in found.waivers
        ],
        "cells": [_cell(row) for row in found.rows],
        "dropped": [asdict(dropped) for dropped in plan.dropped],
        "warnings": wording.warnings(found),
        "builds": found.builds,
        "runs": found.runs,
        **found.sharding.fields,
    }


def _group(group: Group) -> dict[str, object]:
    search = group.search
    bisection = search and {
        "cell": search.cell,
        **asdict(search.check),
        "directory": search.directory,
        "outcome": search.outcome,
        "headline": search.headline,
        "culprits": [asdict(culprit) for culprit in search.culprits],
        "lines": [asdict(line) for line in search.lines],
    }
    checks = [{"cell": it.case.cell, **asdict(it.case.check)} for it in group.entries]
    named = {"signature": group.signature, "summary": group.summary}
    return {**named, "checks": checks, "bisection": bisection}


def _covered(covered: Covered) -> dict[str, object]:
    lock = covered.lock
    return {
        "cell": covered.cell,
        "runtime": lock.runtime,
        "image": lock.image,
        "image_digest": lock.image_digest,
        "base_image": lock.base_image,
        "base_digest": lock.base_digest,
        "lock_sha256": covered.lock_sha256,
        "hardware": "; ".join(covered.hardware),
        "checks": covered.checks,
    }


def _cell(row: Row) -> dict[str, object]:
    return {
        "id": row.cell,
        "axes": row.scope.cell.axes,
        "baseline_cell": row.stored.counterpart if row.stored else None,
        "changes": row.changes,
        "checks": [_check(entry) for entry in row.entries],
    }


def _check(entry: Entry) -> dict[str, object]:
    case = entry.case
    return {
        "probe": case.check.probe,
        "device": case.check.device,
        "status": entry.status,
        "required": case.required,
        "blocks": entry.blocks,
        "flaky": entry.is_flaky,
        "reason": entry.reason,
        "waiver": "; ".join(waiver.reason for waiver in entry.waivers) or None,
        "candidate": _side(case.candidate, entry.sample),
        "baseline": _side(case.baseline, case.baseline.shown),
        "timing": asdict(case.timing) if case.timing else None,
    }


def _side(side: Side, shown: Sample) -> dict[str, object]:
    return {
        "verdict": shown.observation.verdict,
        "summary": shown.observation.summary,
        "signature": shown.observation.signature,
        "runs": side.runs,
        "failures": len(side.failures),
        "log": shown.log,
        "seconds": round(sum(sample.seconds for sample in side.samples), 3),
    }
