"""Finds or makes the base of each side: the Python that its overlays are laid on."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from stackbisect.model.errors import InfraError, UsageError
from stackbisect.model.wording import some_of
from stackbisect.runtimes.listings.conda import DEFAULTS
from stackbisect.runtimes.listings.differences import conda_differences, may_be
from stackbisect.runtimes.listings.environments import conda_entries
from stackbisect.runtimes.listings.listing import CONDA_FORGE, CondaEntry, Listing, same_version
from stackbisect.runtimes.listings.pip import allows
from stackbisect.runtimes.overlay.installed import NO_BYTECODE, UserPython, find_python
from stackbisect.runtimes.packages import installers
from stackbisect.runtimes.packages.lock import CondaPackage
from stackbisect.runtimes.packages.resolve import resolve_layer_constrained, usable_glibc
from stackbisect.storage.cache.entries import fill_once
from stackbisect.storage.cache.files import cache_directory, content_key
from stackbisect.system.process import Command, run

Layer = tuple[CondaPackage, ...]
_SERIES = [f"3.{minor}" for minor in range(7, 20)]
# In these, a name means the same software as in conda-forge.
_PUBLIC_CHANNELS = {"", CONDA_FORGE, DEFAULTS, "main", "anaconda", "pytorch", "nvidia"}
_BUILD_FOR_PYTHON = re.compile(r"(^|_)py|^cuda\d+py")
_COME_WITH_PYTHON = {"pip", "setuptools", "wheel"}
_MAKE_IT = "Create that environment with conda, and give `compare` its directory."


@dataclass(frozen=True, eq=False)
class Base:
    """A Python with its packages. `conda` are its conda packages, if conda-forge has them all.

    One that is not the user's has a `recipe`: a key, and the function that makes it in a directory.
    """

    python: UserPython
    conda: Layer = ()
    recipe: tuple[object, Callable[[Path], None]] | None = None
    note: str = ""

    @property
    def version(self) -> str:
        return self.python.markers["python_full_version"]

    def with_packages(self, prefixes: Sequence[Path]) -> "Base":
        """Returns a base that was made, made again with the packages in these prefixes."""
        assert self.recipe
        key, make = self.recipe

        def fill(root: Path) -> None:
            make(root)
            for prefix in prefixes:
                shutil.copytree(prefix, root, copy_function=_link, dirs_exist_ok=True)

        return replace(self, python=_made([key, sorted(it.name for it in prefixes)], fill))


def python_for(listing: Listing, other: Listing, at_hand: str) -> str:
    """Returns the version of Python for a side: its own, the other's, that `at_hand`, or else the
    oldest that it allows."""
    if listing.python:
        return listing.python
    choices = [*filter(None, [other.python]), at_hand, *_SERIES]
    for limits in ([listing, other], [listing]):
        for version in choices:
            newest = ".".join([*version.split("."), "99"][:3])
            if all(allows(it.requires_python, newest) for it in limits):
                return version
    cause = f"{listing.name} needs Python {listing.requires_python}, which is none from 3.7 on."
    raise UsageError(cause, "Give --python one to use.")


def choose_bases(
    listings: Sequence[Listing], versions: Sequence[str], own: UserPython, is_named: bool, log: Path
) -> list[Base]:
    """Returns a base for each side, with that version of Python. Sides share one if they can.

    The user's `own` Python is taken if it suits. If it `is_named`, it is taken for every file.
    """
    users = _of_the_user(own)
    bases: dict[int, Base] = {}
    surest_first = sorted(
        range(2), key=lambda n: (not listings[n].environment, not listings[n].has_conda_packages)
    )
    for side in surest_first:
        listing, other, theirs = listings[side], listings[1 - side], bases.get(1 - side)
        if listing.environment:
            bases[side] = _of_the_user(listing.environment)
        elif listing.has_conda_packages:
            bases[side] = _for_conda(listing, versions[side], other, theirs, users, log)
        elif is_named:
            is_theirs = theirs and theirs.python == own
            bases[side] = theirs if theirs and is_theirs else users
        elif theirs and _series(theirs.version) == _series(versions[side]):
            bases[side] = theirs
        elif _series(users.version) == _series(versions[side]):
            bases[side] = users if _is_worth_using(own, listings) else _empty(own, log)
        else:
            bases[side] = _empty(_conda_python(versions[side], log).python, log)
    return [bases[0], bases[1]]


def conda_base(packages: Layer, log: Path) -> Base:
    key, make = [*map(asdict, packages)], partial(_install_conda, packages, log)
    return Base(_made(key, make), packages, (key, make))


def _install_conda(packages: Layer, log: Path, root: Path) -> None:
    installers.install_conda(packages, root, log)


def _of_the_user(python: UserPython) -> Base:
    entries = [*conda_entries(Path(python.prefix))]
    records = [it.record for it in entries if it.record and it.channel == CONDA_FORGE]
    return Base(python, tuple(records) if len(records) == len(entries) else ())


def _series(version: str) -> list[str]:
    return version.split(".")[:2]


def _is_worth_using(python: UserPython, listings: Sequence[Listing]) -> bool:
    """Returns whether the user's packages spare much installing, or include one that cannot be
    had elsewhere. Otherwise each overlay would have to lay what the sides share."""
    entries = [it for listing in listings for it in listing.pip.values()]
    pairs = [(it, python.packages[it.name]) for it in entries if it.name in python.packages]
    same = [there for it, there in pairs if same_version(it.version, there.version)]
    return (
        all(it.partial for it in listings)
        or 2 * len(same) >= len(entries)
        or any(it.name == "torch" for it in same)
        or any(there.local or "+" in there.version for _, there in pairs)
    )


def _made(key: object, fill: Callable[[Path], None]) -> UserPython:
    return find_python(str(fill_once(cache_directory("layers") / f"base-{content_key(key)}", fill)))


def _empty(python: UserPython, log: Path) -> Base:
    """Returns a venv of that Python's, with no packages."""

    def make(root: Path) -> None:
        argv = [os.path.realpath(python.executable), "-I", "-B", "-m", "venv", "--without-pip"]
        if not (done := run(Command([*argv, str(root)], 300, env=NO_BYTECODE), log)).ok:
            raise InfraError(f"No venv could be made: {done.last_lines(1)}", f"See {log}.")

    key = [python.abi, python.markers]
    return Base(_made(key, make), recipe=(key, make))


