"""How large the cache may be."""

import os
import re
import shutil

from stackbisect.cache.files import cache_root
from stackbisect.errors import UsageError

LIMIT_VARIABLE = "STACKBISECT_CACHE_LIMIT"
CCACHE_SHARE = 0.1
_DEFAULT_LIMIT = 50 * 10**9
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) *(?:([kmgt])(i)?b?|(b))?", re.ASCII | re.IGNORECASE)


def size_limit() -> int | None:
    """In bytes. None is no limit."""
    if not (setting := os.environ.get(LIMIT_VARIABLE, "").strip()):
        return min(_DEFAULT_LIMIT, _disk_size() // 2 or _DEFAULT_LIMIT)
    if setting.lower() == "none":
        return None
    return parse_size(setting, LIMIT_VARIABLE, ", or `none`") or None  # As ccache reads 0.


def ccache_limit() -> str:
    """For CCACHE_MAXSIZE."""
    limit = size_limit()
    return f"{max(1, int(limit * CCACHE_SHARE) // 1000)}k" if limit else "0"


def parse_size(text: str, subject: str, or_else: str = "") -> int:
    """A number without a unit is refused: `50` may mean bytes to one and gigabytes to another."""
    found = _SIZE.fullmatch(text.strip())
    if not found or not (found[2] or found[4] or float(found[1]) == 0):
        raise UsageError(
            f"{subject} is {text!r}, which is not a size.",
            f"Give a number and a unit, as in 50G, 1.5TB or 500MiB{or_else}.",
        )
    power = "kmgt".index(found[2].lower()) + 1 if found[2] else 0
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


def _disk_size() -> int:
    root = cache_root()
    try:
        return shutil.disk_usage(next(it for it in (root, *root.parents) if it.exists())).total
    except OSError:
        return 0
