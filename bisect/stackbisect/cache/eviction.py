"""Removes what was used longest ago, and never what a run is using."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stackbisect.cache import holds
from stackbisect.cache.files import marker_of, remove_tree, short_name, work_directory
from stackbisect.cache.survey import Item, Shape, Survey, taken
from stackbisect.process import raise_if_cancelled


@dataclass(frozen=True)
class Eviction:
    removed: tuple[Item, ...]
    before: Counter[str]
    after: Counter[str]

    @property
    def size(self) -> int:
        return self.after.total()

    @property
    def freed(self) -> int:
        return self.before.total() - self.size


def evict(found: Survey, target: int, dry_run: bool = False) -> Eviction:
    """Down to `target` bytes, if what is in use allows. What killed runs left goes in any case."""
    before = found.sizes(found.items)
    size, removed, kept = before.total(), [], []
    names = Counter(inode for item in found.items for inode in item.linked)
    for item in found.items:
        raise_if_cancelled()
        due = size > target or not item.used or not target
        if due and not item.in_use and (dry_run or _remove(item)):
            names.subtract(item.linked)
            size -= item.size + sum(found.linked[it] for it in item.linked if not names[it])
            removed.append(item)
        else:
            kept.append(item)
    return Eviction(tuple(removed), before, found.sizes(kept))


def remove_download(directory: Path) -> None:
    """In one step, since the installers would take half of one for whole."""
    with work_directory() as work, suppress(FileNotFoundError):
        directory.rename(work / directory.name)


def _remove(item: Item) -> bool:
    with suppress(OSError), taken(item.path, item.shape) as free:
        if not free or (item.shape is Shape.ENTRY and _is_wanted_after_all(item)):
            return False
        if item.shape is Shape.FILE:
            item.path.unlink(missing_ok=True)
        elif item.shape is Shape.DOWNLOAD:
            remove_download(item.path)
        else:
            marker_of(item.path).unlink(missing_ok=True)  # First, in case this is killed.
            remove_tree(item.path)
        return True
    return False


def _is_wanted_after_all(item: Item) -> bool:
    """Since the survey, a run may have used it, or left a job that does."""
    marker = marker_of(item.path)
    used_since = marker.exists() and marker.stat().st_mtime != item.used
    return used_since or short_name(item.path) in holds.held_for_jobs()
