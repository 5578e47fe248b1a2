"""An axis: a package of the cell, its releases between two ends, and the cell at each."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stackbisect.config.cell import BaseKind, Cell, NcclSource
from stackbisect.config.compatibility import build_for
from stackbisect.config.moves import SETTINGS, moved
from stackbisect.config.tables import cuda_table, system_table
from stackbisect.config.versions import plain_version, series
from stackbisect.model.errors import UsageError, suggest
from stackbisect.runner.context import RunContext
from stackbisect.runner.stack import cell_with_packages, check_lock
from stackbisect.runtimes.base import Runtime
from stackbisect.runtimes.host import HostRuntime
from stackbisect.runtimes.overlay.mixing import OverlayMixer
from stackbisect.runtimes.overlay.runtime import OverlayRuntime
from stackbisect.runtimes.packages.catalog import Release, pypi_releases
from stackbisect.runtimes.packages.differences import (
    Difference,
    EnvironmentSpec,
    Kind,
    conda_packages,
)
from stackbisect.runtimes.packages.indexes import cell_indexes
from stackbisect.runtimes.packages.installers import conda_releases
from stackbisect.runtimes.packages.lock import Lock, conda_name, package_name
from stackbisect.runtimes.packages.mixing import LockMixer
from stackbisect.runtimes.packages.nightlies import TypedNightly, build_of, stamp_of
from stackbisect.runtimes.packages.resolve import Wanted, has_cpu_wheels, pinning_pypi, resolve
from stackbisect.runtimes.table import choose_runtime
from stackbisect.storage.cache.files import work_directory
from stackbisect.workflows.environment.release_range import between, with_nightlies_named

IMAGES = "image"  # The axis of a registry's tags. `pypi:image` is the package of that name.
_NAME = re.compile(r"(?:(pypi|conda):)?([A-Za-z0-9_][A-Za-z0-9._-]*)")
_KINDS = {
    "torch": Kind.PYPI,
    "nccl": Kind.CONDA,
    "python": Kind.CONDA,
    "cuda": Kind.SETTING,
    "gcc": Kind.SETTING,
}


@dataclass(frozen=True)
class Package:
    kind: Kind
    name: str

    @property
    def is_setting(self) -> bool:
        """Whether a cell has a key of its own for it."""
        return _KINDS.get(self.name) is self.kind

    def changed_by(self, difference: Difference) -> bool:
        return (difference.kind, difference.name) == (self.kind, self.name)


@dataclass(frozen=True)
class Axis:
    """The releases of a package from the old end to the new, in one cell. `lock` has the cell's own
    packages, and `spare` are pins for those that it lacks, should a release need them.

    If it `is_open`, only the end that should fail was named, and the other is to be found. `anchor`
    is the position of the release whose packages all the others keep.
    """

    package: Package
    releases: tuple[Release, ...]
    cell: Cell
    lock: Lock
    runtime: Runtime
    passed_over: str = ""
    spare: tuple[str, ...] = ()
    is_open: bool = False
    anchor: int = 0

    def label(self, release: Release) -> str:
        return f"{self.package.name} {release.version}"

    def cell_at(self, release: Release) -> Cell:
        cell, name = self.cell, self.package.name
        if isinstance(self.runtime, OverlayRuntime):
            return cell
        if self.package.is_setting:
            cell = moved(cell, name, release.version)
            is_nightly = name == "torch" and stamp_of(release.version)
            return replace(cell, torch=release.version) if is_nightly else cell
        added = cell.packages
        if self.package.kind is Kind.PYPI:
            others = [spec for spec in added.pip if package_name(spec) != name]
            added = replace(added, pip=(*others, self.pin(release)))
        elif "python" in self.layers():
            others = [spec for spec in added.conda if conda_name(spec) != name]
            added = replace(added, conda=(*others, self.pin(release)))
        return replace(cell, packages=added)

    def pin(self, release: Release) -> str:
        name = self.package.name
        asked = [spec for spec in self.cell.packages.pip if package_name(spec) == name]
        extras = re.search(r"\[.*?\]", "".join(asked)) if self.package.kind is Kind.PYPI else None
        return f"{name}{extras[0] if extras else ''}=={release.version}"

    def with_one_source(self, wanted: Wanted, anchor: Lock, at: Release) -> tuple[Wanted, Lock]:
        """Returns what to resolve for a release, and near what, so that every release of torch or
        Python has torch from one source. That is PyPI, unless the cell has a `+cpu` wheel and every
        release can have one.
        """
        if not (wanted.cpu_only and self.package.is_setting):
            return wanted, anchor
        if self.package.name not in ("torch", "python"):
            return wanted, anchor
        wanted, own = replace(wanted, cpu_only=False), self.lock.pins.get("torch", "")
        if stamp_of(at.version):  # Its version names its build.
            return wanted, anchor
        if own.endswith("+cpu"):
            kept = own.partition("==")[2].removesuffix("+cpu")
            torch = {
                it: it.version if self.package.name == "torch" else kept for it in self.releases
            }
            pairs = [(torch[it], self.cell_at(it).python or "3") for it in self.releases]
            if has_cpu_wheels(pairs):
                return pinning_pypi(wanted, f"torch=={torch[at]}+cpu"), anchor
        pins = (it.removesuffix("+cpu") if it.startswith("torch==") else it for it in anchor.pip)
        return wanted, replace(anchor, pip=tuple(pins))

    def mixer(self, old: EnvironmentSpec, new: EnvironmentSpec, log: Path) -> LockMixer:
        """Returns the maker of the environments that lie between those of two releases."""
        if isinstance(self.runtime, OverlayRuntime):
            return OverlayMixer(self.runtime, old, new, log)
        return LockMixer(old, new, log)

    def layers(self) -> list[str]:
        held = (it for it in self.lock.conda if self.package.name in conda_packages(self.lock, it))
        return list(held) or ["python"]


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"--axis {name!r} is not the name of a package.",
            f"Write one of {', '.join(SETTINGS)}, or a name such as numpy or conda:openmpi.",
        )


def python_package(name: str) -> str | None:
    """Returns the name of the axis as that of a Python package, or None if it is none."""
    package = _package(name, Lock(""))
    return package.name if package.kind is Kind.PYPI else None


def plan_axis(
    context: RunContext,
    cell: Cell,
    name: str,
    old: str | None,
    new: str | None,
    either_way: bool = False,
) -> Axis:
    """Lists the releases to search, from the registries, and installs nothing. Unless `either_way`,
    `old` must be the older. An end of None is the furthest release on its side.
    """
    whole = cell_with_packages(context.spec.project, cell)
    choice = choose_runtime(context.runtimes, whole)
    runtime, ends = choice.runtime, [it for it in (old, new) if it is not None]
    with work_directory() as work, context.progress.activity(f"listing the releases of {name}"):
        if isinstance(runtime, OverlayRuntime):
            package, lock = _package(name, Lock("")), runtime.own_lock
            known, build = _releases_over(runtime, package.name, ends)
        else:
            lock = _lock_of(context, runtime, cell, name, work / "log")
            package = _package(name, lock)
            _check_movable(context, package, cell)
            build = build_for("", series(cell.cuda)).lstrip("+") if cell.cuda else "cpu"
            known = _releases(package, lock, ends, build, work / "log")
    old, new = with_nightlies_named(known, package.name, old, new, build, context.progress)
    # Who has torch 2.8.0+cpu means that build of each release, where the index has it.
    build = next((build_of(end) for end in (old, new) if end and "+" in end), build)
    built = [f"{end}+{build}" if end and "+" not in end else end for end in (old, new)]
    if isinstance(runtime, OverlayRuntime) and {*built} <= {None, *(it.version for it in known)}:
        old, new = built
    releases = between(known, package.name, old, new, either_way)
    axis = Axis(package, releases, cell, lock, runtime, choice.passed_over)
    return replace(axis, is_open=None in (old, new), anchor=-1 if old is None else 0)


def _lock_of(context: RunContext, runtime: Runtime, cell: Cell, name: str, log: Path) -> Lock:
    if type(runtime) is HostRuntime:
        raise UsageError(
            f"The host runtime cannot change the {name} of a cell.", "Leave out --runtime."
        )
    check_lock(cell, lock := context.spec.locks.get(cell.id))
    return lock or runtime.plan(cell_with_packages(context.spec.project, cell), log, resolve)


def _releases_over(
    runtime: OverlayRuntime, name: str, ends: Sequence[str]
) -> tuple[list[Release], str]:
    """Returns the releases that can be laid over the user's Python, and the build that it has."""
    theirs = runtime.theirs
    own = theirs[name].version if name in theirs else ""
    # Their own nightly may have expired, and is then an end all the same.
    typed = filter(None, map(TypedNightly.of, ends))
    is_meant = any(it.names(own) and it.build in ("", build_of(own)) for it in typed)
    if not (known := runtime.releases(name, [*ends, *[own] * is_meant])):
        raise UsageError(
            f"No package index has {name!r}.",
            f"{suggest(name, sorted(theirs.keys() - {name}))} `conda:NAME` asks conda-forge.",
        )
    return known, build_of(own)


