"""Makes the environments that lie between two locks: the old one, with some of the differences."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from stackbisect.config import versions
from stackbisect.config.cell import BaseKind, Cell, NcclSource, Packages
from stackbisect.config.moves import with_gpu_limits
from stackbisect.model.errors import UsageError
from stackbisect.runtimes.packages.differences import (
    BASE,
    NCCL_SOURCE,
    Difference,
    EnvironmentSpec,
    Kind,
    conda_packages,
    conda_torch_of,
    differences,
)
from stackbisect.runtimes.packages.installers import PipLimits
from stackbisect.runtimes.packages.lock import (
    CONDA_TORCH,
    CondaPackage,
    Lock,
    by_name,
    conda_name,
    conda_specs,
    package_name,
)
from stackbisect.runtimes.packages.resolve import (
    needs_pypi_torch,
    pins_with_torch,
    pins_without_torch,
    pip_target,
    requirements,
    resolve_layer_constrained,
    solve_pins,
    usable_glibc,
    version_of,
)

Value = TypeVar("Value")
Layer = tuple[CondaPackage, ...]
_FIELDS = {
    "cuda": "cuda",
    "gcc": "gcc",
    "controller": "controller",
    "gpu": "gpus",
    "driver": "driver",
    BASE: "base",
}
_TOOLCHAIN_SETTINGS = {"cuda", "gcc", "controller"}


class LockMixer:
    """Makes environments that have some of the differences between two locks.

    `units` are the differences that can be chosen; the others follow from those. A mixture has each
    package as one of the two locks has it, and includes what a chosen one requires.
    """

    def __init__(self, old: EnvironmentSpec, new: EnvironmentSpec, log: Path) -> None:
        assert old.lock and new.lock
        self.old, self.new, self._log = old, new, log
        self._old, self._new = old.lock, new.lock
        self._all = differences(old, new)
        self._settings = {it.name for it in self._all if it.kind is Kind.SETTING}
        # On bases of two kinds the compilers come from different places, so they go as one.
        self._whole_system = old.cell.base.kind is not new.cell.base.kind
        self._has_conda_torch = bool(conda_torch_of(old) or conda_torch_of(new))
        self._with_torch = self._packages_of_conda_torch()
        self.units = [it for it in self._all if not self._is_implied(it)]
        if self._whole_system and BaseKind.OWN in (old.cell.base.kind, new.cell.base.kind):
            self.units = [it for it in self.units if it.name == BASE]  # Its Python is its own too.

    def mix(self, chosen: Collection[Difference]) -> EnvironmentSpec:
        """Returns the old environment with the `chosen` differences applied.

        Raises UsageError if no such environment exists.
        """
        if not chosen or len(chosen) == len(self.units):
            return self.new if chosen else self.old
        settings = _names(chosen, Kind.SETTING)
        if self._whole_system and BASE in settings:
            settings |= self._settings & {*_TOOLCHAIN_SETTINGS, NCCL_SOURCE}
        cell = self._cell(settings, _names(chosen, Kind.VARIABLE))
        pypi = _names(chosen, Kind.PYPI)
        layers = [*self._old.conda, *self._new.conda]
        names = {layer: _names(chosen, Kind.CONDA, layer) for layer in layers}
        if self._torch_follows_python and "python" in names["python"]:
            pypi.add("torch")
        if self._with_torch and "torch" in pypi:
            names["python"] |= self._with_torch
        conda = {
            layer: packages
            for layer in names
            if (packages := self._layer(layer, cell, settings, names[layer]))
        }
        pip: tuple[str, ...] | None = self._pip(conda, pypi)
        if self._has_conda_torch:
            pip = self._with_torch_of(self.new if "torch" in pypi else self.old, conda, pip or ())
        if pip is None:
            if "torch" in _names(self.units, Kind.PYPI) - pypi:
                return self.mix([it for it in self.units if it in chosen or it.name == "torch"])
            raise UsageError("Neither side's torch fits.", "Choose further differences with it.")
        system = self._new if BASE in settings else self._old
        apt = [_by_apt_name(lock.apt) for lock in (self._old, self._new)]
        added = _take_from_new(apt[0], apt[1], _names(chosen, Kind.APT))
        lock = system.altered(
            conda=conda,
            pip=pip,
            apt=system.apt if self._whole_system else tuple(added.values()),
            nccl_commit=(self._new if NCCL_SOURCE in settings else self._old).nccl_commit,
        )
        return EnvironmentSpec(self._cell_matching(cell, lock), lock)

    def taken(self, chosen: Collection[Difference]) -> list[Difference]:
        """Returns the units that the mixture really has: those chosen, and those they require."""
        changed = {(it.kind, it.name, it.layer) for it in differences(self.old, self.mix(chosen))}
        return [it for it in self.units if (it.kind, it.name, it.layer) in changed]

    def _is_implied(self, it: Difference) -> bool:
        """Returns whether a difference follows from another, and cannot be chosen by itself."""
        if it.layer == "python":
            return it.name in self._with_torch
        if (it.kind, it.name) == (Kind.PYPI, "torch"):
            return self._torch_follows_python
        if it.layer == "toolchain":
            return self._whole_system or bool(self._settings & _TOOLCHAIN_SETTINGS)
        if it.layer == "nccl":
            in_both = "nccl" in self._old.conda and "nccl" in self._new.conda
            with_cuda = "cuda" in self._settings and it.name != "nccl"
            return self._whole_system or with_cuda or not in_both
        of_the_system = it.kind is Kind.APT or (
            it.kind is Kind.SETTING and it.name in {*_TOOLCHAIN_SETTINGS, NCCL_SOURCE}
        )
        return self._whole_system and of_the_system

    @cached_property
    def _torch_follows_python(self) -> bool:
        """Whether the sides have one release of conda-forge's torch, built for two Pythons."""
        old, new = conda_torch_of(self.old), conda_torch_of(self.new)
        if not (old and new and old.version == new.version):
            return False
        pythons = (version_of("python", lock.conda["python"]) for lock in (self._old, self._new))
        return len({versions.series(it or "") for it in pythons}) > 1

    def _packages_of_conda_torch(self) -> set[str]:
        """Returns the conda packages that come and go with conda-forge's torch, if that differs."""
        if not self._has_conda_torch or self._old.conda_torch == self._new.conda_torch:
            return set()
        old, new = (conda_packages(lock, "python").keys() for lock in (self._old, self._new))
        added = map(conda_name, (self.old.cell.packages + self.new.cell.packages).conda)
        return {CONDA_TORCH, "libtorch", *(old ^ new)}.difference(added)

    def _with_torch_of(
        self, side: EnvironmentSpec, conda: Mapping[str, Layer], pip: tuple[str, ...]
    ) -> tuple[str, ...] | None:
        """Returns the pins for a mixture with this side's torch alone, or None if that does not
        fit. `pip` has a wheel of torch in any case.
        """
        mixed, build = Lock("", conda, pip), conda_torch_of(side)
        wheels = self._as_wheels[side is self.new]
        if (
            conda_packages(mixed, "python").get(CONDA_TORCH) != build
            or mixed.pins.get("torch") != wheels.pins.get("torch")
            or (build and needs_pypi_torch(mixed))
        ):
            return None
        return pins_without_torch(mixed, side.cell.packages.pip, self._log) if build else pip

    @cached_property
    def _as_wheels(self) -> list[Lock]:
        """The two locks, with the pins of PyPI's torch where conda-forge's stands in for it."""
        return [
            replace(lock, pip=pins_with_torch(lock, self._log)) if conda_torch_of(spec) else lock
            for spec, lock in [(self.old, self._old), (self.new, self._new)]
        ]

    def _cell(self, settings: set[str], variables: set[str]) -> Cell:
        old, new = self.old.cell, self.new.cell
        changes = {_FIELDS[name]: getattr(new, _FIELDS[name]) for name in settings & _FIELDS.keys()}
        if NCCL_SOURCE in settings or ("cuda" in settings and not (old.cuda and new.cuda)):
            changes["nccl"] = new.nccl
        return replace(old, env=_take_from_new(old.env, new.env, variables), **changes)

    def _layer(self, layer: str, cell: Cell, settings: set[str], names: set[str]) -> Layer:
        old, new = self._old.conda.get(layer, ()), self._new.conda.get(layer, ())
        if layer != "python" and self._whole_system:
            return new if BASE in settings else old
        if layer == "toolchain" and (shaping := self._settings & _TOOLCHAIN_SETTINGS):
            if shaping <= settings or cell.base.kind is not BaseKind.PLAIN:
                return new if shaping <= settings else old
            specs = conda_specs(cell)[layer]
            return (
                resolve_layer_constrained(specs, old, usable_glibc(), self._log)
                if shaping & settings
                else old
            )
        if layer == "nccl":
            if not cell.cuda or isinstance(cell.nccl, NcclSource):
                return ()
            if not (old and new):
                return old or new
            if "cuda" in self._settings:
                return self._nccl_for(cell, new if "nccl" in names else old)
        return self._conda(layer, names)

    def _nccl_for(self, cell: Cell, like: Layer) -> Layer:
        specs = conda_specs(replace(cell, nccl=version_of("nccl", like)))["nccl"]
        return resolve_layer_constrained(specs, like, usable_glibc(), self._log)

    def _conda(self, layer: str, names: set[str]) -> Layer:
        old, new = conda_packages(self._old, layer), conda_packages(self._new, layer)

        def solve(
            wanted: Sequence[str], exact: Sequence[CondaPackage], preferred: Sequence[CondaPackage]
        ) -> dict[str, CondaPackage]:
            specs = [*wanted, *(f"{it.name} =={it.version} {it.build}" for it in exact)]
            return {
                it.name: it
                for it in resolve_layer_constrained(specs, preferred, usable_glibc(), self._log)
            }

        if (plain := _take_from_new(old, new, names)) in (old, new):
            return tuple((old if plain == old else new).values())
        with suppress(UsageError):
            return tuple(_solve_mixture(old, new, names, old.keys() - new.keys(), solve).values())
        return tuple(_solve_mixture(old, new, names, set(), solve).values())

    def _pip(self, conda: Mapping[str, Layer], names: set[str]) -> tuple[str, ...]:
        old, new = self._as_wheels
        plain = _take_from_new(old.pins, new.pins, names)
        if not conda:  # An image's own pip resolves them.
            return tuple(plain.values())
        target = pip_target(conda, usable_glibc())
        for lock in (old, new):
            if plain == lock.pins and (
                not plain or target == pip_target(lock.conda, usable_glibc())
            ):
                return lock.pip

        def solve(
            wanted: Sequence[str], exact: Sequence[str], preferred: Sequence[str]
        ) -> dict[str, str]:
            limits = PipLimits(preferred=preferred)
            return by_name(solve_pins([*wanted, *exact], target, limits, self._log))

        mixed = _solve_mixture(old.pins, new.pins, names, self._top_level_of_old, solve)
        return tuple(mixed.values())

    @cached_property
    def _top_level_of_old(self) -> set[str]:
        """The old lock's PyPI packages that no other package requires."""
        old = self._as_wheels[0]
        with suppress(UsageError):
            return set(old.pins).difference(*requirements(old, (), self._log).values())
        return set(old.pins)

    def _cell_matching(self, cell: Cell, lock: Lock) -> Cell:
        """Returns the cell, changed to ask for what the lock has."""
        old, new = self.old.cell, self.new.cell
        moved = differences(EnvironmentSpec(cell, self._old), EnvironmentSpec(cell, lock))
        pip, conda = _names(moved, Kind.PYPI), _names(moved, Kind.CONDA, "python")
        apt = _names(moved, Kind.APT)
        packages = Packages(
            _specs(old.packages.pip, new.packages.pip, lambda it: package_name(it) in pip),
            _specs(old.packages.conda, new.packages.conda, lambda it: conda_name(it) in conda),
            _specs(old.packages.apt, new.packages.apt, lambda it: it.partition("=")[0] in apt),
        )
        own_base = cell.base.kind is BaseKind.OWN and lock.base_digest != self._old.base_digest
        cell = replace(
            cell,
            packages=packages,
            python=new.python if own_base or "python" in conda else old.python,
            torch=new.torch if own_base or "torch" in pip else old.torch,
            nccl=new.nccl if own_base or "nccl" in _names(moved, Kind.CONDA, "nccl") else cell.nccl,
        )
        return with_gpu_limits(cell)


