"""Runs the probes at the two ends of the range, and chooses the one to search with."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stackbisect.failures.exit_status import could_not_start
from stackbisect.journal.directory import RunDirectory
from stackbisect.journal.events.bisection import ProbeChosen
from stackbisect.journal.events.trials import TrialRan
from stackbisect.model.errors import InfraError, UsageError
from stackbisect.model.observation import Obstacle, Verdict
from stackbisect.model.wording import count
from stackbisect.probes.base import Probe
from stackbisect.probes.kernel_load import on_equal_terms, paired, was_overruled
from stackbisect.probes.training import Training
from stackbisect.runner.context import RunContext
from stackbisect.workflows.bisect.trials import Trials

_SHOWN_IN_FULL = 8
_BUILD_TRIES_AT_AN_END = 3  # Builds can be flaky too, and a failed end decides the whole search.


@dataclass(frozen=True)
class Ends:
    """One probe at the end that should pass, and at the end that should fail."""

    probe: Probe
    passing: TrialRan
    failing: TrialRan

    @property
    def differ(self) -> bool:
        """Whether the probe tells the ends apart, as a whole or by one of its tests."""
        should_pass, should_fail = self.passing.observation, self.failing.observation
        if should_pass.verdict is Verdict.PASS:
            return should_fail.verdict.is_failure
        return any(should_pass.has(it) is False for it in should_fail.findings)

    @property
    def seconds(self) -> float:
        """What it costs at both ends. A check of the suite has its share of a launch, and only the
        failing end's launch is sure to be shared by all."""
        passing = self.failing if self.probe.traits.in_suite else self.passing
        return passing.seconds + self.failing.seconds


def check_ends(
    context: RunContext,
    trials: Trials,
    probes: Sequence[Probe],
    order: Sequence[str],
    run: RunDirectory,
) -> Ends:
    """Runs the probes at both ends, and returns the results of the one to search with.

    `order` is the end that should pass, then the one that should fail.
    """
    context.progress.say("checking both ends")
    if trials.jobs > 1 and not context.spec.build_command:
        trials.build(order, _BUILD_TRIES_AT_AN_END)
    suite = _Comparison(context, trials, paired(probes), order).run()
    chosen = choose_probe(suite)
    raise_if_check_is_broken(chosen, context.source.origin.local)
    others = [ends.probe.name for ends in suite if ends.differ and ends is not chosen]
    run.journal.append(ProbeChosen(chosen.probe.name, tuple(others)))
    if len(suite) > 1:
        also = f"; the ends also differ in {', '.join(others)}" if others else ""
        context.progress.say(f"searching with {chosen.probe.name}{also}")
    return chosen


class _Comparison:
    """Runs probes at the two ends.

    Of many checks of the suite, only one that fails at the failing end can tell the ends apart. So
    the others run at the passing end only if nothing else does, when a metric or a rare failure may
    be sought with any of them.
    """

    def __init__(
        self, context: RunContext, trials: Trials, probes: Sequence[Probe], order: Sequence[str]
    ) -> None:
        self._say, self._trials, self._probes = context.progress.say, trials, probes
        self._order, self._is_long = order, len(probes) > _SHOWN_IN_FULL
        self._at_failing_end: dict[str, TrialRan] = {}
        self._compared: dict[str, Ends] = {}
        self._lacks_a_build = False

    def run(self) -> list[Ends]:
        """Returns the probes that ran at both ends, in the order given."""
        self._run_at_failing_end([it for it in self._probes if self._is_one_of_many(it)])
        spared = {name for name, it in self._at_failing_end.items() if _is_uneventful(it)}
        self._compare([it for it in self._probes if it.name not in spared])
        if not (self._lacks_a_build or any(it.differ for it in self._compared.values())):
            self._compare([it for it in self._probes if it.name in spared])
        first = self._probes[0]
        if self._lacks_a_build and first.name not in self._compared:
            self._compared.clear()  # A failed build fails every probe alike: the first will do.
            self._compare([first])
        suite = [self._compared[it.name] for it in self._probes if it.name in self._compared]
        self._trials.printer.sum_up()
        if self._is_long and not self._lacks_a_build:
            self._show_totals(suite)
        return suite

    def _is_one_of_many(self, probe: Probe) -> bool:
        return self._is_long and probe.traits.in_suite

    def _run_at_failing_end(self, checks: Sequence[Probe]) -> None:
        for number, check in enumerate(checks):
            trial = self._trial(check, self._order[1], checks[number + 1 :])
            self._at_failing_end[check.name] = trial
            if self._lacks_a_build:
                return

    def _compare(self, probes: Sequence[Probe]) -> None:
        for number, probe in enumerate(probes):
            later = () if self._lacks_a_build else probes[number + 1 :]
            self._compared[probe.name] = self._at_both_ends(probe, later)
            if self._lacks_a_build:
                return

    def _at_both_ends(self, probe: Probe, later: Sequence[Probe]) -> Ends:
        # One after the other: failures are read against the passing end's output, and the user's
        # build of one end may replace that of the other.
        passing_end, failing_end = self._order
        if isinstance(probe, Training) and not probe.reference:
            probe, _ = self._trials.record_reference(probe, passing_end, _BUILD_TRIES_AT_AN_END)
        passing = self._trial(probe, passing_end, later)
        if was_overruled(passing.observation):
            probe = on_equal_terms(probe, [passing.observation])
        failing = self._at_failing_end.get(probe.name) or self._trial(probe, failing_end, later)
        if self._is_one_of_many(probe) and not all(map(_is_uneventful, (passing, failing))):
            self._trials.show(passing)
            self._trials.show(failing)
        probe = on_equal_terms(probe, [passing.observation, failing.observation])
        return Ends(probe, passing, failing)

    def _trial(self, probe: Probe, end: str, later: Sequence[Probe]) -> TrialRan:
        quiet = self._is_one_of_many(probe)
        (trial,) = self._trials.run(probe, [end], _BUILD_TRIES_AT_AN_END, later, quiet)
        build = self._trials.runner.built(end)
        self._lacks_a_build |= bool(build and build.failure) or bool(trial.log and not trial.ran)
        return trial

    def _show_totals(self, suite: Sequence[Ends]) -> None:
        spared = [it for name, it in self._at_failing_end.items() if name not in self._compared]
        self._trials.printer.show_totals([*(ends.failing for ends in suite), *spared])
        self._trials.printer.show_totals([ends.passing for ends in suite])
        if spared:
            self._say(
                f"  {suite[0].passing.label}: skipped {count(len(spared), 'check')} that found no "
                f"fault at {spared[0].label}"
            )


