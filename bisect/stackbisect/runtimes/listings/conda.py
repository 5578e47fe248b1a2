"""Reads conda's formats: environment.yml, and `conda list` as a table, an export or URLs."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from packaging.utils import canonicalize_name

from stackbisect.model.errors import UsageError
from stackbisect.runtimes.listings.listing import CondaEntry, Listing, Markers, PipEntry
from stackbisect.runtimes.listings.pip import Requirements
from stackbisect.runtimes.listings.saved import SavedFiles, Text, quoted
from stackbisect.system.text import clipped

IS_YAML = re.compile(r"dependencies *:")
IS_EXPLICIT = re.compile(r"@EXPLICIT|\w+://\S+\.(?:conda|tar\.bz2)(?:#\S*)?$")
TABLE_HEAD = re.compile(r"(?:# *)?Name +Version +Build\b|(?:# |List of )packages in environment")
EXPORTED = re.compile(r"(?:[\w./-]+::)?\w[\w.-]*=[\w.+!]+(?:=[\w.+]+)?$")
ROW = re.compile(r"(\w[\w.-]*) +(\S*\d\S*|custom) +([\w.+<>]+)(?: +(\S+))?$")
DEFAULTS = "defaults"
_BY_PIP = {"pypi_0", "dev_0", "<pip>"}
_FILE = re.compile(r"(.*)/[^/]+/([^/]+)-([^-/]+)-([^-/]+)\.(?:conda|tar\.bz2)(?:#.*)?")
_HEADS = ("#", "@EXPLICIT", "List of packages")
_AGAIN = "Export it again."


def channel_name(given: str) -> str:
    """Returns the name of a channel that may be given as a URL, with a token or a platform."""
    parts = re.sub(r"/(?:noarch|(?:linux|osx|win)-\w+)$", "", given.rstrip("/")).split("/")
    return DEFAULTS if parts[-2:-1] == ["pkgs"] else parts[-1]


def listing_of(name: str, format_: str, entries: Iterable[CondaEntry]) -> Listing:
    """Returns the listing of these entries, among which conda puts what pip has installed."""
    conda, pip = {}, {}
    for it in entries:
        if it.build in _BY_PIP or it.channel in ("pypi", "<develop>"):
            pip[str(canonicalize_name(it.name))] = PipEntry(canonicalize_name(it.name), it.version)
        else:
            conda[it.name] = it
    python = conda.get("python")
    stated = python and re.fullmatch(r"(\d\.\d+(?:\.\d+)?)\S*", python.version or python.specifier)
    version = stated[1] if stated else None
    return Listing(name, format_, pip, conda, version, shows_sources=False)


def row_entry(line: str) -> CondaEntry | None:
    """Reads a row of `conda list`, which names every channel but the default one."""
    row = ROW.match(line)
    return row and CondaEntry(row[1].lower(), row[2], row[3], channel_name(row[4] or DEFAULTS))


def read_table(text: Text) -> Listing:
    """Reads the output of `conda list`. Without its head it was cut, and is partial."""
    entries, has_head = [], False
    for number, line in text.numbered():
        if TABLE_HEAD.match(line):
            has_head = True
        elif entry := row_entry(line):
            entries.append(entry)
        elif line.strip("\u2500- ") and not line.startswith("#"):
            raise text.error(number, f"{quoted(line)} is no package with its version and build")
    return replace(listing_of(text.name, "the output of conda list", entries), partial=not has_head)


def read_json(name: str, records: Sequence[Mapping[str, Any]]) -> Listing:
    """Reads the output of `conda list --json`."""
    keys = ("name", "version", "build_string", "channel")
    if not all(isinstance(it.get(key), str) for it in records for key in keys):
        raise UsageError(f"{name} has a package with no name, version or channel.", _AGAIN)
    entries = (
        CondaEntry(it["name"], it["version"], it["build_string"], channel_name(it["channel"]))
        for it in records
    )
    return listing_of(name, "the output of conda list", entries)


def read_export(text: Text) -> Listing:
    lines = ((n, line) for n, line in text.numbered() if not line.startswith(_HEADS))
    return _exported_or_loose(listing_of(text.name, "conda's export", _specs(text, lines)))


def read_explicit(text: Text) -> Listing:
    """Reads conda's list of URLs, which leaves out what pip has installed."""
    entries = []
    for number, line in text.numbered():
        if file := _FILE.fullmatch(unquote(line)):
            entries.append(CondaEntry(file[2], file[3], file[4], channel_name(file[1])))
        elif not line.startswith(_HEADS):
            raise text.error(number, f"{quoted(line)} is not the URL of a conda package")
    return replace(listing_of(text.name, "conda's explicit list", entries), omits_pip=True)


