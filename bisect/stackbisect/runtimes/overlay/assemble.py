"""Describes the Python that runs this file, or assembles an overlay on it.

    python assemble.py describe
    python assemble.py assemble ROOT --subject NAME --laid PREFIX ...

A reproducer carries this file, with startup.py beside it.
"""

from __future__ import annotations

import argparse
import contextlib
import csv
import json
import os
import platform
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any, Iterable, Iterator, Sequence

_STARTUP = "stackbisect_startup"
_BYTECODE = "__pycache__"
# Careless packages install these, and the user's own must still be found.
NOT_A_PACKAGES_OWN = frozenset(
    {"test", "tests", "testing", "benchmark", "benchmarks", "scripts", "tools", "utils"}
    | {"doc", "docs", "example", "examples", "setup", "conftest", "build", "src"}
)
_MODULE = re.compile(r"([A-Za-z_]\w*)(?:\.py|(?:\.[\w-]+)?\.so)")
_LIBRARY = re.compile(r"\.so(\.\d+)*$")
_SHEBANG = re.compile(rb"#!/bin/sh\n'''exec' .*python.*\n' '''\n|#! *\S*/python[\d.t]*( .*)?\n")
_LONGEST_SHEBANG = 127


def normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


class Distribution:
    """An installed package, read from its `metadata` in a directory of Python's path."""

    def __init__(self, metadata: Path) -> None:
        self.metadata, self.directory = metadata, metadata.parent
        stem = self.directory.stem if metadata.name == "EGG-INFO" else metadata.stem
        self.name = normalised(re.split(r"-(?=\d)", stem)[0])

    def files(self) -> set[str]:
        """Returns its files, relative to `directory`. With no record, they are whole modules."""
        listed = [row[0] for row in csv.reader(_lines(self.metadata / "RECORD")) if row]
        if not listed:
            tops = _lines(self.metadata / "top_level.txt") or [self.name.replace("-", "_")]
            found = (it for top in filter(None, tops) for it in self.directory.glob(f"{top}*"))
            listed = [it.name for it in found if it.name.partition(".")[0] in tops]
        paths = (os.path.relpath(it, self.directory) if it[0] == "/" else it for it in listed)
        return {self.metadata.name, *map(os.path.normpath, paths)}

    def scripts(self) -> list[Path]:
        paths = (os.path.normpath(self.directory / it) for it in self.files() if it[:3] == "../")
        return [it for it in map(Path, paths) if it.parent.name == "bin"]

    def added_paths(self) -> set[str]:
        """Returns the directories that its .pth files add, as an editable install's do."""
        files = (self.directory / it for it in self.files() if it.endswith(".pth"))
        return {path for file in files for path in _paths_in(file)}

    def modules(self) -> set[str]:
        """Returns its packages and modules: those at the top, or else below a namespace."""
        found = set()
        for parts in (it.split("/") for it in self.files()):
            for depth, part in enumerate(parts):
                path = self.directory.joinpath(*parts[: depth + 1])
                if part == _BYTECODE:
                    break
                module = _MODULE.fullmatch(part)
                name = ".".join([*parts[:depth], module.group(1) if module else part])
                if name in found or module or (part.isidentifier() and _is_package(path)):
                    found.add(name)
                    break
                if not part.isidentifier():
                    break
        return {
            name
            for name in found
            if normalised(name) == self.name
            or not (name.startswith("__") or name.partition(".")[0] in NOT_A_PACKAGES_OWN)
        }


def distributions(directories: Iterable[Path]) -> list[Distribution]:
    """Returns what is installed in the directories, in their order."""
    return [
        Distribution(entry)
        for directory in directories
        for entry in _entries(directory)
        if entry.suffix in (".dist-info", ".egg-info") or entry.name == "EGG-INFO"
    ]


def site_of(prefix: Path) -> Path:
    """Returns where the modules are, of what was installed with `--prefix`."""
    patterns = ("lib*/python*/*-packages", "local/lib*/python*/*-packages")
    return next(it for pattern in patterns for it in sorted(prefix.glob(pattern)) if _entries(it))


