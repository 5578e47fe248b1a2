"""Reads a venv or a conda prefix as a listing."""

import base64
import csv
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


@cache
def build_of(package: Installed) -> str:
    """Returns a digest of a package's files, which tells two builds of one version apart. A file is
    read only if it was written after the package was installed."""
    record, digest = package.files.metadata / "RECORD", hashlib.sha256()
    with suppress(OSError, csv.Error):
        installed_at = record.stat().st_mtime + _SECONDS_TO_INSTALL
        rows = csv.reader(record.read_text("utf-8", "replace").splitlines())
        for name, recorded, size in sorted(it for it in rows if len(it) == 3):
            if not _OF_THE_INSTALLATION.match(name):
                now = _hash_now(package.files.directory / name, recorded, size, installed_at)
                digest.update(f"{name} {now}\n".encode())
    return digest.hexdigest()[:8]


def _hash_now(file: Path, recorded: str, size: str, installed_at: float) -> str:
    try:
        status = file.stat()
        if recorded and str(status.st_size) == size and status.st_mtime <= installed_at:
            return recorded
        with file.open("rb") as opened:
            digest = hashlib.file_digest(opened, "sha256").digest()
    except OSError:
        return "missing"
    return f"sha256={base64.urlsafe_b64encode(digest).decode().rstrip('=')}"
