"""A culprit's diff, as something whose parts can be tried."""

from collections.abc import Mapping, Sequence

from stackbisect.jobs.explain_lines import describe
from stackbisect.jobs.explain_trials import PartTrials
from stackbisect.search.shrink import Answer
from stackbisect.search.shrink_judges import Side
from stackbisect.sources.changes import Change, Edit, changes_with, edits_of
from stackbisect.sources.partial import PartialCommits


class NotInTheFilesError(Exception):
    """One side's own files behave otherwise when they are put in another commit."""


class WeighedDiff:
    """A diff's changes, the most suspect first."""

    def __init__(self, commits: PartialCommits, weights: Mapping[Edit, float]) -> None:
        self.commits, self._weights = commits, weights

    def others(self, changes: Sequence[Change]) -> list[Change]:
        rest = self.commits.edits - edits_of(changes)
        return self._ranked(changes_with(self.commits.files, rest))

    def weight(self, change: Change) -> float:
        return sum(self._weights[edit] for edit in change.edits)

    def split(self, change: Change) -> list[Change]:
        return self._ranked(change.parts)

    def _ranked(self, changes: Sequence[Change]) -> list[Change]:
        """Undoing a new file undoes its lines too, so the lines must have their turn before it.
        Among equally suspect changes the large go first, which lets halves come out even."""

        def rank(change: Change) -> tuple[bool, float, float]:
            edits, weight = change.edits, self.weight(change)
            is_about_the_file = len(edits) < len(change.file.edits) and not edits[0].hunk
            return is_about_the_file, -_rounded(weight / len(edits)), -_rounded(weight)

        return sorted(changes, key=rank)


class CulpritDiff(WeighedDiff):
    """The culprit is the failing side, unless it is a fix."""

    def __init__(
        self,
        commits: PartialCommits,
        weights: Mapping[Edit, float],
        trials: PartTrials,
        failing: str,
        passing: str,
        is_fix: bool,
    ) -> None:
        super().__init__(commits, weights)
        self._trials, self._sides, self._is_fix = trials, (failing, passing), is_fix
        self._judge = trials.judge(failing, passing)
        self._answers: dict[tuple[Side, str], Answer] = {}
        self._sure: set[tuple[Side, str]] = set()
        self.corrections = 0

    def cured(self, changes: Sequence[Change]) -> str:
        """The commit that is the failing side, with these changes as on the passing side."""
        make = self.commits.with_only if self._is_fix else self.commits.without
        return make(edits_of(changes))

    def cures(self, changes: Sequence[Change], sure: bool = False) -> Answer:
        is_whole = edits_of(changes) == self.commits.edits
        if not changes or (is_whole and not sure):
            return Answer.YES if changes else Answer.NO
        description = f"{'with only' if self._is_fix else 'without'} {describe(changes)}"
        answer = self._ask(Side.PASSING, self.cured(changes), description, sure)
        if is_whole and answer is Answer.NO:
            raise NotInTheFilesError
        if sure and answer is Answer.YES:
            self._check_that_trials_can_fail()
            return self._ask(Side.PASSING, self.cured(changes), description, sure)
        return answer

    def causes(self, changes: Sequence[Change], sure: bool = False) -> Answer:
        if not changes or edits_of(changes) == self.commits.edits:
            return Answer.YES if changes else Answer.NO
        if self.commits.clashes(edits_of(changes)):
            return Answer.UNKNOWN
        commit = self.commits.with_only(edits_of(changes))
        return self._ask(Side.FAILING, commit, f"with only {describe(changes)}", sure)

    def _ask(self, side: Side, commit: str, description: str, sure: bool) -> Answer:
        key = (side, commit)
        sure = sure or key in self._sure  # Asked anew: the check may since have proved flaky.
        self._trials.admit(commit, description, owed=sure)
        answer = self._judge.is_on(side, commit, sure)
        if self._trials.lost_a_patch(commit, *self._sides):
            answer = Answer.UNKNOWN
        self.corrections += self._answers.get(key, answer) is not answer
        self._answers[key] = answer
        if sure:
            self._sure.add(key)
        return answer

    def _check_that_trials_can_fail(self) -> None:
        """A check that reads the commit's ID or message would pass on every trial."""
        failed = ((Side.PASSING, Answer.NO), (Side.FAILING, Answer.YES))
        if any((side, answer) in failed for (side, _), answer in self._answers.items()):
            return
        copy = self.cured(())
        if self._ask(Side.FAILING, copy, "with the whole diff", sure=True) is not Answer.YES:
            raise NotInTheFilesError


def _rounded(weight: float) -> float:
    return float(f"{weight:.6g}")
