"""Gets a listed package from where its listing has it: an index, a URL, a path or an environment.

No package is ever taken from another place that merely has its name.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from stackbisect.model.errors import InfraError, UsageError
from stackbisect.runtimes.listings.differences import pip_difference
from stackbisect.runtimes.listings.environments import build_of, entry_of, is_edited
from stackbisect.runtimes.listings.listing import IndexOptions, PipEntry, local_path, public
from stackbisect.runtimes.overlay.installed import Installed, UserPython
from stackbisect.runtimes.overlay.prefixes import OVERLAYS, BuildEnvironment, Prefixes, package_at
from stackbisect.runtimes.overlay.twins import overwritten_files
from stackbisect.runtimes.packages.indexes import Indexes, configured_indexes
from stackbisect.runtimes.packages.lock import package_name
from stackbisect.storage.cache.entries import fill_once
from stackbisect.storage.cache.files import cache_directory, content_key
from stackbisect.system import network

_PYPI = re.compile(r"https?://(pypi\.org|pypi\.python\.org)/")
_BUILD_OF_TORCHS_INDEX = re.compile(r"torch\w*==[\d.]+\+(cpu|cu\d+|rocm[\d.]+)")


@dataclass(frozen=True)
class Wanted:
    """A listed package, with the options of its listing."""

    entry: PipEntry
    options: IndexOptions

    @property
    def own_options(self) -> IndexOptions:
        """The options for this package alone, for which a lock may name an index."""
        index, path = self.entry.index, local_path(self.entry.index or "://")
        if path and not (path / self.entry.name).is_dir():
            return IndexOptions(links=(index,), no_index=True)
        is_pypi = not index or _PYPI.match(index)
        return self.options if is_pypi else IndexOptions(index.rstrip("/"))


class Supplier:
    """Installs each listed package once for all Pythons of one kind. `settings` is the prefix whose
    pip.conf counts."""

    def __init__(self, settings: Path) -> None:
        self._settings = settings
        self._prefixes: dict[tuple[Wanted, str], Path] = {}
        self._used: dict[Wanted, Indexes] = {}

    def prefix(
        self, wanted: Wanted, python: UserPython, beside: BuildEnvironment, log: Path
    ) -> Path:
        """Returns where the package is installed. Raises UsageError if it cannot be."""
        if (key := (wanted, _tag(python))) not in self._prefixes:
            self._prefixes[key] = self._get(wanted, python, beside, log)
        return self._prefixes[key]

    def indexes(self, options: IndexOptions, name: str = "") -> Indexes:
        """Returns the user's indexes, as a listing's options change them."""
        own = configured_indexes(self._settings, name)
        known = {public(it): it for it in own.urls}  # With their credentials.
        named = options.default and not _PYPI.match(options.default)
        urls = [*options.extra, *([options.default] if named else own.urls)]
        urls = [own.urls[-1] if own.urls and _PYPI.match(it) else known.get(it, it) for it in urls]
        return Indexes(
            () if options.no_index else _last_of_each(urls),
            (*options.links, *(() if named else own.links)),
            own.first_only and not options.extra,
        )

    def indexes_of(self, ends: Sequence[Wanted]) -> Indexes:
        """Returns where to look for the releases between these, and for what they need."""
        each = [self._used.get(it) or self.indexes(it.own_options, it.entry.name) for it in ends]
        is_named = any(it.own_options != it.options for it in ends)
        each += [self.indexes(ends[0].options)] * is_named
        return Indexes(
            _last_of_each([url for it in each for url in it.urls]),
            tuple(dict.fromkeys(link for it in each for link in it.links)),
            is_named or any(it.first_only for it in each),
        )

    def _get(self, wanted: Wanted, python: UserPython, beside: BuildEnvironment, log: Path) -> Path:
        entry = wanted.entry
        if (there := entry.installed) and _is_portable(there, python):
            if not (there.local or there.by_conda) and overwritten_files(there):
                anew = replace(wanted, entry=replace(entry, installed=None))
                with suppress(UsageError):
                    prefix = self._get(anew, python, beside, log)
                    if build_of(package_at(prefix)) == build_of(there):
                        return prefix
            return _copy(there, python)
        if there and (there.local or there.by_conda):
            raise UsageError("It was built for another environment.", "")
        if entry.path and os.path.isdir(entry.path):  # noqa: PTH112
            return _link_directory(entry, entry.path, python)
        if entry.path:
            entry = replace(entry, source=entry.path.as_uri(), hashes=_hash_of(entry, entry.path))
        pin = f"{entry.name} @ {entry.source}" if entry.source else f"{entry.name}=={entry.version}"
        errors: list[UsageError | InfraError] = []
        for indexes in self._places(wanted, pin):
            try:
                prefix = Prefixes(python, indexes, entry.hashes).install(pin, beside, log)
            except (UsageError, InfraError) as error:
                errors.append(error)
            else:
                self._used[wanted] = indexes
                return prefix
        raise _as_reason(errors[0], bool(entry.source))

    def _places(self, wanted: Wanted, pin: str) -> Iterator[Indexes]:
        yield (first := self.indexes(wanted.own_options, wanted.entry.name))
        if wanted.entry.hashes and wanted.own_options != wanted.options:
            yield self.indexes(wanted.options)  # The hashes vouch for it, wherever it is from.
        if (nightly := first.with_nightlies(wanted.entry.name, [pin.partition("==")[2]])) != first:
            yield nightly
        if (build := _BUILD_OF_TORCHS_INDEX.fullmatch(pin)) and (index := network.torch_index()):
            yield replace(first, links=(*first.links, f"{index}/{build[1]}/{wanted.entry.name}/"))


class SupplyOn:
    """The listed packages of both sides, as pins of the overlays on one Python."""

    def __init__(self, supplier: Supplier, python: UserPython, wanted: Sequence[Wanted]) -> None:
        self._supplier, self._python = supplier, python
        self._wanted: dict[str, Wanted] = {}
        self._pins = {it: self._new_pin(it) for it in wanted}

    def pin(self, wanted: Wanted) -> str:
        return self._pins[wanted]

    def wanted(self, pin: str) -> Wanted:
        return self._wanted[pin]

    def has(self, pin: str) -> bool:
        return pin in self._wanted

    def prefix(self, pin: str, beside: BuildEnvironment, log: Path) -> Path:
        return self._supplier.prefix(self._wanted[pin], self._python, beside, log)

    def index_flags(self, pin: str) -> list[str]:
        named = (it for it in self._pins if it.entry.name == package_name(pin))
        if not (wanted := self._wanted.get(pin) or next(named, None)):
            return []
        options = wanted.own_options
        flags = [f"--index-url={public(options.default)}"] * bool(options.default)
        flags += [f"--extra-index-url={public(it)}" for it in options.extra]
        flags += [f"--find-links={public(it)}" for it in options.links]
        return flags + ["--no-index"] * options.no_index

    def _new_pin(self, wanted: Wanted) -> str:
        """Returns a pin that the Python's own packages, and no other listed one, have only if they
        are this package. Another build of a version is that version, spelt with a space more."""
        entry, there = wanted.entry, self._python.packages.get(wanted.entry.name)
        is_alike = there and not pip_difference(entry_of(there), entry)
        if there and is_alike and (entry.installed or not is_edited(there)):
            self._wanted.setdefault(there.pin, wanted)
            return there.pin
        source = entry.path.as_uri() if entry.path else public(entry.source)
        sign, rest = (" @ ", source) if source else ("==", entry.version)
        while True:
            pin = f"{entry.name}{sign}{rest}"
            is_taken = there and pin == there.pin
            if not (is_taken or pip_difference(self._wanted.setdefault(pin, wanted).entry, entry)):
                return pin
            sign = f"{sign} "


def _tag(python: UserPython) -> str:
    return python.abi.partition(" ")[0]


def _last_of_each(urls: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(reversed(urls)))[::-1]


def _as_reason(error: UsageError | InfraError, is_direct: bool) -> UsageError | InfraError:
    """Returns why a package cannot be had. An index that fails says nothing about the package, so
    that stays the machine's fault."""
    said = " ".join(error.cause.split())
    if "Hash mismatch" in said:
        return UsageError("The index has another file under that name.", "")
    if isinstance(error, network.OfflineError) or (isinstance(error, InfraError) and not is_direct):
        return error
    if re.search("there is no version of|not found in the (provided )?package", said):
        return UsageError("No index has it.", "")
    detail = said.partition(" error: ")[2] or said.partition(": ")[2] or said
    return UsageError(re.split(r" hint:| and you require", detail)[0].removeprefix("Because "), "")


