"""What the search of a fleet is given, and what it concludes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

Names = tuple[str, ...]


@dataclass(frozen=True)
class Reading:
    """What one check saw. A pass may have a `cost`: a time, or one over a rate."""

    failed: bool = False
    cost: float | None = None


@dataclass(frozen=True, eq=False)
class Launch:
    """One run of the checks on a group of nodes.

    `readings` has the checks that ran. If it is empty, the launch was `lost` with its nodes, or
    else no check applies to them. `kinds` has each node's hardware, where that is known.
    """

    round: int
    nodes: Names
    readings: Mapping[str, Reading]
    kinds: Mapping[str, str] = field(default_factory=dict)
    lost: bool = False

    @cached_property
    def members(self) -> Names:
        """The nodes, whichever of them had the first rank."""
        return tuple(sorted(self.nodes))

    @cached_property
    def like(self) -> tuple[str, ...]:
        """What is equal for two launches whose costs can be compared."""
        return tuple(sorted([self.kinds.get(node, "") for node in self.nodes]))


RunRound = Callable[[int, Sequence[Names]], Sequence[Launch]]
"""Runs the round of that number: a launch on each of the groups, which share no node."""


@dataclass(frozen=True)
class Options:
    """How hard to look.

    `tolerance` is the share by which a launch must be slower than its peers to count as slow.
    `pair_rounds` is how many rounds try new pairs, or None to go by the fleet's size. The job needs
    `least_nodes`. With `at_scale`, it is also run on all nodes together. A node alone, and a group
    at scale, must pass `repeats` times.
    """

    confidence: float = 0.99
    tolerance: float = 0.2
    pair_rounds: int | None = None
    least_nodes: int = 1
    at_scale: bool = False
    repeats: int = 1


@dataclass(frozen=True)
class Symptom:
    """A check that fails, or is `slow`, in launches of `size` nodes."""

    check: str
    size: int
    slow: bool = False


@dataclass(frozen=True)
class Tally:
    """How many of some launches showed a symptom."""

    shown: int = 0
    runs: int = 0


@dataclass(frozen=True)
class Finding:
    """A node, or the link between two, with the evidence against it.

    `repeats` are its launches after the one that raised the suspicion, and `peers` are the like
    launches without it. `chance` is that of so marked a difference if it were healthy. `times` is
    how much slower it is than they are.
    """

    nodes: Names
    symptom: Symptom
    repeats: Tally
    peers: Tally
    chance: float = 1
    times: float | None = None

    @property
    def kind(self) -> str:
        return "link" if self.nodes[1:] else "node"


@dataclass(frozen=True)
class Widespread:
    """A symptom that is no single node's. With `passes_on`, it comes with the job's size: groups
    of that many nodes pass. The nodes of a `side` have it with others, and pass with each other."""

    symptom: Symptom
    passes_on: int | None = None
    side: Names = ()


class Gap(StrEnum):
    """Why a node is not known to be healthy."""

    ABSENT = "absent"
    LOST = "lost"
    NOT_RUN = "not-run"
    UNPAIRED = "unpaired"
    NO_PEER = "no-peer"


@dataclass(frozen=True)
class Conclusion:
    """What the search found. `unconfirmed` were seen to go wrong, but not often enough to name.

    `noise` is the share by which a launch had to be slower to count, where that is over the
    tolerance. Only the nodes in `healthy` passed all that they were to be tried with.
    """

    culprits: tuple[Finding, ...] = ()
    unconfirmed: tuple[Finding, ...] = ()
    widespread: tuple[Widespread, ...] = ()
    gaps: Mapping[str, Gap] = field(default_factory=dict)
    healthy: Names = ()
    rounds: int = 0
    noise: float | None = None

    @property
    def peers(self) -> list[str]:
        """The nodes that passed all that they ran, though some had no peer or partner to run it."""
        doubted = {node for it in self.unconfirmed for node in it.nodes}
        lonely = [it for it, gap in self.gaps.items() if gap in (Gap.NO_PEER, Gap.UNPAIRED)]
        return [it for it in (*self.healthy, *lonely) if it not in doubted]


class History:
    """Runs rounds, and keeps their launches."""

    def __init__(self, run_round: RunRound) -> None:
        self._run_round = run_round
        self.launches: list[Launch] = []
        self.kinds: dict[str, str] = {}
        self.rounds = 0

    def run(self, groups: Sequence[Names]) -> Sequence[Launch]:
        self.rounds += 1
        launches = self._run_round(self.rounds, groups)
        self.launches += launches
        for launch in launches:
            for node, kind in launch.kinds.items():  # A pair may hold only some of its GPUs.
                self.kinds.setdefault(node, kind)
        return launches
