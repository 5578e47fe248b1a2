"""The package indexes that a user's pip and uv are set to use, and the releases that they have."""

import configparser
import os
import re
import sys
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from packaging.specifiers import SpecifierSet

from stackbisect.model.errors import InfraError, UsageError
from stackbisect.runtimes.packages import torch_index
from stackbisect.runtimes.packages.catalog import File, Release, files_on, page_at, releases_among
from stackbisect.runtimes.packages.lock import package_name
from stackbisect.runtimes.packages.nightlies import TypedNightly, build_of, day_of, stamp_of
from stackbisect.storage.cache.files import content_key
from stackbisect.system import network

_PYPI = "https://pypi.org/simple"
_FORBIDDEN = 403  # As a bucket answers for a package that it lacks.
_DAYS_APART = 7  # At most, between a nightly and a companion that was built against it.


@dataclass(frozen=True)
class Indexes:
    """Where packages come from. The URLs may hold credentials.

    The default index is the last of `urls`. With `first_only`, as in uv, a package comes from the
    first index that has it. Otherwise all count, as in pip. `links` are folders or pages of files.
    """

    urls: tuple[str, ...]
    links: tuple[str, ...] = ()
    first_only: bool = False

    @property
    def variables(self) -> dict[str, str]:
        """The variables that make uv use these indexes."""
        *extra, default = self.urls or (_PYPI,)
        return {
            "UV_DEFAULT_INDEX": default,
            "UV_INDEX_STRATEGY": "first-index" if self.first_only else "unsafe-best-match",
            **({"UV_INDEX": " ".join(extra)} if extra else {}),
        }

    @property
    def flags(self) -> list[str]:
        return [*(f"--find-links={it}" for it in self.links), *["--no-index"] * (not self.urls)]

    @property
    def flags_of_added(self) -> list[str]:
        """The flags, without credentials, for the index that `with_nightlies` has added. A
        reproducer's pip finds the others in the user's settings."""
        added = (it for it in self.urls if it.startswith(f"{network.torch_index()}/nightly/"))
        return [f"--extra-index-url={re.sub(r'://[^/]*@', '://', it)}" for it in added]

    @cached_property
    def identity(self) -> str:
        """A digest for cache keys. It leaves out credentials, which are renewed, and takes in the
        files of local folders, where a wheel may be built again under the same name."""
        urls = [re.sub(r"://[^/]*@", "://", it) for it in (*self.urls, *self.links)]
        files = (file for it in filter(None, map(_path, self.links)) for file in it.glob("*"))
        times = sorted((str(it), it.stat().st_mtime_ns) for it in files if it.is_file())
        return content_key(urls, self.first_only, times)

    def releases(self, name: str) -> list[Release]:
        """Returns a package's releases, oldest first, or none if no index has it."""
        files: list[File] = []
        for url in self.urls:
            if not (files and self.first_only):
                files += _files_at(f"{url}/{name}/", may_refuse=len(self.urls) > 1)
        for link in self.links:
            files += (it for it in _files_at(link) if _is_of(name, it[0]))
        return releases_among(files)

    def with_nightlies(self, name: str, ends: Iterable[str], build: str = "") -> "Indexes":
        """Returns these indexes, and PyTorch's if one of the `ends` is a nightly of a build that
        only it has. `build` is for ends that name none."""
        typed = [*filter(None, map(TypedNightly.of, ends))]
        if not (typed and self.urls and name.startswith("torch")):
            return self
        build = next((it.build for it in typed if it.build), build)
        if any(
            stamp_of(it.version) and build_of(it.version) == build for it in self.releases(name)
        ):
            return self
        url = torch_index.nightly_index(name, build)
        return replace(self, urls=(*self.urls[:-1], url, self.urls[-1])) if url else self

    def in_step(self, companion: str, nightly: str) -> str | None:
        """Returns a requirement for the companion's nightlies of the same build and about the same
        day, or None if it has none. Their metadata then decides which of them fits.

        Asked for the name alone, a resolver takes the build whose label sorts last, or a release so
        old that it pins nothing.
        """
        if not (day := day_of(nightly)):
            return None
        known = [it.version for it in self.releases(companion)]
        near = [it for it in known if abs(((day_of(it) or day.min) - day).days) <= _DAYS_APART]
        builds = ([it for it in near if build_of(it) == each] for each in (build_of(nightly), ""))
        if not (wanted := next(filter(None, builds), None)):
            return None
        public = [it.partition("+")[0] for it in wanted]
        is_within = SpecifierSet(
            bounds := f">={public[0]},<={public[-1]}", prereleases=True
        ).contains
        # `!=1.0` would rule out 1.0+cpu too.
        others = [it for it in known if is_within(it) and it not in wanted and it not in public]
        return ",".join([companion + bounds, *(f"!={it}" for it in others)])


