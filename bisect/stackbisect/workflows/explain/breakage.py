"""Foresees, without compiling it, that a part of a diff cannot build.

It goes by the names that the diff defines, and by the errors of the parts that were built. Such a
part is not tried while searching. The trials that confirm an answer are always run.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from stackbisect.sources.changes import Edit, FileDiff
from stackbisect.sources.repository import Repository
from stackbisect.workflows.explain.names import Ties

_C_OR_CMAKE = re.compile(r"\.(?:c|cc|cpp|cxx|cu|cuh|h|hh|hpp|cmake)$|(?:^|/)CMakeLists\.txt$")
_COMMENT = re.compile(r"//.*|#(?:\s.*|$)|^\s*/?\*.*")
_NAME = re.compile(r"(?:-D|\b)([A-Za-z_]\w{3,})")
_DEFINITION = re.compile(
    r"(?:(?<![\w-])-D|#\s*define\s+|\b(?:class|struct|enum)\s+|\b(?i:function|macro)\s*\(\s*)(\w+)"
    # A function, declared or defined: a type comes before its name.
    r"|^\s*(?!(?:return|else|throw|new|delete|case)\b)(?:[\w:<>]+[\s*&]+)+(?:\w+::)?(\w+)\s*\("
)
_QUOTED = re.compile(r"[\"'`\u2018](?:\w+::)*([A-Za-z_]\w{3,})[(\"'\u2019]")
_LONGEST_LINE, _MOST_NAMES = 300, 2000


@dataclass(frozen=True)
class _Name:
    """A name that only one side has. Its edits bring it if `is_new`, and else take it away."""

    is_new: bool
    defining: frozenset[Edit]
    mentioning: frozenset[Edit]

    def is_undefined(self, applied: Collection[Edit]) -> bool:
        there = {it for it in self.mentioning if (it in applied) == self.is_new}
        return bool(there) and there.isdisjoint(self.defining)


@dataclass
class _Error:
    """Builds failed over one name. `parts` are the edits of each, and `others` all their edits."""

    parts: list[frozenset[Edit]]
    others: set[Edit]


class Breakage:
    """Judges the parts of the diff from `old` to `new`, which are undone or else applied."""

    def __init__(self, mirror: Repository, files: Sequence[FileDiff], old: str, new: str) -> None:
        self._file = {edit: file for file in files for edit in file.edits}
        self._own = [it for it, file in self._file.items() if _C_OR_CMAKE.search(file.path)]
        self._mentions = {is_new: self._index(is_new, _NAME) for is_new in (False, True)}
        self._names = [*self._one_sided(mirror, old, True), *self._one_sided(mirror, new, False)]
        self._errors: dict[tuple[str, bool], _Error] = {}

    def ties(self) -> Ties:
        """Numbers the hunks of a file alike where one defines a name that the other uses."""
        groups: list[set[tuple[FileDiff, int | None]]] = []
        for name in self._names:
            for file in {self._file[it] for it in name.defining}:
                hunks = {(file, it.hunk) for it in name.mentioning if self._file[it] is file}
                joined = hunks.union(*(it for it in groups if it & hunks))
                groups = [*(it for it in groups if not it & hunks), joined]
        number = {hunk: at for at, group in enumerate(groups) if len(group) > 1 for hunk in group}
        places = {it: (self._file[it], it.hunk) for it in self._own}
        return Ties(set(), {it: number[place] for it, place in places.items() if place in number})

    def foresees(self, part: frozenset[Edit], undone: bool) -> bool:
        """Returns whether the part leaves a name undefined, or repeats an error that was seen."""
        applied = self._file.keys() - part if undone else part
        return any(it.is_undefined(applied) for it in self._names) or any(
            self._repeats(error, name, part, undone)
            for (name, was_undone), error in self._errors.items()
            if was_undone == undone
        )

    def learn(self, part: frozenset[Edit], undone: bool, error: str) -> None:
        """Records that the part did not build, for each name that the error quotes."""
        for name in _QUOTED.findall(error):
            if involved := part & self._mentioning(name):
                known = self._errors.setdefault((name, undone), _Error([], set()))
                known.parts.append(involved)
                known.others |= part

    def _repeats(self, error: _Error, name: str, part: frozenset[Edit], undone: bool) -> bool:
        """Returns whether the part has the edits that failed, and no new one that may mend them.

        Of a name that the part only brings in, each use fails alike.
        """
        involved = part & self._mentioning(name)
        is_unknown = name not in self._mentions[undone]
        is_same = bool(involved) if is_unknown else involved in error.parts
        return is_same and part <= error.others

    def _mentioning(self, name: str) -> set[Edit]:
        return {it for side in self._mentions.values() for it in side.get(name, ())}

    def _index(self, is_new: bool, pattern: re.Pattern[str]) -> dict[str, set[Edit]]:
        """Returns the edits by each name that the pattern finds on one side of them."""
        edits: dict[str, set[Edit]] = defaultdict(set)
        for edit in self._own:
            line = (edit.new_text if is_new else edit.old_text)[:_LONGEST_LINE]
            for found in pattern.finditer(_COMMENT.sub("", line)):
                edits[found[found.lastindex or 0]].add(edit)
        return dict(edits)

    def _one_sided(self, mirror: Repository, other: str, is_new: bool) -> Iterable[_Name]:
        """Yields the names that one side defines, and that the `other` side's files lack."""
        defined, mentions = self._index(is_new, _DEFINITION), self._mentions[is_new]
        names = sorted(defined.keys() & mentions.keys() - self._mentions[not is_new].keys())
        there = mirror.files_containing(other, names[:_MOST_NAMES])
        for name in (it for it in names[:_MOST_NAMES] if it not in there):
            yield _Name(is_new, frozenset(defined[name]), frozenset(mentions[name]))
