"""Keeps the cache within its limit as it grows.

Measuring is slow, so runs keep a tally of what they add, and the cache is measured only when that
nears the limit. It is then cut well below, so that the next time is far off.
"""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from stackbisect.cache.eviction import Eviction, evict
from stackbisect.cache.files import cache_root, locked, locked_if_free, write_atomically
from stackbisect.cache.limit import CCACHE_SHARE, LIMIT_VARIABLE, size_limit
from stackbisect.cache.survey import CCACHE, survey
from stackbisect.wording import size_of

_TRIMMED_TO = 0.75
_GROWTH_TO_TRY_AGAIN = 0.1
_TALLIED_PER_BYTE = 2  # A layer's downloads take as much again, where files cannot be linked.


def prune(target: int, dry_run: bool = False, compiling_since: float = math.inf) -> Eviction:
    tallied = _tally() or 0
    done = evict(survey(compiling_since), target, dry_run)
    if not dry_run:
        # ccache keeps to its own share. What other runs added meanwhile stays in the tally.
        _add_to_tally(done.size - done.after[CCACHE] - tallied, measured=True)
    return done


class Trimmer:
    """Of one command. Threads may share it."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._began = time.time()
        self._added = 0  # Since this command last trimmed.
        self._has_trimmed = self._has_warned = False
        self._trimming = threading.Lock()

    def grown(self, size: int, last: bool = False) -> None:
        """A failure to trim is no failure of the run."""
        self._added += size
        with suppress(OSError), self._trimming:
            if size:
                _add_to_tally(size * _TALLIED_PER_BYTE)
            limit = size_limit()
            if limit and self._is_due(limit, last):
                with locked_if_free(cache_root() / "trimming") as alone:
                    if alone:
                        self._trim(limit)

    def _is_due(self, limit: int, last: bool) -> bool:
        too_soon = self._has_trimmed and not last and self._added < limit * _GROWTH_TO_TRY_AGAIN
        if not self._added or too_soon:
            return False
        from stackbisect.network import is_offline  # Slow to import, and most commands need none.

        tally = _tally()
        nears_limit = tally is None or tally > limit * (1 - CCACHE_SHARE)
        return nears_limit and not is_offline()  # What is removed could not be fetched again.

    def _trim(self, limit: int) -> None:
        self._added, self._has_trimmed = 0, True
        done = prune(int(limit * _TRIMMED_TO), compiling_since=self._began)
        if any(item.used for item in done.removed):
            self._say(f"cache: freed {size_of(done.freed)}, to keep within {size_of(limit)}")
        if done.size > limit and not self._has_warned:
            self._has_warned = True
            self._say(
                f"warning: runs are using {size_of(done.size)} of the cache, whose limit is "
                f"{size_of(limit)}; raise {LIMIT_VARIABLE}"
            )


def _tally() -> int | None:
    """None until the cache has been measured."""
    try:
        return int(_tally_file().read_bytes())
    except (OSError, ValueError):
        return None


def _add_to_tally(size: int, measured: bool = False) -> None:
    with locked(_tally_file()):
        if (tally := _tally()) is not None or measured:
            write_atomically(_tally_file(), str(max(0, (tally or 0) + size)))


def _tally_file() -> Path:
    return cache_root() / "tally"
