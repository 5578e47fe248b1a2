"""Runs `compare` on two sides, and finds which of their differences flip a verdict."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from stackbisect.journal.directory import SIDES, RunDirectory
from stackbisect.journal.events.environment import DiagnosisConcluded, SidesListed
from stackbisect.model.errors import UsageError
from stackbisect.model.observation import Verdict
from stackbisect.model.progress import Progress
from stackbisect.probes.base import Probe
from stackbisect.runner.context import RunContext
from stackbisect.runner.recording import recorded_run
from stackbisect.runtimes.packages.differences import Difference, Kind, likeliest_first
from stackbisect.runtimes.packages.mixing import LockMixer
from stackbisect.runtimes.rebuilt.mixing import SideMixer
from stackbisect.runtimes.rebuilt.runtime import RebuiltRuntime
from stackbisect.search.model import Conclusion, Outcome
from stackbisect.search.shrink.minimal import Answer, BudgetSpentError
from stackbisect.workflows.bisect.ends import Ends, check_ends
from stackbisect.workflows.bisect.result import when_nothing_fails
from stackbisect.workflows.environment.axis import ReleaseFinding
from stackbisect.workflows.environment.experiment import (
    Experiment,
    Judge,
    Method,
    Mixer,
    Narrowing,
    open_experiment,
    taken_by,
)
from stackbisect.workflows.environment.result import (
    Diagnosis,
    listed,
    read_diagnosis,
)
from stackbisect.workflows.environment.searches import Searches
from stackbisect.workflows.environment.sides import Sides
from stackbisect.workflows.environment.variants import describe_fixed
from stackbisect.workflows.environment.verdict import about
from stackbisect.workflows.environment.view import build_diagnosis_report


@dataclass(frozen=True)
class CompareRequest:
    """What a comparison looks into. With `after_releases`, it goes on to search the releases of
    each package that it blames, and calls that after each search."""

    sides: Sides
    commit: str
    probes: Sequence[Probe]
    method: Method
    out: Path | None = None
    after_releases: Callable[[ReleaseFinding], None] | None = None


def compare(
    context: RunContext, request: CompareRequest, show: Callable[[SidesListed], None]
) -> Diagnosis:
    """Runs the comparison. `show` gets the list of differences before anything is installed."""
    with recorded_run("compare", context, request.out, build_diagnosis_report) as run:
        fixed = describe_fixed(context, request.commit)
        sides = request.sides
        listing = replace(sides.listing, facts=(*sides.listing.facts, ("Fixed", fixed)))
        if sides.keep:
            sides.keep(run.path)
        run.journal.append(listing)
        show(listing)
        if isinstance(sides.runtime, RebuiltRuntime):
            listing = _as_rebuilt(listing, sides.runtime, run, context.progress)
            request = replace(request, sides=replace(sides, listing=listing))
        run.journal.append(_with_caveats(_answer(context, run, request, listing), listing))
    return read_diagnosis(run)


def _as_rebuilt(
    listing: SidesListed, runtime: RebuiltRuntime, run: RunDirectory, progress: Progress
) -> SidesListed:
    """Makes the two sides, and returns what differs between them then, and what no trial varies."""
    warnings = runtime.rebuild(run.path / SIDES, log := run.new_log("install"))
    units = runtime.mixer(False, log).units
    unvaried = [it.difference for it in likeliest_first(runtime.unvaried(units))]
    named = {it.name for it in units}
    others = (it.difference for it in listing.suspects if it.difference.name not in named)
    suspects = likeliest_first([*(it for it in units if not it.is_the_rest), *others])
    for note in warnings:
        progress.say(f"warning: {note}")
    notes = (*listing.notes, *warnings)
    rebuilt = replace(listing, suspects=(*suspects,), unvaried=(*unvaried,), notes=notes)
    run.journal.append(rebuilt)
    return rebuilt


def _with_caveats(answer: DiagnosisConcluded, listing: SidesListed) -> DiagnosisConcluded:
    """Adds what the trials did not cover. Where they found nothing, the cause may lie there."""
    sentences = [answer.reason]
    if listing.unvaried:
        sentences.append(f"These could not be varied here: {listed(listing.unvaried)}.")
        if answer.outcome not in (Outcome.FOUND, Outcome.RANGE):
            sentences.append("The cause may be among them.")
    return replace(answer, reason=" ".join([*sentences, *listing.notes]))


def _answer(
    context: RunContext, run: RunDirectory, request: CompareRequest, listing: SidesListed
) -> DiagnosisConcluded:
    mixer = request.sides.mixer(False, run.new_log("resolve"))
    if not mixer.units and listing.suspects:
        reason = "The two would be the same environment here, so no check was run."
        return DiagnosisConcluded(Outcome.INCONCLUSIVE, "No difference can be varied", reason)
    if not mixer.units:
        reason = "The two are the same environment, so no check was run."
        return DiagnosisConcluded(Outcome.INCONCLUSIVE, "Nothing differs", reason)
    moving = {it.name for it in mixer.units if it.kind is Kind.PYPI}
    least = min(mixer.old.cell, mixer.new.cell, key=lambda it: bool(it.cuda and not it.static_only))
    with open_experiment(context, run, request.method, least, moving) as experiment:
        experiment.variant(listing.old, mixer.old, request.commit)
        experiment.variant(listing.new, mixer.new, request.commit)
        ends = _ends(experiment, request.probes, listing.old, listing.new)
        verdicts = _differing(experiment, request.probes, listing.old, listing.new)
        run.journal.append(replace(listing, verdicts=verdicts))
        found = experiment.contrast(ends.probe, ends.passing.label, ends.failing.label)
        if found.culprits:
            return _narrow(experiment, request, ends, found)
    if experiment.runner.shares_builds:
        context.progress.say("again, with each environment's own build")
        alone = replace(request, method=replace(request.method, rebuild=True))
        return _answer(context, run, alone, listing)
    headline = {
        Outcome.NO_REGRESSION: "The two do not differ in this check",
        Outcome.NOT_REPRODUCED: "Neither fails here",
    }.get(found.outcome, "There is no single answer")
    reason = found.reason.replace("old end ", "side ").replace("new end ", "side ")
    if found.outcome is Outcome.NOT_REPRODUCED:
        reason = f"{reason} {when_nothing_fails(ends.probe.name)}".rstrip()
    return DiagnosisConcluded(found.outcome, headline, reason.replace("Both ends", "Both sides"))


def _ends(experiment: Experiment, probes: Sequence[Probe], old: str, new: str) -> Ends:
    """Finds a probe that tells the sides apart. Either side may be the one that fails."""
    context, run = experiment.context, experiment.run
    ends = check_ends(context, experiment.trials, probes, [old, new], run)

    def verdicts(probe: Probe, side: str) -> list[Verdict]:
        return [it.observation.verdict for it in experiment.runs(probe, side)]

    turned = [
        probe
        for probe in probes
        if Verdict.PASS in verdicts(probe, new)
        and any(it.is_failure for it in verdicts(probe, old))
    ]
    if ends.differ or not turned:
        return ends
    return check_ends(context, experiment.trials, turned, [new, old], run)


def _differing(
    experiment: Experiment, probes: Sequence[Probe], old: str, new: str
) -> tuple[tuple[str, str, str], ...]:
    seen = ((it.name, experiment.runs(it, old), experiment.runs(it, new)) for it in probes)
    rows = ((name, a[0].observation.verdict, b[0].observation.verdict) for name, a, b in seen if a)
    return tuple((name, a.value, b.value) for name, a, b in rows if a is not b)


def _narrow(
    experiment: Experiment, request: CompareRequest, ends: Ends, found: Conclusion
) -> DiagnosisConcluded:
    passing, failing = ends.passing.label, ends.failing.label
    listing = request.sides.listing
    mixer = request.sides.mixer(passing == listing.new, experiment.run.new_log("resolve"))
    judge = Judge(experiment, ends.probe, found, (passing, failing))
    ranked = [
        it.difference for it in likeliest_first(mixer.units, ends.failing.observation.summary)
    ]
    narrowing = Narrowing(judge, mixer, passing, request.commit)
    narrowed = narrowing.confirmed(ranked)
    if not narrowed.confidence:
        experiment.run.journal.append(narrowed)
        return DiagnosisConcluded(
            Outcome.INCONCLUSIVE, "There is no single answer", about(narrowed)
        )
    if not _holds_when_remade(experiment, request, ends, mixer, narrowed.needed):
        reason = (
            f"The trials point to {listed(narrowed.needed)}, but that changes nothing once conda's "
            "packages are installed anew. Look for files that were edited or added in a prefix."
        )
        return DiagnosisConcluded(Outcome.INCONCLUSIVE, "No package is to blame", reason)
    experiment.run.journal.append(narrowed)
    headline = f"the result of {ends.probe.name} changes with {listed(narrowed.needed)}"
    # A reproducer is made of cells, and a cell cannot unset an image's variable.
    nearest = failing if mixer.mix(narrowed.needed).unset else narrowed.failing
    experiment.write_reproducer(ends.probe, passing, nearest, headline)
    reason = about(narrowed)
    movable = {(it.kind, it.name) for it in mixer.units}
    suspects = (it.difference for it in listing.suspects)
    rest = [it for it in suspects if (it.kind, it.name) not in movable]
    if rest and any(it.is_the_rest for it in narrowed.needed):
        way = f"from {listing.old} to {listing.new}"
        reason += f" The likeliest of that, {way}, and untried: {listed(rest)}."
    if narrowed.minimal and isinstance(mixer, SideMixer):
        reason += _if_undone(narrowing, [*narrowed.needed, *narrowed.dragged], failing)
    if request.after_releases and narrowed.minimal and isinstance(mixer, LockMixer | SideMixer):
        searches = Searches(experiment, ends.probe, request.after_releases)
        searches.releases(mixer, narrowed.needed, request.commit)
        reason = " ".join([reason, *searches.obstacles])
    outcome = Outcome.FOUND if narrowed.minimal else Outcome.RANGE
    return DiagnosisConcluded(outcome, headline, reason)


def _if_undone(narrowing: Narrowing, blamed: Sequence[Difference], failing: str) -> str:
    """Returns a sentence if the failing side still fails without the blamed differences. Between
    two listings there is often a second cause, and the user would pin only the first."""
    rest = [it for it in narrowing.mixer.units if it not in blamed]
    if not rest or taken_by(narrowing.mixer, rest) != rest:
        return ""
    judge, undone = narrowing.judge, f" With only that undone, {failing}"
    with suppress(BudgetSpentError, UsageError):
        if (answer := narrowing.flips(rest)) is Answer.YES:
            return f"{undone} still fails, so there is a second cause."
        seen = [it.observation for it in judge.experiment.runs(judge.probe, narrowing.label(rest))]
        if answer is Answer.UNKNOWN and seen and all(it.verdict.is_failure for it in seen):
            return f"{undone} fails in another way: {seen[0].summary.rstrip('.')}."
    return ""


def _holds_when_remade(
    experiment: Experiment,
    request: CompareRequest,
    ends: Ends,
    mixer: Mixer,
    needed: Sequence[Difference],
) -> bool:
    """Returns whether conda packages flip the verdict by themselves, and not because moving them
    leaves a user's prefix for another."""
    runtime = request.sides.runtime
    if not isinstance(runtime, RebuiltRuntime):
        return True
    if all(it.kind is not Kind.CONDA for it in mixer.taken(needed)):
        return True
    log, specs = experiment.run.new_log("install"), [mixer.old, mixer.mix(needed)]
    if (remade := [runtime.remade(it, log) for it in specs]) == specs:
        return True
    labels = (f"{it.label}, installed anew" for it in (ends.passing, ends.failing))
    passing, failing = (
        experiment.variant(*it, request.commit) for it in zip(labels, remade, strict=True)
    )
    return bool(experiment.contrast(ends.probe, passing, failing).culprits)
