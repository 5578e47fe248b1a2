"""Runs `bisect --axis image`: searches a repository's tags, and compares the two neighbours."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from stackbisect.journal.directory import RunDirectory
from stackbisect.journal.events.bisection import BisectionConcluded
from stackbisect.journal.events.environment import (
    AxisPlanned,
    CompanionsTried,
    ImagePulled,
    SearchEnded,
    SidesListed,
)
from stackbisect.model.errors import StackbisectError, UsageError
from stackbisect.model.wording import count
from stackbisect.probes.base import Probe
from stackbisect.report.writer import write_report
from stackbisect.runner.context import RunContext
from stackbisect.runner.recording import recorded_run
from stackbisect.runtimes.base import RuntimeOptions
from stackbisect.runtimes.docker.comparison import ImageMixer, survey
from stackbisect.runtimes.docker.runtime import DockerRuntime
from stackbisect.runtimes.docker.series import Pulls, pin_tags
from stackbisect.runtimes.packages.differences import EnvironmentSpec
from stackbisect.search.model import Find, Outcome
from stackbisect.workflows.environment.axis_plan import IMAGES
from stackbisect.workflows.environment.axis_search import (
    Line,
    Searched,
    across_the_gap,
    announce,
    as_commits,
    of_releases,
    options_left,
    search_line,
)
from stackbisect.workflows.environment.compare import CompareRequest, compare
from stackbisect.workflows.environment.experiment import Experiment, Method, open_experiment
from stackbisect.workflows.environment.result import AxisSearch, read_axis
from stackbisect.workflows.environment.sides import two_images
from stackbisect.workflows.environment.variants import Variant
from stackbisect.workflows.environment.view import build_axis_report

_COMPARISON = "neighbours"


@dataclass(frozen=True)
class ImageRequest:
    """The tags of `repository` to search. An end of None is to be found. With `show_sides`, the two
    neighbours are compared, and that is given what differs between them."""

    repository: str
    old: str | None
    new: str | None
    runtime_options: RuntimeOptions
    commit: str
    probes: Sequence[Probe]
    method: Method
    out: Path | None = None
    show_sides: Callable[[SidesListed], None] | None = None


def bisect_images(context: RunContext, request: ImageRequest) -> AxisSearch:
    """Searches the images in a run directory, and returns the result."""
    # A --base-image would take the place of every image.
    runtime = DockerRuntime(RuntimeOptions(templates=request.runtime_options.templates))
    context = replace(context, runtimes=(runtime,))
    pin = cache(partial(pin_tags, request.repository, request.old, request.new, context.progress))
    if not context.spec.resumes:
        pin()  # Bad input leaves no run behind.
    with recorded_run("axis", context, request.out, build_axis_report) as run:
        earlier = run.earlier(AxisPlanned)  # A tag may have moved since.
        images = _Images(context, run, runtime, request, earlier[0].digests if earlier else pin())
        line = images.line
        failing_end = list(line.versions)[0 if request.method.options.find is Find.FIX else -1]
        announce(context, run, line, request.method.options.find)
        cell = images.required(failing_end).cell
        with open_experiment(context, run, request.method, cell, set()) as experiment:
            images.add_to(experiment)
            found = across_the_gap(experiment, search_line(experiment, line, request.probes))
            conclusion = of_releases(found.conclusion, line.noun)
            commits = (*as_commits(list(line.versions)), *as_commits(found.pair)[1:])
            run.journal.append(BisectionConcluded(conclusion, commits))
            if found.ends and found.pair:
                good, bad = found.pair[:: -1 if request.method.options.find is Find.FIX else 1]
                experiment.write_reproducer(found.ends.probe, good, bad, read_axis(run).headline)
                write_report(run, build_axis_report)
                _compare_neighbours(experiment, request, images, found)
        images.clear_up(found.pair)
    return read_axis(run)


class _Images:
    """The images of a search, by their labels. Each is pulled when it is first tried."""

    def __init__(
        self,
        context: RunContext,
        run: RunDirectory,
        runtime: DockerRuntime,
        request: ImageRequest,
        digests: Mapping[str, str],
    ) -> None:
        self._progress, self._run, self._runtime = context.progress, run, runtime
        tags = {f"{request.repository}:{tag}": tag for tag in digests}
        is_open = None in (request.old, request.new)
        self.line = Line(IMAGES, "image", IMAGES, request.commit, tags, is_open, digests)
        self.references = {it: f"{request.repository}@{digests[tag]}" for it, tag in tags.items()}
        self._experiment: Experiment | None = None
        self._pulls = Pulls(
            runtime,
            list(self.references.values()),
            (it.reference for it in run.earlier(ImagePulled)),
            lambda reference: run.journal.append(ImagePulled(reference)),
            self._discard,
        )

    def add_to(self, experiment: Experiment) -> None:
        self._experiment = experiment
        for label, tag in self.line.versions.items():
            resolve = partial(self._spec, label)
            experiment.runner.add(Variant(label, f"{IMAGES}={tag}", self.line.commit, resolve))

    def required(self, label: str, keep: Sequence[str] = ()) -> EnvironmentSpec:
        """Returns the environment of an image that the search cannot do without."""
        try:
            return self._spec(label, keep)
        except UsageError as error:
            raise UsageError(f"{label} cannot be tested. {error.cause}", error.remedy) from error

    def clear_up(self, keep: Sequence[str]) -> None:
        if removed := self._pulls.remove_all([self.references[it] for it in keep]):
            kept = "; the two neighbours stay" * bool(keep)
            self._progress.say(f"removed {count(removed, 'image')} that this run pulled{kept}")

    def _spec(self, label: str, keep: Sequence[str] = ()) -> EnvironmentSpec:
        log = self._run.new_log("pull", self.line.versions[label])
        with self._progress.activity(f"pulling {label}"):
            self._pulls.obtain(self.references[label], log, [self.references[it] for it in keep])
        contents = survey(self._runtime, self.references[label], self._progress, log)
        return ImageMixer(contents, contents).old

    def _discard(self, reference: str) -> None:
        """Has a removed image pulled again, should the search come back to it."""
        for label, its in self.references.items():
            if its == reference and self._experiment:
                self._experiment.runner.discard(label)


def _compare_neighbours(
    experiment: Experiment, request: ImageRequest, images: _Images, found: Searched
) -> None:
    """Lists and narrows what differs between the two. The culprit stands whatever happens here."""
    context, run, (old, new) = experiment.context, experiment.run, found.pair
    assert found.ends
    try:
        for label in found.pair:
            images.required(label, keep=found.pair)
        references = [images.references[it] for it in found.pair]
        sides = two_images(references, request.runtime_options, context.progress)
        sides = replace(sides, listing=replace(sides.listing, old=old, new=new))
        differences = tuple(it.difference for it in sides.listing.suspects)
        run.journal.append(CompanionsTried(differences))
        if request.show_sides is None:
            return
        context.progress.say(f"{read_axis(run).headline}; comparing it with {old}")
        # A comparison finds out for itself which side fails.
        options = replace(options_left(experiment), find=Find.REGRESSION)
        how = ([found.ends.probe], replace(request.method, options=options), run.path / _COMPARISON)
        asked = CompareRequest(sides, request.commit, *how)
        with run.clock.explaining():
            compared = compare(
                replace(context, runtimes=(sides.runtime,)), asked, request.show_sides
            )
    except StackbisectError as error:
        why = f"The two could not be compared. {error.cause}"
        run.journal.append(SearchEnded("", Outcome.INCONCLUSIVE, why, (), 0, 0))
        return
    answer, narrowed = compared.answer, compared.narrowed
    said = answer.reason if narrowed else f"{answer.headline} in a comparison. {answer.reason}"
    cost = (compared.build_count, compared.run_count)
    run.journal.append(SearchEnded(_COMPARISON, Outcome(compared.outcome), said, (), *cost))
    if narrowed and narrowed.confidence and narrowed.minimal:
        is_back = narrowed.passing == new
        needed = (replace(it, old=it.new, new=it.old) if is_back else it for it in narrowed.needed)
        run.journal.append(CompanionsTried(differences, differences, tuple(needed)))
