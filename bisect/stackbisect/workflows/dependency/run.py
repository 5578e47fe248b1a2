"""Decides which dependency a culprit leads into, and searches there.

The culprit is in its run's reports by then, and nothing that happens here changes it.
"""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from stackbisect.journal.events.bisection import LinesNarrowed, ShortcutsDropped, trials_that_count
from stackbisect.journal.events.dependency import Through
from stackbisect.journal.events.trials import TrialRan
from stackbisect.probes.base import Probe
from stackbisect.runner.trials import TrialRunner
from stackbisect.runtimes.packages.differences import Kind, differences
from stackbisect.search.model import Conclusion, Find
from stackbisect.sources.changes import EditKind
from stackbisect.sources.checkout import open_submodule
from stackbisect.sources.package.pins import MovedPin, moved_pins
from stackbisect.sources.partial import with_submodule_at
from stackbisect.sources.repository import Repository, read_history
from stackbisect.sources.source import Source
from stackbisect.workflows.bisect.ends import Ends
from stackbisect.workflows.bisect.inside import read_inside
from stackbisect.workflows.bisect.run import Finding
from stackbisect.workflows.bisect.trials import TrialsOn
from stackbisect.workflows.bisect.view import build_report
from stackbisect.workflows.dependency.package import PackageSearch, Side
from stackbisect.workflows.dependency.runner import Placing
from stackbisect.workflows.dependency.search import DeadEndError, Lead, opposite
from stackbisect.workflows.environment.axis import ReleaseFinding
from stackbisect.workflows.environment.view import build_axis_report
from stackbisect.workflows.explain.run import FIX_FILE, explain
from stackbisect.workflows.explain.trials import Budget

_MOST_PINS = 3
_PACKAGES = (Kind.PYPI, Kind.CONDA)


def look_inside_release(finding: ReleaseFinding, budget: Budget) -> None:
    """Goes on from each culprit release to its lines. The first patch is copied to the run's own
    fix.patch."""
    run, labels = finding.experiment.run, list(finding.versions)
    for culprit in (it.commit for it in finding.conclusion.culprits):
        with finding.experiment.context.executor.checkouts(run) as work:
            _look_between(finding, labels[labels.index(culprit) - 1], culprit, budget, work)
    if patch := next(filter(None, (it.patch for it in read_inside(run.path, run.journal))), None):
        shutil.copyfile(run.path / patch, run.path / FIX_FILE)


def _look_between(finding: ReleaseFinding, old: str, new: str, budget: Budget, work: Path) -> None:
    """Searches inside the release `new`, or inside the package that it brings if that is enough."""
    experiment, package, method = (
        finding.experiment,
        finding.axis.package,
        finding.experiment.method,
    )
    assert finding.ends
    to_blame = finding.companions.to_blame if new in finding.pair[1:] else ()
    moves = [it for it in to_blame if it.kind is Kind.PYPI and it.old and it.new]
    if not (moves if to_blame else package.kind in _PACKAGES):
        return

    def side(label: str, version: str | None = None) -> Side:
        runner, variant = experiment.runner.runner_of(label), experiment.runner.variants[label]
        return Side(runner, variant.commit, version or finding.versions[label])

    probe, conclusion = _telling(new, experiment.trials, finding.ends, finding.conclusion)
    runs = [experiment.runs(probe, label) for label in (old, new)]
    passing, failing = runs[:: -1 if method.options.find is Find.FIX else 1]
    how = (probe, method.options, method.patterns, conclusion, passing, failing, budget)
    lead = Lead(experiment.context, experiment.run, build_axis_report, *how)
    specs = filter(None, map(experiment.runner.spec, (old, new)))
    others = [it.name for it in differences(*specs) if not package.changed_by(it)]
    for moved in moves[:_MOST_PINS]:
        sides = side(old, moved.old), side(new, moved.new)
        search = PackageSearch(lead, moved.name, *sides, [package.name, *others], work / moved.name)
        if search.among_releases():
            return
    if not moves:
        search = PackageSearch(lead, package.name, side(old), side(new), others, work)
        search.inside_release(side(finding.ends.failing.label))


