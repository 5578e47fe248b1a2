"""Fits a build from another machine to this one's paths.

Text files and links are rewritten. Programs and libraries stay as they were compiled: the
directories that their search paths named are given to the loader instead.
"""

import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_LONGEST_SHEBANG = 127


class NotRelocatableError(Exception):
    pass


@dataclass(frozen=True)
class Move:
    """`paths` maps that machine's directories to this one's. `outputs` are those of builds."""

    paths: Mapping[str, str]
    outputs: Sequence[str]

    def applied(self, data: bytes) -> bytes:
        new = {os.fsencode(old): os.fsencode(it) for old, it in self.paths.items()}
        longest_first = b"|".join(map(re.escape, sorted(new, key=len, reverse=True)))
        whole = rb"(?:(?<![\w./-])|(?<=-[IL])|(?<=://))(?:%s)(?![\w.-])" % longest_first
        return re.sub(whole, lambda found: new[found[0]], data)

    def of(self, text: str) -> str:
        return os.fsdecode(self.applied(os.fsencode(text)))


def relocate(output: Path, move: Move, on_path: Sequence[str]) -> tuple[str, ...]:
    """Returns the directories that the loader must search besides those `on_path`."""
    if all(old == new for old, new in move.paths.items()):
        return ()
    directories: list[str] = []
    for path in sorted(output.rglob("*")):
        if path.is_symlink():
            if (target := move.of(old := str(path.readlink()))) != old:
                path.unlink()
                path.symlink_to(target)
        elif path.is_file() and path.suffix != ".pyc":  # Python corrects those as it loads them.
            data = path.read_bytes()
            if not any(os.fsencode(old) in data for old in move.paths):
                continue
            if b"\0" in data:
                directories += _library_directories(path.name, data, move, on_path)
            else:
                _rewrite(path, _text(data, move))
    return tuple(dict.fromkeys(directories))


def _text(data: bytes, move: Move) -> bytes:
    moved = move.applied(data)
    first_line = moved.partition(b"\n")[0]
    if moved.startswith(b"#!/bin/sh\n'''exec' /"):  # As pip starts a Python with a long path.
        return re.sub(rb"(?<='''exec' )(.+)(?= \"\$0\")", rb'"\1"', moved, count=1)
    if not data.startswith(b"#!") or data.startswith(first_line + b"\n"):
        return moved
    program = move.applied(data[2:].split(maxsplit=1)[0])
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
    name: str, data: bytes, move: Move, on_path: Sequence[str]
) -> Iterator[str]:
    needed, searched = _dynamic_section(data)
    for old in move.outputs:
        beyond_the_loader = data.count(os.fsencode(old)) > ":".join(searched).count(old)
        if move.of(old) != old and beyond_the_loader:
            raise NotRelocatableError(f"{name} has the path {old} compiled in")
    for library in needed:
        if move.of(library) != library:
            raise NotRelocatableError(f"{name} loads {library} by its path")
        places = [it for it in searched if Path(move.of(it), library).exists()]
        moved = [move.of(it) for it in places[:1] if move.of(it) != it]
        if moved and not any(Path(it, library).exists() for it in on_path):
            yield moved[0]


def _dynamic_section(data: bytes) -> tuple[list[str], list[str]]:
    """The libraries that a program or library needs, and where it looks for them."""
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