def describe() -> dict[str, Any]:
    """Returns this Python's search path and programs, and the values of its markers."""
    version = platform.python_version()
    markers = {
        "implementation_name": sys.implementation.name,
        "implementation_version": version,
        "python_full_version": version,
        "python_version": ".".join(platform.python_version_tuple()[:2]),
        "platform_python_implementation": platform.python_implementation(),
    }
    return {
        "executable": sys.executable,
        "prefix": os.path.realpath(sys.prefix),
        "abi": f"{sysconfig.get_config_var('SOABI')} {os.path.realpath(sys.executable)}",
        "path": [*map(str, _search_path())],
        "sites": [*map(str, _sites())],
        "markers": markers,
    }


class Assembly:
    """One overlay in the making, at `root`.

    The packages in the prefixes `laid` replace the user's, and those named `removed` are left out.
    The `subjects` are imported from the overlay whatever else is on Python's path.
    """

    def __init__(
        self, root: Path, laid: Sequence[Path], removed: Sequence[str], subjects: Sequence[str]
    ) -> None:
        self._root, self._prefixes, self._subjects = root, laid, subjects
        threads = "t" * bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
        self._site = root / "lib/python{}.{}{}/site-packages".format(*sys.version_info[:2], threads)
        self._python = root / "bin/python"
        self._laid = distributions(map(site_of, laid))
        gone = {*removed, *(it.name for it in self._laid)}
        theirs = distributions(_search_path())
        self._hidden = [it for it in theirs if it.name in gone]
        self._kept = [it for it in theirs if it.name not in gone]

    def assemble(
        self, relinked: Sequence[str], bytecode: str | None, covered: Sequence[str]
    ) -> dict[str, Any]:
        """Writes the overlay, and returns what its tasks need to know of it.

        `relinked` are the user's packages that load the libraries of a laid one. `covered` are the
        prefixes of other Pythons that the overlay stands for.
        """
        self._make_environment()
        for prefix in self._prefixes:
            self._take(site_of(prefix))
        mirrors = self._mirror_path(relinked)
        self._write_scripts()
        self._mirror_prefix()
        laid = self._modules_under_test([*self._laid, *self._hidden])
        as_installed = self._modules_under_test(self._kept)
        for name, home in as_installed.items():
            self._link_module(name, home)
        modules = sorted({*laid, *as_installed})
        self._write_startup(mirrors, modules, bytecode, covered)
        self._verify()
        return {"modules": modules, "replaced": dict(self._replaced_files([*laid]))}

    def _modules_under_test(self, among: Sequence[Distribution]) -> dict[str, Path]:
        """Returns the subjects' modules, each with the first directory that has it."""
        subjects = (it for it in reversed(among) if it.name in self._subjects)
        return {name: it.directory for it in subjects for name in it.modules()}

    def _link_module(self, name: str, home: Path) -> None:
        """Links a module of the user's into the overlay's site, where a subject is looked for."""
        *namespace, last = name.split(".")
        for entry in _entries(home.joinpath(*namespace)):
            link = self._site.joinpath(*namespace, entry.name)
            is_free = link.parent.resolve() == link.parent and not os.path.lexists(link)
            if entry.name.partition(".")[0] == last and is_free:
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(entry)

    def _make_environment(self) -> None:
        self._site.mkdir(parents=True)
        (self._root / "bin").mkdir()
        (self._root / "lib64").symlink_to("lib")
        real = os.path.realpath(sys.executable)
        for name in ("python", "python3", "python{}.{}".format(*sys.version_info[:2])):
            (self._root / "bin" / name).symlink_to(real)
        home, settings = str(Path(real).parent), _venv_settings()
        if Path(real).parent == Path(sys.prefix, "bin").resolve():  # A venv may hold a copy.
            home = settings.get("home", home)
        (self._root / "pyvenv.cfg").write_text(
            f"home = {home}\ninclude-system-site-packages = false\n"
            f"version = {platform.python_version()}\n",
            encoding="utf-8",
        )

    def _take(self, laid: Path) -> None:
        """Puts a package's files in place. Its libraries find their neighbours by relative paths,
        so these are no symbolic links."""
        _link_files(laid, self._site)
        for entry in _entries(laid.parents[2]):
            if entry.is_dir() and entry.name != "bin" and not entry.is_symlink():
                _link_files(entry, self._root / entry.name, but=laid.parent)

    def _mirror_path(self, relinked: Sequence[str]) -> dict[str, str]:
        """Returns what stands for each directory of the user's path. "" stands for nothing."""
        sites, own = _sites(), Path(sysconfig.get_path("purelib")).resolve()
        unwanted = {path for it in self._hidden for path in it.added_paths()}
        if unwanted:
            unwanted -= {path for it in self._kept for path in it.added_paths()}
        mirrors = {}
        for number, directory in enumerate(_search_path()):
            hidden = [it for it in self._hidden if it.directory == directory]
            kept = [it for it in self._kept if it.directory == directory]
            if str(directory) in unwanted and directory not in sites:
                mirrors[str(directory)] = ""
            elif hidden or directory in sites or any(it.name in relinked for it in kept):
                target = self._site if directory == own else self._root / "path" / str(number)
                _Mirror(hidden, kept, relinked).link(directory, target)
                mirrors[str(directory)] = str(target)
        return mirrors

    def _write_scripts(self) -> None:
        """Gives the overlay the user's programs, each of them started by the overlay's Python."""
        for prefix in self._prefixes:
            for script in _entries(site_of(prefix).parents[2] / "bin"):
                self._adopt(script)
        own = Path(sys.executable).parent.resolve()
        searched = [own, *(Path(it).resolve() for it in os.get_exec_path())]
        theirs = {it for each in self._kept for it in each.scripts() if it.parent in searched}
        gone = {it.name for each in self._hidden for it in each.scripts()}
        for name in gone - {it.name for it in theirs}:
            missing = shlex.quote(f"{name}: not found")
            _write_program(self._root / "bin" / name, f"#!/bin/sh\necho {missing} >&2\nexit 127\n")
        for script in sorted(theirs, key=lambda it: searched.index(it.parent)):
            self._adopt(script)
        for script in _entries(own) if _is_environment() else ():
            self._adopt(script, only_python=True)

    def _adopt(self, script: Path, only_python: bool = False) -> None:
        copy = self._root / "bin" / script.name
        if os.path.lexists(copy) or not (script.is_file() and os.access(script, os.R_OK)):
            return
        with script.open("rb") as file:
            start = file.read(4096)
            shebang = _SHEBANG.match(start)
            if shebang:
                body = os.fsdecode(start[shebang.end() :] + file.read())
                _write_program(copy, self._shebang() + body)
            elif not only_python:
                copy.symlink_to(script)

    def _shebang(self) -> str:
        python = str(self._python)
        if len(python) < _LONGEST_SHEBANG and not re.search(r"\s", python):
            return f"#!{python}\n"
        return f"#!/bin/sh\n'''exec' {shlex.quote(python)} \"$0\" \"$@\"\n' '''\n"

    def _mirror_prefix(self) -> None:
        """Links the rest of the user's environment, which packages find through `sys.prefix`."""
        if not _is_environment():
            return
        prefix = Path(sys.prefix).resolve()
        gone = {
            os.path.relpath(each.directory / it, prefix)
            for each in self._hidden
            for it in each.files()
            if it.startswith("../")
        }
        gone |= {"bin", "lib64", "conda-meta", "pkgs", "envs", f"lib/{self._site.parent.name}"}
        _link_rest(prefix, self._root, gone)

    def _write_startup(
        self,
        mirrors: dict[str, str],
        modules: Sequence[str],
        bytecode: str | None,
        others: Sequence[str],
    ) -> None:
        hidden = {str(each.directory / it) for each in self._hidden for it in each.files()}
        startup_files = [
            (mirrors[str(directory)], str(file))
            for directory in _sites()
            for file in _entries(directory)
            if file.suffix == ".pth" and str(file) not in hidden and file.name[0] != "."
        ]
        given = _given_path()
        path = [mirrors.get(str(it), str(it)) for it in _search_path() if it not in given]
        covered = [sys.prefix, *others]
        if _venv_settings().get("include-system-site-packages", "").lower() == "true":
            covered.append(sys.base_prefix)
        plan = {
            "python": str(self._python),
            "site": str(self._site),
            "covered": [*map(os.path.realpath, covered)],
            "path": [*filter(None, path), *([] if str(self._site) in path else [str(self._site)])],
            "mirrors": mirrors,
            "startup_files": startup_files,
            "modules": modules,
            "subjects": [it.name for it in self._laid if it.name in self._subjects],
            "bytecode": bytecode,
        }
        source = Path(__file__).with_name("startup.py").read_text(encoding="utf-8")
        (self._root / "startup").mkdir()
        for file, call in (
            (self._site / f"{_STARTUP}.py", f"enter(Plan(**{plan!a}))"),
            (self._root / "startup/sitecustomize.py", f"divert(Plan(**{plan!a}), __file__)"),
        ):
            file.write_text(f"{source}\n{call}\n", encoding="utf-8")
        (self._site / f"!{_STARTUP}.pth").write_text(f"import {_STARTUP}\n")

    def _verify(self) -> None:
        """Exits unless the overlay's Python finds each laid package, and no other version of it."""
        program = f"import json, sys, {_STARTUP}; print(); print(json.dumps(sys.path[1:]))"
        asked = subprocess.run(
            [str(self._python), "-B", "-c", program], stdout=subprocess.PIPE, check=False
        )
        if asked.returncode:
            sys.exit("The overlay's Python does not start.")
        found = distributions(map(Path, dict.fromkeys(json.loads(asked.stdout.splitlines()[-1]))))
        expected = {str(self._site / it.metadata.name) for it in self._laid}
        names = {it.name for it in (*self._laid, *self._hidden)}
        seen = {str(it.metadata) for it in found if it.name in names}
        if seen != expected:
            sys.exit(f"The overlay's Python sees {sorted(seen)}, and not {sorted(expected)}.")

    def _replaced_files(self, modules: Sequence[str]) -> Iterator[tuple[str, str]]:
        """Yields the files that an import of the user's own version opens, with the module."""
        for directory in _search_path():
            for name in modules:
                path = directory.joinpath(*name.split("."))
                for source in (path / "__init__.py", path.with_name(f"{path.name}.py")):
                    if source.is_file():
                        compiled = source.parent.glob(f"{_BYTECODE}/{source.stem}.*.pyc")
                        yield from ((str(file), name) for file in (source, *compiled))


