"""Looking for one step in a metric between two commits."""

from dataclasses import dataclass

import numpy as np

from stackbisect.search import choice, outlook
from stackbisect.search.arrays import Floats, Mask
from stackbisect.search.graph import CommitGraph
from stackbisect.search.ledger import Ledger
from stackbisect.search.pairs import Pairs
from stackbisect.search.partition import Partition
from stackbisect.search.robust import FEWEST_SAMPLES, Estimate, estimate
from stackbisect.search.step_posterior import StepPosterior
from stackbisect.search.testability import Testability

# The most pairs spent on one direct comparison, and how well it should pin the difference down.
_MOST_PAIRS = 40
_WANTED_MARGIN = 0.45

# A part of the change smaller than this is not pursued.
SMALLEST_SHARE = 0.2


@dataclass(frozen=True)
class Bench:
    """What all windows of one search share."""

    graph: CommitGraph
    ledger: Ledger
    partition: Partition
    testability: Testability
    pairs: Pairs
    doubt: float


@dataclass(frozen=True)
class Compare:
    """Measure these two, one straight after the other."""

    nodes: tuple[int, int]
    purpose: str


@dataclass(frozen=True)
class Flat:
    """The window's ends cannot be told apart. `proven`: they differ by next to nothing."""

    proven: bool = False


@dataclass(frozen=True)
class Split:
    """This node measures unlike either end, so there is change on both sides of it."""

    node: int


@dataclass(frozen=True)
class Pinned:
    """This node differs from each of its parents."""

    node: int
    confidence: float


@dataclass(frozen=True, eq=False)
class Unpinned:
    """The change is among the suspects: behind untestable `blockers`, or too thinly spread."""

    suspects: Mask
    blockers: Mask


Finding = Flat | Split | Pinned | Unpinned


