"""Given where each rank stands in each process group, says where the ranks part."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Collection, Iterable, Mapping, Sequence

WORLD = "the default group"
ABSENT, SILENT, DIFFERENT, CROSSED, STUCK = "absent", "silent", "different", "crossed", "stuck"
_SHOWN = 6


@dataclass(frozen=True)
class Call:
    """A collective. `size` is empty unless all ranks must agree on it, and `shape` is for show."""

    name: str
    size: str = ""
    shape: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.name} of {self.shape}" if self.shape else self.name


@dataclass(frozen=True)
class Group:
    """A process group. `members` is empty if they are not known. Each back end counts apart."""

    name: str
    members: tuple[int, ...] = ()
    backend: str = ""

    def __str__(self) -> str:
        named = self.members and self.name != WORLD
        return f"{self.name} ({ranks_on_hosts(self.members, {})})" if named else self.name


@dataclass(frozen=True)
class Position:
    """One rank in one group: the number of its last collective, and those that have not ended."""

    rank: int
    group: Group
    last: int
    pending: Mapping[int, Call]


@dataclass(frozen=True)
class Wait:
    """The oldest collective of a group that has not ended, and who is in it with which call.

    `absent` ranks are known not to have called it. Of `silent` ones nothing is known.
    """

    group: Group
    number: int
    calls: Mapping[Call, Sequence[int]]
    absent: Sequence[int]
    silent: Sequence[int]

    @property
    def waiting(self) -> list[int]:
        return sorted(rank for ranks in self.calls.values() for rank in ranks)

    @property
    def usual(self) -> Call:
        return max(self.calls, key=lambda call: len(self.calls[call]))

    @property
    def place(self) -> str:
        return f"collective {self.number} of {self.group}"


@dataclass(frozen=True)
class Parting:
    """Why the ranks wait. `ranks` are to blame, and there are none if that cannot be told."""

    kind: str
    ranks: Sequence[int]
    waits: Sequence[Wait]

    def describe(self, hosts: Mapping[int, str]) -> str:
        """Returns one sentence, without its full stop."""
        wait = self.waits[0]
        where = f"{wait.usual}, {wait.place}"
        blamed = ranks_on_hosts(self.ranks, hosts)
        if self.kind == ABSENT:
            return f"{blamed} never reached {where}, where {_wait(wait.waiting, {})}"
        if self.kind == SILENT:
            return f"{_wait(wait.waiting, {})} in {where}, and {blamed} gave no sign of reaching it"
        if self.kind == CROSSED:
            each = (f"{_wait(it.waiting, hosts)} in {it.usual}, {it.place}" for it in self.waits)
            return f"the ranks wait for each other in different groups: {'; '.join(each)}"
        if self.kind == STUCK:
            if wait.silent or not wait.group.members:
                return f"{_wait(wait.waiting, hosts)} in {where}; where the others are is not known"
            return f"every rank reached {where}, and it does not end: suspect the network or a GPU"
        sides = sorted(wait.calls.items(), key=lambda side: (len(side[1]), side[1]))[-_SHOWN:]
        called = (
            f"{ranks_on_hosts(ranks, {} if self.ranks and call == wait.usual else hosts)} "
            f"called {call}"
            for call, ranks in sides
        )
        return f"{', but '.join(called)}, as {wait.place}"


def find_parting(
    positions: Iterable[Position], recorded: Collection[int] = (), blocked: Collection[int] = ()
) -> Parting | None:
    """Returns where the ranks part, or None if none waits in a collective.

    `recorded` ranks gave all their positions, so they have made no call in any other group.
    `blocked` ranks wait for a peer in some way that no position shows. They are blamed only if they
    are known to be absent, and no rank that is free is missing.
    """
    groups: dict[Group, list[Position]] = defaultdict(list)
    for position in positions:
        groups[position.group].append(position)
    waits = [_oldest_wait(its, recorded) for its in groups.values() if any(p.pending for p in its)]
    waits.sort(key=lambda it: (-len(it.waiting), it.waiting))
    for wait in waits:
        if len(wait.calls) > 1:
            odd = sorted(set(wait.waiting) - set(wait.calls[wait.usual]))
            has_majority = len(odd) * 2 < len(wait.waiting)
            return Parting(DIFFERENT, odd if has_majority else [], [wait])
    in_collectives = {rank for wait in waits for rank in wait.waiting}
    waiting = in_collectives.union(blocked)
    for kind, excused in ((ABSENT, waiting), (SILENT, waiting), (ABSENT, in_collectives)):
        for wait in waits:
            missing = wait.absent if kind == ABSENT else wait.silent
            free = [rank for rank in missing if rank not in excused]
            if free:
                return Parting(kind, free, [wait])
    for wait in waits:
        if in_collectives.isdisjoint([*wait.absent, *wait.silent]):
            return Parting(STUCK, [], [wait])
    return Parting(CROSSED, [], waits[:_SHOWN]) if waits else None


def _oldest_wait(positions: Sequence[Position], recorded: Collection[int]) -> Wait:
    group = positions[0].group
    number = min(number for it in positions for number in it.pending)
    calls = defaultdict(list)
    for it in sorted(positions, key=lambda it: it.rank):
        if number in it.pending:
            calls[it.pending[number]].append(it.rank)
    unplaced = set(group.members) - {it.rank for it in positions}
    absent = {it.rank for it in positions if it.last < number} | unplaced.intersection(recorded)
    return Wait(group, number, dict(calls), sorted(absent), sorted(unplaced - absent))


def ranks_on_hosts(ranks: Iterable[int], hosts: Mapping[int, str]) -> str:
    """Names ranks in a few words, as in `ranks 0-3, 7 on node1 and node2`."""
    numbers = sorted(ranks)
    runs: list[list[int]] = []
    for rank in numbers:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{it[0]}-{it[-1]}" if it[2:] else ", ".join(map(str, it)) for it in runs]
    more = sum(map(len, runs[_SHOWN:]))
    named = f"rank{'s' * (len(numbers) != 1)} {', '.join(parts[:_SHOWN])}"
    named += f" and {more} more" if more else ""
    places = list(dict.fromkeys(hosts.get(rank, "") for rank in numbers))
    if not (places and all(places)):
        return named
    return f"{named} on {f'{len(places)} hosts' if places[2:] else ' and '.join(places)}"


def _wait(ranks: Sequence[int], hosts: Mapping[int, str]) -> str:
    return f"{ranks_on_hosts(ranks, hosts)} wait{'s' * (len(ranks) == 1)}"
