"""Builds a revision in the cheapest way that its project allows.

Such a build may steer a search. An answer rests only on plain ones: `jobs/bisect_shortcuts.py`.
"""

import time
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from stackbisect.builds import overlay
from stackbisect.builds.builders import Build, CachedBuilder, OnPercent
from stackbisect.builds.entries import OUTPUT, read_made, write_made
from stackbisect.builds.inputs import Inputs
from stackbisect.cache import (
    cache_directory,
    content_key,
    damage_to,
    fill_once,
    is_complete,
    write_atomically,
)
from stackbisect.observation import Verdict
from stackbisect.sources.source import Source

QUICK = "quick flags"
LAID_OVER = "laid over another build"


@dataclass(frozen=True)
class _Base:
    """A compiled build that others may be laid over. `entry` is its name in the cache."""

    commit: str
    entry: str
    cpu_features: tuple[str, ...]


_BASE = TypeAdapter(_Base)


class ShortcutBuilder:
    def __init__(
        self, plain: CachedBuilder, quick: CachedBuilder | None, inputs: Inputs | None
    ) -> None:
        self._plain, self._quick, self._inputs = plain, quick, inputs

    @property
    def source(self) -> Source:
        return self._plain.source

    def is_built(self, commit: str) -> bool:
        return any(builder and builder.is_built(commit) for builder in (self._plain, self._quick))

    def build(self, commit: str, log: Path, on_percent: OnPercent) -> Build:
        if self._plain.is_at_hand(commit):
            build = self._plain.build(commit, log, on_percent)
        elif laid := self._lay_over(commit):
            return laid
        else:
            build = self._compile(commit, log, on_percent)
        self._offer_as_base(commit, build)
        return build

    def _compile(self, commit: str, log: Path, on_percent: OnPercent) -> Build:
        """Only the project's own flags can show that a revision does not build."""
        if (builder := self._quick) is None:
            return self._plain.build(commit, log, on_percent)
        quick = builder.build(commit, log, on_percent)
        if not quick.failure:
            return replace(quick, shortcut=QUICK)
        plain = self._plain.build(commit, log, on_percent)
        if not plain.failure and quick.failure.verdict is not Verdict.INFRA:
            self._quick = None
            note = "it does not build with quick flags, so this run takes them no more"
            plain = replace(plain, notes=(*plain.notes, note))
        return replace(plain, seconds=quick.seconds + plain.seconds)

    def _lay_over(self, commit: str) -> Build | None:
        started, builders = time.monotonic(), filter(None, [self._plain, self._quick])
        for builder in builders:
            if (base := self._base_for(commit, builder)) and (entry := self._laid(base, commit)):
                made = read_made(entry)
                return Build(
                    entry / OUTPUT,
                    compiled=False,
                    seconds=time.monotonic() - started,
                    fixups=made.fixups,
                    commands=made.commands,
                    cpu_features=base.cpu_features,
                    libraries=made.libraries,
                    shortcut=LAID_OVER,
                )
        return None

    def _laid(self, base: _Base, commit: str) -> Path | None:
        """The entry that holds the revision's build, if `base` can give it."""
        assert self._inputs
        builds, mirror = cache_directory("builds"), self.source.mirror
        below = builds / base.entry
        if not is_complete(below) or damage_to(below) or not mirror.find_commit(base.commit):
            return None
        changes = self._inputs.changes_to_copy(base.commit, commit, self._plain.lacking(commit))
        if changes is None or not overlay.fits(changes, below / OUTPUT, mirror):
            return None
        if not changes:
            return below

        def fill(entry: Path) -> None:
            overlay.lay_over(changes, below / OUTPUT, entry / OUTPUT, mirror)
            write_made(entry, read_made(below))

        laid = [(change.path, change.new_blob) for change in changes]
        return fill_once(builds / content_key(base.entry, laid), fill)

    def _offer_as_base(self, commit: str, build: Build) -> None:
        builder = self._quick if build.shortcut else self._plain
        if build.failure or not (builder and (pointer := self._pointer(commit, builder))):
            return
        if not overlay.is_stamped(build.directory, commit, self.source.mirror):
            base = _Base(commit, build.directory.parent.name, build.cpu_features)
            write_atomically(pointer, _BASE.dump_json(base).decode())

    def _base_for(self, commit: str, builder: CachedBuilder) -> _Base | None:
        try:
            pointer = self._pointer(commit, builder)
            return _BASE.validate_json(pointer.read_bytes()) if pointer else None
        except (FileNotFoundError, ValidationError):
            return None

    def _pointer(self, commit: str, builder: CachedBuilder) -> Path | None:
        """The file that names the base of all revisions which feed their builds the same."""
        if self._inputs is None:
            return None
        made_by = (builder.compiler.environment.contents.key, builder.compiler.recipe.identity)
        fed = (self._inputs.key(commit), builder.lacking(commit))
        return cache_directory("bases") / content_key(*fed, *made_by, builder.host.cpu_features)
