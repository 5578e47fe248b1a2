"""A result in short, whatever its job: what junit.xml and summary.md are written from."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from stackbisect.observation import Table

Document = Mapping[str, Any]
"""A result.json, or a part of one."""


class Status(StrEnum):
    """JUnit's four."""

    FAILED = "failure"
    ERROR = "error"
    PASSED = "passed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Case:
    """`word` is the job's own for how it went. `detail` may have several lines."""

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
    """`listing` is set as it is, in the given `language`."""

    title: str
    sentences: tuple[str, ...] = ()
    table: Table | None = None
    listing: str = ""
    language: str = "text"


@dataclass(frozen=True)
class Digest:
    """Some case fails or errs exactly if the command's exit code is not 0."""

    job: str
    headline: str
    facts: tuple[tuple[str, str], ...]
    sections: tuple[Section, ...]
    cases: tuple[Case, ...]


def known(*facts: tuple[str, object]) -> tuple[tuple[str, str], ...]:
    return tuple((name, str(value)) for name, value in facts if value)


def evidence_of(observation: Document) -> str:
    """As plain lines."""
    lines = []
    for table in observation.get("evidence", ()):
        rows = [table["columns"]] * any(table["columns"]) + list(table["rows"])
        lines += [f"{table['title']}:", *(f"  {'  '.join(row)}" for row in rows)]
    return "\n".join(filter(None, [*lines, observation.get("caveat")]))
