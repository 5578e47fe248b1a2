"""Drives the search of a range: asks it what to try, runs that, and tells it the results."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from stackbisect.failures.exit_status import as_regression
from stackbisect.journal.attempts import ReplayLog
from stackbisect.journal.directory import RunDirectory
from stackbisect.journal.events.bisection import without_carried
from stackbisect.journal.events.trials import TrialRan
from stackbisect.model.observation import Device, Observation, Verdict
from stackbisect.model.wording import count, some_of
from stackbisect.probes.base import Probe
from stackbisect.probes.training import Training, diverges
from stackbisect.runner.context import RunContext
from stackbisect.runner.trials import TrialRunner
from stackbisect.search.engine import Search
from stackbisect.search.model import (
    CONFIRMING,
    Conclusion,
    Find,
    History,
    Options,
    Outcome,
    Status,
    Step,
    Trial,
)
from stackbisect.sources.releases import ReleaseOrigin
from stackbisect.sources.reverts import GitReverts
from stackbisect.suite.divergence.verdict import DIVERGES
from stackbisect.workflows.bisect.ahead import Lookahead, build_side_by_side
from stackbisect.workflows.bisect.cases import (
    WHOLE,
    Focus,
    Traced,
    broken_tests,
    combine,
    failing_otherwise,
    goes_with,
    set_aside,
)
from stackbisect.workflows.bisect.ends import Ends
from stackbisect.workflows.bisect.hints import with_hints
from stackbisect.workflows.bisect.progress import TrialPrinter
from stackbisect.workflows.bisect.shortcuts import (
    ShortcutMisledError,
    Shortcuts,
    check_ends_despite_shortcuts,
    drop_shortcuts,
)
from stackbisect.workflows.bisect.training import find_every_change
from stackbisect.workflows.bisect.trials import Patterns, Trials, TrialsOn

_CACHE_LOOKUPS = 256  # Each costs a call to git, which would add up on a long history.
_BUILD_TRIES_WHEN_SOUGHT = 2  # Builds can be flaky too.
_RUNS_TO_SET_A_TEST_ASIDE = 3
_MOST_SEARCHES = 8
_LAST_TWO = 2


@dataclass(frozen=True)
class _Run:
    """A trial as it was journalled, and what it means for the check as a whole."""

    ran: TrialRan
    whole: Trial


class SearchLoop:
    """Runs the trials that a `Search` asks for, until it concludes.

    Where the check is made of tests, there is a search for each that broke. They share their
    trials, so that tests which broke together cost no more than one.
    """

    def __init__(
        self,
        context: RunContext,
        trials: TrialsOn[Any],
        ends: Ends,
        history: History,
        options: Options,
        replay: ReplayLog,
        is_built: Callable[[str], bool] = lambda _: False,
    ) -> None:
        self._is_built, self._replay = is_built, replay
        self._context, self._trials, self._ends, self._history = context, trials, ends, history
        first = [_Run(it, trials.meaning_as_a_whole(it)) for it in (ends.passing, ends.failing)]
        trials.timed |= all(run.whole.metric is not None for run in first)
        self._options = replace(options, by_metric=trials.timed)
        self._of_commits = isinstance(trials.runner, TrialRunner)
        # A whole release is too much to revert.
        can_revert = self._of_commits and not isinstance(context.source.origin, ReleaseOrigin)
        self._reverts = GitReverts(context.source, history) if can_revert else None
        self._lookahead = None
        if isinstance(trials.runner, TrialRunner) and not trials.timed:
            self._lookahead = Lookahead(trials.runner, history.new if can_revert else None)
        self._plain_focus = replace(WHOLE, lost_program=_has_lost_its_program(ends, options))
        if isinstance(ends.probe, Training):
            self._plain_focus = replace(self._plain_focus, divergence=DIVERGES)
        self._counted = first[:1] if self._plain_focus.lost_program else first
        self._discarded = 0
        self._traced: list[Traced] = []
        self._purpose, self._suspects = "", 0
        self._focus_on(self._plain_focus)

    def conclude(self, sought: Sequence[str] = ()) -> Conclusion:
        """Runs every search to its end, and returns their combined conclusion.

        If all of the `sought` tests fail at both ends, no rarer failure is waited for.
        """
        conclusion = self._trace(sought)
        if not self._found_a_divergence(conclusion):
            return conclusion
        how = (self._history, self._options.find, self._trials, self._search_again)
        try:
            return find_every_change(conclusion, self._ends, *how)
        finally:
            self._trials.printer.sum_up()

    def _found_a_divergence(self, conclusion: Conclusion) -> bool:
        failure = conclusion.failure
        return bool(conclusion.culprits and failure and failure.signature.startswith(DIVERGES))

    def _search_again(self, ends: Ends, history: History) -> Conclusion | None:
        """Searches a part of the range within what is left of the budget, if anything is."""
        self._discarded += 2  # The runs at its ends.
        if self._is_spent():
            return None
        most = self._options.max_runs
        options = replace(self._options, max_runs=most and most - self._runs + 2)
        self._say(f"looking for another change, against {ends.passing.label}")
        loop = SearchLoop(
            self._context, self._trials, ends, history, options, self._replay, self._is_built
        )
        conclusion = loop._trace(())
        self._discarded += loop._runs - 2
        return conclusion

    @property
    def _runs(self) -> int:
        return len(self._counted) + self._discarded

    def _trace(self, sought: Sequence[str]) -> Conclusion:
        while True:
            try:
                conclusion, focus = self._search_to_its_end(sought), self._trials.focus
            finally:
                self._trials.printer.sum_up()
            self._traced.append(self._as_traced(focus, conclusion))
            # What else a release brings is looked into for one culprit only.
            is_enough = conclusion.culprits and not self._of_commits
            is_last = len(self._traced) == _MOST_SEARCHES or self._is_spent() or is_enough
            if is_last or not (left := self._untraced()):
                break
            self._focus_on(self._narrowed(focus, left[0]))
        main = next((it for it in self._traced if it.conclusion.culprits), self._traced[0])
        self._trials.focus = main.focus
        at_failing_end = self._seen_at(self._ends.failing)
        untraced = list(filter(None, self._untraced()))
        combined = combine(self._traced, untraced, at_failing_end, self._history)
        return self._with_its_pattern(combined) if self._found_a_divergence(combined) else combined

    def _with_its_pattern(self, found: Conclusion) -> Conclusion:
        """Narrows the focus from any divergence to the culprit's, if its runs all show one.

        A part of a diff that diverges in another way is then not taken for the cause. The failing
        end may have later changes too, and counts all the same.
        """
        culprit = found.culprits[0].commit
        side = self._history.parents[culprit] if self._options.find is Find.FIX else [culprit]
        runs = (it.ran.observation for it in self._counted if it.ran.commit in side)
        patterns = {it.signature for it in runs if diverges(it)}
        if len(patterns) != 1 or found.failure is None:
            return found
        pattern, end = patterns.pop(), self._ends.failing.commit
        self._trials.focus = replace(self._trials.focus, divergence=pattern, only_at=end)
        return replace(found, failure=replace(found.failure, signature=pattern))

    def _as_traced(self, focus: Focus, conclusion: Conclusion) -> Traced:
        runs = [run.ran.observation for run in self._counted]
        tests = tuple(it for it in self._untraced() if it and goes_with(focus, it, runs))
        latest = self._seen_at(self._ends.failing)[-1:]
        is_gone = not any(seen.has(test) for seen in latest for test in tests)
        is_other = conclusion.failure and conclusion.failure.signature != focus.signature
        return Traced(focus, tests, conclusion, strays=bool(is_gone and is_other))

    def _search_to_its_end(self, sought: Sequence[str]) -> Conclusion:
        while True:
            if not (self._traced or self._trials.focus.tests):
                self._choose_focus(sought)
                if self._fail_at_both_ends(sought):
                    return Conclusion(Outcome.NOT_REPRODUCED, "")
            decision = self._search.decide(time.monotonic() - self._context.started)
            if self._confirm_shortcuts(decision):
                continue
            if isinstance(decision, Conclusion):
                return decision
            self._announce(decision)
            self._take(decision)

    def _fail_at_both_ends(self, tests: Sequence[str]) -> bool:
        """Returns whether these tests are set aside, and nothing else fails at the failing end."""
        aside, runs = self._trials.focus.aside, self._seen_at(self._ends.failing)
        is_same = all({*tests} <= {*it.findings} <= aside for it in runs)
        return bool(tests) and len(runs) >= _RUNS_TO_SET_A_TEST_ASIDE and is_same

    def _choose_focus(self, sought: Sequence[str]) -> None:
        """Sets aside what fails at the passing end, and takes the first test that broke."""
        passing, focus = self._ends.passing, self._plain_focus
        if any(it.verdict.is_failure for it in self._seen_at(self._ends.failing)):
            while (usual := set_aside(self._seen_at(passing))).aside:
                if len(self._seen_at(passing)) >= _RUNS_TO_SET_A_TEST_ASIDE or self._is_spent():
                    runs = map(self._seen_at, (self._ends.failing, passing))
                    focus = replace(usual, aside=usual.aside - failing_otherwise(sought, *runs))
                    break
                self._try((passing.commit,))
        if focus.aside and not self._trials.focus.aside:
            tests = some_of(sorted(focus.aside))
            self._say(f"setting aside what fails at {passing.label} too: {tests}")
        if broken := self._broken(focus):
            focus = self._narrowed(focus, broken[0])
        if focus != self._trials.focus:
            self._focus_on(focus)

    def _broken(self, focus: Focus) -> list[str]:
        """Returns the tests that broke, or none if the user has said which failure counts."""
        is_chosen = self._options.any_failure or self._trials.patterns.expect
        return [] if is_chosen else broken_tests(self._seen_at(self._ends.failing), focus.aside)

    def _untraced(self) -> list[str]:
        """Returns the broken tests that have had no search yet.

        An empty name stands for a failure that no test accounts for.
        """
        done = {test for it in self._traced for test in it.tests or ("",)}
        runs = self._seen_at(self._ends.failing)
        rest = [""] if sum(it.verdict.is_failure and not it.findings for it in runs) > 1 else []
        return [it for it in [*self._broken(self._trials.focus), *rest] if it not in done]

    def _narrowed(self, focus: Focus, test: str) -> Focus:
        if self._traced and test:
            self._say(f"looking for what changed {test}")
        runs = map(self._seen_at, (self._ends.failing, self._ends.passing))
        return focus.on([test] if test else [], *runs)

    def _seen_at(self, end: TrialRan) -> list[Observation]:
        return [run.ran.observation for run in self._counted if run.ran.commit == end.commit]

    def _focus_on(self, focus: Focus) -> None:
        self._trials.focus = focus
        self._shortcuts = Shortcuts(self._history, self._options)
        for run in self._counted:
            self._shortcuts.record(self._read(run), bool(run.ran.shortcut))
        self._search = self._start()

    def _read(self, run: _Run) -> Trial:
        return self._trials.focus.read(run.whole, run.ran.observation)

    def _confirm_shortcuts(self, decision: Step | Conclusion) -> bool:
        """Repeats on plain builds the shortcut trials that the decision rests on.

        Returns whether there were any, in which case the search must decide anew.
        """
        if isinstance(decision, Step):
            grounds = decision.commits if decision.purpose == CONFIRMING else ()
        elif decision.outcome is Outcome.INCONCLUSIVE and self._is_spent():
            return False
        else:
            grounds = tuple(self._shortcuts.grounds(decision))
        unconfirmed = self._shortcuts.take_unconfirmed(grounds)
        for commit in unconfirmed:
            self._trials.runner.build_plainly(commit)
        if not unconfirmed:
            return False
        self._keep([run for run in self._counted if run.ran.commit not in unconfirmed])
        for commit in unconfirmed:
            if not self._is_spent():
                self._say(f"confirming {self._label(commit)} with a plain build")
                self._try((commit,))
            if self._shortcuts.is_surprising(commit) and not self._is_spent():
                self._try((commit,))
            self._shortcuts.raise_if_misled(commit)
        return True

    def _label(self, commit: str) -> str:
        return self._context.source.label(commit)

    def _is_spent(self) -> bool:
        """Returns whether --max-runs or --max-time has been reached."""
        runs, seconds = self._options.max_runs, self._options.max_seconds
        return (runs is not None and self._runs >= runs) or (
            seconds is not None and time.monotonic() - self._context.started >= seconds
        )

    def _take(self, step: Step) -> None:
        """Runs a step's trials, or those that an earlier attempt ran at this point.

        A step depends on costs and on the cache, so a resumed run must retrace its earlier ones.
        """
        key = f"step {self._ends.probe.name} {self._history.old} {self._history.new}"
        if step.purpose == CONFIRMING:
            self._replay.drop_unchecked(key)
        earlier = self._replay.recall(key)
        if not earlier:
            self._replay.note(key, step.commits)
            time.sleep(step.pause)
        for commit in (commits := earlier or step.commits):
            self._prepare(commit, step)
        again = bool(earlier) and self._replay.has(key)
        self._try(commits, again, replace(step, commits=tuple(commits)))

    def _narrows(self, step: Step) -> bool:
        return step.suspects_left > 1 and not self._search.seeks_build

    def _likely_next(self, commit: str) -> Iterator[str]:
        """Yields what the search tries next if the commit is like the one end, or the other."""
        for end in (self._ends.passing, self._ends.failing):
            search, run = self._replayed(), _Run(end, self._trials.patterns.meaning(end))
            search.record(replace(self._read(run), commit=commit))
            if isinstance(step := search.decide(), Step) and step.suspects_left > _LAST_TWO:
                yield from step.commits

    def _prepare(self, commit: str, step: Step) -> None:
        """Discards the commit's build, if the step needs a new one.

        It does where the build itself is in question, and where a shortcut would confirm an answer.
        The revision that divides the last two suspects is the culprit or its parent.
        """
        runner, last = self._trials.runner, self._last_trial(commit)
        if last and last.status is Status.BUILD_FAILED:
            runner.forget(commit)
        elif last and self._search.seeks_build:
            runner.distrust(commit)
        is_reverted = self._reverts and commit in self._reverts.made
        is_last = step.suspects_left == _LAST_TWO and not last
        if self._of_commits and (is_reverted or is_last or step.purpose == CONFIRMING):
            runner.build_plainly(commit)

    def _last_trial(self, commit: str) -> Trial | None:
        return next((it.whole for it in self._counted[::-1] if it.ran.commit == commit), None)

    def _try(self, commits: tuple[str, ...], again: bool = False, step: Step | None = None) -> None:
        """Runs a trial of each commit, and records it with the search.

        With `again`, the trials are known to have finished in an earlier attempt, and need no
        builds.
        """
        trials = self._trials
        is_first = not any(map(self._last_trial, commits))
        tries = _BUILD_TRIES_WHEN_SOUGHT if self._search.seeks_build and is_first else 1
        crowded = min(len(commits), trials.jobs) > 1 and not trials.timed
        beside = False
        if self._lookahead and is_first and step and self._narrows(step):
            beside = self._lookahead.narrowing(step, lambda: self._likely_next(commits[0]))
        elif self._lookahead:
            self._lookahead.alone(commits)
        for ran in trials.run(self._ends.probe, commits, tries, again=again):
            run = _Run(ran, replace(trials.meaning_as_a_whole(ran), crowded=crowded or beside))
            self._counted.append(run)
            self._search.record(trial := self._read(run))
            self._shortcuts.record(trial, bool(ran.shortcut))
            if self._lookahead:
                self._lookahead.record(run.whole)
            if beside and ran.ran and not (self._is_seen_alone(trial) or self._is_spent()):
                self._try((ran.commit,))  # Or the build beside it could make it untestable.

    def _is_seen_alone(self, trial: Trial) -> bool:
        """Returns whether a run that had the machine to itself has ended as this one did."""
        alone = (self._read(it) for it in self._counted if not it.whole.crowded)
        return any((it.status, it.signature) == (trial.status, trial.signature) for it in alone)

    def _start(self) -> Search:
        commits = self._history.parents
        asked = commits if len(commits) <= _CACHE_LOOKUPS else ()
        self._cached = list(filter(self._is_built, asked))
        return self._replayed()

    def _replayed(self) -> Search:
        """Returns a new search that has been told of the runs so far."""
        options = self._options
        budget = options.max_runs and max(options.max_runs - self._discarded, 1)
        options = replace(options, jobs=self._trials.jobs, max_runs=budget)
        search = Search(self._history, options, self._cached, self._reverts)
        for run in self._counted:
            search.record(self._read(run))
        return search

    def _keep(self, runs: Sequence[_Run]) -> None:
        """Restarts the search with only these runs. The others still count against the budget."""
        self._discarded += len(self._counted) - len(runs)
        self._counted = list(runs)
        self._search = self._start()

    def _announce(self, step: Step) -> None:
        """Prints a heading when the purpose changes, or the range has shrunk for a new revision.

        A flaky check moves the count of suspects with every run, which is not worth a line.
        """
        self._context.progress.expect(self._trials.seconds_left(step))
        is_new = not all(map(self._last_trial, step.commits))
        if step.purpose != self._purpose or (is_new and step.suspects_left != self._suspects):
            self._purpose, self._suspects = step.purpose, step.suspects_left
            self._say(f"{step.purpose} ({count(step.suspects_left, 'suspect')} left)")

    def _say(self, heading: str) -> None:
        self._trials.printer.sum_up()
        self._context.progress.say(heading)


def _has_lost_its_program(ends: Ends, options: Options) -> bool:
    """Returns whether the old end passes, and the new end lacks the check's program."""
    new = ends.failing.observation
    is_good = options.find is Find.REGRESSION and ends.passing.observation.verdict is Verdict.PASS
    return is_good and as_regression(new) != new