class _Mirror:
    """Links what a directory of Python's path holds, without the `hidden` packages.

    A folder is linked whole where it can be. One that packages share is merged, file by file.
    """

    def __init__(
        self, hidden: Sequence[Distribution], kept: Sequence[Distribution], relinked: Sequence[str]
    ) -> None:
        self._hidden = {file for it in hidden for file in it.files()}
        self._touched = self._hidden | _folders(self._hidden)
        files = {it: it.files() for it in kept}
        self._kept = {file for each in files.values() for file in each}
        self._kept |= _folders(self._kept)
        # The loader follows a linked folder before `..`, and would find the user's libraries.
        libraries = (file for it in kept if it.name in relinked for file in files[it])
        self._opened = _folders(filter(_LIBRARY.search, libraries))

    def link(self, source: Path, target: Path, inner: str = "") -> None:
        target.mkdir(parents=True, exist_ok=True)
        for entry in _entries(source):
            name, link = inner + entry.name, target / entry.name
            if entry.name == _BYTECODE or (not inner and entry.suffix in (".pth", ".egg-link")):
                continue
            taken = os.path.lexists(link)
            if entry.is_dir() and (taken or name in self._touched or name in self._opened):
                is_namespace = name not in self._touched and not _is_package(entry)
                if (name in self._kept or is_namespace) and (link.is_dir() or not taken):
                    self.link(entry, link, f"{name}/")
            elif not taken and (
                name not in self._hidden or (name in self._kept and entry.name == "__init__.py")
            ):
                link.symlink_to(entry)


