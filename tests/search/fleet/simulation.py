"""A simulated fleet, whose faults are known."""

import math
import random
from dataclasses import dataclass, field

from stackbisect.search.fleet.model import Launch, Options, Reading
from stackbisect.search.fleet.search import search


@dataclass(frozen=True)
class Fault:
    """Strikes `rate` of the launches that have all its `nodes`, and at least `size` nodes.

    It makes a check fail, or with `times` makes it slower. The launch is lost if it is `dead`.
    """

    nodes: tuple[str, ...]
    check: str = "compute"
    times: float | None = None
    rate: float = 1
    size: int = 1
    dead: bool = False


def wrong(*nodes, **how):
    return Fault(nodes, **how)


def hangs(*nodes, **how):
    return Fault(nodes, "bandwidth", **{"size": 2, **how})


def slow(*nodes, times=2, **how):
    return Fault(nodes, times=times, **how)


def shaped(*nodes, times=10, **how):
    return Fault(nodes, "bandwidth", times, **{"size": 2, **how})


def names(number):
    return tuple(f"n{it}" for it in range(number))


@dataclass
class Fleet:
    """`noise` is the standard deviation of a cost's logarithm. `speeds` has the cost of the nodes
    that are of other hardware."""

    size: int
    faults: tuple[Fault, ...] = ()
    noise: float = 0.05
    seed: int = 0
    speeds: dict[str, float] = field(default_factory=dict)
    launches: list[Launch] = field(default_factory=list)

    def __post_init__(self):
        self.nodes, self._random = names(self.size), random.Random(self.seed)

    def search(self, **options):
        return search(self.nodes, Options(**options), self.run_round)

    def run_round(self, number, groups):
        used = [node for group in groups for node in group]
        assert len(used) == len(set(used)), "a node is used twice in a round"
        launches = [self._launch(number, group) for group in groups]
        self.launches += launches
        return launches

    @property
    def pairs(self):
        return {frozenset(it.nodes) for it in self.launches if len(it.nodes) == 2 and it.readings}

    def _launch(self, number, group):
        members = set(group)
        striking = [
            it
            for it in self.faults
            if members.issuperset(it.nodes)
            and len(group) >= it.size
            and self._random.random() < it.rate
        ]
        if any(it.dead for it in striking):
            return Launch(number, group, {}, lost=True)
        readings = {}
        for check in ("compute", "bandwidth"):
            own = [it.times for it in striking if it.check == check]
            cost = max(self.speeds.get(it, 1) for it in group) * max(filter(None, own), default=1)
            cost *= math.exp(self._random.gauss(0, self.noise))
            readings[check] = Reading(True) if None in own else Reading(cost=cost)
        return Launch(number, group, readings, {it: str(self.speeds.get(it)) for it in group})


def with_bad_nodes(size, share, seed, noise=0.05, rate=1):
    """Returns a fleet in which that share of the nodes is wrong, hangs, is slow or has a slow
    network, in turn."""
    chosen = random.Random(seed).sample(names(size), round(size * share))
    kinds = (wrong, hangs, slow, shaped)
    faults = [kinds[n % 4](node, rate=rate) for n, node in enumerate(chosen)]
    return Fleet(size, tuple(faults), noise, seed)


def named(conclusion):
    return {"-".join(sorted(it.nodes)) for it in conclusion.culprits}
