"""What an ELF file needs at load time, and a digest of it that leaves out debugging data."""

import hashlib
import re
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile

from stackbisect.binaries.names import printable
from stackbisect.binaries.region import BinaryError

# They change with line numbers and the build's directory, and no program reads them.
_INCIDENTAL = re.compile(r"(?:\.rela?)?\.z?debug.*|\.note\.gnu\.build-id|\.gnu_debuglink")
_TAGS = {"DT_NEEDED": "", "DT_RPATH": "rpath ", "DT_RUNPATH": "runpath "}
_DAMAGE = (ELFError, ValueError, OverflowError, AssertionError, OSError)


def linked_libraries(path: Path) -> list[str]:
    """The libraries by name, and the places where they are looked for."""
    try:
        with path.open("rb") as file:
            return [
                printable(prefix + name)
                for section in ELFFile(file).iter_sections()
                if isinstance(section, DynamicSection)
                for tag in section.iter_tags()
                if (prefix := _TAGS.get(tag.entry.d_tag)) is not None
                for name in getattr(tag, tag.entry.d_tag.removeprefix("DT_").lower()).split(":")
            ]
    except _DAMAGE as error:
        raise BinaryError(f"its dynamic section cannot be read ({error})") from error


def code_digest(path: Path, own_directory: bytes) -> bytes:
    """Equal for two builds of the same code, each with its `own_directory` compiled in."""
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            for section in ELFFile(file).iter_sections():
                if _INCIDENTAL.fullmatch(section.name):
                    continue
                empty = section["sh_type"] == "SHT_NOBITS"
                data = b"" if empty else section.data().replace(own_directory, b"")
                digest.update(f"{section.name} {section.data_size}".encode() + data)
    except _DAMAGE as error:
        raise BinaryError(f"its sections cannot be read ({error})") from error
    return digest.digest()
