"""Chooses the next commits to test, by the information that they give per second."""

import numpy as np

from stackbisect.search.graph import CommitGraph, Floats, Mask, binary_entropy
from stackbisect.search.testability import ISLAND_CHANCE, Testability
from stackbisect.search.trial_history import TrialHistory

# A broken stretch is tried commit by commit up to this length; beyond it, only its edges are found.
_MOST_UNTESTABLE_TRIES = 128

# A spare job stays idle if its commit would score less than this share of the best one.
_NOT_WORTH_A_JOB = 0.01
_TIE_BREAK = 1e-3

_TRUST_IN_HINTS = 0.9
_TRIALS_TO_LOSE_ON_HINTS = 2


def worth(bits: Floats, below: Floats, trial_history: TrialHistory, chances: Floats) -> Floats:
    """Returns each node's score, in bits per unit of time.

    `below` is the chance that the culprit is among a node's ancestors. A build serves all later
    runs of its commit, so it is charged against everything that the commit can tell, and not
    against its first run alone.
    """
    obtainable = np.maximum(binary_entropy(below), bits)
    building = trial_history.runs_per_build * ~trial_history.built
    scores: Floats = chances / (1 / bits + building / obtainable)
    return scores


def best_nodes(scores: Floats, below: Floats, count: int) -> list[int]:
    """Returns up to `count` high-scoring nodes that divide the suspects at different points."""
    nodes: list[int] = []
    floor = max(float(scores.max()) * _NOT_WORTH_A_JOB, 0.0)
    while len(nodes) < count and scores[node := int(scores.argmax())] > floor:
        nodes.append(node)
        if len(nodes) < count:
            scores = scores * np.clip(np.abs(below - below[node]) * (count + 1), 0.1, 1.0) ** 2
            scores[node] = 0.0
    return nodes


def dividers(
    graph: CommitGraph,
    suspects: Mask,
    trial_history: TrialHistory,
    testability: Testability,
    count: int,
    edges_only: bool = False,
) -> list[int]:
    """Returns the best nodes to divide the suspects with, or none if no testable node does.

    With `edges_only`, none is taken from inside a stretch of untestable nodes.
    """
    size = int(suspects.sum())
    if size < 2:
        return []
    reached = graph.ancestor_sums(suspects.astype(np.float64))
    chances = testability.chances() * ((reached > 0.5) & (reached < size - 0.5))
    if edges_only or (testability.untestable & suspects).sum() >= _MOST_UNTESTABLE_TRIES:
        chances = chances * (chances >= ISLAND_CHANCE)
    weights = graph.prior * suspects
    below = graph.ancestor_sums(weights / weights.sum())
    affordable = np.maximum(reached, size - reached) < _most_suspects(graph, trial_history) + 0.5
    nodes = _by_hints(graph, suspects, trial_history, chances * affordable)
    chances[nodes] = 0.0
    count -= len(nodes)
    for slot in range(count):
        if not chances.any():
            break
        # Of `count + 1` equal parts, each node is to halve two that lie side by side.
        share = (below * (count + 1) - slot) / 2
        bits = binary_entropy(share) + _TIE_BREAK * binary_entropy(below)
        nodes.append(int(worth(bits, share, trial_history, chances).argmax()))
        chances[nodes[-1]] = 0.0
    return nodes


def _most_suspects(graph: CommitGraph, trial_history: TrialHistory) -> float:
    """Returns how many suspects the next trial may leave, however it ends.

    Halving them from there on then takes at most two trials more than it would have from the start.
    """
    halvings = int(graph.in_range.sum()).bit_length() - 1
    tried = len(trial_history.trials.keys() - {graph.old, graph.new, *graph.merge_bases})
    return 2.0 ** (halvings + _TRIALS_TO_LOSE_ON_HINTS - tried - 1)


def _by_hints(
    graph: CommitGraph, suspects: Mask, trial_history: TrialHistory, chances: Floats
) -> list[int]:
    """Returns the node that best divides the suspects if the hints are right, if there is one."""
    hinted = suspects & graph.hinted
    if not (hinted.any() and chances.any()):
        return []
    weights = _TRUST_IN_HINTS * hinted / hinted.sum()
    below = graph.ancestor_sums(weights + (1 - _TRUST_IN_HINTS) * suspects / suspects.sum())
    return [int(worth(binary_entropy(below), below, trial_history, chances).argmax())]
