"""What this host would do with each cell of a matrix. Nothing is fetched, built or changed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stackbisect.config.cell import Cell, Packages
from stackbisect.config.placement import GpuAccess, gpu_access
from stackbisect.config.project import Project
from stackbisect.host import Host
from stackbisect.jobs.stack import cell_with_packages
from stackbisect.runtimes.base import Runtime


@dataclass(frozen=True)
class Readiness:
    """Either `runtime` makes the cell's environment, or `why_not` says why none can."""

    runtime: str | None = None
    cached: bool = False
    why_not: str | None = None


@dataclass(frozen=True)
class ListedCell:
    cell: Cell
    readiness: Readiness
    gpus: GpuAccess


def list_cells(
    cells: Sequence[Cell], project: Project, runtimes: Sequence[Runtime], host: Host
) -> list[ListedCell]:
    needs: dict[object, Packages] = {}
    answers: dict[object, Readiness] = {}
    listed = []
    for cell in cells:
        facts = (cell.python, cell.torch, cell.cuda, cell.controller, cell.gcc, cell.base.kind)
        if facts not in needs:
            needs[facts] = cell_with_packages(project, replace(cell, packages=Packages())).packages
        # Cells that differ only in GPU, driver or variables have one environment.
        environment = (facts, cell.nccl, cell.base, cell.packages)
        if environment not in answers:
            whole = replace(cell, packages=needs[facts] + cell.packages)
            answers[environment] = _readiness(whole, runtimes)
        listed.append(ListedCell(cell, answers[environment], gpu_access(cell, host)))
    return listed


def _readiness(cell: Cell, runtimes: Sequence[Runtime]) -> Readiness:
    reasons = []
    for runtime in runtimes:
        if (reason := runtime.why_unusable(cell)) is None:
            return Readiness(runtime.name, cached=runtime.cached(cell) is not None)
        reasons.append(f"{runtime.name}: {reason.rstrip('.')}")
    return Readiness(why_not="; ".join(reasons))