def look_inside_commit(finding: Finding, budget: Budget) -> None:
    """Goes on from each explained culprit whose guilty lines only move a submodule or a pin."""
    journal, trials = finding.run.journal, finding.trials
    ran = trials_that_count(journal.read(TrialRan), bool(journal.read(ShortcutsDropped)))
    for found in _confirmed(finding):
        probe, conclusion = _telling(found.culprit, trials, finding.ends, finding.conclusion)
        own = [it for it in ran if it.probe == probe.name]
        runs = [[it for it in own if it.commit == side] for side in (found.parent, found.culprit)]
        passing, failing = runs[:: -1 if finding.options.find is Find.FIX else 1]
        how = (probe, finding.options, trials.patterns, conclusion, passing, failing, budget)
        lead = Lead(finding.context, finding.run, build_report, *how)
        _follow(lead, finding.context.source, found, trials.runner, str)


def _telling(
    culprit: str, trials: TrialsOn[Any], ends: Ends, conclusion: Conclusion
) -> tuple[Probe, Conclusion]:
    """Returns the probe that tells a culprit from its parent, and the conclusion with its failure.

    Where a training changes more than once, each change has a reference and a pattern of its own.
    """
    if not (culprit in trials.changes and conclusion.failure):
        return ends.probe, conclusion
    probe, focus = trials.changes[culprit]
    failure = replace(conclusion.failure, signature=focus.divergence)
    return probe, replace(conclusion, failure=failure)


def _confirmed(finding: Finding) -> list[LinesNarrowed]:
    latest = {it.culprit: it for it in finding.run.journal.read(LinesNarrowed)}
    return [it for it in latest.values() if it.confirmed and it.cure.count]


def _follow(
    lead: Lead,
    source: Source,
    found: LinesNarrowed,
    runner: TrialRunner,
    in_project: Callable[[str], str],
    folder: str = "",
) -> None:
    """Follows the guilty lines of a commit of `source`, which is the project or its submodule in
    `folder`. `in_project` gives the project's commit for one of `source`."""
    first = found.cure.listed[0]
    if found.cure.count == 1 and first.change is EditKind.SUBMODULE:
        _search_submodule(lead, source, found, runner, in_project, folder)
        return
    moved = list(_pins_moved_by(source.mirror, found))
    guilty = [it for it in moved if len(moved) == 1 or _is_named(it, found)]
    for pin in guilty[:_MOST_PINS]:
        old = Side(runner, in_project(found.parent), pin.old)
        new = Side(runner, in_project(found.culprit), pin.new)
        others = [it.name for it in moved if it != pin]
        with lead.context.executor.checkouts(lead.run) as work:
            if PackageSearch(lead, pin.name, old, new, others, work).among_releases():
                return


def _pins_moved_by(mirror: Repository, found: LinesNarrowed) -> Sequence[MovedPin]:
    """Returns the pins that move in the files of the guilty lines, if each of those moves some."""
    paths = dict.fromkeys(line.path for line in found.cure.listed)
    each = [moved_pins(mirror, found.parent, found.culprit, path) for path in paths]
    return list(dict.fromkeys(pin for pins in each for pin in pins)) if all(each) else []


def _is_named(pin: MovedPin, found: LinesNarrowed) -> bool:
    """Returns whether a guilty line has the pin's version. In a lock, its name is on another."""
    texts = (text for line in found.cure.listed for text in (line.text, line.was or ""))
    return any(pin.new in text or pin.old in text for text in texts)


def _search_submodule(
    lead: Lead,
    source: Source,
    found: LinesNarrowed,
    runner: TrialRunner,
    in_project: Callable[[str], str],
    folder: str,
) -> None:
    path, find, origin = found.cure.listed[0].path, lead.options.find, source.origin
    failing = found.parent if find is Find.FIX else found.culprit

    def commit_for(revision: str) -> str:
        return in_project(with_submodule_at(source.mirror, failing, path, revision))

    def then(finding: Finding) -> None:
        explain(finding, lead.budget)
        inner = replace(lead, options=finding.options, conclusion=finding.conclusion)
        for own in _confirmed(finding):
            _follow(
                inner, finding.context.source, own, runner, placing.commit_for, f"{folder}{path}/"
            )

    placing = Placing(runner, cache(commit_for))
    with lead.looking_inside(folder + path, Through.COMMITS, is_submodule=True) as search:
        where = (path, origin.submodule_base, origin.local)
        before, after = (
            open_submodule(source.mirror, it, *where) for it in (found.parent, found.culprit)
        )
        if not (before and after and before[0].mirror == after[0].mirror):
            raise DeadEndError("the two commits do not take it from the same repository")
        inner, (old, new) = Source(after[0]), (before[1], after[1])
        if inner.mirror.is_ancestor(new, old):
            old, new, find = new, old, opposite(find)
        search.of_commits(inner, read_history(inner.mirror, old, new), find, placing, then)
