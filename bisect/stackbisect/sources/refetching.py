"""Tries a fetch again where it broke off, or where a killed one left its locks."""

import re
from collections.abc import Callable
from pathlib import Path

from stackbisect.process import Completed, pause

_TRIES = 3
_BROKE_OFF = re.compile(
    r"RPC failed; curl|early EOF|unexpected disconnect|index-pack|Unable to get pack file"
    r"|Cannot obtain needed"
)


def again_if_it_helps(mirror: Path, fetch: Callable[[], Completed]) -> Completed:
    """The caller holds the mirror, so git's locks in it are those of no living fetch."""
    for attempt in range(1, _TRIES):
        if (fetched := fetch()).ok or fetched.timed_out:
            return fetched
        if not _clear_locks(mirror):
            if not _BROKE_OFF.search(fetched.output):
                return fetched
            pause(0.25 * attempt)
    return fetch()


def _clear_locks(mirror: Path) -> bool:
    locks = [*mirror.glob("*.lock"), *mirror.glob("refs/**/*.lock")]
    for lock in locks:
        lock.unlink(missing_ok=True)
    return bool(locks)
