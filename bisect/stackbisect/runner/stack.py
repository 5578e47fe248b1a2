"""One cell's stack: its environment, its NCCL, and the builds of the project in it."""

import os
import shutil
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from stackbisect.builds.ahead import BuildsAhead, Wanted
from stackbisect.builds.builders import Build, Builder, CachedBuilder, InPlaceBuilder, OnPercent
from stackbisect.builds.compiler import Compiler
from stackbisect.builds.cpu_features import CpuConsistency
from stackbisect.builds.recipe import facts_of, plan_recipe
from stackbisect.builds.shortcuts import Inputs, ShortcutBuilder
from stackbisect.config.cell import BaseKind, Cell, NcclSource
from stackbisect.config.project import Project, Variant, load_project, planned_facts
from stackbisect.journal.clock import Part
from stackbisect.journal.directory import RunDirectory
from stackbisect.journal.events.trials import BuildEnded, EnvironmentReady
from stackbisect.journal.secrets import stored_variables
from stackbisect.model.errors import InfraError, UsageError
from stackbisect.model.observation import Observation, Verdict
from stackbisect.model.wording import duration
from stackbisect.runner.context import RunContext
from stackbisect.runtimes.packages.lock import SYSROOT, Lock, conda_name, package_name
from stackbisect.runtimes.packages.resolve import requirements, with_all_they_need
from stackbisect.runtimes.table import choose_runtime
from stackbisect.sources.checkout import MissingContentError
from stackbisect.sources.source import Source, open_nccl_source
from stackbisect.storage.cache.entries import damage_to, fill_once
from stackbisect.storage.cache.files import cache_directory, content_key
from stackbisect.system.host import compile_jobs

_SECONDS_WORTH_A_LINE = 30  # A quicker build is left to the journal and the report.


def asked_by(cell: Cell) -> dict[str, str]:
    """Returns what the cell asks for, which a lock must match. The project's packages are left out,
    since a later release may change them.
    """
    asked = {
        "python": cell.python,
        "torch": cell.torch,
        "cuda": cell.cuda,
        "nccl": "a source" if isinstance(cell.nccl, NcclSource) else cell.nccl,
        "gcc": cell.gcc,
        "controller": cell.controller.value,
        "packages": " ".join(
            sorted([*cell.packages.pip, *cell.packages.conda, *cell.packages.apt])
        ),
    }
    return {name: value or "none" for name, value in asked.items()}


def check_lock(cell: Cell, lock: Lock | None) -> None:
    """Raises UsageError if the lock was made for another definition of the cell."""
    now = asked_by(cell)
    for name, then in lock.asked.items() if lock else ():
        if now.get(name, then) != then:
            raise UsageError(
                f"The lock of {cell.id} was made for {name} {then}; the cell now has {now[name]}.",
                "Use the matrix that made the lock, or leave out --lock.",
            )


def build_lock(
    lock: Lock, needed: Sequence[str], added: Sequence[str], moving: Collection[str], log: Path
) -> Lock | None:
    """Returns a lock to build in, so that one build serves every version of the `moving` packages.

    It lacks those PyPI packages, and the ones that only they need. `needed` is what the project
    asks for, and `added` what the cell does. It is None if the build cannot do without them.
    """
    if not (lock.conda and lock.pins.keys() & set(moving)):
        return None
    try:
        needs = requirements(lock, [*needed, *added], log)
    except UsageError:  # Nothing is known of packages that do not fit together.
        return None
    names = map(package_name, added)
    still = [name for name in names if with_all_they_need([name], needs).isdisjoint(moving)]
    kept = with_all_they_need([*map(package_name, needed), *still], needs)
    if kept & set(moving):
        return None
    return lock.altered(pip=tuple(pin for name, pin in lock.pins.items() if name in kept))


