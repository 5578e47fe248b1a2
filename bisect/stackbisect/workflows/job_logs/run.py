"""Compares two jobs' logs, and writes the run directory."""

from pathlib import Path

from stackbisect.journal.arguments import CommandLine
from stackbisect.journal.directory import RunDirectory, new_run_path
from stackbisect.journal.events.job_logs import LogsCompared, LogSummary
from stackbisect.model.errors import UsageError
from stackbisect.model.progress import Progress
from stackbisect.runner.recording import recorded
from stackbisect.system.host import detect_host
from stackbisect.workflows.job_logs.differences import changes, unknowns
from stackbisect.workflows.job_logs.first_failure import first_failure
from stackbisect.workflows.job_logs.job import Job, read_job
from stackbisect.workflows.job_logs.result import WORKFLOW, build_report


def compare_logs(
    good: Path, bad: Path, command_line: CommandLine, out: Path | None, progress: Progress
) -> RunDirectory:
    jobs = []
    for log in (good, bad):
        with progress.activity(f"reading {log}") as advance:
            jobs.append(read_job(log, advance))
    compared = compare_jobs(*jobs)
    # The first rank to go wrong can be named whatever the first log lacks.
    for job in jobs[1:] if compared.new.failure else jobs:
        _refuse_if_silent(job)
    path = out or new_run_path(Path("reports"), "compare")
    with recorded(WORKFLOW, command_line, path, detect_host(), progress, build_report) as run:
        run.journal.append(compared)
    return run


def _refuse_if_silent(job: Job) -> None:
    if job.is_silent:
        lines = sum(job.lengths) - len(job.lengths)
        piped = " With --list, a pipe is read as a list of packages." * job.path.is_fifo()
        raise UsageError(
            f"{job.path} has no line of NCCL's and no failed rank, in {lines:,} lines.{piped}",
            "Run the job with NCCL_DEBUG=INFO, and keep both standard output and standard error.",
        )


def compare_jobs(good: Job, bad: Job) -> LogsCompared:
    """Returns the comparison. Either job may have failed."""
    earlier = first_failure(good)
    later = first_failure(bad, None if earlier else good)
    if earlier and not later:
        earlier = first_failure(good, bad)
    old, new = (
        LogSummary(str(job.path), len(job.processes.hosts), job.processes.size or None, failure)
        for job, failure in ((good, earlier), (bad, later))
    )
    return LogsCompared(old, new, tuple(changes(good, bad)), tuple(unknowns(good, bad)))
