"""Parts of a diff as people read them."""

from collections.abc import Sequence
from itertools import islice

from stackbisect.record.explanation import Line, Lines
from stackbisect.sources.changes import Change, Edit, EditKind, FileDiff
from stackbisect.wording import count

_LISTED = 500
_LONGEST_TEXT = 1000
_KINDS_OF_ENTRY = {"120000": "link", "160000": "submodule"}


def list_lines(changes: Sequence[Change]) -> Lines:
    """In the order of the diff."""
    edits = [(change.file, edit) for change in changes for edit in change.edits]
    edits.sort(key=lambda it: (it[0].path, it[1].hunk or 0, it[1].new_at, it[1].old_at))
    listed = tuple(_line(file, edit) for file, edit in islice(edits, _LISTED))
    return Lines(len(edits), len({change.file for change in changes}), listed)


def describe(changes: Sequence[Change]) -> str:
    """Such as "3 changes in src/a.c"."""
    lines = list_lines(changes)
    first = lines.listed[0]
    if lines.count == 1:
        return f"{first.path}:{first.line}" if first.line else f"{first.path} ({first.change})"
    where = first.path if lines.file_count == 1 else count(lines.file_count, "file")
    return f"{count(lines.count, 'change')} in {where}"


def _line(file: FileDiff, edit: Edit) -> Line:
    if not edit.hunk:
        return Line(file.path, None, _whole(file, edit), edit.kind)
    number = 1 + (edit.old_at if edit.kind is EditKind.REMOVED else edit.new_at)
    if edit.kind is not EditKind.CHANGED:
        return Line(file.path, number, _plain(edit.text), edit.kind)
    old, new = _plain(edit.old_text), _plain(edit.new_text)
    if old == new:  # Only the ending differs, which must then be seen.
        old, new = (
            it.replace("\r", "\\r")[:_LONGEST_TEXT] for it in (edit.old_text, edit.new_text)
        )
    return Line(file.path, number, new, edit.kind, old)


def _plain(text: str) -> str:
    return text.removesuffix("\r")[:_LONGEST_TEXT]


def _whole(file: FileDiff, edit: Edit) -> str:
    old, new = (_KINDS_OF_ENTRY.get(it.mode if it else "", "file") for it in (file.old, file.new))
    return {
        EditKind.NEW_FILE: f"the {new} is new",
        EditKind.DELETED_FILE: f"the {old} is deleted",
        EditKind.RENAMED: f"the {new} is renamed from {edit.old_text}",
        EditKind.MODE: f"the mode goes from {edit.old_text[3:]} to {edit.new_text[3:]}",
        EditKind.SUBMODULE: f"the submodule moves: {edit.old_text[:12]}..{edit.new_text[:12]}",
        EditKind.CONTENTS: f"the {old} becomes a {new}"
        if old != new
        else f"the {'binary file' if new == 'file' else new} changes",
    }[edit.kind]