class Window:
    """The commits that `high` reaches and `low` does not.

    First the two are compared. Then commits between them are paired with each in turn until the
    posterior settles. Last, the leader is paired with its parents, in samples that had no part in
    choosing it. A change smaller than `smallest` is not followed up.
    """

    def __init__(self, bench: Bench, low: int, high: int, smallest: float = 0.0) -> None:
        self._bench = bench
        self.low, self.high = low, high
        self._smallest = smallest
        self.suspects: Mask = bench.graph.ancestors(high) & ~bench.graph.ancestors(low)
        self._direction = 0.0
        self.posterior: StepPosterior | None = None

    def examine(self) -> Compare | Finding:
        if not self._direction and (unsettled := self._compare_ends()):
            return unsettled
        size = self.rise(self.low, self.high).mean
        if size <= 0:
            return Flat()
        self.posterior = posterior = self._weigh(size)
        if posterior.no_step >= 1 - self._bench.doubt:
            return Flat()
        if split := self._split(posterior, size):
            return split
        if posterior.groups[posterior.leader] < 1 - self._bench.doubt:
            return self._narrow(posterior)
        return self._confirm(posterior, size)

    def rise(self, low: int, high: int) -> Estimate:
        """The change from `low` to `high`, counted positive in this window's direction."""
        return self._bench.pairs.rise(low, high, self._direction)

    def too_thin(self) -> Unpinned:
        return Unpinned(self.suspects, blockers=np.zeros_like(self.suspects))

    def work_left(self) -> tuple[int, float, float]:
        """The suspects, builds and runs that remain."""
        graph, partition = self._bench.graph, self._bench.partition
        confirming = 2.0 * FEWEST_SAMPLES
        if self.posterior is None:
            suspects = int((self.suspects & graph.in_range).sum())
            bits = float(np.log2(max(suspects, 1)))
            return suspects, bits, 2 * (bits + confirming)
        groups = self.posterior.groups
        bits = outlook.bits_left(partition, groups)
        proof = outlook.bits_to_certainty(float(groups.max()), self._bench.doubt)
        pace = max(float(self.posterior.information(np.array([0.5]))[0]), 0.01)
        likeliest = outlook.likeliest_groups(groups, 1 - self._bench.doubt)
        return int(partition.sizes[likeliest].sum()), bits, (bits + proof) / pace + confirming

    def _compare_ends(self) -> Compare | Finding | None:
        rise = self._bench.pairs.rise(self.low, self.high)
        size, margin = abs(rise.mean), rise.margin(self._bench.doubt)
        spent = rise.count >= _MOST_PAIRS
        if size > margin and (spent or margin <= _WANTED_MARGIN * size):
            if size < self._smallest:
                return self.too_thin()
            self._direction = float(np.sign(rise.mean))
            return None
        negligible = size + margin <= self._smallest and size <= margin
        if negligible or spent:
            return Flat(proven=negligible)
        return self._directly(self.low, self.high, rise.count, "comparing the ends")

    def _weigh(self, size: float) -> StepPosterior:
        partition = self._bench.partition
        inside = self.suspects.copy()
        inside[self.low] = True
        nodes, rises = self._bench.pairs.within(inside)
        allowed = np.bincount(partition.group, self.suspects) * partition.prior > 0
        return StepPosterior(partition, allowed, nodes, rises * self._direction / size)

    def _split(self, posterior: StepPosterior, size: float) -> Split | None:
        """With a single step, nodes before it measure like `low` and those after it like `high`."""
        partition = self._bench.partition
        changed = np.zeros_like(self.suspects)
        changed[list(partition.column)] = partition.reaches[posterior.leader] > 0
        for reference, alike, sign in ((self.low, ~changed, 1), (self.high, changed, -1)):
            partners, rises = self._bench.pairs.from_reference(reference)
            chosen = (alike & self.suspects)[partners]
            gaps = sign * self._direction * rises[chosen]
            gap = estimate(gaps)
            if gap.mean >= SMALLEST_SHARE * size and gap.is_positive(self._bench.doubt):
                return Split(int(np.bincount(partners[chosen], gaps).argmax()))
        return None

    def _narrow(self, posterior: StepPosterior) -> Compare | Finding:
        bench = self._bench
        below = bench.graph.ancestor_sums(bench.partition.per_node(posterior.groups))
        chances: Floats = bench.testability.chances() * self.suspects
        scores = choice.worth(posterior.information(below), below, bench.ledger, chances)
        scores[self.high] = 0.0
        if nodes := choice.best_nodes(scores, below, 1):
            return self._against_an_end(nodes[0])
        count = self.rise(self.low, self.high).count
        return self._directly(self.low, self.high, count, "comparing the ends")

    def _confirm(self, posterior: StepPosterior, size: float) -> Compare | Finding:
        bench, testability = self._bench, self._bench.testability
        suspects = bench.partition.members(posterior.leader)
        if nodes := choice.dividers(bench.graph, suspects, bench.ledger, testability, 1):
            return self._against_an_end(nodes[0])
        node = int(suspects.argmax())
        involved = suspects.copy()
        if suspects.sum() == 1:
            involved[list(bench.graph.parents(node))] = True
        blockers = involved & testability.untestable
        if doubted := testability.second_chances(blockers):
            return self._against_an_end(doubted[0])
        if blockers.any() or suspects.sum() > 1:
            return Unpinned(suspects, blockers)
        confidence = min(float(posterior.groups[posterior.leader]), 1.0)
        return self._against_parents(node, size) or Pinned(node, confidence)

    def _against_parents(self, node: int, size: float) -> Compare | Unpinned | None:
        for parent in self._bench.graph.parents(node):
            step = self.rise(parent, node)
            spent = step.count >= _MOST_PAIRS
            precise = spent or step.margin(self._bench.doubt) <= _WANTED_MARGIN * size
            if precise and step.is_positive(self._bench.doubt):
                continue
            return (
                self.too_thin() if spent else self._directly(parent, node, step.count, "confirming")
            )
        return None

    def _against_an_end(self, node: int) -> Compare:
        count = self._bench.pairs.count_with(node)
        end = self.high if count % 2 else self.low
        return self._directly(node, end, count // 2, "narrowing the range")

    def _directly(self, one: int, other: int, turn: int, purpose: str) -> Compare:
        """The order alternates to cancel steady drift, but no build may come between the two."""
        built = self._bench.ledger.built
        swap = turn % 2 if built[one] == built[other] else built[one]
        return Compare((other, one) if swap else (one, other), purpose)
