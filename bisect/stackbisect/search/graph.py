"""The commit graph, numbered so that a sum over every commit's ancestors takes linear time."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import numpy as np

from stackbisect.search.arrays import Floats, Ints, Mask
from stackbisect.search.model import History

Span = tuple[int, int]

# Shares of the prior, against 1 for the commits that are searched first.
_UNSUSPECTED_SHARE = 0.05
_OUTSIDE_SHARE = 0.001
_MERGE_BASE_SHARE = 0.02


class CommitGraph:
    """Commits as numbered nodes, parents before children, with the old end as node 0.

    Parents outside the range are nodes too, with a small prior: the change may predate them.

    The numbering is depth-first, first parents first, so a node's ancestors form a few spans of
    consecutive numbers. A strand of single-parent nodes shares the spans that lie below it.
    """

    def __init__(self, history: History) -> None:
        links = _links(history)
        self.commits = _parents_first(history, links)
        self.node = {commit: node for node, commit in enumerate(self.commits)}
        self.size = len(self.commits)
        self.old = self.node[history.old]
        self.new = self.node[history.new]
        self.merge_bases = tuple(self.node[c] for c in history.merge_bases if c != history.old)
        self.in_range: Mask = np.array([commit in history.parents for commit in self.commits])
        self._history = history
        self.prior = self._prior(history.suspects)
        self._index_ancestors(links)

    def parents(self, node: int) -> tuple[int, ...]:
        parents = self._history.parents.get(self.commits[node], ())
        return tuple(self.node[parent] for parent in dict.fromkeys(parents))

    def names(self, nodes: Iterable[int]) -> tuple[str, ...]:
        return tuple(self.commits[node] for node in nodes)

    def ancestors(self, node: int) -> Mask:
        """The node and everything that it reaches."""
        strand = self._strand[node]
        mask = np.zeros(self.size, dtype=np.bool_)
        mask[self._strand_start[strand] : node + 1] = True
        for start, stop in self._spans[self._first_span[strand] : self._first_span[strand + 1]]:
            mask[start:stop] = True
        return mask

    def ancestor_sums(self, weights: Floats) -> Floats:
        """For each node, the total weight of `ancestors(node)`."""
        running = np.zeros(self.size + 1)
        np.cumsum(weights, out=running[1:])
        if len(self._strand_start) == 1:
            return running[1:]
        in_spans = running[self._spans[:, 1]] - running[self._spans[:, 0]]
        below = np.bincount(self._span_strand, in_spans, len(self._strand_start))
        sums: Floats = (below - running[self._strand_start])[self._strand] + running[1:]
        return sums

    def _prior(self, suspects: frozenset[str] | None) -> Floats:
        favoured = self.in_range
        if suspects:
            favoured = favoured & np.array([commit in suspects for commit in self.commits])
        outside = ~self.in_range
        outside[self.old] = False
        prior = np.zeros(self.size)
        others = self.in_range & ~favoured
        prior[favoured] = 1 / max(1, int(favoured.sum()))
        prior[others] = (_UNSUSPECTED_SHARE if favoured.any() else 1) / max(1, int(others.sum()))
        prior[outside] = _OUTSIDE_SHARE / self.size
        prior[list(self.merge_bases)] = _MERGE_BASE_SHARE
        return prior / (prior.sum() or 1.0)

    def _index_ancestors(self, links: Mapping[str, Sequence[str]]) -> None:
        strand_of: list[int] = []
        starts: list[int] = []
        below: list[list[Span]] = []
        for node, commit in enumerate(self.commits):
            parents = [self.node[parent] for parent in links.get(commit, ())]
            if parents != [node - 1]:
                spans = [(starts[strand_of[parent]], parent + 1) for parent in parents]
                for parent in parents:
                    spans += below[strand_of[parent]]
                starts.append(node)
                below.append(_coalesce(spans))
            strand_of.append(len(starts) - 1)
        counts = [len(spans) for spans in below]
        bounds = chain.from_iterable(chain.from_iterable(below))
        self._strand: Ints = np.array(strand_of)
        self._strand_start: Ints = np.array(starts)
        self._spans: Ints = np.fromiter(bounds, np.intp, 2 * sum(counts)).reshape(-1, 2)
        self._span_strand: Ints = np.repeat(np.arange(len(starts)), counts)
        self._first_span: Ints = np.cumsum([0, *counts])


def _links(history: History) -> Mapping[str, Sequence[str]]:
    """Parents, with any merge base that a first-parent history left out put below the oldest."""
    if not history.merge_bases or not history.parents:
        return history.parents
    linked = set(chain.from_iterable(history.parents.values()))
    loose = [base for base in history.merge_bases if base not in linked]
    oldest = list(history.parents)[-1]
    return {**history.parents, oldest: [*history.parents[oldest], *loose]}


def _parents_first(history: History, links: Mapping[str, Sequence[str]]) -> list[str]:
    order = [history.old]
    seen = {history.old}
    stack = [(commit, False) for commit in (*history.merge_bases, history.new)]
    while stack:
        commit, parents_done = stack.pop()
        if parents_done:
            order.append(commit)
        elif commit not in seen:
            seen.add(commit)
            stack.append((commit, True))
            stack.extend((parent, False) for parent in reversed(links.get(commit, ())))
    return order


def _coalesce(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    reach = -1
    for span in sorted(spans):
        if span[0] > reach:
            merged.append(span)
            reach = span[1]
        elif span[1] > reach:
            reach = span[1]
            merged[-1] = (merged[-1][0], reach)
    return merged
