"""Where revisions come from."""

import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Protocol

from stackbisect.errors import UsageError
from stackbisect.sources.repository import Repository


class Origin(Protocol):
    @property
    def description(self) -> str: ...

    @property
    def mirror(self) -> Repository: ...

    @property
    def submodule_base(self) -> str:
        """What relative submodule URLs start from."""

    @property
    def local(self) -> Path | None:
        """The user's own copy, which is only ever read."""

    def resolve(self, name: str | None) -> str:
        """Bring a revision into the mirror and return its commit. None is the newest."""

    def connect(self, first: str, second: str) -> None:
        """Bring in the history between two commits that were resolved."""


def spellings(name: str) -> Iterator[str]:
    """What was typed comes first. Then a version's `v` and its letter case may differ."""
    toggled = name[1:] if name.startswith("v") else f"v{name}"
    names = [name, toggled, re.sub(r"(?i)^head(?=$|[~^@])", "HEAD", name)]
    if version := re.fullmatch(r"v?([0-9]+[.].*|(?<=v)[0-9].*)", name.lower()):
        names += [f"v{version[1]}", version[1], f"V{version[1]}"]
    return iter(dict.fromkeys(names))


def unknown_revision(name: str, known: Iterable[str], where: str, hint: str = "") -> UsageError:
    names = list(known)
    near = get_close_matches(name, names, n=3, cutoff=0.5)
    if near:
        remedy = f"Did you mean {' or '.join(near)}?"
    else:
        remedy = f"It has {', '.join(names[-5:])}, among others." if names else "It is empty."
    return UsageError(f"There is no revision {name!r} in {where}.", f"{remedy} {hint}".strip())
