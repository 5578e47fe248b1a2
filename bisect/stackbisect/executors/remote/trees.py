"""Finds the trees of files that a Python or a directory needs on another machine."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from stackbisect.executors.remote.listing import DIRECTORY, LINK, list_files, size_in, stamp
from stackbisect.model.errors import InfraError
from stackbisect.runtimes.base import Contents
from stackbisect.storage.cache.files import cache_root
from stackbisect.system.process import Command, run

MOST_BYTES, MOST_FILES = 256 << 20, 10_000
"""A directory of the user's that holds more is taken for data, and only its code is copied."""
CODE = (".py", ".sh", ".so", ".egg-info", ".dist-info")
_SYSTEM = ("bin", "boot", "dev", "etc", "lib", "lib64", "proc", "run", "sbin", "sys", "usr")
_ASK_PYTHON = """
import json, site, sys, sysconfig
finders = [it for name, it in list(sys.modules.items()) if name.startswith("__editable__")]
editable = [path for it in finders for path in getattr(it, "MAPPING", {}).values()]
print(json.dumps(dict(
    sysconfig.get_paths(), prefix=sys.prefix, base=sys.base_prefix, path=sys.path + editable,
    user_site=site.getusersitepackages())))
"""


@dataclass(frozen=True)
class Tree:
    """A directory that a node keeps for later launches: its `members`, or else all of it, but for
    the `skipped`. Its files may name those of the trees at the roots in `needs`."""

    root: Path
    members: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    needs: set[Path] = field(default_factory=set, compare=False)

    @cached_property
    def files(self) -> dict[str, str]:
        """A signature for each file, by its path from the root."""
        return list_files(str(self.root), self.members, self.skipped)

    @cached_property
    def stamp(self) -> str:
        return stamp(self.files)

    @property
    def places(self) -> list[Path]:
        """The paths that are elsewhere on a node. Those beside its members stay the node's own."""
        return [self.root / it for it in self.members] or [self.root]

    def holds(self, path: Path) -> bool:
        if not path.is_relative_to(self.root):
            return False
        return path in self.places or str(path.relative_to(self.root)) in self.files

    def link_targets(self) -> Iterator[Path]:
        """Yields where its links lead, if that is outside it."""
        for name, signature in self.files.items():
            if signature.startswith(LINK):
                target = link_target(self.root / name, signature.removeprefix(LINK))
                if not any(map(target.is_relative_to, self.places)):
                    yield target


