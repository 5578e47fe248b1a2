"""Lists what differs between two listings. What one of them does not tell is no difference."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from stackbisect.runtimes.listings.environments import build_of
from stackbisect.runtimes.listings.listing import (
    CondaEntry,
    Listing,
    PipEntry,
    public,
    same_version,
)
from stackbisect.runtimes.listings.pip import allows
from stackbisect.runtimes.packages.differences import Difference, Kind

PYTHON = "python"
CONDA_LAYER = "python"


def listed_differences(a: Listing, b: Listing) -> list[Difference]:
    conda = [*conda_differences(a, b)] if a.conda and b.conda else []
    found = [*_pip_differences(a, b, {it.name for it in conda}), *conda]
    if a.python and b.python and not (PYTHON in a.conda and PYTHON in b.conda):
        parts = zip(a.python.split("."), b.python.split("."), strict=False)
        if any(first != second for first, second in parts):
            found.append(Difference(Kind.SETTING, PYTHON, a.python, b.python))
    shared = ((key, it, b.facts[key]) for key, it in a.facts.items() if key in b.facts)
    return [*found, *(Difference(*key, old, new) for key, old, new in shared if old != new)]


def pip_difference(
    a: PipEntry | None, b: PipEntry | None, shows_sources: bool = True
) -> Difference | None:
    """Compares two entries for one package. Unless the listing of the one that has no source
    `shows_sources`, it may have the other's."""
    if a is None or b is None:
        shown = (a.shown if a else None, b.shown if b else None)
        return Difference(Kind.PYPI, one.name, *shown) if (one := a or b) else None
    if not _may_be_the_same(a, b, shows_sources):
        return Difference(Kind.PYPI, a.name, a.shown, b.shown)
    if a.installed and b.installed and a.installed is not b.installed:
        old, new = (f"{it.version} build {build_of(it)}" for it in (a.installed, b.installed))
        is_comparable = not (a.installed.by_conda and b.installed.by_conda)
        return Difference(Kind.PYPI, a.name, old, new) if is_comparable and old != new else None
    return None


def _may_be_the_same(a: PipEntry, b: PipEntry, shows_sources: bool) -> bool:
    if a.is_open and b.is_open:
        return a.specifier == b.specifier
    if a.is_open or b.is_open:
        loose, exact = (a, b) if a.is_open else (b, a)
        return not exact.version or allows(loose.specifier, exact.version)
    if a.version and b.version and not same_version(a.version, b.version):
        return False
    if a.source and b.source:
        return public(a.source) == public(b.source) or bool(a.path and a.path == b.path)
    # conda's packages name the directory that they were built in, and pip freeze prints that.
    is_condas = any(x.installed and x.installed.origin == y.source for x, y in ((a, b), (b, a)))
    return not (a.source or b.source) or not shows_sources or is_condas


def _pip_differences(a: Listing, b: Listing, of_conda: set[str]) -> Iterator[Difference]:
    ours, theirs = _python_packages(a, b), _python_packages(b, a)
    told = {side.conda[it].pypi_name for side in (a, b) for it in of_conda if it in side.conda}
    for name in sorted({*ours, *theirs}):
        first, second = ours.get(name), theirs.get(name)
        if not (first and second) and _is_untold(name, *((b, a) if first else (a, b))):
            continue
        by_conda = (_is_by_conda(it, side) for it, side in ((first, a), (second, b)) if it)
        if a.conda and b.conda and all(by_conda) and (name in told or not (first and second)):
            continue
        plain = b if first and first.source else a
        if found := pip_difference(first, second, plain.shows_sources):
            yield found


def _is_untold(name: str, listing: Listing, other: Listing) -> bool:
    """Returns whether a package that the listing lacks may be installed with it."""
    return listing.may_have(name) or (listing.loose and not other.loose)


def _is_by_conda(entry: PipEntry, listing: Listing) -> bool:
    if entry.installed:
        return entry.installed.by_conda
    return any(it.pypi_name == entry.name for it in listing.conda.values())


def _python_packages(listing: Listing, other: Listing) -> Mapping[str, PipEntry]:
    """Returns a listing's Python packages, with those from conda that the other has under pip."""
    if listing.environment:
        return listing.pip
    named = (it for it in listing.conda.values() if it.pypi_name in other.pip)
    from_conda = {it.pypi_name: PipEntry(it.pypi_name, it.version) for it in named}
    return {**from_conda, **listing.pip}


def conda_differences(a: Listing, b: Listing) -> Iterator[Difference]:
    for name in sorted({*a.conda, *b.conda}):
        first, second = a.conda.get(name), b.conda.get(name)
        if first and second:
            old, new = _told_apart(first, second)
            if old != new:
                yield Difference(Kind.CONDA, name, old, new, CONDA_LAYER)
        elif _lacks_for_sure(*((b, a) if first else (a, b))):
            shown = (_version(it) if it else None for it in (first, second))
            yield Difference(Kind.CONDA, name, next(shown), next(shown), CONDA_LAYER)


def _lacks_for_sure(listing: Listing, other: Listing) -> bool:
    return not listing.partial and (other.loose or not listing.loose)


def _version(entry: CondaEntry) -> str:
    return entry.version or entry.specifier or "any version"


def _told_apart(a: CondaEntry, b: CondaEntry) -> tuple[str, str]:
    """Returns as much of each as it takes to show how they differ, or twice the same."""
    if may_be(a, b) or may_be(b, a):
        return "", ""
    if _version(a) != _version(b):
        return _version(a), _version(b)
    old, new = (f"{_version(it)} {it.build}" for it in (a, b))
    return (old, new) if old != new else (f"{old} from {a.channel}", f"{new} from {b.channel}")


def may_be(wanted: CondaEntry, there: CondaEntry) -> bool:
    """Returns whether a conda package is the one that an entry describes, as far as that tells."""
    if wanted.channel and there.channel and wanted.channel != there.channel:
        return False
    if wanted.build and there.build and not fnmatchcase(there.build, wanted.build):
        return False
    if wanted.version or not there.version:
        return _version(wanted) == _version(there)
    from rattler import Version, VersionSpec  # It is slow to import.

    return VersionSpec(wanted.specifier or "*").matches(Version(there.version))
