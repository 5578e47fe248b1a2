"""Packs files as a tar stream for a node, with this machine's paths changed to the node's.

An unprivileged user cannot make this machine's paths there, and many hosts and most pods forbid the
namespaces that could fake them. So text files, links and the library paths of binaries are
rewritten on the way.
"""

import hashlib
import os
import re
import stat
import tarfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import IO

from stackbisect.builds.relocation import PathMap, relocated_text
from stackbisect.executors.remote.trees import link_target
from stackbisect.model.errors import InfraError

LARGEST_TEXT = 16 << 20
END = bytes(tarfile.RECORDSIZE)
_BLOCK = 1 << 20
_HOME = re.compile(rb"(?m)^(home *= *)(.*)$")


class Packer:
    """Makes the members of one archive. `rewritten` gets the names of those that it changes or
    adds. `roots` gives the node's path of each directory that is copied in part."""

    def __init__(self, paths: Mapping[str, str], roots: Mapping[str, str]) -> None:
        self._map, self._roots = PathMap(paths, ()), PathMap({**roots, **paths}, ())
        moved = [Path(old) for old, new in paths.items() if old != new]
        self._marks = [bytes(it) for it in moved if not set(it.parents).intersection(moved)]
        self.rewritten: set[str] = set()

    def member(self, path: Path, name: str, follow: bool = False) -> Iterator[bytes]:
        """Yields the bytes of a file, link or directory. One that has vanished is left out."""
        try:
            status = path.stat() if follow else path.lstat()
            if stat.S_ISDIR(status.st_mode):
                yield _header(name, tarfile.DIRTYPE, status)
            elif stat.S_ISLNK(status.st_mode):
                yield _header(name, tarfile.SYMTYPE, status, target=self._target(path, name))
            elif stat.S_ISREG(status.st_mode):
                with path.open("rb") as file:
                    yield from self._file(path, name, file)
        except FileNotFoundError:
            return
        except PermissionError as error:
            raise InfraError(
                f"{path} cannot be copied to a node: {error.strerror}.", "Make it readable."
            ) from error

    def _target(self, link: Path, name: str) -> str:
        text = os.readlink(link)  # noqa: PTH115 - A Path would lose a trailing slash.
        if not self._map.paths:
            return text
        target = str(link_target(link, text))
        there, beside = self._map.of(target), self._roots.of(str(link.parent))
        if there == os.path.normpath(PurePosixPath(beside, text)):
            return text
        self.rewritten.add(name)
        return there

    def _file(self, path: Path, name: str, file: IO[bytes]) -> Iterator[bytes]:
        status, start = os.fstat(file.fileno()), file.read(1024)
        if b"\0" not in start and status.st_size <= LARGEST_TEXT:
            data = start + file.read()
            if (moved := self._text(path, data)) != data:
                self.rewritten.add(name)
            yield small_file(name, moved, status)
            return
        patches: dict[int, bytes] = {}
        if start.startswith(b"\x7fELF") and self._marks:
            yield from self._library_paths(path, name, file, patches)
        yield _header(name, tarfile.REGTYPE, status, status.st_size)
        position = file.seek(0)
        for offset, patch in [*sorted(patches.items()), (status.st_size, b"")]:
            while position < offset:
                if not (block := file.read(min(_BLOCK, offset - position))):
                    raise InfraError(f"{path} changed while it was copied.", "Try again.")
                position += len(block)
                yield block
            position = file.seek(offset + len(patch))
            yield patch
        yield bytes(-status.st_size % tarfile.BLOCKSIZE)

    def _text(self, path: Path, data: bytes) -> bytes:
        if path.name == "pyvenv.cfg" and self._map.paths:
            return _HOME.sub(lambda it: it[1] + self._roots.applied(it[2]), data)
        if b"\0" in data or not any(mark in data for mark in self._marks):
            return data
        return relocated_text(data, self._map)

    def _library_paths(
        self, path: Path, name: str, file: IO[bytes], patches: dict[int, bytes]
    ) -> Iterator[bytes]:
        """Adds patches for the directories in which a binary looks for libraries.

        The list cannot grow. So a directory whose path is longer on the node is reached through a
        link beside the binary, and this yields those links.
        """
        for kind, offset, text in _dynamic_strings(file):
            if kind == "DT_NEEDED":
                if self._map.of(text) != text:
                    raise InfraError(
                        f"{path} cannot run on a node, as it loads {text} by its path.",
                        "Give that library a SONAME, or link it with -L and -l.",
                    )
                continue
            searched = []
            for old in text.split(":"):
                new = old if old.startswith("/usr/") else self._roots.of(old)
                if len(os.fsencode(new)) > len(os.fsencode(old)):
                    short = f".{hashlib.sha256(os.fsencode(new)).hexdigest()}"
                    short = short[: min(max(len(old) - len("$ORIGIN/"), 3), 9)]
                    link = str(PurePosixPath(name).with_name(short))
                    if link not in self.rewritten:  # BusyBox's tar refuses to make it twice.
                        self.rewritten.add(link)
                        yield _header(link, tarfile.SYMTYPE, None, target=new)
                    new = f"$ORIGIN/{short}"
                searched.append(new)
            patch = os.fsencode(":".join(searched))
            if patch != os.fsencode(text) and len(patch) <= len(os.fsencode(text)):
                patches[offset] = patch + b"\0"
                self.rewritten.add(name)


def small_file(name: str, data: bytes, status: os.stat_result | None = None) -> bytes:
    """Returns an archive's member with this content."""
    padding = bytes(-len(data) % tarfile.BLOCKSIZE)
    return _header(name, tarfile.REGTYPE, status, len(data)) + data + padding


def _header(
    name: str, kind: bytes, status: os.stat_result | None, size: int = 0, target: str = ""
) -> bytes:
    member = tarfile.TarInfo(name)
    member.type, member.size, member.linkname = kind, size, target
    if status:
        member.mtime = max(int(status.st_mtime), 0)
        member.mode = status.st_mode & 0o777 | (0o700 if kind == tarfile.DIRTYPE else 0o600)
    return member.tobuf(tarfile.GNU_FORMAT)


def _dynamic_strings(file: IO[bytes]) -> list[tuple[str, int, str]]:
    """Returns the kind, offset and text of each library and search path that a binary names."""
    from elftools.common.exceptions import ELFError  # It is slow to import.
    from elftools.elf.dynamic import DynamicSection
    from elftools.elf.elffile import ELFFile

    found = []
    try:
        binary = ELFFile(file)
        for section in binary.iter_sections("SHT_DYNAMIC") if binary["e_phnum"] else ():
            assert isinstance(section, DynamicSection)
            strings = binary.get_section(section["sh_link"])["sh_offset"]
            for tag in section.iter_tags():
                if (kind := tag["d_tag"]) in ("DT_NEEDED", "DT_RPATH", "DT_RUNPATH"):
                    found.append((kind, strings + tag["d_val"], vars(tag)[kind[3:].lower()]))
    except ELFError:
        return []
    return found
