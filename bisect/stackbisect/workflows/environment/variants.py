"""Runs trials on variants in place of commits.

Each variant is an environment of its own, with a revision in it or with no project at all.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from stackbisect.builds.builders import Build
from stackbisect.config.compatibility import GpuAccess
from stackbisect.config.project import Project
from stackbisect.failures.output import BaselineOutput
from stackbisect.journal.directory import RunDirectory
from stackbisect.journal.events.environment import VariantMade, VariantNamed
from stackbisect.journal.events.trials import TrialRan
from stackbisect.model.errors import InfraError, UsageError
from stackbisect.model.observation import Device, Observation, Verdict
from stackbisect.probes.base import Probe
from stackbisect.runner.context import RunContext
from stackbisect.runner.stack import FixedPartError, Stack, build_lock, cell_with_packages
from stackbisect.runner.trials import Reading, TrialRunner
from stackbisect.runtimes.base import Unsetting
from stackbisect.runtimes.packages.differences import EnvironmentSpec, differences
from stackbisect.runtimes.packages.lock import Lock, pip_specs
from stackbisect.sources.repository import Repository
from stackbisect.storage.cache.entries import fill_once
from stackbisect.storage.cache.files import cache_directory
from stackbisect.system.process import Excerpting
from stackbisect.system.redaction import shortened

ABSENT = "none"


def without_build(project: Project, keep_packages: bool) -> Project:
    """Returns the project with nothing to build: it has its probes, and one empty revision named
    `ABSENT`.
    """
    return Project(
        name=project.name,
        repository=str(fill_once(cache_directory("empty") / "nothing", _empty_repository)),
        probes=project.probes,
        packages=project.packages if keep_packages else (),
    )


def describe_fixed(context: RunContext, commit: str) -> str:
    """Describes the revision that is built in every environment."""
    label = context.source.label(commit)
    if label == ABSENT and not context.spec.project.build:
        return "no project"
    return f"{context.spec.project.name} {label}, from {context.source.description}"


def _empty_repository(path: Path) -> None:
    repository = Repository(path)
    repository.git("init", "--quiet", "--initial-branch=main")
    commit = repository.commit_tree(repository.git("write-tree"), message=ABSENT)
    for name in ("refs/heads/main", f"refs/tags/{ABSENT}"):
        repository.git("update-ref", name, commit)


_LONGEST_EXCUSE = 400


@dataclass(frozen=True)
class Variant:
    """An environment with a revision in it. `cell` is the ID that it goes by, and `resolve` raises
    UsageError if no packages fit.
    """

    label: str
    cell: str
    commit: str
    resolve: Callable[[], EnvironmentSpec]


@dataclass(frozen=True)
class _Made:
    spec: EnvironmentSpec
    runner: TrialRunner
    seconds: float


@contextmanager
def open_variants(
    context: RunContext, run: RunDirectory, gpus: GpuAccess, moving: Collection[str]
) -> Iterator["VariantRunner"]:
    """Yields a runner of variants, which share a build if it can do without the `moving`
    packages."""
    with ExitStack() as cleanup:
        yield VariantRunner(context, run, gpus, moving, cleanup)


class VariantRunner:
    """Hands each variant's trials to a `TrialRunner` of its own. An environment is made when it is
    first tried, and one that cannot be made is untestable.
    """

    def __init__(
        self,
        context: RunContext,
        run: RunDirectory,
        gpus: GpuAccess,
        moving: Collection[str],
        cleanup: ExitStack,
    ) -> None:
        self._context, self._run, self.moving, self._cleanup = context, run, moving, cleanup
        self.gpus = gpus
        self._always_rebuilds = False
        self.shares_builds = False
        self.variants: dict[str, Variant] = {}
        self.seen: dict[str, list[TrialRan]] = defaultdict(list)
        self._made: dict[str, _Made | Observation] = {}
        self._first: EnvironmentSpec | None = None
        self._too_bare: list[tuple[Lock, str]] = []
        self._baseline_outputs: dict[str, BaselineOutput] = {}
        self._turns: dict[str, threading.RLock] = defaultdict(threading.RLock)

    @property
    def rebuilds(self) -> bool:
        """Whether only the last build may be run, as for a `TrialRunner`."""
        may_collide = self._always_rebuilds or self._context.installs.may_collide
        return bool(self._context.spec.build_command) and may_collide

    @rebuilds.setter
    def rebuilds(self, always: bool) -> None:
        self._always_rebuilds = always

    def add(self, variant: Variant) -> None:
        self.variants[variant.label] = variant

    def spec(self, label: str) -> EnvironmentSpec | None:
        """Returns the variant's environment with the lock of what was really installed, or None if
        it cannot be made.
        """
        made = self._make(label)
        return made.spec if isinstance(made, _Made) else None

    def runner_of(self, label: str) -> TrialRunner:
        """Returns the runner of a variant that has been tried."""
        made = self._made[label]
        assert isinstance(made, _Made)
        return made.runner

    def build(self, label: str, tries: int = 1, /) -> Build:
        with self._turns[label]:
            made = self._make(label)
            if isinstance(made, Observation):
                return Build(Path(), False, failure=made)
            return made.runner.build(self.variants[label].commit, tries)

    def built(self, label: str, /) -> Build | None:
        """Returns the variant's build, if it was made. Its time includes making the environment."""
        made = self._made.get(label)
        if not isinstance(made, _Made):
            return Build(Path(), False, failure=made) if made else None
        build = made.runner.built(self.variants[label].commit)
        return build and replace(build, compiled=True, seconds=build.seconds + made.seconds)

    def forget(self, label: str, /) -> None:
        if isinstance(made := self._made.get(label), _Made):
            made.runner.forget(self.variants[label].commit)

    def discard(self, label: str) -> None:
        """Drops a variant's environment, so that its next trial makes it again."""
        self._made.pop(label, None)

    def distrust(self, label: str, /) -> None:
        if isinstance(made := self._made.get(label), _Made):
            made.runner.distrust(self.variants[label].commit)

    def trial(
        self,
        label: str,
        probe: Probe,
        device: Device,
        reading: Reading,
        build_tries: int,
        along: Sequence[Probe],
        excerpting: Excerpting | None,
        /,
    ) -> TrialRan:
        variant = self.variants[label]
        with self._turns[label]:
            if isinstance(made := self._make(label), Observation):
                where = (variant.cell, variant.commit, self._context.source.label(variant.commit))
                self._run.journal.append(
                    ran := TrialRan(*where, probe.name, None, made, False, 0, None)
                )
                if made.verdict is Verdict.INFRA:
                    del self._made[label]
            else:
                self.build(label, build_tries)
                ran = made.runner.trial(
                    variant.commit, probe, device, reading, 1, along, excerpting
                )
        self.seen[label].append(ran := replace(ran, commit=label, label=label))
        return ran

    def _make(self, label: str) -> _Made | Observation:
        with self._turns[label]:
            if label not in self._made:
                variant = self.variants[label]
                self._run.journal.append(VariantNamed(label, variant.cell))
                self._made[label] = self._try_to_install(variant)
            return self._made[label]

    def _try_to_install(self, variant: Variant) -> _Made | Observation:
        try:
            return self._install(variant)
        except UsageError as error:
            excuse = " ".join(error.cause.split()).partition(" hint:")[0].rstrip(".")
            return Observation(
                Verdict.NOT_RUN, f"it cannot be installed: {shortened(excuse, _LONGEST_EXCUSE)}"
            )
        except FixedPartError as error:
            return replace(error.failure, summary=error.cause)
        except InfraError as error:
            return Observation(Verdict.INFRA, str(error))

    def _install(self, variant: Variant) -> _Made:
        started = time.monotonic()
        with self._context.progress.activity(f"resolving the packages of {variant.label}"):
            spec = variant.resolve()
            spec = replace(spec, cell=replace(spec.cell, id=variant.cell))
            bare = self._bare(spec, variant.commit)
        runner = self._open_runner(spec, bare)
        seconds = time.monotonic() - started
        if bare and (failure := runner.build(variant.commit).failure):
            if failure.verdict is Verdict.INFRA:
                raise InfraError(f"{failure.summary}.", "Try again.")
            self._context.progress.say("it does not build without the packages that move")
            self._too_bare.append((bare, variant.commit))
            bare, runner = None, self._open_runner(spec, None)
        runner.variant = variant.label
        self.shares_builds |= bare is not None
        spec = replace(spec, lock=runner.stack.lock)
        self._first = self._first or spec
        changes = tuple(differences(self._first, spec))
        self._run.journal.append(VariantMade(variant.label, changes, bare is not None))
        return _Made(spec, runner, seconds)

    def _bare(self, spec: EnvironmentSpec, commit: str) -> Lock | None:
        """Returns the lock of an environment in which one build serves many variants, if there is
        one.
        """
        project, added = self._context.spec.project, spec.cell.packages
        if self._context.spec.build_command or not (project.build and spec.lock):
            return None
        own = cell_with_packages(project, replace(spec.cell, packages=replace(added, pip=())))
        log = self._run.new_log("requirements", spec.cell.id)
        bare = build_lock(spec.lock, pip_specs(own), added.pip, self.moving, log)
        return None if (bare, commit) in self._too_bare else bare

    def _open_runner(self, spec: EnvironmentSpec, bare: Lock | None) -> TrialRunner:
        locks = {spec.cell.id: replace(spec.lock, asked={})} if spec.lock else {}
        context = self._context.with_locks(locks)
        stack = Stack(context, spec.cell, self._run, build_in=bare, quiet=True)
        if spec.unset:
            stack.environment = Unsetting(stack.environment, spec.unset)
        work = self._cleanup.enter_context(context.executor.checkouts(self._run))
        runner = TrialRunner(context, stack, self._run, work)
        runner.rebuilds = self._always_rebuilds
        # Shared, so that one fault has one signature in every variant.
        runner.baseline_output = self._baseline_outputs
        return runner