def read_yaml(text: Text, files: SavedFiles, markers: Markers) -> Listing:
    import yaml  # It is slow to import.

    try:
        top = yaml.compose(str(text), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "")
        cause = f"it is not YAML: {problem or type(error).__name__}"
        raise text.error(mark.line + 1 if mark else 1, cause) from None
    keys = _mapping(text, top)
    specs, for_pip = [], []
    for node in _sequence(text, keys.get("dependencies")):
        if node.id == "mapping" and "pip" in (inner := _mapping(text, node)):
            for_pip += [_scalar(text, it) for it in _sequence(text, inner["pip"])]
        else:
            specs.append(_scalar(text, node))
    listing = _exported_or_loose(listing_of(text.name, "an environment.yml", _specs(text, specs)))
    pip = Requirements(files, markers).add(text, for_pip).listing(text.name)
    named = (channel_name(_scalar(text, it)[1]) for it in _sequence(text, keys.get("channels")))
    return replace(
        listing,
        pip=pip.pip,
        loose=listing.loose or pip.loose,
        resolved=not (listing.loose or pip.loose),
        options=pip.options,
        constraints=pip.constraints,
        channels=tuple(it for it in named if it != "nodefaults"),
    )


def _mapping(text: Text, node: Any) -> dict[str, Any]:
    if node.id != "mapping":
        raise text.error(node.start_mark.line + 1, "keys such as `dependencies:` were expected")
    return {str(key.value): value for key, value in node.value if key.id == "scalar"}


def _sequence(text: Text, node: Any) -> list[Any]:
    if node is None or node.value == "":
        return []
    if node.id != "sequence":
        raise text.error(node.start_mark.line + 1, "a list was expected")
    return list(node.value)


def _scalar(text: Text, node: Any) -> tuple[int, str]:
    if node.id != "scalar":
        raise text.error(node.start_mark.line + 1, "a package or a channel was expected")
    return node.start_mark.line + 1, node.value


def _exported_or_loose(listing: Listing) -> Listing:
    """Returns the listing as a loose one, unless it is an export.

    An export has every package with its version, and so has those that nobody asks for by name.
    There `NAME=1.2` is the very version, where otherwise it allows any 1.2.
    """
    exact = {
        name: replace(it, version=it.version or it.specifier.removesuffix(".*"))
        for name, it in listing.conda.items()
        if it.version or re.fullmatch(r"[\w.+!]+\.\*", it.specifier)
    }
    if len(exact) == len(listing.conda) and {"openssl", "ca-certificates"} <= exact.keys():
        return replace(listing, conda=exact)
    return replace(listing, loose=True, resolved=False)


def _specs(text: Text, lines: Iterable[tuple[int, str]]) -> Iterator[CondaEntry]:
    from rattler import MatchSpec  # It is slow to import.
    from rattler.exceptions import InvalidMatchSpecError

    for number, line in lines:
        try:
            spec = MatchSpec(line)
        except InvalidMatchSpecError as error:
            why = clipped(str(error).partition("\n")[0], 100)
            raise text.error(number, f"{quoted(line)} is no conda package: {why}") from None
        wanted, build = spec.version or "", spec.build or ""
        exact = wanted[2:] if re.fullmatch(r"==[^,|]+", wanted) else None
        channel = channel_name(spec.channel.name or "") if spec.channel else ""
        yield CondaEntry(spec.name.normalized, exact, build, channel, "" if exact else wanted)
