"""Finds twins: packages that install the same files, as opencv-python and its headless build do.

Where both are installed, the files are those of the one that came last.
"""

import base64
import csv
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from stackbisect.runtimes.overlay.assemble import NOT_A_PACKAGES_OWN, Distribution, distributions
from stackbisect.runtimes.overlay.installed import Installed

_CODE = re.compile(r"(?!\.\./).*\.(?:py|so(?:\.\d+)*)")


def twins_among(packages: Iterable[Installed]) -> set[tuple[str, str]]:
    """Returns each pair of names whose packages have a module or a library in common, in both
    orders. A namespace's `__init__.py`, which is alike in all, does not count."""
    owners: dict[str, dict[str, str]] = defaultdict(dict)
    for package in packages:
        for file, recorded, _ in recorded_files(package.files):
            if _CODE.fullmatch(file) and file.partition("/")[0] not in NOT_A_PACKAGES_OWN:
                owners[file][package.name] = recorded
    return {
        (one, other)
        for file, hashes in owners.items()
        for one in hashes
        for other in hashes
        if one != other and (hashes[one] != hashes[other] or not file.endswith("__init__.py"))
    }


def overwritten_files(package: Installed) -> set[str]:
    """Returns the files of a package that now hold what a twin installed."""
    home = package.files.directory
    contested = _contested(home)
    return {
        file
        for file, recorded, _ in recorded_files(package.files)
        if file in contested and hash_of(home / file) in contested[file] - {recorded}
    }


def recorded_files(package: Distribution) -> list[list[str]]:
    """Returns the path, hash and size of each file, as they were when it was installed."""
    with suppress(OSError, csv.Error):
        lines = (package.metadata / "RECORD").read_text("utf-8", "replace").splitlines()
        return sorted(it for it in csv.reader(lines) if len(it) == 3)
    return []


def hash_of(file: Path) -> str:
    """Returns a file's hash as a record would have it."""
    try:
        with file.open("rb") as opened:
            digest = hashlib.file_digest(opened, "sha256").digest()
    except OSError:
        return "missing"
    return f"sha256={base64.urlsafe_b64encode(digest).decode().rstrip('=')}"


@cache
def _contested(directory: Path) -> Mapping[str, set[str]]:
    """Returns the files of a directory for which its packages record several hashes."""
    hashes = defaultdict(set)
    for package in distributions([directory]):
        for file, recorded, _ in recorded_files(package):
            hashes[file].add(recorded)
    return {file: each for file, each in hashes.items() if len(each - {""}) > 1}
