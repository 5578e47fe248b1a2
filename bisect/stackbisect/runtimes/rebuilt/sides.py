"""Settles which packages each side has here, and installs those that no environment has yet.

A package that cannot be had for one side is held as the other side has it. It is then no
difference that a trial could blame, and the notes name it.
"""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from stackbisect.config.cell import Cell
from stackbisect.model.errors import UsageError
from stackbisect.model.progress import Progress
from stackbisect.model.wording import count, some_of
from stackbisect.runtimes.listings.differences import pip_difference
from stackbisect.runtimes.listings.environments import entry_of, is_edited
from stackbisect.runtimes.listings.listing import Listing, PipEntry, public
from stackbisect.runtimes.overlay.assemble import Distribution
from stackbisect.runtimes.overlay.followers import Followers
from stackbisect.runtimes.overlay.installed import Installed, is_met
from stackbisect.runtimes.overlay.prefixes import BuildEnvironment, package_at
from stackbisect.runtimes.overlay.runtime import SETUPTOOLS, OverlayRuntime
from stackbisect.runtimes.overlay.twins import twins_among
from stackbisect.runtimes.packages.lock import Lock, package_name
from stackbisect.runtimes.rebuilt.bases import Base
from stackbisect.runtimes.rebuilt.supply import Supplier, SupplyOn, Wanted
from stackbisect.storage.cache.files import content_key, write_atomically
from stackbisect.system.parallel import in_parallel
from stackbisect.system.redaction import shortened

_AT_ONCE = 4
_LISTED_FOR_EACH_HOLE = 10  # A file of pins with fewer missing dependencies is a freeze.
_NAMED_IN_FULL = 6


@dataclass
class Side:
    """One side as it is made here. `packages` has what is installed for each of `wanted`."""

    listing: Listing
    base: Base
    wanted: dict[str, Wanted] = field(default_factory=dict)
    packages: dict[str, Installed] = field(default_factory=dict)

    def entry(self, name: str) -> PipEntry | None:
        return self.wanted[name].entry if name in self.wanted else None

    def want(self, entry: PipEntry) -> None:
        self.wanted[entry.name] = Wanted(entry, self.listing.options)
        self.packages.pop(entry.name, None)

    def hold_as(self, other: "Side", name: str) -> None:
        """Gives this side the other's package of that name, or none."""
        self.wanted.pop(name, None)
        self.packages.pop(name, None)
        if name in other.packages:
            self.wanted[name], self.packages[name] = other.wanted[name], other.packages[name]