def _link(source: str, destination: str) -> None:
    """Of two packages that have one file, such as a namespace's, the first keeps it."""
    if not os.path.lexists(destination):
        try:
            os.link(source, destination)
        except OSError:
            shutil.copy2(source, destination)


def _conda_python(version: str, log: Path) -> Base:
    for wanted in dict.fromkeys([version, ".".join(_series(version))]):
        with suppress(UsageError):
            return conda_base(_solve([f"python={wanted}"], (), log), log)
    raise UsageError(f"conda-forge has no Python {version}.", "Give --python one to use.")


def _for_conda(
    listing: Listing, python: str, other: Listing, theirs: Base | None, users: Base, log: Path
) -> Base:
    """Returns a base with the listing's conda packages. Against an exact side, a loose one gets the
    newest that it allows, as conda would choose."""
    is_newest = listing.loose and not other.loose
    if theirs and other.conda and not is_newest and _are_alike(listing, other):
        return theirs
    there = {it.name: it for it in conda_entries(Path(users.python.prefix))}
    has_all = all(it.name in there and may_be(it, there[it.name]) for it in listing.conda.values())
    if has_all and not is_newest and (listing.loose or len(there) == len(listing.conda)):
        return users
    entries = [*listing.conda.values()]
    if "python" not in listing.conda:
        entries.append(CondaEntry("python", None, specifier=f"{python}.*"))
    preferred = theirs.conda if theirs and not listing.loose else ()
    packages, note = _packages_for(listing, entries, preferred, log)
    if theirs and {*packages} == {*theirs.conda}:
        return theirs
    return replace(conda_base(packages, log), note=note)


def _are_alike(listing: Listing, other: Listing) -> bool:
    if listing.loose:
        return listing.conda == other.conda
    return other.has_conda_packages and not any(conda_differences(listing, other))


def _may_be_conda_forges(listing: Listing) -> bool:
    """A build's name tells it from another channel's. Without that, the channels must."""
    is_first = listing.channels[:1] in ((), (CONDA_FORGE,))
    return all(
        it.channel == CONDA_FORGE if it.channel else bool(it.build) or is_first
        for it in listing.conda.values()
    )


def _packages_for(
    listing: Listing, entries: Sequence[CondaEntry], preferred: Layer, log: Path
) -> tuple[Layer, str]:
    """Returns conda-forge's packages for the entries, and a note if they are not those listed.

    Its builds stand in for those of another channel or platform. Python and its packages then keep
    their versions, and the libraries follow.
    """
    if _may_be_conda_forges(listing):
        with suppress(UsageError):
            return _solve((it.spec for it in entries), preferred, log), ""
    channels = {*listing.channels, *(it.channel for it in entries)}
    if private := sorted(channels - _PUBLIC_CHANNELS):
        cause = f"{listing.name} has packages of the channel {private[0]}"
        raise UsageError(f"{cause}, and only conda-forge's can be installed.", _MAKE_IT)
    kept = [
        it
        for it in entries
        if it.name == "python" or not it.build or _BUILD_FOR_PYTHON.search(it.build)
    ]
    specs = [it.name if it.name in _COME_WITH_PYTHON else replace(it, build="").spec for it in kept]
    try:
        packages = _solve(specs, preferred, log)
    except UsageError as error:
        why = " ".join(error.cause.split()[:60])
        raise UsageError(f"{listing.name} cannot be made again. {why}", _MAKE_IT) from error
    names = some_of([it.name for it in kept if it.name not in _COME_WITH_PYTHON])
    note = (
        f"conda-forge lacks the builds of {listing.name}, so its own builds of {names} stand in, "
        "with the libraries that they need."
    )
    return packages, note


def _solve(specs: Iterable[str], preferred: Layer, log: Path) -> Layer:
    return resolve_layer_constrained([*specs], preferred, usable_glibc(), log)
