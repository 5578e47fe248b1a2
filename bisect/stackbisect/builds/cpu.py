"""Builds follow the CPU that compiles them, so only some can stand in for this host's own."""

import re
from collections.abc import Sequence
from itertools import combinations

Flags = tuple[str, ...]
_MACHINE_OPTION = re.compile(r"(?<![\w-])-m[a-z][\w.=-]*")


def within(flags: Flags) -> list[Flags]:
    """The flags of every CPU whose builds run on this one, the most alike first."""
    return [some for size in range(len(flags), -1, -1) for some in combinations(flags, size)]


def features_used(flags: Flags, commands: Sequence[str]) -> Flags:
    """Those of the compiling CPU's `flags` that the compiler was let use."""
    options = {it for line in commands for it in _MACHINE_OPTION.findall(line)}
    return tuple(it for it in flags if options & {f"-m{it}", "-march=native"})


class Likeness:
    """Keeps apart, in one run, builds that differ because their CPUs did: a search would put the
    difference down to a commit."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[Flags, frozenset[str]]] = {}

    def objection(self, project: str, flags: Flags, commands: Sequence[str]) -> str | None:
        if not commands:  # A wheel, or a build that shows none.
            return None
        options = frozenset(it for line in commands for it in _MACHINE_OPTION.findall(line))
        first_flags, first_options = self._first.setdefault(project, (flags, options))
        if flags == first_flags or options == first_options:
            return None
        differing = " ".join(sorted(options ^ first_options))
        return (
            f"it was compiled on another kind of CPU than this run's other builds, and differs in "
            f"{differing}; compile all revisions on one kind (`stackbisect cache fetch --compile`)"
        )


def listed(flags: Sequence[str]) -> str:
    return ", ".join(flags) or "none of the vector extensions"
