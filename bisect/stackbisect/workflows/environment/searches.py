"""The bisections that follow once a triage or a comparison knows what is to blame."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from stackbisect.journal.events.environment import (
    Blamed,
    SearchEnded,
)
from stackbisect.model.errors import StackbisectError, UsageError
from stackbisect.probes.base import Probe
from stackbisect.runner.context import RunContext
from stackbisect.runtimes.packages.differences import (
    Difference,
    EnvironmentSpec,
    Kind,
)
from stackbisect.runtimes.packages.lock import CONDA_CPU
from stackbisect.runtimes.rebuilt.runtime import RebuiltRuntime
from stackbisect.sources.repository import read_history
from stackbisect.workflows.bisect.result import Bisection
from stackbisect.workflows.bisect.run import Finding, Request, bisect
from stackbisect.workflows.environment.axis import AxisRequest, ReleaseFinding, bisect_axis
from stackbisect.workflows.environment.axis_plan import plan_axis
from stackbisect.workflows.environment.experiment import Experiment, Mixer


class Searches:
    """The bisections of a triage or a comparison, each in a run directory inside its own.

    `obstacles` say why one could not be made.
    """

    def __init__(
        self, experiment: Experiment, probe: Probe, after_releases: Callable[[ReleaseFinding], None]
    ) -> None:
        self._experiment, self._probe, self._run = experiment, probe, experiment.run
        self._after_releases = after_releases
        self.ended: list[SearchEnded] = []
        self.obstacles: list[str] = []

    @property
    def found_a_release(self) -> bool:
        return any(it.package for search in self.ended for it in search.culprits)

    def commits(
        self, spec: EnvironmentSpec, old: str, new: str, then: Callable[[Finding], None]
    ) -> None:
        """Bisects the commits from `old` to `new`, in one environment."""
        context, method = self._in(spec), self._experiment.method
        try:
            context.source.origin.connect(old, new)
            history = read_history(context.source.mirror, old, new)
        except UsageError as error:
            self.obstacles.append(f"The commits cannot be searched. {error.cause}")
            return
        context.progress.say("\nsearching the commits")
        how = (method.options, method.patterns, self._run.path / "commits")
        request = Request(history, spec.cell, [self._probe], *how, device=method.device)
        found = bisect(context, request, then)
        culprits = found.conclusion.culprits if found.conclusion else ()
        self._note(
            found, [Blamed(found.label(it.commit), it.confidence, it.commit) for it in culprits]
        )

    def releases(self, mixer: Mixer, needed: Sequence[Difference], commit: str) -> None:
        """Bisects the releases of each needed package, with the other needed differences in
        place."""
        for moved in needed:
            if not (name := _axis_name(moved)):
                continue
            try:
                spec = mixer.mix([it for it in needed if it != moved])
                self._releases(spec, name, moved, commit, mixer.new)
            except StackbisectError as error:
                self.obstacles.append(
                    f"The releases of {moved.name} cannot be searched. {error.cause}"
                )

    def _releases(
        self, spec: EnvironmentSpec, name: str, moved: Difference, commit: str, red: EnvironmentSpec
    ) -> None:
        context, ends = self._in(spec), _ends(moved)
        if isinstance(runtime := context.runtimes[0], RebuiltRuntime) and spec.lock:
            searching = runtime.for_releases(moved, spec.lock, self._run.new_log("resolve"))
            context, ends = (
                replace(context, runtimes=(searching,)),
                (moved.old or "", moved.new or ""),
            )
        axis = plan_axis(context, spec.cell, name, *ends, either_way=True)
        axis = replace(
            axis, spare=tuple(it for it in (red.lock.pip if red.lock else ()) if " " not in it)
        )
        context.progress.say(f"\nsearching the releases of {moved.name}")
        out = self._run.path / "releases" / moved.name
        method, runner = self._experiment.method, self._experiment.runner
        moving = frozenset(runner.moving if runner.shares_builds else ())
        request = AxisRequest(axis, commit, [self._probe], method, out, moving)
        found = bisect_axis(context, request, self._after_releases)
        self._note(found, found.blamed)

    def _in(self, spec: EnvironmentSpec) -> RunContext:
        locks = {spec.cell.id: replace(spec.lock, asked={})} if spec.lock else {}
        return self._experiment.context.with_locks(locks)

    def _note(self, found: Bisection, blamed: Sequence[Blamed]) -> None:
        what = (found.outcome, found.headline, tuple(blamed), found.build_count, found.run_count)
        self.ended.append(SearchEnded(self._run.relative(found.directory), *what))
        self._run.journal.append(self.ended[-1])


def _ends(moved: Difference) -> tuple[str, str]:
    """Returns a difference's two releases. A search of torch's chooses one source for them all."""
    old, new = moved.old or "", moved.new or ""
    if moved.name == "torch":
        old, new = (it.removesuffix(CONDA_CPU).removesuffix("+cpu") for it in (old, new))
    return old, new


def _axis_name(moved: Difference) -> str | None:
    """Returns the axis along which a difference can be bisected, if it went from one release to
    another. A conda package may only have been built anew.
    """
    old, new = _ends(moved)
    if not (old and new) or old == new or " " in f"{moved.old}{moved.new}":
        return None
    if moved.kind in (Kind.PYPI, Kind.CONDA):
        return f"{moved.kind}:{moved.name}"
    return moved.name if moved.kind is Kind.SETTING and moved.name in ("cuda", "gcc") else None
