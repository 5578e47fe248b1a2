"""Measures the cache: what can be removed, when it was last used, and what that would free."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path

from stackbisect.cache import holds
from stackbisect.cache.files import cache_root, files_in, locked_if_free, marker_of, short_name

BUILDS, ENVIRONMENTS, DOWNLOADS, SOURCES = "builds", "environments", "downloads", "sources"
CCACHE, SCRATCH = "ccache", "scratch"
KINDS = (ENVIRONMENTS, DOWNLOADS, BUILDS, CCACHE, SOURCES, SCRATCH)
ENTRY_KINDS = {
    "builds": BUILDS,
    "lent": BUILDS,
    "layers": ENVIRONMENTS,
    "stacks": ENVIRONMENTS,
    "apptainer": ENVIRONMENTS,
    "mirrors": SOURCES,
}
# uv's `wheels-*` only point to its archives, and without them those would be downloaded again.
_DOWNLOADS = ("conda/packages/*", "conda/repodata", "uv/archive-v*/*", "uv/s[di]*-v*")
_CCACHE_RESULT = re.compile(r"([0-9a-f]/)+[0-9a-z]{20}[^/]*")
_KEPT = {"runs": "reports", "locks": "locks"}
_BLOCK = 512


class Shape(Enum):
    ENTRY = auto()
    DOWNLOAD = auto()
    FILE = auto()
    WORK = auto()


@dataclass(frozen=True)
class Item:
    """What is removed in one piece. `size` lacks the files that have several names, whose inodes
    are `linked`. What a killed run left was `used` at 0."""

    kind: str
    shape: Shape
    path: Path
    used: float
    size: int
    linked: frozenset[int] = frozenset()
    in_use: bool = False


@dataclass(frozen=True)
class Survey:
    """`items` are in the order of removal. `linked` has the size of each file by its inode."""

    items: tuple[Item, ...]
    linked: Mapping[int, int]

    @property
    def size(self) -> int:
        return sum(self.sizes(self.items).values())

    def sizes(self, items: Iterable[Item]) -> Counter[str]:
        """By kind. A file that an environment and a download share counts for the first."""
        sizes: Counter[str] = Counter()
        seen: set[int] = set()
        for item in sorted(items, key=lambda it: KINDS.index(it.kind)):
            sizes[item.kind] += item.size + sum(self.linked[it] for it in item.linked - seen)
            seen |= item.linked
        return sizes


def survey(compiling_since: float = math.inf) -> Survey:
    """Looks at every file, so it takes about as long as `du`. What ccache has used since that
    time counts as in use."""
    root, linked = cache_root(), dict[int, int]()
    for_jobs = holds.held_for_jobs()
    items = [
        _entry(kind, path, linked, for_jobs)
        for directory, kind in ENTRY_KINDS.items()
        for path in filter(_is_ours, _directories(root, f"{directory}/*"))
    ]
    for path in filter(_is_ours, _directories(root, "work/[0-9]*")):
        with taken(path, Shape.WORK) as left:
            if left:
                items.append(Item(SCRATCH, Shape.WORK, path, 0, *_measured(path, linked)))
    items += [*_downloads(root, items, linked), *_ccache_results(root / "ccache", compiling_since)]
    # At equal times, a download goes after the layers that link to it.
    return Survey(tuple(sorted(items, key=lambda it: (it.used, it.shape.value))), linked)


def kept_sizes() -> dict[str, int]:
    """Of all that is never removed, but for the scratch space of runs that are under way."""
    sizes = dict.fromkeys([*_KEPT.values(), "other"], 0)
    for path in _directories(cache_root(), "*"):
        if path.name not in (*ENTRY_KINDS, "conda", "uv", "ccache", "work"):
            size = sum(status.st_blocks * _BLOCK for _, status in files_in(path))
            sizes[_KEPT.get(path.name, "other")] += size
    return sizes


@contextmanager
def taken(path: Path, shape: Shape) -> Iterator[bool]:
    """Whether no run uses or makes it. If so, none can until the block ends."""
    with ExitStack() as stack:
        try:
            free = shape in (Shape.DOWNLOAD, Shape.FILE) or stack.enter_context(
                locked_if_free(path)
            )
            if free and shape in (Shape.ENTRY, Shape.DOWNLOAD):
                held = holds.ALL_DOWNLOADS if shape is Shape.DOWNLOAD else path
                free = stack.enter_context(holds.claimed(held))
        except PermissionError:
            free = False
        yield free


def _entry(kind: str, path: Path, linked: dict[int, int], for_jobs: set[str]) -> Item:
    with taken(path, Shape.ENTRY) as free:
        in_use = not free or short_name(path) in for_jobs
    size, inodes = _measured(path, linked)
    try:
        marker = marker_of(path).stat()
    except OSError:
        return Item(kind, Shape.ENTRY, path, 0, size, inodes, in_use)
    size += marker.st_blocks * _BLOCK
    return Item(kind, Shape.ENTRY, path, marker.st_mtime, size, inodes, in_use)


def _downloads(root: Path, entries: list[Item], linked: dict[int, int]) -> Iterator[Item]:
    """One is used whenever a layer is that links to its files."""
    users: dict[int, tuple[bool, float]] = defaultdict(lambda: (False, 0))
    for entry in sorted(entries, key=lambda it: (it.in_use, it.used)):
        users.update(dict.fromkeys(entry.linked, (entry.in_use, entry.used)))
    with taken(root, Shape.DOWNLOAD) as idle:
        pass
    for path in (path for pattern in _DOWNLOADS for path in _directories(root, pattern)):
        with suppress(FileNotFoundError):
            item = Item(DOWNLOADS, Shape.DOWNLOAD, path, 0, *_measured(path, linked))
            in_use, used = max((users[inode] for inode in item.linked), default=(False, 0))
            yield replace(item, used=max(used, path.stat().st_mtime), in_use=in_use or not idle)


def _ccache_results(directory: Path, in_use_since: float) -> Iterator[Item]:
    """ccache touches a result at each hit, and takes one that has gone for a miss."""
    for name, status in files_in(directory):
        if _CCACHE_RESULT.fullmatch(name) and ".tmp" not in name:
            used, size = status.st_mtime, status.st_blocks * _BLOCK
            yield Item(
                CCACHE, Shape.FILE, directory / name, used, size, in_use=used >= in_use_since
            )


def _measured(directory: Path, linked: dict[int, int]) -> tuple[int, frozenset[int]]:
    size, inodes = 0, set()
    for _, status in files_in(directory):
        if status.st_nlink > 1:
            linked[status.st_ino] = status.st_blocks * _BLOCK
            inodes.add(status.st_ino)
        else:
            size += status.st_blocks * _BLOCK
    return size, frozenset(inodes)


def _is_ours(directory: Path) -> bool:
    """The cache may have been put in a directory that had a `builds/` or a `work/` already."""
    return marker_of(directory).exists() or Path(f"{directory}.lock").exists()


def _directories(root: Path, pattern: str) -> list[Path]:
    return [it for it in root.glob(pattern) if it.is_dir() and not it.is_symlink()]
