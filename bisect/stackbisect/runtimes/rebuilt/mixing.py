"""Makes the environments that lie between two sides: the old one, with some of the differences."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from stackbisect.config.cell import Cell
from stackbisect.model.errors import UsageError
from stackbisect.runtimes.listings.differences import CONDA_LAYER, PYTHON, pip_difference
from stackbisect.runtimes.overlay.followers import conflicts
from stackbisect.runtimes.overlay.runtime import OverlayRuntime
from stackbisect.runtimes.packages.differences import (
    REST_OF_ENVIRONMENT,
    Difference,
    EnvironmentSpec,
    Kind,
)
from stackbisect.runtimes.packages.lock import Lock
from stackbisect.runtimes.packages.mixing import LockMixer
from stackbisect.runtimes.rebuilt.bases import Base
from stackbisect.runtimes.rebuilt.sides import Side
from stackbisect.runtimes.rebuilt.supply import SupplyOn, Wanted


@dataclass(frozen=True)
class Overlays:
    """The overlays on one base: their runtime, and the pins of the listed packages."""

    runtime: OverlayRuntime
    supply: SupplyOn


class SideMixer:
    """Mixes two sides. Where two packages of a mixture do not fit, both are the new side's.

    If the sides have two bases that conda-forge can make, their conda packages are differences like
    any other, and a mixture's lock has its own in `conda`. Any other two bases are one difference.
    """

    def __init__(
        self, old: Side, new: Side, cell: Cell, overlays_on: Callable[[Base], Overlays], log: Path
    ) -> None:
        self._old, self._new, self._cell = old, new, cell
        self._overlays_on, self._log = overlays_on, log
        self._conda: LockMixer | None = None
        self._of_bases: list[Difference] = []
        are_two = old.base is not new.base
        if are_two and old.base.conda and new.base.conda and {*old.base.conda} != {*new.base.conda}:
            locks = (Lock("", {CONDA_LAYER: it.base.conda}) for it in (old, new))
            first, second = (EnvironmentSpec(cell, it) for it in locks)
            self._conda = LockMixer(first, second, log)
            self._of_bases = self._conda.units
        elif are_two:
            self._of_bases = [_between_bases(old, new)]
        self._follows_base = are_two and all(it.listing.has_conda_packages for it in (old, new))
        pairs = ((self._wanted(old, it), self._wanted(new, it)) for it in self._names)
        found = (pip_difference(a.entry if a else None, b.entry if b else None) for a, b in pairs)
        self._of_pip = {it.name: it for it in found if it}
        self.units = [*self._of_pip.values(), *self._of_bases]
        self.old, self.new = self._spec(set()), self._spec({*self.units})

    @property
    def _names(self) -> list[str]:
        return sorted({*self._old.wanted, *self._new.wanted})

    def mix(self, chosen: Collection[Difference]) -> EnvironmentSpec:
        return self._spec({*self.taken(chosen)})

    def taken(self, chosen: Collection[Difference]) -> list[Difference]:
        taken = {*chosen}
        while 0 < len(taken) < len(self.units) and (more := self._dragged(taken) - taken):
            taken |= more
        return [it for it in self.units if it in taken]

    def _dragged(self, taken: set[Difference]) -> set[Difference]:
        """Returns the differences that those `taken` cannot do without."""
        mixed = {
            name: side.packages[name]
            for name in self._names
            if name in (side := self._side_of(name, taken)).packages
        }
        markers = self._under(taken).base.python.markers
        unfit = conflicts(mixed, markers, self._old.packages, self._new.packages)
        names = {name for pair in unfit for name in pair} | {it.name for it in taken}
        more = {it for it in self.units if it.name in names}
        if self._conda:
            chosen = [it for it in self._of_bases if it in taken]
            return more | {*self._conda.taken(chosen)}
        return more | self._bound_to_their_base(taken)

    def _bound_to_their_base(self, taken: set[Difference]) -> set[Difference]:
        """Returns what must go along where a package cannot be had on the mixture's base."""
        under = self._under(taken)
        overlays, more = self._overlays_on(under.base), set[Difference]()
        for name, unit in self._of_pip.items() if self._of_bases else ():
            side = self._side_of(name, taken)
            if side is not under and (wanted := self._wanted(side, name)):
                try:
                    overlays.runtime.packages(
                        Lock("", pip=(overlays.supply.pin(wanted),)), self._log
                    )
                except UsageError:
                    more |= {unit, *self._of_bases}
        return more

    def _under(self, taken: set[Difference]) -> Side:
        """Returns the side whose base a mixture has, or whose Python if it has its own base."""
        deciding = [it for it in self._of_bases if it.name == PYTHON or not self._conda]
        has_all = self._of_bases and taken.issuperset(deciding or self._of_bases)
        return self._new if has_all else self._old

    def _side_of(self, name: str, taken: set[Difference]) -> Side:
        if name in self._of_pip:
            return self._new if self._of_pip[name] in taken else self._old
        if self._conda and (its := [it for it in self._of_bases if it.name == name]):
            return self._new if its[0] in taken else self._old
        return self._under(taken)

    def _wanted(self, side: Side, name: str) -> Wanted | None:
        """Returns a side's package of that name, unless it comes and goes with a conda base."""
        is_condas = self._follows_base and name in side.packages and side.packages[name].by_conda
        return None if is_condas else side.wanted.get(name)

    def _spec(self, taken: set[Difference]) -> EnvironmentSpec:
        base = self._under(taken).base
        overlays = self._overlays_on(base)
        wanted = [*filter(None, (self._wanted(self._side_of(it, taken), it) for it in self._names))]
        pins = {it.entry.name: overlays.supply.pin(it) for it in wanted}
        conda = {}
        if self._conda:
            mixed = self._conda.mix([it for it in self._of_bases if it in taken]).lock
            conda = dict(mixed.conda if mixed else {})
        elif self._follows_base:
            pins = conda_pins(base) | pins
        pip = tuple(sorted(pins.values()))
        lock = Lock(overlays.runtime.name, conda, pip, base_digest=overlays.runtime.fingerprint)
        return EnvironmentSpec(self._cell, lock)


def conda_pins(base: Base) -> dict[str, str]:
    return {name: it.pin for name, it in base.python.packages.items() if it.by_conda}


def _between_bases(old: Side, new: Side) -> Difference:
    has_more = any(it.listing.has_conda_packages for it in (old, new))
    if old.base.version != new.base.version and not has_more:
        return Difference(Kind.SETTING, PYTHON, old.base.version, new.base.version)
    return Difference(Kind.SETTING, REST_OF_ENVIRONMENT, old.listing.name, new.listing.name)