class Forest:
    """Gathers trees, each with those that it leads to.

    `aliases` gives the real path of each that was reached through a link. `left_out` are the
    directories that were too large to take whole.
    """

    def __init__(self) -> None:
        self.trees: dict[Path, Tree] = {}
        self.aliases: dict[Path, Path] = {}
        self.left_out: list[Path] = []
        self.variables: dict[str, str] = {}

    def holder(self, path: Path) -> Tree | None:
        return next((it for it in self.trees.values() if it.holds(path)), None)

    def add(self, path: Path, whole: bool = False) -> Tree | None:
        """Adds the tree that holds `path`, and returns it. The system's files are left out."""
        if found := self.holder(path):
            return found
        if not (real := Path(os.path.realpath(path))).exists():
            return None
        if real != path:
            self.aliases[path] = real
        if found := self.holder(real):
            return found
        if root := _cache_entry_of(real) or _prefix_of(real):
            skipped = ("envs", "pkgs", "conda-bld") if (root / "conda-meta").is_dir() else ()
            return self.trees.get(root) or self.plant(Tree(root, skipped=skipped))
        if whole:
            return self.plant(Tree(real))
        if is_of_the_system(real):
            return None
        if not real.is_dir():
            return self.plant(Tree(real.parent, (real.name,)))
        tree, is_whole = users_directory(real)
        if not is_whole:
            self.left_out.append(real)
        return tree and self.plant(tree)

    def add_python(self, contents: Contents) -> None:
        """Adds the environment's Python, with all that it imports."""
        user_base = None
        entry = _cache_entry_of(Path(contents.python))
        if entry and not _is_prefix(entry):  # A conda stack, which links to its layers.
            self.add(entry)
        for python in filter(None, (contents.under, contents.python)):
            facts = _facts_of(python, contents)
            base, prefix = Path(facts["base"]), Path(facts["prefix"])
            searched = [Path(it) for it in facts["path"] if it.startswith("/")]
            if _is_prefix(base):
                interpreter = self.add(base)
            else:
                interpreter = self._add_installed_python(Path(python), facts, searched)
            own = interpreter if prefix == base else self.add(prefix)
            if (user_site := Path(facts["user_site"])) in searched:
                user_base = user_site.parents[2]
                scripts = filter(_is_python_script, user_base.glob("bin/*"))
                members = (str(it.relative_to(user_base)) for it in (user_site, *scripts))
                self.plant(Tree(user_base, tuple(sorted(members))))
            others = [self.add(it, whole=it.name.endswith("-packages")) for it in searched]
            if own:
                own.needs.update(it.root for it in (interpreter, *others) if it)
        # The node's own packages must not be mixed in.
        self.variables = {"PYTHONNOUSERSITE": "1"}
        if user_base:
            self.variables = {"PYTHONUSERBASE": str(user_base)}
        for root in self.trees:
            if (root / "share/openmpi").is_dir():  # Its libraries have the prefix compiled in.
                names = ("OPAL_PREFIX", "PMIX_PREFIX", "PRTE_PREFIX")
                self.variables |= dict.fromkeys(names, str(root))

    def needed_by(self, tree: Tree) -> list[Tree]:
        """Returns the tree, and all those that it leads to."""
        found, waiting = {}, [tree.root]
        while waiting:
            if (root := waiting.pop()) not in found:
                found[root] = self.trees[root]
                waiting += found[root].needs
        return [found[root] for root in sorted(found)]

    def _add_installed_python(
        self, python: Path, facts: Mapping[str, Any], searched: Sequence[Path]
    ) -> Tree:
        """Adds a Python that shares its prefix with other programs, as in /usr, without them."""
        base, library = Path(facts["base"]), Path(facts["stdlib"])
        parts = [library, Path(facts["include"]), python.resolve(), *searched]
        parts += [*base.glob("bin/python*"), *base.glob("lib*/libpython*.so*")]
        if not is_of_the_system(base):
            parts += base.glob("lib/*.so*")
        if base == Path(facts["prefix"]) and facts["scripts"] != "/usr/bin":
            parts += filter(_is_python_script, Path(facts["scripts"]).glob("*"))
        real = base.resolve()
        if real != base:
            self.aliases[base] = real
        members = {
            str(it.relative_to(top))
            for it in parts
            for top in (base, real)
            if it.is_relative_to(top) and it != top and it.exists()
        }
        unused = [it for it in (library / "test", library / "site-packages") if it not in searched]
        skipped = tuple(str(it.relative_to(base)) for it in unused if it.is_relative_to(base))
        return self.plant(Tree(real, tuple(sorted(members)), skipped))

    def plant(self, tree: Tree) -> Tree:
        """Adds a tree as it is, with those that its links lead to."""
        if before := self.trees.get(tree.root):
            members = before.members and tree.members and {*before.members, *tree.members}
            skipped = tuple(it for it in before.skipped if it not in tree.members)
            tree = Tree(tree.root, tuple(sorted(members)), skipped, before.needs)
        self.trees[tree.root] = tree
        for target in set(tree.link_targets()):
            if other := self.add(target):
                tree.needs.add(other.root)
        return self.trees[tree.root]


def link_target(link: Path, text: str) -> Path:
    return Path(os.path.normpath(link.parent / text))