def for_python(built: Path, there: str, here: str) -> Path:
    """Returns the build with its scripts pointed at the Python `here` in place of the one
    `there`."""
    scripts = [it for it in built.glob("*/*") if there != here and _starts(it, there)]
    if not scripts:
        return built

    def fill(copy: Path) -> None:
        shutil.copytree(built, copy, symlinks=True, copy_function=_link, dirs_exist_ok=True)
        for script in scripts:
            (mine := copy / script.relative_to(built)).unlink()
            mine.write_bytes(script.read_bytes().replace(os.fsencode(there), os.fsencode(here)))
            shutil.copymode(script, mine)

    return fill_once(cache_directory("lent") / content_key(str(built), here), fill)


def _starts(file: Path, python: str) -> bool:
    if file.is_symlink() or not file.is_file() or not os.access(file, os.X_OK):
        return False
    with file.open("rb") as opened:
        start = opened.read(2048)
    return start.startswith(b"#!") and os.fsencode(python) in start


def _link(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)


@dataclass(frozen=True)
class Installed:
    """A project's build, as a layer of the stack. `key` is the same on every machine."""

    project: Project
    directory: Path
    libraries: tuple[str, ...] = ()
    key: str = ""


@dataclass(frozen=True)
class Exposure:
    """What a task needs in order to use a build."""

    variables: Mapping[str, str]
    reads: tuple[Path, ...]
    nccl_library: str | None


class FixedPartError(InfraError):
    """NCCL or the held project did not build, so no revision can be tested in the cell."""

    def __init__(self, name: str, failure: Observation, log: Path) -> None:
        super().__init__(f"The cell's {name} is unusable: {failure.summary}.", f"See {log}.")
        self.failure = failure


def observation_of(error: InfraError) -> Observation:
    """Returns the verdict for an error: untestable if the revision's files cannot all be had, and
    otherwise the machine's fault.
    """
    is_incomplete = isinstance(error, MissingContentError)
    return Observation(Verdict.NOT_RUN if is_incomplete else Verdict.INFRA, str(error))


@cache
def _nccl_project() -> Project:
    return load_project("nccl")


def cell_with_packages(project: Project, cell: Cell) -> Cell:
    """Returns the cell as a runtime gets it, with the packages that the projects need."""
    facts = planned_facts(cell)
    packages = project.packages_for(facts)
    if project.held:
        packages = load_project(project.held.project).packages_for(facts) + packages
    if isinstance(cell.nccl, NcclSource):
        packages = _nccl_project().packages_for(facts) + packages
    if cell.base.kind is not BaseKind.PLAIN:  # Its compilers use the image's own glibc.
        conda = tuple(it for it in packages.conda if conda_name(it) != SYSROOT)
        packages = replace(packages, conda=conda)
    return replace(cell, packages=packages + cell.packages)


