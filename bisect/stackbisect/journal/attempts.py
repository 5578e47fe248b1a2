"""Replays the earlier attempts of a resumed run.

A resumed workflow starts from its beginning with a new journal, and is handed each finished trial
when it asks for it. The journal then reads as that of one unbroken run.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from stackbisect.journal.events.nodes import GroupRan
from stackbisect.journal.events.trials import BuildEnded, EnvironmentReady, RunStarted, TrialRan
from stackbisect.journal.journal import Journal, stored_as
from stackbisect.model.observation import Device, Verdict
from stackbisect.runtimes.packages.lock import LOCK, Lock

Item = TypeVar("Item")
_Keyed = Callable[[Journal], Iterable[tuple[Hashable, Item]]]


@stored_as("noted")
@dataclass(frozen=True)
class Noted:
    """A choice that depends on the moment, and that a resumed run must make alike."""

    key: str
    values: tuple[str, ...]


class ReplayLog:
    """The trials, builds and notes of earlier attempts. Each is handed out once, oldest first, and
    is copied into the new journal.
    """

    def __init__(self, journal: Journal, earlier: Sequence[Journal]) -> None:
        self._journal = journal
        self._trials = _longest(earlier, _trials)
        ran = (it for journal in earlier for it in journal.read(GroupRan) if not it.lost)
        self._launches = {(it.round, it.nodes): it for it in ran}
        self._builds = _longest(earlier, _builds)
        self._notes = _longest(earlier, lambda it: ((note.key, note) for note in it.read(Noted)))
        starts = (it for journal in earlier[:1] for it in journal.read(RunStarted))
        self._is_unchecked = any(it.variables is None for it in starts)
        self._taking = threading.Lock()

    @property
    def trials_left(self) -> int:
        return sum(map(len, self._trials.values())) + len(self._launches)

    def launch(self, number: int, nodes: tuple[str, ...]) -> GroupRan | None:
        """Returns what these nodes gave in the round of that number, unless they were lost."""
        if ran := self._launches.pop((number, nodes), None):
            self._journal.append(ran, synced=False)
        return ran

    def trial(
        self, cell: str, lock: Lock, commit: str, probe: str, device: Device | None
    ) -> TrialRan | None:
        """Returns the next finished trial that matches, if it ran in this very environment."""
        if not self._trials:
            return None
        with self._taking:
            waiting = self._trials.get((cell, LOCK.dump_json(lock), commit, probe, device))
            trial = waiting.popleft() if waiting else None
        if trial:
            self.restore_builds(cell, commit)
            self._journal.append(trial, synced=False)
        return trial

    def drop_unchecked(self, steps_key: str) -> None:
        """Forgets the trials and steps that are left, if the run began in a release that did not
        check whose code a trial ran. Such trials may steer a search, but not confirm its answer."""
        if self._is_unchecked:
            with self._taking:
                self._trials.clear()
                self._notes.pop(steps_key, None)

    def restore_builds(self, cell: str, commit: str) -> None:
        """Copies the revision's earlier builds into the new journal."""
        for build in self._builds.pop((cell, commit), ()):
            self._journal.append(build, synced=False)

    def note(self, key: str, values: Iterable[str]) -> None:
        self._journal.append(Noted(key, tuple(values)))

    def has(self, key: str) -> bool:
        return bool(self._notes.get(key))

    def recall(self, key: str) -> tuple[str, ...] | None:
        """Returns the next values that an earlier attempt noted under `key`, if any."""
        with self._taking:
            waiting = self._notes.get(key)
            noted = waiting.popleft() if waiting else None
        if noted:
            self._journal.append(noted, synced=False)
        return noted.values if noted else None


def _longest(journals: Sequence[Journal], keyed: _Keyed[Item]) -> dict[Hashable, deque[Item]]:
    """Returns the longest list that any attempt has for each key. The last attempt may have been
    stopped before it had replayed all of the one before.
    """
    longest: dict[Hashable, deque[Item]] = {}
    for journal in journals:
        own: dict[Hashable, deque[Item]] = defaultdict(deque)
        for key, item in keyed(journal):
            own[key].append(item)
        longest |= {key: it for key, it in own.items() if len(it) >= len(longest.get(key, ()))}
    return longest


def _trials(journal: Journal) -> list[tuple[Hashable, TrialRan]]:
    """Returns the trials to replay. One that the machine spoiled is left out, so that it runs
    again, unless a later one made up for it.
    """
    locks = {it.cell: LOCK.dump_json(it.lock) for it in journal.read(EnvironmentReady)}
    kept: list[tuple[Hashable, TrialRan]] = []
    answered = set()
    for trial in reversed(journal.read(TrialRan)):
        key = (trial.cell, locks.get(trial.cell), trial.commit, trial.probe, trial.device)
        never_tried = not (trial.ran or trial.log)
        if key in answered or not (trial.observation.verdict is Verdict.INFRA or never_tried):
            answered.add(key)
            kept.append((key, trial))
    return kept[::-1]


def _builds(journal: Journal) -> list[tuple[Hashable, BuildEnded]]:
    return [((build.cell, build.commit), build) for build in journal.read(BuildEnded)]
