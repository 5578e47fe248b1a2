"""Rewrites the paths in a build from another machine, so that it runs from this one's cache."""

import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_LONGEST_SHEBANG = 127


class NotRelocatableError(Exception):
    """A binary depends on a path of the machine that compiled it."""


@dataclass(frozen=True)
class PathMap:
    """Maps the compiling machine's directories to this one's.

    `outputs` are those of its directories that held builds, which no binary may have compiled in.
    """

    paths: Mapping[str, str]
    outputs: Sequence[str]

    def applied(self, data: bytes) -> bytes:
        """Returns `data` with each whole path replaced, the longest match first."""
        new = {os.fsencode(old): os.fsencode(it) for old, it in self.paths.items()}
        if not any(old in data for old in new):  # Far quicker than the pattern.
            return data
        longest_first = b"|".join(map(re.escape, sorted(new, key=len, reverse=True)))
        whole = rb"(?:(?<![\w./-])|(?<=-[IL])|(?<=://))(?:%s)(?![\w.-])" % longest_first
        return re.sub(whole, lambda found: new[found[0]], data)

    def of(self, text: str) -> str:
        return os.fsdecode(self.applied(os.fsencode(text)))


def relocate(output: Path, mapping: PathMap, on_path: Sequence[str]) -> tuple[str, ...]:
    """Rewrites the text files and links in `output`, and checks its binaries.

    Returns the directories that the loader must search besides those `on_path`.
    """
    if all(old == new for old, new in mapping.paths.items()):
        return ()
    directories: list[str] = []
    for path in sorted(output.rglob("*")):
        if path.is_symlink():
            if (target := mapping.of(old := str(path.readlink()))) != old:
                path.unlink()
                path.symlink_to(target)
        elif path.is_file() and path.suffix != ".pyc":  # Python corrects those as it loads them.
            data = path.read_bytes()
            if not any(os.fsencode(old) in data for old in mapping.paths):
                continue
            if b"\0" in data:
                directories += _library_directories(path.name, data, mapping, on_path)
            else:
                _rewrite(path, relocated_text(data, mapping))
    return tuple(dict.fromkeys(directories))


def relocated_text(data: bytes, mapping: PathMap) -> bytes:
    """Returns a text file with its paths replaced, and a shebang line that still works."""
    moved = mapping.applied(data)
    first_line = moved.partition(b"\n")[0]
    if moved.startswith(b"#!/bin/sh\n'''exec' /"):  # As pip starts a Python with a long path.
        return re.sub(rb"(?<='''exec' )(.+)(?= \"\$0\")", rb'"\1"', moved, count=1)
    if not data.startswith(b"#!") or data.startswith(first_line + b"\n"):
        return moved
    program = mapping.applied(data[2:].split(maxsplit=1)[0])
    if b" " not in program and len(first_line) <= _LONGEST_SHEBANG:
        return moved
    # The kernel cannot start such a path. A task has the same program first on its PATH.
    options = first_line.partition(program)[2]
    start = b"#!/usr/bin/env " + (b"-S " if options.strip() else b"")
    return start + program.rpartition(b"/")[2] + options + moved[len(first_line) :]


def _rewrite(path: Path, data: bytes) -> None:
    mode = path.stat().st_mode
    path.unlink()  # It may be read-only, or have another name that is rewritten in its turn.
    path.write_bytes(data)
    path.chmod(mode)


def _library_directories(
    name: str, data: bytes, mapping: PathMap, on_path: Sequence[str]
) -> Iterator[str]:
    """Yields the directories to which the libraries that a binary needs have moved."""
    needed, searched = _dynamic_section(data)
    for old in mapping.outputs:
        beyond_the_loader = data.count(os.fsencode(old)) > ":".join(searched).count(old)
        if mapping.of(old) != old and beyond_the_loader:
            raise NotRelocatableError(f"{name} has the path {old} compiled in")
    for library in needed:
        if mapping.of(library) != library:
            raise NotRelocatableError(f"{name} loads {library} by its path")
        places = [it for it in searched if Path(mapping.of(it), library).exists()]
        moved = [mapping.of(it) for it in places[:1] if mapping.of(it) != it]
        if moved and not any(Path(it, library).exists() for it in on_path):
            yield moved[0]


def _dynamic_section(data: bytes) -> tuple[list[str], list[str]]:
    """Returns the libraries that a binary needs, and the directories where it looks for them."""
    from elftools.common.exceptions import ELFError  # It is slow to import.
    from elftools.elf.dynamic import DynamicSection
    from elftools.elf.elffile import ELFFile

    try:
        sections = ELFFile(io.BytesIO(data)).iter_sections()
        tags = [tag for it in sections if isinstance(it, DynamicSection) for tag in it.iter_tags()]
    except ELFError:
        return [], []
    needed = [vars(tag)["needed"] for tag in tags if "needed" in vars(tag)]
    paths = [vars(tag)[kind] for tag in tags for kind in ("rpath", "runpath") if kind in vars(tag)]
    return needed, [directory for path in paths for directory in path.split(":")]
