"""Writes the reports of any stored run again from its journal, whether or not the run finished."""

from pathlib import Path

from stackbisect.journal.directory import (
    RunDirectory,
    check_apart,
    copy_run,
    holds_run,
    open_run,
    saved_run,
)
from stackbisect.journal.events.trials import RunStarted
from stackbisect.journal.secrets import mask_report
from stackbisect.model.errors import UsageError
from stackbisect.model.progress import Progress
from stackbisect.report.result import PAGE, RESULT, Result
from stackbisect.report.writer import ReportBuilder, write_report
from stackbisect.workflows.bisect import view as bisect
from stackbisect.workflows.environment import view as environment
from stackbisect.workflows.job_logs import result as job_logs
from stackbisect.workflows.matrix import view as matrix
from stackbisect.workflows.nodes import view as nodes
from stackbisect.workflows.probe import view as probe
from stackbisect.workflows.qualify import view as qualify

# By the name of the workflow in a journal's first event.
REPORT_BUILDERS: dict[str, ReportBuilder] = {
    "axis": environment.build_axis_report,
    "bisect": bisect.build_report,
    "compare": environment.build_diagnosis_report,
    job_logs.WORKFLOW: job_logs.build_report,
    "matrix": matrix.build_report,
    "nodes": nodes.build_report,
    "probe": probe.build_report,
    "qualify": qualify.build_report,
    "report": probe.build_report,  # A result of the probes that `report FILE` recorded.
    "triage": environment.build_diagnosis_report,
}
_NOT_INNER_RUNS = ("earlier", "logs", "reproducer")


def render(run: RunDirectory) -> Result:
    """Writes the reports of one run, with the builder of the workflow that its journal names."""
    started = run.journal.read(RunStarted)
    if not started:
        raise UsageError(
            f"The journal in {run.path} does not say which workflow it belongs to.",
            "The run ended before it began: start it again.",
        )
    if (build_report := REPORT_BUILDERS.get(started[0].job)) is None:
        raise UsageError(
            f"{run.path} is a run of {started[0].job!r}, which has no report in this version.",
            f"Its output is in {run.path / 'logs'}.",
        )
    result = write_report(run, build_report)
    for name in (PAGE, RESULT):  # JUnit and Markdown are masked as they are written.
        mask_report(run.path / name)
    if not (run.path / "lock.json").exists():  # It was killed.
        run.write_lock()
    return result


def render_again(path: Path, out: Path | None, progress: Progress) -> tuple[RunDirectory, Result]:
    """Writes a stored run's reports in place, or in a copy at `out`.

    The journal is only read, so the run may still be going.
    """
    run = saved_run(path.resolve())
    try:
        if out and out.resolve() != run.path:
            run = _copied(run, out)
        return run, rerender(run, progress)
    except (ValueError, LookupError) as error:
        cause = f"The journal of {path} is damaged."
        raise UsageError(cause, f"Fetch it again. The logs are in {path / 'logs'}.") from error
    except PermissionError as error:
        cause = f"{error.filename}: {error.strerror}."
        raise UsageError(cause, "Give --out a directory for a copy of the run.") from error


def rerender(run: RunDirectory, progress: Progress, inner_too: bool = True) -> Result:
    """Writes the reports of a run and of the runs inside it, such as a triage's bisections.

    Without `inner_too`, an inner run that has its reports keeps them.
    """
    for inner in _inner_runs(run.path):
        if inner_too or not (inner / PAGE).exists():
            try:
                render(saved_run(inner))
            except UsageError as error:
                progress.say(f"warning: {error.cause}")
    result = render(run)
    progress.reported(run.path)
    return result


def _copied(run: RunDirectory, out: Path) -> RunDirectory:
    check_apart(out, [run.path])
    with open_run(out, run.journal.read(RunStarted)[0]) as copy:
        copy_run(run.path, copy.path)
    return copy


def _inner_runs(path: Path) -> list[Path]:
    """Returns the runs inside a run directory, the innermost first."""
    folders = [it for it in _folders(path) if it.name not in _NOT_INNER_RUNS]
    deeper = [inner for it in folders if not holds_run(it) for inner in _folders(it)]
    runs = [it for it in (*folders, *deeper) if holds_run(it)]
    return [each for it in runs for each in (*_inner_runs(it), it)]


def _folders(path: Path) -> list[Path]:
    return sorted(it for it in path.iterdir() if it.is_dir() and not it.is_symlink())
