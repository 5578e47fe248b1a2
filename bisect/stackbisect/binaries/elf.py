"""The little of ELF that is needed: a host file's sections, and a cubin's kernel symbols.

A large library holds thousands of cubins with hundreds of sections each. Unpacking their tables
in bulk takes a fraction of the time that a general ELF library spends on them.
"""

import struct
from dataclasses import dataclass

from stackbisect.binaries.region import BinaryError, Region

MAGIC = b"\x7fELF"

_BYTE_ORDERS = {1: "<", 2: ">"}
# By class (32 or 64 bits): the fields in use of the file header, a section header and a symbol.
_LAYOUTS = {
    1: ("16xHH12xI10xHHH", "II8xIII12x", "I8xBBH"),
    2: ("16xHH20xQ10xHHH", "II16xQQI20x", "IBBH16x"),
}
_ET_REL = 1
_EM_CUDA = 190
_SHN_XINDEX = 0xFFFF
_SHT_SYMTAB = 2
_SHT_STRTAB = 3
_SHT_NOBITS = 8
_STT_FUNC = 2
_STO_CUDA_ENTRY = 0x10


@dataclass(frozen=True)
class Elf:
    """Each of `headers` is a section's name offset, type, file offset, size and link."""

    region: Region
    is_object: bool
    is_cubin: bool
    headers: list[tuple[int, ...]]
    names_index: int
    symbol_layout: struct.Struct

    def sections(self, name: str) -> list[Region]:
        """The sections called `name`. A file of debugging symbols lists them without contents."""
        names = self._strings(self.names_index)
        return [
            self.region.part(offset, size, f"section {name}")
            for name_offset, kind, offset, size, _ in self.headers
            if kind != _SHT_NOBITS and _string_at(names, name_offset) == name
        ]

    def kernel_symbols(self) -> set[str]:
        """The kernels that a cubin defines, without device functions or mere references."""
        found = set()
        for _, kind, offset, size, link in self.headers:
            if kind != _SHT_SYMTAB:
                continue
            if size % self.symbol_layout.size:
                raise BinaryError("a symbol table ends inside a symbol")
            names = self._strings(link)
            table = self.region.part(offset, size, "a symbol table").read()
            found |= {
                _string_at(names, name_offset)
                for name_offset, info, other, section in self.symbol_layout.iter_unpack(table)
                if other & _STO_CUDA_ENTRY and info & 0xF == _STT_FUNC and section
            }
        return found

    def _strings(self, index: int) -> bytes:
        if index >= len(self.headers) or self.headers[index][1] != _SHT_STRTAB:
            raise BinaryError("an ELF string table is missing")
        _, _, offset, size, _ = self.headers[index]
        return self.region.part(offset, size, "an ELF string table").read()


def read_elf(region: Region) -> Elf:
    identity = region.part(0, 6, "the ELF header").read()
    if identity[:4] != MAGIC or identity[4] not in _LAYOUTS or identity[5] not in _BYTE_ORDERS:
        raise BinaryError("an ELF header is damaged")
    header, section, symbol = (
        struct.Struct(_BYTE_ORDERS[identity[5]] + layout) for layout in _LAYOUTS[identity[4]]
    )
    kind, machine, offset, stride, count, names_index = region.unpack(header, 0, "the ELF header")
    if offset == 0:
        raise BinaryError("its ELF section table has been stripped")
    if stride != section.size:
        raise BinaryError("an ELF header is damaged")
    # Numbers too large for the file header are kept in the first section header.
    *_, large_count, large_index = region.unpack(section, offset, "the ELF section table")
    table = region.part(offset, (count or large_count) * stride, "the ELF section table")
    return Elf(
        region,
        is_object=kind == _ET_REL,
        is_cubin=machine == _EM_CUDA,
        headers=list(section.iter_unpack(table.read())),
        names_index=large_index if names_index == _SHN_XINDEX else names_index,
        symbol_layout=symbol,
    )


def _string_at(table: bytes, offset: int) -> str:
    end = table.find(b"\0", offset)
    if end < 0:
        raise BinaryError("a name lies outside its ELF string table")
    return table[offset:end].decode("utf-8", "replace")
