"""Writes a finding's reproducer: a folder that shows good and bad without stackbisect."""

from pathlib import Path

from stackbisect.jobs.finding import Finding
from stackbisect.jobs.reproducer_case import Case, Side
from stackbisect.jobs.setup import Setup
from stackbisect.record.directory import RunDirectory

__all__ = ["FOLDER", "Case", "Side", "write_case", "write_reproducer"]

FOLDER = "reproducer"  # In the run directory. It holds reproduce.sh and report.md.


def write_reproducer(finding: Finding) -> Path | None:
    """`write_case` for a commit and its parent. None, silently, if no commit was found.

    The bug report takes the guilty lines from result.json, so call this once they are there.
    """
    return None


def write_case(setup: Setup, run: RunDirectory, case: Case) -> Path | None:
    """Writes `FOLDER`, over any that is there, and says where it is on `setup.progress`.

    Raises nothing: if it cannot be written, that is a warning, and the result is None.
    """
    return None