def _hash_of(entry: PipEntry, file: Path) -> tuple[str, ...]:
    """Returns the hashes that a local archive must have. Its own keeps a rebuilt one apart."""
    try:
        with file.open("rb") as opened:
            return entry.hashes or (f"sha256:{hashlib.file_digest(opened, 'sha256').hexdigest()}",)
    except OSError:
        raise UsageError("That path is not on this machine.", "") from None


def _is_portable(package: Installed, python: UserPython) -> bool:
    """Returns whether a package works in that Python. conda's load their prefix's libraries."""
    if package.by_conda:
        return not package.is_compiled or package is python.packages.get(package.name)
    modules = (it for it in package.files.files() if it.endswith(".so") and ".cpython-" in it)
    return all(_tag(python) in it for it in modules)


def _site_in(prefix: Path, python: UserPython) -> Path:
    return prefix / f"lib/python{python.markers['python_version']}/site-packages"


def _copy(package: Installed, python: UserPython) -> Path:
    """Returns a prefix with a copy of an installed package."""
    home = package.files.directory
    listed = (Path(os.path.normpath(home / it)) for it in package.files.files())
    found = {file for it in listed for file in (it.rglob("*") if it.is_dir() else [it])}
    files = sorted(it for it in found if it.is_file() and it.parent.name != "__pycache__")

    def fill(prefix: Path) -> None:
        for file in files:
            copy = Path(os.path.normpath(_site_in(prefix, python) / os.path.relpath(file, home)))
            if copy.is_relative_to(prefix):
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, copy)

    stamps = [(str(it), (status := it.stat()).st_size, status.st_mtime_ns) for it in files]
    key = content_key(stamps, _tag(python))
    return fill_once(cache_directory(OVERLAYS) / f"{package.name}-{key}", fill)


def _link_directory(entry: PipEntry, directory: Path, python: UserPython) -> Path:
    """Returns a prefix that puts a project's directory on the path. A build would write to it."""
    code = directory / "src" if (directory / "src").is_dir() else directory
    stem = f"{entry.name.replace('-', '_')}-{entry.version or 0}"
    origin = {"url": directory.as_uri(), "dir_info": {"editable": True}}
    metadata = f"Metadata-Version: 2.1\nName: {entry.name}\nVersion: {entry.version or 0}\n"
    files = {
        f"{stem}.pth": f"{code}\n",
        f"{stem}.dist-info/METADATA": metadata,
        f"{stem}.dist-info/direct_url.json": json.dumps(origin),
    }
    files[f"{stem}.dist-info/RECORD"] = "".join(f"{it},,\n" for it in files)
    place = cache_directory(OVERLAYS) / f"{entry.name}-{content_key(files, _tag(python))}"
    return fill_once(place, partial(_write, files, python))


def _write(files: dict[str, str], python: UserPython, prefix: Path) -> None:
    for name, text in files.items():
        (file := _site_in(prefix, python) / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(os.fsencode(text))
