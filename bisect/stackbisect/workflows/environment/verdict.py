"""What a triage's trials add up to, in words."""

from collections.abc import Sequence
from dataclasses import dataclass

from stackbisect.journal.events.environment import Blame, DiagnosisConcluded, Narrowed, SearchEnded
from stackbisect.journal.events.trials import TrialRan
from stackbisect.model.observation import Observation, Verdict
from stackbisect.model.wording import count
from stackbisect.runtimes.packages.differences import Difference
from stackbisect.search.model import Conclusion, Outcome
from stackbisect.search.shrink.minimal import Answer
from stackbisect.workflows.environment.result import listed

_YES, _NO, _UNKNOWN = Answer.YES, Answer.NO, Answer.UNKNOWN
_NEW_CODE = {
    _YES: "The new code fails in the old environment",
    _NO: "The new code passes in the old environment",
}
_OLD_CODE = {
    _YES: "The old code fails in the new environment",
    _NO: "The old code passes in the new environment",
}
_STORIES = {
    (_YES, _NO): f"{_NEW_CODE[_YES]}, and the old code passes in the new.",
    (_NO, _YES): f"{_OLD_CODE[_YES]}, and the new code passes in the old.",
    (_YES, _YES): "The new code and the new environment each bring the failure on their own.",
    (_NO, _NO): "It takes the new code and the new environment together.",
    (_YES, _UNKNOWN): f"{_NEW_CODE[_YES]}; the old code cannot be tested in the new.",
    (_NO, _UNKNOWN): f"{_NEW_CODE[_NO]}; the old code cannot be tested in the new.",
    (_UNKNOWN, _YES): f"{_OLD_CODE[_YES]}; the new code cannot be tested in the old.",
    (_UNKNOWN, _NO): f"{_OLD_CODE[_NO]}; the new code cannot be tested in the old.",
    (_UNKNOWN, _UNKNOWN): "Neither revision can be tested in the other's environment.",
}


@dataclass(frozen=True)
class Corners:
    """Whether the failure shows with only the code new, and with only the environment new.
    They are `crossed` if both changed between the runs."""

    new_code: Answer
    new_environment: Answer
    crossed: bool

    @property
    def story(self) -> str:
        if self.crossed:
            return _STORIES[self.new_code, self.new_environment]
        return f"Only the {'code' if self.blames_code else 'environment'} changed."

    @property
    def blames_code(self) -> bool:
        return self.new_code is _YES or self.new_environment is _NO

    @property
    def blames_environment(self) -> bool:
        return self.new_environment is _YES or self.new_code is _NO


def blame_of(
    corners: Corners,
    narrowed: Narrowed | None,
    searches: Sequence[SearchEnded],
    obstacles: Sequence[str],
) -> DiagnosisConcluded:
    reason = " ".join([corners.story, *obstacles])
    if not (corners.blames_code or corners.blames_environment):
        headline = "Code and environment cannot be told apart"
        return DiagnosisConcluded(Outcome.INCONCLUSIVE, headline, reason, Blame.UNKNOWN)
    culprits = [it for search in searches for it in search.culprits]
    causes, whole = [], True
    if corners.blames_code:
        commits = [f"commit {it.label}" for it in culprits if it.commit]
        causes += commits or ["the code"]
        whole = bool(commits)
    if narrowed:
        releases = {it.package: it.label for it in culprits}
        named = [releases.get(it.name) or str(it) for it in narrowed.needed]
        settled = bool(narrowed.confidence and narrowed.minimal)
        causes += named if settled else ["the environment"]
        whole &= settled
        reason += f" {about(narrowed)}"
    blame = Blame.CODE if not narrowed else Blame.BOTH if corners.blames_code else Blame.ENVIRONMENT
    headline = f"It turned red with {' and '.join(causes)}"
    return DiagnosisConcluded(Outcome.FOUND if whole else Outcome.RANGE, headline, reason, blame)


def about(narrowed: Narrowed) -> str:
    needed = listed(narrowed.needed)
    if not narrowed.confidence:
        return f"The trials point to {needed}, but repeats did not confirm that."
    dragged = f", which also changes {listed(narrowed.dragged)}" if narrowed.dragged else ""
    spare = "" if narrowed.minimal else " The budget ran out before that was the smallest set."
    return f"Starting from {narrowed.passing}, it takes only {needed}{dragged}.{spare}"


def why_neither(
    found: Conclusion,
    green: Sequence[TrialRan],
    red: Sequence[TrialRan],
    then: Observation,
    outside: Sequence[Difference],
    hosts: Sequence[Difference],
) -> DiagnosisConcluded:
    """Explains why neither code nor environment is blamed: repeated here, the runs did not go as
    they went then. `outside` differs, and was not tried.
    """
    tallies = f"Repeated here, red {_tally(red)}, and green {_tally(green)}."
    if green == red:
        tallies = f"{found.reason} Repeated here, it {_tally(red)}."
    untried = f" Not tried: {listed(outside)}." if outside else ""
    on_hosts = f" The hosts differ: {listed(hosts)}." if hosts else ""
    failures = [it.observation for it in red if it.observation.verdict.is_failure]
    if found.culprits and not _fails(green):
        reason = (
            f"Then, {then.verdict}: {then.summary}. Here, {failures[0].verdict}: "
            f"{failures[0].summary}. If that is one fault, add --any-failure."
        )
        headline = "Red fails here in another way"
        return DiagnosisConcluded(Outcome.INCONCLUSIVE, headline, reason, Blame.UNKNOWN)
    wavers = _passes(green) or (_passes(red) and found.outcome is Outcome.NO_REGRESSION)
    if _fails(green) and wavers:
        return DiagnosisConcluded(Outcome.NO_REGRESSION, "The check is flaky", tallies, Blame.FLAKY)
    host_or_unknown = Blame.UNKNOWN if outside else Blame.HOST
    if found.outcome is Outcome.NO_REGRESSION and _fails(green):
        reason = (
            f"{tallies} What once passed no longer does, so the cause is in nothing that a lock "
            f"holds: the host, or something that the check reads.{on_hosts}{untried}"
        )
        return DiagnosisConcluded(found.outcome, "Green fails here too", reason, host_or_unknown)
    if not failures and _passes(red) and (green == red or found.outcome is Outcome.NOT_REPRODUCED):
        guess = (
            "It may need the red run's host."
            if hosts
            else "The failure may be rare, or its cause gone."
        )
        reason = f"{tallies} {guess}{on_hosts}{untried}"
        blame = host_or_unknown if hosts else Blame.UNKNOWN
        return DiagnosisConcluded(Outcome.NOT_REPRODUCED, "Red does not fail here", reason, blame)
    reason = f"{found.reason} {tallies}" if green != red else tallies
    return DiagnosisConcluded(
        Outcome.INCONCLUSIVE, "There is no single answer", reason, Blame.UNKNOWN
    )


def _fails(trials: Sequence[TrialRan]) -> int:
    return sum(it.observation.verdict.is_failure for it in trials)


def _passes(trials: Sequence[TrialRan]) -> int:
    return sum(it.observation.verdict is Verdict.PASS for it in trials)


def _tally(trials: Sequence[TrialRan]) -> str:
    if answers := _fails(trials) + _passes(trials):
        return f"failed {_fails(trials)} of {count(answers, 'run')}"
    return f"could not be tested ({trials[-1].observation.summary})"
