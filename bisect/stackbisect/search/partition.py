"""Groups of possible culprits that the commits tested so far cannot tell apart."""

import numpy as np

from stackbisect.search.arrays import Floats, Ints, Mask
from stackbisect.search.graph import CommitGraph


class Partition:
    """Nodes grouped by which tested nodes descend from them.

    All members of a group explain the trials equally well, so a likelihood is computed once a
    group. There are about as many groups as tested nodes, however long the history is.

    `reaches[g, column[t]]` is 1 when tested node `t` has the change if the culprit is in group `g`.
    """

    def __init__(self, graph: CommitGraph) -> None:
        self._graph = graph
        self._prior = graph.prior
        self.clear()

    def clear(self) -> None:
        self.column: dict[int, int] = {}
        self.reaches: Floats = np.zeros((1, 0))
        self._regroup(np.zeros(self._graph.size, dtype=np.intp))

    def add(self, node: int) -> None:
        if node in self.column:
            return
        self.column[node] = len(self.column)
        halves = 2 * self.group + self._graph.ancestors(node)
        occupied = np.bincount(halves) > 0
        kept = np.flatnonzero(occupied)
        self.reaches = np.column_stack([self.reaches[kept // 2], kept % 2])
        self._regroup((np.cumsum(occupied) - 1)[halves])

    def members(self, group: int) -> Mask:
        members: Mask = (self.group == group) & (self._prior > 0)
        return members

    def per_node(self, per_group: Floats) -> Floats:
        """Share out each group's amount among its members, by their priors."""
        return per_group[self.group] * self._share

    def _regroup(self, group: Ints) -> None:
        self.group = group
        self.prior: Floats = np.bincount(group, self._prior).astype(np.float64)
        self.sizes: Ints = np.bincount(group[self._prior > 0], minlength=len(self.prior))
        self._share: Floats = self._prior / np.where(self.prior > 0, self.prior, 1.0)[group]
