"""Finds the lines of build files that set the compiler flags which changed for a source."""

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import PurePosixPath

from stackbisect.journal.events.bisection import FlagChange
from stackbisect.sources.changes import Edit

# Without its dashes, as nvcc takes one or two. Some are quoted within the value of another.
_FLAG = re.compile(r"(?<![\w/.-])--?([A-Za-z][\w+=.-]*)")
# Flags that CMake writes for a property or a variable, so that no build file spells them.
_SETTINGS = {
    r"rdc=|dc$|relocatable-device-code": "SEPARABLE_COMPILATION",
    r"gencode|generate-code|arch=": "CUDA_ARCHITECTURES",
    r"std=": "_STANDARD",
    r"fPI[CE]$": "POSITION_INDEPENDENT_CODE",
    r"flto|dlto$": "INTERPROCEDURAL_OPTIMIZATION",
    r"fvisibility": "VISIBILITY_",
    r"O\w$|DNDEBUG$": "CMAKE_BUILD_TYPE",
}


def setting_flags_of(
    sources: Collection[str], changes: Sequence[FlagChange], edits: Iterable[Edit]
) -> set[Edit]:
    """Returns the edits that add or remove a flag which changed for a source of such a name."""
    changed: set[str] = set()
    for change in changes:
        if any(PurePosixPath(it).name in sources for it in change.subjects):
            changed |= _flags(*change.added) ^ _flags(*change.removed)
    settings = [
        setting
        for pattern, setting in _SETTINGS.items()
        if any(re.match(pattern, flag) for flag in changed)
    ]
    return {
        edit
        for edit in edits
        if changed & (_flags(edit.old_text) ^ _flags(edit.new_text))
        or any(it in text for it in settings for text in (edit.old_text, edit.new_text))
    }


def _flags(*texts: str) -> set[str]:
    return {flag for text in texts for flag in _FLAG.findall(text)}
