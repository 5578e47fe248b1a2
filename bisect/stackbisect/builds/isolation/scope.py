"""Makes a build or a trial run one revision's code, and observes whether it opened any other.

`RevisionScope` finds the revision's Python packages, puts its checkout first on search paths,
installs import_hook.py, and gives it compile caches of its own.
"""

import glob
import os
import re
import shlex
import shutil
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from stackbisect.builds.isolation import import_hook
from stackbisect.builds.isolation.import_hook import NOT_THE_PROJECT
from stackbisect.builds.isolation.opens import Opens, watching_opens
from stackbisect.model.errors import UsageError
from stackbisect.runtimes.base import Contents
from stackbisect.sources.repository import Repository
from stackbisect.sources.source import Source
from stackbisect.storage.cache.files import remove_tree

_NAME_IN = {
    "setup.py": re.compile(r"""\bsetup\([^()]*?\bname\s*=\s*["']([\w.-]+)["']"""),
    "setup.cfg": re.compile(r"(?m)^\[metadata\]$[^\[]*?^name\s*[=:]\s*([\w.-]+)"),
}
_PACKAGING = ("pyproject.toml", *_NAME_IN)
_SOURCE_FOLDERS = ("", "src", "lib", "python")
_NOT_IMPORTED = ("setup", "conftest", "noxfile", "sitecustomize", "__init__", "__main__")
_NAMESPACE_DEPTH = 2


@dataclass(frozen=True)
class Layout:
    """Where a revision's Python packages are.

    `packages` gives the path of each importable name. `declared` are the names of the
    distributions, spelt as modules.
    """

    packages: dict[str, str]
    declared: list[str]

    @property
    def roots(self) -> list[str]:
        """The folders that Python must search for its packages. Loose scripts do not count."""
        return sorted(
            {
                str(PurePosixPath(path).parents[name.count(".")])
                for name, path in self.packages.items()
                if name in self.declared or not path.endswith(".py")
            }
        )


def layout_at(mirror: Repository, commit: str) -> Layout:
    listed = mirror.ask("ls-tree", "--full-tree", "-z", "-r", "--name-only", commit) or ""
    files = _python_files(listed.split("\0"))
    return find_layout(files, lambda path: mirror.ask("cat-file", "blob", f"{commit}:{path}") or "")


def _python_files(names: Iterable[str]) -> list[str]:
    """Returns the Python sources and packaging files among the names."""
    return [name for name in names if name.endswith((".py", *_PACKAGING))]


def find_layout(files: Iterable[str], read: Callable[[str], str]) -> Layout:
    """Finds the packages among a revision's `files`. `read` gives the text of one of them."""
    paths = [path for path in map(PurePosixPath, files) if _may_be_the_project(path)]
    packaging = [path for path in paths if path.name in _PACKAGING]
    names = (name for path in packaging for name in _declared(path.name, read(str(path))))
    declared = sorted({re.sub(r"[-.]", "_", name) for name in names})
    tops = {PurePosixPath(), *(path.parent for path in packaging)}
    roots = {top / folder for top in tops for folder in _SOURCE_FOLDERS}
    folders = {path.parent for path in paths if path.name == "__init__.py"} - roots
    modules = [it for it in paths if it.suffix == ".py" and it.stem not in _NOT_IMPORTED]
    packages: dict[str, str] = {}
    for path in sorted([*folders, *(it for it in modules if it.parent in roots)]):
        if folders.isdisjoint(path.parents):
            root = next(it for it in path.parents if it in roots)
            parts = path.relative_to(root).with_suffix("").parts
            if len(parts) <= _NAMESPACE_DEPTH + 1:
                packages.setdefault(".".join(parts), str(path))
            if path.name in declared:
                packages.setdefault(path.name, str(path))
    return Layout(packages, declared)


def _may_be_the_project(path: PurePosixPath) -> bool:
    return not any(it in NOT_THE_PROJECT or it.startswith(".") for it in path.parts[:-1])


def _declared(file: str, text: str) -> Iterator[str]:
    """Yields the name of the distribution that a packaging file declares."""
    if file in _NAME_IN:
        yield from _NAME_IN[file].findall(text)
        return
    with suppress(tomllib.TOMLDecodeError, KeyError, TypeError):  # A revision may have broken it.
        tables = tomllib.loads(text)
        yield str((tables.get("project") or tables["tool"]["poetry"])["name"])