def _package(given: str, lock: Lock) -> Package:
    registry, _, name = given.rpartition(":")
    if not registry and name.lower() in _KINDS:
        return Package(_KINDS[name.lower()], name.lower())
    in_conda = any(name.lower() in conda_packages(lock, layer) for layer in lock.conda)
    if registry == "conda" or (not registry and in_conda and package_name(name) not in lock.pins):
        return Package(Kind.CONDA, name.lower())
    return Package(Kind.PYPI, package_name(name))


def _check_movable(context: RunContext, package: Package, cell: Cell) -> None:
    name = package.name
    if cell.base.kind is BaseKind.OWN and (package.is_setting or package.kind is Kind.CONDA):
        raise UsageError(
            f"The {name} of {cell.id} is a part of the image {cell.base.image}.",
            "Choose a cell without `image`, or give two images to `stackbisect compare`.",
        )
    if package.is_setting and name in ("cuda", "nccl") and not cell.cuda:
        raise UsageError(f"{cell.id} is a CPU cell.", "Choose a CUDA cell with --cell.")
    from_source = isinstance(cell.nccl, NcclSource) or context.spec.project.run.nccl_library
    if package.is_setting and name == "nccl" and from_source:
        raise UsageError(
            "--axis nccl searches prebuilt releases, and this NCCL is built from source.",
            "Choose another cell, or search its commits with --project nccl and no --axis.",
        )


