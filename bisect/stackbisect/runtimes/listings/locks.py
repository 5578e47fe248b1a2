"""Reads uv.lock, poetry.lock and pylock.toml.

These hold packages for every platform and Python. A listing has those that apply here, for all of
the project's extras and groups.
"""

import re
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from packaging.markers import Marker
from packaging.pylock import Package, PackageSdist, PackageWheel, Pylock, PylockValidationError
from packaging.utils import canonicalize_name
from packaging.version import Version

from stackbisect.model.errors import UsageError
from stackbisect.model.wording import some_of
from stackbisect.runtimes.listings.listing import PIP, Listing, Markers, PipEntry, holds, local_path
from stackbisect.runtimes.listings.pip import allows, name_of_project
from stackbisect.runtimes.listings.saved import Text

Table = Mapping[str, Any]
IS_LOCK = re.compile(r"\[\[packages?\]\]|lock-version *=|\[metadata\]|\[manifest\]")
_AGAIN = "Have its tool write it again."
_EXTRA = re.compile(r"""\bextra *(==|!=) *['"]([^'"]*)['"]""")
_OF_THE_PLATFORM = re.compile(r"sys_platform|platform_system|os_name|platform_machine")


def read_lock(text: Text, markers: Markers) -> Listing:
    try:
        document = tomllib.loads(str(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        at = re.fullmatch(r"(.*) \(at line (\d+).*", str(error))
        number, cause = (int(at[2]), at[1]) if at else (len(text.lines), str(error))
        raise text.error(number, f"it is not TOML: {cause}", _AGAIN) from None
    with _reading(text):
        if "lock-version" in document or "packages" in document:
            return _pylock(text, document, markers)
        if "lock_version" in document.get("metadata", ()):
            cause = f"{text.name} is a pdm.lock, which is not read."
            raise UsageError(cause, "Give `compare` what `pdm export` prints.")
        if "version" in document:
            return _UvLock(text, document, markers).listing()
        return _poetry(text, document, markers)


@contextmanager
def _reading(text: Text, index: int | None = None) -> Iterator[None]:
    """Turns a missing or mistyped key into an error at the table of the package at `index`."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else str(error)
        raise _error(text, index, cause.partition("\n")[0]) from None


def _error(text: Text, index: int | None, cause: str) -> UsageError:
    tables = [n for n, line in text.numbered() if line.startswith(("[[package]", "[[packages]"))]
    number = tables[index] if index is not None and index < len(tables) else 1
    return text.error(number, f"the lock cannot be read: {cause}", _AGAIN)


def _from(text: Text, entry: PipEntry, source: str, inner: str | None = None) -> PipEntry:
    """Returns the entry as one that comes from a path or a URL."""
    whole = f"{source}#subdirectory={inner}" if inner else source
    return replace(entry, source=whole, path=local_path(source, text.folder, Path()), hashes=())


def _applies(marker: str | None, markers: Markers, extras: Iterable[str] | None = None) -> bool:
    """Evaluates a marker, with these `extras` or else with any."""

    def decided(found: re.Match[str]) -> str:
        is_true = extras is None or (found[2] in extras) == (found[1] == "==")
        return f"python_version {'>=' if is_true else '<'} '0'"

    return not marker or holds(Marker(_EXTRA.sub(decided, marker)), markers)


class _UvLock:
    """Walks uv's graph from the members of the workspace."""

    def __init__(self, text: Text, document: Table, markers: Markers) -> None:
        if document["version"] != 1:
            raise ValueError(f"version {document['version']} of uv.lock is not known")
        self._text, self._document, self._markers = text, document, markers
        self._packages: Sequence[Table] = document.get("package", [])
        self._named: dict[str, list[int]] = defaultdict(list)
        for index, package in enumerate(self._packages):
            with _reading(text, index):
                self._named[package["name"]].append(index)
        # Of extras or groups that exclude each other, the first is taken.
        sets = [[*map(_label, each)] for each in document.get("conflicts", ())]
        self._left_out = {it for each in sets for it in each[1:]}
        self._taken = {each[0] for each in sets} - self._left_out

    def listing(self) -> Listing:
        entries = {}
        for index in sorted(self._reached()):
            with _reading(self._text, index):
                if "virtual" not in self._packages[index]["source"]:
                    entry = self._entry(self._packages[index])
                    entries[entry.name] = entry
        left_out = sorted(name for _, name, _ in self._left_out)
        note = (
            f"{self._text.name} is read without the conflicting extra or group {some_of(left_out)}."
        )
        return Listing(
            self._text.name,
            "a uv.lock",
            entries,
            omits=PIP,
            requires_python=str(self._document.get("requires-python", "")),
            notes=(note,) if left_out else (),
        )

    def _reached(self) -> set[int]:
        manifest = self._document.get("manifest", {})
        waiting: list[tuple[int, str]] = []
        for index, package in enumerate(self._packages):
            with _reading(self._text, index):
                here = any(package["source"].get(it) == "." for it in ("editable", "virtual"))
                if here or package["name"] in manifest.get("members", ()):
                    waiting += [(index, part) for part in self._parts_of_member(package)]
        groups = manifest.get("dependency-groups", {}).values()  # A script's, or a bare root's.
        for needed in (*manifest.get("requirements", ()), *(it for each in groups for it in each)):
            waiting += self._follow(needed)
        seen: set[tuple[int, str]] = set()
        while waiting:
            if (step := waiting.pop()) not in seen:
                seen.add(step)
                with _reading(self._text, step[0]):
                    for needed in _dependencies(self._packages[step[0]], step[1]):
                        waiting += self._follow(needed)
        return {index for index, _ in seen}

    def _parts_of_member(self, package: Table) -> list[str]:
        tables = {"extra": "optional-dependencies", "group": "dev-dependencies"}
        labels = ((kind, it) for kind, key in tables.items() for it in package.get(key, ()))
        kept = (it for it in labels if (*it, package["name"]) not in self._left_out)
        return ["", *(f"{tables[kind]} {name}" for kind, name in kept)]

    def _follow(self, needed: Table) -> list[tuple[int, str]]:
        extras = {f"{kind}-{len(owner)}-{owner}-{name}" for kind, name, owner in self._taken}
        if not _applies(needed.get("marker"), self._markers, extras):
            return []
        asked = [*needed.get("extra", ()), *needed.get("extras", ())]
        parts = ["", *(f"optional-dependencies {it}" for it in asked)]
        for index in self._named[needed["name"]]:
            package = self._packages[index]
            if all(package.get(it) == needed[it] for it in ("version", "source") if it in needed):
                forks = package.get("resolution-markers") if "version" not in needed else None
                if not forks or any(_applies(it, self._markers, extras) for it in forks):
                    return [(index, part) for part in parts]
        if not self._named[needed["name"]]:
            raise ValueError(f"{needed['name']} is needed, and is not in it")
        return []

    def _entry(self, package: Table) -> PipEntry:
        source, version = package["source"], package.get("version")
        entry = PipEntry(canonicalize_name(package["name"]), version and str(version))
        if "registry" in source:
            files = [*package.get("wheels", ()), *filter(None, [package.get("sdist")])]
            index = local_path(source["registry"], self._text.folder)
            return replace(
                entry,
                version=str(package["version"]),
                index=index.as_uri() if index else source["registry"],
                hashes=_hashes(it.get("hash") for it in files),
            )
        if "git" in source:
            url = urlsplit(source["git"])
            commit = f"git+{url.scheme}://{url.netloc}{url.path}@{url.fragment}"
            return _from(
                self._text, entry, commit, parse_qs(url.query).get("subdirectory", [""])[0]
            )
        place = next(filter(None, map(source.get, ("url", "path", "directory", "editable"))), None)
        return _from(self._text, entry, place or source["url"], source.get("subdirectory"))


def _label(conflict: Table) -> tuple[str, str, str]:
    kind = "extra" if "extra" in conflict else "group"
    return kind, conflict.get(kind, ""), conflict["package"]


def _dependencies(package: Table, part: str) -> Sequence[Table]:
    table, _, name = part.partition(" ")
    found = package.get(table, {}).get(name, ()) if part else package.get("dependencies", ())
    return list(found)


def _hashes(of_files: Iterable[str | None]) -> tuple[str, ...]:
    """Returns the hashes of a package's files, or none unless each file has one."""
    listed = list(of_files)
    return tuple(sorted(map(str, listed))) if all(listed) else ()


def _poetry(text: Text, document: Table, markers: Markers) -> Listing:
    metadata, packages = document["metadata"], document.get("package", [])
    has_markers = Version(metadata.get("lock-version", "1.0")) >= Version("2.1")
    elsewhere = set() if has_markers else _for_other_platforms(text, packages, markers)
    entries: dict[str, PipEntry] = {}
    for index, package in enumerate(packages):
        with _reading(text, index):
            entry, marker = _poetry_entry(text, package), package.get("markers")
            by_group = marker if isinstance(marker, dict) else {}
            each = [
                by_group.get(it, None if by_group else marker) for it in package.get("groups", [""])
            ]
            python = _as_specifiers(package.get("python-versions", "*"))
            fits = has_markers or any(allows(it, markers["python_full_version"]) for it in python)
            if fits and entry.name not in elsewhere and any(_applies(it, markers) for it in each):
                entries[entry.name] = entry  # Of several that fit, the newest is the last.
    needed = _as_specifiers(metadata.get("python-versions", "*"))
    own = name_of_project(text.folder) or name_of_project(Path())  # Poetry does not lock it.
    return Listing(
        text.name, "a poetry.lock", entries, omits=PIP | {own}, requires_python=needed[-1]
    )


def _poetry_entry(text: Text, package: Table) -> PipEntry:
    entry = PipEntry(canonicalize_name(package["name"]), str(package["version"]))
    source = package.get("source", {})
    if source.get("type") == "git":
        commit = source.get("resolved_reference") or source["reference"]
        return _from(text, entry, f"git+{source['url']}@{commit}", source.get("subdirectory"))
    if source.get("type") in ("directory", "file", "url"):
        return _from(text, entry, source["url"], source.get("subdirectory"))
    hashes = _hashes(it.get("hash") for it in package.get("files", ()))
    return replace(entry, index=source.get("url", ""), hashes=hashes)


def _for_other_platforms(text: Text, packages: Sequence[Table], markers: Markers) -> set[str]:
    """Returns the packages that others need only elsewhere. Before Poetry 2, only the edges of the
    graph had markers."""
    needed, not_needed = set[str](), set[str]()
    for index, package in enumerate(packages):
        with _reading(text, index):
            for name, wanted in package.get("dependencies", {}).items():
                for it in wanted if isinstance(wanted, list) else [wanted]:
                    marker = it.get("markers", "") if isinstance(it, dict) else ""
                    is_off = _OF_THE_PLATFORM.search(marker) and not _applies(marker, markers)
                    (not_needed if is_off else needed).add(canonicalize_name(name))
    return not_needed - needed


def _as_specifiers(constraint: str) -> list[str]:
    """Returns Poetry's constraint on Python as specifiers, any one of which may hold."""

    def converted(clause: str) -> str:
        if found := re.fullmatch(r"([\^~])(\d+)((?:\.\d+)*)", clause):
            kept = found[2] + (".".join(found[3].split(".")[:2]) if found[1] == "~" else "")
            return f">={found[2]}{found[3]},=={kept}.*"
        if clause[:1].isdigit():
            return f"=={clause.removesuffix('.*')}.*"
        return clause if clause.startswith(("==", "!=")) else clause.rstrip(".*")

    choices = (re.findall(r"[<>=!~^]* *[\w.*]+", it) for it in re.split(r"\|\|?", constraint))
    return [",".join(filter(None, (converted(it.replace(" ", "")) for it in c))) for c in choices]


def _pylock(text: Text, document: Table, markers: Markers) -> Listing:
    try:
        lock = Pylock.from_dict(document)
    except PylockValidationError as error:
        at = re.match(r"packages\[(\d+)\]", error.context or "")
        raise _error(text, int(at[1]) if at else None, str(error).partition("\n")[0]) from None
    values: dict[str, Any] = {
        **markers,
        "extras": frozenset(lock.extras or ()),
        "dependency_groups": frozenset(
            {*(lock.dependency_groups or ()), *(lock.default_groups or ())}
        ),
    }
    entries: dict[str, PipEntry] = {}
    for index, package in enumerate(lock.packages):
        with _reading(text, index):
            if not package.marker or package.marker.evaluate(values, "lock_file"):
                entries.setdefault(package.name, _pylock_entry(text, package))
    needed = str(lock.requires_python or "")
    return Listing(text.name, "a pylock.toml", entries, omits=PIP, requires_python=needed)


def _pylock_entry(text: Text, package: Package) -> PipEntry:
    entry = PipEntry(package.name, str(package.version) if package.version else None)
    if vcs := package.vcs:
        url = vcs.url or Path(text.folder, vcs.path or "").resolve().as_uri()
        return _from(text, entry, f"{vcs.type}+{url}@{vcs.commit_id}", vcs.subdirectory)
    if folder := package.directory:
        return _from(text, entry, str(Path(folder.path, folder.subdirectory or "")))
    if archive := package.archive:
        return _from(text, entry, archive.path or archive.url or "", archive.subdirectory)
    files: list[PackageWheel | PackageSdist] = [*(package.wheels or ())]
    files += [package.sdist] if package.sdist else []
    digests = (it.hashes.get("sha256") for it in files)
    hashes = _hashes(it and f"sha256:{it}" for it in digests)
    version = entry.version or re.split(r"-|\.tar|\.zip", files[0].filename)[1]
    return replace(entry, version=version, index=package.index or "", hashes=hashes)
