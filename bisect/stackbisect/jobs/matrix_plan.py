"""Which checks each cell of a matrix gets, and which of them are expected to fail."""

from collections.abc import Iterable, Sequence

from stackbisect.config.cell import Cell
from stackbisect.config.matrix import Matrix
from stackbisect.config.matrix_file import ExpectedFailure
from stackbisect.errors import UsageError
from stackbisect.jobs.matrix_axes import axes_of
from stackbisect.observation import Device, Verdict
from stackbisect.probes.base import Probe
from stackbisect.probes.commands import BuildAlone, Script, ShellCommand
from stackbisect.probes.in_cell import catalogue
from stackbisect.probes.table import find_probes
from stackbisect.report.matrix_events import Check, Expectation, PlannedCell


def checks_of(cell: Cell, probes: Sequence[Probe]) -> dict[Check, Probe]:
    """A probe that can use GPUs runs on CPUs in every cell, and on GPUs too in a CUDA cell."""
    devices = [*[Device.CPU] * (not cell.any_gpu), *[Device.GPU] * bool(cell.cuda or cell.any_gpu)]
    return {
        Check(probe.name, device): probe
        for probe in probes
        for device in (devices if probe.traits.uses_gpus else (None,))
    }


def plan_cells(
    matrix: Matrix, probes: Sequence[Probe], release: str | None
) -> tuple[PlannedCell, ...]:
    planned = []
    for cell in matrix.cells:
        checks = tuple(checks_of(cell, probes))
        expectations = tuple(
            Expectation(expected.reason, _covered(expected, checks), _verdicts(expected))
            for expected in matrix.expected_failures.get(cell.id, ())
            if expected.releases is None or expected.releases.holds(release)
        )
        planned.append(PlannedCell(cell.id, checks, expectations, axes_of(cell)))
    return tuple(planned)


def check_probe_names(matrix: Matrix) -> None:
    """A misspelt probe in an expected failure would silently expect nothing."""
    entries = (entry for entries in matrix.expected_failures.values() for entry in entries)
    for pattern in dict.fromkeys(pattern for entry in entries for pattern in entry.probe):
        if _selects([pattern], Script.name) or _selects([pattern], ShellCommand.name):
            continue
        try:
            find_probes([pattern], matrix.probes)
        except UsageError as error:
            cause = f"{error.cause[0].lower()}{error.cause[1:]}"
            raise UsageError(
                f"{matrix.path}: expected-failure.probe: {cause}", error.remedy
            ) from None


def _selects(patterns: Sequence[str], probe: str) -> bool:
    return any(catalogue.matches(pattern, probe) for pattern in patterns)


def _verdicts(expected: ExpectedFailure) -> tuple[Verdict, ...]:
    """A probe that is expected to fail is no excuse for a build that never lets it run."""
    if expected.verdict:
        return (expected.verdict,)
    failures = [verdict for verdict in Verdict if verdict.is_failure]
    if expected.device or (expected.probe and BuildAlone.name not in expected.probe):
        failures.remove(Verdict.BUILD_FAILED)
    return tuple(failures)


def _covered(expected: ExpectedFailure, checks: Iterable[Check]) -> tuple[Check, ...]:
    return tuple(
        check
        for check in checks
        if (not expected.probe or _selects(expected.probe, check.probe))
        and expected.device in (None, check.device)
    )
