"""Builds revisions: into the cache by a project's recipe or from a wheel, or in place by the user's
command.
"""

import platform
import time
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from packaging.tags import compatible_tags, cpython_tags
from packaging.utils import parse_wheel_filename

from stackbisect.builds.commands import record_commands
from stackbisect.builds.compiler import Compiler, judge_build
from stackbisect.builds.cpu_features import Flags, compatible_cpus
from stackbisect.builds.entries import (
    OUTPUT,
    BuildRecord,
    digest_of_extra_inputs,
    read_record,
    write_record,
)
from stackbisect.builds.isolation.installs import Footprint, read_footprint, tracer
from stackbisect.builds.isolation.scope import RevisionScope
from stackbisect.builds.recipe import apply_changes
from stackbisect.builds.sharing import SharedBuild, StoreLookup
from stackbisect.journal.events.trials import AppliedFixup
from stackbisect.model.observation import Observation, Verdict
from stackbisect.runtimes.base import Contents
from stackbisect.sources.check.overlay import Overlay
from stackbisect.sources.patches import Patch
from stackbisect.sources.snapshots import WHEEL_FOLDER
from stackbisect.sources.source import Source
from stackbisect.storage.cache.entries import fill_once, is_complete
from stackbisect.storage.cache.files import (
    cache_directory,
    content_key,
    remove_tree,
    work_directory,
)
from stackbisect.storage.stores.table import current_store
from stackbisect.system.host import Host

OnPercent = Callable[[int], None]
_TRACEABLE_RUNTIMES = ("host", "conda")


@dataclass(frozen=True)
class Build:
    """The result of building a revision.

    `output` is what a failed build printed. `commands` are its calls of a compiler or linker.
    `cpu_features` are those of the CPU that it was compiled for. `libraries` are directories that
    the loader must search. `notes` are for the user. `shortcut` says how it differs from a plain
    build, which is made in a fresh directory with the project's own flags. `footprint` is what a
    build in place wrote outside its checkout.
    """

    directory: Path
    compiled: bool
    seconds: float = 0.0
    fixups: tuple[AppliedFixup, ...] = ()
    failure: Observation | None = None
    output: str = ""
    commands: tuple[str, ...] = ()
    cpu_features: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    shortcut: str | None = None
    footprint: Footprint = field(default_factory=Footprint)


class _BuildFailedError(Exception):
    """Aborts `fill_once`, so that nothing of a failed build is kept."""


