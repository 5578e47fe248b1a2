"""Do the launcher, Horovod and torch agree on who is in the job?"""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from ..outcome import Outcome, Table, wrong
from ..plan import Venue


def judge_worlds(venue: Venue, events: Sequence[Mapping[str, Any]]) -> Outcome | None:
    """From each rank's events, before any job: collectives in the wrong world prove nothing."""
    places = {venue.launcher: [(it["started"]["rank"], it["started"]["size"]) for it in events]}
    if venue.horovod:
        places["Horovod"] = [tuple(it["ready"]["horovod"]) for it in events]
    return disagreement(venue.launcher, venue.ranks, places)


def disagreement(
    launcher: str, asked: int, places: Mapping[str, Sequence[tuple[int, ...]]]
) -> Outcome | None:
    """`places` has each process's rank and size by whoever gives them, in the launcher's order."""
    for source, seen in places.items():
        if list(seen) == [(rank, asked) for rank in range(asked)]:
            continue
        sizes = sorted({size for _, size in seen})
        one_world = f"where {launcher} was asked for one of size {asked}"
        if sizes == [1] and len(seen) > 1:
            finding, words = "separate worlds", f"{len(seen)} worlds of size 1, {one_world}"
        elif len(sizes) == 1 and sizes[0] > asked:
            finding, words = "a larger world", f"a world of size {sizes[0]}, {one_world}"
        elif sizes != [asked] or len(seen) != asked:
            finding, words = "sizes differ", f"{len(seen)} ranks of sizes {sizes}, {one_world}"
        else:
            order = [rank for rank, _ in seen]
            finding, words = "ranks differ", f"the ranks {order}, in the order of {launcher}'s own"
        return wrong(finding, f"{source} sees {words}", table_of(places))
    return None


def table_of(places: Mapping[str, Sequence[tuple[int, ...]]]) -> Table:
    rows = [[f"{rank} of {size}" for rank, size in process] for process in zip(*places.values())]
    return Table("Each process's rank, according to", list(places), rows)
