"""Which side of a culprit a trial commit is on, with as many runs as it takes to tell."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from enum import Enum
from statistics import median

import numpy as np

from stackbisect.search.evidence import FAILURES, Target
from stackbisect.search.model import Options, Status, Trial
from stackbisect.search.robust import FEWEST_SAMPLES, estimate
from stackbisect.search.shrink import Answer

_DOUBT_WHILE_SEARCHING = 0.05  # The repeats at the end catch what this lets through.
_FAILURES_TO_BE_SURE = 2  # One may be the machine's, as a timeout under load is.
_MOST_RUNS = 200
_TRIES_ON_A_FAULTY_MACHINE = 2
_STRAYS_OF_AN_ERRATIC_CHECK = 3
_MOST_SAMPLES_WHILE_SEARCHING = 8
_MOST_ROUNDS = 30
_CLEAR_BY_ERRORS = 3
_SHARE_THAT_MAY_REMAIN = 1 / 3  # Of a metric's change, in a commit that counts as on one side.


class Side(Enum):
    FAILING = "failing"
    PASSING = "passing"


class _Judge:
    """`failing` and `passing` are the commits to compare with; `earlier` has their runs."""

    def __init__(
        self, run: Callable[[str], Trial], failing: str, passing: str, earlier: Iterable[Trial]
    ) -> None:
        self._run = run
        self._sides = {Side.FAILING: failing, Side.PASSING: passing}
        self._runs: dict[str, list[Trial]] = defaultdict(list)
        for trial in earlier:
            self._runs[trial.commit].append(trial)

    def _run_again(self, commit: str) -> Trial:
        self._runs[commit].append(trial := self._run(commit))
        return trial

    def _is_untestable(self, commit: str) -> bool:
        """One run that gives no answer is enough, unless the two sides have such runs too."""
        runs = self._runs[commit]
        if sum(it.status is Status.INFRA for it in runs) >= _TRIES_ON_A_FAULTY_MACHINE:
            return True
        if not (strays := self._strays(commit)):
            return False
        is_erratic = any(map(self._strays, self._sides.values()))
        if not is_erratic or runs[-1].status is Status.BUILD_FAILED:
            return True
        return strays >= _STRAYS_OF_AN_ERRATIC_CHECK * (1 + len(runs) - strays)

    def _strays(self, commit: str) -> int:
        runs = self._runs[commit]
        return sum(it.status is not Status.INFRA and not self._answers(it) for it in runs)

    def _answers(self, trial: Trial) -> bool:
        raise NotImplementedError


class FailureJudge(_Judge):
    """Weighs a commit's runs against how often each side fails. Where the passing side never does,
    failures decide, and passes count for as much as they would be unlikely on the failing side.

    A `steady` check gives the same answer every time, so one run is all it gets.
    """

    def __init__(
        self,
        run: Callable[[str], Trial],
        failing: str,
        passing: str,
        earlier: Iterable[Trial],
        target: Target,
        options: Options,
        steady: bool = False,
    ) -> None:
        super().__init__(run, failing, passing, earlier)
        self._target, self._options = target, options
        self._steady = steady or target.status is Status.BUILD_FAILED
        tallies = {commit: self._tally(commit) for commit in list(self._runs)}
        passing_never_fails = not self._tally(passing)[0]
        self._found_flaky = {
            commit
            for commit, (fails, passes) in tallies.items()
            if passing_never_fails and passes and fails >= _FAILURES_TO_BE_SURE
        } - {failing}
        # A check that has looked steady may not be, and of many trials some then pass by luck.
        self._passes_of_a_cure = min(options.passes_to_rule_out, _MOST_RUNS)

    def is_on(self, side: Side, commit: str, sure: bool) -> Answer:
        is_cure = sure and side is Side.PASSING and not self._steady
        while (found := self._side(commit, sure)) is None or (
            is_cure and found is side and self._tally(commit)[1] < self._passes_of_a_cure
        ):
            if self._is_untestable(commit) or len(self._runs[commit]) >= _MOST_RUNS:
                return Answer.UNKNOWN
            self._run_again(commit)
        if found is Side.FAILING and self._tally(commit)[1]:
            self._found_flaky.add(commit)
        return Answer.YES if found is side else Answer.NO

    def _side(self, commit: str, sure: bool) -> Side | None:
        fails, passes = own = self._tally(commit)
        failing = self._tally(self._sides[Side.FAILING], *self._found_flaky - {commit})
        passing = self._tally(self._sides[Side.PASSING])
        enough = _FAILURES_TO_BE_SURE if sure else 1
        if (fails and self._steady) or (fails >= enough and not passing[0]):
            return Side.FAILING
        if not (fails or passes) or self._is_untestable(commit):
            return None
        if self._steady or not (sure or failing[1] or passing[0]):
            return Side.PASSING
        odds = _log_chance(own, failing) - (_log_chance(own, passing) if fails or passing[0] else 0)
        doubt = 1 - self._options.confidence if sure else _DOUBT_WHILE_SEARCHING
        if abs(odds) < -math.log(doubt):
            return None
        return Side.FAILING if odds > 0 else Side.PASSING

    def _tally(self, *commits: str) -> tuple[int, int]:
        runs = [trial for commit in commits for trial in self._runs[commit]]
        return sum(map(self._shows_target, runs)), sum(it.status is Status.PASSED for it in runs)

    def _shows_target(self, trial: Trial) -> bool:
        if self._options.any_failure:
            return trial.status in FAILURES and trial.status in (Status.FAILED, self._target.status)
        return (trial.status, trial.signature) == (self._target.status, self._target.signature)

    def _answers(self, trial: Trial) -> bool:
        return trial.status is Status.PASSED or self._shows_target(trial)


class MetricJudge(_Judge):
    """A commit is on a side if its metric is within a third of the way from there to the other."""

    def __init__(
        self,
        run: Callable[[str], Trial],
        failing: str,
        passing: str,
        earlier: Iterable[Trial],
        options: Options,
    ) -> None:
        super().__init__(run, failing, passing, earlier)
        self._doubt = 1 - options.confidence
        self._was_misled = False

    def is_on(self, side: Side, commit: str, sure: bool) -> Answer:
        near = self._sides[side]
        (far,) = (it for other, it in self._sides.items() if other is not side)
        if self._was_misled:
            return self._in_rounds(
                commit, near, far, self._doubt if sure else _DOUBT_WHILE_SEARCHING
            )
        answer = self._against_earlier_runs(commit, near, far)
        if not sure or answer is Answer.UNKNOWN:
            return answer
        checked = self._in_rounds(commit, near, far, self._doubt)
        self._was_misled = checked is not answer
        return checked

    def _against_earlier_runs(self, commit: str, near: str, far: str) -> Answer:
        sides = [self._values(near), self._values(far)]
        if not all(sides):
            return self._in_rounds(commit, near, far, _DOUBT_WHILE_SEARCHING)
        here, there = map(median, sides)
        noise = 1.5 * median(abs(it - median(values)) for values in sides for it in values)
        while not self._is_untestable(commit):
            if own := self._values(commit):
                margin = _margin(median(own), here, there, rises=there > here)
                is_clear = abs(margin) >= _CLEAR_BY_ERRORS * noise / math.sqrt(len(own))
                if is_clear or len(own) >= _MOST_SAMPLES_WHILE_SEARCHING:
                    return Answer.YES if margin > 0 else Answer.NO
            self._run_again(commit)
        return Answer.UNKNOWN

    def _in_rounds(self, commit: str, near: str, far: str, doubt: float) -> Answer:
        """Beside fresh runs of both sides, so that a machine that drifts moves all three alike."""
        rounds: list[list[float]] = []
        for _ in range(_MOST_ROUNDS):
            if self._is_untestable(commit):
                break
            values = [self._run_again(it).metric for it in (near, commit, far)]
            rounds += [] if None in values else [[it or 0.0 for it in values]]
            if len(rounds) < FEWEST_SAMPLES:
                continue
            rises = median(self._values(far)) > median(self._values(near))
            margins = estimate(np.array([_margin(b, a, c, rises) for a, b, c in rounds]))
            if abs(margins.mean) >= margins.margin(doubt):
                return Answer.YES if margins.mean > 0 else Answer.NO
        return Answer.UNKNOWN

    def _values(self, commit: str) -> list[float]:
        return [it.metric for it in self._runs[commit] if it.metric is not None]

    def _answers(self, trial: Trial) -> bool:
        return trial.metric is not None


Judge = FailureJudge | MetricJudge


def _margin(value: float, near: float, far: float, rises: bool) -> float:
    """Above 0 where `value` counts as near."""
    limit = near + (far - near) * _SHARE_THAT_MAY_REMAIN
    return limit - value if rises else value - limit


def _log_chance(runs: tuple[int, int], earlier: tuple[int, int]) -> float:
    """Of these failures and passes, from a side that gave `earlier`, at a rate not known before."""

    def log_beta(fails: int, passes: int) -> float:
        return math.lgamma(fails + 1) + math.lgamma(passes + 1) - math.lgamma(fails + passes + 2)

    return log_beta(runs[0] + earlier[0], runs[1] + earlier[1]) - log_beta(*earlier)
