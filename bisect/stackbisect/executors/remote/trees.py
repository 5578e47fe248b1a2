"""Finds the trees of files that a Python or a directory needs on another machine."""

import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from stackbisect.executors.remote.listing import LINK, list_files, size_in, stamp
from stackbisect.model.errors import InfraError
from stackbisect.runtimes.base import Contents
from stackbisect.storage.cache.files import cache_root
from stackbisect.system.process import Command, run

MOST_BYTES, MOST_FILES = 256 << 20, 10_000
"""A directory of the user's that holds more has data in it, which is not copied."""
_PARTS = 16
CODE = (".py", ".sh", ".so", ".egg-info", ".dist-info")
_SYSTEM = ("bin", "boot", "dev", "etc", "lib", "lib64", "proc", "run", "sbin", "sys", "usr")
_CREDENTIALS = re.compile(
    r"(^|/)(\.(env(\.(?!example|sample)[^/]+)?|envrc|netrc|pypirc|npmrc|pgpass|s3cfg|git-credentials)"
    r"|id_(rsa|dsa|ecdsa|ed25519))$"
)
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

    `aliases` gives the real path of each that was reached through a link. `variables` are those
    that the copy of a Python needs.
    """

    def __init__(self) -> None:
        self.trees: dict[Path, Tree] = {}
        self.aliases: dict[Path, Path] = {}
        self.variables: dict[str, str] = {}

    def holder(self, path: Path) -> Tree | None:
        aliases = (it for it in self.aliases if path.is_relative_to(it))
        names = [path, *(self.aliases[it] / path.relative_to(it) for it in aliases)]
        return next((it for it in self.trees.values() if any(map(it.holds, names))), None)

    def add(self, path: Path, whole: bool = False) -> Tree | None:
        """Adds the tree that holds `path`, and returns it. Data and the system's files are left
        out, unless it is wanted `whole`."""
        if found := self.holder(path):
            return found
        if not os.path.exists(real := Path(os.path.realpath(path))):  # noqa: PTH110
            return None
        if real != path:
            self.aliases[path] = real
        if found := self.holder(path):
            return found
        if root := _cache_entry_of(real) or _prefix_of(real):
            skipped = ("envs", "pkgs", "conda-bld") if (root / "conda-meta").is_dir() else ()
            return self.trees.get(root) or self.plant(Tree(root, skipped=skipped))
        if whole:
            return self.plant(Tree(real))
        if is_of_the_system(real) or is_private(real):
            return None
        if not real.is_dir():
            is_data = real.stat().st_size > MOST_BYTES and ".so" not in real.name
            return None if is_data else self.plant(Tree(real.parent, (real.name,)))
        tree = users_directory(real)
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
            skipped = tuple(it for it in before.skipped or tree.skipped if it not in tree.members)
            tree = Tree(tree.root, tuple(sorted(members)), skipped, before.needs)
        self.trees[tree.root] = tree
        for target in sorted(set(tree.link_targets())):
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


def is_a_hub(directory: Path) -> bool:
    """Returns whether all sorts of things lie in a directory, as in a home or in /tmp."""
    hubs = (Path.home().resolve(), Path(tempfile.gettempdir()).resolve())
    return any(it.is_relative_to(directory) for it in hubs)


def users_directory(directory: Path) -> Tree | None:
    """Returns what to copy of one of the user's directories, or None if it holds only data.

    Of a home directory, that is the code in it. Of a large one, it is the code and what is small.
    Files of credentials stay here.
    """
    tree = _without_data(directory)
    secret = [it for it in tree.files if _CREDENTIALS.search(it)] if tree else []
    return replace(tree, skipped=(*tree.skipped, *secret)) if tree and secret else tree


def _without_data(directory: Path) -> Tree | None:
    if is_a_hub(directory):
        members = code_in(directory)
        return Tree(directory, members) if members else None
    if (directory / "__init__.py").exists():
        return Tree(directory, skipped=(".git",))
    if (skipped := _skipped_if_small(directory, 1)) is not None:
        return Tree(directory, skipped=skipped)
    children, code = sorted(directory.glob("*")), code_in(directory)
    if len(children) > MOST_FILES // _PARTS:
        return Tree(directory, code) if code else None
    unwanted = []
    for child in (it for it in children if it.name not in code):
        inner = None if _is_not_source(child) else _skipped_if_small(child, _PARTS)
        unwanted += [child.name] if inner is None else [f"{child.name}/{it}" for it in inner]
    tree = Tree(directory, skipped=tuple(unwanted))
    return tree if any(it.endswith(CODE) for it in tree.files) else None


def code_in(directory: Path) -> tuple[str, ...]:
    """Returns the names of the scripts, modules and packages that lie directly in a directory."""
    return tuple(
        it.name
        for it in sorted(directory.glob("*"))
        if not it.name.startswith(".") and (it.suffix in CODE or os.path.exists(it / "__init__.py"))  # noqa: PTH110
    )


def _skipped_if_small(path: Path, parts: int) -> tuple[str, ...] | None:
    """Returns what a check does not need under a path, or None if the rest is more than one of so
    many parts of what may be copied."""
    skipped, size, files = [], path.lstat().st_size * (not path.is_dir()), 0
    for top, folders, names in () if path.is_symlink() else os.walk(path):
        inner = [Path(top, it) for it in folders]
        unwanted = [it for it in inner if _is_not_source(it)]
        skipped += [str(it.relative_to(path)) for it in unwanted]
        folders[:] = [it.name for it in inner if it not in unwanted]
        size += sum(map(size_in, list_files(top, names, ()).values())) if names else 0
        files += len(names) + len(folders)
        if size > MOST_BYTES // parts or files > MOST_FILES // parts:
            return None
    return tuple(sorted(skipped)) if size <= MOST_BYTES // parts else None


def _is_not_source(path: Path) -> bool:
    """Returns whether a path is a hidden directory, an environment, the cache or a run."""
    is_hidden = path.name.startswith(".") and path.is_dir()
    is_ours = path == cache_root() or os.path.exists(path / "journal.jsonl")  # noqa: PTH110
    return is_hidden or is_ours or _is_prefix(path)


def _cache_entry_of(path: Path) -> Path | None:
    """Returns the entry of the cache, or the checkout in it, that holds a path."""
    root = cache_root()
    parts = path.relative_to(root).parts if path.is_relative_to(root) else ()
    depth = 3 if parts[:1] == ("work",) else 2
    entry = root.joinpath(*parts[:depth])
    return entry if len(parts) >= depth and entry.is_dir() else None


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


def _facts_of(python: str, contents: Contents) -> Any:
    """Asks a Python where its files are. A build may install into it, so the answer is not kept."""
    env = {**contents.variables, "PYTHONDONTWRITEBYTECODE": "1"}
    if python == contents.under:  # The overlay's variables would divert it.
        env["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
    asked = run(Command([python, "-c", _ASK_PYTHON], 120, Path("/"), env, sealed=True))
    if not asked.ok:
        raise InfraError(
            f"{python} cannot be copied to a node, as it does not start: {asked.last_lines(2)}",
            "Mend that Python, or use --runtime conda.",
        )
    return json.loads(asked.output.splitlines()[-1])
