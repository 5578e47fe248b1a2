"""The search for the commits at which a measured value changes."""

import math
from dataclasses import replace

import numpy as np

from stackbisect.search import conclusions, outlook
from stackbisect.search.arrays import Mask
from stackbisect.search.graph import CommitGraph
from stackbisect.search.ledger import Ledger
from stackbisect.search.metric_window import (
    SMALLEST_SHARE,
    Bench,
    Compare,
    Finding,
    Flat,
    Pinned,
    Split,
    Unpinned,
    Window,
)
from stackbisect.search.model import Conclusion, Culprit, Options, Outcome, Status, Step, Trial
from stackbisect.search.pairs import Pairs
from stackbisect.search.partition import Partition
from stackbisect.search.robust import Estimate
from stackbisect.search.testability import Testability

# Intervals are looked at after every pair, so each look gets only part of the allowed doubt.
_DOUBT_SHARE = 0.5

# A change that needs more splits than this is gradual, and no commit is to blame for much of it.
_MOST_SPLITS = 3


class MetricSearch:
    """Works through windows, starting with the whole range. One with several steps is split.

    The next comparison is settled as each trial arrives, so replaying the trials restores it.
    """

    def __init__(self, graph: CommitGraph, ledger: Ledger, options: Options) -> None:
        self._graph = graph
        self._options = options
        self._pairs = Pairs()
        self._bench = Bench(
            graph=graph,
            ledger=ledger,
            partition=Partition(graph),
            testability=Testability(graph.size),
            pairs=self._pairs,
            doubt=(1 - options.confidence) * _DOUBT_SHARE,
        )
        self._windows = [Window(self._bench, graph.old, graph.new)]
        self._pinned: list[Pinned] = []
        self._unpinned: list[Unpinned] = []
        self._cleared: Mask = np.zeros(graph.size, dtype=np.bool_)
        self._splits = 0
        self._next = self._advance()
        self.answers = 0
        self.patience = 60 * (math.log2(graph.size) + 8)

    def update(self, node: int) -> None:
        trials = self._bench.ledger.at(node)
        values = [_measured(trial) for trial in trials]
        self._bench.testability.update(node, trials, [value is not None for value in values])
        if values[-1] is not None:
            self.answers += 1
            for paired in self._pairs.add(node, values[-1]):
                self._bench.partition.add(paired)
        if values[-1] is None or self._pairs.waiting is None:
            self._next = self._advance()
        if self._next is None or self._pairs.waiting not in self._next.nodes:
            # A stray measurement would put every later pair out of step.
            self._pairs.waiting = None

    def decide(self) -> Step | Conclusion:
        if self._next is None:
            return self._conclude()
        testability, ledger = self._bench.testability, self._bench.ledger
        nodes = [node for node in self._next.nodes if node != self._pairs.waiting]
        for node in nodes:
            if testability.open[node] or node in testability.doubted:
                continue
            if node in (self._graph.old, self._graph.new):
                return conclusions.untestable_end(self._graph, node, ledger.at(node)[-1])
            return self.give_up(f"{self._graph.commits[node]} can no longer be measured")
        nodes = nodes[: self._options.jobs]
        suspects, builds, runs = self._windows[-1].work_left()
        return Step(
            commits=self._graph.names(nodes),
            purpose=self._next.purpose,
            suspects_left=min(suspects, int(self._graph.in_range.sum())),
            builds_left=max(builds, float((~ledger.built[nodes]).sum())),
            runs_left=runs + sum(window.work_left()[2] for window in self._windows[:-1]),
        )

    def give_up(self, why: str) -> Conclusion:
        graph = self._graph
        candidates = list(graph.names(pinned.node for pinned in self._pinned))
        for window in reversed(self._windows):
            if window.posterior is None:
                candidates += graph.names(np.flatnonzero(window.suspects & graph.in_range))
            else:
                candidates += outlook.likeliest_commits(
                    graph, self._bench.partition, window.posterior.groups, self._options.confidence
                )
        for part in self._unpinned:
            candidates += graph.names(np.flatnonzero(part.suspects & graph.in_range))
        conclusion = conclusions.given_up(why, tuple(dict.fromkeys(candidates)))
        return self._with_change(conclusion, spread=self._splits > 0)

    def _advance(self) -> Compare | None:
        while self._windows:
            finding = self._windows[-1].examine()
            if isinstance(finding, Compare):
                return finding
            self._follow_up(self._windows.pop(), finding)
        return None

    def _follow_up(self, window: Window, finding: Finding) -> None:
        match finding:
            case Split() if self._splits == _MOST_SPLITS:
                self._unpinned.append(window.too_thin())
            case Split(node):
                self._splits += 1
                self._open((window.low, node), (node, window.high))
            case Flat(proven=True):
                self._cleared |= window.suspects
            case Unpinned():
                self._unpinned.append(finding)
            case Pinned(node):
                if all(node != pinned.node for pinned in self._pinned):
                    self._pinned.append(finding)
                for parent in self._graph.parents(node)[:1]:
                    if self._leaves_some(parent, node, window.low, window.high):
                        self._open((window.low, parent), (node, window.high))

    def _open(self, *ends: tuple[int, int]) -> None:
        whole = self._pairs.rise(self._graph.old, self._graph.new)
        # A part that is lost in the noise of one pair would take hundreds of runs to locate.
        noise = min(whole.error * math.sqrt(whole.count), 2 * SMALLEST_SHARE * abs(whole.mean))
        smallest = max(SMALLEST_SHARE * abs(whole.mean), noise)
        windows = (Window(self._bench, low, high, smallest) for low, high in reversed(ends))
        self._windows += [window for window in windows if window.suspects.any()]

    def _leaves_some(self, parent: int, node: int, low: int, high: int) -> bool:
        """Whether the node's own step is clearly not the change from `low` to `high`."""
        step, whole = self._pairs.rise(parent, node), self._pairs.rise(low, high)
        missing = abs(whole.mean - step.mean)
        margin = math.hypot(step.margin(self._bench.doubt), whole.margin(self._bench.doubt))
        return missing > max(margin, SMALLEST_SHARE * abs(whole.mean))

    def _conclude(self) -> Conclusion:
        graph = self._graph
        lasting = self._lasting()
        if culprits := [pinned for pinned in lasting if graph.in_range[pinned.node]]:
            return self._found(culprits)
        if lasting:
            node = lasting[0].node
            conclusion = conclusions.predates_range(graph, node, "measures like the new end")
        elif len(self._unpinned) == 1 and (part := self._unpinned[0]).blockers.any():
            conclusion = conclusions.hidden(graph, self._bench.ledger, part.suspects, part.blockers)
        elif self._unpinned or self._splits or self._pinned:
            return self._gradual()
        else:
            conclusion = Conclusion(
                Outcome.NOT_REPRODUCED,
                "The ends cannot be told apart: the metric changes by "
                f"{self._pairs.describe(graph.old, graph.new)} between them.",
            )
        return self._with_change(conclusion, spread=False)

    def _lasting(self) -> list[Pinned]:
        """The steps that go the way of the whole change and were not undone by a later one."""
        graph, doubt = self._graph, self._bench.doubt
        direction = math.copysign(1, self._pairs.rise(graph.old, graph.new).mean)
        kept: list[tuple[Pinned, Estimate]] = []
        for pinned in sorted(self._pinned, key=lambda pinned: pinned.node):
            step = self._pairs.rise(self._parent(pinned.node), pinned.node, direction)
            if step.mean > 0:
                kept.append((pinned, step))
            elif kept:
                nearest = min(kept, key=lambda each: abs(each[1].mean + step.mean))
                margin = math.hypot(step.margin(doubt), nearest[1].margin(doubt))
                if abs(nearest[1].mean + step.mean) <= max(margin, -SMALLEST_SHARE * step.mean):
                    kept.remove(nearest)
        return [pinned for pinned, _ in kept]

    def _parent(self, node: int) -> int:
        return (self._graph.parents(node) or (self._graph.old,))[0]

    def _found(self, pinned: list[Pinned]) -> Conclusion:
        graph = self._graph
        steps = [self._parent(p.node) for p in pinned]
        spread = len(pinned) + len(self._unpinned) > 1 or self._leaves_some(
            steps[0], pinned[0].node, graph.old, graph.new
        )
        parts = ", and ".join(
            f"by {self._pairs.describe(parent, p.node)} at {graph.commits[p.node]}"
            for parent, p in zip(steps, pinned, strict=True)
        )
        whole = self._pairs.describe(graph.old, graph.new)
        reason = f"The metric changes {parts}; between the ends it changes by {whole}"
        reason += ", spread over several commits." if spread else "."
        culprits = tuple(Culprit(graph.commits[p.node], p.confidence) for p in pinned)
        candidates = tuple(culprit.commit for culprit in culprits)
        return self._with_change(Conclusion(Outcome.FOUND, reason, culprits, candidates), spread)

    def _gradual(self) -> Conclusion:
        graph = self._graph
        conclusion = Conclusion(
            Outcome.RANGE,
            f"The metric changes by {self._pairs.describe(graph.old, graph.new)} between the ends, "
            "spread over several commits; no single one could be shown to cause much of it.",
            candidates=graph.names(np.flatnonzero(graph.in_range & ~self._cleared)),
        )
        return self._with_change(conclusion, spread=True)

    def _with_change(self, conclusion: Conclusion, spread: bool) -> Conclusion:
        change = self._pairs.change(self._graph.old, self._graph.new)
        return replace(conclusion, change=change and replace(change, spread=spread))


def _measured(trial: Trial) -> float | None:
    if trial.status is Status.PASSED and trial.metric is not None and math.isfinite(trial.metric):
        return trial.metric
    return None
