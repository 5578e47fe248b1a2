"""Runs a failure search from start to end: find a suspect, confirm it, check it at the new end.

The stages are generators. Each yields the step that it wants, and is sent the trial that came next.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

from stackbisect.search.failure import conclusions
from stackbisect.search.failure.bad_end import BadEnd, Stage, Undone, confirming
from stackbisect.search.failure.confirmation import Confirmation, Standing, Tally
from stackbisect.search.failure.locate import Locator, Suspect
from stackbisect.search.graph import after, without_branch
from stackbisect.search.model import (
    Conclusion,
    Culprit,
    Find,
    History,
    Options,
    Outcome,
    Reverts,
    Step,
    Trial,
)

# The posterior at which a suspect gets its experiment, and that at which it loses it again.
_WORTH_CONFIRMING, _STILL_SUSPECT = 0.9, 0.5
_MOST_FAILED_CONFIRMATIONS = 3
# A search that looks steady only after a contradiction may be a flaky one that was lucky.
_STRICTER = 16
_PATIENCE_PER_HALVING = 12


class Investigation:
    """The strategy that `Search` uses for a check that passes or fails."""

    def __init__(
        self, history: History, options: Options, cached: Iterable[str], reverts: Reverts | None
    ) -> None:
        self._options, self._cached, self._reverts = options, set(cached), reverts
        self._trials: list[Trial] = []
        self._locator = Locator(history, options, self._cached)
        self._notes: list[str] = []
        self._experiments = 0
        self._extra_patience = 0.0
        self.answers = 0
        self._begin()

    @property
    def seeks_build(self) -> bool:
        return self._locator.search.evidence.seeks_build

    @property
    def patience(self) -> float:
        """The number of answers after which a search that has not settled gives up.

        An experiment that is under way may finish, and the check at the new end has limits of its
        own.
        """
        halvings = math.log2(self._locator.graph.size) + 1
        return (
            _PATIENCE_PER_HALVING * halvings / min(self._options.repro_rate, 0.3)
            + self._extra_patience
        )

    def record(self, trial: Trial) -> None:
        self._trials.append(trial)
        self._locator.record(trial)
        self.answers += self._locator.search.evidence.answer(trial) is not None
        if isinstance(self._decision, Step):
            self._advance(trial)
        elif self._decision.outcome not in (Outcome.FOUND, Outcome.RANGE):
            self._begin()

    def decide(self) -> Step | Conclusion:
        return self._decision

    def give_up(self, why: str) -> Conclusion:
        conclusion = self._locator.search.give_up(why)
        flaky = self._flakiest()
        return self._with_notes(replace(conclusion, reason=f"{conclusion.reason} {flaky}".strip()))

    def _begin(self) -> None:
        self._stages = self._investigate()
        self._advance(None)

    def _advance(self, trial: Trial | None) -> None:
        self._decision: Step | Conclusion
        try:
            self._decision = self._stages.send(trial) if trial else next(self._stages)
        except StopIteration as stop:
            self._decision = self._with_notes(stop.value)

    def _investigate(self) -> Stage[Conclusion]:
        while not isinstance(found := (yield from self._confirmed_suspect()), Conclusion):
            (suspect, experiment), history = found, self._locator.history
            if suspect.inherited:
                self._narrow(without_branch(history, suspect.inherited), suspect.conclusion.reason)
                continue
            conclusion = self._as_confirmed(suspect, experiment)
            if not conclusion.culprits:
                return conclusion
            self._extra_patience = math.inf
            bad_end = BadEnd(self._locator, self._options, self._reverts, suspect)
            result = yield from bad_end.check(conclusion)
            if not isinstance(result, Undone):
                return result
            self._narrow(after(history, result.commit), result.reason)
        return found

    def _confirmed_suspect(self) -> Stage[tuple[Suspect, Confirmation] | Conclusion]:
        """Searches until fresh runs confirm a suspect, or until there is a conclusion.

        The confirming runs go to the search as well, which may drop the suspect because of them.
        """
        failures, confirmed = 0, dict[tuple[tuple[str, ...], ...], Confirmation]()
        while failures < _MOST_FAILED_CONFIRMATIONS:
            self._extra_patience = 0.0
            decision = self._locator.decide(_WORTH_CONFIRMING)
            if isinstance(decision, Suspect) and _sides(decision) in confirmed:
                decision = self._locator.decide(None)
            if isinstance(decision, Conclusion):
                return decision
            if isinstance(decision, Step):
                yield decision
            elif experiment := confirmed.get(_sides(decision)):
                return decision, experiment
            elif experiment := (yield from self._experiment(decision)):
                if experiment.standing is Standing.CONFIRMED:
                    confirmed[_sides(decision)] = experiment
                else:
                    failures += 1
        return self._locator.search.give_up(
            f"The search found a suspect {failures} times, and fresh runs never confirmed it"
        )

    def _experiment(self, suspect: Suspect) -> Stage[Confirmation | None]:
        """Runs a suspect's confirmation. Returns None if the search drops the suspect meanwhile."""
        doubt = 1 - self._options.confidence
        if suspect.steady and (self._experiments or self._locator.outages.aside):
            doubt /= _STRICTER
        self._experiments += 1
        self._extra_patience = math.inf
        experiment = Confirmation(*_sides(suspect), self._options, suspect.expected, doubt)

        def is_suspect() -> bool:
            now = self._locator.decide(_STILL_SUSPECT)
            return isinstance(now, Suspect) and _sides(now) == _sides(suspect)

        yield from confirming(experiment, self._locator, is_suspect)
        return None if experiment.standing is Standing.OPEN else experiment

    def _as_confirmed(self, suspect: Suspect, experiment: Confirmation) -> Conclusion:
        conclusion = suspect.conclusion
        if not conclusion.culprits:
            return conclusion
        (culprit,) = conclusion.culprits
        parents = suspect.passing if self._options.find is Find.REGRESSION else suspect.failing
        tallies = {
            commit: conclusions.tally(runs, self.seeks_build)
            for commit, runs in experiment.tallies.items()
        }
        reason = f"{culprit.commit} {tallies[culprit.commit]}"
        reason += "".join(f"; its parent {it} {tallies[it]}" for it in parents)
        confidence = min(culprit.confidence, experiment.confidence)
        return replace(
            conclusion,
            reason=f"{reason}. {conclusion.reason}".strip(),
            culprits=(Culprit(culprit.commit, confidence),),
        )

    def _narrow(self, history: History, note: str) -> None:
        self._notes.append(note)
        self._locator = Locator(history, self._options, self._cached)
        self._experiments = self.answers = 0
        for trial in self._trials:
            self._locator.record(trial)

    def _with_notes(self, conclusion: Conclusion) -> Conclusion:
        outages, notes = self._locator.outages, list(self._notes)
        failures = conclusions.counted(len(outages.aside), "failure")
        if outages.interfere:
            notes.append(
                "Some revisions failed while other trials or builds were running, and passed at "
                f"other times. So {failures} did not count, and the trials after that ran alone."
            )
        elif outages.aside and outages.waiting is None:
            notes.append(
                f"{failures} in a row looked like an outage and did not count: a revision that "
                "failed among them passed at another time."
            )
        return replace(conclusion, reason=" ".join([conclusion.reason, *notes]))

    def _flakiest(self) -> str:
        """Returns a sentence on the flakiest commit, or "" if none both passed and failed."""
        evidence, graph = self._locator.search.evidence, self._locator.graph
        node = int((evidence.fails * evidence.passes).argmax())
        runs = Tally(evidence.fails[node], evidence.passes[node])
        if not (runs.fails and runs.passes):
            return ""
        return f"The check is flaky: {graph.commits[node]} {conclusions.tally(runs)}."


def _sides(suspect: Suspect) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return suspect.failing, suspect.passing
