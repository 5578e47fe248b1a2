"""The cache: directories named by what is in them, safe to share between runs."""

from stackbisect.cache.entries import damage_to, discard, fill_once, is_complete, using_cache
from stackbisect.cache.files import (
    cache_directory,
    content_key,
    locked,
    remove_tree,
    work_directory,
    write_atomically,
)

__all__ = [
    "cache_directory",
    "content_key",
    "damage_to",
    "discard",
    "fill_once",
    "is_complete",
    "locked",
    "remove_tree",
    "using_cache",
    "work_directory",
    "write_atomically",
]
