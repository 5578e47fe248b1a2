"""Lets shortcuts steer a search, and keeps them out of its answer.

Each revision that an answer rests on is built plainly, and its trials on a shortcut are replaced
by new ones. Where those tell another story, the search starts over without shortcuts.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from stackbisect.jobs.bisect_ends import Ends, check_ends
from stackbisect.jobs.bisect_trials import Trials
from stackbisect.jobs.setup import Setup
from stackbisect.probes.base import Probe
from stackbisect.record.bisection import ShortcutsDropped
from stackbisect.record.directory import RunDirectory
from stackbisect.search.model import Conclusion, History, Options, Outcome, Status, Trial

# In a shorter range, nearly every revision that is tried must be built plainly anyway.
_FEWEST_TO_LAY_OVER = 3
_FEWEST_FOR_QUICK_FLAGS = 8
_SURPRISES_OF_A_FLAKY_CHECK = 5


class MisledError(Exception):
    """A revision's plain build does not behave as its shortcut did."""

    def __init__(self, commit: str) -> None:
        self.commit = commit


def allow_shortcuts(trials: Trials, history: History, probes: Sequence[Probe]) -> None:
    bench, size = trials.bench, len(history.parents)
    if size >= _FEWEST_TO_LAY_OVER and not trials.timed:
        bench.shortcuts = bench.stack.shortcuts(bench.builder, size >= _FEWEST_FOR_QUICK_FLAGS)
    if len(probes) > 1:  # The ends choose the probe, and nothing would confirm that choice.
        bench.build_plainly(history.old)
        bench.build_plainly(history.new)


def drop_shortcuts(setup: Setup, trials: Trials, run: RunDirectory, reason: str) -> None:
    setup.progress.say(f"{reason}: going on without shortcuts")
    run.journal.append(ShortcutsDropped(reason))
    trials.bench.end_shortcuts()


def check_ends_soundly(
    setup: Setup, trials: Trials, probes: Sequence[Probe], order: Sequence[str], run: RunDirectory
) -> Ends:
    """As `check_ends`, but a shortcut can neither hide the failure nor be timed."""
    ends = check_ends(setup, trials, probes, order, run)
    both = (ends.passing, ends.failing)
    is_timed = all(trial.observation.metric is not None for trial in both)
    if is_timed:
        trials.bench.end_shortcuts()
    if not any(trial.shortcut for trial in both) or (ends.differ and not is_timed):
        return ends
    for end in order:
        trials.bench.build_plainly(end)
    ends = check_ends(setup, trials, probes, order, run)
    if ends.differ and not is_timed:
        drop_shortcuts(setup, trials, run, "Only the plain builds of the ends differ")
    return ends


class Shortcuts:
    """What one search has seen on shortcuts, and whether plain builds bear it out."""

    def __init__(self, history: History, options: Options) -> None:
        self._history, self._any_failure = history, options.any_failure
        self._seen: dict[tuple[str, bool], set[tuple[Status, str]]] = defaultdict(set)
        self._unconfirmed: set[str] = set()
        self._surprises = 0

    def record(self, trial: Trial, on_shortcut: bool) -> None:
        if on_shortcut:
            self._unconfirmed.add(trial.commit)
        if trial.status is not Status.INFRA:
            way = "" if self._any_failure or trial.status is Status.PASSED else trial.signature
            self._seen[trial.commit, on_shortcut].add((trial.status, way))

    def take_unconfirmed(self, commits: Iterable[str]) -> list[str]:
        """Those with trials on a shortcut, which the caller is to replace."""
        taken = [commit for commit in dict.fromkeys(commits) if commit in self._unconfirmed]
        self._unconfirmed.difference_update(taken)
        return taken

    def grounds(self, conclusion: Conclusion) -> list[str]:
        """The revisions that a conclusion rests on."""
        history = self._history
        if conclusion.outcome not in (Outcome.FOUND, Outcome.RANGE):
            return [history.new, history.old, *history.merge_bases]
        named = [*(culprit.commit for culprit in conclusion.culprits), *conclusion.candidates]
        return [*named, *(parent for it in named for parent in history.parents.get(it, ()))]

    def is_surprising(self, commit: str) -> bool:
        plain, shortcut = self._seen[commit, False], self._seen[commit, True]
        return bool(plain and shortcut) and plain.isdisjoint(shortcut)

    def raise_if_misled(self, commit: str) -> None:
        """A flaky check gives surprises of its own, and is allowed a few."""
        if self.is_surprising(commit):
            self._surprises += 1
            is_flaky = any(len(answers) > 1 for answers in self._seen.values())
            if self._surprises > (_SURPRISES_OF_A_FLAKY_CHECK if is_flaky else 0):
                raise MisledError(commit)