class Settling:
    """Makes two `sides`. `notes` say where they are not as listed, and why.

    What is resolved is kept in the folder `answers`, so that a resumed run gets the same.
    """

    def __init__(
        self,
        listings: Sequence[Listing],
        bases: Sequence[Base],
        supplier: Supplier,
        progress: Progress,
        answers: Path,
        log: Path,
    ) -> None:
        self.sides = [Side(*it) for it in zip(listings, bases, strict=True)]
        self.notes = [*dict.fromkeys(it.note for it in bases if it.note)]
        self._supplier, self._progress, self._log = supplier, progress, log
        self._answers = answers
        self._prefixes: dict[Installed, Path] = {}
        self._lacking: dict[tuple[str, str], str] = {}
        self._kept: dict[str, Installed] = {}
        a, b = sorted(self.sides, key=_least_known_last)
        for side, other in ((a, b), (b, a)):
            self._settle(side, other)
        self._hold_what_is_lacking()
        self._share()
        self._take_notes()

    def _settle(self, side: Side, other: Side) -> None:
        listing, theirs = side.listing, side.base.python.packages
        if listing.has_conda_packages:
            for it in (it for it in theirs.values() if it.by_conda):
                side.want(entry_of(it))
        inherited = self._inherit(side, other)
        for entry in listing.pip.values():
            if not entry.is_open:
                side.want(entry if entry.installed else self._as_at_hand(entry, side, other))
        self._install(side, other)
        if not listing.resolved:
            self._complete(side, other, inherited)

    def _inherit(self, side: Side, other: Side) -> set[str]:
        """Gives a side the packages that its listing would not show, as the other side has them, or
        else its base. Returns their names."""
        listing = side.listing
        theirs = side.base.python.packages
        known = {name: entry_of(it) for name, it in theirs.items() if other.listing.may_have(name)}
        known |= {name: it for name, it in other.listing.pip.items() if not it.is_open}
        known |= {name: it.entry for name, it in other.wanted.items()}
        if "setuptools" in listing.omits and other.listing.may_have("setuptools"):
            known.setdefault("setuptools", _DEFAULT_SETUPTOOLS)  # Its venv had one.
        names = {it for it in known if listing.may_have(it)} - {*listing.pip, *side.wanted}
        for name in names:
            condas = it if (it := known[name].installed) and it.by_conda else None
            if condas and listing.has_conda_packages:  # It would have listed that.
                continue
            if condas and condas.is_compiled and condas is not theirs.get(name):
                side.want(replace(known[name], installed=None))
            else:
                side.wanted[name] = other.wanted.get(name) or Wanted(
                    self._as_at_hand(known[name], side, other), other.listing.options
                )
        return names

    def _as_at_hand(self, entry: PipEntry, side: Side, other: Side) -> PipEntry:
        """Returns the entry as the user has it installed, or as the other side tells more of it."""
        twin = other.listing.pip.get(entry.name)
        if twin and twin.source and not (entry.source or side.listing.shows_sources):
            entry = entry if pip_difference(entry, twin, False) else twin
        if twin and twin.source == entry.source and _is_a_directory(entry) and not twin.installed:
            # A project that both name as ".", say, is the one checkout that is here now.
            entry = twin = self.sides[1].listing.pip[entry.name]
        there = side.base.python.packages.get(entry.name)
        if not there or side.base.recipe or entry.installed:
            return entry
        is_a_side = other.listing.environment is side.base.python
        is_shared = bool(twin and not pip_difference(entry, twin))
        is_same = not pip_difference(entry_of(there), entry, is_a_side or bool(entry.source))
        if not (is_same or (is_shared and entry.source and there.local)):
            return entry
        if not (is_shared or is_a_side) and is_edited(there):  # The version would get the blame.
            return entry
        if there.local and not is_a_side:
            self._kept[entry.name] = there
        return entry_of(there)

    def _install(self, side: Side, other: Side) -> None:
        """Installs what the side wants and lacks. A source archive that does not build in isolation
        is tried again beside the rest."""
        for name, it in side.wanted.items():
            if it.entry.installed:
                side.packages[name] = it.entry.installed
        waiting = [it for name, it in side.wanted.items() if name not in side.packages]
        doing = f"installing {count(len(waiting), 'package')} of {side.listing.name}"
        with self._progress.activity(doing):
            needs_the_rest = in_parallel(lambda it: self._try(side, other, it), waiting, _AT_ONCE)
            for wanted in (it for it, again in zip(waiting, needs_the_rest, strict=True) if again):
                self._try(side, other, wanted, self._beside(side))

    def _try(
        self, side: Side, other: Side, wanted: Wanted, beside: BuildEnvironment | None = None
    ) -> bool:
        """Installs a package, or notes why it cannot be. Returns whether its build asked for the
        other packages."""
        entry, asked = wanted.entry, list[bool]()

        def not_yet() -> str:
            asked.append(True)
            raise UsageError("It does not build.", "")

        try:
            twin = other.listing.pip.get(entry.name)
            is_shared = not twin or twin.source == entry.source or twin.path == entry.path
            is_shared |= not pip_difference(entry, twin, other.listing.shows_sources)
            if _is_a_directory(entry) and not is_shared:
                raise UsageError("A directory may have changed since it was installed.", "")
            how = (side.base.python, beside or BuildEnvironment("", not_yet), self._log)
            prefix = self._supplier.prefix(wanted, *how)
        except UsageError as error:
            self._lacking[entry.name, entry.shown] = error.cause
            return bool(asked)
        self._lacking.pop((entry.name, entry.shown), None)
        side.packages[entry.name] = package = package_at(prefix)
        self._prefixes[package] = prefix
        if package.editable:
            self._kept[entry.name] = package
        return False

    def _beside(self, side: Side) -> BuildEnvironment:
        wanted, python = [side.wanted[it] for it in side.packages], side.base.python
        supply = SupplyOn(self._supplier, python, wanted)
        runtime = OverlayRuntime(python, self._supplier.indexes(side.listing.options), (), supply)
        pins = sorted(map(supply.pin, wanted))
        pins += [SETUPTOOLS] * ("setuptools" not in side.packages)
        lock = Lock(runtime.name, pip=tuple(pins))

        def make() -> str:
            return runtime.prepare(Cell("a build"), self._progress, self._log, lock).contents.python

        return BuildEnvironment(content_key(runtime.fingerprint, pins), make)

    def _complete(self, side: Side, other: Side, inherited: set[str]) -> None:
        """Adds the packages that the listing leaves open, and the dependencies that it lacks."""
        listing, markers = side.listing, side.base.python.markers
        listed = [it for name, it in side.packages.items() if name in listing.pip]
        unmet = [
            (package_name(need.name), need)
            for it in listed
            for need in it.needs(markers)
            if not (is_met(need, side.packages) or package_name(need.name) in listing.pip)
        ]
        holes = {name for name, _ in unmet}
        is_frozen = not (listing.loose or listing.partial)
        if is_frozen and len(holes) * _LISTED_FOR_EACH_HOLE <= len(listing.pip):
            unmet = []
        asked = [it for it in listing.pip.values() if it.is_open or it.extras]
        had = (it for it in asked if it.is_open or it.name in side.packages)
        needs = [*(Requirement(it.requirement) for it in had), *(it for _, it in unmet)]
        objecting = [
            name
            for name in sorted(inherited & side.packages.keys())
            for need in side.packages[name].needs(markers)
            if package_name(need.name) in listing.pip and not is_met(need, side.packages)
        ]
        if not (needs or objecting):
            return
        added = [
            it
            for it in self._resolve(side, other, needs, objecting)
            if it.name not in listing.pip or listing.pip[it.name].is_open
        ]
        for entry in added:
            side.want(self._as_at_hand(entry, side, other))
        self._install(side, other)
        if added:
            names = some_of([f"{it.name} {it.version}" for it in added])
            self.notes.append(f"{listing.name} does not pin all it needs, and gets {names}.")

    def _resolve(
        self, side: Side, other: Side, needs: Sequence[Requirement], objecting: Sequence[str]
    ) -> list[PipEntry]:
        """Returns the packages to add or move. They are the newest, as pip would choose; but where
        the listing is partial, they are the other side's or the base's if those fit."""
        listing, python = side.listing, side.base.python
        known = {**python.packages, **other.packages} if listing.partial else {}
        preferred = [it.pin for it in known.values() if not it.local and _is_requirement(it.pin)]
        pinned = (it.pin for name, it in side.packages.items() if name in listing.pip)
        held = [*listing.constraints, *filter(_is_requirement, pinned)]
        whole = Installed("stackbisect-listing", "0", (*needs,), Distribution(Path()))
        indexes = self._supplier.indexes(listing.options)
        solver = Followers(python, side.packages, indexes, whole, self._log, None, preferred, held)
        answer = self._answers / f"resolved-{content_key(listing.name)}.json"
        with suppress(OSError, ValueError):
            return [_entry(it) for it in json.loads(answer.read_bytes())]
        failure = ""
        for companions in dict.fromkeys([(*objecting,), ()]):
            try:
                pins = [*solver.pins(companions).values()]
            except UsageError as error:
                failure = " ".join(error.cause.split())
            else:
                write_atomically(answer, json.dumps(pins))
                return [_entry(it) for it in pins]
        if listing.loose:
            cause = f"{listing.name} cannot be installed with Python {side.base.version}."
            raise UsageError(f"{cause} {failure}", "Give `compare` a freeze of it, or a --python.")
        names = some_of(sorted({it.name for it in needs}))
        self.notes.append(f"{listing.name} needs {names} too, for which no versions fit.")
        return []

    def _hold_what_is_lacking(self) -> None:
        """Holds each package that a side lacks, and each that needs the lacking version."""
        held = set[str]()
        for side, other in (self.sides, self.sides[::-1]):
            for name in side.wanted.keys() - side.packages.keys():
                there = None if side.base.recipe else side.base.python.packages.get(name)
                if there and name not in other.packages and name in other.wanted:
                    side.want(entry_of(there))
                    side.packages[name] = self._kept[name] = there
                else:
                    side.hold_as(other, name)
                held.add(name)
        while more := self._needing(held):
            for side, other, name in more:
                entry = side.entry(name)
                assert entry
                self._lacking[name, entry.shown] = "It needs a package that cannot be had."
                side.hold_as(other, name)
                held.add(name)

    def _needing(self, held: set[str]) -> list[tuple[Side, Side, str]]:
        """Returns the packages that lack one of the `held`, which the other side's do not."""

        def lacks(side: Side, name: str) -> bool:
            package = side.packages.get(name)
            needs = package.needs(side.base.python.markers) if package else ()
            return any(
                package_name(it.name) in held and not is_met(it, side.packages) for it in needs
            )

        return [
            (side, other, name)
            for side, other in (self.sides, self.sides[::-1])
            for name in side.packages.keys() - held
            if lacks(side, name) and not (lacks(other, name) or side.listing.environment)
        ]

    def _share(self) -> None:
        """Puts what the sides share into each base that is made here, so that no overlay has to."""
        a, b = self.sides
        shared = [it for it in a.wanted if not pip_difference(a.entry(it), b.entry(it))]
        made: dict[Base, Base] = {}
        for side in (it for it in self.sides if it.base.recipe):
            new = (side.packages[it] for it in shared if it not in side.base.python.packages)
            prefixes = [self._prefixes[it] for it in new if it in self._prefixes]
            if prefixes and side.base not in made:
                made[side.base] = side.base.with_packages(prefixes)
            side.base = made.get(side.base, side.base)

    def _take_notes(self) -> None:
        self._lacking.pop((_DEFAULT_SETUPTOOLS.name, _DEFAULT_SETUPTOOLS.shown), None)
        lacking = [self._why_lacking(*key, why) for key, why in sorted(self._lacking.items())]
        self.notes += lacking[:_NAMED_IN_FULL]
        if rest := sorted(self._lacking)[_NAMED_IN_FULL:]:
            self.notes.append(f"Nor can {', '.join(' '.join(it) for it in rest)}.")
        for side in (it for it in self.sides if it.listing.partial):
            named = (it.pypi_name for it in side.listing.conda.values())
            if wheels := [
                it for it in named if it in side.packages and not side.packages[it].by_conda
            ]:
                self.notes.append(
                    f"For conda's {some_of(wheels)} in {side.listing.name}, wheels stand in."
                )
        self.notes += self._about_twins()
        if self._kept:
            places = (f"{name} ({_place(it)})" for name, it in sorted(self._kept.items()))
            self.notes.append(f"These are used as they are on this machine: {', '.join(places)}.")

    def _about_twins(self) -> list[str]:
        """Names the twins that a side has, if the sides differ in one of them."""
        a, b = self.sides
        pairs = {it for side in self.sides for it in twins_among(side.packages.values())}
        differing = (it for it in pairs if pip_difference(a.entry(it[0]), b.entry(it[0])))
        named = sorted({" and ".join(sorted(it)) for it in differing})
        note = "install some of the same files, so the order of installing them may matter too."
        return [f"{'; '.join(named)} {note}"] if named else []

    def _why_lacking(self, name: str, shown: str, why: str) -> str:
        entries = [it for side in self.sides if (it := side.entry(name))]
        instead = f"both sides have {entries[0].shown}" if entries else "it is left out"
        why = shortened(why[:1].lower() + why[1:], 200).rstrip(".")
        return f"{name} {shown} cannot be installed again ({why}), so {instead}."


def _least_known_last(side: Side) -> tuple[bool, ...]:
    return side.listing.partial, side.listing.omits_pip, side.listing.loose, bool(side.base.recipe)


def _entry(pin: str) -> PipEntry:
    name, _, version = pin.partition("==")
    return PipEntry(name, version)


_DEFAULT_SETUPTOOLS = _entry(SETUPTOOLS)


def _is_a_directory(entry: PipEntry) -> bool:
    return bool(entry.path and os.path.isdir(entry.path))  # noqa: PTH112


def _place(package: Installed) -> str:
    return str(package.editable or public(package.origin) or package.version)


def _is_requirement(pin: str) -> bool:
    with suppress(InvalidRequirement):
        return bool(Requirement(pin))
    return False
