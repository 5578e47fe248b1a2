"""Reads pip's formats: freeze and requirements files, and the tables of `pip list`."""

import os
import re
import shlex
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import parse_qs, unquote

from packaging.markers import InvalidMarker, Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename

from stackbisect.model.errors import UsageError
from stackbisect.runtimes.listings.listing import (
    PIP,
    IndexOptions,
    Listing,
    Markers,
    PipEntry,
    holds,
    local_path,
    same_version,
)
from stackbisect.runtimes.listings.saved import SavedFiles, Text, quoted
from stackbisect.system.redaction import remember_secrets

NAME = r"[A-Za-z0-9][\w.-]*"
TABLE_HEAD = re.compile(r"Package +Version\b")
_COMMENT = re.compile(r"(?:^|\s)#.*")
_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")
_OPTION = re.compile(r"(--[a-z-]+)[= ]?(.*)|(-[a-z])(.*)")
_SHORT = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-i": "--index-url",
    "-f": "--find-links",
}
_IGNORED = {
    *("--pre", "--trusted-host", "--prefer-binary", "--require-hashes", "--use-feature"),
    *("--only-binary", "--no-binary", "--all-releases", "--only-final", "--uploaded-prior-to"),
}
_DIRECT = re.compile(rf"({NAME}) *(?:\[([^\]]*)\])? *@ *(\S*[:/].*|\..*)")
_LOCATION = re.compile(r"[./~]|[a-z][a-z0-9+]*://|file:|[A-Z]:\\|[\w.+-]+(/|\.(whl|zip|tar\.gz)$)")
_LEGACY_PIN = re.compile(rf"({NAME})==(\d[\w.+!~-]*)")  # As Ubuntu's own packages have them.
_EDITABLE_NOTE = re.compile(rf"#.*Editable .*\(({NAME})===?(\S+)\)")
_COMPILED_FOR = re.compile(r"#.*(?:pip-compile with [Pp]ython |--python-version[ =])(\d\.\d+)")
_NOT_FROZEN = {"setuptools", "wheel", "distribute"}  # Before Python 3.12.
_MOST_FILES = 100


