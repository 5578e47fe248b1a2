"""Calls py-rattler and uv to resolve and install packages.

Their download caches are checked for damage before anything is installed from them.
"""

import base64
import csv
import hashlib
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from uv import find_uv_bin

from stackbisect.model.errors import InfraError, StackbisectError, UsageError
from stackbisect.runtimes.packages import torch_index
from stackbisect.runtimes.packages.catalog import Release
from stackbisect.runtimes.packages.indexes import indexes_of_nightlies
from stackbisect.runtimes.packages.lock import CondaPackage, conda_platform, package_name
from stackbisect.storage.cache.files import cache_directory
from stackbisect.storage.cache.holds import ALL_DOWNLOADS, holding
from stackbisect.storage.cache.usage import remove_download
from stackbisect.system import network
from stackbisect.system.process import Command, run
from stackbisect.system.redaction import redact

_BLOCK = 4096
_Expected = tuple[str, int, bytes]  # A file's path, size and SHA-256.


_TIMEOUT_SECONDS = 3600
_CHANGE_THE_CELL = "Change the versions in the cell, or the packages that it adds."
_UNSOLVABLE = re.compile(
    r"No solution found|Failed to build `|build backend returned an error"
    r"|have a source distribution or wheel"
)
_LINKS = "--find-links="
_UV_NOISE = re.compile(r"(?m)^(warning:|Using Python) .*\n?|^.*No solution found.*\n\s*(cause: )?")
_UNFINISHED = re.compile(r"\d(a|b|rc)\d|alpha|beta|dev", re.I)
_ANY_TIME = "9000-01-01T00:00:00Z"


# Its repr is part of the key of a cached resolve.
@dataclass(frozen=True)
class PipLimits:
    """Constraints on a PyPI resolve.

    `held` pins must be kept, and `preferred` ones are kept if they fit; neither adds a package that
    nothing needs. Packages must have been published `before` that time, except the `undated`.
    """

    held: Sequence[str] = ()
    preferred: Sequence[str] = ()
    before: datetime | None = None
    undated: Sequence[str] = ()
    wheels_only: bool = False


_NO_LIMITS = PipLimits()


def solve_conda(
    layers: Mapping[str, Sequence[str]],
    glibc: str,
    log: Path,
    preferred: Mapping[str, Sequence[CondaPackage]] | None = None,
) -> dict[str, tuple[CondaPackage, ...]]:
    """Returns exact packages for each layer, keeping those of its `preferred` ones that fit."""
    kept = {layer: [*map(asdict, packages)] for layer, packages in (preferred or {}).items()}
    request = {"action": "solve", "layers": layers, "glibc": glibc, "preferred": kept}
    return {
        layer: tuple(CondaPackage(**package) for package in packages)
        for layer, packages in _rattler(request, log).items()
    }


def conda_releases(name: str, log: Path) -> list[Release]:
    """Returns the releases of a package on conda-forge, oldest first."""
    found = _rattler({"action": "versions", "name": name}, log)
    return [Release(version, final=not _UNFINISHED.search(version)) for version in found]


def install_conda(packages: Sequence[CondaPackage], prefix: Path, log: Path) -> None:
    drop_damaged_conda(packages)
    listed = [asdict(package) for package in packages]
    _rattler({"action": "install", "packages": listed, "prefix": str(prefix)}, log)


def solve_pip(
    specs: Sequence[str], python: str, platform: str, log: Path, limits: PipLimits = _NO_LIMITS
) -> dict[str, tuple[str, ...]]:
    """Returns a pin for each of `specs` and their dependencies, with the names that need it."""
    with tempfile.TemporaryDirectory() as scratch:
        wanted, held, pinned = (Path(scratch, name) for name in ("wanted", "held", "pinned.txt"))
        wanted.write_text("\n".join(specs))
        held.write_text("\n".join(limits.held))
        pinned.write_text("\n".join(limits.preferred))  # uv prefers what its output file has.
        flags = ["--python", sys.executable, "--python-version", python]
        flags += ["--python-platform", platform, "--constraints", str(held)]
        flags += ["--no-header", "--annotation-style", "line", "--output-file", str(pinned)]
        if limits.before:
            flags += dated(limits.before, limits.undated)
        flags += ["--only-binary=:all:"] * limits.wheels_only
        # `torch==2.4.1` would match 2.4.1+cpu too, if that were on offer.
        is_pinned = any(spec.startswith("torch==") for spec in specs)
        named = specs if is_pinned else [*limits.held, *limits.preferred]
        sources, variables = _sources(named, [*specs, *limits.held, *limits.preferred])
        uv_pip(["compile", str(wanted), *flags, *sources], log, variables)
        lines = [line.partition(" # via ") for line in pinned.read_text().splitlines()]
    return {
        pin.strip(): tuple(name for name in via.split(", ") if re.fullmatch(r"\w[\w.-]*", name))
        for pin, _, via in lines
    }


def dated(before: datetime, but: Sequence[str]) -> list[str]:
    """Returns uv's flags for packages as they were at that time, except for those named."""
    undated = (f"--exclude-newer-package={name}={_ANY_TIME}" for name in but)
    return ["--exclude-newer", before.isoformat(), *undated]


