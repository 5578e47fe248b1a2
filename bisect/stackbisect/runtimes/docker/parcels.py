"""Plans which of a task's files go to a daemon that cannot see them, and in what form.

Large directories that tasks only read stay there in volumes, named by their contents, and so
does the compiler cache. All else is copied for each task.
"""

import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stackbisect.cache import cache_directory, content_key
from stackbisect.runtimes.base import Task
from stackbisect.runtimes.docker.mounts import Mount, refuse_to_hide_the_image

_WORTH_A_VOLUME = 4 << 20


@dataclass(frozen=True)
class Volume:
    """`origin` is the same for all that were made of one directory of one machine."""

    name: str
    origin: str
    mount: Mount


def plan_parcels(task: Task) -> tuple[tuple[Mount, ...], tuple[Volume, ...]]:
    """What is copied, outermost first, and what stays."""
    writes = _absolute([task.cwd, *task.writes])
    reads = _absolute(_with_only_borrowed_mirrors(task))
    reads |= {path.resolve() for path in reads}
    paths = sorted(it for it in writes | reads if not any(_brings(top, it) for top in writes))
    copied, volumes = [], []
    for mount in (Mount(path, path in writes) for path in paths):
        refuse_to_hide_the_image(mount.path)
        alone = not any(_overlap(mount.path, other) for other in paths)
        origin = content_key(socket.gethostname(), os.getuid(), str(mount.path))
        if mount.path == cache_directory("ccache"):
            volumes.append(Volume(f"stackbisect-ccache-{os.getuid()}", origin, mount))
        elif alone and not mount.writable and (contents := _if_large(mount.path)):
            volumes.append(Volume(f"stackbisect-{content_key(origin, contents)}", origin, mount))
        else:
            copied.append(mount)
    return tuple(copied), tuple(volumes)


def files_under(top: Path) -> Iterator[Path]:
    """`top` and all in it, but for the cache, of which a task names the parts that it needs."""
    cache = cache_directory("work").parent
    yield top
    for parent, directories, files in os.walk(top):
        directories[:] = sorted(it for it in directories if Path(parent, it) != cache)
        yield from (Path(parent, name) for name in (*directories, *sorted(files)))


def _absolute(paths: Iterable[Path]) -> set[Path]:
    return {Path(os.path.normpath(path.absolute())) for path in paths if path.exists()}


def _brings(top: Path, path: Path) -> bool:
    """Whether `path` is among the `files_under` another."""
    cache = cache_directory("work").parent
    return top in path.parents and not (top in cache.parents and path.is_relative_to(cache))


def _overlap(one: Path, other: Path) -> bool:
    return one in other.parents or other in one.parents


def _with_only_borrowed_mirrors(task: Task) -> Iterator[Path]:
    """The user's other repositories are no business of that machine."""
    mirrors = cache_directory("mirrors")
    yield from (path for path in task.reads if path != mirrors)
    if mirrors in task.reads:
        for file in task.cwd.glob("**/.git/objects/info/alternates"):
            lenders = map(Path, file.read_text(errors="surrogateescape").splitlines())
            yield from (it for it in lenders if mirrors in it.resolve().parents)


def _if_large(directory: Path) -> list[object]:
    """What changes whenever a file in it does."""
    with suppress(OSError):
        found = [(str(path), path.lstat()) for path in files_under(directory)][1:]
        if sum(status.st_size for _, status in found) >= _WORTH_A_VOLUME:
            return [(path, it.st_size, it.st_mtime_ns, it.st_ctime_ns) for path, it in found]
    return []
