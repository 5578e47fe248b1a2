"""A lock replaces a cell's packages, so it must have been made for that cell as it now stands."""

from stackbisect.config.cell import Cell, NcclSource
from stackbisect.errors import UsageError
from stackbisect.runtimes.lock import Lock


def asked_by(cell: Cell) -> dict[str, str]:
    """`cell` is the user's, without the project's packages, which a later release may change."""
    asked = {
        "python": cell.python,
        "torch": cell.torch,
        "cuda": cell.cuda,
        "nccl": "a source" if isinstance(cell.nccl, NcclSource) else cell.nccl,
        "gcc": cell.gcc,
        "controller": cell.controller.value,
        "packages": " ".join(
            sorted([*cell.packages.pip, *cell.packages.conda, *cell.packages.apt])
        ),
    }
    return {name: value or "none" for name, value in asked.items()}


def check_lock(cell: Cell, lock: Lock | None) -> None:
    now = asked_by(cell)
    for name, then in lock.asked.items() if lock else ():
        if now.get(name, then) != then:
            raise UsageError(
                f"The lock of {cell.id} was made for {name} {then}; the cell now has {now[name]}.",
                "Use the matrix that made the lock, or leave out --lock.",
            )
