"""Remembers the builds that keep failing, so that the rest of a run does not repeat them."""

import shutil
import threading
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from stackbisect.builds.builders import Build, Builder, CachedBuilder
from stackbisect.model.observation import Verdict

_FAILURES_TO_BELIEVE = 3  # No search tries a build more often, unless it doubts the failure.


@dataclass
class _Streak:
    """The last of the builds that have failed in a row, in one way."""

    inputs: object
    build: Build
    log: Path
    length: int = 1


class FailedBuilds:
    """The failed builds of one command, which its cells, variants and searches share.

    A build may fail at random. So a failure is reused only after several in a row, and never once
    a search has asked for another try.
    """

    def __init__(self) -> None:
        self._streaks: dict[str, list[_Streak]] = defaultdict(list)
        self._doubted: set[str] = set()
        self._lock = threading.Lock()

    def recall(self, builder: Builder, commit: str, log: Path) -> Build | None:
        """Returns the failure that this build would repeat, and copies its log to `log`."""
        with self._lock:
            streak = self._streak(builder, commit)
            if commit in self._doubted or not streak or streak.length < _FAILURES_TO_BELIEVE:
                return None
        if streak.log.exists():
            shutil.copyfile(streak.log, log)
        return replace(streak.build, compiled=False, seconds=0.0)

    def record(self, builder: Builder, commit: str, build: Build, log: Path) -> None:
        """Notes how a build that really ran has ended."""
        with self._lock:
            self._doubted.discard(commit)
            if earlier := self._streak(builder, commit):
                self._streaks[commit].remove(earlier)
            if not (build.failure and build.failure.verdict is Verdict.BUILD_FAILED):
                return
            streak = _Streak(_inputs(builder), build, log)
            before = earlier and earlier.build.failure
            if earlier and before and before.signature == build.failure.signature:
                streak.length += earlier.length
            self._streaks[commit].append(streak)

    def doubt(self, commit: str) -> None:
        """Makes the commit's next build a real one."""
        with self._lock:
            self._doubted.add(commit)

    def _streak(self, builder: Builder, commit: str) -> _Streak | None:
        return next((it for it in self._streaks[commit] if it.inputs == _inputs(builder)), None)


def _inputs(builder: Builder) -> object:
    compiler = builder.compiler
    below = sorted(builder.below) if isinstance(builder, CachedBuilder) else None
    return compiler.environment.contents.key, compiler.recipe.identity, builder.patches, below
