"""Where revisions come from."""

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
    yield name
    yield name[1:] if name.startswith("v") else f"v{name}"


def unknown_revision(name: str, known: Iterable[str], where: str, hint: str = "") -> UsageError:
    names = list(known)
    near = get_close_matches(name, names, n=3, cutoff=0.5)
    if near:
        remedy = f"Did you mean {' or '.join(near)}?"
    else:
        remedy = f"It has {', '.join(names[-5:])}, among others." if names else "It is empty."
    return UsageError(f"There is no revision {name!r} in {where}.", f"{remedy} {hint}".strip())
