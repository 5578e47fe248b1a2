"""The progress lines of a search: one for each revision that is tried, and totals for repeats.

What a run saw is printed the first time that it is seen. The journal and the logs have every run.
"""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median

from stackbisect.journal.events.trials import TrialRan
from stackbisect.model.observation import Observation, Verdict
from stackbisect.model.progress import Progress
from stackbisect.model.wording import count
from stackbisect.search.quantities import show
from stackbisect.system.text import clipped

_Ending = tuple[Verdict, str]  # With the cause, unless it is a pass.
_LONGEST_SILENCE = 60  # In seconds. Some CI services end a job that prints nothing for long.
_LONGEST_SUMMARY = 120  # The answer has the whole of the one that it rests on.
_USERS_OWN = {
    "run": "the check",
    "script": "the script",
    "train": "the training",
    "build": "the build",
}
_VERBS = {
    Verdict.PASS: "passed",
    Verdict.WRONG: "failed",
    Verdict.CRASH: "crashed",
    Verdict.HANG: "timed out",
    Verdict.SLOW: "was too slow",
    Verdict.AT_RISK: "found a risk",
    Verdict.BUILD_FAILED: "had no build to run on",
    Verdict.INFRA: "met an infrastructure error",
    Verdict.NOT_RUN: "did not run",
}


def describe_verdict(probe: str, verdict: Verdict) -> str:
    """Returns the verdict as a clause, such as "the check failed"."""
    if verdict is Verdict.BUILD_FAILED:
        return "the build failed"
    return f"{_check_name(probe)} {_VERBS[verdict]}"


def _check_name(probe: str) -> str:
    """Returns what a user calls the probe. One that was carried from a revision names it."""
    name, _, carried_from = probe.partition("@")
    if name == "train" and carried_from:
        return f"the training, against {carried_from},"
    name = _USERS_OWN.get(name, name)
    return f"{name} of {carried_from}" if carried_from else name


class TrialPrinter:
    """Prints trials as they end. Threads may share one.

    A repeat is only counted, until `sum_up` or the next new revision. One that ends in a new way
    is also printed at once.
    """

    def __init__(self, progress: Progress) -> None:
        self._progress, self._lock = progress, threading.Lock()
        self._last_line_at = time.monotonic()
        self._endings: dict[tuple[str, str, str | None], set[_Ending]] = defaultdict(set)
        self._repeats: dict[tuple[str, str], list[TrialRan]] = defaultdict(list)
        self._tried: set[str] = set()
        self._unprinted: set[str] = set()  # The commits with repeats that were only counted.
        self._summaries: set[str] = set()
        self._first_failing: dict[str, str] = {}  # By summary, the revision that showed it first.

    def starting(self, commits: Sequence[str]) -> None:
        """Sums up the repeats so far, before a new revision or after a long silence."""
        is_overdue = time.monotonic() - self._last_line_at > _LONGEST_SILENCE
        if is_overdue or not self._tried.issuperset(commits):
            self.sum_up()

    def show(self, trial: TrialRan, summary: bool = True) -> None:
        """Prints or counts the trial. Without `summary`, only its verdict is printed."""
        seen, key = trial.observation, (trial.commit, trial.probe, trial.shortcut)
        cause = "" if seen.verdict is Verdict.PASS else seen.signature or seen.summary
        ending = (seen.verdict, cause)
        with self._lock:
            self._tried.add(trial.commit)
            if endings := self._endings[key]:
                self._repeats[trial.commit, trial.probe].append(trial)
            if ending in endings:
                self._unprinted.add(trial.commit)
            else:
                endings.add(ending)
                verdict = describe_verdict(trial.probe, seen.verdict)
                self._say(f"  {trial.label}: {self._describe(trial) if summary else verdict}")

    def show_totals(self, trials: Sequence[TrialRan]) -> None:
        """Prints one line for a revision's trials of many probes."""
        verdicts = Counter(trial.observation.verdict for trial in trials).most_common()
        totals = ", ".join(f"{number} {_VERBS[verdict]}" for verdict, number in verdicts)
        self._say(f"  {trials[0].label}: of {count(len(trials), 'check')}, {totals}")

    def sum_up(self) -> None:
        """Prints a line for each revision that was repeated since the last call."""
        with self._lock:
            for trials in self._repeats.values():
                first, runs = trials[0], [it.observation for it in trials]
                if first.commit in self._unprinted:
                    self._say(f"  {first.label}: {_describe_repeats(first.probe, runs)}")
            self._repeats.clear()
            self._unprinted.clear()

    def _say(self, line: str) -> None:
        self._last_line_at = time.monotonic()
        self._progress.say(line)

    def _describe(self, trial: TrialRan) -> str:
        seen = trial.observation
        verdict = describe_verdict(trial.probe, seen.verdict)
        if _is_measurement(seen):  # To say that a slow revision "passed" would mislead.
            prefix = "" if trial.probe in _USERS_OWN else f"{_check_name(trial.probe)}: "
            return prefix + seen.summary
        if seen.verdict.is_failure:
            self._first_failing.setdefault(seen.summary, trial.label)
        if seen.summary not in self._summaries:
            self._summaries.add(seen.summary)
            return f"{verdict}: {clipped(seen.summary, _LONGEST_SUMMARY)}"
        if seen.verdict.is_failure and len(self._first_failing) > 1:
            return f"{verdict} (in the same way as {self._first_failing[seen.summary]})"
        return verdict


def _is_measurement(seen: Observation) -> bool:
    return seen.verdict is Verdict.PASS and seen.metric is not None


def _describe_repeats(probe: str, runs: Sequence[Observation]) -> str:
    if all(_is_measurement(it) and it.unit == runs[0].unit for it in runs):
        middle = median(it.metric for it in runs if it.metric is not None)
        how_many = f"median of {len(runs)} runs" if runs[1:] else "1 more run"
        return f"the metric is {show(middle, runs[0].unit)} ({how_many})"
    if len(runs) == 1:
        return f"{describe_verdict(probe, runs[0].verdict)} (1 more run)"
    (usual, times), *others = Counter(it.verdict for it in runs).most_common()
    rest = "".join(f", {_VERBS[verdict]} ({number})" for verdict, number in others)
    return f"{describe_verdict(probe, usual)} ({times} of {len(runs)} runs){rest}"
