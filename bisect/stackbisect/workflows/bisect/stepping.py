"""`bisect --bad`: steps through releases, and then commits, to an end that passes."""

import time
from collections import defaultdict, deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

from stackbisect.journal.events.bisection import ProbeChosen, StepsTaken, carried_name
from stackbisect.journal.events.trials import TrialRan
from stackbisect.model.wording import count, some_of
from stackbisect.probes.base import Probe
from stackbisect.probes.commands import PytestSelection, ShellCommand
from stackbisect.runner.context import RunContext
from stackbisect.search.model import Conclusion, Find, Seen, Trial
from stackbisect.search.stepping import Stepped, find_passing_end
from stackbisect.sources.landmarks import Landmarks
from stackbisect.workflows.bisect.check import check_versions, lacks_check
from stackbisect.workflows.bisect.ends import (
    raise_if_machine_failed,
)
from stackbisect.workflows.bisect.failing_end import (
    BUILD_TRIES,
    probe_at_failing_end,
    read_step,
    sought_tests,
)
from stackbisect.workflows.bisect.loop import SharedSearch


class Stepping:
    """Finds ends that pass. Creating it runs the probes on the end that fails."""

    def __init__(
        self,
        shared: SharedSearch,
        context: RunContext,
        landmarks: Landmarks,
        probes: Sequence[Probe],
    ) -> None:
        self._shared, self._context, self._landmarks = shared, context, landmarks
        self._trials, self._start = shared.new_trials(context), landmarks.start
        self._ran: dict[str, list[TrialRan]] = defaultdict(list)
        label = context.source.label(self._start)
        self._probe, first = probe_at_failing_end(context, self._trials, probes, self._start, label)
        self._ran[self._start].append(first)
        shared.run.journal.append(ProbeChosen(self._probe.name))
        self._carried: Probe | None = None
        self._dead_ends: list[Conclusion] = []

    def passing_ends(self) -> Iterator[str]:
        """Yields commits that pass. Asking for another says that the last was no end after all.

        Commits are tried where no release passes, from the furthest release that fails.
        """
        furthest: str | None = self._start
        if self._landmarks.releases:
            furthest = yield from self._ends_among(self._landmarks.releases, "release")
        commits = self._landmarks.commits_beyond(furthest) if furthest else ()
        if commits or not self._dead_ends:
            yield from self._ends_among(commits, "commit")

    def conclusion(self) -> Conclusion:
        """Returns why there is no end, once `passing_ends` has run out."""
        raise_if_machine_failed(self._ran[self._start], [self._start])
        last = self._dead_ends[-1]
        reasons = [it.reason for it in self._dead_ends]
        failures = [it.failure for it in self._dead_ends if it.failure]
        if not failures:
            return last
        failure = next((it for it in failures[::-1] if it.first_seen != self._start), failures[0])
        return replace(
            last,
            reason=" ".join([*reasons, self._landmarks.caveat]).strip(),
            failure=replace(failure, first_seen=self._commit(failure.first_seen)),
        )

    def _ends_among(self, names: Sequence[str], kind: str) -> Generator[str, None, str | None]:
        """Yields those that pass. Returns the furthest that fails, or None if the search ends."""
        furthest = self._start
        while (stepped := self._step_through(names, kind)).passing:
            yield self._commit(furthest := stepped.passing)
            names = names[names.index(furthest) + 1 :]
        assert stepped.conclusion
        self._dead_ends.append(stepped.conclusion)
        failing = [it for it in stepped.visits[1:] if it.seen is Seen.FAILS]
        if failing:
            furthest = max(failing, key=lambda it: it.distance).revision
        return furthest if stepped.is_exhausted else None

    def _step_through(self, names: Sequence[str], kind: str) -> Stepped:
        options, run = self._shared.options, self._shared.run
        if names:
            way = "forward" if options.find is Find.FIX else "back"
            self._trials.printer.sum_up()
            self._context.progress.say(f"stepping {way} through {count(len(names), kind)}")
        earlier = {commit: deque(trials) for commit, trials in self._ran.items()}

        def run_once(name: str) -> Trial:
            commit = self._commit(name)
            trial = earlier[commit].popleft() if earlier.get(commit) else self._try(commit)
            return read_step(self._trials, self._shared.options, trial, self._ran[self._start])

        if options.max_runs:
            spent = len(run.journal.read(TrialRan)) - len(self._ran[self._start])
            options = replace(options, max_runs=max(options.max_runs - spent, 1))
        stepped = find_passing_end(
            [self._start, *names],
            run_once,
            options,
            lambda: time.monotonic() - self._context.started,
            kind,
        )
        self._trials.printer.sum_up()
        if self._carried:  # The search of the range decides for itself which check to carry.
            self._shared.runner.lay(self._context.spec.overlays)
            self._carried = None
        visits = tuple(replace(it, revision=self._commit(it.revision)) for it in stepped.visits)
        run.journal.append(StepsTaken(options.find, kind, visits, bool(stepped.passing)))
        return stepped

    def _commit(self, name: str) -> str:
        source = self._context.source
        return source.mirror.find_commit(name) or source.resolve(name)

    def _try(self, commit: str) -> TrialRan:
        """Runs the check. Once a revision lacks it, all get that of the failing end."""
        probe = self._carried or self._probe
        (trial,) = self._trials.run(probe, [commit], BUILD_TRIES)
        if not self._carried and self._lacks_check(trial) and self._carry_check_to(commit):
            return self._try(commit)
        self._ran[commit].append(trial)
        return trial

    def _lacks_check(self, trial: TrialRan) -> bool:
        seen, tests = trial.observation, self._sought_tests()
        is_whole = bool(seen.cases and seen.cases.complete and not seen.cases.unloaded)
        lacks_tests = is_whole and bool(tests) and all(seen.has(it) is None for it in tests)
        return trial.commit != self._start and (lacks_check(trial) or lacks_tests)

    def _carry_check_to(self, commit: str) -> bool:
        context, probe = self._context, self._probe
        if not isinstance(probe, ShellCommand | PytestSelection):
            return False
        versions = check_versions(context, probe, timed=False)
        if not (change := versions.change(commit, self._start, "A", self._sought_tests())):
            return False
        label = context.source.label(change.commit)
        context.progress.say(f"going on with the check of {label}: {some_of(change.files)}")
        context = context.with_overlays((*context.spec.overlays, change.overlay))
        self._shared.runner.lay(context.spec.overlays)
        self._carried = replace(probe, name=carried_name(probe.name, label))
        return True

    def _sought_tests(self) -> list[str]:
        return sought_tests(self._trials, self._shared.options, self._ran[self._start])
