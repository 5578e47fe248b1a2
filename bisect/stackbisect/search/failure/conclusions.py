"""The ways in which a search can end, each with the reason that the user reads.

Callers adapt these sentences to releases and environments, by replacing "old end", "new end", "Both
ends", "its parent", and "commit" after a number or "the".
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stackbisect.search.failure.confirmation import Tally
from stackbisect.search.failure.evidence import Evidence
from stackbisect.search.failure.posterior import Posterior
from stackbisect.search.graph import CommitGraph, Mask
from stackbisect.search.model import (
    Conclusion,
    Culprit,
    Failure,
    Find,
    Options,
    Outcome,
    Status,
    Trial,
)
from stackbisect.search.trial_history import TrialHistory

_WHY_UNTESTABLE = {
    Status.PASSED: "printed no metric",
    Status.FAILED: "failed with a different error",
    Status.TIMED_OUT: "timed out",
    Status.BUILD_FAILED: "did not build",
    Status.SKIPPED: "was skipped",
    Status.INFRA: "hit an infrastructure error on every try",
}


def why_untestable(trial: Trial) -> str:
    """Returns why the trial gave no answer. A skipped trial's signature says so, if it has one."""
    return (trial.status is Status.SKIPPED and trial.signature) or _WHY_UNTESTABLE[trial.status]


def _describe_untestable(trials: Sequence[Trial]) -> str:
    """Returns a clause such as "7 commits (A to B) did not build". `trials` are oldest first."""
    by_cause: dict[str, list[str]] = defaultdict(list)
    for trial in trials:
        by_cause[why_untestable(trial)].append(trial.commit)
    clauses = []
    for cause, commits in by_cause.items():
        if len(commits) == 1:
            clauses.append(f"{commits[0]} {cause}")
        else:
            span = f"{commits[0]} {'and' if len(commits) == 2 else 'to'} {commits[-1]}"
            clauses.append(f"{len(commits)} commits ({span}) {re.sub('^was ', 'were ', cause)}")
    return " and ".join(clauses)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def tally(runs: Tally, of_builds: bool = False) -> str:
    """Returns a phrase such as "failed 3 of 4 runs"."""
    return f"failed {runs.fails:g} of {counted(int(runs.runs), 'build' if of_builds else 'run')}"


def end_name(graph: CommitGraph, end: int) -> str:
    return f"{'old' if end == graph.old else 'new'} end {graph.commits[end]}"


def untestable_end(graph: CommitGraph, end: int, last: Trial) -> Conclusion:
    """Concludes that one end of the range gives no answer."""
    failed = last.status in (Status.FAILED, Status.TIMED_OUT, Status.BUILD_FAILED)
    detail = f" ({last.signature})" if failed and last.signature else ""
    return Conclusion(
        Outcome.INCONCLUSIVE,
        f"The {end_name(graph, end)} cannot be tested: it {why_untestable(last)}{detail}.",
        adjacent_failures=(Failure(last.signature, last.commit),) if failed else (),
    )


def unstable_signature(graph: CommitGraph, end: int, trials: Sequence[Trial]) -> Conclusion:
    """Concludes that the failing end has no one failure to look for."""
    signatures = [trial.signature for trial in trials if trial.status is Status.FAILED]
    return Conclusion(
        Outcome.INCONCLUSIVE,
        f"The {end_name(graph, end)} failed {len(signatures)} times, each with a different error. "
        "Say which failure to look for with --expect, or accept them all with --any-failure.",
        adjacent_failures=tuple(Failure(text, graph.commits[end]) for text in signatures),
    )


def not_reproduced(
    graph: CommitGraph, end: int, trials: Sequence[Trial], options: Options
) -> Conclusion:
    """Concludes that the end that should fail does so too rarely, or never."""
    passes = sum(trial.status is Status.PASSED for trial in trials)
    return Conclusion(
        Outcome.NOT_REPRODUCED,
        f"The {end_name(graph, end)} passed {passes} of {len(trials)} runs, though it should "
        f"fail. If the failure shows in fewer than {options.repro_rate * 100:g}% of runs, lower "
        "--repro-rate.",
    )


