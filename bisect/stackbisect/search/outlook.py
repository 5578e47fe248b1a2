"""How much of a search is left, and which commits are still in question."""

import math

import numpy as np

from stackbisect.search.arrays import Floats
from stackbisect.search.graph import CommitGraph
from stackbisect.search.partition import Partition


def likeliest_groups(groups: Floats, share: float) -> list[int]:
    """The fewest groups that hold this share of the probability, likeliest first."""
    order = np.argsort(-groups, kind="stable")
    running = np.cumsum(groups[order])
    chosen: list[int] = order[: np.searchsorted(running, share * running[-1]) + 1].tolist()
    return chosen


def likeliest_commits(
    graph: CommitGraph, partition: Partition, groups: Floats, share: float
) -> tuple[str, ...]:
    """The commits in those groups, likeliest first."""
    chosen = np.isin(partition.group, likeliest_groups(groups, share)) & graph.in_range
    nodes = np.flatnonzero(chosen)
    return graph.names(nodes[np.argsort(-partition.per_node(groups)[nodes], kind="stable")])


def bits_left(partition: Partition, groups: Floats) -> float:
    """The entropy of the culprit, taking each group's members as equally likely."""
    shares = np.maximum(groups / max(float(groups.sum()), 1e-300), 1e-300)
    return round(abs(float(shares @ np.log2(np.maximum(partition.sizes, 1) / shares))), 2)


def bits_to_certainty(chance: float, doubt: float) -> float:
    """The evidence that would take a chance, once it is even, up to `1 - doubt`."""
    return max(0.0, math.log2(max(min(1 - chance, 0.5), doubt) / doubt))
