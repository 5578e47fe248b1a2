"""The runtime of a comparison of two listings, whose environments are overlays on a few bases."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stackbisect.config.cell import Cell
from stackbisect.model.progress import Progress
from stackbisect.runtimes.base import Environment
from stackbisect.runtimes.host import HostRuntime, LocalEnvironment
from stackbisect.runtimes.listings.differences import CONDA_LAYER, PYTHON, listed_differences
from stackbisect.runtimes.listings.listing import Listing
from stackbisect.runtimes.overlay.installed import UserPython
from stackbisect.runtimes.overlay.runtime import OverlayRuntime
from stackbisect.runtimes.packages.differences import Difference, EnvironmentSpec, Kind
from stackbisect.runtimes.packages.lock import CondaPackage, Lock
from stackbisect.runtimes.packages.resolve import Solver, Wanted, usable_glibc
from stackbisect.runtimes.rebuilt.bases import Base, choose_bases, conda_base
from stackbisect.runtimes.rebuilt.mixing import Overlays, SideMixer, conda_pins
from stackbisect.runtimes.rebuilt.sides import Settling, Side
from stackbisect.runtimes.rebuilt.supply import Supplier, SupplyOn


@dataclass(frozen=True)
class Plan:
    """Two listings, with the version of Python for each. `own` is the user's Python, and `is_named`
    if the command names it."""

    listings: Sequence[Listing]
    versions: Sequence[str]
    own: UserPython
    is_named: bool
    cell: Cell


class RebuiltRuntime(HostRuntime):
    """Makes the two sides of a plan, and what lies between. `rebuild` comes before all else.

    A lock names its base by its conda packages, or else by `base_digest`.
    """

    def __init__(self, plan: Plan, progress: Progress) -> None:
        self._plan, self._progress = plan, progress
        self._supplier = Supplier(Path(plan.own.prefix))
        self._sides: Sequence[Side] = ()
        self._overlays: dict[Base, Overlays] = {}
        self._by_conda: dict[frozenset[CondaPackage], Base] = {}
        self._searched: Lock | None = None

    def rebuild(self, answers: Path, log: Path) -> Sequence[str]:
        """Makes the two sides, and returns notes on where they are not as listed. What is resolved
        is kept in the folder `answers`."""
        plan = self._plan
        with self._progress.activity("finding a Python for each side"):
            bases = choose_bases(plan.listings, plan.versions, plan.own, plan.is_named, log)
        settled = Settling(plan.listings, bases, self._supplier, self._progress, answers, log)
        self._sides = settled.sides
        self._by_conda = {frozenset(it.base.conda): it.base for it in self._sides}
        for line in dict.fromkeys(map(_about_base, self._sides)):
            self._progress.say(line)
        return settled.notes

    def mixer(self, back: bool, log: Path) -> SideMixer:
        """Returns the mixer from the first side to the second, or `back`."""
        old, new = self._sides[:: -1 if back else 1]
        return SideMixer(old, new, self._plan.cell, self._overlays_on, log)

    def unvaried(self, units: Sequence[Difference]) -> list[Difference]:
        """Returns the listed differences that no trial has, given the `units` of a mixer."""
        a, b = self._sides
        listed = listed_differences(a.listing, b.listing)
        varied = {it.name for it in units}
        if a.base is not b.base:
            varied |= {PYTHON} if a.base.version != b.base.version else set()
            if all(it.listing.has_conda_packages and not it.base.note for it in (a, b)):
                varied |= {it.name for it in listed if it.kind is Kind.CONDA}
        if "torch" in varied:  # These are properties of its build.
            varied |= {it.name for it in listed if it.kind is Kind.SETTING and "torch" in it.name}
        moved = {it.name for it in listed if it.kind is Kind.PYPI and _has_moved(it.name, a, b)}
        return [it for it in listed if it.name not in varied | moved]

    def why_unusable(self, cell: Cell) -> str | None:
        return None

    def on_base(self, lock: Lock, log: Path) -> tuple[OverlayRuntime, Lock]:
        """Returns the runtime of the lock's base, and the lock as that runtime takes it."""
        base = self._base_of(lock, log)
        return self._overlays_on(base).runtime, self._on(base, lock, log) if lock.conda else lock

    def remade(self, spec: EnvironmentSpec, log: Path) -> EnvironmentSpec:
        """Returns the environment with its conda packages installed anew, if they are the user's.

        A prefix may have been edited, and one with other packages never has those edits.
        """
        lock = spec.lock
        if not (lock and lock.conda) or self._base_of(lock, log).recipe:
            return spec
        with self._progress.activity("installing conda's packages"):
            base = conda_base(lock.conda[CONDA_LAYER], log)
        return replace(spec, lock=self._on(base, lock, log))

    def _on(self, base: Base, lock: Lock, log: Path) -> Lock:
        """Returns a lock of that base, with the pip packages of one that was mixed on another."""
        overlays = self._overlays_on(base)
        mixed_on = self._overlays_on(self._base_of(replace(lock, conda={}), log)).supply
        pins = {name: overlays.supply.pin(mixed_on.wanted(it)) for name, it in lock.pins.items()}
        pip = tuple(sorted((conda_pins(base) | pins).values()))
        return replace(lock, conda={}, pip=pip, base_digest=overlays.runtime.fingerprint)

    def prepare(
        self, cell: Cell, progress: Progress, log: Path, lock: Lock | None = None
    ) -> Environment:
        assert lock
        runtime, laid = self.on_base(lock, log)
        made = runtime.prepare(cell, progress, log, laid)
        assert isinstance(made, LocalEnvironment)
        return replace(made, contents=replace(made.contents, lock=lock))

    def for_releases(self, moved: Difference, start: Lock, log: Path) -> HostRuntime:
        """Returns the runtime for a search of a package's releases, with all else as in `start`."""
        if moved.kind is Kind.CONDA:
            self._searched = start
            return self
        base, start = self._base_of(start, log), self.on_base(start, log)[1]
        indexes = self._supplier.indexes_of([it.wanted[moved.name] for it in self._sides])
        supply = self._overlays_on(base).supply
        runtime = OverlayRuntime(base.python, indexes, [moved.name], supply, self._users_prefixes)
        return runtime.starting_at(start, log)

    def plan(self, cell: Cell, log: Path, solve: Solver) -> Lock:
        """Returns the lock of a search among a conda package's releases, with one of them."""
        start = self._searched
        assert start
        both = set.intersection(*({it.name for it in side.base.conda} for side in self._sides))
        asked = {"python": cell.python, "nccl": cell.nccl}
        specs = [f"{it}={asked[it]}" if asked.get(it) else it for it in sorted(both)]
        solved = solve(Wanted({CONDA_LAYER: specs}, (), usable_glibc()), log)
        return replace(start, conda=solved.conda)

    @property
    def _users_prefixes(self) -> list[str]:
        """The user's Pythons that a check may start, by their path or through a program on PATH."""
        return sorted({self._plan.own.prefix, *(it.base.python.prefix for it in self._sides)})

    def _base_of(self, lock: Lock, log: Path) -> Base:
        if packages := lock.conda.get(CONDA_LAYER):
            if (key := frozenset(packages)) not in self._by_conda:
                with self._progress.activity("installing conda's packages"):
                    self._by_conda[key] = conda_base(packages, log)
            return self._by_conda[key]
        known = self._overlays.items()
        return next(base for base, it in known if it.runtime.fingerprint == lock.base_digest)

    def _overlays_on(self, base: Base) -> Overlays:
        if base not in self._overlays:
            wanted = [it for side in self._sides for it in side.wanted.values()]
            supply = SupplyOn(self._supplier, base.python, wanted)
            indexes = self._supplier.indexes(self._plan.listings[0].options)
            self._overlays[base] = Overlays(
                OverlayRuntime(base.python, indexes, (), supply, self._users_prefixes), supply
            )
        return self._overlays[base]


def _has_moved(name: str, a: Side, b: Side) -> bool:
    """Returns whether the sides differ in a package, as one does that comes with its base."""
    first, second = (it.packages.get(name) for it in (a, b))
    return (first and first.version) != (second and second.version)


def _about_base(side: Side) -> str:
    if side.base.recipe:
        return f"python: {side.base.version}, in an environment made in the cache"
    return f"python: {side.base.python.executable}, which is left as it is"
