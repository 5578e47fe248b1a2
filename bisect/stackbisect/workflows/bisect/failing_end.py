"""With only the failing end known, chooses the probe there, and reads other trials against it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stackbisect.journal.events.trials import TrialRan
from stackbisect.model.observation import Observation, Verdict
from stackbisect.probes.base import Probe
from stackbisect.probes.kernel_load import paired
from stackbisect.runner.context import RunContext
from stackbisect.search.model import Options, Status, Trial
from stackbisect.workflows.bisect.cases import WHOLE
from stackbisect.workflows.bisect.ends import Ends, choose_probe, raise_if_check_is_broken
from stackbisect.workflows.bisect.trials import TrialsOn

BUILD_TRIES = 2  # Builds can be flaky, and a revision that passes is not to be missed.


def probe_at_failing_end(
    context: RunContext, trials: TrialsOn[Any], probes: Sequence[Probe], end: str, label: str
) -> tuple[Probe, TrialRan]:
    """Runs the probes on the failing end, and returns the best of those that fail there."""
    context.progress.say(f"checking {label}")
    suite = []
    for number, probe in enumerate(paired(probes)):
        later, quiet = probes[number + 1 :], bool(probes[1:])
        (trial,) = trials.run(probe, [end], BUILD_TRIES, later, quiet)
        if quiet and trial.observation.verdict.is_failure:
            trials.show(trial)
        suite.append(Ends(probe, trial, trial))
        if trial.observation.verdict is Verdict.BUILD_FAILED:
            break
    chosen = choose_probe(suite)
    raise_if_check_is_broken(chosen, context.source.origin.local, f"At {label}")
    return chosen.probe, chosen.failing


def sought_tests(trials: TrialsOn[Any], options: Options, at_end: Sequence[TrialRan]) -> list[str]:
    """Returns the tests that fail whenever the failing end does, unless the user has said which
    failure counts."""
    failures = _failures(at_end)
    if not failures or options.any_failure or trials.patterns.expect:
        return []
    named = failures[0].cases.failed if failures[0].cases else ()
    return [test for test in named if all(it.has(test) for it in failures)]


def read_step(
    trials: TrialsOn[Any], options: Options, trial: TrialRan, at_end: Sequence[TrialRan]
) -> Trial:
    """Reads a trial. In a suite, a revision passes if any of the sought tests does."""
    whole, seen = trials.meaning_as_a_whole(trial), trial.observation
    if trial.commit == at_end[0].commit or not (tests := sought_tests(trials, options, at_end)):
        return whole
    if any(map(seen.shows_pass, tests)):
        return replace(whole, status=Status.PASSED, signature="")
    if whole.status is Status.PASSED and not all(seen.has(it) is None for it in tests):
        return whole
    return replace(WHOLE.on(tests, _failures(at_end), []), was_there=True).read(whole, seen)


def _failures(at_end: Sequence[TrialRan]) -> list[Observation]:
    return [it.observation for it in at_end if it.observation.verdict.is_failure]
