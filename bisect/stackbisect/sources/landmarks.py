"""Lists the revisions to step through from one that fails: releases first, and then commits."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from stackbisect.sources.git_origins import LocalOrigin
from stackbisect.sources.releases import ReleaseOrigin
from stackbisect.sources.repository import Repository
from stackbisect.sources.source import Source

# As in v2.4.1, release-1.2, v7 and NCCL's v2.26.2-1; but no v2.4.0-rc1 or ciflow/trunk/12345.
_RELEASE = re.compile(r"(?:\D*?(?=\d+[._]\d)|(?:\D*[-_/])?[vV])(\d+(?:[._]\d+)*(?:-\d+)?)")


@dataclass(frozen=True)
class Landmarks:
    """The revisions on one side of `start`, the nearest first.

    `releases` are tagged commits, or the tags of archives that are not fetched yet. `line` are the
    first-parent commits, and `forks` says how many of them come before each release's branch.
    `caveat` says why the history may go on beyond them.
    """

    start: str
    releases: Sequence[str]
    line: Sequence[str] = ()
    forks: Mapping[str, int] = field(default_factory=dict)
    caveat: str = ""

    def commits_beyond(self, release: str) -> Sequence[str]:
        """Returns the line from where this release, or `start`, leaves it."""
        return [it for it in self.line[self.forks.get(release, 0) :] if it != release]


def find_landmarks(source: Source, start: str, forward: bool = False) -> Landmarks:
    """Returns the revisions before `start`, or with `forward` those after it."""
    origin, mirror = source.origin, source.mirror
    if isinstance(origin, ReleaseOrigin):
        return Landmarks(start, origin.final_releases_from(start, forward))
    caveat = origin.deepen() if isinstance(origin, LocalOrigin) else ""
    tags = _release_tags(mirror)
    if forward:
        return replace(_after(mirror, start, source.resolve(None), tags), caveat=caveat)
    return replace(_before(mirror, start, tags), caveat=caveat)


@dataclass(frozen=True, order=True)
class _Tag:
    version: tuple[int, ...]
    date: int


def _before(mirror: Repository, start: str, tags: Mapping[str, _Tag]) -> Landmarks:
    line = mirror.git("rev-list", "--first-parent", start, "--").split()
    forks = _forks(mirror, line, tags)
    date = int(mirror.git("log", "-1", "--no-show-signature", "--format=%ct", start, "--"))
    nearest = next((it for it in line if it in tags), None)

    def is_earlier(commit: str) -> bool:
        # If the line is a release's branch, every later release forks from it too.
        if line[forks[commit]] == commit:
            return True
        if nearest and forks[nearest] < forks[commit] and tags[commit].version:
            return tags[commit].version < tags[nearest].version
        alike = (it for it in forks if forks[it] == forks[commit])
        return tags[commit].date <= date or commit == min(alike, key=tags.__getitem__)

    places = {it: forks[it] - 1 for it in forks if forks[it] and is_earlier(it)}
    releases = sorted(places, key=lambda it: (-places[it], tags[it]), reverse=True)
    return Landmarks(start, releases, line[1:], places)


def _after(mirror: Repository, start: str, tip: str, tags: Mapping[str, _Tag]) -> Landmarks:
    walk = ("--first-parent", "--ancestry-path", "--reverse", f"{start}..{tip}", "--")
    line = mirror.git("rev-list", *walk).split()
    # A release may be on a branch of its own, from which no later one descends.
    own = tags[start].version if start in tags else ()
    later = [
        it
        for it in sorted(tags.keys() - {start}, key=lambda it: (tags[it], it))
        if (tags[it].version > own if own else mirror.is_ancestor(start, it))
    ]
    return Landmarks(start, later, line, {it: at for at, it in enumerate(line) if it in tags})


def _release_tags(mirror: Repository) -> dict[str, _Tag]:
    """Returns the commits that have a release's tag, or any tag if none looks like a release."""
    every: dict[str, _Tag] = {}
    shape = ("--no-walk", "--no-show-signature", "--decorate-refs=refs/tags", "--format=%H %ct %D")
    has_tags = mirror.git("for-each-ref", "--count=1", "refs/tags")
    for row in mirror.git("log", *shape, "--tags", "--").splitlines() if has_tags else ():
        commit, date, names = row.split(" ", 2)
        found = filter(None, map(_RELEASE.fullmatch, re.findall(r"tag: ([^\s,]+)", names)))
        versions = (tuple(map(int, re.findall(r"\d+", it[1]))) for it in found)
        every[commit] = _Tag(max(versions, default=()), int(date))
    return {commit: tag for commit, tag in every.items() if tag.version} or every


def _forks(mirror: Repository, line: Sequence[str], tags: Mapping[str, _Tag]) -> dict[str, int]:
    """Returns, for each tagged commit, the place of the newest commit of the line that it has."""
    places = {commit: place for place, commit in enumerate(line)}
    feed = "".join(f"{it}\n" for it in (*tags, f"^{line[-1]}")).encode()
    walk = ("rev-list", "--topo-order", "--reverse", "--parents", "--stdin")
    for row in mirror.exchange(*walk, feed=feed).decode().splitlines():
        commit, *parents = row.split()
        if commit not in places and (known := [places[it] for it in parents if it in places]):
            places[commit] = min(known)
    return {commit: places[commit] for commit in tags if commit in places}
