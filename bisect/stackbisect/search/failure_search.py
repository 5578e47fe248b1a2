"""The search for the commit at which a test starts, or stops, failing in one particular way."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stackbisect.search import choice, conclusions, outlook
from stackbisect.search.arrays import Floats, Mask
from stackbisect.search.conflict import find_conflict
from stackbisect.search.ends import Ends
from stackbisect.search.evidence import Evidence
from stackbisect.search.findings import Findings
from stackbisect.search.graph import CommitGraph
from stackbisect.search.ledger import Ledger
from stackbisect.search.model import CONFIRMING, Conclusion, Find, Options, Step
from stackbisect.search.posterior import Posterior
from stackbisect.search.rates import rate_grid

# Once answers have disagreed, stop at this part of the allowed doubt. The rest is spent at the
# ends, and on flaky tests that happen to look deterministic for a whole search.
_NOISY_DOUBT_SHARE = 0.2

_FAILS_TO_CONFIRM = 2
_PASSES_TO_CONFIRM = 3
_FAILS_TO_CALL_NO_REGRESSION = 3


class FailureSearch:
    """Halve while all answers agree; once two disagree, follow the posterior.

    A commit is named only when all of these hold:
    - the posterior gives it the confidence asked for;
    - it and each of its parents have been seen to differ, in repeated runs;
    - enough runs were repeats for a flaky test to have given itself away.
    """

    def __init__(self, graph: CommitGraph, ledger: Ledger, options: Options) -> None:
        self._graph = graph
        self._ledger = ledger
        self._options = options
        self._evidence = Evidence(graph, ledger, options)
        self._ends = Ends(graph, ledger, self._evidence, options)
        self._findings = Findings(graph, ledger, self._evidence, options)
        self._partition = self._evidence.partition
        self._testability = self._evidence.testability

    @property
    def patience(self) -> float:
        """The answers after which a search that has not settled is taken never to."""
        return 30 * (math.log2(self._graph.size) + self._repeats_needed) / self._options.repro_rate

    @property
    def answers(self) -> int:
        return int(self._evidence.fails.sum() + self._evidence.passes.sum())

    def update(self, node: int) -> None:
        self._evidence.update(node)

    def decide(self) -> Step | Conclusion:
        posterior = self._posterior()
        owed = self._ends.check()
        if isinstance(owed, Conclusion):
            return replace(owed, failure=self._findings.failure())
        if owed:
            return self._check_ends(owed, posterior)
        if posterior.exact_group is None:
            conflict = find_conflict(self._graph, self._evidence)
            if conflict.unproven:
                return self._step(conflict.unproven, "weighing answers that disagree", posterior)
            if conflict.strays:
                posterior = self._posterior(ignored=conflict.strays)
        return self._pursue(posterior)

    def give_up(self, why: str) -> Conclusion:
        posterior = self._posterior()
        groups = self._groups_in_question(posterior)
        share = self._options.confidence
        candidates = outlook.likeliest_commits(self._graph, self._partition, groups, share)
        return replace(conclusions.given_up(why, candidates), failure=self._findings.failure())

    def _pursue(self, posterior: Posterior) -> Step | Conclusion:
        if posterior.no_culprit >= 1 - self._doubt(posterior):
            return self._no_culprit(posterior)
        if posterior.exact_group is None and not self._is_sure(posterior):
            return self._weigh(posterior)
        suspects = self._partition.members(posterior.leader)
        if nodes := self._dividers(suspects, self._options.jobs):
            if len(nodes) < self._options.jobs and self._repeats_owed():
                nodes += self._best_repeats(posterior)
            return self._step(nodes, "narrowing the range", posterior)
        return self._confirm(suspects, posterior)

    def _posterior(self, ignored: Sequence[int] = ()) -> Posterior:
        options = self._options
        grid = rate_grid(options.find, options.repro_rate, self._evidence.repeatable)
        return Posterior(self._evidence, grid, ignored)

    def _doubt(self, posterior: Posterior) -> float:
        share = _NOISY_DOUBT_SHARE if posterior.exact_group is None else 1.0
        return (1 - self._options.confidence) * share

    def _is_sure(self, posterior: Posterior) -> bool:
        return bool(posterior.groups[posterior.leader] >= 1 - self._doubt(posterior))

    @property
    def _repeats_needed(self) -> int:
        """Enough that a tossed coin would get through them all with half the allowed doubt."""
        return math.ceil(math.log2(2 / (1 - self._options.confidence)))

    def _repeats_owed(self) -> int:
        if not self._evidence.repeatable:
            return 0
        between = len(self._partition.column.keys() - {self._graph.old, self._graph.new})
        return max(0, self._repeats_needed - (self.answers - between))

    def _dividers(self, suspects: Mask, count: int) -> list[int]:
        return choice.dividers(self._graph, suspects, self._ledger, self._testability, count)

    def _check_ends(self, owed: list[int], posterior: Posterior) -> Step:
        spare = self._options.jobs - len(owed)
        if spare > 0 and self._evidence.target and posterior.exact_group is not None:
            owed = owed + self._dividers(self._partition.members(posterior.leader), spare)
        at_base = owed[0] in self._graph.merge_bases
        purpose = "checking the merge base" if at_base else "checking the ends"
        return self._step(owed, purpose, posterior)

    def _most_telling(self, posterior: Posterior, chances: Floats) -> list[int]:
        below = self._graph.ancestor_sums(self._partition.per_node(posterior.groups))
        scores = choice.worth(posterior.information(self._graph), below, self._ledger, chances)
        scores[list(posterior.ignored)] = 0.0
        return choice.best_nodes(scores, below, self._options.jobs)

    def _best_repeats(self, posterior: Posterior) -> list[int]:
        testability = self._testability
        return self._most_telling(posterior, testability.chances() * testability.answered)

    def _weigh(self, posterior: Posterior) -> Step | Conclusion:
        if nodes := self._most_telling(posterior, self._testability.chances()):
            return self._step(nodes, "weighing answers that disagree", posterior)
        return self.give_up("No commit that could tell more can be tested")

    def _no_culprit(self, posterior: Posterior) -> Step | Conclusion:
        passing = self._evidence.passing_end
        if self._evidence.fails[passing] < _FAILS_TO_CALL_NO_REGRESSION:
            if self._testability.open[passing]:
                return self._step([passing], "checking the ends", posterior)
            if not self._evidence.fails[passing]:
                return self.give_up("The end that should pass can no longer be tested")
        return self._findings.no_regression()

    def _confirm(self, suspects: Mask, posterior: Posterior) -> Step | Conclusion:
        """Repeat runs around suspects that cannot be divided further, then conclude."""
        testability = self._testability
        nodes: list[int] = np.flatnonzero(suspects).tolist()
        unconfirmed = self._unconfirmed(nodes[0]) if len(nodes) == 1 else []
        blockers = suspects & testability.untestable
        blockers[[node for node in unconfirmed if not testability.open[node]]] = True
        owed = [node for node in unconfirmed if testability.open[node]]
        owed += testability.second_chances(blockers)
        if self._repeats_owed() or not self._is_sure(posterior):
            owed += self._best_repeats(posterior)
            if not owed:
                return self.give_up("The runs that would confirm the result cannot be repeated")
        if owed:
            return self._step(owed, CONFIRMING, posterior)
        if not self._graph.in_range[nodes].any():
            return self._findings.predates_range(nodes[-1])
        if blockers.any() or len(nodes) > 1:
            return self._findings.hidden(suspects, blockers, posterior.leader)
        return self._findings.found(nodes[0], posterior)

    def _unconfirmed(self, culprit: int) -> list[int]:
        """Those of the culprit and its parents that have not yet played their part often enough."""
        evidence = self._evidence
        failing = (evidence.fails, _FAILS_TO_CONFIRM if evidence.repeatable else 1)
        passing = (evidence.passes, _PASSES_TO_CONFIRM if evidence.repeatable else 1)
        before, after = (failing, passing) if self._options.find is Find.FIX else (passing, failing)
        parts = [(culprit, after), *((parent, before) for parent in self._graph.parents(culprit))]
        short = [(counts[node], node) for node, (counts, needed) in parts if counts[node] < needed]
        return [node for _, node in sorted(short)]

    def _step(self, nodes: Sequence[int], purpose: str, posterior: Posterior) -> Step:
        nodes = list(dict.fromkeys(nodes))[: self._options.jobs]
        groups = self._groups_in_question(posterior)
        bits = outlook.bits_left(self._partition, groups)
        runs = bits + self._repeats_owed()
        if posterior.exact_group is None:
            sureness = max(float(posterior.groups.max()), posterior.no_culprit)
            bits *= 1 - posterior.no_culprit
            proof = outlook.bits_to_certainty(sureness, self._doubt(posterior))
            runs = (bits + proof) / posterior.bits_per_run()
        ends = (~self._ledger.built[[self._graph.old, self._graph.new]]).sum()
        ends *= self._evidence.repeatable
        likeliest = outlook.likeliest_groups(groups, self._options.confidence)
        return Step(
            commits=self._graph.names(nodes),
            purpose=purpose,
            suspects_left=min(
                int(self._partition.sizes[likeliest].sum()), int(self._graph.in_range.sum())
            ),
            builds_left=float(max(bits + ends, (~self._ledger.built[nodes]).sum())),
            runs_left=float(max(runs, len(nodes))),
        )

    def _groups_in_question(self, posterior: Posterior) -> Floats:
        if posterior.exact_group is None:
            return posterior.groups
        only = np.zeros(len(posterior.groups))
        only[posterior.exact_group] = 1.0
        return only
