"""Array types, and the entropy that the search measures information with."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Mask = NDArray[np.bool_]

_NEARLY_ZERO = 1e-15


def binary_entropy(chance: Floats) -> Floats:
    """The bits learnt from an event that has this chance."""
    yes = np.minimum(np.maximum(chance, _NEARLY_ZERO), 1 - _NEARLY_ZERO)
    no = 1 - yes
    bits: Floats = -(yes * np.log2(yes) + no * np.log2(no))
    return bits