class Requirements:
    """Collects requirement lines, with those of the files that they include."""

    def __init__(self, files: SavedFiles, markers: Markers) -> None:
        self._files, self._markers = files, markers
        self._entries: dict[str, PipEntry] = {}
        self._places: dict[str, str] = {}
        self._constraints: list[PipEntry] = []
        self._options = IndexOptions()
        self._python: str | None = None
        self._included: set[tuple[Path, bool]] = set()

    def listing(self, name: str) -> Listing:
        entries = dict(self._entries)
        for limit in self._constraints:
            if (entry := entries.get(limit.name)) and entry.is_open:
                entries[limit.name] = _merged(entry, limit) or entry
        is_open = any(it.is_open for it in entries.values())
        is_old = allows("<3.12", self._markers["python_version"])
        return Listing(
            name,
            "a requirements file",
            entries,
            python=self._python,
            omits=PIP | (_NOT_FROZEN if is_old else set()),
            loose=is_open,
            resolved=False,
            options=self._options,
            constraints=tuple(it.requirement for it in self._constraints if not it.source),
        )

    def add(
        self, text: Text, lines: Iterable[tuple[int, str]], constrains: bool = False
    ) -> "Requirements":
        """Reads these numbered lines of `text`."""
        self._included.add((Path(text.name).resolve(), constrains))
        noted = None
        for number, whole in _joined(lines):
            if found := _COMPILED_FOR.match(whole):
                self._python = self._python or found[1]
            line = _VARIABLE.sub(_value_of, _COMMENT.sub("", whole)).strip()
            if "://" in line and "@" in line:
                remember_secrets(line)
            try:
                entry = self._line(text, number, line, constrains) if line else None
            except ValueError as error:
                raise text.error(number, str(error)) from None
            if entry and noted and entry.source:
                entry = replace(entry, name=canonicalize_name(noted[1]), version=noted[2])
            if entry and constrains:
                self._constraints.append(entry)
            elif entry:
                self._enter(entry, text, number)
            noted = _EDITABLE_NOTE.match(whole) or (None if line else noted)
        return self

    def _line(self, text: Text, number: int, line: str, constrains: bool) -> PipEntry | None:
        if not (found := _OPTION.fullmatch(line)):
            return self._requirement(line, text)
        option, rest = found[1] or _SHORT.get(found[3], found[3]), (found[2] or found[4] or "")
        rest = rest.strip().removeprefix("=").strip()
        if option == "--editable":
            return self._requirement(rest.strip("'\""), text, editable=True)
        value, *more = shlex.split(rest.replace("\\", "/")) or [""]
        if option in ("--requirement", "--constraint") and value:
            self._include(text, number, value, constrains or option == "--constraint")
        elif not (option in _IGNORED or self._index_option(option, value, text)):
            raise ValueError(
                f"{quoted(line)} is no option of a requirements file, or lacks a value"
            )
        following = [value, *more] if value.startswith("-") else more
        if following and following[0].startswith("-"):
            return self._line(text, number, shlex.join(following), constrains)
        return None

    def _index_option(self, option: str, value: str, text: Text) -> bool:
        """Takes in an option about indexes, and returns whether it was one."""
        now = self._options
        if value and "://" not in value and not value.startswith(("file:", "-")):
            beside = text.folder / value
            value = (beside if beside.exists() else Path(value)).absolute().as_uri()
        if option == "--no-index":
            self._options = replace(now, no_index=True)
        elif option == "--index-url" and value:
            self._options = replace(now, default=value.rstrip("/"))
        elif option == "--extra-index-url" and value:
            self._options = replace(now, extra=(*now.extra, value.rstrip("/")))
        elif option == "--find-links" and value:
            self._options = replace(now, links=(*now.links, value))
        else:
            return False
        return True

    def _include(self, text: Text, number: int, value: str, constrains: bool) -> None:
        if "://" in value:
            remedy = "Download it, and name the copy."
            raise text.error(number, "it includes a file by its URL", remedy)
        name = os.path.normpath(text.folder / value)
        if (Path(name).resolve(), constrains) in self._included:
            return
        if len(self._included) >= _MOST_FILES:
            raise ValueError(f"over {_MOST_FILES} files are included")
        if not (self._files.has_kept(name) or os.path.isfile(name)):  # noqa: PTH113
            raise text.error(number, f"there is no file {name} to include", "Put it there.")
        included = self._files.read(name)
        self.add(included, included.numbered(), constrains)

    def _requirement(self, line: str, text: Text, editable: bool = False) -> PipEntry | None:
        """Returns the entry of a requirement, or None if its marker rules it out."""
        wanted, *options = re.split(r"\s+(?=--[a-z])", line)
        hashes = tuple(re.findall(r"--hash[= ]+(\w+:[0-9a-fA-F]+)", " ".join(options)))
        is_direct = editable or _DIRECT.match(wanted) or _LOCATION.match(wanted)
        wanted, *marker = re.split(r"\s;|;\s" if is_direct else ";", wanted, maxsplit=1)
        try:
            if marker and not holds(Marker(marker[0].strip()), self._markers):
                return None
        except InvalidMarker as error:
            raise ValueError(f"its marker cannot be read: {_first_line(error)}") from None
        entry = _direct(wanted.strip(), text) if is_direct else _from_an_index(wanted.strip())
        return replace(entry, hashes=hashes)

    def _enter(self, entry: PipEntry, text: Text, number: int) -> None:
        if earlier := self._entries.get(entry.name):
            if not (merged := _merged(earlier, entry)):
                was = f"{earlier.shown} at {self._places[entry.name]}"
                cause = f"{entry.name} is {entry.shown} here, and {was}"
                raise text.error(number, cause, "Keep one of them.")
            entry = merged
        self._entries[entry.name] = entry
        self._places.setdefault(entry.name, f"line {number} of {text.name}")


