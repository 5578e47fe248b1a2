"""Makes and finds entries. One that is handed out is whole, and stays until the command ends."""

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from stackbisect.cache import holds
from stackbisect.cache.files import cache_root, locked, marker_of, remove_tree, short_name
from stackbisect.cache.limit import size_limit
from stackbisect.cache.listing import BYTECODE, Listing
from stackbisect.cache.survey import ENTRY_KINDS
from stackbisect.cache.trimming import Trimmer
from stackbisect.errors import InfraError

_PATIENCE_SECONDS = 5  # For runs that hold a damaged entry only because they are checking it.


@dataclass(frozen=True)
class Growing:
    """Of an entry that is written to after it is filled. Only the files that are `lasting` are
    listed, and `objection` says what is wrong with the others."""

    lasting: re.Pattern[str]
    objection: Callable[[Path], str | None]


@dataclass(frozen=True)
class _Use:
    """`gains` picks the files to list when the command ends."""

    thorough: bool
    growing: Growing | None
    gains: re.Pattern[str] | None


class _Session:
    def __init__(self, say: Callable[[str], None]) -> None:
        self.say = say
        self.trimmer = Trimmer(say)
        self.used: dict[Path, _Use] = {}


_session = _Session(lambda _: None)
_checking = threading.RLock()


@contextmanager
def using_cache(say: Callable[[str], None]) -> Iterator[None]:
    """Around a command. `say` tells of what was damaged, and of what was removed."""
    global _session
    size_limit()  # A bad setting is refused before any work is done.
    before, _session = _session, _Session(say)
    try:
        yield
        _session.trimmer.grown(_list_gains(), last=True)
    finally:
        _session = _Session(before.say)
        holds.release_all()


def is_complete(entry: Path) -> bool:
    """Whether `entry` is there and undamaged. If so, it is held and counts as used."""
    return _is_marked(entry) and _take(entry, thoroughly=False) is None


def fill_once(entry: Path, fill: Callable[[Path], None], growing: Growing | None = None) -> Path:
    """Have `fill` write the directory `entry`, unless that was done before and it is undamaged.

    Installed programs remember their own paths, so an entry is filled where it stays, and a
    marker written afterwards tells a whole entry from one that was interrupted. Its files must
    not be changed afterwards, unless it is `growing`.
    """
    with locked(entry):
        if _is_marked(entry):
            if (damage := _take(entry, True, growing)) is None:
                return entry
            _give_up(entry, damage)
        size = _fill(entry, fill, growing)
    _session.trimmer.grown(size)
    return entry


def damage_to(*paths: Path) -> str | None:
    """Checks again the entries in use that have these paths, and those that they link to."""
    for entry in _entries_behind(paths):
        with _checking:
            use = _forget(entry, keep_holding=True)
            try:
                damage = _take(entry, True, use.growing if use else None)
            finally:
                if use:
                    holds.release(entry)
        if damage:
            return f"the cache's {short_name(entry)} is damaged: {damage}"
    return None


def discard(entry: Path) -> None:
    """For damage that only the reader of an entry can see. It is made again when next asked for."""
    with _checking:
        _forget(entry)
        marker_of(entry).unlink(missing_ok=True)


def _is_marked(entry: Path) -> bool:
    return marker_of(entry).exists() and entry.is_dir()


def _take(entry: Path, thoroughly: bool, growing: Growing | None = None) -> str | None:
    """Hold the entry, or else say what is wrong with it."""
    with _checking:
        if (use := _session.used.get(entry)) and (use.thorough or not thoroughly):
            return None
        if not use:
            holds.hold(entry)
        _session.used[entry] = _Use(False, growing, None)
        try:
            damage = _check(entry, thoroughly, growing)
        except BaseException:
            _forget(entry)
            raise
        if damage:
            _forget(entry)
        return damage


def _check(entry: Path, thoroughly: bool, growing: Growing | None) -> str | None:
    try:
        listing = Listing.read(entry)
    except FileNotFoundError:
        return "it was removed"
    except ValueError:
        return "its listing cannot be read"
    if listing is None:
        listing = _listed(entry, growing)[0]
    elif damage := listing.damage(thoroughly and listing.is_small):
        return damage
    if growing and (objection := growing.objection(entry)):
        return objection
    with suppress(OSError):  # The entry may be another user's.
        if listing.is_stale:
            listing.write()
        os.utime(marker_of(entry))
    _note_use(entry, listing, thoroughly, growing)
    return None


def _give_up(entry: Path, damage: str) -> None:
    """Never under a run that uses it, where a probe would fail and its commit be blamed."""
    what = f"cache's {short_name(entry)} is damaged ({damage})"
    with holds.claimed(entry, _PATIENCE_SECONDS) as alone:
        if not alone or short_name(entry) in holds.held_for_jobs():
            raise InfraError(
                f"The {what}, and another run is using it.", "Try again when that run has ended."
            )
        with _checking:
            marker_of(entry).unlink(missing_ok=True)
    _session.say(f"the {what}; making it again")


def _fill(entry: Path, fill: Callable[[Path], None], growing: Growing | None) -> int:
    discard(entry)
    remove_tree(entry)
    entry.mkdir(parents=True)
    try:
        fill(entry)
        listing, size = _listed(entry, growing)
        with _checking:
            holds.hold(entry)
            _note_use(entry, listing, True, growing)
            listing.write()
    except BaseException:
        discard(entry)
        remove_tree(entry)
        raise
    return size


def _listed(entry: Path, growing: Growing | None) -> tuple[Listing, int]:
    listing = Listing(entry)
    return listing, listing.add(growing.lasting if growing else None)


def _note_use(entry: Path, listing: Listing, thorough: bool, growing: Growing | None) -> None:
    is_run = thorough and listing.is_small  # Python may then leave bytecode in it.
    gains = growing.lasting if growing else BYTECODE if is_run else None
    _session.used[entry] = _Use(thorough, growing, gains)


def _forget(entry: Path, keep_holding: bool = False) -> _Use | None:
    if (use := _session.used.pop(entry, None)) and not keep_holding:
        holds.release(entry)
    return use


def _list_gains() -> int:
    size = 0
    for entry, use in list(_session.used.items()):
        with suppress(OSError, ValueError):  # Damage is for the next run to find.
            if use.gains:
                listing = Listing.read(entry) or Listing(entry)
                size += listing.add(use.gains)
                if listing.is_stale:
                    listing.write()
            os.utime(marker_of(entry))
    return size


def _entries_behind(paths: tuple[Path, ...]) -> list[Path]:
    root = cache_root()
    inside = [path.relative_to(root).parts[:2] for path in paths if path.is_relative_to(root)]
    named = [root.joinpath(*parts) for parts in inside if parts[1:] and parts[0] in ENTRY_KINDS]
    linked = [it.readlink() for entry in named for it in entry.glob("*") if it.is_symlink()]
    return list(dict.fromkeys([*named, *(it for it in linked if it.parent.parent == root)]))