@dataclass(frozen=True)
class SharedSearch:
    """What all the rounds of a bisection share."""

    run: RunDirectory
    runner: TrialRunner
    options: Options
    patterns: Patterns
    device: Device | None
    printer: TrialPrinter

    def new_trials(self, context: RunContext) -> Trials:
        return Trials(context, self.runner, self.options, self.patterns, self.device, self.printer)


class Round:
    """One search of a range, with one version of the check.

    Creating it runs the check at both ends, so the runner must already hold the context's overlays.
    """

    def __init__(
        self, shared: SharedSearch, context: RunContext, history: History, probes: Sequence[Probe]
    ) -> None:
        self.shared, self.context, self.history, self._probes = shared, context, history, probes
        self.trials = shared.new_trials(context)
        self._order = [history.old, history.new][:: -1 if shared.options.find is Find.FIX else 1]
        self._check_ends()

    @property
    def old(self) -> TrialRan:
        return self.ends.failing if self.shared.options.find is Find.FIX else self.ends.passing

    @property
    def new(self) -> TrialRan:
        return self.ends.passing if self.shared.options.find is Find.FIX else self.ends.failing

    @property
    def ran(self) -> list[TrialRan]:
        """All the trials so far with this version of the check."""
        trials = self.shared.run.journal.read(TrialRan)
        return [it for it in trials if it.probe == self.ends.probe.name]

    def conclude(self, sought: Sequence[str] = ()) -> Conclusion:
        """Searches the range, and starts over without shortcuts if one has misled the search.

        `sought` are the tests for whose sake the check was carried, if it was.
        """
        run, options = self.shared.run, self.shared.options
        while True:
            check = without_carried(self.ends.probe.name)
            every = [it for it in run.journal.read(TrialRan) if without_carried(it.probe) == check]
            spent = len(every) - len(self._order)
            left = replace(options, max_runs=options.max_runs and max(options.max_runs - spent, 1))
            is_built = self.shared.runner.is_built
            history = with_hints(self.history, self.ends, self.context, run)
            loop = SearchLoop(
                self.context, self.trials, self.ends, history, left, run.replay, is_built
            )
            try:
                return loop.conclude(sought)
            except ShortcutMisledError as error:
                reason = f"The plain build of {self.context.source.label(error.commit)}"
                drop_shortcuts(self.context, self.trials, run, f"{reason} behaves differently")
            self._check_ends()

    def _check_ends(self) -> None:
        build_side_by_side(self.shared.runner, self._order)
        self.ends = check_ends_despite_shortcuts(
            self.context, self.trials, self._probes, self._order, self.shared.run
        )
