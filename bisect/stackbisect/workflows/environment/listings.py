"""The sides of a comparison that the user already has: lock files, listings and environments."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from stackbisect.config.cell import Cell
from stackbisect.journal.directory import SIDES
from stackbisect.journal.events.environment import SidesListed
from stackbisect.model.errors import UsageError
from stackbisect.model.progress import Progress
from stackbisect.runtimes.listings.differences import listed_differences
from stackbisect.runtimes.listings.environments import is_environment
from stackbisect.runtimes.listings.formats import JSON_LIST, read_listing
from stackbisect.runtimes.listings.listing import Listing, markers_of
from stackbisect.runtimes.listings.saved import SavedFiles
from stackbisect.runtimes.overlay.installed import UserPython, find_python
from stackbisect.runtimes.packages.differences import likeliest_first
from stackbisect.runtimes.rebuilt.bases import python_for
from stackbisect.runtimes.rebuilt.runtime import Plan, RebuiltRuntime
from stackbisect.workflows.environment.sides import Sides
from stackbisect.workflows.probe.result import claims_to_be_a_result, read_saved

_VERSION = re.compile(r"3\.\d+(\.\d+)?")
_FINGERPRINTS = "environments.json"


def may_be_a_listing(path: Path) -> bool:
    """Returns whether the path is an environment, or a file that is no result of `probe`."""
    if is_environment(path) or not path.is_file():
        return is_environment(path)
    try:
        text = read_saved(path)
    except UsageError:
        return True
    return bool(JSON_LIST.match(text)) or not claims_to_be_a_result(text)


def is_a_listing(path: Path) -> bool:
    with suppress(UsageError):
        return bool(read_listing(str(path), SavedFiles()))
    return False


def compared_listings(run: Path) -> bool:
    return (run / SIDES).is_dir()


class TwoListings:
    """Two listings, each read for the Python that it will have.

    `python` is the user's choice for the files: a path or a version. A run that is `resumed` gives
    the files as it has kept them.
    """

    def __init__(self, names: Sequence[str], python: str | None, resumed: Path | None) -> None:
        self._files = SavedFiles(resumed and resumed / SIDES)
        version = python if python and _VERSION.fullmatch(python) else None
        self._is_named = bool(python and not version)
        self._own = find_python(python) if self._is_named else _current_python()
        at_hand = self._own.markers["python_full_version"]
        a, b = (read_listing(it, self._files, markers_of(version or at_hand)) for it in names)
        self._versions = [
            (version or at_hand)
            if python and not (it.environment or it.has_conda_packages)
            else python_for(it, other, at_hand)
            for it, other in ((a, b), (b, a))
        ]
        self._listings = [
            it if it.environment else read_listing(it.name, self._files, markers_of(its_python))
            for it, its_python in zip((a, b), self._versions, strict=True)
        ]

    @property
    def listed(self) -> SidesListed:
        """What differs, as far as the listings tell without being installed."""
        loose = (it.name for it in self._listings if it.loose)
        return self._listed(f"{it} leaves versions open, so more may differ." for it in loose)

    @property
    def may_have_torch(self) -> bool:
        return any(
            it.partial or "torch" in it.pip or "pytorch" in it.conda for it in self._listings
        )

    def sides(self, cell: Cell, progress: Progress) -> Sides:
        plan = Plan(self._listings, self._versions, self._own, self._is_named, cell)
        runtime = RebuiltRuntime(plan, progress)
        return Sides(self._listed(()), runtime, runtime.mixer, self._keep)

    def _listed(self, more: Iterable[str]) -> SidesListed:
        a, b = self._listings
        suspects = tuple(likeliest_first(listed_differences(a, b)))
        untold = filter(None, (_what_is_untold(a, b), _what_is_untold(b, a)))
        notes = tuple(dict.fromkeys([*a.notes, *b.notes, *untold, *more]))
        facts = tuple((it.name, it.format) for it in self._listings)
        return SidesListed(a.name, b.name, suspects, facts, notes=notes)

    def why_not_resume(self, run: Path) -> str | None:
        """Returns what has changed since that run started, if anything."""
        if changed := self._files.differ_from(run / SIDES):
            return f"{changed[0]} has changed since it started"
        then = {}
        with suppress(OSError, ValueError):
            then = json.loads((run / SIDES / _FINGERPRINTS).read_bytes())
        changed = [python for python, it in self._fingerprints.items() if then.get(python) != it]
        return f"the packages of {changed[0]} have changed since it started" if changed else None

    @cached_property
    def _fingerprints(self) -> dict[str, str]:
        pythons = (it.environment or self._own for it in self._listings)
        return {it.executable: it.code().fingerprint for it in pythons}

    def _keep(self, run: Path) -> None:
        self._files.keep(run / SIDES)
        (run / SIDES / _FINGERPRINTS).write_text(json.dumps(self._fingerprints, indent=1) + "\n")


def _current_python() -> UserPython:
    try:
        return find_python()
    except UsageError:
        return find_python(sys.executable)


def _what_is_untold(listing: Listing, other: Listing) -> str | None:
    if listing.partial:
        return f"{listing.name} shows only some packages, so others may differ too."
    if listing.omits_pip and other.pip:
        return f"{listing.name} leaves out pip's packages, so these may differ too."
    return None
