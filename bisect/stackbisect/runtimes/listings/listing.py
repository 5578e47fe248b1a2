"""What is known of one environment, whichever format it was read from."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.markers import Marker, UndefinedComparison, UndefinedEnvironmentName
from packaging.version import InvalidVersion, Version

from stackbisect.runtimes.overlay.installed import Installed, UserPython
from stackbisect.runtimes.packages.differences import Kind
from stackbisect.runtimes.packages.lock import CondaPackage

Markers = Mapping[str, str]
CONDA_FORGE = "conda-forge"
PIP = frozenset({"pip"})
_USER = re.compile(r"(?<=://)(?!git@)[^/\s]*@")


@dataclass(frozen=True)
class PipEntry:
    """One Python package of a listing.

    It has a `version`, or else is left open within `specifier`. `source` is the URL or path that it
    comes from in place of an index, as it is written, and `path` is where that is on this machine.
    `index` is the one that a lock names for it. Both may hold credentials. In an environment it is
    `installed`.
    """

    name: str
    version: str | None = None
    specifier: str = ""
    extras: tuple[str, ...] = ()
    source: str = ""
    path: Path | None = None
    index: str = ""
    hashes: tuple[str, ...] = ()
    installed: Installed | None = None

    @property
    def is_open(self) -> bool:
        return not (self.version or self.source)

    @property
    def shown(self) -> str:
        if self.source:
            return f"{self.version or 'a build'} from {public(self.source)}"
        return self.version or self.specifier or "any version"

    @property
    def requirement(self) -> str:
        extras = f"[{','.join(self.extras)}]" if self.extras else ""
        return self.name + extras + (f"=={self.version}" if self.version else self.specifier)


@dataclass(frozen=True)
class CondaEntry:
    """One conda package of a listing. It has a `version`, or else is left open within `specifier`.
    `build` and `channel` are empty where the listing does not give them."""

    name: str
    version: str | None
    build: str = ""
    channel: str = ""
    specifier: str = ""
    record: CondaPackage | None = None

    @property
    def spec(self) -> str:
        version = f"=={self.version}" if self.version else self.specifier or "*"
        return f"{self.name} {version} {self.build}".strip()

    @property
    def pypi_name(self) -> str:
        return {"pytorch": "torch"}.get(self.name, self.name.replace("_", "-").replace(".", "-"))


@dataclass(frozen=True)
class IndexOptions:
    """The options with which a requirements file says where its packages are."""

    default: str = ""
    extra: tuple[str, ...] = ()
    links: tuple[str, ...] = ()
    no_index: bool = False


@dataclass(frozen=True)
class Listing:
    """The packages of one environment, by name. `format` completes "It is ...".

    A package that a `partial` listing lacks may be installed all the same, as may those that its
    format `omits`, and all of pip's if it `omits_pip`. A `loose` one is written by hand, and leaves
    dependencies out. One that is `resolved` needs no packages but its own; a file of pins may or
    may not. Unless it `shows_sources`, a package from a path or a URL looks like any other. `facts`
    are of the machine, or of how torch was built.
    """

    name: str
    format: str
    pip: Mapping[str, PipEntry] = field(default_factory=dict)
    conda: Mapping[str, CondaEntry] = field(default_factory=dict)
    python: str | None = None
    requires_python: str = ""
    partial: bool = False
    omits: frozenset[str] = frozenset()
    omits_pip: bool = False
    loose: bool = False
    resolved: bool = True
    shows_sources: bool = True
    facts: Mapping[tuple[Kind, str], str] = field(default_factory=dict)
    options: IndexOptions = IndexOptions()
    constraints: tuple[str, ...] = ()
    channels: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    environment: UserPython | None = None

    @property
    def has_conda_packages(self) -> bool:
        """Whether it tells enough of its conda packages to install them."""
        return bool(self.conda) and not self.partial

    def may_have(self, name: str) -> bool:
        """Returns whether a Python package may be installed although it is not listed."""
        return self.partial or self.omits_pip or name in self.omits


def public(source: str) -> str:
    """Returns a URL without its user, password and query, any of which may be a credential."""
    return re.sub(r"\?[^#]*", "", _USER.sub("", source)) if "://" in source else source


def local_path(source: str, *folders: Path) -> Path | None:
    """Returns the path that a source names, or None for a URL of another machine. A relative one
    is looked for in the `folders`."""
    if source.startswith("file:"):
        source = unquote(urlsplit(source).path)
    elif "://" in source:
        return None
    places = [folder.absolute() / source for folder in folders or (Path(),)]
    return next(filter(_is_installable, places), places[0]).resolve()


def _is_installable(path: Path) -> bool:
    try:
        return path.is_file() or any((path / it).exists() for it in ("pyproject.toml", "setup.py"))
    except OSError:  # The name is too long, or another user's.
        return False


def same_version(first: str | None, second: str | None) -> bool:
    try:
        return Version(first or "") == Version(second or "")
    except InvalidVersion:
        return first == second


def markers_of(python: str) -> Markers:
    """Returns the markers of that version of Python on this machine."""
    full = ".".join([*python.split("."), "0"][:3])
    series = ".".join(python.split(".")[:2])
    return {"python_version": series, "python_full_version": full, "implementation_version": full}


def holds(marker: Marker, markers: Markers) -> bool:
    """Evaluates a marker. Raises ValueError if it has no meaning."""
    try:
        return marker.evaluate({**markers, "extra": ""})
    except (UndefinedComparison, UndefinedEnvironmentName, KeyError) as error:
        raise ValueError(f"the marker {str(marker)!r} cannot be evaluated") from error
