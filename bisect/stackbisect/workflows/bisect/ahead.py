"""Chooses what a search builds before it needs it.

A build changes no answer by being early. Only a revision's first trial runs beside one, so the
ends, the repeats and the confirmation have the machine to themselves. Once such a trial is
contradicted, nothing more is built ahead.
"""

from collections.abc import Callable, Iterable, Sequence

from stackbisect.builds.ahead import Wanted
from stackbisect.runner.trials import TrialRunner
from stackbisect.search.model import Status, Step, Trial

# Among so few, one plain build has most of the objects that the culprit's will need.
_FEW_SUSPECTS = 8


def build_side_by_side(runner: TrialRunner, commits: Sequence[str]) -> None:
    """Has the other commits built while the first one that is asked for is."""
    if runner.ahead:
        runner.ahead.plan([runner.as_wanted(it) for it in commits if not runner.built(it)])


class Lookahead:
    """Plans the builds of one search. `reverted_at` is the end at which it will revert the culprit,
    in a plain build that differs little from that end's own."""

    def __init__(self, runner: TrialRunner, reverted_at: str | None) -> None:
        self._runner = runner
        self._plain = [reverted_at] if reverted_at else []
        self._has_a_suspect = False
        self._beside_a_build: dict[str, tuple[Status, str]] = {}

    def narrowing(self, step: Step, likely_next: Callable[[], Iterable[str]]) -> bool:
        """Plans for a step that tries a new revision. Returns whether builds may run beside it."""
        runner = self._runner
        if not runner.ahead:
            return False
        if step.suspects_left <= _FEW_SUSPECTS and not self._has_a_suspect:
            self._has_a_suspect = True
            self._plain += step.commits
        own = map(runner.as_wanted, step.commits)
        guesses = (runner.as_wanted(it) for it in likely_next() if not runner.built(it))
        runner.ahead.plan([*own, *self._sure(), *guesses], beside_probes=True)
        return True

    def alone(self, commits: Sequence[str]) -> None:
        """Plans for trials that no build may run beside."""
        if ahead := self._runner.ahead:
            ahead.keep_only([*map(self._runner.as_wanted, commits), *self._sure()])

    def record(self, trial: Trial) -> None:
        """Ends the builds ahead if a revision does otherwise alone than it did beside one."""
        result = trial.status, trial.signature
        if trial.crowded:
            self._beside_a_build[trial.commit] = result
        elif self._beside_a_build.get(trial.commit, result) != result:
            self._runner.end_builds_ahead()

    def _sure(self) -> list[Wanted]:
        """Returns the plain builds whose objects the answer will need from ccache."""
        shortcuts = self._runner.shortcuts
        if not (shortcuts and shortcuts.has_quick_flags):
            return []
        return [Wanted(it, plain=True) for it in self._plain]
