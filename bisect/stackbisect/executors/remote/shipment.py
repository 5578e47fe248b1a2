"""Decides which of this machine's files a task needs on a node."""

import hashlib
import os
import re
import shlex
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stackbisect.executors.remote.listing import DIRECTORY, LINK, list_files
from stackbisect.executors.remote.trees import (
    CODE,
    MOST_BYTES,
    Forest,
    Tree,
    code_in,
    is_a_hub,
    is_of_the_system,
    is_private,
    users_directory,
)
from stackbisect.runtimes.base import Contents, Task
from stackbisect.sources.repository import Repository
from stackbisect.storage.cache.files import cache_root

_PATH = re.compile(r"(?<![\w./:-])/[^\s:;,'\"=|&<>()]+")
_REDIRECTION = re.compile(r""">\s*(?:"[^"]*"|'[^']*'|[^\s;|&]+)""")
_RUN = re.compile(r"(\.(py|sh|bash|mk|cmake|ninja)|[Mm]akefile|CMakeLists\.txt)$")
_PACKAGE = Path(__file__).parents[2]
_ALTERNATES = "objects/info/alternates"


@dataclass(frozen=True)
class Checkout:
    """A task's working directory. A node keeps the `plain` files, by a hash of each, so that the
    next checkout needs only those that differ. The `others` name paths of this machine."""

    root: Path
    plain: Mapping[str, str]
    others: Sequence[str]


@dataclass(frozen=True)
class Named:
    """A file or directory that a task names, and what to copy for it. With no `tree`, it is too
    large, and a node must have it."""

    path: Path
    tree: Tree | None

    def is_served_by(self, inode: int | None) -> bool:
        """Returns whether a node needs no copy, given the number of what it has at that path.

        What is installed on a node is its own. What the user works on may be stale there, unless it
        is one directory on a shared file system.
        """
        users = (Path.home(), Path.cwd(), Path(tempfile.gettempdir()))
        if inode is None or not (self.tree and _is_under(self.path, users)):
            return inode is not None
        return self.path.is_dir() and inode == self.path.stat().st_ino


@dataclass(frozen=True)
class Shipment:
    """What a task needs on a node. One serves all the nodes of a launch.

    Nodes keep the trees of the `forest` for later launches. Each launch has its own copy of the
    `checkout`, of the directories that it `writes`, and of what else it has `named`. `python` is
    the environment's, if that is copied.
    """

    forest: Forest
    checkout: Checkout | None
    writes: Sequence[Path]
    named: Sequence[Named] = ()
    python: str | None = None

    @property
    def returning(self) -> list[Path]:
        """The directories from which the task's new files come back."""
        return [*([self.checkout.root] if self.checkout else []), *self.writes]


def shipment_of(task: Task, contents: Contents | None) -> Shipment:
    """Lists what the task needs: its directories, what it reads, and what its command names.

    With `contents`, that environment goes along with its Python. Without, the node's own serves, as
    in an image.
    """
    forest = Forest()
    if contents:
        forest.add_python(contents)
    environment = set(forest.trees)
    writes = [it for it in dict.fromkeys(task.writes) if it.is_dir()]
    own = [task.cwd, *writes]
    data = []
    for path in task.reads:
        # Of the cache's mirrors, a checkout needs only those that it borrows objects from.
        if path.parent == cache_root() or _is_under(path, own) or forest.holder(path):
            continue
        if path.is_relative_to(_PACKAGE):  # Not the whole venv that it is installed in.
            forest.plant(Tree(path) if path.is_dir() else Tree(path.parent, (path.name,)))
        elif not forest.add(path):
            data.append(path)
    paths = {*data, *_paths_in([*task.argv, *_given_values(task)])}
    unknown = [it for it in sorted(paths) if not (_is_under(it, own) or forest.holder(it))]
    named = [*filter(None, map(_named, unknown))]
    for root, tree in forest.trees.items():
        if root not in environment:
            tree.needs.update(environment)
    checkout = None if _is_under(task.cwd, writes) else _checkout(task.cwd, forest, own)
    return Shipment(forest, checkout, writes, named, contents.python if contents else None)


def _is_under(path: Path, directories: Iterable[Path]) -> bool:
    return any(map(path.is_relative_to, directories))