_CACHES = (
    "TORCH_EXTENSIONS_DIR",  # DeepSpeed's operators are there too.
    "TORCHINDUCTOR_CACHE_DIR",
    "PYTORCH_KERNEL_CACHE_PATH",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "NUMBA_CACHE_DIR",
    "CUPY_CACHE_DIR",
    "PYCUDA_CACHE_DIR",
    "CYTHON_CACHE_DIR",
    "FLASHINFER_WORKSPACE_BASE",
    "VLLM_CACHE_ROOT",
    "DG_JIT_CACHE_DIR",
    "TILELANG_CACHE_DIR",
    "CUTE_DSL_CACHE_DIR",
    "TVM_FFI_CACHE_DIR",
    "WARP_CACHE_PATH",
)
# Unless it is set, each of these is off, is inside the checkout, or follows one of the above.
_CACHES_IF_SET = (
    "PYTHONPYCACHEPREFIX",
    "JAX_COMPILATION_CACHE_DIR",
    "XLA_PERSISTENT_CACHE_PATH",
    "AITER_JIT_DIR",
    "DG_CACHE_DIR",
    "SGLANG_DG_CACHE_DIR",
    "MIOPEN_CUSTOM_CACHE_DIR",
    "KEOPS_CACHE_FOLDER",
    "OPTIX_CACHE_PATH",
)


def cache_variables(
    directory: Path, given: Mapping[str, str], own: Sequence[Path]
) -> dict[str, str]:
    """Makes compile caches in `directory`, and returns the variables that select them.

    `given` are the variables that a task would have. A cache that they put in one of the revision's
    `own` directories stays there.
    """
    names = [
        name
        for name in (*_CACHES, *filter(given.get, _CACHES_IF_SET))
        if not any(Path(given.get(name, "")).is_relative_to(top) for top in own)
    ]
    for name in names:
        (directory / name.lower()).mkdir(parents=True, exist_ok=True)
    variables = {name: str(directory / name.lower()) for name in names}
    # FlashInfer keeps what it downloads beside what it compiles.
    base = given.get("FLASHINFER_WORKSPACE_BASE") or given.get("HOME")
    if base and "FLASHINFER_CUBIN_DIR" not in given:
        variables["FLASHINFER_CUBIN_DIR"] = f"{base}/.cache/flashinfer/cubins"
    return variables


