"""Halves the node list of a job that fails only on many nodes.

A smaller group may pass only because it is smaller. So the search first finds two groups of one
size, of which one fails, and then halves the nodes in which they differ, padded to that size with
nodes of the one that passes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from stackbisect.search.fisher import chance_of_so_many
from stackbisect.search.fleet.baseline import Slowness, slowness
from stackbisect.search.fleet.model import (
    Finding,
    Gap,
    History,
    Launch,
    Names,
    Options,
    Symptom,
    Tally,
    Widespread,
)

_MOST_GROUPS = 8  # Of one size.
_MOST_CULPRITS = 8
_MOST_REPEATS = 12
_TRIES = 3  # Of a lost launch, of a halving by speed, and of the named nodes together.


class _NoAnswerError(Exception):
    """A group could not be tried."""

    def __init__(self, launch: Launch) -> None:
        self.gap = Gap.LOST if launch.lost else Gap.NOT_RUN


@dataclass
class ScaleSearch:
    """Runs the job on all of `nodes`, and takes culprits out until it passes.

    Afterwards `gap` says why it could not be run on the `nodes` that are left, if it could not.
    """

    nodes: Names
    options: Options
    history: History
    culprits: list[Finding] = field(default_factory=list)
    widespread: list[Widespread] = field(default_factory=list)
    gap: Gap | None = None
    _failure: Symptom | None = None  # That of all the nodes together.
    _by_speed: bool = False  # While a failure is looked for, slowness would only mislead.

    def run(self) -> None:
        try:
            while len(self.nodes) >= self._least and len(self.culprits) < _MOST_CULPRITS:
                if not (found := self._next_culprit()):
                    break
                self.culprits.append(found)
                self.nodes = tuple(it for it in self.nodes if it != found.nodes[0])
            else:
                self.gap = Gap.NOT_RUN
            self._clear_a_side()
        except _NoAnswerError as error:
            self.gap = error.gap
            self.widespread += [Widespread(self._failure)] if self._failure else []

    @property
    def _least(self) -> int:
        return max(self.options.least_nodes, 2)

    def _next_culprit(self, tries: int = _TRIES) -> Finding | None:
        self._by_speed, self._failure = False, None
        whole = self._failure = self._try([self.nodes])[self.nodes]
        if not (contrast := self._contrast(whole) if whole else self._slower_group()):
            return None
        bad, good = self._narrow(*contrast)
        symptom = self._symptom_of(bad)
        (node,) = set(bad) - set(good)
        found = self._confirm(bad, good, symptom, (node,))
        if found.chance <= 1 - self.options.confidence and (link := self._partner(node, bad)):
            found = self._confirm(*link[1:], symptom, tuple(sorted((node, link[0]))))
        if found.chance <= 1 - self.options.confidence:
            return found
        # Where a symptom comes and goes, the halving may have ended anywhere.
        if symptom.slow and tries > 1:  # One noisy timing is enough to mislead it.
            return self._next_culprit(tries - 1)
        self.widespread.append(Widespread(whole or symptom))
        return None

    def _clear_a_side(self) -> None:
        """Takes back the nodes that were named if they pass together, as those of one rack do,
        while a group of that size with only one of them is bad."""
        side = tuple(it.nodes[0] for it in self.culprits if not it.nodes[1:])
        if len(side) < self._least or len(self.nodes) < len(side):
            return
        symptom = self.culprits[0].symptom
        self._by_speed, self._failure = symptom.slow, None
        mixed = (side[0], *self.nodes[: len(side) - 1])
        tries = [[self._launch([it])[0] for it in (side, mixed)] for _ in range(_TRIES)]
        symptoms = self._symptoms()
        shown = [symptoms[its][0] for own, its in tries if symptoms[its] and not symptoms[own]]
        if 2 * len(shown) > _TRIES:
            self.culprits, self.gap = [], None
            self.widespread.append(Widespread(shown[0], side=side))

    def _contrast(self, whole: Symptom) -> tuple[Names, Names] | None:
        """Returns a group that fails and one of its size that passes, or notes that there are none.

        It bisects the size: all groups of `passes` nodes pass, and all of `fails` fail.
        """
        passes, fails = self._least - 1, len(self.nodes)
        while fails - passes > max(fails // 16, 1):
            size = max((passes + fails) // 2 if passes >= self._least else fails // 2, self._least)
            bad, good = self._sort_out(self.nodes, size)
            if bad and good:
                return bad, good
            passes, fails = (passes, size) if bad else (size, fails)
        # A failure that does not come again is not one of size.
        is_steady = passes >= self._least and all(self._try([self.nodes]).values())
        symptom = replace(whole, size=fails) if is_steady else whole
        self.widespread.append(Widespread(symptom, passes if is_steady else None))
        return None

    def _slower_group(self) -> tuple[Names, Names] | None:
        """Returns a group that is slow beside another. The whole fleet has no peer to be so.

        Each half may hold a slow node, so smaller groups follow where no pairs were timed.
        """
        latest = self.history.launches[-1].readings.values()
        if not any(it.cost is not None for it in latest):
            return None
        self._by_speed, number, least = True, len(self.nodes), max(self._least, 3)
        had_pairs = self.options.least_nodes <= 2
        parts = (2,) if had_pairs else (2, _MOST_GROUPS)
        for size in dict.fromkeys(max(number // it, least) for it in parts if least < number):
            bad, good = self._sort_out(self.nodes, size)
            if bad and good:
                return bad, self._like(bad) or good
        timed = {node for launch, _ in self._slowness() for node in launch.nodes}
        if not had_pairs and not timed.issuperset(self.nodes):
            self.gap = Gap.NO_PEER
        return None

    def _like(self, slow: Names) -> Names | None:
        """Returns a group of the same hardware that is not slow."""
        latest = {it.nodes: (it.like, symptoms) for it, symptoms in self._symptoms().items()}
        usable = (it for it in latest if set(self.nodes).issuperset(it))
        return next((it for it in usable if latest[it] == (latest[slow][0], [])), None)

    def _sort_out(
        self, nodes: Names, size: int, always: Names = ()
    ) -> tuple[Names | None, Names | None]:
        """Tries groups of `size` of the nodes until one has failed and one has passed.

        Between them they use each node and leave out each, if a few groups can. The nodes `always`
        are added to each group.
        """
        step = max(min(size, len(nodes) - size), 1)
        if always or 2 * size > len(nodes):  # They cannot run side by side.
            step = max(step, math.ceil(len(nodes) / _MOST_GROUPS))
        waiting = [(*always, *(nodes * 2)[it : it + size]) for it in range(0, len(nodes), step)]
        tried: list[Names] = []
        bad = good = None
        while waiting and not (good and (bad or always)):
            batch = _disjoint(waiting)
            waiting = [it for it in waiting if it not in batch]
            self._try(batch)
            tried += batch
            seen = self._judge(tried)  # A later group may show that an earlier one was slow.
            bad = next((it for it in tried if seen[it]), None)
            # A group of hardware that has no like is not known to be fast.
            timed = {it.nodes for it, _ in self._slowness()} if self._by_speed else tried
            good = next((it for it in tried if not seen[it] and it in timed), None)
        return bad, good

    def _narrow(self, bad: Names, good: Names) -> tuple[Names, Names]:
        """Halves the difference between two groups until it is one node."""
        while (suspects := [it for it in bad if it not in {*good}])[1:]:
            spare = [it for it in good if it not in {*bad}]
            swaps = dict(zip(suspects[: len(suspects) // 2], spare, strict=False))
            middle = tuple(swaps.get(it, it) for it in bad)
            bad, good = (middle, good) if self._try([middle])[middle] else (bad, middle)
        return bad, good

    def _partner(self, node: str, bad: Names) -> tuple[str, Names, Names] | None:
        """Returns the node that this one fails only beside, with a group that has both and one
        that lacks that partner. It returns None if this one fails in any company."""
        others = [it for it in bad if it != node]
        others = [it for it in self.nodes if it not in {*bad}] + others
        if self._by_speed:  # Only groups of like hardware can be compared.
            kinds = self.history.kinds
            others = [it for it in others if kinds.get(it) in {kinds.get(each) for each in bad}]
        if len(others) < len(bad):
            return None
        _, good = self._sort_out(tuple(others), len(bad) - 1, always=(node,))
        if good is None:
            return None
        bad, good = self._narrow(bad, good)
        (partner,) = set(bad) - set(good)
        return partner, bad, good

    def _confirm(self, bad: Names, good: Names, symptom: Symptom, nodes: Names) -> Finding:
        """Runs the two groups in turn, until the difference is beyond doubt or out of reach."""
        own: list[Launch] = []
        others: list[Launch] = []
        while True:
            own.append(self._launch([bad])[0])
            others.append(self._launch([good])[0])
            symptoms = self._symptoms()
            repeats, peers = (
                Tally(sum(symptom in symptoms[it] for it in each), len(each))
                for each in (own, others)
            )
            chance = chance_of_so_many(repeats.shown, repeats.runs, peers.shown, peers.runs)
            left = _MOST_REPEATS - len(own)
            at_best = chance_of_so_many(
                repeats.shown + left, _MOST_REPEATS, peers.shown, _MOST_REPEATS
            )
            doubt = 1 - self.options.confidence
            if chance <= doubt or at_best > doubt or not left:
                last = self._slowness().get((own[-1], symptom.check)) if symptom.slow else None
                return Finding(nodes, symptom, repeats, peers, chance, last.times if last else None)

    def _try(self, groups: Sequence[Names]) -> dict[Names, Symptom | None]:
        """Runs groups that share no node, and returns the symptom of each, if it has one."""
        passing = list(groups)
        for _ in range(self.options.repeats):
            if passing:
                self._launch(passing)
                passing = [it for it, symptom in self._judge(passing).items() if not symptom]
        return self._judge(groups)

    def _judge(self, groups: Sequence[Names]) -> dict[Names, Symptom | None]:
        """Returns a symptom of each group's latest launch, if that has one."""
        latest = {it.nodes: symptoms for it, symptoms in self._symptoms().items()}
        return {it: next(iter(latest[it]), None) for it in groups}

    def _symptom_of(self, group: Names) -> Symptom:
        launches = {it: seen for it, seen in self._symptoms().items() if it.nodes == group}
        found = [symptom for seen in launches.values() for symptom in seen]
        check = next(iter([*launches][-1].readings))
        return found[-1] if found else Symptom(check, len(group), self._by_speed)

    def _slowness(self) -> dict[tuple[Launch, str], Slowness]:
        larger = (it for it in self.history.launches if len(it.nodes) > 2)
        return slowness(larger, self.options.tolerance)

    def _symptoms(self) -> dict[Launch, list[Symptom]]:
        """Returns each launch's symptoms, with failures before slowness."""
        launches = [it for it in self.history.launches if it.readings and it.nodes[1:]]
        slow = self._slowness() if self._by_speed else {}
        return {
            launch: [
                Symptom(check, len(launch.nodes), not reading.failed)
                for check, reading in sorted(launch.readings.items(), key=lambda x: not x[1].failed)
                if reading.failed or ((launch, check) in slow and slow[launch, check].is_slow)
            ]
            for launch in launches
        }

    def _launch(self, groups: Sequence[Names]) -> list[Launch]:
        """Runs the groups, and again those that are lost. Raises if one gives no answer."""
        done: list[Launch] = []
        for _ in range(_TRIES):
            launches = self.history.run(groups)
            done += [it for it in launches if it.readings]
            if not (empty := [it for it in launches if not it.readings]):
                return done
            if not empty[0].lost:
                break
            groups = [it.nodes for it in empty]
        raise _NoAnswerError(empty[0])


def _disjoint(groups: Sequence[Names]) -> list[Names]:
    """Returns the first group, and those of the others that can run beside it."""
    used: set[str] = set()
    chosen = []
    for group in groups:
        if used.isdisjoint(group):
            used.update(group)
            chosen.append(group)
    return chosen
