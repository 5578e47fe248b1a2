"""Finds the releases that two ends name, and those to search between them."""

from collections.abc import Sequence
from contextlib import suppress

from packaging.version import InvalidVersion, Version

from stackbisect.config.versions import plain_version
from stackbisect.model.errors import UsageError, suggest
from stackbisect.model.progress import Progress
from stackbisect.model.wording import some_of
from stackbisect.runtimes.packages.catalog import Release
from stackbisect.runtimes.packages.nightlies import (
    TypedNightly,
    build_of,
    commit_of,
    day_of,
    stamp_of,
)


def between(
    known: Sequence[Release], name: str, old: str | None, new: str | None, either_way: bool = False
) -> tuple[Release, ...]:
    """Returns the ends, and the releases between them that are builds of the same kind. With no end
    on one side, it has all of those on that side.

    These are final releases, or nightlies if an end is one.
    """
    first = -1 if old is None else _position(known, name, old)
    last = len(known) if new is None else _position(known, name, new)
    if first == last:
        raise UsageError(
            f"Both ends are the same release, {name} {known[first].version}.",
            "Name an older release first and a newer one second.",
        )
    if first > last and not either_way:
        raise UsageError(
            f"The ends are swapped: {name} {new} is older than {old}.",
            f"Name the older one first: {new} {old}. "
            "If the older one fails and the newer one passes, add --find fix.",
        )
    low, high = sorted((first, last))
    oldest, newest = (known[at] if 0 <= at < len(known) else None for at in (low, high))
    line = (*filter(None, [oldest, *_steps(known[low + 1 : high], oldest, newest), newest]),)
    if not line[1:]:
        raise UsageError(
            f"{name} has no {'earlier' if old is None else 'later'} release like "
            f"{line[0].version} to compare it with.",
            "Name both ends, or add an index that has more to PIP_EXTRA_INDEX_URL.",
        )
    return line[:: 1 if first < last else -1]


def _steps(
    inner: Sequence[Release], oldest: Release | None, newest: Release | None
) -> list[Release]:
    """Returns those of the `inner` releases that lie on one line with the ends.

    Nightlies go by date. Final releases come from other branches, so they only lead up to the
    nightlies from an end that is none, or on from them.
    """
    ends = [it.version for it in (oldest, newest) if it]
    finals = [it for it in inner if it.final and build_of(it.version) in map(build_of, ends)]
    finals = [it for it in finals if not commit_of(it.version)]  # Such labels give no order.
    if not (builds := {build_of(it) for it in ends if stamp_of(it)}):
        return finals
    start, end = (stamp_of(it.version) if it else "" for it in (oldest, newest))
    dated = [
        (stamp, at)
        for at, it in enumerate(inner)
        if (stamp := stamp_of(it.version)) and start <= stamp <= (end or stamp)
        if build_of(it.version) in builds and not it.yanked
    ]
    kept: list[int] = []
    for _, at in sorted(dated):
        if not kept or at > kept[-1]:  # Otherwise it is of an older branch.
            kept.append(at)
    span = [*[-1] * bool(start), *kept, *[len(inner)] * bool(end)]
    before, after = inner[: max(span[0], 0)], inner[span[-1] + 1 :]
    return [
        *(it for it in before if it in finals),
        *(inner[at] for at in kept),
        *(it for it in after if it in finals),
    ]


def _position(known: Sequence[Release], name: str, given: str) -> int:
    """Returns the index of that release, or else of the newest whose version begins so."""
    texts = [it.version for it in known]
    wanted = given if given in texts else plain_version(name, given)
    if wanted in texts:
        return texts.index(wanted)
    for position, text in enumerate(texts):
        with suppress(InvalidVersion):
            if Version(text) == Version(wanted):
                return position
    within = [n for n, it in enumerate(known) if it.final and it.version.startswith(f"{wanted}.")]
    if not within:
        raise UsageError(f"{name} has no release {given!r}.", suggest(wanted, texts[::-1]))
    return within[-1]


