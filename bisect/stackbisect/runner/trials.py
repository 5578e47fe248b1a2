"""The trial: build a revision in a cell, run a probe on it, and journal the observation."""

import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from stackbisect.builds.ahead import BuildsAhead, Wanted
from stackbisect.builds.builders import Build, Builder, CachedBuilder, InPlaceBuilder
from stackbisect.builds.cmake_tests import relocate_tests
from stackbisect.builds.isolation.installs import Footprint, Uninstaller, why_builds_repeat
from stackbisect.builds.isolation.pristine import Pristine
from stackbisect.builds.isolation.scope import RevisionScope
from stackbisect.builds.recipe import apply_changes
from stackbisect.builds.shortcuts import ShortcutBuilder
from stackbisect.config.cell import Cell
from stackbisect.config.compatibility import GpuAccess
from stackbisect.executors.base import Launch, Placed, gpus_needed
from stackbisect.failures.output import BaselineOutput
from stackbisect.journal.clock import Part
from stackbisect.journal.directory import RunDirectory
from stackbisect.journal.events.trials import TrialRan
from stackbisect.model.errors import InfraError
from stackbisect.model.observation import Device, Observation, Verdict
from stackbisect.model.wording import some_of
from stackbisect.probes.base import Probe, Target, has_speed_check, say_withheld
from stackbisect.probes.commands import Script, ShellCommand, python_started_by
from stackbisect.probes.kernel_load import CoverageUnlessLoaded, KernelLoad
from stackbisect.probes.nccl_witness import (
    as_proved,
    compile_witness,
    is_watched,
    read_use,
    unless_too_old,
    with_witness,
)
from stackbisect.probes.training import Training
from stackbisect.runner.context import RunContext
from stackbisect.runner.placement import gpus_for, observe_placed
from stackbisect.runner.stack import Stack, observation_of
from stackbisect.sources.check.overlay import Overlay
from stackbisect.sources.diffs import changed_files
from stackbisect.storage.cache.files import cache_directory, finish_removals, remove_tree
from stackbisect.system.host import has_room_for_a_second_build
from stackbisect.system.process import EarlierLines, Excerpting

Reading = Callable[[Observation, str], Observation]
"""Amends an observation from the output that came with it."""
_RETRIED = "Trials take turns from now on."
# Keys of notes in stored journals.
_BASELINE_OUTPUT = "usual {}"
_CONTAINED = "builds stay in their checkouts"


@dataclass(frozen=True)
class _Seen:
    observation: Observation
    output: str
    seconds: float
    log: Path
    placed: Placed
    shortcut: str | None


@contextmanager
def open_runner(context: RunContext, cell: Cell, run: RunDirectory) -> Iterator["TrialRunner"]:
    """Prepares a cell's environment, and yields the runner of its trials."""
    stack = Stack(context, cell, run)
    say_withheld(stack.environment, {**cell.env, **context.spec.suite.env}, context.progress)
    if context.spec.gpus and not (cell.cuda or cell.any_gpu):
        context.progress.say(f"warning: {cell.id} has no CUDA, and gets none of --gpus")
    with context.executor.checkouts(run) as work:
        runner = TrialRunner(context, stack, run, work)
        try:
            yield runner
        finally:
            runner.end_builds_ahead()


