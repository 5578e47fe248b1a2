"""Decides which of this machine's files a task needs on a node."""

import hashlib
import os
import re
import shlex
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
    is_of_the_system,
    is_private,
    users_directory,
)
from stackbisect.runtimes.base import Contents, Task
from stackbisect.storage.cache.files import cache_root

_PATH = re.compile(r"(?<![\w./:-])/[^\s:;,'\"=|&<>()]+")
_REDIRECTION = re.compile(r""">\s*(?:"[^"]*"|'[^']*'|[^\s;|&]+)""")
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
class Shipment:
    """What a task needs on a node. One serves all the nodes of a launch.

    Nodes keep the trees of the `forest` for later launches. Each launch has its own copy of the
    `checkout`, of the directories that it `writes`, and of the files that its command has `named`.
    A directory that it has named is copied only to a node that lacks it. `python` is the
    environment's, if that is copied.
    """

    forest: Forest
    checkout: Checkout | None
    writes: Sequence[Path]
    named_files: Sequence[Path]
    named_directories: Sequence[Tree]
    python: str | None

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
    for path in task.reads:
        # Of the cache's mirrors, a checkout needs only those that it borrows objects from.
        is_wanted = path.parent != cache_root() and not _is_under(path, own)
        if is_wanted and (not is_private(path)):
            if path.is_relative_to(_PACKAGE):  # Not the whole venv that it is installed in.
                forest.plant(Tree(path) if path.is_dir() else Tree(path.parent, (path.name,)))
            else:
                forest.add(path)
    files, directories = _named_by(task, forest, own)
    for root, tree in forest.trees.items():
        if root not in environment:
            tree.needs.update(environment)
    checkout = None
    if not _is_under(task.cwd, writes):
        checkout = _checkout(task.cwd, forest, own)
    python = contents.python if contents else None
    return Shipment(forest, checkout, writes, files, directories, python)


def _is_under(path: Path, directories: Iterable[Path]) -> bool:
    return any(map(path.is_relative_to, directories))


def _named_by(task: Task, forest: Forest, own: Sequence[Path]) -> tuple[list[Path], list[Tree]]:
    """Returns the files and directories that a task's command or variables name, and that nothing
    else brings along. A Python script takes the code beside it."""
    files: dict[Path, None] = {}
    directories = []
    for path in sorted(set(_paths_in([*task.argv, *task.env.values()]))):
        known = _is_under(path, [*own, *forest.aliases]) or forest.holder(path)
        if known or is_of_the_system(path) or is_private(path) or path == cache_root():
            continue
        if os.path.isdir(path):  # noqa: PTH112 - Unlike Path.is_dir, it never raises.
            if path.is_relative_to(cache_root()):
                continue
            tree, is_whole = users_directory(path)
            if not is_whole:
                forest.left_out.append(path)
            directories += [tree] if tree else []
        elif os.path.isfile(path) and not _is_a_python(path):  # noqa: PTH113
            if path.stat().st_size > MOST_BYTES:
                forest.left_out.append(path)
                continue
            beside = code_in(path.parent) if path.suffix in CODE else ()
            files |= dict.fromkeys([path, *(path.parent / it for it in beside)])
    return list(files), directories


def _is_a_python(path: Path) -> bool:
    """Returns whether a file is an interpreter, which does not work without its environment."""
    return bool(re.fullmatch(r"python[\d.]*", path.name))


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
    tree = Tree(root)
    if root == Path.cwd() or Path.home().resolve().is_relative_to(root):  # It is the user's own.
        tree = users_directory(root)[0] or Tree(root, members=("",), skipped=("",))
    for name in tree.files:
        if name.endswith(_ALTERNATES):
            for line in (root / name).read_bytes().splitlines():
                if (objects := Path(os.fsdecode(line))).is_relative_to(cache_root()):
                    forest.plant(Tree(objects))
    places = [cache_root(), *own, *forest.aliases]
    places += [place for it in forest.trees.values() for place in it.places]
    marks = [os.fsencode(it) for it in places if not _is_under(it.parent, places)]
    plain, others = {}, []
    for name, signature in tree.files.items():
        if signature == DIRECTORY:
            plain[name] = signature
        elif not signature.startswith(LINK) and (digest := _digest(root / name, marks)):
            plain[name] = f"{digest} {signature.rpartition(' ')[2]}"
        else:
            others.append(name)
    return Checkout(root, plain, others)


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
