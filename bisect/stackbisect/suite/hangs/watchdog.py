"""Reads where ranks stand from the lines that torch's NCCL watchdog prints at a timeout."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Iterator

from .parting import WORLD, Call, Group, Position

MARKS = ("Watchdog caught collective", "last completed")
"""Each line that is read has one of these."""

TIMED_OUT = re.compile(
    r"Watchdog caught collective operation timeout|Timed out waiting \d+ms for (?:send|recv)"
)
# Of two such prefixes, the first is torchrun's and counts within the node.
GLOBAL_RANK = re.compile(r".*\[rank(\d{1,7})\]:")
_TIMEOUT = re.compile(
    r"\[Rank (\d{1,7})\] Watchdog caught collective operation timeout: WorkNCCL\("
    r"SeqNum=(\d{1,18}), OpType=(\w+),(?: NumelIn=(\d+),)?"
)
STATUS = re.compile(
    r"\[PG (?:ID \d+ PG GUID )?(\w+) ?(?:\(([^)]*)\))? Rank (\d{1,7})\] "
    # Some versions also print it now and then while all is well.
    r"((?=.{0,80}?(?:[Tt]imeout|failure|Exception|signal)).*?)"
    r"[Ll]ast enqueued (?:NCCL )?work: (-?\d{1,20}),.*?last completed (?:NCCL )?work: (-?\d{1,20})"
)
_OF_ONE_SIZE = re.compile(r"ALLREDUCE|BROADCAST|REDUCE|_ALLGATHER_BASE|_REDUCE_SCATTER_BASE")
# Sends are counted apart from collectives, and a coalesced batch may be of either.
_BETWEEN_PEERS = ("SEND", "RECV", "RECVANYSOURCE", "COALESCED")
_NONE_YET = 1 << 63  # Some versions print -1 without its sign.


@dataclass
class _Timeout:
    rank_in_group: int
    number: int
    call: Call
    group: str = ""
    last: int = 0


class Watchdogs:
    """What the ranks' watchdogs have said: each one's first timeout, and its default group's state.

    `blocked` ranks wait in a send or a receive, or in a collective that they do not name.
    """

    def __init__(self) -> None:
        self._timeouts: dict[int, _Timeout] = {}
        self._in_world: dict[int, tuple[int, int]] = {}
        self._between_peers: set[int] = set()
        self._is_ambiguous = False

    @property
    def blocked(self) -> set[int]:
        unfinished = {rank for rank, (last, done) in self._in_world.items() if done < last}
        return self._between_peers | unfinished

    def read(self, line: str, rank: int | None = None) -> None:
        """Reads a line. `rank` is the launcher's number for whoever printed it, if known."""
        prefixed = GLOBAL_RANK.match(line)
        rank = int(prefixed[1]) if prefixed else rank
        timeout, status = _TIMEOUT.search(line), STATUS.search(line)
        if timeout:
            self._read_timeout(timeout, rank)
        elif status:
            self._read_status(status, int(status[3]) if rank is None else rank)

    def _read_timeout(self, found: re.Match[str], known_rank: int | None) -> None:
        in_group, number, name, elements = int(found[1]), int(found[2]), found[3], found[4]
        rank = in_group if known_rank is None else known_rank
        if name in _BETWEEN_PEERS:
            self._between_peers.add(rank)
            return
        size = elements if elements and _OF_ONE_SIZE.fullmatch(name) else ""
        shape = f"{elements} element{'s' * (elements != '1')}" if elements else ""
        call = Call(name.strip("_").lower(), size, shape)
        first = self._timeouts.setdefault(rank, _Timeout(in_group, number, call))
        self._is_ambiguous |= known_rank is None and (first.number, first.call) != (number, call)

    def _read_status(self, found: re.Match[str], rank: int) -> None:
        name, description, _, said, *numbers = found.groups()
        last, done = (int(it) if 0 <= int(it) < _NONE_YET else 0 for it in numbers)
        group = WORLD if name == "0" or description == "default_pg" else f"group {name[:12]}"
        if group == WORLD:
            self._in_world.setdefault(rank, (last, done))
        timeout = self._timeouts.get(rank)
        if timeout and not timeout.group and re.search(rf": {timeout.number}\b", said):
            timeout.group, timeout.last = group, last

    def positions(self, size: int) -> Iterator[Position]:
        """Yields where the ranks stand. `size` is the number of ranks, or 0 if it is not known."""
        named: dict[str, dict[int, _Timeout]] = defaultdict(dict)
        for rank, timeout in self._timeouts.items():
            named[timeout.group][rank] = timeout
        labels = [it for it in named if it]
        if "" in named and len(labels) == 1 and _can_be_one_group(self._timeouts):
            named[labels[0]].update(named.pop(""))  # A rank was ended between its two lines.
        world, in_world = Group(WORLD, tuple(range(size))), set()
        for name, timeouts in named.items():
            # Old versions name no group, or number them by process. Two groups cannot each have
            # more than half of the ranks.
            is_most = 0 < size < 2 * len(timeouts) and not self._is_ambiguous
            as_in_world = all(rank == it.rank_in_group for rank, it in timeouts.items())
            has_all = name == WORLD or (is_most and as_in_world)
            # Another group of all ranks numbers its collectives apart from the default one.
            is_world = has_all and name in ("", WORLD)
            is_one = bool(name) and _can_be_one_group(timeouts)
            for rank, it in timeouts.items():
                # Ranks that may be of different groups must not be compared.
                apart = "" if is_one else f"{it.number} {it.call}"
                group = Group(name or "a group", (), apart)
                if has_all:
                    group = Group(name or WORLD, world.members)
                in_world |= {rank} if is_world else set()
                yield Position(rank, group, max(it.last, it.number), {it.number: it.call})
        for rank, (last, _) in self._in_world.items():
            if rank not in in_world:
                yield Position(rank, world, last, {})


def _can_be_one_group(timeouts: dict[int, _Timeout]) -> bool:
    places = [timeouts[rank].rank_in_group for rank in sorted(timeouts)]
    return places == sorted(set(places))
