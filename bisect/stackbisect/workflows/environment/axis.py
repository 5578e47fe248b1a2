"""Runs `bisect --axis`: one revision stays fixed, and a package's releases are searched, each in an
environment that is as near to one end's as it can be.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from stackbisect.journal.directory import RunDirectory
from stackbisect.journal.events.bisection import BisectionConcluded
from stackbisect.journal.events.environment import AxisPlanned, CompanionsTried, Crossed
from stackbisect.model.errors import UsageError
from stackbisect.probes.base import Probe
from stackbisect.report.writer import write_report
from stackbisect.runner.context import RunContext
from stackbisect.runner.recording import recorded_run
from stackbisect.runner.stack import cell_with_packages
from stackbisect.runtimes.import_check import can_import
from stackbisect.runtimes.overlay.runtime import OverlayRuntime
from stackbisect.runtimes.packages.catalog import Release
from stackbisect.runtimes.packages.differences import (
    Difference,
    EnvironmentSpec,
    Kind,
    differences,
    likeliest_first,
)
from stackbisect.runtimes.packages.lock import Lock, by_name, package_name
from stackbisect.runtimes.packages.nightlies import stamp_of
from stackbisect.runtimes.packages.resolve import (
    Wanted,
    pinning_conda,
    pinning_pypi,
    resolve_constrained,
)
from stackbisect.runtimes.table import choose_runtime
from stackbisect.search.model import Conclusion, Find
from stackbisect.search.shrink.minimal import Answer, BudgetSpentError
from stackbisect.workflows.bisect.ends import Ends
from stackbisect.workflows.environment.axis_plan import Axis
from stackbisect.workflows.environment.axis_search import (
    Line,
    Searched,
    across_the_gap,
    announce,
    as_commits,
    of_releases,
    search_line,
)
from stackbisect.workflows.environment.experiment import (
    Experiment,
    Judge,
    Method,
    Narrowing,
    open_experiment,
    taken_by,
)
from stackbisect.workflows.environment.nightly import (
    companions_in_step,
    cross_with_companions,
    recorded_commits,
    suspected_packages,
    with_blame_shared,
)
from stackbisect.workflows.environment.over_python import nearest_overlay
from stackbisect.workflows.environment.result import AxisSearch, read_axis
from stackbisect.workflows.environment.variants import ABSENT, Variant, describe_fixed
from stackbisect.workflows.environment.view import build_axis_report


@dataclass(frozen=True)
class ConstrainedResolve:
    """Resolves an environment that has one release, and moves as few other packages as it can."""

    context: RunContext
    axis: Axis
    release: Release
    log: Path

    def near(self, anchor: Lock) -> EnvironmentSpec:
        """Returns the environment with the release that is nearest to `anchor`.

        Packages that must move are resolved as of the release's date, unless it can be imported
        only with newer ones: an old dependency may not suit what stays.
        """
        dated_spec = self._resolved(anchor, dated=True)
        others = self._others(dated_spec, anchor)
        first = next(others, None)
        if first is None or self._works(dated_spec):
            return dated_spec
        if self._works(first):
            return self._announced(first, anchor)
        return next((self._announced(it, anchor) for it in others if self._works(it)), dated_spec)

    def _others(self, dated_spec: EnvironmentSpec, anchor: Lock) -> Iterator[EnvironmentSpec]:
        if not (self.release.published and dated_spec.lock and dated_spec.lock.conda):
            return
        moved = {package_name(pin) for pin in set(dated_spec.lock.pip) - set(anchor.pip)}
        choices = [(anchor, False)] if moved - {self.axis.package.name} else []
        # Only the anchor may do this, as the others keep its packages; a given lock is kept too.
        if (
            moved
            and self.release == self.axis.releases[self.axis.anchor]
            and not self.context.spec.locks
        ):
            choices.append((replace(anchor, pip=()), True))
        for start, dated in choices:
            with suppress(UsageError):
                if (spec := self._resolved(start, dated)) != dated_spec:
                    yield spec

    def _announced(self, spec: EnvironmentSpec, anchor: Lock) -> EnvironmentSpec:
        if spec.lock and self.release == self.axis.releases[self.axis.anchor]:
            changes = differences(EnvironmentSpec(spec.cell, anchor), spec)
            moved = [it for it in changes if it.old and not self.axis.package.changed_by(it)]
            if moved:
                label, moves = self.axis.label(self.release), ", ".join(map(str, moved))
                self.context.progress.say(f"so that {label} can be imported: {moves}")
        return spec

    def _works(self, spec: EnvironmentSpec) -> bool:
        cell = cell_with_packages(self.context.spec.project, spec.cell)
        try:
            environment = self.axis.runtime.prepare(
                cell, self.context.progress, self.log, spec.lock
            )
        except UsageError:
            return False
        return can_import(environment, self.axis.package.name, self.log)

    def _resolved(self, anchor: Lock, dated: bool) -> EnvironmentSpec:
        axis, release = self.axis, self.release
        before = release.soon_after if dated else None

        def solve(wanted: Wanted, log: Path) -> Lock:
            if axis.package.kind is Kind.PYPI:
                for spec in (pin := axis.pin(release), *companions_in_step(pin, anchor, log)):
                    wanted = pinning_pypi(wanted, spec)
            elif not axis.package.is_setting:
                wanted = pinning_conda(wanted, axis.pin(release), axis.layers())
            pins = by_name(axis.spare) | anchor.pins
            near = replace(anchor, pip=tuple(pins.values()))
            return resolve_constrained(*axis.with_one_source(wanted, near, release), log, before)

        cell = axis.cell_at(release)
        whole = cell_with_packages(self.context.spec.project, cell)
        choose_runtime((axis.runtime,), whole)
        lock = replace(axis.runtime.plan(whole, self.log, solve), nccl_commit=anchor.nccl_commit)
        if anchor.base_digest and (cell.base, cell.gcc) == (axis.cell.base, axis.cell.gcc):
            system = {"base_image": anchor.base_image, "base_digest": anchor.base_digest}
            lock = lock.altered(apt=anchor.apt, **system)
        return EnvironmentSpec(cell, lock)


@dataclass(frozen=True)
class AxisRequest:
    """What `bisect --axis` searches. A shared build does without the PyPI packages `also_moving`
    too, as an earlier one did.
    """

    axis: Axis
    commit: str
    probes: Sequence[Probe]
    method: Method
    out: Path | None = None
    also_moving: frozenset[str] = frozenset()


@dataclass(frozen=True)
class ReleaseFinding:
    """A concluded search of releases, with its experiment still open for what follows.

    `pair` are the labels of the release before the culprit and of the culprit, if there is one.
    There are no `ends` if none was found that passes.
    """

    experiment: Experiment
    axis: Axis
    ends: Ends | None
    conclusion: Conclusion
    pair: Sequence[str]
    companions: CompanionsTried

    @property
    def versions(self) -> dict[str, str]:
        return {self.axis.label(release): release.version for release in self.axis.releases}

    def write_reproducer(self) -> None:
        experiment, found = self.experiment, read_axis(self.experiment.run)
        if self.ends and self.pair:
            good, bad = self.pair[:: -1 if experiment.method.options.find is Find.FIX else 1]
            experiment.write_reproducer(self.ends.probe, good, bad, found.headline, *found.facts)


def bisect_axis(
    context: RunContext, request: AxisRequest, then: Callable[[ReleaseFinding], None]
) -> AxisSearch:
    """Searches the releases in a run directory, and returns the result.

    `then` is called once the conclusion is in the journal and the reports.
    """
    axis = request.axis
    context = replace(context, runtimes=(axis.runtime,))
    moving = {axis.package.name, *request.also_moving} if axis.package.kind is Kind.PYPI else set()
    first = axis.cell_at(axis.releases[axis.anchor])
    with (
        recorded_run("axis", context, request.out, build_axis_report) as run,
        open_experiment(context, run, request.method, first, moving) as experiment,
    ):
        request = replace(request, axis=_as_first_planned(axis, run))
        line = _announce(context, request, run)
        _add_releases(experiment, request)
        finding = _conclude(experiment, request, search_line(experiment, line, request.probes))
        write_report(run, build_axis_report)
        then(finding)
    return read_axis(run)


def _as_first_planned(axis: Axis, run: RunDirectory) -> Axis:
    """Returns the axis with the releases that a resumed run began with. Nightlies come and go."""
    if not (earlier := run.earlier(AxisPlanned)):
        return axis
    known = {it.version: it for it in axis.releases}
    releases = (known.get(it) or Release(it) for it in earlier[0].versions.values())
    return replace(axis, releases=tuple(releases))


def _announce(context: RunContext, request: AxisRequest, run: RunDirectory) -> Line:
    axis, commit = request.axis, request.commit
    versions = {axis.label(release): release.version for release in axis.releases}
    line = Line(axis.package.name, "release", axis.cell.id, commit, versions, axis.is_open)
    aside = f" ({axis.passed_over})" if axis.passed_over else ""
    in_a_cell = not isinstance(axis.runtime, OverlayRuntime)  # Else the Python has been named.
    if in_a_cell or context.source.label(commit) != ABSENT:
        context.progress.say(f"fixed: {describe_fixed(context, commit)}")
    announce(context, run, line, request.method.options.find)
    if in_a_cell:
        context.progress.say(f"cell: {axis.cell.id}, with the {axis.runtime.name} runtime{aside}")
    return line


def _conclude(experiment: Experiment, request: AxisRequest, found: Searched) -> ReleaseFinding:
    """Looks into what else changes with the culprit, and journals the conclusion."""
    axis, journal = request.axis, experiment.run.journal
    labels = [axis.label(release) for release in axis.releases]
    nightlies = {axis.label(it) for it in axis.releases if stamp_of(it.version)}
    is_among_nightlies = not nightlies.isdisjoint(found.conclusion.candidates)
    near = across_the_gap(experiment, found) if is_among_nightlies else found
    pair, companions = near.pair, CompanionsTried(())
    conclusion, commits = of_releases(found.conclusion), as_commits(labels)
    if near.ends and axis.package.kind is Kind.PYPI and not nightlies.isdisjoint(pair):
        companions = cross_with_companions(
            experiment, axis.package, near.ends, near.conclusion, pair
        )
        if companions.crossed is Crossed.COMPANIONS:  # Then it is all one which day brought them.
            found, gap = near, labels[labels.index(pair[0]) + 1 : labels.index(pair[1])]
            axis = replace(
                axis, releases=(*(it for it in axis.releases if axis.label(it) not in gap),)
            )
        conclusion, theirs = with_blame_shared(of_releases(found.conclusion), companions)
        commits += theirs
        for name in suspected_packages(axis.package, companions):
            if recorded := recorded_commits(experiment, name, pair):
                journal.append(recorded)
    elif found.ends and found.pair:
        companions = _try_companions(experiment, request, found.ends, found.conclusion, found.pair)
    if pair:
        journal.append(companions)
    journal.append(BisectionConcluded(conclusion, commits))
    # Where the blame is open, there are no lines to look for.
    blamed = found.conclusion if conclusion.culprits else conclusion
    return ReleaseFinding(experiment, axis, found.ends, blamed, pair, companions)


def _add_releases(experiment: Experiment, request: AxisRequest) -> None:
    """Adds a variant for each release. The anchor, which is the old end if one was named, stays
    near the cell's own packages, and every other release near the anchor.
    """
    axis, runner = request.axis, experiment.runner
    first = axis.label(axis.releases[axis.anchor])

    def spec(release: Release) -> EnvironmentSpec:
        start = runner.spec(first) if axis.label(release) != first else None
        log = experiment.run.new_log("resolve", axis.label(release))
        anchor = start.lock if start and start.lock else axis.lock
        if isinstance(axis.runtime, OverlayRuntime):
            return nearest_overlay(experiment.context, axis, release, anchor, log)
        return ConstrainedResolve(experiment.context, axis, release, log).near(anchor)

    for release in axis.releases:
        name = f"{axis.cell.id}+{axis.package.name}={release.version}"
        runner.add(Variant(axis.label(release), name, request.commit, partial(spec, release)))


def _try_companions(
    experiment: Experiment, request: AxisRequest, ends: Ends, found: Conclusion, pair: list[str]
) -> CompanionsTried:
    """Tries the release before the culprit with all else that the culprit brings. If that is enough
    to fail, the blame is theirs.
    """
    package, find = request.axis.package, request.method.options.find
    before, after = map(experiment.runner.spec, pair)
    assert before and after
    companions = tuple(it for it in differences(before, after) if not package.changed_by(it))
    mixer = request.axis.mixer(before, after, experiment.run.new_log("resolve", "companions"))
    own = [it for it in mixer.units if package.changed_by(it)]
    others = (it for it in mixer.units if it not in own)
    apart = [it.difference for it in likeliest_first(others, ends.failing.observation.summary)]

    def is_apart(chosen: Sequence[Difference]) -> bool:
        return not any(map(package.changed_by, taken_by(mixer, chosen) or own))

    if not own or not apart:
        return CompanionsTried(companions)
    if not is_apart(apart):
        apart = [it for it in apart if is_apart([it])]
    if not apart or not is_apart(apart):
        return CompanionsTried(companions)
    experiment.context.progress.say(f"trying {pair[0]} with what else {pair[1]} brings")
    judge = Judge(experiment, ends.probe, found, (pair[0], pair[1]), find)
    narrowing = Narrowing(judge, mixer, pair[0], request.commit)
    try:
        if (answer := narrowing.flips(apart)) is Answer.NO:  # That would clear them for good.
            answer = judge.like_new(narrowing.label(apart), sure=True)
    except BudgetSpentError:
        answer = Answer.UNKNOWN
    if answer is Answer.UNKNOWN:
        return CompanionsTried(companions)
    if answer is Answer.NO:
        return CompanionsTried(companions, tuple(apart))
    to_blame = narrowing.smallest(apart)[0]
    order = [pair[0], narrowing.label(to_blame)][:: -1 if find is Find.FIX else 1]
    if not experiment.contrast(ends.probe, *order).culprits:
        return CompanionsTried(companions)
    return CompanionsTried(companions, tuple(apart), to_blame)
