"""Finds an end that passes, by stepping away from a failing revision in growing strides."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from stackbisect.search.failure.conclusions import counted, why_untestable
from stackbisect.search.failure.evidence import FAILURES, Target, find_target
from stackbisect.search.model import (
    Conclusion,
    Failure,
    Find,
    Options,
    Outcome,
    Seen,
    Status,
    Trial,
    Visit,
)

_RUNS_WITHOUT_AN_ANSWER = 2
_FAILURES_TO_CALL_UNSTABLE = 6
_UNTESTABLE_STRIDES_TO_TURN_BACK = 2  # One alone is more often a broken build than a border.
_SAMPLES = 12  # Of the revisions that the strides jumped over.
_RATES = 20


@dataclass(frozen=True)
class Stepped:
    """The visits in their order, and the end that passes or else why there is none.

    It `is_exhausted` if the failure showed, and the search ran out of revisions and not of budget.
    """

    visits: tuple[Visit, ...]
    passing: str | None = None
    conclusion: Conclusion | None = None
    is_exhausted: bool = False


def find_passing_end(
    revisions: Sequence[str],
    run: Callable[[str], Trial],
    options: Options,
    elapsed_seconds: Callable[[], float] = lambda: 0.0,
    noun: str = "revision",
) -> Stepped:
    """Tries the revisions 1, 2, 4, 8, ... steps from the first, which fails, until one passes.

    `revisions` go back in time, or forward for a fix. One that fails in another way, or does not
    build, is no end. Before giving up, it looks among those that the strides jumped over. The same
    results lead to the same runs, so a resumed search retraces its steps.

    A rare failure may spare an end by chance, so the search of the range must check it again.
    """
    stepper = _Stepper(revisions, run, options, elapsed_seconds)
    try:
        for distance in stepper.distances() if stepper.reproduce() else ():
            if stepper.visit(distance) is Seen.PASSES:
                return Stepped(stepper.visits, passing=revisions[distance])
    except _BudgetSpentError as spent:
        return Stepped(stepper.visits, conclusion=stepper.give_up(noun, f"{spent} "))
    return Stepped(
        stepper.visits, conclusion=stepper.give_up(noun), is_exhausted=bool(stepper.visits)
    )


class _BudgetSpentError(Exception):
    pass


class _Stepper:
    def __init__(
        self,
        revisions: Sequence[str],
        run: Callable[[str], Trial],
        options: Options,
        elapsed_seconds: Callable[[], float],
    ) -> None:
        self._revisions, self._run, self._options = revisions, run, options
        self._elapsed_seconds = elapsed_seconds
        self._trials: dict[int, list[Trial]] = {}
        self._seen: dict[int, Seen] = {}
        self._target: Target | None = None
        self._unreproduced: Conclusion | None = None

    @property
    def visits(self) -> tuple[Visit, ...]:
        return tuple(
            Visit(self._revisions[at], at, seen, len(self._trials[at]), self._why(at))
            for at, seen in self._seen.items()
        )

    def reproduce(self) -> bool:
        """Runs the first revision until one failure has recurred, and returns whether it has."""
        while True:
            self._try(0)
            target = find_target(self._trials[0], self._options.any_failure)
            if target and target.recurred:
                self._target, self._seen[0] = target, Seen.FAILS
                return True
            if conclusion := self._why_not_reproduced():
                self._unreproduced = conclusion
                return False

    def distances(self) -> Iterator[int]:
        """Yields the revisions to visit. Each depends on what the earlier ones showed."""
        last, untestable = len(self._revisions) - 1, 0
        for distance in sorted({min(2**power, last) for power in range(last.bit_length() + 1)}):
            if distance not in self._seen:
                yield distance
            untestable = untestable + 1 if self._seen[distance] is Seen.UNTESTABLE else 0
            if untestable == _UNTESTABLE_STRIDES_TO_TURN_BACK:
                yield from self._borders()
        yield from self._borders()
        for _ in range(_SAMPLES):
            if not (gaps := self._gaps()):
                return
            # A revision is likelier to pass if it is near, and if its neighbours can be tested.
            yield sum(max(gaps, key=self._promise)) // 2
        yield from self._borders()

    def visit(self, at: int) -> Seen:
        """Runs a revision until it shows the failure, passes often enough, or gives no answer."""
        passes = silent = 0
        while at not in self._seen:
            trial = self._try(at)
            passes += trial.status is Status.PASSED
            silent += trial.status is not Status.PASSED
            if self._shows_target(trial):
                self._seen[at] = Seen.FAILS
            elif passes and self._chance_of_passing(passes) <= 1 - self._options.confidence:
                self._seen[at] = Seen.PASSES
            elif silent >= _RUNS_WITHOUT_AN_ANSWER + passes or trial.status is Status.BUILD_FAILED:
                self._seen[at] = Seen.UNTESTABLE
        return self._seen[at]

    def give_up(self, noun: str, stopped: str = "") -> Conclusion:
        """Concludes that no end passes, and says how far the search looked."""
        if self._unreproduced or not self._target:
            return self._unreproduced or Conclusion(Outcome.INCONCLUSIVE, stopped.strip())
        names, last = self._revisions, len(self._revisions) - 1
        failing = [at for at, seen in self._seen.items() if seen is Seen.FAILS]
        others = sorted(self._seen.keys() - failing)
        is_fix = self._options.find is Find.FIX
        kind, far = ("later", "as late as") if is_fix else ("earlier", "as far back as")
        if not last:
            reason = f"{names[0]} fails, and there is no {kind} {noun} to compare it with."
        else:
            reason = (
                f"{stopped}The search tried {len(self._seen) - 1} of "
                f"{counted(last, f'{kind} {noun}')}, {far} {names[max(self._seen)]}, and none "
                "passes."
            )
        if failing[1:]:
            reason += f" The same failure shows {far} {names[max(failing)]}."
        if others:
            reason += (
                f" {len(others)} could not be tested; the nearest, {names[others[0]]}, "
                f"{self._why(others[0])}."
            )
        if any(self._trials[at][-1].status is Status.FAILED for at in others):
            reason += " If another error is the same fault in other words, use --any-failure."
        oldest = names[0 if is_fix else max(failing)]
        return Conclusion(
            Outcome.INCONCLUSIVE, reason, failure=Failure(self._target.signature, oldest)
        )

    def _borders(self) -> Iterator[int]:
        """Halves each gap between a revision that fails and one that cannot be tested.

        That is where a feature was new and still worked.
        """
        while gaps := [it for it in self._gaps() if self._seen[it[0]] is not self._seen[it[1]]]:
            yield sum(gaps[0]) // 2
            if len(self._seen) > _SAMPLES + 4 * len(self._revisions).bit_length():
                return  # Where every other revision is broken, each visit makes a new border.

    def _gaps(self) -> list[tuple[int, int]]:
        return [(near, far) for near, far in pairwise(sorted(self._seen)) if far - near > 1]

    def _promise(self, gap: tuple[int, int]) -> float:
        near, far = gap
        is_testable = Seen.FAILS in (self._seen[near], self._seen[far])
        return (far - near - 1) / math.sqrt(far) * (1 if is_testable else 0.25)

    def _chance_of_passing(self, passes: int) -> float:
        """Returns the chance that a revision with the failure passes so many runs.

        It goes by the runs of those that have it. Beforehand, the failure is as likely to show in
        every run as to show at some rate above `repro_rate`.
        """
        runs = [it for at in self._seen if self._seen[at] is Seen.FAILS for it in self._trials[at]]
        fails = sum(map(self._shows_target, runs))
        misses = sum(it.status is Status.PASSED for it in runs)
        least = min(self._options.repro_rate, fails / (fails + misses))
        rates = [least + (1 - least) * step / _RATES for step in range(_RATES)] + [1.0] * _RATES
        weights = [rate**fails * (1 - rate) ** misses for rate in rates]
        missed = sum(it * (1 - rate) ** passes for it, rate in zip(weights, rates, strict=True))
        return missed / sum(weights)

    def _why_not_reproduced(self) -> Conclusion | None:
        trials, name, options = self._trials[0], self._revisions[0], self._options
        passes = sum(it.status is Status.PASSED for it in trials)
        failures = sum(it.status in FAILURES for it in trials)
        if failures >= _FAILURES_TO_CALL_UNSTABLE:
            return Conclusion(
                Outcome.INCONCLUSIVE,
                f"{name} failed {failures} times, each with a different error. Say which failure "
                "to look for with --expect, or accept them all with --any-failure.",
            )
        if passes >= max(options.passes_to_rule_out, 2) * (1 + failures):
            return Conclusion(
                Outcome.NOT_REPRODUCED,
                f"{name} passed {passes} of {len(trials)} runs, though it should fail. If the "
                f"failure shows in fewer than {options.repro_rate * 100:g}% of runs, lower "
                "--repro-rate.",
            )
        if len(trials) > _RUNS_WITHOUT_AN_ANSWER + 2 * (passes + failures):
            return Conclusion(
                Outcome.INCONCLUSIVE, f"{name} cannot be tested: it {self._describe(0)}."
            )
        return None

    def _why(self, at: int) -> str:
        return self._describe(at) if self._seen[at] is Seen.UNTESTABLE else ""

    def _describe(self, at: int) -> str:
        last = next(it for it in self._trials[at][::-1] if it.status is not Status.PASSED)
        detail = f" ({last.signature})" if last.status is Status.FAILED and last.signature else ""
        return why_untestable(last) + detail

    def _shows_target(self, trial: Trial) -> bool:
        return bool(self._target and self._target.is_shown_by(trial, self._options.any_failure))

    def _try(self, at: int) -> Trial:
        runs, seconds = self._options.max_runs, self._options.max_seconds
        if runs is not None and sum(map(len, self._trials.values())) >= runs:
            limit = f"--max-runs after {counted(runs, 'run')}"
        elif seconds is not None and self._elapsed_seconds() >= seconds:
            limit = f"--max-time after {seconds:g} s"
        else:
            self._trials.setdefault(at, []).append(trial := self._run(self._revisions[at]))
            return trial
        raise _BudgetSpentError(f"The search reached the limit of {limit}.")
