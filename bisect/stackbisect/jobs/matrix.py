"""The matrix job: one revision, every cell, every probe."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from stackbisect.config.cell import Cell, NcclSource
from stackbisect.config.matrix import Matrix
from stackbisect.config.placement import gpu_access
from stackbisect.errors import InfraError, StackbisectError
from stackbisect.jobs.locks import check_lock
from stackbisect.jobs.matrix_plan import checks_of, plan_cells
from stackbisect.jobs.setup import Setup, recorded_run
from stackbisect.jobs.stack import FixedPartError
from stackbisect.jobs.workbench import open_workbench
from stackbisect.observation import Device, Observation, Verdict
from stackbisect.probes.base import Probe
from stackbisect.record.directory import RunDirectory
from stackbisect.report.matrix import write_matrix_reports
from stackbisect.report.matrix_events import Check, ChecksAbandoned, MatrixPlanned
from stackbisect.report.matrix_result import MatrixResult, read_result
from stackbisect.runtimes.table import NoRuntimeError
from stackbisect.sources.source import open_nccl_source
from stackbisect.wording import count


def run_matrix(
    setup: Setup,
    matrix: Matrix,
    revision: str | None,
    probes: Sequence[Probe],
    out: Path | None,
    show: Callable[[MatrixResult], None],
) -> MatrixResult:
    """`show` gets the result once the reports are written, also after an interruption."""
    commit = setup.source.resolve(revision)
    release = setup.source.version(commit)
    if release:
        matrix = matrix.for_release(setup.project.name, release)
    for cell in matrix.cells:
        check_lock(cell, setup.locks.get(cell.id))
        if isinstance(cell.nccl, NcclSource) and cell.id not in setup.locks:
            with suppress(InfraError):  # A host that does not answer fails its own cells only.
                open_nccl_source(cell.nccl, setup.progress).resolve(cell.nccl.revision)
    plan = MatrixPlanned(
        str(matrix.path),
        setup.project.name,
        setup.source.description,
        commit,
        setup.source.label(commit),
        plan_cells(matrix, probes, release),
        matrix.dropped,
        (*matrix.warnings, *_missing_locks(setup, matrix), *_unknown_release(matrix, release)),
    )
    _announce(setup, plan)

    def report(run: RunDirectory) -> None:
        result = read_result(run.journal)
        write_matrix_reports(run, result)
        show(result)

    with recorded_run("matrix", setup, out, report) as run:
        run.journal.append(plan)
        for cell in matrix.cells:
            _check_cell(setup, cell, commit, checks_of(cell, probes), run)
    setup.progress.say(f"report: {run.path / 'index.html'}")
    return read_result(run.journal)


def _missing_locks(setup: Setup, matrix: Matrix) -> list[str]:
    unlocked = [cell.id for cell in matrix.cells if setup.locks and cell.id not in setup.locks]
    return [f"the lock has no cell {name}, so its packages are not pinned" for name in unlocked]


def _unknown_release(matrix: Matrix, release: str | None) -> list[str]:
    entries = (entry for entries in matrix.expected_failures.values() for entry in entries)
    if release is None and any(entry.releases for entry in entries):
        return ["expected failures with `releases` are ignored: the project's `version` gives none"]
    return []


def _announce(setup: Setup, plan: MatrixPlanned) -> None:
    setup.progress.say(f"source: {plan.source}")
    cells = count(len(plan.cells), "cell")
    setup.progress.say(f"matrix: {plan.project} {plan.label} in {cells} of {plan.matrix}")
    for warning in plan.warnings:
        setup.progress.say(f"warning: {warning}")


def _check_cell(
    setup: Setup, cell: Cell, commit: str, checks: dict[Check, Probe], run: RunDirectory
) -> None:
    """Whatever goes wrong in the cell is journalled, and goes no further."""
    waiting: dict[Check, Probe] = {}
    for check, probe in checks.items():
        if reason := _why_not(setup, cell, check, probe):
            not_run = Observation(Verdict.NOT_RUN, reason)
            run.journal.append(ChecksAbandoned(cell.id, (check,), not_run))
        else:
            waiting[check] = probe
    if not waiting:
        return
    try:
        with open_workbench(setup, cell, run) as workbench:
            for check, probe in list(waiting.items()):
                along = [it for other, it in waiting.items() if other.device is check.device]
                trial = workbench.trial(commit, probe, check.device or Device.CPU, along=along)
                del waiting[check]
                verdict = trial.observation.verdict
                if not probe.traits.in_suite or verdict not in (Verdict.PASS, Verdict.NOT_RUN):
                    setup.progress.say(f"  {check.title}: {verdict}")
    except (StackbisectError, OSError) as error:
        observation = _as_observation(error)
        run.journal.append(ChecksAbandoned(cell.id, tuple(waiting), observation))
        setup.progress.say(f"cell: {cell.id}: {observation.verdict}")


def _why_not(setup: Setup, cell: Cell, check: Check, probe: Probe) -> str | None:
    """Known without an environment, so none is made for a cell in which nothing can run."""
    if not cell.cuda and (probe.traits.needs_cuda or setup.project.run.nccl_library):
        return "the cell has no CUDA"
    return gpu_access(cell, setup.host).why_not if check.device is Device.GPU else None


def _as_observation(error: StackbisectError | OSError) -> Observation:
    if isinstance(error, NoRuntimeError):
        return Observation(Verdict.NOT_RUN, error.cause)
    # The cell's NCCL is part of the stack under test.
    verdict = error.failure.verdict if isinstance(error, FixedPartError) else Verdict.INFRA
    return Observation(verdict, str(error))
