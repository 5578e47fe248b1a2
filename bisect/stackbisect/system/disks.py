"""Tells whether a command failed because a disk is full, which it may or may not say."""

import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

from stackbisect.model.errors import InfraError
from stackbisect.system.process import Completed

_NO_SPACE = re.compile(r"No space left on device")
_OVER_QUOTA = "Disk quota exceeded"  # Free space does not show a quota.
_FULL_BYTES, _FULL_FILES = 1 << 18, 8
# A command that ran out of space may have removed what it wrote. With more room than this, it
# lacked something else, such as shared memory that a revision leaks.
_SCARCE_BYTES = 1 << 30


def raise_if_full(completed: Completed, written: Iterable[Path]) -> None:
    """Raises InfraError if the command failed and a disk that it wrote to is full."""
    if completed.ok:
        return
    if _OVER_QUOTA in completed.output:
        raise InfraError("The disk quota is used up.", "Free some space.")
    least = _least_room(completed)
    for path in (*written, Path(tempfile.gettempdir())):
        if _has_less(path, least):
            raise InfraError(f"The disk of {_mount_point(path)} is full.", "Free some space.")


def ran_out_of_room(completed: Completed, free_bytes: int) -> bool:
    """Returns whether a command on another machine failed for its disk, which has so much free."""
    is_full = _OVER_QUOTA in completed.output or free_bytes < _least_room(completed)
    return is_full and not completed.ok


def _least_room(completed: Completed) -> int:
    return _SCARCE_BYTES if _NO_SPACE.search(completed.output) else _FULL_BYTES


def _has_less(path: Path, least: int) -> bool:
    """Returns whether the path's disk has fewer than `least` bytes free, or almost no inodes.

    Some file systems count no blocks, or no inodes.
    """
    try:
        disk = os.statvfs(path)
    except OSError:
        return False
    blocks = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail
    lacks_bytes = disk.f_blocks > 0 and blocks * disk.f_frsize < least
    return lacks_bytes or (disk.f_files > 0 and disk.f_favail < _FULL_FILES)


def _mount_point(path: Path) -> Path:
    path = path.resolve()
    return next(it for it in (path, *path.parents) if it.is_mount())
