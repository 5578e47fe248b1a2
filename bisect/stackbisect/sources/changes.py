"""The changes between two commits, in pieces that split: files, hunks, statements, lines."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from itertools import groupby

_OPENING, _CLOSING = "([{", ")]}"


class EditKind(StrEnum):
    ADDED = "added"
    REMOVED = "removed"
    CHANGED = "changed"
    NEW_FILE = "new file"
    DELETED_FILE = "deleted file"
    RENAMED = "renamed"
    MODE = "mode"
    CONTENTS = "contents"  # Of a binary file or a link, which have no lines.
    SUBMODULE = "submodule"


@dataclass(frozen=True, eq=False)
class Edit:
    """The least that can be applied or undone: one line, or one fact about a file.

    `old_at` and `new_at` count the lines before it on each side. Only a line has a `hunk`.
    """

    kind: EditKind
    old_text: str = ""
    new_text: str = ""
    hunk: int | None = None
    old_at: int = 0
    new_at: int = 0

    @property
    def takes_a_line(self) -> bool:
        return self.kind in (EditKind.REMOVED, EditKind.CHANGED)

    @property
    def gives_a_line(self) -> bool:
        return self.kind in (EditKind.ADDED, EditKind.CHANGED)

    @property
    def text(self) -> str:
        return self.old_text if self.kind is EditKind.REMOVED else self.new_text


@dataclass(frozen=True)
class Entry:
    """A path in a git tree."""

    path: str
    mode: str
    object: str


@dataclass(frozen=True, eq=False)
class FileDiff:
    """A side is None where the file is not there. Its lines come first among `edits`, in order."""

    path: str
    old: Entry | None
    new: Entry | None
    edits: tuple[Edit, ...]


@dataclass(frozen=True, eq=False)
class Change:
    """Some of one file's edits."""

    file: FileDiff
    edits: tuple[Edit, ...]

    @cached_property
    def parts(self) -> tuple["Change", ...]:
        """The next smaller pieces. A single edit is its own one part."""
        hunks = [tuple(it) for _, it in groupby(self.edits, lambda edit: edit.hunk or edit)]
        pieces = hunks if len(hunks) > 1 else _split_hunk(self.edits)
        return tuple(Change(self.file, piece) for piece in pieces)


def edits_of(changes: Iterable[Change]) -> frozenset[Edit]:
    return frozenset(edit for change in changes for edit in change.edits)


def changes_with(files: Iterable[FileDiff], edits: Collection[Edit]) -> list[Change]:
    """One for each file that has some of `edits`."""
    changes = (Change(file, tuple(it for it in file.edits if it in edits)) for file in files)
    return [change for change in changes if change.edits]


def _split_hunk(edits: Sequence[Edit]) -> list[tuple[Edit, ...]]:
    """Into pieces that are likely to build alone: a block's first and last line stay together."""
    statements = _statements(edits)
    if len(statements) > 1:
        return statements
    if len(edits) <= 2:
        return [(edit,) for edit in edits]
    if edits[-1].text.strip().startswith(tuple(_CLOSING)):
        return [*_statements(edits[1:-1]), (edits[0], edits[-1])]
    return [*_statements(edits[1:]), (edits[0],)]


def _statements(edits: Sequence[Edit]) -> list[tuple[Edit, ...]]:
    """A line starts one unless a bracket is open, or it is indented under an earlier line."""
    found: list[list[Edit]] = []
    old_depth = new_depth = indent = 0
    for edit in edits:
        own_indent = len(edit.text) - len(edit.text.lstrip())
        if not found or (edit.text.strip() and not (old_depth or new_depth or own_indent > indent)):
            found.append([])
            indent = own_indent
        found[-1].append(edit)
        old_depth = max(0, old_depth + _opened(edit.old_text))
        new_depth = max(0, new_depth + _opened(edit.new_text))
    return [tuple(statement) for statement in found]


def _opened(text: str) -> int:
    return sum(map(text.count, _OPENING)) - sum(map(text.count, _CLOSING))