def _releases(
    package: Package, lock: Lock, ends: Sequence[str], build: str, log: Path
) -> list[Release]:
    if package.kind is Kind.SETTING:
        listed = cuda_table().releases if package.name == "cuda" else system_table().gcc
        return [Release(version) for version in listed]
    registry = "PyPI" if package.kind is Kind.PYPI else "conda-forge"
    if package.kind is Kind.CONDA:
        found = conda_releases(package.name, log)
    elif any(map(TypedNightly.of, ends)):
        indexes = cell_indexes(package.name).with_nightlies(package.name, ends, build)
        found = indexes.releases(package.name)
    else:
        found = pypi_releases(package.name)
    if not found:
        held = [*lock.pins, *(it.name for layer in lock.conda.values() for it in layer)]
        names = sorted({*SETTINGS, *held} - {package.name})
        raise UsageError(
            f"{registry} has no package {package.name!r}.",
            f"{suggest(package.name, names)} `conda:NAME` asks conda-forge, and `pypi:NAME` PyPI.",
        )
    if package.kind is Kind.CONDA and package.is_setting:
        # As in a cell, "3.9" is the newest 3.9: ends like that ask for one step for each series.
        length = max(len(plain_version(package.name, end).split(".")) for end in ends)
        steps = (".".join(it.version.split(".")[:length]) for it in found if it.final)
        return [Release(version) for version in dict.fromkeys(steps)]
    return found
