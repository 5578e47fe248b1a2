"""Makes each Python of a build or trial import the project from the revision's checkout.

A copy of this file is loaded by `sitecustomize` in the cell's Python, from 3.7. That happens at
every start, so it imports next to nothing.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

# Folders that hold checks or other people's code.
NOT_THE_PROJECT = frozenset(
    {"test", "tests", "testing", "benchmark", "benchmarks", "scripts", "tools", "ci"}
    | {"doc", "docs", "example", "examples", "third_party", "3rdparty", "vendor", "external"}
)
# Installers write these, so no checkout has them.
VERSION_FILES = ("_version.py", "version.py", "__version__.py", "_scm_version.py")
FRESH = ".fresh"  # On a cluster's node, this file beside the stamp lists what the build installed.


class Revision:
    """Knows where a revision's code is, and whether another copy is as good.

    `home` holds its files, and all in the `own` directories is its own. `packages` gives the path
    in `home` of each importable name. The `declared` names are those of the distributions that it
    makes. A file that changed after the file `stamp` was made by its build or trial.
    """

    def __init__(
        self, home: str, own: list[str], packages: dict[str, str], declared: list[str], stamp: str
    ) -> None:
        self.home, self.own, self.packages = home, own, packages
        self._declared, self._stamp = declared, stamp

    def owns(self, file: str) -> bool:
        return any(_is_in(it, top) for it in (file, os.path.realpath(file)) for top in self.own)

    def source_of(self, name: str) -> str | None:
        """Returns the package's folder or the module's file. A build's output has it at the top."""
        if name not in self.packages:
            return None
        paths = (name.replace(".", "/"), f"{name}.py", self.packages[name])
        places = (os.path.join(self.home, path) for path in paths)
        return next((it for it in places if os.path.isfile(_main_file(it))), None)

    def is_stale_copy(self, name: str, file: str) -> bool:
        """Returns whether `file`, found for `name`, is the project's code from another revision."""
        source = self.source_of(name)
        if not (source or name in self._declared) or _is_standard(file):
            return False
        copy = os.path.dirname(file) if os.path.basename(file).startswith("__init__.") else file
        if self.is_fresh(copy):
            return False
        if source is None:
            return True
        return (name in self._declared or _resembles(copy, source)) and not _equals(copy, source)

    def is_fresh(self, path: str) -> bool:
        """Returns whether any file at `path` changed after the stamp was made."""
        if os.path.exists(self._stamp + FRESH):
            with open(self._stamp + FRESH, "rb") as listed:
                if any(_is_in(path, os.fsdecode(it)) for it in listed.read().splitlines()):
                    return True
        since = os.stat(self._stamp).st_ctime_ns
        return any(os.lstat(path + name).st_ctime_ns >= since for name in _files(path))


class Finder:
    """Asks the other finders, and corrects what they find.

    `tree` is the user's own checkout, and the file `tracked` lists its modules. A stale copy that
    cannot be replaced is refused and written to the file `report`, if there is one.
    """

    def __init__(
        self, revision: Revision, tree: str | None, tracked: str, report: str | None
    ) -> None:
        self._revision, self._tree, self._tracked, self._report = revision, tree, tracked, report

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (it.find_spec(name, path, target) for it in later if hasattr(it, "find_spec"))
        spec = next(filter(None, found), None)
        if spec is None:
            return self._missing(name, path or ())
        if not (spec.has_location and spec.origin) or self._revision.owns(spec.origin):
            return spec
        return self._instead(name, path, os.path.realpath(spec.origin)) or spec

    def counterpart(self, path: str) -> str | None:
        """Returns the path in the revision that corresponds to one in the user's tree, or None."""
        path = os.path.realpath(path)
        if not (self._tree and _is_in(path, self._tree)) or self._revision.owns(path):
            return None
        if _is_installed(path) or _is_standard(path):  # An environment may lie inside the tree.
            return None
        return self._revision.home + path[len(self._tree) :]

    def _instead(self, name: str, path: Sequence[str] | None, file: str) -> ModuleSpec | None:
        """Returns the revision's module to import in place of `file`, or None to keep `file`.

        Raises ImportError if `file` must not be imported and nothing can replace it.
        """
        revision, ours = self._revision, self.counterpart(file)
        relative = os.path.relpath(ours, revision.home) if ours else ""
        if relative.split("/")[0] in NOT_THE_PROJECT:
            return None  # A check that is named by its absolute path brings its helpers.
        is_tracked = bool(ours) and self._is_tracked(relative)
        is_stale = is_tracked or revision.is_stale_copy(name, file)
        is_binary = self._is_stale_binary(name, file, bool(ours))
        if not (ours or is_stale or is_binary):
            return None
        plain = PathFinder.find_spec(name, path)
        if plain and plain.origin and revision.owns(plain.origin):
            return plain
        if ours and os.path.exists(ours):
            return _spec(name, ours)
        source = revision.source_of(name)
        if is_stale and source and not _is_installed(file):
            return _spec(name, _main_file(source))
        if is_tracked and not _is_beside_the_script(file):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        if self._report and (is_binary or (is_stale and not is_tracked)):
            with open(self._report, "ab") as report:
                report.write(os.fsencode(f"{name}\n{file}\n"))
            raise ImportError(f"{file} is not of the revision under test", name=name)
        return None

    def _is_stale_binary(self, name: str, file: str, in_tree: bool) -> bool:
        """Returns whether `file` is a compiled module of the project from an earlier build.

        Editable installs keep compiled modules apart from the sources.
        """
        if not file.endswith(tuple(EXTENSION_SUFFIXES)):
            return False
        if "." in name:
            top = getattr(sys.modules.get(name.partition(".")[0]), "__file__", None)
            is_ours = bool(top and self._revision.owns(top))
        else:
            neighbours = os.listdir(os.path.dirname(file)) if in_tree else ()
            is_ours = in_tree and not any(it.endswith(".dist-info") for it in neighbours)
        return is_ours and not self._revision.is_fresh(file)

    def _missing(self, name: str, path: Sequence[str]) -> ModuleSpec | None:
        """Finds a module that no other finder did.

        That is a part of a namespace package that only the revision has, or a generated version
        file.
        """
        if not (self._tree and path):
            return None
        parent, _, last = name.rpartition(".")
        if f"{last}.py" in VERSION_FILES and parent in self._revision.packages:
            relative = f"{self._revision.packages[parent]}/{last}.py"
            if os.path.isfile(f"{self._tree}/{relative}") and not self._is_tracked(relative):
                with open(f"{self._tracked}.{last}.{os.getpid()}.py", "wb") as copy:
                    copy.write(_read(f"{self._tree}/{relative}"))
                return _spec(name, copy.name)  # Python would write bytecode beside the user's.
        return PathFinder.find_spec(name, list(filter(None, map(self.counterpart, path))))

    def _is_tracked(self, relative: str) -> bool:
        return os.fsencode(f"\0{relative}\0") in _read(self._tracked)