class Stack:
    """A cell's environment, with the parts that do not vary built in it. Making one builds them.

    With `build_in`, builds are made in that smaller environment, and so serve every stack that
    names it. A `quiet` stack does not introduce its cell.
    """

    def __init__(
        self,
        context: RunContext,
        cell: Cell,
        run: RunDirectory,
        build_in: Lock | None = None,
        quiet: bool = False,
    ) -> None:
        if context.spec.project.run.nccl_library and not cell.cuda:
            raise UsageError(
                f"{context.spec.project.name} needs CUDA, and {cell.id} is a CPU cell.",
                "Choose a CUDA cell with --cell.",
            )
        self._context, self.run = context, run
        self.cell = cell_with_packages(context.spec.project, cell)
        self.fixed: tuple[Installed, ...] = ()
        self._cpu_consistency = CpuConsistency()
        lock = context.spec.locks.get(cell.id)
        check_lock(cell, lock)
        nccl = self._find_nccl_source(lock)
        choice = choose_runtime(context.runtimes, self.cell)
        if not quiet:
            aside = f" ({choice.passed_over})" if choice.passed_over else ""
            context.progress.say(f"cell: {cell.id}, with the {choice.runtime.name} runtime{aside}")
        log, started = run.new_log("environment", cell.id), time.monotonic()
        log.touch()
        prepare = partial(choice.runtime.prepare, self.cell, context.progress, log)
        with run.clock.spending(Part.ENVIRONMENT):
            self.environment = prepare(lock)
            self._build_environment = prepare(build_in) if build_in else self.environment
        made = self.environment.contents.lock
        self.lock = replace(made, nccl_commit=nccl[1] if nccl else None, asked=asked_by(cell))
        seconds, shown = time.monotonic() - started, replace(cell, env=stored_variables(cell.env))
        run.journal.append(EnvironmentReady(cell.id, self.lock, seconds, run.relative(log), shown))
        if nccl:
            self._fix(_nccl_project(), *nccl)
        if context.spec.held:
            self._fix(context.spec.held.project, context.spec.held.source, context.spec.held.commit)

    @property
    def variants(self) -> list[Variant]:
        """The project's other ways to build that apply to this cell."""
        facts = facts_of(self.cell, self._build_environment.contents)
        return [it for it in self._context.spec.project.variants if it.when.holds(facts)]

    def builder(self, work: Path, variant: str | None = None) -> Builder:
        """Returns the builder of the project that varies. `work` holds checkouts that are built in
        place.
        """
        context = self._context
        compiler = self._compiler(
            context.spec.project, context.spec.builds_at_once, variant=variant
        )
        if context.spec.build_command is None and context.spec.project.build:
            return CachedBuilder(
                context.source, compiler, context.host, context.spec.patches, self._below()
            )
        recipe = replace(compiler.recipe, command=context.spec.build_command or "")
        return InPlaceBuilder(
            context.source, replace(compiler, recipe=recipe), work, context.spec.changes
        )

    def shortcuts(self, plain: Builder, quick_flags: bool) -> ShortcutBuilder | None:
        """Returns a builder that takes the project's shortcuts, or None if it allows none."""
        project = self._context.spec.project
        if not isinstance(plain, CachedBuilder):
            return None
        compiler = self._compiler(project, self._context.spec.builds_at_once, quick_flags)
        differs = compiler.recipe.identity != plain.compiler.recipe.identity
        quick = replace(plain, compiler=compiler) if differs else None
        fixups = (*compiler.recipe.fixups, *plain.compiler.recipe.fixups)
        inputs = Inputs.of(project, plain.source.mirror, fixups)
        return ShortcutBuilder(plain, quick, inputs) if quick or inputs else None

    def build(
        self,
        builder: Builder | ShortcutBuilder,
        project: Project,
        commit: str,
        ahead: BuildsAhead | None = None,
    ) -> tuple[Build, Path]:
        """Builds a revision unless that was done `ahead`, and journals it. Returns the build and
        its log, which may not exist."""
        label = builder.source.label(commit)
        title = f"{project.name} {label}"
        log = self.run.new_log("build", project.name, label, self.cell.id)
        try:
            activity = self._context.progress.activity(f"building {title}")
            spending = self.run.clock.spending(Part.COMPILING)
            with self._context.build_turns, activity as on_percent, spending as span:
                wanted = Wanted(commit, plain=not isinstance(builder, ShortcutBuilder))
                early = ahead.take(wanted, log) if ahead else None
                build = early or self._unless_it_keeps_failing(builder, commit, log, on_percent)
                if not build.compiled:
                    in_place = isinstance(builder, InPlaceBuilder)
                    span.part = Part.REST if in_place else Part.CACHED_BUILDS
        except InfraError as error:
            build = Build(Path(), False, failure=observation_of(error))
        if build.failure and (damage := self.damage()):
            build = replace(build, failure=damage)
        for note in build.notes:
            self._context.progress.say(f"{title}: {note}")
        made_for = (project.name, build.cpu_features, build.commands)
        if not build.failure and (why := self._cpu_consistency.why_incomparable(*made_for)):
            build = replace(build, failure=Observation(Verdict.INFRA, why))
        if build.compiled and not build.failure and build.seconds >= _SECONDS_WORTH_A_LINE:
            how = f", with {build.shortcut}" if build.shortcut else ""
            self._context.progress.say(f"built {title} in {duration(build.seconds)}{how}")
        kept = self.run.relative(log) if log.exists() else None
        facts = (build.compiled, build.seconds, build.fixups, build.failure, kept, build.shortcut)
        self.run.journal.append(BuildEnded(self.cell.id, project.name, commit, label, *facts))
        if self._build_environment is not self.environment and not build.failure:
            there, here = self._build_environment.contents, self.environment.contents
            build = replace(build, directory=for_python(build.directory, there.python, here.python))
        return build, log

    def _unless_it_keeps_failing(
        self, builder: Builder | ShortcutBuilder, commit: str, log: Path, on_percent: OnPercent
    ) -> Build:
        failed = self._context.failed_builds
        plain = builder.plain if isinstance(builder, ShortcutBuilder) else builder
        if known := failed.recall(plain, commit, log):
            return known
        failed.record(plain, commit, build := builder.build(commit, log, on_percent), log)
        return build

    def damage(self, *builds: Path) -> Observation | None:
        """Returns an infrastructure verdict if the cache was damaged under the run. It is asked
        before any failure is believed.
        """
        pythons = {Path(it.contents.python) for it in (self.environment, self._build_environment)}
        found = damage_to(*builds, *(part.directory for part in self.fixed), *pythons)
        return Observation(Verdict.INFRA, found) if found else None

    def expose(self, build: Build) -> Exposure:
        """Returns the variables and paths with which a command uses the build and the fixed
        parts."""
        layers = (
            *self.fixed,
            Installed(self._context.spec.project, build.directory, build.libraries),
        )
        contents = self.environment.contents
        variables = dict(self.cell.env)

        def prepend(name: str, path: object) -> None:
            before = variables.get(name, contents.variables.get(name))
            variables[name] = f"{path}:{before}" if before else str(path)

        nccl_library = contents.nccl_library if self.cell.cuda else None
        for layer in layers:
            for directory in reversed(layer.libraries):
                prepend("LD_LIBRARY_PATH", directory)
            for name, relative in layer.project.run.prepend.items():
                prepend(name, layer.directory / relative)
            if layer.project.run.nccl_library:
                nccl_library = str(layer.directory / layer.project.run.nccl_library)
        if nccl_library:
            # Whichever libnccl.so.2 loads first serves everyone, and torch would load its own.
            # By name, not by path: LD_PRELOAD cannot quote a space.
            prepend("LD_LIBRARY_PATH", Path(nccl_library).parent)
            prepend("LD_PRELOAD", Path(nccl_library).name)
        return Exposure(variables, tuple(layer.directory for layer in layers), nccl_library)

    def _find_nccl_source(self, lock: Lock | None) -> tuple[Source, str] | None:
        if not isinstance(self.cell.nccl, NcclSource):
            return None
        source = open_nccl_source(self.cell.nccl, self._context.progress)
        pinned = lock.nccl_commit if lock else None
        if pinned and source.mirror.find_commit(pinned):
            return source, pinned
        commit = source.resolve(pinned or self.cell.nccl.revision)
        if pinned and commit != pinned:
            raise UsageError(
                f"The NCCL source {self.cell.nccl.location} has changed since the lock was made.",
                "Restore it, or leave out --lock.",
            )
        return source, commit

    def _fix(self, project: Project, source: Source, commit: str) -> None:
        builder = CachedBuilder(
            source, self._compiler(project), self._context.host, (), self._below()
        )
        build, log = self.build(builder, project, commit)
        if build.failure:
            raise FixedPartError(project.name, build.failure, log)
        self.fixed += (Installed(project, build.directory, build.libraries, builder.key(commit)),)

    def _below(self) -> dict[str, Path]:
        return {part.key: part.directory for part in self.fixed}

    def _compiler(
        self,
        project: Project,
        builds_at_once: int = 1,
        quick: bool = False,
        variant: str | None = None,
    ) -> Compiler:
        homes = [str(part.directory) for part in self.fixed if part.project.run.nccl_library]
        contents = self._build_environment.contents
        recipe = plan_recipe(
            project, self.cell, contents, *homes[-1:], quick=quick, variant=variant
        )
        recipe = replace(recipe, timeout=self._context.spec.build_timeout or recipe.timeout)
        jobs = compile_jobs(self._context.host, builds_at_once)
        reads = tuple(part.directory for part in self.fixed)
        return Compiler(recipe, self._build_environment, jobs, reads)
