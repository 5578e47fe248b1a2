"""Reads a venv or a conda prefix as a listing."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from stackbisect.model.errors import UsageError
from stackbisect.runtimes.listings.conda import channel_name
from stackbisect.runtimes.listings.listing import CondaEntry, Listing, PipEntry, local_path
from stackbisect.runtimes.overlay.installed import Installed, UserPython
from stackbisect.runtimes.overlay.twins import hash_of, overwritten_files, recorded_files
from stackbisect.runtimes.packages.lock import CondaPackage

_PROGRAM = re.compile(r"python[\d.t]*")
# These differ between two installations of one wheel.
_OF_THE_INSTALLATION = re.compile(r"\.\./|[^/]*-info/|.*\.pyc$")
_SECONDS_TO_INSTALL = 2


def is_environment(path: Path) -> bool:
    """Returns whether the path is an environment, or the Python of one."""
    if not path.is_dir():
        return bool(_PROGRAM.fullmatch(path.name)) and os.access(path, os.X_OK)
    return any(os.path.lexists(path / it) for it in ("pyvenv.cfg", "conda-meta", "bin/python"))


def read_environment(name: str, python: UserPython) -> Listing:
    conda = {it.name: it for it in conda_entries(Path(python.prefix))}
    return Listing(
        name,
        "a conda environment" if conda else "a Python environment",
        {name: entry_of(it) for name, it in python.packages.items()},
        conda,
        python.markers["python_full_version"],
        environment=python,
    )


def entry_of(package: Installed) -> PipEntry:
    source = (package.origin or package.files.directory.as_uri()) if package.local else ""
    return PipEntry(
        package.name,
        package.version,
        source=source,
        path=local_path(source) if source else None,
        installed=package,
    )


def conda_entries(prefix: Path) -> Iterator[CondaEntry]:
    for file in sorted(prefix.glob("conda-meta/*.json")):
        try:
            it = json.loads(file.read_bytes())
            names = (it["name"], it["version"], it["build"])
            path = f"{it.get('subdir')}/{it.get('fn')}"
            record = CondaPackage(*names, path, it["sha256"]) if it.get("sha256") else None
            yield CondaEntry(*names, channel_name(it.get("channel") or ""), record=record)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            cause = f"{file} is no record of a conda package: {error}."
            raise UsageError(cause, "Install that package again.") from None


def build_of(package: Installed) -> str:
    """Returns a digest of a package's files, which tells two builds of one version apart."""
    lines = "".join(f"{name} {now}\n" for name, _, now in _hashes(package))
    return hashlib.sha256(lines.encode()).hexdigest()[:8]


def is_edited(package: Installed) -> bool:
    """Returns whether a package from an index has been changed since it was installed."""
    is_as_built = package.local or package.by_conda
    return not is_as_built and any(then not in ("", now) for _, then, now in _hashes(package))


@cache
def _hashes(package: Installed) -> list[tuple[str, str, str]]:
    """Returns each file with its hash as recorded, and as it is now. A file is read only if it was
    written after the package was installed. What a twin wrote does not count, since that difference
    is the twin's."""
    found, twins = [], overwritten_files(package)
    with suppress(OSError):
        installed_at = (package.files.metadata / "RECORD").stat().st_mtime + _SECONDS_TO_INSTALL
        for name, recorded, size in recorded_files(package.files):
            if not _OF_THE_INSTALLATION.match(name):
                file = package.files.directory / name
                is_same = recorded and (name in twins or _is_untouched(file, size, installed_at))
                found.append((name, recorded, recorded if is_same else hash_of(file)))
    return found


def _is_untouched(file: Path, size: str, installed_at: float) -> bool:
    with suppress(OSError):
        status = file.stat()
        return str(status.st_size) == size and status.st_mtime <= installed_at
    return False