def install(finder: Finder, directory: str) -> None:
    """Puts `finder` first, and runs the `sitecustomize` that the one in `directory` hides."""
    for entry in list(filter(os.path.isabs, sys.path)):
        ours = finder.counterpart(entry)
        if ours and ours not in sys.path[: sys.path.index(entry)]:
            sys.path.insert(sys.path.index(entry), ours)  # Theirs may hold the package's metadata.
    sys.meta_path.insert(0, finder)
    later = sys.path[sys.path.index(directory) :]
    spec = PathFinder.find_spec("sitecustomize", [it for it in later if it != directory])
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = type(sys)("sitecustomize")
        module.__file__, module.__spec__, module.__loader__ = spec.origin, spec, spec.loader
        spec.loader.exec_module(module)


def _spec(name: str, file: str) -> ModuleSpec | None:
    from importlib.util import spec_from_file_location

    return spec_from_file_location(name, file)


def _is_in(path: str, directory: str) -> bool:
    return f"{path}/".startswith(f"{directory}/")


def _is_installed(path: str) -> bool:
    return "/site-packages/" in f"{path}/" or "/dist-packages/" in f"{path}/"


def _is_standard(path: str) -> bool:
    library = os.path.dirname(os.path.realpath(os.__file__))
    return _is_in(path, library) and not _is_installed(path)


def _is_beside_the_script(file: str) -> bool:
    script = os.path.realpath(getattr(sys, "argv", [""])[0])
    return os.path.isfile(script) and os.path.dirname(script) == os.path.dirname(file)


def _main_file(path: str) -> str:
    return os.path.join(path, "__init__.py") if os.path.isdir(path) else path


def _files(path: str) -> list[str]:
    """Returns the suffix to append to `path` for each of its files: "" if it is a file itself."""
    if not os.path.isdir(path):
        return [""]
    return [
        f"{folder[len(path) :]}/{name}"
        for folder, _, names in os.walk(path)
        for name in names
        if not name.endswith(".pyc")
    ]


def _read(file: str) -> bytes:
    if not os.path.isfile(file):
        return b""
    with open(file, "rb") as stream:
        return stream.read()


def _resembles(copy: str, source: str) -> bool:
    """Returns whether `copy` is a version of `source`, and not another package of that name."""
    modules = [{it for it in _files(top) if it.endswith(".py")} for top in (copy, source)]
    lines = [set(_read(_main_file(top)).split(b"\n")) for top in (copy, source)]
    return _mostly_alike(*(it - {"/__init__.py"} for it in modules)) or _mostly_alike(
        *(it - {b""} for it in lines)
    )


def _mostly_alike(one: set[str] | set[bytes], other: set[str] | set[bytes]) -> bool:
    return bool(one) and 2 * len(one.intersection(other)) >= max(len(one), len(other))


def _equals(copy: str, source: str) -> bool:
    sources = {it for it in _files(source) if it.endswith(".py")}
    copied = {it for it in _files(copy) if os.path.basename(it) not in VERSION_FILES}
    return all(_read(copy + name) == _read(source + name) for name in sources | copied)