def _given_values(task: Task) -> Iterator[str]:
    """Yields the values of the task's variables, less what this machine's own have, as on PATH."""
    for name, value in task.env.items():
        inherited = os.environ.get(name, "").split(":") if name.endswith("PATH") else []
        yield ":".join(it for it in value.split(":") if it not in inherited)


def _named(path: Path) -> Named | None:
    """Returns what to copy for a path that a task names. A script takes the code beside it."""
    is_the_nodes = is_of_the_system(path) or is_private(path) or is_a_hub(path)
    # An interpreter does not work without its environment.
    if is_the_nodes or re.fullmatch(r"python[\d.]*", path.name):
        return None
    if os.path.isdir(path):  # noqa: PTH112 - Unlike Path.is_dir, it never raises.
        return None if path.is_relative_to(cache_root()) else Named(path, users_directory(path))
    if not os.path.isfile(path):  # noqa: PTH113
        return None
    is_a_script = path.suffix in CODE and not path.is_relative_to(cache_root())
    members = dict.fromkeys([path.name, *(code_in(path.parent) if is_a_script else ())])
    is_small = path.stat().st_size <= MOST_BYTES
    return Named(path, Tree(path.parent, tuple(members)) if is_small else None)


def _paths_in(words: Iterable[str]) -> Iterator[Path]:
    """Yields the absolute paths in words and shell scripts, but not those that output goes to."""
    for word in words:
        text = _REDIRECTION.sub("", word)
        parts = [text, *text.split(":"), *_PATH.findall(text)]
        with suppress(ValueError):
            parts += shlex.split(text)
        for part in parts:
            name = part if part.startswith("/") else part.partition("=")[2]
            if name.startswith("/") and "\0" not in name:
                yield Path(os.path.normpath(name))


def _checkout(root: Path, forest: Forest, own: Sequence[Path]) -> Checkout:
    is_the_users = root == Path.cwd() or is_a_hub(root)
    tree = users_directory(root) if is_the_users else Tree(root)
    files = tree.files if tree else {}
    for name in files:
        if name.endswith(_ALTERNATES):
            for line in (root / name).read_bytes().splitlines():
                if (objects := Path(os.fsdecode(line))).is_relative_to(cache_root()):
                    forest.plant(Tree(objects))
    places = [cache_root(), *own, *forest.aliases]
    places += [place for it in forest.trees.values() for place in it.places]
    marks = [os.fsencode(it) for it in places if not _is_under(it.parent, places)]
    plain, others = {}, []
    for name, signature in files.items():
        if signature == DIRECTORY:
            plain[name] = signature
        elif not signature.startswith(LINK) and (digest := _digest(root / name, marks)):
            plain[name] = f"{digest} {signature.rpartition(' ')[2]}"
        else:
            others.append(name)
    for name in (data := _committed_data(root, others)):
        plain[name] = f"{_digest(root / name, ())} {files[name].rpartition(' ')[2]}"
    return Checkout(root, dict(sorted(plain.items())), [it for it in others if it not in data])


def _committed_data(root: Path, names: Sequence[str]) -> set[str]:
    """Returns the files that are as they were committed, and are not run. A path in one, such as
    /usr/bin/python3 in a test's input, is there by chance and must stay as it is."""

    def listed(*flags: str) -> list[str]:
        return (Repository(root).ask("ls-files", "-z", *flags) or "").split("\0")

    data = {it for it in names if not ((root / it).is_symlink() or _is_run(root / it))}
    if not (data and (root / ".git").exists()):
        return set()
    committed = data.intersection(listed("--recurse-submodules"))
    return committed and committed.difference(listed("--modified"))


def _is_run(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(4).startswith((b"#!", b"\x7fELF")) or bool(_RUN.search(file.name))


def _digest(file: Path, marks: Sequence[bytes]) -> str | None:
    """Returns a file's size and hash, or None if it holds one of the marks."""
    digest, size, before = hashlib.sha256(), 0, b""
    with file.open("rb") as stream:
        while block := stream.read(1 << 22):
            seam = before + block[:4096]
            if any(mark in block or mark in seam for mark in marks):
                return None
            digest.update(block)
            size, before = size + len(block), block[-4096:]
    return f"{size} {digest.hexdigest()[:24]}"


def own_files(path: Path) -> list[Path]:
    """Returns a path and all that lies under it."""
    inner = list_files(str(path), (), ()) if path.is_dir() else {}
    return [path, *(path / name for name in inner)]