def _solve_mixture(
    old: Mapping[str, Value],
    new: Mapping[str, Value],
    chosen: set[str],
    also_kept: set[str],
    solve: Callable[[Sequence[str], Sequence[Value], Sequence[Value]], dict[str, Value]],
) -> dict[str, Value]:
    """Solves for the `chosen` packages as `new` has them, and the rest as `old` has them.

    A package that the solver has to move is pinned as `new` has it. `solve` takes names, exact
    packages and preferred packages.
    """
    wanted = sorted(((old.keys() & new.keys()) | also_kept) - chosen)
    exact, preferred = chosen & new.keys(), list({**new, **old}.values())
    while True:
        solved = solve(wanted, [new[name] for name in sorted(exact)], preferred)
        in_neither = {
            name for name, it in solved.items() if it not in (old.get(name), new.get(name))
        }
        if not in_neither:
            return solved
        if not (more := (in_neither & new.keys()) - exact):
            names = ", ".join(sorted(in_neither))
            cause = f"It needs versions of {names} that neither environment has."
            raise UsageError(cause, "Choose further differences with it.")
        exact |= more


def _names(found: Collection[Difference], kind: Kind, layer: str = "") -> set[str]:
    return {it.name for it in found if (it.kind, it.layer) == (kind, layer)}


def _take_from_new(
    old: Mapping[str, Value], new: Mapping[str, Value], names: set[str]
) -> dict[str, Value]:
    """Returns `old`, with each of `names` as `new` has it, or removed if `new` lacks it."""
    sides = {name: new if name in names else old for name in {**old, **new}}
    return {name: side[name] for name, side in sides.items() if name in side}


def _by_apt_name(specs: Sequence[str]) -> dict[str, str]:
    return {spec.partition("=")[0]: spec for spec in specs}


def _specs(
    old: Sequence[str], new: Sequence[str], is_moved: Callable[[str], bool]
) -> tuple[str, ...]:
    return (*(spec for spec in old if not is_moved(spec)), *filter(is_moved, new))