@dataclass(frozen=True)
class CachedBuilder:
    """Builds revisions into the cache, or takes them from the cache or the store.

    A failure is never cached, since its cause may have been the machine. `below` has the builds
    that this one may be compiled against, by their `key`. With `scratch`, the build is made there,
    whatever the cache holds.
    """

    source: Source
    compiler: Compiler
    host: Host
    patches: tuple[Patch, ...] = ()
    below: Mapping[str, Path] = field(default_factory=dict)
    scratch: Path | None = None

    def is_built(self, commit: str) -> bool:
        """Returns whether the cache has a build of the commit that runs on this host."""
        # Listing a commit's tags walks its history, which is too slow to do for a whole range.
        builds = cache_directory("builds")
        seen = any(any(builds.glob(f"{name}*")) for name in self._names(commit).values())
        return seen and any(map(is_complete, self._entries(commit).values()))

    def niced(self) -> "CachedBuilder":
        """Returns a builder of the same builds, which compiles at the lowest priority."""
        return replace(self, compiler=replace(self.compiler, niced=True))

    def is_cached_or_stored(self, commit: str) -> bool:
        """Returns whether the cache or the store has a build that runs on this host."""
        if self.is_built(commit):
            return True
        store = current_store()
        return store is not None and StoreLookup(store, self._shared(commit)).offers(
            compatible_cpus(self.host.cpu_features)
        )

    def key(self, commit: str) -> str:
        """Returns the key of the commit's build, which is the same on every machine."""
        return self._shared(commit).key

    def lacking(self, commit: str) -> list[str]:
        """Returns the diffs of the carried fixes that are not in the commit's history."""
        return [
            patch.diff
            for patch in self.patches
            if not (patch.commit and self.source.mirror.is_ancestor(patch.commit, commit))
        ]

    def build(self, commit: str, log: Path, on_percent: OnPercent) -> Build:
        if self.scratch:
            remove_tree(self.scratch)
            with work_directory() as work:
                build = _build(self, commit, work / "source", self.scratch, log, on_percent)
            return replace(build, cpu_features=self.host.cpu_features)
        entries, store = self._entries(commit), current_store()
        lookup = StoreLookup(store, self._shared(commit)) if store else None
        flags = next((it for it, entry in entries.items() if is_complete(entry)), None)
        if flags is None and lookup:
            flags = lookup.download(entries)
        flags = self.host.cpu_features if flags is None else flags
        build = self._fill(entries[flags], commit, log, on_percent)
        if lookup and not build.failure:
            lookup.upload(flags, entries[flags])
        return replace(build, cpu_features=flags, notes=tuple(lookup.notes if lookup else ()))

    def _fill(self, entry: Path, commit: str, log: Path, on_percent: OnPercent) -> Build:
        """Returns the build in `entry`, and compiles it first if the entry is empty."""
        compiled: list[Build] = []

        def fill(entry: Path) -> None:
            with work_directory(removed_in_background=True) as work:
                build = _build(self, commit, work / "source", entry / OUTPUT, log, on_percent)
            compiled.append(build)
            if build.failure:
                raise _BuildFailedError
            write_record(entry, BuildRecord(build.fixups, build.commands))

        with suppress(_BuildFailedError):
            fill_once(entry, fill)
        if compiled:
            return compiled[0]
        record = read_record(entry)
        cached = Build(
            entry / OUTPUT, compiled=False, fixups=record.fixups, commands=record.commands
        )
        return replace(cached, libraries=record.libraries)

    def _entries(self, commit: str) -> dict[Flags, Path]:
        """Returns the cache entry for each CPU whose builds run here, this host's first."""
        builds, extra = cache_directory("builds"), self._extra_inputs(commit)
        return {flags: builds / "-".join([it, *extra]) for flags, it in self._names(commit).items()}

    def _names(self, commit: str) -> dict[Flags, str]:
        lacking = self.lacking(commit)
        made_by = (self.compiler.environment.contents.key, self.compiler.recipe.identity)
        # By commit and not by its files, since a build may compile in what `git describe` says.
        return {
            flags: content_key(commit, *made_by, flags, lacking)
            for flags in compatible_cpus(self.host.cpu_features)
        }

    def _extra_inputs(self, commit: str) -> list[str]:
        contents = self.compiler.environment.contents
        inherited = contents.variables if contents.lock.runtime == "host" else {}
        command = self.compiler.recipe.command
        return digest_of_extra_inputs(self.source.mirror, commit, command, inherited)

    def _shared(self, commit: str) -> SharedBuild:
        source = (commit, self.lacking(commit), *self._extra_inputs(commit))
        return SharedBuild(self.compiler, source, self.below)


@dataclass(frozen=True)
class InPlaceBuilder:
    """Builds each revision in its own checkout under `work`, with the user's command.

    A checkout lasts only for the run: what the command reads besides the checkout is unknown, so
    its result cannot be given a cache key. With `again`, the command is run once more in the
    checkout of that earlier build. A `spare` checkout is turned into the revision's.
    """

    source: Source
    compiler: Compiler
    work: Path
    patches: tuple[Patch | Overlay, ...] = ()
    again: Build | None = None
    spare: Path | None = None
    _untraceable: list[str] = field(default_factory=list, compare=False)

    def is_built(self, commit: str) -> bool:
        return False

    def build(self, commit: str, log: Path, on_percent: OnPercent) -> Build:
        checkout = self.work / commit
        runtime = self.compiler.environment.contents.lock.runtime
        trace = self.work / f"{commit}.trace"
        traceable = (
            self.compiler.recipe.command
            and runtime in _TRACEABLE_RUNTIMES
            and not self._untraceable
        )
        words = tracer(trace) if traceable else []
        if self.again:
            build = _compile(self, commit, checkout, checkout, log, on_percent, words)
            build = replace(build, fixups=self.again.fixups)
        else:
            remove_tree(checkout)
            build = _build(self, commit, checkout, checkout, log, on_percent, words)
        if runtime == "docker":  # A container's own files go with it.
            return replace(build, footprint=Footprint(frozenset()))
        if not trace.exists():
            return build
        footprint = read_footprint(trace, [self.work, cache_directory("ccache")])
        trace.unlink()
        if footprint.disturbed:
            self._untraceable.append(commit)
            return replace(self, again=None).build(commit, log, on_percent)
        return replace(build, footprint=footprint)

    def discard(self, commit: str) -> None:
        """Deletes a revision's checkout, its backup copy and its compile caches."""
        for directory in self.work.glob(f"{commit}*"):
            remove_tree(directory)


