"""Where a metric steps up, given differences whose size and noise are learnt along the way."""

from statistics import NormalDist

import numpy as np

from stackbisect.search.arrays import Floats, Ints, Mask, binary_entropy
from stackbisect.search.partition import Partition

# Sizes of the step and of the noise, as multiples of the change measured between the ends. The
# floor on the noise keeps small real differences between commits from counting as evidence.
_STEPS, _NOISES = (
    grid.ravel() for grid in np.meshgrid(np.linspace(0.55, 1.45, 7), np.geomspace(0.08, 3.0, 9))
)

# Student's t with few degrees of freedom: one wild sample proves little.
_FREEDOM = 5
_NO_STEP_PRIOR = 0.05


class StepPosterior:
    """The posterior over the groups in `allowed`, from pairs of nodes and their scaled rises."""

    def __init__(self, partition: Partition, allowed: Mask, nodes: Ints, rises: Floats) -> None:
        reaches = partition.reaches[allowed]
        first, second = ([partition.column[node] for node in side] for side in nodes.T.tolist())
        expected = reaches[:, second] - reaches[:, first]
        level = _log_density(rises, 0.0)
        log_flat = level.sum(axis=0)
        log_likelihood = (
            log_flat
            + (expected > 0) @ (_log_density(rises, _STEPS) - level)
            + (expected < 0) @ (_log_density(rises, -_STEPS) - level)
        )
        peak = max(log_likelihood.max(), log_flat.max())
        prior = partition.prior[allowed] / partition.prior[allowed].sum()
        joint = np.exp(log_likelihood - peak) * prior[:, None]
        flat = np.exp(log_flat - peak) * _NO_STEP_PRIOR
        total = joint.sum() + flat.sum()

        self.groups: Floats = np.zeros(len(allowed))
        self.groups[allowed] = joint.sum(axis=1) / total
        self.no_step = float(flat.sum() / total)
        self.leader = int(self.groups.argmax())
        clarity = float((joint.sum(axis=0) + flat) @ (_STEPS / _NOISES) / total)
        self._misreading = NormalDist().cdf(-clarity / 2)

    def information(self, below: Floats) -> Floats:
        """Roughly the bits a run tells, at nodes that have the step with the chances `below`."""
        wrong = self._misreading
        bits = binary_entropy(wrong + below * (1 - 2 * wrong)) - binary_entropy(np.array([wrong]))
        per_run: Floats = np.maximum(bits / 2, 1e-12)
        return per_run


def _log_density(rises: Floats, centre: Floats | float) -> Floats:
    misses = (rises[:, None] - centre) / _NOISES
    density: Floats = -(_FREEDOM + 1) / 2 * np.log(1 + misses * misses / _FREEDOM) - np.log(_NOISES)
    return density
