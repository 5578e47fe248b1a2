"""Puts a repository's tags in order, by the date or version in them.

The ends of a search give the shape. A tag counts if it differs from them only in its numbers, and
not in its flavour, as -py3 is in 24.01-py3 and -cuda12.1-runtime in 2.4.0-cuda12.1-runtime.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby

from stackbisect.model.errors import UsageError

_COMMIT = r"g?[0-9a-f]{7,40}"
_DASHED_DATE = r"20\d\d[-_]\d\d[-_]\d\d"
_NUMBER = r"\d+(?:\.\d+)*(?:\.post\d+)?"
_PART = re.compile(
    rf"(?P<commit>(?<![0-9a-z])(?=g|\d*[a-f]){_COMMIT}(?![0-9a-z]))|{_DASHED_DATE}|{_NUMBER}"
)
_DATE = re.compile(r"20\d\d(?:[-_.]?[01]\d[-_.]?[0-3]\d|\.\d\d?\.\d)")
_FLAVOUR = re.compile(r"(?<![a-z])(?!(?:v|dev|rc|post)$)[a-z]+$", re.I)  # As in cuda12.1 or py3.

Numbers = tuple[int, ...]


@dataclass(frozen=True)
class _Shape:
    """A tag with its numbers left open. `before` has the text that leads up to each number."""

    pattern: re.Pattern[str]
    before: tuple[str, ...]

    @staticmethod
    def of(tag: str) -> "_Shape":
        pattern, before, at = "", [], 0
        for part in _PART.finditer(tag):
            text, at = tag[at : part.start()], part.end()
            pattern += re.escape(text)
            # One short commit in thirty has no letter.
            if part["commit"] or (
                re.fullmatch(r"\d{7}", part[0]) and _DATE.search(tag[: part.start()])
            ):
                pattern += _COMMIT
            else:
                pattern += f"({_DASHED_DATE if re.fullmatch(_DASHED_DATE, part[0]) else _NUMBER})"
                before.append(text)
        return _Shape(re.compile(pattern + re.escape(tag[at:]), re.ASCII), tuple(before))

    def fields(self, tag: str) -> tuple[str, ...] | None:
        found = self.pattern.fullmatch(tag)
        return found and found.groups()


def tags_between(
    tags: Iterable[str], old: str | None, new: str | None, created: Callable[[str], float]
) -> list[str]:
    """Returns the ends and the tags like them that lie between, from old to new. With no end on one
    side, it has all of those on that side.

    `created` gives an image's time. It is asked only of tags that differ in nothing but a commit.
    """
    ends = [it for it in (old, new) if it is not None]
    shape = next((it for it in map(_Shape.of, ends) if all(map(it.fields, ends))), None)
    if shape is None:
        problem = "are not of one shape" if ends[1:] else "has no date or version"
        raise UsageError(
            f"{' and '.join(ends)} {problem}, so the tags cannot be put in order.",
            "Name tags that differ only in a date or a version, such as 24.01-py3 and 24.10-py3. "
            "`stackbisect compare` takes any two images.",
        )
    fields = {tag: found for tag in {*tags, *ends} if (found := shape.fields(tag))}
    at_ends = list(zip(*(fields[it] for it in ends), strict=True))
    main, free = _roles(shape, at_ends, list(fields.values()))

    def place(tag: str) -> list[Numbers]:
        return [_numbers(fields[tag][at]) for at in (main, *free)]

    def flavour(tag: str) -> list[Numbers]:
        return [_numbers(it) for at, it in enumerate(fields[tag]) if at not in (main, *free)]

    sharing = Counter(fields.values())

    @cache
    def age(tag: str) -> tuple[list[Numbers], float]:
        is_out = (old and place(tag) < place(old)) or (new and place(tag) > place(new))
        return place(tag), 0 if is_out or sharing[fields[tag]] == 1 else created(tag)

    if old and new and (age(old), flavour(old)) > (age(new), flavour(new)):
        raise UsageError(
            f"The ends are swapped: {new} is older than {old}.",
            "Name the older one first. If that fails and the newer one passes, add --find fix.",
        )
    bounds = [(min(it), max(it)) for it in zip(*map(flavour, ends), strict=True)]
    inner = [
        tag
        for tag in fields
        if _kind(fields[tag][main]) in map(_kind, at_ends[main])
        if all(low <= it <= high for it, (low, high) in zip(flavour(tag), bounds, strict=True))
        if (not old or age(old) < age(tag)) and (not new or age(tag) < age(new))
    ]
    # Where the ends differ in flavour, the line changes over once, and as late as it can.
    line, reached = [old] if old else [], flavour(ends[0])
    for _, alike in groupby(sorted(inner, key=lambda it: (age(it), it)), key=place):
        onward = [it for it in alike if _leads_on(reached, flavour(it), flavour(ends[-1]))]
        if onward:
            reached = flavour(min(onward, key=lambda it: flavour(it) != reached))
            line += [it for it in onward if flavour(it) == reached]
    return [*line, *filter(None, [new])]


def _roles(
    shape: _Shape, at_ends: Sequence[Sequence[str]], every: Sequence[Sequence[str]]
) -> tuple[int, list[int]]:
    """Returns which number orders the tags, and which others go along with it.

    Those are a nightly's base version before its date, a time or a counter after it, and the
    number of a rebuild, as in 1.2-3.
    """
    numbers = range(len(at_ends))
    differing = [at for at in numbers if len(set(at_ends[at])) > 1] or numbers

    def unlikeliness(at: int) -> tuple[bool, bool, int]:
        is_flavour = bool(_FLAVOUR.search(shape.before[at]))
        values = len({it[at] for it in every}) if is_flavour else 0
        return not _DATE.match(at_ends[at][0]), is_flavour, -values

    main = min(differing, key=unlikeliness)
    if not _DATE.match(at_ends[main][0]):
        is_rebuild = shape.before[main + 1 :][:1] in (("-",), ("-r",))
        return main, [main + 1] if is_rebuild and "." not in at_ends[main + 1][0] else []
    later = [at for at in numbers[main + 1 :] if not re.search(r"(?i)[a-z]{2}", shape.before[at])]
    return main, [*[main - 1] * (main > 0 and shape.before[main] in (".dev", "a", "rc")), *later]


def _leads_on(reached: Sequence[Numbers], own: Sequence[Numbers], last: Sequence[Numbers]) -> bool:
    return all(min(a, c) <= b <= max(a, c) for a, b, c in zip(reached, own, last, strict=True))


def _numbers(field: str) -> Numbers:
    return tuple(map(int, re.findall(r"\d+", field)))


def _kind(field: str) -> tuple[bool, int]:
    """Tells a date from a build's number, and 2.4.0 from its alias 2.4."""
    return bool(_DATE.match(field)), len(_numbers(field.partition(".post")[0]))
