"""A mean and its interval that a few wild samples cannot move."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from stackbisect.search.arrays import Floats

FEWEST_SAMPLES = 5
_TRIMMED_SHARE = 0.15


@dataclass(frozen=True)
class Estimate:
    """A trimmed mean of `count` samples. With too few to judge by, `error` is infinite."""

    mean: float
    error: float
    count: int

    def margin(self, doubt: float) -> float:
        """Half the width of the interval that misses the true mean with this chance."""
        if math.isinf(self.error):
            return math.inf
        kept = self.count - 2 * int(self.count * _TRIMMED_SHARE)
        return self.error * student_quantile(1 - doubt / 2, kept - 1)

    def is_positive(self, doubt: float) -> bool:
        return self.mean > self.margin(doubt)


def estimate(samples: Floats) -> Estimate:
    """The trimmed mean, with the standard error that follows from the winsorised variance."""
    count = len(samples)
    if count < FEWEST_SAMPLES:
        return Estimate(float(np.median(samples)) if count else 0.0, math.inf, count)
    cut = int(count * _TRIMMED_SHARE)
    kept = np.sort(samples)[cut : count - cut]
    winsorised = np.minimum(np.maximum(samples, kept[0]), kept[-1])
    deviations = winsorised - winsorised.sum() / count
    error = math.sqrt(deviations @ deviations / (len(kept) * (len(kept) - 1)))
    return Estimate(float(kept.sum()) / len(kept), error, count)


def student_quantile(chance: float, freedom: int) -> float:
    """Student's t quantile, by its series in 1/freedom; good to about 1% from 4 degrees up."""
    z = NormalDist().inv_cdf(chance)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return sum(term / freedom**power for power, term in enumerate(terms))