def swapped(graph: CommitGraph, failing: int, last: Trial, find: Find) -> Conclusion:
    """Concludes that the ends are the wrong way round for what is being sought."""
    passing = graph.new if failing == graph.old else graph.old
    other = Find.FIX if find is Find.REGRESSION else Find.REGRESSION
    fails = "does not build" if last.status is Status.BUILD_FAILED else "fails"
    return Conclusion(
        Outcome.NOT_REPRODUCED,
        f"The {end_name(graph, passing)} passes and the {end_name(graph, failing)} {fails}, "
        f"which is the reverse of a {find}. To find the commit that did it, use --find {other}.",
        adjacent_failures=(Failure(last.signature, last.commit),),
    )


def predates_range(graph: CommitGraph, node: int, does: str) -> Conclusion:
    """Concludes that a commit below the range already `does` what the new end does."""
    commit, old = graph.commits[node], graph.commits[graph.old]
    if node in graph.merge_bases:
        return Conclusion(
            Outcome.NO_REGRESSION,
            f"The merge base {commit} already {does}, so the ends differ because of a commit "
            f"between it and the old end {old}.",
        )
    return Conclusion(
        Outcome.INCONCLUSIVE,
        f"{commit}, an ancestor of {old}, already {does}. A branch that starts there is merged "
        "into the range, so that branch was tested only as a whole, at its merge.",
    )


def began_to_fail(graph: CommitGraph, last: Trial, failures: int) -> Conclusion:
    """Concludes that the end that passed has stopped passing, as in a lasting outage."""
    signature = last.other_failure or last.signature
    return Conclusion(
        Outcome.INCONCLUSIVE,
        f"The {end_name(graph, graph.node[last.commit])} changed its result over time: it passed "
        f"earlier, and has now failed {failures} times in a row ({signature}). So no commit is "
        "blamed. Look for a service that is down, or for state that one run leaves to the next.",
    )


def ceased_to_fail(graph: CommitGraph, end: int, passes: int) -> Conclusion:
    """Concludes that the end that failed has stopped failing."""
    return Conclusion(
        Outcome.NOT_REPRODUCED,
        f"The {end_name(graph, end)} changed its result over time: it failed earlier, and has now "
        f"passed {passes} times in a row. So no commit is blamed. Look for an outage that has "
        "ended, or for state that one run leaves to the next.",
    )


def given_up(why: str, candidates: tuple[str, ...]) -> Conclusion:
    """Concludes that the search stopped early. `why` is a sentence without its full stop."""
    reason = f"{why}. That leaves {counted(len(candidates), 'commit')} under suspicion."
    return Conclusion(Outcome.INCONCLUSIVE, reason, candidates=candidates)


def hidden(
    graph: CommitGraph, trial_history: TrialHistory, suspects: Mask, blockers: Mask
) -> Conclusion:
    """Concludes that the culprit is among `suspects`, with untestable `blockers` in the way."""
    candidates = graph.names(np.flatnonzero(suspects & graph.in_range))
    last = [trial_history.at(node)[-1] for node in np.flatnonzero(blockers).tolist()]
    why = _describe_untestable(last) or "The commits in between cannot be tested"
    others: dict[str, Failure] = {}
    for trial in last:
        if trial.status in (Status.FAILED, Status.TIMED_OUT):
            others.setdefault(trial.signature, Failure(trial.signature, trial.commit))
    if len(candidates) == 1:
        reason = f"{why}, so the likely cause, {candidates[0]}, cannot be confirmed."
    else:
        reason = f"{why}, so the change can only be narrowed down to {len(candidates)} commits."
    if untried := sum(not trial_history.at(graph.node[commit]) for commit in candidates):
        reason += f" The search left {untried} of them untried, deep inside the untestable stretch."
    return Conclusion(
        Outcome.RANGE,
        reason,
        candidates=candidates,
        adjacent_failures=tuple(others.values()),
    )


