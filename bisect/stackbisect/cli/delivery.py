"""Hands a command's result to other programs: `--json`, and GitHub's job summary.

A run may hold other runs, as a triage holds bisections. The last to end is the command's own.
"""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path

from stackbisect.cli.terminal import Terminal
from stackbisect.report.result import RESULT, SUMMARY
from stackbisect.system.text import plain, printable_json

WITH_A_RESULT = frozenset(
    {"bisect", "explain", "triage", "compare", "matrix", "qualify", "resume"}
    | {"probe", "nodes", "report", "inspect", "doctor", "images list", "cache"}
)
_FOR_CI = ("github", "buildkite")
_SUMMARY_VARIABLE = "GITHUB_STEP_SUMMARY"
_LARGEST_STEP_SUMMARY = 1 << 20  # GitHub drops a step's whole summary if it is larger.


def add_json_flag(parser: argparse.ArgumentParser, command: str) -> None:
    if command in WITH_A_RESULT:
        parser.add_argument(
            "--json",
            action="store_true",
            help="print the result as JSON, and all else on standard error",
        )


@contextmanager
def delivering(args: argparse.Namespace) -> Iterator[Terminal]:
    """Yields the command's terminal, and delivers the result when the command ends.

    It does so after an error or an interruption too, if the run's reports were written.
    """
    for_ci = getattr(args, "format", None) in _FOR_CI  # Not masked: CI runs its commands.
    wants_json = for_ci or getattr(args, "json", False)
    stdout = sys.stdout
    with redirect_stdout(sys.stderr) if wants_json else nullcontext():
        terminal = Terminal()
        try:
            yield terminal
        finally:
            if terminal.last_run:
                _append_summary(terminal.last_run / SUMMARY)
            if terminal.answer:
                terminal.show(terminal.answer)
            if wants_json and (document := _document(terminal, for_ci)):
                print(printable_json(document), end="", file=stdout, flush=True)


def _document(terminal: Terminal, verbatim: bool) -> str | None:
    """Returns the JSON to print: the command's listing, or else the last run's result.json."""
    if terminal.document is not None:
        document = terminal.document if verbatim else _masked(terminal.document)
        return json.dumps(document) + "\n"  # One line, as GITHUB_OUTPUT takes it.
    return (terminal.last_run / RESULT).read_text(encoding="utf-8") if terminal.last_run else None


def _masked(value: object) -> object:
    if isinstance(value, dict):
        return {key: _masked(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(item) for item in value]
    return plain(value) if isinstance(value, str) else value


def _append_summary(summary: Path) -> None:
    """Appends summary.md to GitHub's job summary, or only its heading if there is little room.

    A failure to do so is only a warning.
    """
    if not (target := os.environ.get(_SUMMARY_VARIABLE)):
        return
    try:
        with Path(target).open("ab") as file:
            whole = b"\n" + summary.read_bytes()
            room = _LARGEST_STEP_SUMMARY - os.fstat(file.fileno()).st_size
            heading = whole.partition(b"\n\n")[0] + b"\n\nThe rest is in summary.md.\n"
            file.write(next((it for it in (whole, heading) if len(it) <= room), b""))
    except OSError as error:
        print(f"warning: {_SUMMARY_VARIABLE} was not written: {error.strerror}", file=sys.stderr)
