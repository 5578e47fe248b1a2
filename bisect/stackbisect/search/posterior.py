"""Where the culprit is, given passes and failures whose rates are learnt along the way."""

from collections.abc import Sequence

import numpy as np

from stackbisect.search.arrays import Floats, binary_entropy
from stackbisect.search.evidence import Evidence
from stackbisect.search.graph import CommitGraph
from stackbisect.search.rates import RateGrid

_TINY = 1e-300


class Posterior:
    """The joint posterior over the culprit's group and the two failure rates.

    `groups` holds each group's probability and `no_culprit` the rest. `exact_group` is the group
    that explains every answer with no flakiness at all, if there is one.
    """

    def __init__(self, evidence: Evidence, grid: RateGrid, ignored: Sequence[int] = ()) -> None:
        self._partition = partition = evidence.partition
        self._grid = grid
        self.ignored = ignored
        tested = list(partition.column)
        counts = np.array([evidence.fails[tested], evidence.passes[tested]]).T
        counts[[partition.column[node] for node in ignored]] = 0
        totals = counts.sum(axis=0)
        after = partition.reaches @ counts
        log_likelihood = np.hstack([after, totals - after]) @ grid.log_terms
        log_likelihood[partition.prior == 0] = -np.inf
        log_flat = totals[0] * np.log(grid.flat) + totals[1] * np.log1p(-grid.flat)

        peak = max(log_likelihood.max(), log_flat.max())
        joint = np.exp(log_likelihood - peak) * grid.prior * partition.prior[:, None]
        flat = np.exp(log_flat - peak) * grid.flat_prior
        total = joint.sum() + flat.sum()
        self._joint: Floats = joint / total
        self._flat: Floats = flat / total
        self.groups: Floats = self._joint.sum(axis=1)
        self.no_culprit = float(self._flat.sum())

        # The grid's first pair is the deterministic one, where a single miss costs about 20.
        exact = int(log_likelihood[:, 0].argmax())
        self.exact_group = exact if log_likelihood[exact, 0] > -1 else None
        self.leader = int(self.groups.argmax()) if self.exact_group is None else exact

    def information(self, graph: CommitGraph) -> Floats:
        """For each node, the bits that one run is expected to tell about the culprit.

        That is the entropy of the run's result, less the entropy left once the culprit is known.
        Both change with the node only through sums over its ancestors.
        """
        mass = np.maximum(self.groups, _TINY)
        before = self._joint @ self._grid.before / mass
        after = self._joint @ self._grid.after / mass
        flat = self._flat @ self._grid.flat / max(self.no_culprit, _TINY)
        noise = binary_entropy(np.concatenate([before, after, [flat]]))
        noise_before, noise_after = noise[: len(mass)], noise[len(mass) : -1]

        def over_ancestors(per_group: Floats) -> Floats:
            return graph.ancestor_sums(self._partition.per_node(mass * per_group))

        failing = over_ancestors(after - before) + (mass @ before + self.no_culprit * flat)
        left = over_ancestors(noise_after - noise_before)
        left += mass @ noise_before + self.no_culprit * noise[-1]
        return np.maximum(binary_entropy(failing) - left, 1e-12)

    def bits_per_run(self) -> float:
        """What a run that halves the suspects tells, at the expected failure rates."""
        weights = self._joint.sum(axis=0) / max(float(self.groups.sum()), _TINY)
        before, after = weights @ self._grid.before, weights @ self._grid.after
        noise = binary_entropy(np.array([(before + after) / 2, before, after]))
        return max(float(noise[0] - noise[1:].mean()), 0.01)
