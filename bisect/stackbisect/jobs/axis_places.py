"""The environment of each release on an axis: as near to an anchor as it can be."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

from stackbisect.errors import UsageError
from stackbisect.jobs.axis_plan import Axis
from stackbisect.jobs.setup import Setup
from stackbisect.jobs.stack import cell_with_packages
from stackbisect.runtimes.catalog import Release
from stackbisect.runtimes.differences import Kind, Place, differences
from stackbisect.runtimes.importing import can_import
from stackbisect.runtimes.lock import Lock, by_name, package_name
from stackbisect.runtimes.nearby import pinning_conda, pinning_pypi, resolve_near
from stackbisect.runtimes.resolve import Wanted
from stackbisect.runtimes.table import choose_runtime

_SOON_AFTER = timedelta(days=7)  # A release's dependencies may be uploaded after it.


@dataclass(frozen=True)
class Placing:
    setup: Setup
    axis: Axis
    release: Release
    log: Path

    def near(self, anchor: Lock) -> Place:
        """What must move is from the release's own time, unless the release can be imported only
        with something else: an old dependency may not suit what stays."""
        usual = self._resolved(anchor, dated=True)
        others = self._others(usual, anchor)
        first = next(others, None)
        if first is None or self._works(usual):
            return usual
        if self._works(first):
            return self._announced(first, anchor)
        return next((self._announced(it, anchor) for it in others if self._works(it)), usual)

    def _others(self, usual: Place, anchor: Lock) -> Iterator[Place]:
        if not (self.release.published and usual.lock and usual.lock.conda):
            return
        moved = {package_name(pin) for pin in set(usual.lock.pip) - set(anchor.pip)}
        choices = [(anchor, False)] if moved - {self.axis.package.name} else []
        # Only the old end may do this, as the others keep its packages; a given lock is kept too.
        if moved and self.release == self.axis.releases[0] and not self.setup.locks:
            choices.append((replace(anchor, pip=()), True))
        for start, dated in choices:
            with suppress(UsageError):
                if (place := self._resolved(start, dated)) != usual:
                    yield place

    def _announced(self, place: Place, anchor: Lock) -> Place:
        if place.lock and self.release == self.axis.releases[0]:
            changes = differences(Place(place.cell, anchor), place)
            moved = [it for it in changes if it.old and not self.axis.package.changed_by(it)]
            if moved:
                label, moves = self.axis.label(self.release), ", ".join(map(str, moved))
                self.setup.progress.say(f"so that {label} can be imported: {moves}")
        return place

    def _works(self, place: Place) -> bool:
        cell = cell_with_packages(self.setup.project, place.cell)
        try:
            environment = self.axis.runtime.prepare(cell, self.setup.progress, self.log, place.lock)
        except UsageError:
            return False
        return can_import(environment, self.axis.package.name, self.log)

    def _resolved(self, anchor: Lock, dated: bool) -> Place:
        axis, release = self.axis, self.release
        before = release.published + _SOON_AFTER if dated and release.published else None

        def solve(wanted: Wanted, log: Path) -> Lock:
            if axis.package.kind is Kind.PYPI:
                wanted = pinning_pypi(wanted, axis.pin(release))
            elif not axis.package.is_setting:
                wanted = pinning_conda(wanted, axis.pin(release), axis.layers())
            pins = by_name(axis.spare) | anchor.pins
            return resolve_near(wanted, replace(anchor, pip=tuple(pins.values())), log, before)

        cell = axis.cell_at(release)
        whole = cell_with_packages(self.setup.project, cell)
        choose_runtime((axis.runtime,), whole)
        lock = replace(axis.runtime.plan(whole, self.log, solve), nccl_commit=anchor.nccl_commit)
        if anchor.base_digest and (cell.base, cell.gcc) == (axis.cell.base, axis.cell.gcc):
            system = {"base_image": anchor.base_image, "base_digest": anchor.base_digest}
            lock = lock.altered(apt=anchor.apt, **system)
        return Place(cell, lock)
