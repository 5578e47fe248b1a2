"""Searches a line of variants, such as a package's releases or a repository's images. Where only
the end that fails is known, it first steps away from that to one that passes.
"""

import re
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from stackbisect.journal.directory import RunDirectory
from stackbisect.journal.events.bisection import BisectionPlanned, ProbeChosen, StepsTaken
from stackbisect.journal.events.environment import AxisPlanned
from stackbisect.model.wording import count, some_of
from stackbisect.probes.base import Probe
from stackbisect.runner.context import RunContext
from stackbisect.search.model import Conclusion, Find, Options, Outcome, Seen, Trial
from stackbisect.search.stepping import Stepped, find_passing_end
from stackbisect.sources.repository import CommitInfo
from stackbisect.workflows.bisect.ends import Ends, check_ends, raise_if_machine_failed
from stackbisect.workflows.bisect.failing_end import probe_at_failing_end, read_step
from stackbisect.workflows.environment.experiment import Experiment


@dataclass(frozen=True)
class Line:
    """The variants to search, each a `noun`. `versions` has each one's by its label, from old to
    new. If it `is_open`, no end is known to pass."""

    name: str
    noun: str
    cell: str
    commit: str
    versions: Mapping[str, str]
    is_open: bool
    digests: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Searched:
    """A concluded search. It has no `ends` if none was found that passes."""

    labels: Sequence[str]
    conclusion: Conclusion
    ends: Ends | None = None

    @property
    def pair(self) -> list[str]:
        """The labels of the variant before the culprit and of the culprit, if there is one."""
        if not self.conclusion.culprits:
            return []
        culprit = self.conclusion.culprits[0].commit
        return [self.labels[self.labels.index(culprit) - 1], culprit]


def announce(context: RunContext, run: RunDirectory, line: Line, find: Find) -> None:
    """Journals the line, and prints its range."""
    journal, steps = run.journal, len(line.versions) - 1
    fixed = (line.cell, line.commit, context.source.label(line.commit))
    journal.append(AxisPlanned(line.name, *fixed, dict(line.versions), dict(line.digests)))
    old, *_, new = as_commits(list(line.versions))
    source = (context.spec.project.name, context.source.description)
    journal.append(BisectionPlanned(*source, find, old, new, steps))
    if line.is_open:
        start, way, end = (old, "forward", new) if find is Find.FIX else (new, "back", old)
        said = f"stepping {way} from {start.label}, at most to {end.label}"
    else:
        said = f"range: {old.label} to {new.label}"
    context.progress.say(f"{said}, {count(steps, line.noun)}")


def search_line(experiment: Experiment, line: Line, probes: Sequence[Probe]) -> Searched:
    """Searches the line, whose variants the experiment has."""
    labels = list(line.versions)
    if not line.is_open:
        return _bisect(experiment, labels, probes, experiment.method.options)
    find = experiment.method.options.find
    way = 1 if find is Find.FIX else -1
    outward = labels[::way]
    start, run = outward[0], experiment.run
    probe, _ = probe_at_failing_end(experiment.context, experiment.trials, probes, start, start)
    run.journal.append(ProbeChosen(probe.name))
    beyond = outward[1:]
    while True:
        stepped = _step(experiment, probe, [start, *beyond], line.noun)
        run.journal.append(StepsTaken(find, line.noun, stepped.visits, bool(stepped.passing)))
        if stepped.passing is None:
            assert stepped.conclusion
            raise_if_machine_failed(experiment.runs(probe, start), [start])
            return Searched(labels, stepped.conclusion)
        far = outward.index(stepped.passing)
        failing = (outward.index(it.revision) for it in stepped.visits if it.seen is Seen.FAILS)
        near = max(at for at in failing if at < far)
        shown = {label: line.versions[label] for label in outward[: far + 1][::way]}
        announce(experiment.context, run, replace(line, versions=shown, is_open=False), find)
        found = _bisect(
            experiment, outward[near : far + 1][::way], [probe], options_left(experiment)
        )
        beyond = outward[far + 1 :]
        # A rare failure may have spared that end by chance.
        if found.conclusion.outcome is not Outcome.NO_REGRESSION or not beyond:
            return found


def _step(experiment: Experiment, probe: Probe, labels: Sequence[str], noun: str) -> Stepped:
    trials, start = experiment.trials, labels[0]
    earlier = deque(experiment.runs(probe, start))

    def run_once(label: str) -> Trial:
        trial = earlier.popleft() if label == start and earlier else experiment.once(probe, label)
        return read_step(trials, experiment.method.options, trial, experiment.runs(probe, start))

    def elapsed() -> float:
        return time.monotonic() - experiment.context.started

    try:
        return find_passing_end(
            labels, run_once, options_left(experiment, len(earlier)), elapsed, noun
        )
    finally:
        trials.printer.sum_up()


def options_left(experiment: Experiment, reused: int = 0) -> Options:
    """Returns the options with what is left of --max-runs, if so many runs are counted again."""
    options = experiment.method.options
    spent = sum(map(len, experiment.runner.seen.values())) - reused
    return replace(options, max_runs=options.max_runs and max(options.max_runs - spent, 1))


def _bisect(
    experiment: Experiment, labels: list[str], probes: Sequence[Probe], options: Options
) -> Searched:
    order = [labels[0], labels[-1]][:: -1 if options.find is Find.FIX else 1]
    ends = check_ends(experiment.context, experiment.trials, probes, order, experiment.run)
    return Searched(labels, experiment.search(ends, labels, options), ends)


def across_the_gap(experiment: Experiment, found: Searched) -> Searched:
    """Returns the search of the two variants around a range, if none inside it could be made.

    Any other search, and one that does not confirm those two, comes back as it is.
    """
    if not found.ends or found.conclusion.outcome is not Outcome.RANGE:
        return found
    *missing, last = sorted(found.conclusion.candidates, key=found.labels.index)
    probe, runner = found.ends.probe, experiment.runner
    if not missing or any(not runner.seen[it] or runner.spec(it) for it in missing):
        return found
    pair = [found.labels[found.labels.index(missing[0]) - 1], last]
    order = pair[:: -1 if experiment.method.options.find is Find.FIX else 1]
    passing, failing = (experiment.runs(probe, it) or [experiment.once(probe, it)] for it in order)
    conclusion = experiment.search(
        Ends(probe, passing[-1], failing[-1]), pair, options_left(experiment, 2)
    )
    if not conclusion.culprits:
        return found
    reason = (
        f"{conclusion.reason} Passed over between the two, and so neither cleared nor blamed: "
        f"{some_of(missing)}."
    )
    return Searched(pair, replace(conclusion, reason=reason), found.ends)


def of_releases(conclusion: Conclusion, noun: str = "release") -> Conclusion:
    """Rewords a conclusion about commits as one about releases, or what else the `noun` is."""
    reason = re.sub(r"(?:(?<=\d )|(?<=[Tt]he ))commit(?=s?\b)", noun, conclusion.reason)
    return replace(conclusion, reason=reason.replace("; its parent ", "; "))


def as_commits(labels: Sequence[str]) -> tuple[CommitInfo, ...]:
    """Presents the releases as the commits of a linear history."""
    return tuple(
        CommitInfo(label, label, "", "", "", tuple(labels[max(0, position - 1) : position]))
        for position, label in enumerate(labels)
    )
