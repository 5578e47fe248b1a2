"""From a cell's version ranges to exact packages. The answer is cached, so that it stays put."""

import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from packaging.version import Version
from pydantic import ValidationError

from stackbisect import network
from stackbisect.cache import cache_directory, content_key, locked, write_atomically
from stackbisect.config.cell import Cell
from stackbisect.runtimes import installers
from stackbisect.runtimes.lock import LOCK, CondaPackage, Lock
from stackbisect.runtimes.specs import conda_specs, pip_specs
from stackbisect.stores.choice import current_store
from stackbisect.stores.locks import read_lock, write_lock

_NEWEST_GLIBC = "2.28"  # All that current wheels ask for; more would only make locks less portable.


@dataclass(frozen=True)
class Wanted:
    """`conda` must have a `python` layer when `pip` is not empty."""

    conda: Mapping[str, Sequence[str]]
    pip: Sequence[str]
    glibc: str


Solver = Callable[[Wanted, Path], Lock]
"""`resolve`, or another way to choose exact packages. The path is a log."""


def wanted_by(cell: Cell, glibc: str | None = None) -> Wanted:
    """`glibc` is that of the system the packages will run on; by default, this host's."""
    return Wanted(conda_specs(cell), pip_specs(cell), usable_glibc(glibc))


def resolved_names() -> set[str]:
    """To ask about thousands of cells without touching the disk for each."""
    return {file.name for file in cache_directory("locks").glob("*.json")}


def name_of(wanted: Wanted) -> str:
    return f"{content_key(vars(wanted), platform.machine())}.json"


def resolved_before(wanted: Wanted) -> Lock | None:
    try:
        return _parsed(_entry(wanted).read_bytes())
    except OSError:
        return None


def resolve(wanted: Wanted, log: Path) -> Lock:
    """The store's answer outranks the cache's, since the store's builds were made with it."""
    entry, store = _entry(wanted), current_store()
    with locked(entry):
        known = resolved_before(wanted)
        shared = _parsed(read_lock(store, entry.stem)) if store else None
        # When offline, only the packages of the cache's own answer are to be had.
        lock = (known if network.is_offline() else None) or shared or known or _solve(wanted, log)
        if lock != known:
            write_atomically(entry, LOCK.dump_json(lock).decode())
        if store and not shared:
            write_lock(store, entry.stem, LOCK.dump_json(lock))
    return lock


def _solve(wanted: Wanted, log: Path) -> Lock:
    conda = installers.solve_conda(wanted.conda, wanted.glibc, log)
    pins: tuple[str, ...] = ()
    if wanted.pip:
        pins = tuple(installers.solve_pip(wanted.pip, *pip_target(conda, wanted.glibc), log))
    return Lock("conda", conda, pins)


def _parsed(text: bytes) -> Lock | None:
    try:
        return LOCK.validate_json(text)
    except ValidationError:
        return None


def pip_target(conda: Mapping[str, Sequence[CondaPackage]], glibc: str) -> tuple[str, str]:
    """The Python and the platform that wheels must suit."""
    system = f"{platform.machine()}-manylinux_{glibc.replace('.', '_')}"
    return version_of("python", conda.get("python", ())) or "", system


def locked_versions(lock: Lock) -> dict[str, str]:
    """The versions of Python, torch and CUDA, where the lock has them."""
    pins = dict(pin.split("==", 1) for pin in lock.pip if "==" in pin)
    versions = {
        "python": version_of("python", lock.conda.get("python", ())),
        "torch": pins.get("torch"),
        "cuda": version_of("cuda-version", lock.conda.get("toolchain", ())),
    }
    return {name: version for name, version in versions.items() if version}


def version_of(name: str, packages: Sequence[CondaPackage]) -> str | None:
    return next((package.version for package in packages if package.name == name), None)


@cache
def usable_glibc(glibc: str | None = None) -> str:
    glibc = glibc or platform.libc_ver()[1] or _NEWEST_GLIBC
    return _NEWEST_GLIBC if Version(glibc) >= Version(_NEWEST_GLIBC) else "2.17"


def _entry(wanted: Wanted) -> Path:
    return cache_directory("locks") / name_of(wanted)
