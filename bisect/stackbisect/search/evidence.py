"""Trials read against the failure being looked for: did each one show it, or not, or neither?"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stackbisect.search.arrays import Floats
from stackbisect.search.graph import CommitGraph
from stackbisect.search.ledger import Ledger
from stackbisect.search.model import Find, Options, Status, Trial
from stackbisect.search.partition import Partition
from stackbisect.search.testability import Testability

FAILURES = (Status.FAILED, Status.TIMED_OUT, Status.BUILD_FAILED)


@dataclass(frozen=True)
class Target:
    """The failure being looked for. Until it has recurred at the failing end, it may be a stray."""

    status: Status
    signature: str
    recurred: bool


def find_target(trials: Sequence[Trial], any_failure: bool) -> Target | None:
    """The first failure to recur among the failing end's trials, or else the first to be seen."""
    if any(trial.status is Status.BUILD_FAILED for trial in trials[-1:]) and all(
        trial.status in (Status.BUILD_FAILED, Status.INFRA) for trial in trials
    ):
        return Target(Status.BUILD_FAILED, trials[-1].signature, recurred=True)
    seen: Counter[tuple[Status, str]] = Counter()
    finished = False
    first = None
    for trial in trials:
        finished |= trial.status in (Status.PASSED, Status.FAILED)
        if trial.status in (Status.FAILED, Status.TIMED_OUT):
            kind = (trial.status, "" if any_failure else trial.signature)
            seen[kind] += 1
            # A loaded machine causes timeouts too, so one that comes and goes needs more proof.
            if seen[kind] >= (4 if trial.status is Status.TIMED_OUT and finished else 2):
                return Target(trial.status, trial.signature, recurred=True)
            first = first or Target(trial.status, trial.signature, recurred=False)
    return first


class Evidence:
    """For each node, how many runs showed the target failure and how many passed."""

    def __init__(self, graph: CommitGraph, ledger: Ledger, options: Options) -> None:
        self._ledger = ledger
        self._any_failure = options.any_failure
        self._erratic: set[tuple[Status, str]] = set()
        ends = (graph.new, graph.old) if options.find is Find.REGRESSION else (graph.old, graph.new)
        self.failing_end, self.passing_end = ends
        self.target: Target | None = None
        self.fails: Floats = np.zeros(graph.size)
        self.passes: Floats = np.zeros(graph.size)
        self.testability = Testability(graph.size)
        self.partition = Partition(graph)

    @property
    def repeatable(self) -> bool:
        """False when looking for a build failure: each commit is built once."""
        return self.target is None or self.target.status is not Status.BUILD_FAILED

    def update(self, node: int) -> None:
        """Take in the ledger's latest trial of this node."""
        known = (self.target, len(self._erratic))
        if node == self.failing_end and not (self.target and self.target.recurred):
            self.target = find_target(self._ledger.at(node), self._any_failure)
        self._read(node)
        if known != (self.target, len(self._erratic)):
            self.partition.clear()
            for other in self._ledger.trials:
                self._read(other)

    def _read(self, node: int) -> None:
        trials = self._ledger.at(node)
        always_hangs = len(trials) > 1 and all(
            trial.status in (Status.TIMED_OUT, Status.INFRA) for trial in trials
        )
        fails = [self._shows_target(trial, always_hangs) for trial in trials]
        passes = [trial.status is Status.PASSED for trial in trials]
        answers = [failed or passed for failed, passed in zip(fails, passes, strict=True)]
        self.fails[node], self.passes[node] = sum(fails), sum(passes)
        if any(answers):
            self.partition.add(node)
            self._erratic.update(
                (trial.status, trial.signature)
                for trial, answer in zip(trials, answers, strict=True)
                if not answer and trial.status is Status.FAILED
            )
        erratic = (trials[-1].status, trials[-1].signature) in self._erratic
        self.testability.update(node, trials, answers, erratic)
        if any(answers) and not self.repeatable:
            self.testability.open[node] = False

    def _shows_target(self, trial: Trial, always_hangs: bool) -> bool:
        if self.target is None or trial.status not in FAILURES:
            return False
        if not self._any_failure:
            return (trial.status, trial.signature) == (self.target.status, self.target.signature)
        if trial.status is Status.TIMED_OUT and always_hangs:
            return True
        return trial.status in (Status.FAILED, self.target.status)