_SEARCH_PATHS = (
    *("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "CLASSPATH", "NODE_PATH"),
    *("C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "PKG_CONFIG_PATH", "PERL5LIB", "RUBYLIB"),
)
_HOOK = "stackbisect_import_hook"
_SITECUSTOMIZE = """\
import sys
if sys.version_info >= (3, 7):
    import {hook} as hook
    hook.install(hook.Finder(hook.Revision(*{revision!a}), *{finder!a}), {directory!a})
"""
_SETS_PYTHONPATH = re.compile(r"(?:^|[;&|(\n]|\b(?:export|env) )\s*(?:\w+=\S*\s+)*?PYTHONPATH=")
_REPORT = "stale-imports"


def first_on_pythonpath(script: str, directory: Path) -> str:
    """Returns a shell script in which each `PYTHONPATH=` starts with the directory, unless that
    would need quotes."""

    def amend(found: re.Match[str]) -> str:
        return f"{found[0]}{directory}" + ":" * bool(re.match(r"[^\s;&|)]", script[found.end() :]))

    is_plain = shlex.quote(str(directory)) == str(directory)
    return _SETS_PYTHONPATH.sub(amend, script) if is_plain else script


@dataclass(frozen=True)
class StrayImport:
    """A module of the project that a trial took from outside the revision. One that was not
    `refused` by the hook was only seen to be opened. One that is `replaced` is the user's own
    version of a package that is laid over it."""

    name: str
    file: str
    refused: bool
    replaced: bool = False

    def error(self, label: str) -> UsageError:
        if self.replaced:
            return UsageError(
                f"The check opens {self.file}, and so does not test the {self.name} that is laid "
                "over it.",
                "Start Python as `python` or `sys.executable`, and not by its own path. If another "
                f"program imported {self.name} meanwhile, run the command again.",
            )
        cause = f"The check on {label} imports {self.name} from {self.file}, and so does not test "
        if self.refused:
            remedy = (
                "Give a --build that installs each revision, such as `pip install .`, or replace "
                "that copy with an editable install. Compiled modules need the --build."
            )
        else:
            remedy = (
                "Its Python does not get the PYTHONPATH that leads to the checkout: add to that "
                "variable in place of replacing it, and leave out -I and -E."
            )
        return UsageError(f"{cause}that revision.", remedy)


def _modules_named(path: Path) -> list[Path]:
    """Returns the package at a path, and the modules that have that path less their suffixes."""
    return [*[path] * path.is_dir(), *path.parent.glob(f"{glob.escape(path.name)}.*")]


class RevisionScope:
    """Confines the tasks of one checkout to its revision's code.

    Its `directory` lies beside the checkout, and tasks must be able to write there.
    """

    def __init__(self, source: Source, commit: str, checkout: Path, contents: Contents) -> None:
        self._source, self._commit, self._checkout = source, commit, checkout
        self._contents = contents
        self._user_tree = source.origin.local and source.origin.local.resolve()
        self.directory = checkout.with_name(f"{checkout.name}.scope")
        self._hook, self.stamp_file = self.directory / "imports", self.directory / "stamp"
        self._opened_on_nodes: set[Path] | None = None

    def stamp(self) -> None:
        """Records the time, so that files installed after it count as this revision's."""
        self.directory.mkdir(exist_ok=True)
        self.stamp_file.touch()
        self.stamp_file.with_suffix(import_hook.FRESH).unlink(missing_ok=True)

    def variables(
        self, given: Mapping[str, str], own: Sequence[Path], scratch: Path | None = None
    ) -> dict[str, str]:
        """Returns the variables to set over a task's `given` ones, and writes the import hook.

        The first of the `own` directories has the revision's files. With `scratch`, imports of
        stale copies fail, and are recorded there.
        """
        given = {**self._contents.variables, **given}
        variables = cache_variables(self.directory / "caches", given, own)
        for name in filter(given.get, _SEARCH_PATHS):
            entries = (
                it for entry in given[name].split(":") for it in self._revision_first(entry, own)
            )
            if (value := ":".join(entries)) != given[name]:
                variables[name] = value
        if self._layout.packages or self._layout.declared or self._user_tree_files:
            self._write_hook(own, scratch)
            before = variables.get("PYTHONPATH") or given.get("PYTHONPATH")
            variables["PYTHONPATH"] = f"{self._hook}:{before}" if before else str(self._hook)
        return variables

    def with_own_packages(self, given: Mapping[str, str]) -> dict[str, str]:
        """Returns the variables with the checkout's packages first on PYTHONPATH, for a task that
        starts elsewhere. Where the environment lays a package under test, that stays first."""
        roots = (
            [] if self._contents.laid else [str(self._checkout / it) for it in self._layout.roots]
        )
        before = {**self._contents.variables, **given}.get("PYTHONPATH", "")
        return (
            {**given, "PYTHONPATH": ":".join(filter(None, [*roots, before]))}
            if roots
            else {**given}
        )

    @property
    def is_a_distribution(self) -> bool:
        """Whether the revision declares a package that could be installed."""
        return bool(self._layout.declared)

    def keeping_the_hook(self, argv: Sequence[str]) -> Sequence[str]:
        """Returns the command, changed so that a shell's `PYTHONPATH=` does not drop the hook."""
        if list(argv[:2]) != ["sh", "-c"] or not self._hook.exists():
            return argv
        return [*argv[:2], first_on_pythonpath(argv[2], self._hook), *argv[3:]]

    @contextmanager
    def observing(self, home: Path, scratch: Path) -> Iterator[list[StrayImport]]:
        """Yields a list that gets the stray imports of the block's trial when it ends."""
        strays: list[StrayImport] = []
        watched, self._opened_on_nodes = self._watched(), None
        replaced = {Path(file): name for file, name in self._contents.replaced.items()}
        with watching_opens([*watched, *replaced], self._contents.under) as opens:
            yield strays
        if self._opened_on_nodes is not None:  # Here the files were opened only to be copied.
            opens = Opens(self._opened_on_nodes)
        if not opens.by_others:  # The user goes on working in their environment.
            theirs = opens.files & {*replaced}
            strays += [StrayImport(replaced[it], str(it), False, True) for it in theirs]
        opened = opens.files - {*replaced}
        if (report := scratch / _REPORT).exists():
            name, file, *_ = os.fsdecode(report.read_bytes()).split("\n")
            strays.append(StrayImport(name, file, refused=True))
        for name, source in sorted({watched[file] for file in opened}):
            revision = import_hook.Revision(*self._revision([home]))
            if revision.is_stale_copy(name, str(source)):
                strays.append(StrayImport(name, str(source), refused=False))

    def prepare_for_a_node(self) -> list[Path]:
        """Readies the scope for a task on a copy of its files, and returns those to watch there.

        A copy's times say nothing, so what the revision's build has installed is listed.
        """
        self._opened_on_nodes = self._opened_on_nodes or set()
        revision = import_hook.Revision(*self._revision([self._checkout]))
        names = {it.replace(".", "/") for it in (*self._layout.packages, *self._layout.declared)}
        sites = Path(self._contents.python).parent.parent.glob("lib/python*/*-packages")
        copies = (it for site in sites for name in names for it in _modules_named(site / name))
        fresh = [os.path.realpath(it) for it in copies if revision.is_fresh(str(it))]
        self.stamp_file.with_suffix(import_hook.FRESH).write_bytes(os.fsencode("\n".join(fresh)))
        return [*self._watched(), *map(Path, self._contents.replaced)]

    def note_opened(self, files: Iterable[Path]) -> None:
        """Takes the watched files that a task has opened on its nodes."""
        known = {*self._watched(), *map(Path, self._contents.replaced)}
        self._opened_on_nodes = (self._opened_on_nodes or set()) | known.intersection(files)

    def _watched(self) -> dict[Path, tuple[str, Path]]:
        return dict(self._outside_copies()) if self._contents.lock.runtime == "host" else {}

    def _revision_first(self, entry: str, own: Sequence[Path]) -> list[str]:
        """Returns a search path's entry, after its counterpart in the revision if it has one.

        The entry in the user's tree stays, since it may hold tools that are not committed.
        """
        path = Path(os.path.realpath(entry))
        if not (self._user_tree and entry.startswith("/") and path.is_relative_to(self._user_tree)):
            return [entry]
        is_environment = any((path.parent / it).exists() for it in ("pyvenv.cfg", "conda-meta"))
        if is_environment or any(map(path.is_relative_to, own)):
            return [entry]
        return [str(own[0] / path.relative_to(self._user_tree)), entry]

    def _write_hook(self, own: Sequence[Path], scratch: Path | None) -> None:
        remove_tree(self._hook)  # With its bytecode.
        self._hook.mkdir()
        shutil.copy(import_hook.__file__, self._hook / f"{_HOOK}.py")
        tracked = self._hook / "tracked"
        tracked.write_bytes(os.fsencode("\0".join(["", *self._user_tree_files, ""])))
        finder = [
            self._user_tree and str(self._user_tree),
            str(tracked),
            scratch and str(scratch / _REPORT),
        ]
        settings = {"revision": self._revision(own), "finder": finder, "directory": str(self._hook)}
        (self._hook / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(hook=_HOOK, **settings))

    def _revision(
        self, own: Sequence[Path]
    ) -> tuple[str, list[str], dict[str, str], list[str], str]:
        places = [str(it) for it in (*own, self._checkout, self.directory)]
        return places[0], places, self._layout.packages, self._layout.declared, str(self.stamp_file)

    def _outside_copies(self) -> Iterator[tuple[Path, tuple[str, Path]]]:
        """Yields the files that a Python without the hook would open, with name and source."""
        prefixes = [Path(self._contents.python).parent.parent]
        sources = []
        if self._user_tree and self._user_tree_files:
            prefixes += [it.parent for it in self._user_tree.glob("*/pyvenv.cfg")]
            # A single file is more often a script, which may be the check itself.
            sources = [
                (name, self._user_tree / path)
                for name, path in self._user_tree_packages.items()
                if not path.endswith(".py") or name in self._layout.declared
            ]
        for site in (it for prefix in prefixes for it in prefix.glob("lib/python*/*-packages")):
            for name, path in self._layout.packages.items():
                sources.append((name, site / (name.replace(".", "/") + Path(path).suffix)))
        for name, copy in sources:
            source = copy if copy.suffix else copy / "__init__.py"
            if source.exists():
                bytecode = source.parent.glob(f"__pycache__/{glob.escape(source.stem)}.*.pyc")
                yield from ((file, (name, source)) for file in (source, *bytecode))

    @cached_property
    def _user_tree_files(self) -> list[str]:
        return _python_files(self._source.local_files)

    @cached_property
    def _user_tree_packages(self) -> dict[str, str]:
        return find_layout(self._user_tree_files, lambda _: "").packages

    @cached_property
    def _layout(self) -> Layout:
        """The revision's packages, except those that the environment puts under test instead."""
        layout, laid = layout_at(self._source.mirror, self._commit), self._contents.laid
        packages = {name: it for name, it in layout.packages.items() if name not in laid}
        return Layout(packages, [name for name in layout.declared if name not in laid])
