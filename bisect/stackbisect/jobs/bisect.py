"""The bisect job: check both ends, search, and record the conclusion."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stackbisect.config.cell import Cell
from stackbisect.jobs.bisect_ends import Ends, choose_probe, raise_if_machine_failed, refuse_useless
from stackbisect.jobs.bisect_loop import SearchLoop
from stackbisect.jobs.bisect_patches import allow_for_patches
from stackbisect.jobs.bisect_reading import Patterns
from stackbisect.jobs.bisect_trials import Trials
from stackbisect.jobs.setup import Setup, recorded_run
from stackbisect.jobs.workbench import open_workbench
from stackbisect.probes.base import Probe
from stackbisect.record.bisection import BisectionConcluded, BisectionPlanned, ProbeChosen
from stackbisect.record.directory import RunDirectory
from stackbisect.record.events import BuildEnded, TrialRan
from stackbisect.report.bisection import Bisection, read_bisection
from stackbisect.report.bisection_files import write_bisection_files
from stackbisect.search.model import Conclusion, Find, History, Options
from stackbisect.wording import count

_DESCRIBED_CANDIDATES = 50
_BUILD_TRIES_AT_AN_END = 3  # Builds can be flaky too, and a failed end decides the whole search.


@dataclass(frozen=True)
class Request:
    history: History
    cell: Cell
    probes: Sequence[Probe]
    options: Options
    patterns: Patterns
    out: Path | None = None
    rebuild: bool = False


def bisect(setup: Setup, request: Request) -> Bisection:
    with recorded_run("bisect", setup, request.out, write_bisection_files) as run:
        _announce(setup, request, run)
        with open_workbench(setup, request.cell, run) as bench:
            bench.rebuilds = request.rebuild
            trials = Trials(setup, bench, request.options, request.patterns)
            ends = _check_ends(trials, request, run, setup)
            conclusion = SearchLoop(
                setup, trials, ends, request.history, request.options
            ).conclude()
        conclusion = allow_for_patches(
            conclusion,
            setup.patches,
            run.journal.read(BuildEnded),
            lambda commit: request.history.parents.get(commit, ()),
            ends.passing.commit,
        )
        searched = [trial for trial in run.journal.read(TrialRan) if trial.probe == ends.probe.name]
        raise_if_machine_failed(searched, [request.history.old, request.history.new])
        named = tuple(map(setup.source.mirror.describe, _named_commits(conclusion)))
        run.journal.append(BisectionConcluded(conclusion, named))
    return read_bisection(run)


def _announce(setup: Setup, request: Request, run: RunDirectory) -> None:
    history, source = request.history, setup.source
    old, new = source.mirror.describe(history.old), source.mirror.describe(history.new)
    size = len(history.parents)
    run.journal.append(
        BisectionPlanned(
            setup.project.name, source.description, request.options.find, old, new, size
        )
    )
    setup.progress.say(f"source: {source.description}")
    setup.progress.say(f"range: {old.label} to {new.label}, {count(size, 'revision')}")


def _check_ends(trials: Trials, request: Request, run: RunDirectory, setup: Setup) -> Ends:
    history = request.history
    order = [history.old, history.new]
    if request.options.find is Find.FIX:
        order.reverse()
    setup.progress.say("checking both ends")
    if trials.jobs > 1 and not setup.build_command:
        trials.build(order, _BUILD_TRIES_AT_AN_END)
    suite: list[Ends] = []
    for probe in request.probes:
        # One after the other: failures are read against the passing end's output, and the user's
        # build of one end may replace that of the other.
        ran = [trials.run(probe, [end], _BUILD_TRIES_AT_AN_END)[0] for end in order]
        suite.append(Ends(probe, *ran))
        if any(build and build.failure for build in map(trials.bench.built, order)):
            break  # A failed build fails every probe alike.
    chosen = choose_probe(suite)
    refuse_useless(chosen)
    others = [ends.probe.name for ends in suite if ends.differ and ends is not chosen]
    run.journal.append(ProbeChosen(chosen.probe.name, tuple(others)))
    if len(suite) > 1:
        also = f"; the ends also differ in {', '.join(others)}" if others else ""
        setup.progress.say(f"searching with {chosen.probe.name}{also}")
    return chosen


def _named_commits(conclusion: Conclusion) -> list[str]:
    failures = filter(None, [conclusion.failure, *conclusion.adjacent_failures])
    named = [
        *(culprit.commit for culprit in conclusion.culprits),
        *conclusion.candidates[:_DESCRIBED_CANDIDATES],
        *(failure.first_seen for failure in failures),
    ]
    return list(dict.fromkeys(named))
