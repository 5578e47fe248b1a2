"""Builds revisions: into the cache by a project's recipe, or in place by the user's command."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from stackbisect.builds.commands import note_commands
from stackbisect.builds.compiler import Compiler, judge_build
from stackbisect.builds.fixups import apply_changes
from stackbisect.cache import (
    cache_directory,
    content_key,
    fill_once,
    is_complete,
    remove_tree,
    work_directory,
)
from stackbisect.host import Host
from stackbisect.observation import Observation
from stackbisect.record.events import AppliedFixup
from stackbisect.sources.patches import Patch
from stackbisect.sources.source import Source

_FIXUPS = TypeAdapter(tuple[AppliedFixup, ...])
_COMMANDS = "commands.json"
OnPercent = Callable[[int], None]


@dataclass(frozen=True)
class Build:
    """`output` is what a failed build printed. `commands` called a compiler or linker."""

    directory: Path
    compiled: bool
    seconds: float = 0.0
    fixups: tuple[AppliedFixup, ...] = ()
    failure: Observation | None = None
    output: str = ""
    commands: tuple[str, ...] = ()


class _BuildFailedError(Exception):
    """Leaves `fill_once`, so that nothing of a failed build is kept."""


@dataclass(frozen=True)
class CachedBuilder:
    """A failure is never cached: its cause may have been the machine."""

    source: Source
    compiler: Compiler
    host: Host
    patches: tuple[Patch, ...] = ()

    def is_built(self, commit: str) -> bool:
        return is_complete(self._entry(commit))

    def build(self, commit: str, log: Path, on_percent: OnPercent) -> Build:
        made: list[Build] = []

        def fill(entry: Path) -> None:
            with work_directory() as work:
                build = _build(self, commit, work / "source", entry / "output", log, on_percent)
            made.append(build)
            if build.failure:
                raise _BuildFailedError
            (entry / "fixups.json").write_bytes(_FIXUPS.dump_json(build.fixups))
            (entry / _COMMANDS).write_text(json.dumps(build.commands))

        try:
            entry = fill_once(self._entry(commit), fill)
        except _BuildFailedError:
            return made[0]
        fixups = _FIXUPS.validate_json((entry / "fixups.json").read_bytes())
        commands = tuple(json.loads((entry / _COMMANDS).read_text()))
        cached = Build(entry / "output", compiled=False, fixups=fixups, commands=commands)
        return made[0] if made else cached

    def _entry(self, commit: str) -> Path:
        lacking = [
            patch.diff
            for patch in self.patches
            if not (patch.commit and self.source.mirror.is_ancestor(patch.commit, commit))
        ]
        return cache_directory("builds") / content_key(
            self.source.tree(commit),
            self.compiler.environment.contents.key,
            self.compiler.recipe.identity,
            self.host.cpu_features,
            lacking,
            _COMMANDS,  # An entry from before they were kept cannot serve.
        )


@dataclass(frozen=True)
class InPlaceBuilder:
    """Each revision keeps its checkout under `work` for the run, and no longer: what the user's
    command reads besides the checkout is unknown, so its result cannot be given a key."""

    source: Source
    compiler: Compiler
    work: Path
    patches: tuple[Patch, ...] = ()

    def is_built(self, commit: str) -> bool:
        return False

    def build(self, commit: str, log: Path, on_percent: OnPercent) -> Build:
        checkout = self.work / commit
        remove_tree(checkout)
        return _build(self, commit, checkout, checkout, log, on_percent)

    def discard(self, commit: str) -> None:
        """Free the disk of a checkout and its spare copy."""
        for directory in self.work.glob(f"{commit}*"):
            remove_tree(directory)


Builder = CachedBuilder | InPlaceBuilder


def _build(
    builder: Builder, commit: str, checkout: Path, output: Path, log: Path, on_percent: OnPercent
) -> Build:
    started = time.monotonic()
    builder.source.check_out(commit, checkout)
    fixups = apply_changes(checkout, builder.compiler.recipe.fixups, builder.patches)
    if not builder.compiler.recipe.command:
        return Build(output, False, time.monotonic() - started, fixups)
    output.mkdir(exist_ok=True)
    calls: list[str] = []
    completed = builder.compiler.compile(checkout, output, log, on_percent, calls.append)
    failure = judge_build(completed)
    printed = completed.output if failure else ""
    commands = note_commands(calls, checkout, output)
    return Build(output, True, time.monotonic() - started, fixups, failure, printed, commands)