def _link_rest(source: Path, target: Path, gone: set[str], inner: str = "") -> None:
    """Links the entries that `target` lacks, at any depth, except for the paths that are `gone`."""
    target.mkdir(exist_ok=True)
    for entry in _entries(source):
        name, link = inner + entry.name, target / entry.name
        if name in gone:
            continue
        if entry.is_dir() and (link.is_dir() or any(it.startswith(f"{name}/") for it in gone)):
            _link_rest(entry, link, gone, f"{name}/")
        elif not os.path.lexists(link):
            link.symlink_to(entry)


def _link_files(source: Path, target: Path, but: Path | None = None) -> None:
    target.mkdir(exist_ok=True)
    for entry in _entries(source):
        link = target / entry.name
        if entry == but or entry.name == _BYTECODE:
            continue
        if entry.is_dir():
            _link_files(entry, link, but)
        elif not os.path.lexists(link):
            try:
                os.link(entry, link)
            except OSError:
                shutil.copy2(entry, link)


def _search_path() -> list[Path]:
    """Returns the entries of Python's path, but for the script's own and the standard library."""
    library = Path(os.__file__).resolve().parent
    standard = {library, library / "lib-dynload", Path(__file__).resolve().parent}
    entries = (Path(it).resolve() if Path(it).exists() else Path(it) for it in sys.path if it)
    return [it for it in dict.fromkeys(entries) if it not in standard]


