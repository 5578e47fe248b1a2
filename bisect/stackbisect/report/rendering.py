"""Writes the reports of any run from its journal alone, whether or not the run finished."""

from collections.abc import Callable

from stackbisect.errors import UsageError
from stackbisect.record.directory import RunDirectory
from stackbisect.record.events import RunStarted
from stackbisect.report.axis import write_axis_files
from stackbisect.report.bisection_files import write_bisection_files
from stackbisect.report.inquiry import write_inquiry_files
from stackbisect.report.matrix import write_matrix_files
from stackbisect.report.probe_files import write_probe_files
from stackbisect.report.qualification_files import write_qualification_files

_WRITERS: dict[str, Callable[[RunDirectory], None]] = {
    "axis": write_axis_files,
    "bisect": write_bisection_files,
    "compare": write_inquiry_files,
    "matrix": write_matrix_files,
    "probe": write_probe_files,
    "qualify": write_qualification_files,
    "report": write_probe_files,
    "triage": write_inquiry_files,
}


def render(run: RunDirectory) -> None:
    """Writes index.html and result.json."""
    started = run.journal.read(RunStarted)
    if not started:
        raise UsageError(
            f"The journal in {run.path} does not say which job it is of.",
            "The run ended before it began: start it again.",
        )
    if (write := _WRITERS.get(started[0].job)) is None:
        raise UsageError(
            f"{run.path} is a run of {started[0].job!r}, which has no report in this version.",
            f"Its output is in {run.path / 'logs'}.",
        )
    write(run)
