"""Reads the releases of a package from the page of an index."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from urllib.parse import unquote

from packaging.utils import parse_sdist_filename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from stackbisect.model.errors import InfraError
from stackbisect.system import network

_ACCEPT = "application/vnd.pypi.simple.v1+json, text/html;q=0.1"
_ANCHOR = re.compile(r"<a\s([^>]*\bhref=[\"']([^\"'#?]+)[^>]*)>", re.I)
_UPLOAD_TIME = re.compile(r"data-upload-time=[\"']([^\"']+)")

File = tuple[str, str | None, bool]
"""A file's name, its upload time, and whether it was yanked."""


@dataclass(frozen=True)
class Release:
    """One version of a package. It is `final` unless it was `yanked` or is a pre-release."""

    version: str
    published: datetime | None = None
    final: bool = True
    yanked: bool = False

    @property
    def soon_after(self) -> datetime | None:
        """The time by which its dependencies were there. They may be uploaded after it."""
        return self.published and self.published + timedelta(days=7)


def pypi_releases(name: str) -> list[Release]:
    """Returns a package's releases, oldest first, or none if the index does not know it."""
    return parse_releases(page_at(f"{network.package_index()}/{name}/"))


def page_at(url: str) -> str:
    """Returns a page of an index, which is empty if there is no such page."""
    from requests import HTTPError  # It is slow to import.

    try:
        from stackbisect.system.downloads import download  # It is slow to import.

        return download(url, accept=_ACCEPT).text
    except InfraError as error:
        cause = error.__cause__
        if isinstance(cause, HTTPError) and cause.response.status_code == 404:
            return ""
        raise


def parse_releases(page: str) -> list[Release]:
    """Reads the releases from a simple index page in JSON or HTML. Some mirrors have no dates."""
    return releases_among(files_on(page))


def with_release(known: list[Release], added: Release) -> list[Release]:
    """Returns the releases with one more, in its place."""
    try:
        return sorted([*known, added], key=lambda it: Version(it.version))
    except InvalidVersion:
        return known


def releases_among(listed: Iterable[File]) -> list[Release]:
    files: dict[Version, list[tuple[datetime | None, bool]]] = {}
    for name, published, withdrawn in listed:
        with suppress(ValueError, TypeError):
            parse = parse_wheel_filename if name.endswith(".whl") else parse_sdist_filename
            time = datetime.fromisoformat(published) if published else None
            files.setdefault(parse(name)[1], []).append((time, withdrawn))
    return [
        Release(
            str(version),
            min((time for time, _ in its if time), default=None),
            not (version.is_prerelease or all(withdrawn for _, withdrawn in its)),
            all(withdrawn for _, withdrawn in its),
        )
        for version, its in sorted(files.items())
    ]


def files_on(page: str) -> Iterator[File]:
    try:
        listed = json.loads(page)["files"]
        yield from [
            (it["filename"], it.get("upload-time"), bool(it.get("yanked"))) for it in listed
        ]
    except (ValueError, LookupError, TypeError):
        for attributes, url in _ANCHOR.findall(page):
            time = _UPLOAD_TIME.search(attributes)
            yield unquote(url.rpartition("/")[2]), time and time[1], "data-yanked" in attributes
