"""Finds the user's Python, reads what is installed in it, and notices when that changes."""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

from stackbisect.model.errors import UsageError
from stackbisect.runtimes.overlay import assemble
from stackbisect.runtimes.packages.lock import package_name
from stackbisect.system.process import Command, Completed, run

NO_BYTECODE = {"PYTHONDONTWRITEBYTECODE": "1"}
_CODE = (".py", ".so", ".pth")
_NAME_ONE = "Activate your environment, or give --python its Python, 3.7 or later."


@dataclass(frozen=True)
class Installed:
    """A package in some directory. It is `local` if it came from a path or a URL, and so no index
    is known to have other versions of it. `origin` is that URL, or where conda built it."""

    name: str
    version: str
    requires: tuple[Requirement, ...]
    files: assemble.Distribution
    local: bool = False
    editable: Path | None = None
    origin: str = ""
    by_conda: bool = False

    @property
    def is_compiled(self) -> bool:
        return any(it.endswith(".so") or ".so." in it for it in self.files.files())

    @property
    def pin(self) -> str:
        return f"{self.name}=={self.version}"

    def needs(self, markers: Mapping[str, str]) -> list[Requirement]:
        """Returns what it requires with no extra, in a Python that has these markers."""
        values = {**markers, "extra": ""}
        return [it for it in self.requires if not it.marker or it.marker.evaluate(values)]


Packages = Mapping[str, Installed]


def is_met(requirement: Requirement, packages: Packages) -> bool:
    there = packages.get(package_name(requirement.name))
    if there is None:
        return False
    try:
        return requirement.specifier.contains(Version(there.version), prereleases=True)
    except InvalidVersion:
        return True


def packages_in(directories: Iterable[Path]) -> dict[str, Installed]:
    """Returns the packages by name. Of two with one name, Python sees the first."""
    found: dict[str, Installed] = {}
    for files in assemble.distributions(directories):
        if files.name not in found and (package := _read(files)):
            found[files.name] = package
    return found


def _read(files: assemble.Distribution) -> Installed | None:
    metadata = PathDistribution(files.metadata)
    try:
        version, listed = metadata.metadata.json.get("version"), metadata.requires or ()
        origin = json.loads(metadata.read_text("direct_url.json") or "{}")
    except (OSError, ValueError, TypeError):  # An interrupted pip leaves such folders.
        return None
    requires = []
    for text in listed:
        with suppress(InvalidRequirement):
            requires.append(Requirement(text))
    editable = None
    if origin.get("dir_info", {}).get("editable"):
        editable = Path(unquote(urlsplit(origin["url"]).path))
    # conda's packages name the directory that they were built in.
    by_conda = (metadata.read_text("INSTALLER") or "").strip() == "conda"
    in_a_checkout = files.metadata.suffix == ".egg-info" and "-" not in files.metadata.stem
    local = in_a_checkout or (bool(origin) and not by_conda)
    if not isinstance(version, str):
        return None
    return Installed(
        files.name, version, (*requires,), files, local, editable, _url_of(origin), by_conda
    )


def _url_of(origin: Mapping[str, Any]) -> str:
    """Returns the content of a direct_url.json as pip freeze writes it."""
    url = str(origin.get("url", ""))
    if vcs := origin.get("vcs_info"):
        url = f"{vcs.get('vcs')}+{url}@{vcs.get('commit_id')}"
    return f"{url}#subdirectory={origin['subdirectory']}" if origin.get("subdirectory") else url


_File = tuple[str, int, int]


@dataclass(frozen=True)
class Code:
    """The path, size and time of each module that a Python can import, and a digest of all that.

    `checkouts` are the directories on its path that are not site directories.
    """

    fingerprint: str
    files: set[_File]
    checkouts: set[str]

    def changes_since(self, earlier: "Code") -> list[str]:
        """Returns the files that differ. A new script at the top of a checkout does not count,
        since the code that was there does not import it."""
        changed = {path for path, _, _ in earlier.files - self.files}
        new = (Path(path) for path, _, _ in self.files - earlier.files)
        changed.update(
            str(it) for it in new if it.suffix != ".py" or str(it.parent) not in self.checkouts
        )
        return sorted(changed)


