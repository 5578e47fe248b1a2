"""The CUDA fat binary format: one translation unit or device link, compiled for several GPUs.

NVIDIA does not document it. The tests hold this reading against nvcc and cuobjdump.
"""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum, IntFlag

import lz4.block
import zstandard

from stackbisect.binaries.code import Code
from stackbisect.binaries.region import BinaryError, Region

_MAGIC = 0xBA55ED50
# Magic, header size, size of the entries.
_HEADER = struct.Struct("<I2xHQ")
# Kind, header size, padded payload size, compressed size, minor and major version, target,
# flags, uncompressed size. Longer headers go on with names and compiler options.
_ENTRY = struct.Struct("<H2xIQI4xHHI8xQ8xQ")
_LARGEST_PAYLOAD = (1 << 31) - 1  # What LZ4 can hold; a larger claim is damage.
_LZ4_BEST_RATIO = 255
_ZSTD_STEP = 1 << 20
_PADDING_STEP = 4096


class Kind(IntEnum):
    PTX = 1
    CUBIN = 2
    LTO_IR = 8


class Flag(IntFlag):
    OLD_COMPRESSION = 0x1000
    LZ4 = 0x2000
    ZSTD = 0x8000
    ARCHITECTURE_SPECIFIC = 0x100000
    FAMILY_SPECIFIC = 0x200000


@dataclass(frozen=True)
class Entry:
    """`kind` is a `Kind`, or a number that a later CUDA has introduced."""

    kind: int
    code: Code
    flags: int
    stored: Region
    uncompressed_size: int

    def payload(self) -> Region:
        if self.flags & Flag.OLD_COMPRESSION:
            raise BinaryError(f"the code for {self.code.label} uses an unknown compression")
        if not self.flags & (Flag.LZ4 | Flag.ZSTD):
            return self.stored
        try:
            data = self._decompress() if 0 < self.uncompressed_size <= _LARGEST_PAYLOAD else None
        except (lz4.block.LZ4BlockError, zstandard.ZstdError, MemoryError):
            data = None
        if data is None or len(data) != self.uncompressed_size:
            raise BinaryError(f"the compressed code for {self.code.label} is damaged")
        return Region.of_bytes(data)

    def _decompress(self) -> bytes | None:
        """A claimed size, the entry's or a frame's, is allocated only if the data could fill it."""
        if self.flags & Flag.ZSTD:
            unpacked = io.BytesIO()
            with zstandard.ZstdDecompressor().stream_reader(self.stored.read()) as stream:
                while unpacked.tell() <= self.uncompressed_size and (it := stream.read(_ZSTD_STEP)):
                    unpacked.write(it)
            return unpacked.getvalue()
        if self.uncompressed_size > _LZ4_BEST_RATIO * self.stored.size:
            return None
        data: bytes = lz4.block.decompress(self.stored.read(), self.uncompressed_size)
        return data


def fat_binaries(section: Region) -> Iterator[list[Entry]]:
    """The entries of each fat binary that the linker has laid end to end in a section."""
    offset = _skip_padding(section, 0)
    while offset < section.size:
        magic, header_size, size = section.unpack(_HEADER, offset, "a fat binary's header")
        if magic != _MAGIC or header_size < _HEADER.size:
            raise BinaryError(f"the fat binary at byte {section.start + offset} is damaged")
        yield list(_entries(section.part(offset + header_size, size, "a fat binary")))
        offset = _skip_padding(section, offset + header_size + size)


def _skip_padding(section: Region, offset: int) -> int:
    while offset < section.size:
        chunk = section.part(offset, min(_PADDING_STEP, section.size - offset), "padding").read()
        rest = chunk.lstrip(b"\0")
        offset += len(chunk) - len(rest)
        if rest:
            break
    return offset


def _entries(body: Region) -> Iterator[Entry]:
    offset = 0
    while offset < body.size:
        fields = body.unpack(_ENTRY, offset, "a fat binary's entry")
        kind, header_size, size, compressed_size, minor, major, sm, flags, full_size = fields
        if header_size < _ENTRY.size:
            raise BinaryError(f"the fat binary entry at byte {body.start + offset} is damaged")
        stored = body.part(offset + header_size, size, "a fat binary's entry")
        if flags & (Flag.LZ4 | Flag.ZSTD):
            stored = stored.part(0, compressed_size, "compressed code")
        code = Code(sm, _suffix(flags), (major, minor) if kind == Kind.PTX else ())
        yield Entry(kind, code, flags, stored, full_size)
        offset += header_size + size


def _suffix(flags: int) -> str:
    if flags & Flag.ARCHITECTURE_SPECIFIC:
        return "a"
    return "f" if flags & Flag.FAMILY_SPECIFIC else ""