def is_of_the_system(path: Path) -> bool:
    """Returns whether a path belongs to the operating system or to CUDA, of which a node has its
    own."""
    return len(path.parts) < 2 or path.parts[1] in _SYSTEM


def is_private(path: Path) -> bool:
    """Returns whether a path is one such as ~/.ssh or ~/.aws/credentials, which never travels."""
    home = Path.home().resolve()
    inner = path.relative_to(home).parts if path.is_relative_to(home) else ()
    return 0 < len(inner) <= 2 and inner[0].startswith(".")


def users_directory(directory: Path) -> tuple[Tree | None, bool]:
    """Returns what to copy of one of the user's directories, and whether that is all of it.

    Of a home directory, or of one with much in it, only the code is copied.
    """
    shared = (Path.home().resolve(), Path(tempfile.gettempdir()).resolve())
    if not any(it.is_relative_to(directory) for it in shared):
        skipped = _skipped_if_small(directory)
        if skipped is not None:
            return Tree(directory, skipped=skipped), True
    if (directory / "__init__.py").exists():
        return Tree(directory, skipped=(".git",)), True
    members = code_in(directory)
    return Tree(directory, members) if members else None, False


def code_in(directory: Path) -> tuple[str, ...]:
    """Returns the names of the scripts, modules and packages that lie directly in a directory."""
    return tuple(
        it.name
        for it in sorted(directory.glob("*"))
        if not it.name.startswith(".") and (it.suffix in CODE or os.path.exists(it / "__init__.py"))  # noqa: PTH110
    )


def _skipped_if_small(directory: Path) -> tuple[str, ...] | None:
    """Returns what a check does not need of a directory, or None if the rest is too large."""
    skipped, size, files = [], 0, 0
    for top, folders, names in os.walk(directory):
        inner = [Path(top, it) for it in folders]
        unwanted = [it for it in inner if _is_not_source(it)]
        skipped += [str(it.relative_to(directory)) for it in unwanted]
        folders[:] = [it.name for it in inner if it not in unwanted]
        signatures = list_files(top, names, ()) if names else {}
        size += sum(size_in(it) for it in signatures.values() if it != DIRECTORY)
        files += len(names) + len(folders)
        if size > MOST_BYTES or files > MOST_FILES:
            return None
    return tuple(sorted(skipped))


def _is_not_source(directory: Path) -> bool:
    return directory.name.startswith(".") or directory == cache_root() or _is_prefix(directory)


def _cache_entry_of(path: Path) -> Path | None:
    root = cache_root()
    parts = path.relative_to(root).parts if path.is_relative_to(root) else ()
    entry = root.joinpath(*parts[:2])
    return entry if len(parts) >= 2 and entry.is_dir() else None


def _prefix_of(path: Path) -> Path | None:
    """Returns the venv or conda environment that holds a path."""
    return next(filter(_is_prefix, (path, *path.parents)), None)


def _is_prefix(path: Path) -> bool:
    marks: Iterable[Path] = (path / "pyvenv.cfg", path / "conda-meta")
    return any(map(os.path.exists, marks))


def _is_python_script(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            line = file.readline(256)
    except OSError:
        return False
    return line.startswith(b"#!") and b"python" in line


_facts: dict[tuple[str, str], Any] = {}


def _facts_of(python: str, contents: Contents) -> Any:
    """Asks a Python where its files are."""
    if (python, contents.key) not in _facts:
        env = {**contents.variables, "PYTHONDONTWRITEBYTECODE": "1"}
        if python == contents.under:  # The overlay's variables would divert it.
            env["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
        asked = run(Command([python, "-c", _ASK_PYTHON], 120, Path("/"), env, sealed=True))
        if not asked.ok:
            raise InfraError(
                f"{python} cannot be copied to a node, as it does not start: {asked.last_lines(2)}",
                "Mend that Python, or use --runtime conda.",
            )
        _facts[python, contents.key] = json.loads(asked.output.splitlines()[-1])
    return _facts[python, contents.key]