def install_pip(pins: Sequence[str], python: Path, log: Path) -> None:
    drop_damaged_wheels(pins)
    sources, variables = _sources(pins, pins)
    uv_pip(["install", "--no-deps", "--python", str(python), *sources, "--", *pins], log, variables)


def _sources(builds: Sequence[str], specs: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Returns the flags and variables with which uv finds these builds of torch, and the nightlies
    among the `specs`."""
    if indexes := indexes_of_nightlies(specs):
        return indexes.flags, indexes.variables | _torch_links(builds)
    return [], _torch_links(builds)


def _torch_links(specs: Sequence[str]) -> dict[str, str]:
    """Returns the variables that give uv the builds of torch that these requirements name."""
    if not (pages := torch_index.pages_for(specs)):
        return {}
    return {"UV_FIND_LINKS": ",".join(filter(None, [os.environ.get("UV_FIND_LINKS"), *pages]))}


def _rattler(request: Mapping[str, object], log: Path) -> Any:
    """Runs a request in rattler_child.py, and returns its result."""
    network.require_online("this environment's packages from conda-forge")
    with tempfile.TemporaryDirectory() as scratch, holding(ALL_DOWNLOADS):
        request_file, answer_file = Path(scratch, "request.json"), Path(scratch, "answer.json")
        here = {"cache": str(cache_directory("conda")), "platform": conda_platform()}
        request_file.write_text(json.dumps({**request, **here}))
        module = "stackbisect.runtimes.packages.rattler_child"
        argv = [sys.executable, "-P", "-Xutf8", "-m", module, str(request_file), str(answer_file)]
        env = {"STACKBISECT_CONDA_CHANNEL": network.conda_channel(), **_certificates()}
        completed = run(Command(argv, _TIMEOUT_SECONDS, env=env), log)
        if not answer_file.exists():
            raise InfraError(f"The conda installer died: {completed.last_lines()}", f"See {log}.")
        answer = json.loads(answer_file.read_text())
    if "error" in answer:
        unsolvable = answer["kind"] in ("SolverError", "InvalidMatchSpecError")
        raise _failure("conda-forge", answer["error"], unsolvable)
    return answer["result"]


def uv_pip(arguments: Sequence[str], log: Path, variables: Mapping[str, str] | None = None) -> None:
    """Runs `uv pip`. Raises UsageError if no packages fit or one does not build."""
    network.require_online("this environment's packages from PyPI")
    env = {
        "UV_CACHE_DIR": str(cache_directory("uv")),
        "UV_DEFAULT_INDEX": network.package_index(),
        "UV_HTTP_TIMEOUT": "300",
        "UV_NO_CONFIG": "1",  # The current directory may be another project's.
        "UV_PYTHON_DOWNLOADS": "never",
        **_certificates(),
        **(variables or {}),
    }
    links = [it for it in arguments if it.startswith(_LINKS)]
    if links:  # A URL may hold a password, which `ps` would show.
        env["UV_FIND_LINKS"] = ",".join(it.removeprefix(_LINKS).replace(",", "%2C") for it in links)
    argv = [find_uv_bin(), "--system-certs", "pip", *(it for it in arguments if it not in links)]
    with holding(ALL_DOWNLOADS):
        completed = run(Command(argv, _TIMEOUT_SECONDS, env=env), log)
    if not completed.ok:
        unsolvable = bool(_UNSOLVABLE.search(completed.output))
        detail = _UV_NOISE.sub("", completed.last_lines(12))
        raise _failure("PyPI", detail, unsolvable)


def _certificates() -> dict[str, str]:
    bundle = network.ca_bundle()
    return {"SSL_CERT_FILE": str(bundle)} if bundle else {}


def _failure(registry: str, detail: str, unsolvable: bool) -> StackbisectError:
    detail = redact("\n".join(detail.strip().splitlines()[:12]))
    if unsolvable:
        return UsageError(f"{registry} has no packages that fit:\n{detail}", _CHANGE_THE_CELL)
    return InfraError(f"Installing from {registry} failed:\n{detail}", network.REMEDY)


def drop_damaged_conda(packages: Sequence[CondaPackage]) -> None:
    """Deletes the unpacked downloads of these packages that do not match their manifests."""
    unpacked = cache_directory("conda") / "packages"
    names = (f"{it.name}-{it.version}-{it.build}" for it in packages)
    _drop_damaged((unpacked / name for name in names), _conda_files)


def drop_damaged_wheels(pins: Sequence[str]) -> None:
    """Deletes the unpacked wheels of these pins that do not match their RECORD files."""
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
            intact = all(_is_intact(directory, file, unpacked_at) for file in listed(directory))
        except (OSError, ValueError, LookupError, TypeError, csv.Error):
            intact = False
        if not intact:
            remove_download(directory)


def _is_intact(directory: Path, expected: _Expected, unpacked_at: float) -> bool:
    """Returns whether an unpacked file matches its manifest.

    Manifests can be wrong, as torch's is. So a file that was not written since it was unpacked is
    doubted only if it lacks whole blocks, as after a loss of power.
    """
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
