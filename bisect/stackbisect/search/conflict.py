"""Steady answers that no single culprit explains: a bug that was reverted, or two bugs at once."""

from dataclasses import dataclass

import numpy as np

from stackbisect.search.arrays import Ints, Mask
from stackbisect.search.evidence import Evidence
from stackbisect.search.graph import CommitGraph

_RUNS_TO_RULE_OUT_FLAKINESS = 4


@dataclass(frozen=True)
class Conflict:
    """Without `strays`, one culprit fits. `unproven` nodes need more runs before that is safe."""

    strays: tuple[int, ...] = ()
    unproven: tuple[int, ...] = ()


def find_conflict(graph: CommitGraph, evidence: Evidence) -> Conflict:
    """Follow the change that reaches the new end, and set aside the nodes it does not explain.

    There is nothing to set aside once any commit has disagreed with itself: the test is flaky.
    """
    partition = evidence.partition
    like_new = evidence.fails if evidence.failing_end == graph.new else evidence.passes
    if (evidence.fails * evidence.passes).any() or like_new[graph.old] or not like_new[graph.new]:
        return Conflict()
    nodes = np.array(list(partition.column))
    changed = like_new[nodes] > 0
    # descends[i, j]: tested node j is, or descends from, tested node i.
    descends = partition.reaches[partition.group[nodes]] > 0
    anchor = _earliest_lasting(graph, nodes, changed, descends)
    strays = changed != descends[anchor]
    involved = strays | (descends[changed].any(axis=0) & ~changed)
    involved[anchor] = True
    thin = evidence.fails[nodes] + evidence.passes[nodes] < _RUNS_TO_RULE_OUT_FLAKINESS
    unproven = involved & thin & evidence.testability.open[nodes]
    return Conflict(tuple(nodes[strays].tolist()), tuple(nodes[unproven].tolist()))


def _earliest_lasting(graph: CommitGraph, nodes: Ints, changed: Mask, descends: Mask) -> int:
    """Walk down from the new end through changed nodes, passing over those undone since.

    A parent is never passed over: whatever undid its change did so on another branch.
    """
    anchor = int((nodes == graph.new).argmax())
    unchanged = ~changed
    while True:
        lasting = ~descends[:, unchanged].any(axis=1) | np.isin(nodes, graph.parents(nodes[anchor]))
        earlier = np.flatnonzero(changed & lasting & descends[:, anchor] & (nodes < nodes[anchor]))
        if not len(earlier):
            return anchor
        anchor = int(earlier[nodes[earlier].argmin()])
        unchanged &= ~descends[anchor]