class TrialRunner:
    """Runs trials in one cell. Threads may share one, and trials of one revision take turns."""

    def __init__(self, context: RunContext, stack: Stack, run: RunDirectory, work: Path) -> None:
        self._context, self._run, self._work = context, run, work
        self.stack = stack
        self.variant: str | None = None  # What progress calls its trials, if not by revision.
        self.builder = stack.builder(work)
        self._builds: dict[str, tuple[Build, Path]] = {}
        self._revision_turns: dict[str, threading.RLock] = defaultdict(threading.RLock)
        self._pristine: dict[str, Pristine] = {}
        self._scopes: dict[str, RevisionScope] = {}
        self.baseline_output: dict[str, BaselineOutput] = {}  # By probe. Runners may share it.
        self._seen_early: dict[tuple[str, bool, str], _Seen] = {}
        self._installs = context.installs
        self._uninstaller = Uninstaller()
        self._always_rebuilds = False
        self._can_install_again = True
        self._last_run: str | None = None
        self.shortcuts: ShortcutBuilder | None = None
        self.ahead: BuildsAhead | None = None
        self.may_be_timed = True  # If so, a probe waits until builds' checkouts are removed.
        self._plain_only: set[str] = set()
        self._distrusted: set[str] = set()
        self._variants: dict[str, str] = {}
        self._known_as: Mapping[str, tuple[str, str]] = {}
        if context.spec.build_command and run.replay.recall(_CONTAINED):
            self._installs.trust()

    @property
    def rebuilds(self) -> bool:
        """Whether only the last build may be run, and so only one trial at a time. That holds for
        a `--build` until it is seen to stay in its checkout. Once set, it holds regardless."""
        may_collide = self._always_rebuilds or self._installs.may_collide
        return bool(self._context.spec.build_command) and may_collide

    @rebuilds.setter
    def rebuilds(self, always: bool) -> None:
        self._always_rebuilds = always

    @cached_property
    def gpus(self) -> GpuAccess:
        return gpus_for(self._context, self.stack.cell, self._run)

    def build(self, commit: str, tries: int = 1) -> Build:
        """Builds a revision, once unless the machine was at fault. A failure must show in each of
        `tries` builds.
        """
        with self._turn(commit):
            if commit not in self._builds:
                self._run.replay.restore_builds(self.stack.cell.id, commit)
                self._builds[commit] = self._build_anew(commit, tries)
            return self._builds[commit][0]

    def forget(self, commit: str) -> None:
        """Drops a revision's build and compile caches, so that its next trial builds it again."""
        if self._builds.pop(commit, None):
            self._context.failed_builds.doubt(commit)
        self._pristine.pop(commit, None)
        if scope := self._scopes.pop(commit, None):
            remove_tree(scope.directory)

    def distrust(self, commit: str) -> None:
        """Makes the revision's next trial run the build command, even if the build is cached."""
        self.forget(commit)
        self._distrusted.add(commit)
        self._context.failed_builds.doubt(commit)

    def lay(self, overlays: tuple[Overlay, ...]) -> None:
        """Sets the files of the check that later trials run with."""
        self._context = self._context.with_overlays(overlays)
        self._pristine.clear()
        if isinstance(self.builder, InPlaceBuilder):  # The user's build may compile the check.
            self.builder = replace(self.builder, patches=self._context.spec.changes)
            for commit in list(self._builds):
                self.forget(commit)

    def build_plainly(self, commit: str) -> None:
        """Makes the revision's later trials take no build shortcut."""
        self._plain_only.add(commit)
        if (build := self.built(commit)) and build.shortcut:
            self.forget(commit)

    def allow_builds_ahead(self) -> None:
        """Sets `ahead`, if the project and the machine can take two builds at once.

        The runner must then be used by one thread.
        """
        plain, recipe = self.builder, self._context.spec.project.build
        if self.ahead or not (isinstance(plain, CachedBuilder) and recipe and recipe.concurrent):
            return

        def build(wanted: Wanted, log: Path) -> Build:
            builder = plain if wanted.plain else self.shortcuts or plain
            return builder.niced().build(wanted.commit, log, lambda _: None)

        if has_room_for_a_second_build(self._context.host):
            self.ahead = BuildsAhead(build, self._work)

    def end_builds_ahead(self) -> None:
        """Cancels the build that is being made ahead, and waits until it has ended."""
        if self.ahead:
            self.ahead.close()
        self.ahead = None

    def as_wanted(self, commit: str) -> Wanted:
        """Returns the build that the revision's next trial would ask for."""
        return Wanted(commit, plain=commit in self._plain_only or not self.shortcuts)

    def build_as(self, commit: str, variant: str) -> None:
        """Has a revision that was not built before built as this variant of the project."""
        self._variants[commit] = variant
        self._plain_only.add(commit)

    def end_shortcuts(self) -> None:
        self.shortcuts = None
        for commit in list(self._builds):
            self.build_plainly(commit)

    @contextmanager
    def recording_in(
        self, run: RunDirectory, known_as: Mapping[str, tuple[str, str]]
    ) -> Iterator[None]:
        """Journals the block's builds and trials in another run. The trials of a commit that is
        `known_as` a revision of a dependency get that revision's ID and label."""
        own = self._run, self._known_as
        self._run = self.stack.run = run
        self._known_as = known_as
        try:
            yield
        finally:
            self._run, self._known_as = own
            self.stack.run = self._run

    def is_built(self, commit: str) -> bool:
        return (self.shortcuts or self.builder).is_built(commit)

    def built(self, commit: str) -> Build | None:
        """Returns the revision's build, if this runner has made it."""
        return self._builds[commit][0] if commit in self._builds else None

    def trial(
        self,
        commit: str,
        probe: Probe,
        device: Device = Device.CPU,
        reading: Reading = lambda observation, _: observation,
        build_tries: int = 1,
        along: Sequence[Probe] = (),
        excerpting: Excerpting | None = None,
    ) -> TrialRan:
        """Runs the probe on a revision, building it if need be, and journals the trial.

        `device` matters only to a probe that can use GPUs. `along` are the probes that will be
        asked for next: those that can are run now, in the same launch.
        """
        device = Device.GPU if probe.traits.driver_only else device
        on_gpus = probe.traits.uses_gpus and device is Device.GPU
        log: Path | None = None
        seen: _Seen | None = None
        with self._turn(commit):
            if earlier := self._recall(commit, probe, device):
                return earlier
            if reason := self._why_not(probe, on_gpus):
                observation = Observation(Verdict.NOT_RUN, reason)
            elif seen := self._seen_early.pop((commit, on_gpus, probe.name), None):
                observation, log = reading(seen.observation, seen.output), seen.log
            elif failure := (build := self._current_build(commit, build_tries)).failure:
                observation, log = reading(failure, build.output), self._builds[commit][1]
                if failure.verdict is Verdict.INFRA:
                    self.forget(commit)
            else:
                seen = self._observe(commit, build, _sharing(probe, along), on_gpus, excerpting)
                weighed = self._weighed(commit, build, probe, seen.observation)
                observation, log = reading(weighed, seen.output), seen.log
        kept = self._run.relative(log) if log and log.exists() else None
        where = (self.stack.cell.id, self._id(commit), self._label(commit), probe.name)
        used = device if probe.traits.uses_gpus else None
        trial = TrialRan(*where, used, observation, False, 0.0, kept)
        if seen:
            nodes, job = seen.placed.nodes, seen.placed.job
            trial = replace(trial, ran=True, seconds=seen.seconds, nodes=nodes, job=job)
            trial = replace(trial, shortcut=seen.shortcut)
        self._run.journal.append(trial)
        return trial

    def _weighed(self, commit: str, build: Build, probe: Probe, read: Observation) -> Observation:
        """Returns the observation, unless it is a risk that a load on a GPU overrules."""
        if not (isinstance(probe, CoverageUnlessLoaded) and read.verdict is Verdict.AT_RISK):
            return read
        if reason := self._why_not(load := KernelLoad(), on_gpus=True):
            return probe.weigh(read, Observation(Verdict.NOT_RUN, reason))
        return probe.weigh(read, self._observe(commit, build, [load], True, None).observation)

    def _recall(self, commit: str, probe: Probe, device: Device) -> TrialRan | None:
        """Returns the trial as an earlier attempt finished it, if one did."""
        replay, used = self._run.replay, device if probe.traits.uses_gpus else None
        trial = replay.trial(
            self.stack.cell.id, self.stack.lock, self._id(commit), probe.name, used
        )
        if trial is None:
            return None
        if trial.ran and probe.name not in self.baseline_output:
            self.baseline_output[probe.name] = BaselineOutput(
                frozenset(replay.recall(_BASELINE_OUTPUT.format(probe.name)) or ())
            )
        return trial

    @contextmanager
    def _turn(self, commit: str) -> Iterator[None]:
        with self._revision_turns[commit], self._installs.turn(needed=self.rebuilds):
            yield

    def _builder_of(self, commit: str) -> Builder:
        if (variant := self._variants.get(commit)) is None:
            return self.builder
        return replace(self.builder, compiler=self.stack.builder(self._work, variant).compiler)

    def _is_replaced(self, commit: str) -> bool:
        """Whether another build may have installed itself over this revision's."""
        collide = self._always_rebuilds or self._installs.collide
        return self.rebuilds and collide and not self._installs.is_last(self._work / commit)

    def _current_build(self, commit: str, tries: int) -> Build:
        build = self.built(commit)
        if build and not build.failure and self._is_replaced(commit) and not self._install(commit):
            del self._builds[commit]  # Its compile caches stay warm, as a timing needs.
            self._pristine.pop(commit, None)
        return self.build(commit, tries)

    def _install(self, commit: str) -> bool:
        """Runs the build again in its kept checkout, and returns whether that put back all that it
        had left outside. It may not: make takes another revision's newer file to be up to date."""
        builder = self._builder_of(commit)
        assert isinstance(builder, InPlaceBuilder)
        first = self._builds[commit][0]
        if self._always_rebuilds or not (self._can_install_again and first.footprint.outside):
            return False
        if pristine := self._pristine.pop(commit, None):
            pristine.restore()
        again, _ = self._build_alone(replace(builder, again=first), commit)
        self._can_install_again = not again.failure
        return not again.failure and first.footprint.outside <= (again.footprint.outside or set())

    def _build_alone(self, builder: Builder | ShortcutBuilder, commit: str) -> tuple[Build, Path]:
        """Builds the revision, and deletes the files that only other revisions install."""
        build, log = self._run_build(builder, commit)
        if not isinstance(builder, InPlaceBuilder) or not self._installs.is_last(
            self._work / commit
        ):
            return build, log
        uninstaller = self._uninstaller
        uninstaller.record(commit, build.footprint)
        if build.failure or build.footprint.outside is None:
            return build, log
        has_built = uninstaller.classify(build.footprint, self._footprint_of)
        if removed := uninstaller.remove_all_but(build.footprint):
            self._context.progress.say(
                f"removed what {self._label(commit)} does not install: {some_of(removed)}"
            )
        if has_built:
            build, log = self._run_build(replace(builder, again=None), commit)
            uninstaller.record(commit, build.footprint)
        return build, log

    def _footprint_of(self, commit: str) -> Footprint:
        """Builds the revision apart from its kept checkout, which another thread may hold."""
        builder = self._builder_of(commit)
        assert isinstance(builder, InPlaceBuilder)
        builder = replace(builder, work=self._work / "apart")
        builder.work.mkdir(exist_ok=True)
        build, _ = self.stack.build(builder, self._context.spec.project, commit)
        builder.discard(commit)
        return build.footprint

    def _run_build(self, builder: Builder | ShortcutBuilder, commit: str) -> tuple[Build, Path]:
        ahead = self.ahead if builder is self.builder or builder is self.shortcuts else None
        build, log = self.stack.build(builder, self._context.spec.project, commit, ahead)
        is_infra = build.failure and build.failure.verdict is Verdict.INFRA
        if is_infra or (self.shortcuts and self.shortcuts.machine_has_failed):
            self.end_builds_ahead()  # A second build may be what the machine had no room for.
        if self._context.spec.build_command:
            installs = self._installs
            before = (installs.collide, installs.may_collide)
            installs.record(self._work / commit, build.footprint if build.compiled else None)
            if installs.collide and not (before[0] or self._always_rebuilds):
                self._context.progress.say(why_builds_repeat(build.footprint))
            if before[1] and not installs.may_collide:
                self._run.replay.note(_CONTAINED, [commit])
        return build, log

    def _build_anew(self, commit: str, tries: int) -> tuple[Build, Path]:
        shortcuts = None if commit in self._plain_only else self.shortcuts
        plain = self._builder_of(commit)
        builder = shortcuts or plain
        if commit in self._distrusted and isinstance(plain, CachedBuilder):
            builder = replace(plain, scratch=self._work / f"{commit}.output")
        if isinstance(builder, InPlaceBuilder) and not builder.compiler.recipe.command:
            builder = replace(builder, spare=self._spare_checkout(commit))
        build, log = self._build_alone(builder, commit)
        has_failed = build.failure and build.failure.verdict is Verdict.BUILD_FAILED
        if tries > 1 and has_failed and build.compiled:
            self._context.progress.say(f"{self._label(commit)} did not build; trying once more")
            return self._build_anew(commit, tries - 1)
        self._distrusted.discard(commit)
        return build, log

    def _spare_checkout(self, commit: str) -> Path | None:
        """Gives up the checkout that ran last, if its check left no trace in it.

        A revision that runs again, as in a confirmation, gets a checkout of its own.
        """
        last = self._last_run
        if not last or commit in self._scopes or not self._revision_turns[last].acquire(False):
            return None
        try:
            if not (last in self._pristine and self._pristine[last].is_untouched()):
                return None
            del self._pristine[last], self._builds[last]
            return (self._work / last).rename(self._work / f"{commit}.spare")
        finally:
            self._revision_turns[last].release()

    def _id(self, commit: str) -> str:
        return self._known_as[commit][0] if commit in self._known_as else commit

    def _label(self, commit: str) -> str:
        if commit in self._known_as:
            return self._known_as[commit][1]
        return self._context.source.label(commit)

    def _why_not(self, probe: Probe, on_gpus: bool) -> str | None:
        if probe.traits.needs_cuda and not self.stack.cell.cuda:
            return "the cell has no CUDA"
        if not on_gpus:
            is_idle = probe.traits.in_suite and self._context.spec.project.run.nccl_library
            return "on CPUs the check does not use NCCL" if is_idle else None
        if probe.traits.driver_only:
            return gpus_for(self._context, self.stack.cell, self._run, probe).why_not
        asked, there = self._context.spec.gpus or 0, len(self.gpus.uuids)
        if self.gpus.why_not or asked > there:
            return self.gpus.why_not or f"--gpus is {asked}, and a run can have {there}"
        # The suite knows each check's ranks, and refuses for itself.
        needed = 1 if probe.traits.in_suite else gpus_needed(probe, self._context.spec.ranks)
        if needed > (asked or there):
            limit = f"--gpus is {asked}" if asked else f"a run can have {there}"
            return f"{needed} ranks need {needed} GPUs, and {limit}"
        return None

    def _make_way(self, probes: Sequence[Probe]) -> None:
        """Waits for the work in the background that these probes must not run beside."""
        if self.ahead:
            with self._run.clock.spending(Part.COMPILING):
                self.ahead.make_way()
        if self.may_be_timed or has_speed_check(probes):
            finish_removals()

    def _observe(
        self,
        commit: str,
        build: Build,
        probes: Sequence[Probe],
        on_gpus: bool,
        excerpting: Excerpting | None,
    ) -> _Seen:
        """Returns what the first probe saw, and keeps what the others saw for their own trials."""
        self._make_way(probes)
        probe, label, started = probes[0], self._label(commit), time.monotonic()
        title = probe.name if len(probes) == 1 else f"{len(probes)} checks"
        log = self._run.new_log(title, label, self.stack.cell.id)
        outputs: list[str] = []
        earlier = EarlierLines(excerpting) if excerpting else None
        on_line = earlier.add if earlier else None
        scratch = log.with_suffix("")
        scratch.mkdir()

        def target() -> Target:
            plain = self._target(commit, build, probe, log)
            if self._context.spec.project.run.nccl_library and is_watched(probe):
                plain = with_witness(plain, compile_witness(self.stack.environment))
            return replace(plain, on_output=outputs.append, on_line=on_line)

        launch = Launch(self.stack.cell, commit, build, probes, on_gpus, log, target)
        try:
            what = "the command" if title.partition("@")[0] == "run" else title
            activity = self._context.progress.activity(f"running {what} on {self.variant or label}")
            with activity, self._run.clock.spending(Part.PROBES):
                placed = self._run_revision(launch, outputs)
        except InfraError as error:
            placed = Placed([observation_of(error)] * len(probes))
        observations, output = placed.observations, "".join(outputs)
        self.may_be_timed |= any(it.metric is not None for it in observations)
        failed = any(observation.verdict.is_failure for observation in observations)
        if failed and (damage := self.stack.damage(build.directory)):
            observations = [damage] * len(probes)
            self.forget(commit)
        observations = self._of_its_own_nccl(launch, observations, output)
        # The first run fixes the baseline output, so that signatures stay put.
        if probe.name not in self.baseline_output:
            passed = observations[0].verdict is Verdict.PASS
            self.baseline_output[probe.name] = (
                BaselineOutput.of(output) if passed else BaselineOutput()
            )
            if not probe.traits.in_suite:
                self._run.replay.note(
                    _BASELINE_OUTPUT.format(probe.name), self.baseline_output[probe.name].lines
                )
        if not failed or probe.traits.static or probe.traits.needs_checkout:
            remove_tree(scratch)  # Otherwise it is where the logged command runs.
        seconds = (time.monotonic() - started) / len(probes)
        output = earlier.before(output) if earlier else output
        for each, observation in zip(probes, observations, strict=True):
            # The suite's output is about all its checks, and --expect must see only this one's.
            own = _as_text(observation) if each.traits.in_suite else output
            seen = _Seen(observation, own, seconds, log, placed, build.shortcut)
            self._seen_early[commit, on_gpus, each.name] = seen
        return self._seen_early.pop((commit, on_gpus, probe.name))

    def _of_its_own_nccl(
        self, launch: Launch, observations: Sequence[Observation], output: str
    ) -> Sequence[Observation]:
        """Where the project is NCCL, voids the verdicts that are not about the revision's."""
        library, probe = self._context.spec.project.run.nccl_library, launch.probes[0]
        if not library or probe.traits.static:
            return observations
        observations = [unless_too_old(it, output) for it in observations]
        if not is_watched(probe):
            return observations
        homes = (launch.build.directory, self._home(launch.commit, launch.build, probe))
        use = read_use(launch.log.with_suffix(""), [it / library for it in homes], output)
        return [as_proved(it, probe, use) for it in observations]

    def _run_revision(self, launch: Launch, outputs: list[str], again: bool = False) -> Placed:
        """Launches the probes. Raises UsageError if they take the project's code from elsewhere."""
        commit, scratch = launch.commit, launch.log.with_suffix("")
        scope = self._scope(commit)
        if not (self._context.spec.build_command and launch.build.compiled):
            scope.stamp()
        with scope.observing(self._home(commit, launch.build, launch.probes[0]), scratch) as strays:
            placed = observe_placed(self._context, launch, self._run)
        if self._is_replaced(commit):
            raise InfraError("Another revision's build installed itself during the run.", _RETRIED)
        if not strays:
            return placed
        if again or strays[0].refused:
            raise strays[0].error(self._label(commit))
        outputs.clear()  # It may have been an editor that opened the file.
        remove_tree(scratch)
        scratch.mkdir()
        return self._run_revision(launch, outputs, again=True)

    def _scope(self, commit: str) -> RevisionScope:
        if commit not in self._scopes:
            source, contents = self._context.source, self.stack.environment.contents
            self._scopes[commit] = RevisionScope(source, commit, self._work / commit, contents)
        return self._scopes[commit]

    def _home(self, commit: str, build: Build, probe: Probe) -> Path:
        """Returns the directory in which the probe finds the revision's files."""
        return self._work / commit if probe.traits.needs_checkout else build.directory

    def _target(self, commit: str, build: Build, probe: Probe, log: Path) -> Target:
        context, exposure = self._context, self.stack.expose(build)
        checkout = self._checkout(commit, build) if probe.traits.needs_checkout else None
        scope, scratch = self._scope(commit), log.with_suffix("")
        variables = {**exposure.variables, **context.spec.suite.env}
        if self._imports_the_sources(probe, scope):
            variables = scope.with_own_packages(variables)
        own = [self._home(commit, build, probe), *exposure.reads, scratch]
        return Target(
            self.stack.cell,
            self.stack.environment,
            build.directory,
            scratch,
            log,
            context.spec.timeout,
            context.spec.ranks,
            variables | scope.variables(variables, own, scratch),
            reads=(cache_directory("mirrors"), *exposure.reads),
            checkout=checkout,
            nccl_library=exposure.nccl_library,
            baseline_output=self.baseline_output.get(probe.name, BaselineOutput()),
            settings=context.spec.suite,
            scope=scope,
        )

    def _imports_the_sources(self, probe: Probe, scope: RevisionScope) -> bool:
        """Returns whether the probe is Python, and nothing installs the revision for it."""
        spec = self._context.spec
        if spec.project.build or self._installs.collide:
            return False
        if isinstance(probe, ShellCommand):
            is_python = bool(python_started_by(probe.command))
            return is_python and scope.is_a_distribution and not spec.build_command
        return isinstance(probe, Script | Training)

    def _checkout(self, commit: str, build: Build) -> Path:
        checkout, before, self._last_run = self._work / commit, self._last_run, commit
        if commit in self._pristine:
            self._pristine[commit].restore()
            if before and before != commit and not self.builder.compiler.recipe.command:
                # The check may build outside the checkout, and make goes by the files' times.
                differing = changed_files(self._context.source.mirror, before, commit)
                self._pristine[commit].touch([file.path for file in differing])
            return checkout
        remake, builder = None, self._builder_of(commit)
        if not isinstance(builder, InPlaceBuilder):
            remove_tree(checkout)
            self._context.source.check_out(commit, checkout)
            apply_changes(checkout, builder.compiler.recipe.fixups, self._context.spec.changes)
            # Python imports from the current directory first, and must find the built package.
            shutil.copytree(build.directory, checkout, dirs_exist_ok=True)
            relocate_tests(build.directory, checkout)
            for (
                overlay
            ) in self._context.spec.overlays:  # The built files hold the revision's own tests.
                replace(overlay, files=(), removed=()).lay_over(checkout)
        elif not builder.compiler.recipe.command:
            remake = partial(builder.build, commit, self._builds[commit][1], lambda _: None)
        self._pristine[commit] = Pristine(checkout, remake)
        return checkout


def _sharing(probe: Probe, along: Sequence[Probe]) -> list[Probe]:
    others = [it for it in along if it.traits.in_suite and it.name != probe.name]
    return [probe, *others] if probe.traits.in_suite else [probe]


def _as_text(observation: Observation) -> str:
    return "\n".join(" ".join(row) for table in observation.evidence for row in table.rows)
