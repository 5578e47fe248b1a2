"""The store that `--store` or STACKBISECT_STORE names."""

import os
import re
from functools import cache
from pathlib import Path

from stackbisect import network
from stackbisect.errors import UsageError
from stackbisect.redaction import redact
from stackbisect.stores.directory import DirectoryBackend
from stackbisect.stores.store import Store

STORE_VARIABLE = "STACKBISECT_STORE"
_HOST = r"(?:localhost|[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+|[A-Za-z0-9-]+(?=:))(?::\d+)?"
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REMEDY = (
    "Give --store a directory, such as /shared/store or ./store, or a repository with no tag, "
    "such as registry.example.com/ml/stackbisect."
)


def current_store() -> Store | None:
    """A registry is out of reach when offline."""
    location = os.environ.get(STORE_VARIABLE)
    if not location or (network.is_offline() and is_registry(location)):
        return None
    return _opened(checked_location(location))


def is_registry(location: str) -> bool:
    """As Docker tells a host from a path: by a dot or a port."""
    return bool(re.match(rf"{_HOST}(/|$)", location)) and not _starts_at_a_directory(location)


def checked_location(location: str) -> str:
    """A repository as it is, and a directory by its absolute path."""
    if is_registry(location) and re.fullmatch(rf"{_HOST}(?:/{_PART})+", location):
        return location
    is_elsewhere = re.match(r"[^/]+:", location) and not _starts_at_a_directory(location)
    if is_registry(location) or is_elsewhere:  # Such as a URL, or scp's HOST:PATH.
        raise UsageError(f"{redact(location)!r} is no name for a store.", _REMEDY)
    path = Path(os.path.realpath(os.path.expanduser(location)))  # noqa: PTH111 (It never raises.)
    # A share that is not mounted must not become a folder on this machine's own disk.
    if not (path.is_dir() or (path.parent.is_dir() and not path.exists())):
        missing = path if path.exists() else path.parent
        raise UsageError(f"The store cannot be at {path}: {missing} is no directory.", _REMEDY)
    return str(path)


def _starts_at_a_directory(location: str) -> bool:
    return Path(location.partition("/")[0]).is_dir()


@cache
def _opened(location: str) -> Store:
    if location.startswith("/"):
        return Store(DirectoryBackend(Path(location)))
    from stackbisect.stores.registry import RegistryBackend  # Docker's SDK is slow to import.

    return Store(RegistryBackend(location))