class Findings:
    """Makes the conclusions that quote a failure search's evidence."""

    def __init__(
        self, graph: CommitGraph, trial_history: TrialHistory, evidence: Evidence, options: Options
    ) -> None:
        self._graph = graph
        self._trial_history = trial_history
        self._evidence = evidence
        self._options = options

    def failure(self, group: int | None = None) -> Failure | None:
        """Returns the target failure, with the earliest commit that showed it.

        Given the culprit's group, false alarms on its passing side are left out.
        """
        if (target := self._evidence.target) is None:
            return None
        seen = self._evidence.fails > 0
        if group is not None:
            partition = self._evidence.partition
            tested = np.array(list(partition.column))
            changed = partition.reaches[group] > 0
            seen[tested[changed if self._options.find is Find.FIX else ~changed]] = False
        return Failure(target.signature, self._graph.commits[int(seen.argmax())])

    def found(self, node: int, posterior: Posterior) -> Conclusion:
        """Concludes that `node` is the culprit. The caller adds the confirming runs."""
        commits, reason = self._graph.commits, ""
        if posterior.ignored:
            stray = min(posterior.ignored)
            reason = (
                f"{commits[stray]} {self._tally(stray)}, which this commit does not explain. "
                "Another change, perhaps undone since, must have caused that."
            )
        return Conclusion(
            Outcome.FOUND,
            reason,
            culprits=(Culprit(commits[node], min(float(posterior.groups[posterior.leader]), 1.0)),),
            candidates=(commits[node],),
            failure=self.failure(posterior.leader),
        )

    def nothing_passes(self, suspects: Mask, group: int) -> Conclusion:
        """Concludes that the end that should pass is untestable, and nothing else passes."""
        graph, end, failure = self._graph, self._evidence.passing_end, self.failure(group)
        conclusion = untestable_end(graph, end, self._trial_history.at(end)[-1])
        failing: list[int] = np.flatnonzero(self._evidence.fails).tolist()
        nearest = graph.commits[failing[0 if end == graph.old else -1]]
        return replace(
            conclusion,
            reason=f"{conclusion.reason} Nothing that was tried passes, so there is no good "
            f"revision to compare with. The failure was seen as close to that end as {nearest}.",
            candidates=graph.names(np.flatnonzero(suspects & graph.in_range)),
            failure=failure,
        )

    def hidden(self, suspects: Mask, blockers: Mask, group: int) -> Conclusion:
        conclusion = hidden(self._graph, self._trial_history, suspects, blockers)
        reason = conclusion.reason
        last = (self._trial_history.at(node)[-1] for node in np.flatnonzero(blockers).tolist())
        is_allowed = not (self._options.any_failure or self._options.by_metric)
        if is_allowed and any(trial.status is Status.FAILED for trial in last):
            reason += " If that error is the same fault in other words, use --any-failure."
        return replace(conclusion, reason=reason, failure=self.failure(group))

    def no_regression(self) -> Conclusion:
        old, new = (
            f"the {end_name(self._graph, end)} {self._tally(end)}"
            for end in (self._graph.old, self._graph.new)
        )
        reason = f"Both ends fail in the same way: {old}, and {new}."
        return Conclusion(Outcome.NO_REGRESSION, reason, failure=self.failure())

    def predates_range(self, node: int) -> Conclusion:
        does = "passes" if self._options.find is Find.FIX else "fails in the same way"
        return replace(predates_range(self._graph, node, does), failure=self.failure())

    def _tally(self, node: int) -> str:
        fails, passes = int(self._evidence.fails[node]), int(self._evidence.passes[node])
        return tally(Tally(fails, passes), self._evidence.seeks_build)