def cell_indexes(package: str) -> Indexes:
    """Returns the indexes that a cell's nightlies come from, which are all those of the user."""
    return configured_indexes(Path(sys.prefix), package)


def indexes_of_nightlies(specs: Iterable[str]) -> Indexes | None:
    """Returns the indexes for a cell with these requirements, or None if none pins a nightly."""
    pins = sorted((package_name(it), it.partition("==")[2]) for it in specs)
    if not (nightlies := {name: version for name, version in pins if stamp_of(version)}):
        return None
    indexes = cell_indexes(next(iter(nightlies)))
    for name, version in nightlies.items():
        indexes = indexes.with_nightlies(name, [version])
    return indexes


def configured_indexes(prefix: Path, package: str) -> Indexes:
    """Reads the settings of pip in the environment at `prefix`, and those of uv here.

    `package` is the one that is searched, for which a project may name an index of its own.
    """
    pip, uv = _pip_settings(prefix), _uv_settings()
    tables = [it for it in uv.get("index", ()) if isinstance(it, dict) and "url" in it]
    sources = {package_name(name): it for name, it in uv["sources"].items()}.get(package, [])
    own = {it.get("index") for it in (sources if isinstance(sources, list) else [sources])}
    named = sorted(tables, key=lambda it: it.get("name", "") not in own)
    extra = [
        *_from_variable("UV_INDEX"),
        *_from_variable("UV_EXTRA_INDEX_URL"),
        *(
            _with_credentials(it.get("name", ""), it["url"])
            for it in named
            if it.get("name", "") in own or not (it.get("default") or it.get("explicit"))
        ),
        *uv.get("extra-index-url", ()),
    ]
    default = [
        *_from_variable("UV_DEFAULT_INDEX"),
        *_from_variable("UV_INDEX_URL"),
        *os.environ.get("PIP_INDEX_URL", "").split(),
        *(_with_credentials(it.get("name", ""), it["url"]) for it in tables if it.get("default")),
        *filter(None, [uv.get("index-url"), pip.get("index-url"), _PYPI]),
    ][0]
    links = [*os.environ.get("UV_FIND_LINKS", "").split(","), *uv.get("find-links", ())]
    links += pip.get("find-links", "").split()
    urls = [*(extra or pip.get("extra-index-url", "").split()), default]
    if uv.get("no-index") or pip.get("no-index", "").lower() in ("1", "true", "yes", "on"):
        urls = []
    strategy = os.environ.get("UV_INDEX_STRATEGY") or uv.get("index-strategy", "first-index")
    located = (_as_url(it) for it in links if it)
    return Indexes(
        tuple(dict.fromkeys(_as_url(it).rstrip("/") for it in urls)),
        tuple(dict.fromkeys(it for it in located if not (path := _path(it)) or path.exists())),
        first_only=bool(extra) and strategy == "first-index",
    )


def _files_at(url: str, may_refuse: bool = False) -> list[File]:
    if (path := _path(url)) is None:
        try:
            return list(files_on(page_at(url)))
        except InfraError as error:
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if may_refuse and status == _FORBIDDEN:
                return []
            raise
    page = path / "index.html" if path.is_dir() else path
    listed = list(files_on(page.read_text(errors="replace"))) if page.is_file() else []
    return [*listed, *((it.name, None, False) for it in path.glob("*"))]


