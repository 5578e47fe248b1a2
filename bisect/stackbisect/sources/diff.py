"""Reads what git says differs between two commits, as edits."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from stackbisect.sources.changes import Edit, EditKind, Entry, FileDiff
from stackbisect.sources.repository import Repository

_ABSENT, _SUBMODULE, _FILES = "000000", "160000", ("100644", "100755")
_INDEX = re.compile(r"index ([0-9a-f]+)\.\.([0-9a-f]+)")
_HUNK = re.compile(r"@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@")
_WORD = re.compile(r"\w+|\S")
_ALIKE = 0.5
_MOST_PAIRS_TO_COMPARE = 900
_WORDS_COMPARED = 60


@dataclass
class _Hunk:
    old_at: int
    new_at: int
    old: list[str] = field(default_factory=list)
    new: list[str] = field(default_factory=list)


def read_diff(mirror: Repository, old: str, new: str) -> list[FileDiff]:
    compare = ("diff-tree", "-r", "--find-renames", "--ignore-submodules=none")
    fields = iter(mirror.git(*compare, "--raw", "--no-abbrev", "-z", old, new).split("\0"))
    shape = ("--unified=0", "--full-index", "--histogram")
    hunks = _read_hunks(os.fsdecode(mirror.exchange(*compare, *shape, old, new, GIT_DIFF_OPTS="")))
    files = []
    for header in filter(None, fields):
        old_mode, new_mode, old_object, new_object, status = header[1:].split()
        old_path = next(fields)
        path = next(fields) if status.startswith("R") else old_path
        before = Entry(old_path, old_mode, old_object) if old_mode != _ABSENT else None
        after = Entry(path, new_mode, new_object) if new_mode != _ABSENT else None
        edits = _edits(before, after, hunks.get((old_object, new_object), []))
        files.append(FileDiff(path, before, after, tuple(edits)))
    return files


def _read_hunks(patch: str) -> dict[tuple[str, ...], list[_Hunk]]:
    """By the two sides' objects, which unlike paths are never quoted."""
    found: dict[tuple[str, ...], list[_Hunk]] = {}
    hunks: list[_Hunk] = []
    for line in patch.split("\n"):
        if line.startswith("diff --git "):
            hunks = []
        elif index := _INDEX.match(line):
            found[index.groups()] = hunks
        elif header := _HUNK.match(line):
            # An empty side gives the line before it, and any other its own first line.
            old_at, new_at = (int(header[at]) - (header[at + 1] != "0") for at in (1, 3))
            hunks.append(_Hunk(old_at, new_at))
        elif hunks and line.startswith(("-", "+")):
            (hunks[-1].old if line[0] == "-" else hunks[-1].new).append(line[1:])
    return found


def _edits(old: Entry | None, new: Entry | None, hunks: Sequence[_Hunk]) -> Iterator[Edit]:
    if new is None:
        yield Edit(EditKind.DELETED_FILE)
        return
    has_lines = bool(hunks) and all(side.mode in _FILES for side in (old, new) if side)
    for number, hunk in enumerate(hunks if has_lines else (), start=1):
        yield from _line_edits(number, hunk)
    if old is None:
        yield Edit(EditKind.NEW_FILE)
        return
    same_type = old.mode == new.mode or {old.mode, new.mode} == set(_FILES)
    if not has_lines and (old.object != new.object or not same_type):
        kind = EditKind.SUBMODULE if old.mode == new.mode == _SUBMODULE else EditKind.CONTENTS
        yield Edit(kind, old.object, new.object)
    if same_type and old.mode != new.mode:
        yield Edit(EditKind.MODE, old.mode, new.mode)
    if old.path != new.path:
        yield Edit(EditKind.RENAMED, old.path, new.path)


def _line_edits(number: int, hunk: _Hunk) -> Iterator[Edit]:
    """A line and the one that replaces it are one edit, since either alone seldom builds."""
    old = new = 0
    for old_end, new_end in [*_replacements(hunk.old, hunk.new), (len(hunk.old), len(hunk.new))]:
        # Unlike lines are taken for replacements too, if there are as many on both sides.
        paired = old_end - old == new_end - new
        while old < min(old_end + 1, len(hunk.old)) or new < min(new_end + 1, len(hunk.new)):
            where = (number, hunk.old_at + old, hunk.new_at + new)
            if not paired and old < old_end:
                yield Edit(EditKind.REMOVED, hunk.old[old], "", *where)
                old += 1
            elif not paired and new < new_end:
                yield Edit(EditKind.ADDED, "", hunk.new[new], *where)
                new += 1
            else:
                yield Edit(EditKind.CHANGED, hunk.old[old], hunk.new[new], *where)
                old, new = old + 1, new + 1


def _replacements(old: Sequence[str], new: Sequence[str]) -> list[tuple[int, int]]:
    """The places of lines that are alike, in order on both sides. The likest pairs go first."""
    if not 1 < len(old) * len(new) <= _MOST_PAIRS_TO_COMPARE:
        return []
    old_words, new_words = ([_WORD.findall(it)[:_WORDS_COMPARED] for it in s] for s in (old, new))
    scored = [
        (-likeness, abs(i - j), i, j)
        for i, before in enumerate(old_words)
        for j, after in enumerate(new_words)
        if before and (likeness := _likeness(before, after)) > _ALIKE
    ]
    pairs: list[tuple[int, int]] = []
    for *_, i, j in sorted(scored):
        if all((i - other_i) * (j - other_j) > 0 for other_i, other_j in pairs):
            pairs.append((i, j))
    return sorted(pairs)


def _likeness(before: Sequence[str], after: Sequence[str]) -> float:
    """A line that only grew or shrank at its end is still the same line."""
    ratio = SequenceMatcher(None, before, after).quick_ratio()
    shared = min(len(before), len(after))
    grew = shared > 1 and before[:shared] == after[:shared]
    return max(ratio, (1 + _ALIKE) / 2) if grew else ratio
