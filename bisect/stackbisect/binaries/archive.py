"""The members of a static library."""

import struct
from collections.abc import Iterator

from stackbisect.binaries.region import BinaryError, Region

MAGIC = b"!<arch>\n"
THIN_MAGIC = b"!<thin>\n"

_HEADER = struct.Struct("16s32x10s2s")  # Name, size in decimal, end mark.
_SYMBOL_INDEXES = {b"/": struct.Struct(">I"), b"/SYM64/": struct.Struct(">Q")}


def members(archive: Region) -> Iterator[Region]:
    offset = len(MAGIC)
    while offset < archive.size:
        name, size, mark = archive.unpack(_HEADER, offset, "an archive member's header")
        if mark != b"`\n" or not size.strip().isdigit():
            raise BinaryError(f"the archive member at byte {offset} is damaged")
        member = archive.part(offset + _HEADER.size, int(size), "an archive member")
        if number := _SYMBOL_INDEXES.get(name.strip()):
            _check_index(member, number, archive.size)
        else:
            yield member
        offset += _HEADER.size + member.size + member.size % 2


def _check_index(index: Region, number: struct.Struct, archive_size: int) -> None:
    """Only the index shows that an archive was cut exactly between two members."""
    (count,) = index.unpack(number, 0, "the archive's index")
    offsets = index.part(number.size, count * number.size, "the archive's index").read()
    if any(offset >= archive_size for (offset,) in number.iter_unpack(offsets)):
        raise BinaryError("the archive is cut short")
