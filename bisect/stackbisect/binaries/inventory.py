"""Lists the CUDA kernels under a path, each with the code that was compiled for it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from stackbisect.binaries import archive, elf, ptx
from stackbisect.binaries.code import Code
from stackbisect.binaries.fatbin import Entry, Kind, fat_binaries
from stackbisect.binaries.files import visit_binaries
from stackbisect.binaries.names import base_name, printable
from stackbisect.binaries.region import BinaryError, Region

READY_SECTION = ".nv_fatbin"
RELOCATABLE_SECTION = "__nv_relfatbin"

_Module = dict[str, set[Code]]  # One fat binary: the code that it has for each kernel symbol.


@dataclass(frozen=True)
class Kernel:
    """`ready` code needs no device link, though its PTX still needs the driver's JIT compiler."""

    file: str
    symbol: str
    ready: frozenset[Code]
    relocatable: frozenset[Code]

    @property
    def name(self) -> str:
        return base_name(self.symbol)


@dataclass(frozen=True)
class Inventory:
    """`notes` are sentences about what was seen but left out of `kernels`."""

    kernels: tuple[Kernel, ...]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Binary:
    name: str
    is_linked: bool
    kernels: list[Kernel]
    unused: list[Kernel]
    has_lto: bool


def read_inventory(path: Path) -> Inventory:
    """Read a library, executable, object, archive, wheel or directory. Raises BinaryError."""
    binaries: list[_Binary] = []
    visit_binaries(path, lambda name, region: binaries.append(_read(printable(name), region)))
    notes = []
    if any(binary.is_linked and binary.kernels for binary in binaries):
        # Beside the finished product these are intermediates, rightly waiting for a device link.
        if skipped := sum(1 for binary in binaries if binary.kernels and not binary.is_linked):
            notes.append(f"Objects and static libraries left out as intermediates: {skipped}.")
        binaries = [binary for binary in binaries if binary.is_linked]
    for binary in binaries:
        notes += _notes(binary)
    kernels = tuple(kernel for binary in binaries for kernel in binary.kernels)
    return Inventory(kernels, tuple(notes))


def _notes(binary: _Binary) -> Iterator[str]:
    if binary.unused:
        names = sorted({kernel.name for kernel in binary.unused})
        listed = ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")
        yield f"{binary.name}: left out, as the device link dropped them as unused: {listed}."
    if binary.has_lto:
        yield f"{binary.name}: its link-time optimisation (LTO) code is not read."


def _read(name: str, region: Region) -> _Binary:
    """A static library is read as a whole, as its device link is a member of its own."""
    is_archive = region.head(len(archive.MAGIC)) == archive.MAGIC
    parts = archive.members(region) if is_archive else [region]
    files = [elf.read_elf(part) for part in parts if part.head(len(elf.MAGIC)) == elf.MAGIC]
    ready = _fat_binaries(files, READY_SECTION)
    relocatable = _fat_binaries(files, RELOCATABLE_SECTION)
    kernels, unused = _join(name, list(map(_module, ready)), list(map(_module, relocatable)))
    return _Binary(
        name,
        is_linked=not is_archive and not any(file.is_object for file in files),
        kernels=kernels,
        unused=unused,
        has_lto=any(entry.kind == Kind.LTO_IR for fat in ready + relocatable for entry in fat),
    )


def _fat_binaries(files: Iterable[elf.Elf], section_name: str) -> list[list[Entry]]:
    sections = [section for file in files for section in file.sections(section_name)]
    return [entries for section in sections for entries in fat_binaries(section)]


def _module(entries: list[Entry]) -> _Module:
    if entries and not any(entry.kind in list(Kind) for entry in entries):
        raise BinaryError(f"a fat binary holds only code of an unknown kind ({entries[0].kind})")
    module: _Module = defaultdict(set)
    for entry in entries:
        for symbol in _kernel_symbols(entry):
            module[symbol].add(entry.code)
    return dict(module)


def _kernel_symbols(entry: Entry) -> set[str]:
    if entry.kind == Kind.PTX:
        return ptx.kernel_symbols(entry.payload().read())
    if entry.kind == Kind.CUBIN:
        return elf.read_elf(entry.payload()).kernel_symbols()
    return set()


def _join(
    file: str, ready: list[_Module], relocatable: list[_Module]
) -> tuple[list[Kernel], list[Kernel]]:
    """The kernels that may be launched, and those that a device link dropped as unused.

    Two ready modules are never merged: each file-local kernel needs code of its own, whatever
    another of the same name has.
    """
    inputs: _Module = defaultdict(set)
    for module in relocatable:
        for symbol, codes in module.items():
            inputs[symbol] |= codes
    kernels = [
        Kernel(file, symbol, frozenset(codes), frozenset(inputs.get(symbol, ())))
        for module in ready
        for symbol, codes in sorted(module.items())
    ]
    linked = {kernel.symbol for kernel in kernels}
    # A link that took some of a module's kernels left the rest because nothing launches them.
    seen_by_link = {symbol for module in relocatable if linked & module.keys() for symbol in module}
    unused: list[Kernel] = []
    for symbol in sorted(inputs.keys() - linked):
        kernel = Kernel(file, symbol, frozenset(), frozenset(inputs[symbol]))
        (unused if symbol in seen_by_link else kernels).append(kernel)
    return kernels, unused
