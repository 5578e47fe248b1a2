"""Checks unpacked downloads against their own manifests, before they are installed.

The installers trust their caches, and link a layer's files to them. So damage to a layer is often
damage to a download, and would come back with it.
"""

import base64
import csv
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from stackbisect.cache import cache_directory
from stackbisect.cache.eviction import remove_download
from stackbisect.runtimes.lock import CondaPackage, package_name

_BLOCK = 4096
_Expected = tuple[str, int, bytes]
"""A file's path, size and SHA-256."""


def drop_damaged_conda(packages: Sequence[CondaPackage]) -> None:
    unpacked = cache_directory("conda") / "packages"
    names = (f"{it.name}-{it.version}-{it.build}" for it in packages)
    _drop_damaged((unpacked / name for name in names), _conda_files)


def drop_damaged_wheels(pins: Sequence[str]) -> None:
    wanted = set(map(package_name, pins))

    def may_be_wanted(archive: Path) -> bool:
        names = {package_name(it.name.partition("-")[0]) for it in archive.glob("*.dist-info")}
        return not names or not names.isdisjoint(wanted)

    archives = cache_directory("uv").glob("archive-v*/*")
    _drop_damaged(filter(may_be_wanted, archives), _wheel_files)


def _drop_damaged(
    directories: Iterable[Path], listed: Callable[[Path], Iterator[_Expected]]
) -> None:
    for directory in filter(Path.is_dir, directories):
        try:
            unpacked_at = directory.stat().st_ctime
            whole = all(_is_whole(directory, file, unpacked_at) for file in listed(directory))
        except (OSError, ValueError, LookupError, TypeError, csv.Error):
            whole = False
        if not whole:
            remove_download(directory)


def _is_whole(directory: Path, expected: _Expected, unpacked_at: float) -> bool:
    """Manifests can be wrong, as torch's is. So a file that was not written since is doubted only
    if it lacks whole blocks, as after a loss of power."""
    name, size, digest = expected
    status = os.stat(path := f"{directory}/{name}")  # noqa: PTH116 - a layer has 20,000 files.
    if status.st_mtime <= unpacked_at:
        return status.st_size >= size or status.st_size % _BLOCK != 0
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest() == digest


def _conda_files(package: Path) -> Iterator[_Expected]:
    json.loads((package / "info/index.json").read_bytes())
    for file in json.loads((package / "info/paths.json").read_bytes())["paths"]:
        if file.get("path_type") == "hardlink" and "sha256" in file and "size_in_bytes" in file:
            yield file["_path"], file["size_in_bytes"], bytes.fromhex(file["sha256"])


def _wheel_files(archive: Path) -> Iterator[_Expected]:
    [record] = archive.glob("*.dist-info/RECORD")
    for row in filter(None, csv.reader(record.read_text(encoding="utf-8").splitlines())):
        name, digest, size = row
        if digest.startswith("sha256=") and size:
            yield name, int(size), base64.urlsafe_b64decode(f"{digest[7:]}==")