def with_nightlies_named(
    known: Sequence[Release],
    name: str,
    old: str | None,
    new: str | None,
    build: str,
    progress: Progress,
) -> tuple[str | None, str | None]:
    """Returns the ends, with the whole version for each that names a nightly.

    `build` is the one to prefer if the ends name none. For a bare date on which there was no
    nightly, the range grows to the next one.
    """
    versions = [it.version for it in known]
    texts = [
        end if end is None or end in versions else plain_version(name, end) for end in (old, new)
    ]
    typed = [TypedNightly.of(it) if it and _may_be_nightly(it, versions) else None for it in texts]
    if not any(typed):
        return old, new
    nightlies = [it for it in known if stamp_of(it.version)]
    build = _build(nightlies, name, [it for it in typed if it], build)
    line = [it.version for it in nightlies if build_of(it.version) == build]
    usable = [it.version for it in nightlies if it.version in line and not it.yanked]
    ends = [old, new]
    for side, (text, it) in enumerate(zip(texts, typed, strict=True)):
        if it and text not in line:
            ends[side] = found = _nightly(usable or line, name, it, is_new=bool(side))
            if day_of(found) != it.day:
                progress.say(f"{name} has no nightly of {it.day}; taking {found}")
    return ends[0], ends[1]


def _may_be_nightly(text: str, versions: Sequence[str]) -> bool:
    """Returns False for a number where final releases have dates for numbers."""
    return not (text.isdigit() and any(it.isdigit() and len(it) == len(text) for it in versions))


def _build(
    nightlies: Sequence[Release], name: str, ends: Sequence[TypedNightly], preferred: str
) -> str:
    """Returns the build, such as cu124, whose nightlies are searched."""
    there = sorted({build_of(it.version) for it in nightlies})
    named = sorted({it.build for it in ends} - {""})
    if named[1:]:
        raise UsageError(
            f"The ends are different builds of {name}, {' and '.join(named)}.",
            "Name two nightlies of one build, so that only the date differs.",
        )
    if chosen := [it for it in named or [preferred, "", *there * (len(there) == 1)] if it in there]:
        return chosen[0]
    example = f"{ends[0].day:%Y%m%d}+{there[0] if there else 'cu128'}"
    if there and not named:
        raise UsageError(
            f"{name} has nightlies of several builds: {some_of(there, 12)}.",
            f"Choose one, as in {example}.",
        )
    others = f" There are builds for {some_of(there, 12)}." if any(there) else ""
    of_torch = f" PyTorch's own index is asked if an end names its build, as in {example}."
    raise UsageError(
        f"No package index has {f'+{named[0]} ' if named else ''}nightlies of {name}.{others}",
        "Add the index that has them to PIP_EXTRA_INDEX_URL."
        + of_torch * (name.startswith("torch") and not named),
    )


def _nightly(line: Sequence[str], name: str, typed: TypedNightly, is_new: bool) -> str:
    if same_day := [it for it in line if typed.names(it)]:
        return same_day[-1 if is_new else 0]
    by_date, day = sorted(line, key=stamp_of), f"{typed.day:%Y%m%d}"
    earlier = [it for it in by_date if stamp_of(it)[:8] < day]
    later = by_date[len(earlier) :]
    if not earlier and day_of(later[0]) != typed.day:
        raise UsageError(
            f"No index has a nightly of {name} as old as {typed.day}. Old ones expire.",
            f"The oldest is {later[0]}. Name that, or a final release, or give --bad alone.",
        )
    if typed.base or not (later or is_new):
        raise UsageError(
            f"{name} has no nightly {typed.base} of {typed.day}.".replace("  ", " "),
            f"The nearest: {' and '.join([*earlier[-1:], *later[:1]])}.",
        )
    return later[0] if is_new and later else earlier[-1]
