"""The bisections that a triage starts. Each has a run directory inside the triage's."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from stackbisect.errors import UsageError
from stackbisect.jobs.axis import AxisRequest, bisect_axis
from stackbisect.jobs.axis_plan import plan_axis
from stackbisect.jobs.bisect import Request, bisect
from stackbisect.jobs.experiment import Experiment
from stackbisect.jobs.finding import Finding
from stackbisect.jobs.setup import Setup
from stackbisect.probes.base import Probe
from stackbisect.record.environment import Blamed, SearchEnded
from stackbisect.report.axis import AxisSearch
from stackbisect.report.bisection import Bisection
from stackbisect.runtimes.differences import Difference, Kind, Place
from stackbisect.runtimes.mixing import LockMixer
from stackbisect.sources.history import read_history


class Searches:
    """`obstacles` say why a search could not be made."""

    def __init__(
        self,
        experiment: Experiment,
        probe: Probe,
        after_commits: Callable[[Finding], None],
        after_releases: Callable[[AxisSearch], None],
    ) -> None:
        self._experiment, self._probe, self._run = experiment, probe, experiment.run
        self._after_commits, self._after_releases = after_commits, after_releases
        self.ended: list[SearchEnded] = []
        self.obstacles: list[str] = []

    @property
    def found_a_release(self) -> bool:
        return any(it.package for search in self.ended for it in search.culprits)

    def commits(self, place: Place, old: str, new: str) -> None:
        setup, method = self._in(place), self._experiment.method
        try:
            setup.source.origin.connect(old, new)
            history = read_history(setup.source.mirror, old, new)
        except UsageError as error:
            self.obstacles.append(f"The commits cannot be searched. {error.cause}")
            return
        setup.progress.say("\nsearching the commits")
        how = (method.options, method.patterns, self._run.path / "commits")
        request = Request(history, place.cell, [self._probe], *how, device=method.device)
        found = bisect(setup, request, self._after_commits)
        culprits = found.conclusion.culprits if found.conclusion else ()
        self._note(
            found, [Blamed(found.label(it.commit), it.confidence, it.commit) for it in culprits]
        )

    def releases(self, mixer: LockMixer, needed: Sequence[Difference], commit: str) -> None:
        """Each needed package's, with the other needed differences in place."""
        for moved in needed:
            if not (name := _axis_name(moved)):
                continue
            try:
                place = mixer.mix([it for it in needed if it != moved])
                self._releases(place, name, moved, commit, mixer.new)
            except UsageError as error:
                self.obstacles.append(
                    f"The releases of {moved.name} cannot be searched. {error.cause}"
                )

    def _releases(
        self, place: Place, name: str, moved: Difference, commit: str, red: Place
    ) -> None:
        setup = self._in(place)
        axis = plan_axis(setup, place.cell, name, moved.old or "", moved.new or "", either_way=True)
        axis = replace(axis, spare=red.lock.pip if red.lock else ())
        setup.progress.say(f"\nsearching the releases of {moved.name}")
        out = self._run.path / "releases" / moved.name
        method, bench = self._experiment.method, self._experiment.bench
        moving = frozenset(bench.moving if bench.shares_builds else ())
        request = AxisRequest(axis, commit, [self._probe], method, out, moving)
        found = bisect_axis(setup, request, self._after_releases)
        versions = {axis.label(release): release.version for release in axis.releases}
        blamed = [
            Blamed(it.commit, it.confidence, None, moved.name, versions[it.commit])
            for it in (found.conclusion.culprits if found.conclusion else ())
        ]
        self._note(found, blamed)

    def _in(self, place: Place) -> Setup:
        locks = {place.cell.id: replace(place.lock, asked={})} if place.lock else {}
        return replace(self._experiment.setup, locks=locks)

    def _note(self, found: Bisection, blamed: Sequence[Blamed]) -> None:
        what = (found.outcome, found.headline, tuple(blamed), found.build_count, found.run_count)
        self.ended.append(SearchEnded(self._run.relative(found.directory), *what))
        self._run.journal.append(self.ended[-1])


def _axis_name(moved: Difference) -> str | None:
    """None unless it went from one release to another. A conda package may only be built anew."""
    if not (moved.old and moved.new) or " " in moved.old:
        return None
    if moved.kind in (Kind.PYPI, Kind.CONDA):
        return f"{moved.kind}:{moved.name}"
    return moved.name if moved.kind is Kind.SETTING and moved.name in ("cuda", "gcc") else None
