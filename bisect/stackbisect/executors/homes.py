"""Keeps a node's own fault, or its speed, from being put down to a revision.

The nodes of a search's first pass are its home. Timed trials run there, and so does each repeat,
and with that the confirmation of a culprit and its parent.
"""

import json
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace

from stackbisect.executors.base import Launch, Placed, Placement
from stackbisect.executors.retries import LostJobError, retrying
from stackbisect.journal.directory import RunDirectory
from stackbisect.journal.events.trials import TrialRan
from stackbisect.model.observation import Verdict
from stackbisect.model.progress import Progress
from stackbisect.model.wording import some_of
from stackbisect.probes.base import Target, has_speed_check
from stackbisect.system.process import raise_if_cancelled

Names = tuple[str, ...]
Attempt = Callable[[Launch, Names], Placed]
"""Runs a launch on these nodes, or on any if none are named. Raises LostJobError."""
_HOME = "home nodes of {}"


@dataclass
class _Search:
    """`passed` has the nodes on which each check has passed. A home that `is_settled` stays."""

    name: str
    home: Names = ()
    is_settled: bool = False
    passed: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    choosing: threading.Lock = field(default_factory=threading.Lock)

    def is_in_doubt(self, check: str, names: Collection[str]) -> bool:
        """Returns whether a failure on these nodes may be their own: the check has never passed on
        one of them, and it has at home."""
        passed = self.passed[check]
        return bool(self.home) and passed.issuperset(self.home) and not passed.issuperset(names)


class HomeNodes:
    """Decides which launches must run at home, and runs lost ones again. Threads may share it.

    With `timed`, every check's output has a timing. `distrust` is told of nodes that seem bad.
    """

    def __init__(
        self,
        timed: bool,
        retries: int,
        progress: Progress,
        distrust: Callable[[Collection[str]], None],
    ) -> None:
        self._timed, self._retries = timed, retries
        self._progress, self._distrust = progress, distrust
        self._searches: dict[str, _Search] = {}
        self._tried: set[tuple[str, str, str]] = set()
        self._lock = threading.Lock()

    def recall(self, run: RunDirectory) -> None:
        self._tried.update((it.cell, it.commit, it.probe) for it in run.earlier(TrialRan))

    def is_timed(self, launch: Launch) -> bool:
        return self._timed or has_speed_check(launch.probes)

    def run(self, launch: Launch, placement: Placement, nodes: int, attempt: Attempt) -> Placed:
        """Returns the result of the attempt that counts, for a launch on so many nodes."""
        name = f"{placement.nodes_of.id} on {nodes} with GPUs: {launch.on_gpus}"
        search, run = self._search(name, placement.run), placement.run
        check = " ".join(it.name for it in launch.probes)
        tried = {(launch.cell.id, launch.commit, it.name) for it in launch.probes}
        at_home = self.is_timed(launch) or not tried.isdisjoint(self._tried)
        self._tried |= tried
        output, losses = _HeldOutput(launch.target), list[LostJobError]()

        def once() -> Placed:
            with self._home(search, at_home) as home:
                try:
                    placed = attempt(replace(launch, target=output.new_target), home)
                except LostJobError as error:
                    losses.append(error)
                    # Another home has other timings, so one mishap is no reason to move.
                    if losses[1:] or not self.is_timed(launch):
                        self._note_loss(search, check, error.nodes, home, run)
                    raise
                self._note(search, check, placed, run)
                return placed

        with closing(output):
            placed = retrying(once, self._retries, self._progress, launch.log)
            if not _has_passed(placed) and search.is_in_doubt(check, away := _names(placed)):
                at_home = True
                placed = retrying(once, self._retries, self._progress, launch.log)
                if _has_passed(placed) and (suspects := set(away) - set(_names(placed))):
                    self._distrust(suspects)
                    self._progress.say(
                        f"warning: a trial failed on {some_of(away)} and passed on "
                        f"{some_of(_names(placed))}, which counts; "
                        "`stackbisect nodes` finds a bad node"
                    )
            output.pass_on()
        return placed

    def _search(self, name: str, run: RunDirectory) -> _Search:
        with self._lock:
            search = self._searches.setdefault(name, _Search(name))
            while (earlier := run.replay.recall(_HOME.format(name))) is not None:
                search.home, search.is_settled = earlier, True
            return search

    @contextmanager
    def _home(self, search: _Search, is_wanted: bool) -> Iterator[Names]:
        """Yields the home, if it is wanted. While there is none, one launch runs to find it."""
        while is_wanted and not search.home:
            if search.choosing.acquire(timeout=0.05):
                try:
                    if not search.home:
                        yield ()
                        return
                finally:
                    search.choosing.release()
            raise_if_cancelled()
        yield search.home if is_wanted else ()

    def _note(self, search: _Search, check: str, placed: Placed, run: RunDirectory) -> None:
        """Records where a trial ran. That is the home if there is none, or if it is the first to
        pass: a node on which nothing has passed may be a bad one."""
        names, passed = _names(placed), _has_passed(placed)
        with self._lock:
            if names and (not search.home or (passed and not search.is_settled)):
                search.home, search.is_settled = names, passed
                run.replay.note(_HOME.format(search.name), names)
            if passed:
                search.passed[check].update(names)

    def _note_loss(
        self, search: _Search, check: str, lost: Names, asked: Names, run: RunDirectory
    ) -> None:
        """Moves a home that has lost a node, to nodes on which the check has passed if it can."""
        with self._lock:
            if set(lost or asked).isdisjoint(old := search.home):
                return
            for passed in search.passed.values():
                passed.difference_update(lost)
            proven = sorted(search.passed[check], key=lambda it: (it not in old, it))
            search.is_settled = bool(lost) and len(proven) >= len(old)
            search.home = tuple(sorted(proven[: len(old)])) if search.is_settled else ()
            if search.home:
                run.replay.note(_HOME.format(search.name), search.home)


class _HeldOutput:
    """Holds back an attempt's output until it is known to count, so that `--expect` and `--metric`
    never read one that does not."""

    def __init__(self, target: Callable[[], Target]) -> None:
        self._target, self._outputs = target, list[str]()
        self._own: Target | None = None
        self._lines = tempfile.TemporaryFile("w+")  # noqa: SIM115

    def new_target(self) -> Target:
        """Returns the target of the next attempt, and forgets the output of the last."""
        self._own = own = self._target()
        self._outputs.clear()
        self._lines.seek(0)
        self._lines.truncate()
        on_line = self._keep if own.on_line else None
        return replace(own, on_output=self._outputs.append, on_line=on_line)

    def _keep(self, line: str) -> None:
        self._lines.write(f"{json.dumps(line)}\n")

    def pass_on(self) -> None:
        assert self._own
        self._lines.seek(0)
        if self._own.on_line:
            for line in self._lines:
                self._own.on_line(json.loads(line))
        if self._own.on_output:
            for output in self._outputs:
                self._own.on_output(output)

    def close(self) -> None:
        self._lines.close()


def _names(placed: Placed) -> Names:
    return tuple(it.name for it in placed.nodes)


def _has_passed(placed: Placed) -> bool:
    return all(it.verdict is Verdict.PASS for it in placed.observations)