def _is_uneventful(trial: TrialRan) -> bool:
    return trial.observation.verdict in (Verdict.PASS, Verdict.NOT_RUN)


def choose_probe(suite: Sequence[Ends]) -> Ends:
    """Chooses a probe that tells the ends apart: a symptom, a refused kernel, then a static risk.

    Among equals it takes the cheapest. If none does, the likeliest is chosen all the same, as the
    failure may be a rare one.
    """

    def preference(ends: Ends) -> tuple[object, ...]:
        should_pass, should_fail = ends.passing.observation, ends.failing.observation
        return (
            not ends.differ,
            should_pass.signature == should_fail.signature,
            not should_fail.verdict.is_failure,
            not (ends.passing.ran and ends.failing.ran),
            ends.probe.traits.static,
            ends.probe.traits.driver_only,
            ends.seconds if ends.differ else 0,
        )

    return min(suite, key=preference)


def _how_to_run_here(repository: Path | None) -> str:
    """Returns a further sentence for a user who is in a subdirectory of the repository."""
    if not (repository and (top := repository.resolve()) in Path.cwd().parents):
        return ""
    here = shlex.quote(str(Path.cwd().relative_to(top)))
    return f" For paths that start in your current directory, begin with `cd {here} && `."


def raise_if_check_is_broken(
    ends: Ends, repository: Path | None, where: str = "At both ends"
) -> None:
    """Raises UsageError if both ends show that the check itself is broken."""
    first, second = ends.passing.observation, ends.failing.observation
    if could_not_start(first) and could_not_start(second):
        raise UsageError(
            f"{where}, {second.summary}.",
            "Check the names in the command, and that each program is installed. Commands run at "
            "the top of a private checkout; --with PATH brings a file that it lacks."
            + _how_to_run_here(repository),
        )
    if first.verdict is second.verdict is Verdict.NOT_RUN and (
        ends.probe.traits.in_suite or not ends.failing.log
    ):
        raise UsageError(
            f"{ends.probe.name} cannot run: {second.summary}.", "Choose another --probe or --cell."
        )
    if first.obstacle is second.obstacle is Obstacle.NO_METRIC:
        raise UsageError(f"{where}, {second.summary}.", "Compare it with the logs.")


def raise_if_machine_failed(trials: Sequence[TrialRan], ends: Sequence[str]) -> None:
    """Raises InfraError if every trial of an end met an infrastructure error.

    Such an end says nothing about the code.
    """
    for end in ends:
        seen = [trial for trial in trials if trial.commit == end]
        if seen and all(trial.observation.verdict is Verdict.INFRA for trial in seen):
            cause = f"{seen[-1].label} could not be tested: {seen[-1].observation.summary}"
            raise InfraError(
                f"{cause.rstrip('.')}.", "Run the same command again once that is put right."
            )
