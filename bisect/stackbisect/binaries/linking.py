"""What an ELF file needs at load time, and a digest of it that leaves out debugging data."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stackbisect.binaries.elf import Elf, read_elf
from stackbisect.binaries.names import printable
from stackbisect.binaries.region import BinaryError, Region

# They change with line numbers and the build's directory, and no program reads them.
_INCIDENTAL = re.compile(r"(?:\.rela?)?\.z?debug.*|\.note\.gnu\.build-id|\.gnu_debuglink")
_TAGS = {1: "", 15: "rpath ", 29: "runpath "}  # DT_NEEDED, DT_RPATH and DT_RUNPATH.


def linked_libraries(path: Path) -> list[str]:
    """The libraries by name, and the places where they are looked for."""
    with _opened(path, "its dynamic section") as elf:
        return [
            printable(_TAGS[tag] + name)
            for tag, text in elf.dynamic_strings(_TAGS)
            for name in text.split(":")
        ]


def code_digest(path: Path, own_directory: bytes) -> bytes:
    """Equal for two builds of the same code, each with its `own_directory` compiled in."""
    digest = hashlib.sha256()
    with _opened(path, "its sections") as elf:
        for name, size, contents in elf.all_sections():
            if not _INCIDENTAL.fullmatch(name):
                digest.update(f"{name} {size}".encode())
                digest.update(contents.read().replace(own_directory, b""))
    return digest.digest()


@contextmanager
def _opened(path: Path, wanted: str) -> Iterator[Elf]:
    try:
        with path.open("rb") as file:
            yield read_elf(Region.of_file(file))
    except (BinaryError, OSError) as error:
        raise BinaryError(f"{wanted} cannot be read ({error})") from error