Builder = CachedBuilder | InPlaceBuilder


def _build(
    builder: Builder,
    commit: str,
    checkout: Path,
    output: Path,
    log: Path,
    on_percent: OnPercent,
    tracing: Sequence[str] = (),
) -> Build:
    """Checks out the commit, and installs its wheel or else patches and compiles it."""
    started = time.monotonic()
    spare = builder.spare if isinstance(builder, InPlaceBuilder) else None
    builder.source.check_out(commit, checkout, spare)
    if wheel := wheel_in(checkout):
        output.mkdir(exist_ok=True)
        unfit = install_wheel(wheel, output, builder.compiler.environment.contents)
        apply_changes(checkout, (), [it for it in builder.patches if isinstance(it, Overlay)])
        return Build(output, False, time.monotonic() - started, failure=unfit)
    fixups = apply_changes(checkout, builder.compiler.recipe.fixups, builder.patches)
    if not builder.compiler.recipe.command:
        return Build(output, False, time.monotonic() - started, fixups)
    output.mkdir(exist_ok=True)
    build = _compile(builder, commit, checkout, output, log, on_percent, tracing)
    return replace(build, seconds=time.monotonic() - started, fixups=fixups)


def _compile(
    builder: Builder,
    commit: str,
    checkout: Path,
    output: Path,
    log: Path,
    on_percent: OnPercent,
    tracing: Sequence[str],
) -> Build:
    compiler = builder.compiler
    calls: list[str] = []
    scope = RevisionScope(builder.source, commit, checkout, compiler.environment.contents)
    completed = compiler.compile(checkout, output, log, on_percent, calls.append, scope, tracing)
    failure = judge_build(completed)
    printed = completed.output if failure else ""
    commands = record_commands(calls, checkout, output)
    return Build(output, True, completed.seconds, (), failure, printed, commands)


def wheel_in(checkout: Path) -> Path | None:
    return next((checkout / WHEEL_FOLDER).glob("*.whl"), None)


def install_wheel(wheel: Path, output: Path, contents: Contents) -> Observation | None:
    """Installs a wheel as `pip install --no-deps --target` would. Returns the failure, or None."""
    import installer  # It is slow to import.
    from installer.destinations import SchemeDictionaryDestination
    from installer.exceptions import InstallerError
    from installer.sources import WheelFile

    if reason := why_unsuitable(wheel.name, contents.versions.get("python"), platform.machine()):
        return Observation(Verdict.NOT_RUN, reason)
    folders = {"purelib": "", "platlib": "", "data": "", "scripts": "bin", "headers": "include"}
    scheme = {name: str(output / folder) for name, folder in folders.items()}
    try:
        with WheelFile.open(wheel) as source:
            source.validate_record()
            destination = SchemeDictionaryDestination(scheme, contents.python, "posix")
            installer.install(source, destination, {})
    except (InstallerError, ValueError, KeyError, FileExistsError, zipfile.BadZipFile) as error:
        summary = f"the wheel cannot be installed: {str(error)[:300]}"
        return Observation(Verdict.BUILD_FAILED, summary, "build-failed: the wheel is damaged")
    return None


def why_unsuitable(name: str, python: str | None, machine: str) -> str | None:
    """Returns why the wheel of this name does not suit that Python and machine, or None."""
    tags = parse_wheel_filename(name)[3]
    platforms = [it.platform for it in tags if fnmatchcase(it.platform, f"*linux*_{machine}")]
    if not platforms and all(it.platform != "any" for it in tags):
        return f"{name} is not for Linux on {machine}"
    if python is None:
        return None
    version = [int(part) for part in python.split(".")[:2]]
    interpreter = "cp{}{}".format(*version)
    abis = [interpreter, f"{interpreter}m"]
    suitable = {
        *cpython_tags(version, abis, platforms or ["any"]),
        *compatible_tags(version, interpreter, platforms or ["any"]),
    }
    return f"{name} is not for Python {python}" if suitable.isdisjoint(tags) else None