def _is_of(name: str, file: str) -> bool:
    return package_name(re.split(r"-(?=\d)", file)[0]) == name


def _path(url: str) -> Path | None:
    return Path(unquote(urlsplit(url).path)) if url.startswith("file:") else None


def _as_url(location: str) -> str:
    is_url = "://" in location or location.startswith("file:")
    return location if is_url else Path(location).expanduser().absolute().as_uri()


def _from_variable(variable: str) -> Iterator[str]:
    for entry in os.environ.get(variable, "").split():
        named = re.fullmatch(r"([\w.-]+)=(.+)", entry)
        yield _with_credentials(named[1], named[2]) if named else entry


def _with_credentials(name: str, url: str) -> str:
    """Returns the URL of a named index, with the credentials that uv's variables give it."""
    start = f"UV_INDEX_{re.sub('[^A-Z0-9]', '_', name.upper())}"
    user, password = (os.environ.get(f"{start}_{it}", "") for it in ("USERNAME", "PASSWORD"))
    if not (user or password) or "@" in urlsplit(url).netloc:
        return url
    return url.replace("://", f"://{quote(user, safe='')}:{quote(password, safe='')}@", 1)


def _config_folders() -> list[Path]:
    """Returns the system's folders of settings, and last the user's."""
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    return [*map(Path, system), Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")]


class _PipParser(configparser.RawConfigParser):
    def optionxform(self, optionstr: str) -> str:
        return optionstr.lower().replace("_", "-")


def _pip_settings(prefix: Path) -> dict[str, str]:
    *system, user = (it / "pip/pip.conf" for it in _config_folders())
    named = os.environ.get("PIP_CONFIG_FILE", "")
    users = [] if Path(named).is_file() else [Path.home() / ".pip/pip.conf", user]
    files = [*system, Path("/etc/pip.conf"), *users, prefix / "pip.conf", Path(named)]
    parser = _PipParser()
    try:
        parser.read([] if named == os.devnull else files, encoding="utf-8")
    except (configparser.Error, UnicodeError) as error:
        raise UsageError(f"pip's settings cannot be read: {error}", "Correct the file.") from error
    sections = (parser[it] for it in ("global", "install") if parser.has_section(it))
    settings = {name: it for each in sections for name, it in each.items()}
    for name in ("index-url", "extra-index-url", "find-links", "no-index"):
        if value := os.environ.get(f"PIP_{name.upper().replace('-', '_')}"):
            settings[name] = value
    return settings


def _uv_settings() -> dict[str, Any]:
    """Returns uv's settings as `uv pip` merges them, with the `sources` of the project here."""
    merged: dict[str, Any] = {"sources": {}}
    for table in _uv_tables():
        for name, value in {**table, **table.get("pip", {})}.items():
            merged[name] = [*value, *merged.get(name, ())] if isinstance(value, list) else value
    return merged


def _uv_tables() -> list[Mapping[str, Any]]:
    """Returns the contents of uv's files, the weakest first."""
    if named := os.environ.get("UV_CONFIG_FILE"):
        return [_toml(Path(named))]
    if os.environ.get("UV_NO_CONFIG", "").lower() in ("1", "true", "yes", "on"):
        return []
    tables = [_toml(it / "uv/uv.toml") for it in (Path("/etc"), *_config_folders())]
    for folder in (Path.cwd(), *Path.cwd().parents):
        project = _toml(folder / "pyproject.toml", strict=False).get("tool", {}).get("uv", {})
        if table := _toml(folder / "uv.toml") or project:
            return [*tables, table]
    return tables


def _toml(file: Path, strict: bool = True) -> Mapping[str, Any]:
    try:
        with suppress(OSError):
            return tomllib.loads(file.read_text(encoding="utf-8"))
    except ValueError as error:
        if strict:
            raise UsageError(f"{file} cannot be read: {error}.", "Correct the file.") from error
    return {}
