"""The commit graph: ancestors, sub-ranges, and groups of commits that trials cannot yet tell apart.

Commits are numbered so that a sum over every commit's ancestors takes linear time.
"""

import math
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from stackbisect.search.model import History

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Mask = NDArray[np.bool_]

_NEARLY_ZERO = 1e-15


def binary_entropy(chance: Floats) -> Floats:
    """Returns the bits learnt from an event that has this chance."""
    yes = np.minimum(np.maximum(chance, _NEARLY_ZERO), 1 - _NEARLY_ZERO)
    no = 1 - yes
    bits: Floats = -(yes * np.log2(yes) + no * np.log2(no))
    return bits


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
        self.hinted: Mask = np.array([commit in history.hinted for commit in self.commits])
        self._history = history
        self.prior = self._prior(history.suspects)
        self._index_ancestors(links)

    def parents(self, node: int) -> tuple[int, ...]:
        parents = self._history.parents.get(self.commits[node], ())
        return tuple(self.node[parent] for parent in dict.fromkeys(parents))

    def names(self, nodes: Iterable[int]) -> tuple[str, ...]:
        return tuple(self.commits[node] for node in nodes)

    def ancestors(self, node: int) -> Mask:
        """Returns a mask of the node and all its ancestors."""
        strand = self._strand[node]
        mask = np.zeros(self.size, dtype=np.bool_)
        mask[self._strand_start[strand] : node + 1] = True
        for start, stop in self._spans[self._first_span[strand] : self._first_span[strand + 1]]:
            mask[start:stop] = True
        return mask

    def ancestor_sums(self, weights: Floats) -> Floats:
        """Returns, for each node, the total weight of `ancestors(node)`."""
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
    """Returns each commit's parents.

    A merge base that a first-parent history left out becomes a parent of the oldest commit.
    """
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


Asked = TypeVar("Asked")
Told = TypeVar("Told")


def descendants(history: History, *commits: str) -> set[str]:
    """Returns the commits and all their descendants in the range."""
    found = set(commits)
    for child in reversed(list(history.parents)):
        if not found.isdisjoint(history.parents[child]):
            found.add(child)
    return found


def after(history: History, commit: str) -> History:
    """Returns the range with `commit` as its old end."""
    below = {commit}
    for child, parents in history.parents.items():
        if child in below:
            below.update(parents)
    parents_of = {child: it for child, it in history.parents.items() if child not in below}
    return replace(history, old=commit, parents=parents_of, merge_bases=())


def without_branch(history: History, fork: str) -> History:
    """Returns the range with one side branch folded into its merge commit.

    The branch starts at `fork`, which lies below the old end.
    """
    branch = descendants(history, fork) - descendants(history, history.old, *history.merge_bases)
    kept = {
        child: [parent for parent in parents if parent not in branch]
        for child, parents in history.parents.items()
        if child not in branch
    }
    return replace(history, parents=kept)


def path(history: History, start: str) -> list[str]:
    """Returns one line of commits from `start` to the new end, by first parents where it can."""
    later, line = descendants(history, start), [history.new]
    while line[-1] != start:
        line.append(next(parent for parent in history.parents[line[-1]] if parent in later))
    return line[::-1]


def halve(
    line: Sequence[str], is_changed: Callable[[str], Generator[Asked, Told, bool | None]]
) -> Generator[Asked, Told, tuple[int, int]]:
    """Bisects a line of commits, and returns the indices of an unchanged and a later changed one.

    The two are as close together as can be tested. The line's first commit is taken to be
    unchanged, and its last to be changed.
    """
    low, high = 0, len(line) - 1
    while high - low > 1:
        middle = (low + high) // 2
        # Step aside from revisions that cannot be tested, by growing steps.
        nearby = (middle + step for step in (0, 1, -1, 2, -2, 4, -4, 8, -8))
        for place in [it for it in nearby if low < it < high]:
            changed = yield from is_changed(line[place])
            if changed is not None:
                low, high = (low, place) if changed else (place, high)
                break
        else:
            break
    return low, high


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
        """Divides each group's amount among its members, in proportion to their priors."""
        return per_group[self.group] * self._share

    def _regroup(self, group: Ints) -> None:
        self.group = group
        self.prior: Floats = np.bincount(group, self._prior).astype(np.float64)
        self.sizes: Ints = np.bincount(group[self._prior > 0], minlength=len(self.prior))
        self._share: Floats = self._prior / np.where(self.prior > 0, self.prior, 1.0)[group]


def likeliest_groups(groups: Floats, share: float) -> list[int]:
    """Returns the fewest groups that hold this share of the probability, likeliest first."""
    order = np.argsort(-groups, kind="stable")
    running = np.cumsum(groups[order])
    chosen: list[int] = order[: np.searchsorted(running, share * running[-1]) + 1].tolist()
    return chosen


def likeliest_commits(
    graph: CommitGraph, partition: Partition, groups: Floats, share: float
) -> tuple[str, ...]:
    """Returns the commits of `likeliest_groups`, likeliest first."""
    chosen = np.isin(partition.group, likeliest_groups(groups, share)) & graph.in_range
    nodes = np.flatnonzero(chosen)
    return graph.names(nodes[np.argsort(-partition.per_node(groups)[nodes], kind="stable")])


def bits_left(partition: Partition, groups: Floats) -> float:
    """Returns the entropy of the culprit, taking each group's members as equally likely."""
    shares = np.maximum(groups / max(float(groups.sum()), 1e-300), 1e-300)
    return round(abs(float(shares @ np.log2(np.maximum(partition.sizes, 1) / shares))), 2)


def bits_to_certainty(chance: float, doubt: float) -> float:
    """Returns the bits of evidence needed to raise a chance to `1 - doubt`.

    A chance below one half counts as one half.
    """
    return max(0.0, math.log2(max(min(1 - chance, 0.5), doubt) / doubt))