def _value_of(variable: re.Match[str]) -> str:
    return os.environ.get(variable[1]) or variable[0]


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _joined(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Yields the lines with their continuations, each under the number of its first."""
    start, parts = 0, list[str]()
    for number, line in lines:
        start = start or number
        parts.append(line.removesuffix("\\"))
        if line.startswith("#") or not line.endswith("\\"):
            yield start, " ".join(parts)
            start, parts = 0, []
    if parts:
        yield start, " ".join(parts)


def _from_an_index(wanted: str) -> PipEntry:
    try:
        requirement = Requirement(wanted)
    except InvalidRequirement as error:
        if legacy := _LEGACY_PIN.fullmatch(wanted):
            return PipEntry(canonicalize_name(legacy[1]), legacy[2])
        raise ValueError(f"{quoted(wanted)} is no requirement: {_first_line(error)}") from None
    name, extras = canonicalize_name(requirement.name), tuple(sorted(requirement.extras))
    for it in requirement.specifier:
        if it.operator in ("==", "===") and not it.version.endswith("*"):
            return PipEntry(name, it.version, extras=extras)
    return PipEntry(name, None, str(requirement.specifier), extras)


def _direct(wanted: str, text: Text) -> PipEntry:
    """Returns the entry of a package that comes from a path or a URL."""
    named = _DIRECT.fullmatch(wanted)
    location, _, fragment = (named[3] if named else wanted).partition("#")
    location = re.sub(r"\[[\w, -]*\]$", "", location)
    if not location:
        raise ValueError("it names no path or URL")
    parts = parse_qs(fragment)
    path = local_path(os.path.expanduser(location), Path(), text.folder)  # noqa: PTH111
    file = unquote(re.split(r"[/\\]", location.partition("?")[0].rstrip("/"))[-1])
    name, version = _name_of_archive(file)
    egg = re.split(r"\[|-(?=\d)|==", parts.get("egg", [""])[0])[0]
    folder = (name_of_project(path) or path.name) if path else re.split(r"\.git\b|@", file)[0]
    inner = "".join(f"#subdirectory={it}" for it in parts.get("subdirectory", ()))
    name = canonicalize_name((named[1] if named else egg or name or folder) or "unnamed")
    return PipEntry(name, version, source=location + inner, path=path)


def _name_of_archive(file: str) -> tuple[str, str | None]:
    with suppress(ValueError):
        parse = parse_wheel_filename if file.endswith(".whl") else parse_sdist_filename
        name, version, *_ = parse(file)
        return name, str(version)
    return "", None


def name_of_project(folder: Path) -> str:
    """Returns the name in the folder's pyproject.toml, which is empty if there is none."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        tables = tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))
        return canonicalize_name(
            tables.get("project", {}).get("name") or tables["tool"]["poetry"]["name"]
        )
    return ""


def _merged(first: PipEntry, second: PipEntry) -> PipEntry | None:
    """Returns what two lines for one package ask for together, or None if they cannot agree."""
    extras = tuple(sorted({*first.extras, *second.extras}))
    if first.is_open and second.is_open:
        both = SpecifierSet(first.specifier) & SpecifierSet(second.specifier)
        return replace(first, specifier=str(both), extras=extras)
    exact, other = sorted((first, second), key=lambda it: (it.is_open, not it.source))
    if other.is_open:
        agree = not exact.version or allows(other.specifier, exact.version)
    else:
        is_known = exact.version and other.version
        agree = other.source in ("", exact.source) and (
            not is_known or same_version(exact.version, other.version)
        )
    return replace(exact, extras=extras) if agree else None


def allows(specifier: str, version: str) -> bool:
    with suppress(ValueError):
        return SpecifierSet(specifier).contains(version, prereleases=True)
    return False


def read_requirements(text: Text, files: SavedFiles, markers: Markers) -> Listing:
    return Requirements(files, markers).add(text, text.numbered()).listing(text.name)


def read_table(text: Text) -> Listing:
    """Reads the output of `pip list`. Without its head it was cut, as by grep, and is partial."""
    head = next((line for _, line in text.numbered() if TABLE_HEAD.match(line)), "")
    start = text.line_of(TABLE_HEAD.pattern) if head else 0
    editable = "Editable project location" in head
    rows = []
    for number, line in text.numbered():
        if number <= start or not line.strip("- "):
            continue
        if not (row := re.fullmatch(rf"({NAME}) +(\d\S*)( .*)?", line)):
            raise text.error(number, f"{quoted(line)} is no package with its version")
        places = re.split(r"(?:^| )(?=/|[A-Z]:\\)", (row[3] or "").strip())[1:]
        source = places[0].strip() if editable and places[head.count("Location") :] else ""
        rows.append((row[1], row[2], source))
    return replace(_of_rows(text.name, rows), partial=not head)


def read_json(name: str, records: Sequence[dict[str, object]]) -> Listing:
    """Reads the output of `pip list --format=json`."""
    keys = ("name", "version", "editable_project_location")
    if not all(it.get("name") and it.get("version") for it in records):
        raise UsageError(f"{name} has a package with no name or version.", "Save it again.")
    return _of_rows(name, ([str(it.get(key) or "") for key in keys] for it in records))


def _of_rows(name: str, rows: Iterable[Sequence[str]]) -> Listing:
    entries = (
        PipEntry(canonicalize_name(it), version, source=at, path=local_path(at) if at else None)
        for it, version, at in rows
    )
    pip = {it.name: it for it in entries}
    return Listing(name, "the output of pip list", pip, shows_sources=False)
