"""Where in a matrix each check fails, as a sentence."""

from collections import defaultdict
from dataclasses import dataclass

from stackbisect.observation import Verdict
from stackbisect.report.matrix_events import Check, PlannedCell
from stackbisect.report.matrix_names import name_checks
from stackbisect.report.matrix_result import MatrixResult, Row
from stackbisect.runtimes.resolve import locked_versions, version_of
from stackbisect.search.failure_pattern import Axes, Pattern

_Outcomes = tuple[bool | None, ...]


@dataclass(frozen=True)
class FailurePattern:
    """`checks` all fail in the same cells. With none, it is the build that fails."""

    checks: tuple[Check, ...]
    subject: str
    pattern: Pattern

    @property
    def finding(self) -> str:
        pattern = self.pattern
        if pattern.statement:
            return f"fails exactly where {pattern.statement}"
        if pattern.failed == pattern.ran:
            return "fails everywhere"
        return "fails with no simple pattern in the axes"

    @property
    def basis(self) -> str:
        return f"{self.pattern.failed} of {self.pattern.ran} cells that ran"

    @property
    def doubt(self) -> str:
        rivals = "; ".join(map(str, self.pattern.rivals))
        return rivals and f"These cells cannot tell that apart from: {rivals}."

    @property
    def sentence(self) -> str:
        return f"{self.subject}: {self.finding} ({self.basis}). {self.doubt}".rstrip()


def find_patterns(result: MatrixResult) -> list[FailurePattern]:
    """For whatever failed somewhere and ran in two cells or more. Expected failures count too."""
    alike: dict[_Outcomes, list[Check]] = defaultdict(list)
    for check in result.columns:
        alike[tuple(_fails(row, check) for row in result.rows)].append(check)
    subjects = [(tuple(map(_fails_to_build, result.rows)), []), *alike.items()]
    telling = [(tuple(checks), failed) for failed, checks in subjects if _says_something(failed)]
    if not telling:
        return []
    axes = _axes(result)
    return [
        FailurePattern(checks, name_checks(checks, result.columns) or "the build", axes.pattern(it))
        for checks, it in telling
    ]


def axis_values(row: Row, planned: PlannedCell) -> dict[str, str]:
    """Where the cell left a version open, the one that it got."""
    if row.environment is None:
        return dict(planned.axes)
    lock = row.environment.lock
    got = {**locked_versions(lock), "nccl": version_of("nccl", lock.conda.get("nccl", ()))}
    return {
        name: (value == "any" and got.get(name.lower())) or value
        for name, value in planned.axes.items()
    }


def _axes(result: MatrixResult) -> Axes:
    cells = [axis_values(*pair) for pair in zip(result.rows, result.plan.cells, strict=True)]
    names = dict.fromkeys(name for cell in cells for name in cell)
    absent = {name: "unset" if name.startswith("env.") else "none" for name in names}
    versions = [name for name in names if not name.startswith("env.")]
    return Axes([absent | cell for cell in cells], versions)


def _says_something(failed: _Outcomes) -> bool:
    return True in failed and len(failed) - failed.count(None) > 1


def _fails(row: Row, check: Check) -> bool | None:
    """A cell that did not build says nothing of the check."""
    verdict = row.entries[check].verdict if check in row.entries else Verdict.NOT_RUN
    if verdict in (Verdict.NOT_RUN, Verdict.INFRA, Verdict.BUILD_FAILED):
        return None
    return verdict.is_failure


def _fails_to_build(row: Row) -> bool | None:
    if any(entry.verdict is Verdict.BUILD_FAILED for entry in row.entries.values()):
        return True
    return False if any(_fails(row, check) is not None for check in row.entries) else None
