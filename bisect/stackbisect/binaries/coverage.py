"""How well a kernel's code serves a GPU."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from stackbisect.binaries.code import Code
from stackbisect.binaries.modules import Kernel


class Coverage(StrEnum):
    READY = "machine code"
    JIT = "PTX only"
    SPECIALISED = "for other GPUs only"
    PTX_TOO_NEW = "PTX too new for the driver"
    RELOCATABLE = "relocatable only"
    NOTHING = "no code"

    @property
    def at_risk(self) -> bool:
        return self not in (Coverage.READY, Coverage.JIT, Coverage.SPECIALISED)


@dataclass(frozen=True)
class KernelGroup:
    """The template instances and overloads of one name, in one file, that have the same code.

    `specialised` kernels have only `a` and `f` code, in a file that also has ordinary kernels.
    Such code is never a compiler's default: NCCL, for one, picks it only on the GPUs it is for.
    """

    file: str
    name: str
    ready: frozenset[Code]
    relocatable: frozenset[Code]
    count: int = 1
    specialised: bool = False

    def coverage(self, gpu_sm: int, driver_branch: int | None = None) -> Coverage:
        """With no `driver_branch`, the driver is taken to know every PTX version."""
        suitable = [code for code in self.ready if code.suits(gpu_sm)]
        if any(not code.is_ptx for code in suitable):
            return Coverage.READY
        if any(driver_branch is None or code.first_driver <= driver_branch for code in suitable):
            return Coverage.JIT
        if suitable:
            return Coverage.PTX_TOO_NEW
        if any(code.suits(gpu_sm) for code in self.relocatable):
            return Coverage.RELOCATABLE
        return Coverage.SPECIALISED if self.specialised else Coverage.NOTHING

    @property
    def unlinked(self) -> frozenset[Code]:
        """The relocatable code whose own GPU has nothing ready to run."""
        return frozenset(code for code in self.relocatable if self.coverage(code.sm).at_risk)


def group_kernels(kernels: Iterable[Kernel]) -> list[KernelGroup]:
    counts = Counter((k.file, k.name, k.ready, k.relocatable) for k in kernels)
    mixed = {file for file, _, ready, _ in counts if not _all_tied(ready)}
    groups = [
        KernelGroup(file, name, ready, relocatable, count, file in mixed and _all_tied(ready))
        for (file, name, ready, relocatable), count in counts.items()
    ]
    return sorted(groups, key=lambda group: (group.file, group.name))


def _all_tied(codes: frozenset[Code]) -> bool:
    return bool(codes) and all(code.suffix for code in codes)
