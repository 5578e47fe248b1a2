"""Turns a check's metric into a cost, which is higher where a node is slower."""

import sys

from stackbisect.model.observation import Observation, Verdict
from stackbisect.search.quantities import Better, better


def cost_of(check: str, seen: Observation, way: Better | None = None) -> float | None:
    """Returns the cost of a pass, or None if it has no metric or none of known direction.

    `way` says which is better where the metric's unit does not.
    """
    if seen.verdict is not Verdict.PASS or seen.metric is None:
        return None
    if check.startswith("speed/"):  # The suite's: a latency, or a bandwidth that is named as one.
        way = Better.HIGHER if check.endswith("bw") else Better.LOWER
    way = better(seen.unit) or way
    if way is Better.HIGHER:
        return 1 / seen.metric if seen.metric > 0 else sys.float_info.max
    return seen.metric if way else None
