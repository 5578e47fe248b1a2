"""The `Result` that every workflow ends with, and the exit code of each outcome."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from stackbisect.journal.events.trials import RunStopped
from stackbisect.journal.journal import Journal
from stackbisect.model.errors import ExitCode
from stackbisect.model.observation import Table

RESULT, JUNIT, SUMMARY, PAGE = "result.json", "junit.xml", "summary.md", "index.html"

EXIT_CODES: Mapping[str, ExitCode] = {
    # bisect, triage and compare
    "found": ExitCode.OK,
    "listed": ExitCode.OK,
    "range": ExitCode.NO_SINGLE_ANSWER,
    "no-regression": ExitCode.NO_SINGLE_ANSWER,
    "not-reproduced": ExitCode.NO_SINGLE_ANSWER,
    "inconclusive": ExitCode.NO_SINGLE_ANSWER,
    # matrix and probe
    "passed": ExitCode.OK,
    "failed": ExitCode.CHECK_FAILED,
    "infrastructure-error": ExitCode.INFRASTRUCTURE,
    "nothing-ran": ExitCode.NO_SINGLE_ANSWER,
    "stopped": ExitCode.NO_SINGLE_ANSWER,
    "incomplete": ExitCode.NO_SINGLE_ANSWER,  # Also of qualify.
    # nodes, which also has those of probe, "inconclusive" and "listed"
    "faulty": ExitCode.CHECK_FAILED,
    # qualify
    "go": ExitCode.OK,
    "no-go": ExitCode.CHECK_FAILED,
}

Document = Mapping[str, Any]
"""The contents of a result.json, or a part of them."""

Fact = tuple[str, str]
"""A name and a value, listed under the headline."""


class Status(StrEnum):
    """How a JUnit test case ended. Those that most need attention come first."""

    FAILED = "failure"
    ERROR = "error"
    PASSED = "passed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Case:
    """One test case of junit.xml.

    `word` is the workflow's own name for how it ended, such as "hang" or "known failure". `detail`
    may have several lines.
    """

    suite: str
    name: str
    status: Status
    word: str
    message: str
    detail: str = ""
    log: str | None = None
    seconds: float = 0


@dataclass(frozen=True)
class Section:
    """One section of summary.md. `listing` becomes a code block. An empty section is left out."""

    title: str
    sentences: tuple[str, ...] = ()
    table: Table | None = None
    listing: str = ""
    language: str = "text"


@dataclass(frozen=True)
class Result:
    """What a run concluded, whichever workflow it belongs to.

    `document` becomes result.json, and `cases` junit.xml. `headline`, `facts` and `sections` become
    summary.md. Some case fails or errs exactly if the exit code is not 0.
    """

    workflow: str
    outcome: str
    headline: str
    document: Document
    cases: tuple[Case, ...] = ()
    facts: tuple[Fact, ...] = ()
    sections: tuple[Section, ...] = ()
    is_empty_shard: bool = False

    @property
    def exit_code(self) -> ExitCode:
        """The outcome's exit code. A shard that was given no cell has done all its work."""
        return ExitCode.OK if self.is_empty_shard else EXIT_CODES[self.outcome]


def known_facts(*facts: tuple[str, object]) -> tuple[Fact, ...]:
    """Returns the facts that have a value, as text."""
    return tuple((name, str(value)) for name, value in facts if value)


def evidence_text(observation: Document) -> str:
    """Returns an observation's tables and caveat as plain lines."""
    lines = []
    for table in observation["evidence"]:
        rows = [table["columns"]] * any(table["columns"]) + list(table["rows"])
        lines += [f"{table['title']}:", *(f"  {'  '.join(row)}" for row in rows)]
    return "\n".join(filter(None, [*lines, observation["caveat"]]))


def why_stopped(journal: Journal, finished: bool) -> str | None:
    """Returns why the run ended early, or None if it did all its work.

    A kill leaves no event in the journal, so the caller says whether the work is `finished`.
    """
    reasons = " ".join(stop.reason for stop in journal.read(RunStopped))
    return reasons or (None if finished else "It was killed, or is still running.")