@dataclass(frozen=True)
class UserPython:
    """A Python with its packages, which are only ever read.

    `path` is its search path without the standard library, and `sites` are the site directories
    among that. Pythons with one `abi` can share installed files.
    """

    executable: str
    prefix: str
    abi: str
    path: tuple[Path, ...]
    sites: tuple[Path, ...]
    markers: Mapping[str, str]

    @cached_property
    def packages(self) -> Packages:
        return packages_in(self.path)

    def code(self, but: Collection[str] = ()) -> Code:
        """Lists its code, as that is now. The checkouts of the packages `but` do not count."""
        unseen = [it for name, it in self.packages.items() if name in but]
        skipped = {Path(path) for it in unseen for path in it.files.added_paths()}
        sources = (it.editable for it in self.packages.values() if it not in unseen)
        roots = [*self.path, *(it / top for it in sources if it for top in ("", "src"))]
        digest = hashlib.sha256(repr((self.abi, self.prefix, self.markers)).encode())
        files, checkouts = set[_File](), set[str]()
        for root in dict.fromkeys(it for it in roots if it not in skipped):
            is_site = root in self.sites or root.name.endswith("-packages")
            digest.update(repr(own := sorted(_code_in(str(root), is_site))).encode())
            files.update(own)
            checkouts.update([] if is_site else [str(root)])
        return Code(digest.hexdigest()[:16], files, checkouts)


def _code_in(directory: str, all_folders: bool) -> Iterator[_File]:
    """Yields the path, size and time of each module and package record. Unless `all_folders`, only
    packages are entered: a checkout may hold any amount of data, and what the check writes."""
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            name = entry.name
            with suppress(OSError):
                if name.endswith(_CODE) or ".so." in name:
                    yield entry.path, entry.stat().st_size, entry.stat().st_mtime_ns
                elif name.endswith(("-info", ".egg-link")):
                    yield entry.path, 0, 0
                elif (
                    name.isidentifier()
                    and name not in ("__pycache__", "include")
                    and entry.is_dir(follow_symlinks=False)
                    and (all_folders or Path(entry.path, "__init__.py").exists())
                ):
                    yield from _code_in(entry.path, all_folders)


def run_assemble(python: str, *arguments: str, log: Path | None = None) -> Completed:
    """Runs assemble.py on that Python. Relative entries of PYTHONPATH belong to each trial."""
    given = os.environ.get("PYTHONPATH", "").split(":")
    env = {**NO_BYTECODE, "PYTHONPATH": ":".join(it for it in given if it.startswith("/"))}
    return run(Command([python, "-B", assemble.__file__, *arguments], 600, env=env), log)


def find_python(given: str | None = None) -> UserPython:
    """Returns the Python that is `given`, as a program or an environment's directory, or else the
    current one. Raises UsageError if there is none."""
    if given is not None:
        path = Path(given).expanduser()
        program = shutil.which(str(path / "bin/python" if path.is_dir() else path))
        if program is None:
            raise UsageError(f"There is no Python at {given!r}.", _NAME_ONE)
        return _described(str(Path(program).absolute()))
    searched = [Path(it).absolute() for it in os.get_exec_path()]
    named = filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX")))
    active = [bin_ for it in named if (bin_ := Path(it, "bin")) not in searched]
    for directory in (*active, *searched):
        program = shutil.which(f"{directory}/python") or shutil.which(f"{directory}/python3")
        if program and not _is_only_for_stackbisect(directory.parent):
            return _described(program)
    raise UsageError("There is no Python on PATH, apart from stackbisect's own.", _NAME_ONE)


def _is_only_for_stackbisect(prefix: Path) -> bool:
    """Returns whether this is the environment that pipx, uv, nox or tox made to run stackbisect."""
    if prefix.resolve() != Path(sys.prefix).resolve():
        return False
    marked = any((prefix / it).exists() for it in ("pipx_metadata.json", "uv-receipt.toml"))
    return marked or prefix.parent.name.startswith((".nox", ".tox", "archive-v"))


def _described(program: str) -> UserPython:
    asked = run_assemble(program, "describe")
    try:
        facts = json.loads(next(it for it in asked.output.splitlines()[::-1] if it[:1] == "{"))
        paths = {name: tuple(map(Path, facts[name])) for name in ("path", "sites")}
        return UserPython(**{**facts, **paths})
    except (StopIteration, ValueError, LookupError, TypeError):
        said = asked.last_lines(1) or "it prints nothing"
        raise UsageError(f"{program} is not a Python that works: {said}.", _NAME_ONE) from None