def _given_path() -> set[Path]:
    entries = os.environ.get("PYTHONPATH", "").split(":")
    return {Path(it).resolve() for it in entries if it} - set(_sites())


def _sites() -> list[Path]:
    """Returns the directories whose .pth files Python reads."""
    named = [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
    resolved = {Path(it).resolve() for it in named}
    return [it for it in _search_path() if it in resolved]


def _venv_settings() -> dict[str, str]:
    pairs = (line.partition("=") for line in _lines(Path(sys.prefix, "pyvenv.cfg")))
    return {name.strip(): value.strip() for name, _, value in pairs}


def _is_environment() -> bool:
    return any(Path(sys.prefix, it).exists() for it in ("pyvenv.cfg", "conda-meta"))


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file()


def _paths_in(file: Path) -> Iterator[str]:
    for line in _lines(file):
        if line.strip() and not line.startswith(("#", "import ", "import\t")):
            yield os.path.realpath(file.parent / line.strip())


def _folders(files: Iterable[str]) -> set[str]:
    folders: set[str] = set()
    for file in files:
        folder = file.rpartition("/")[0]
        while folder and folder not in folders:
            folders.add(folder)
            folder = folder.rpartition("/")[0]
    return folders


def _entries(directory: Path) -> list[Path]:
    with contextlib.suppress(OSError):
        return sorted(directory.iterdir())
    return []


def _lines(file: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return os.fsdecode(file.read_bytes()).splitlines()
    return []


def _write_program(file: Path, text: str) -> None:
    if not os.path.lexists(file):
        file.write_bytes(os.fsencode(text))
        file.chmod(0o755)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["describe", "assemble"])
    parser.add_argument("root", nargs="?", type=Path)
    parser.add_argument("--laid", action="append", default=[], type=Path)
    for flag in ("--subject", "--removed", "--relinked", "--covered"):
        parser.add_argument(flag, action="append", default=[])
    parser.add_argument("--bytecode")
    args = parser.parse_args()
    if args.action == "describe":
        print(f"\n{json.dumps(describe())}")
        return
    assembly = Assembly(args.root.resolve(), args.laid, args.removed, args.subject)
    facts = assembly.assemble(args.relinked, args.bytecode, args.covered)
    (args.root / "overlay.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    main()
