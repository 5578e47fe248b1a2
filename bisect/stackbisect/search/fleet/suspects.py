"""Weighs the launches of nodes alone and in pairs: who is suspected of what, and how surely.

A bad launch raises a suspicion, and only later ones count as proof. They are held against the like
launches of the rest of the fleet by Fisher's exact test, so a fault that strikes everywhere, or
noise of any shape, convicts nobody.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from statistics import median

from stackbisect.search.fisher import chance_of_so_many
from stackbisect.search.fleet.baseline import Slowness, slowness
from stackbisect.search.fleet.model import (
    Finding,
    Launch,
    Names,
    Options,
    Symptom,
    Tally,
    Widespread,
)

_MOST_REPEATS = 12
_LEAST_REPEATS = 2
_PARTNERS = 3  # A node that is bad with so many is itself at fault.
_PASSES_OF_AN_END = 8  # With others, before a node with two bad partners counts as two links.
# A node whose fault comes and goes may happen to show it with one partner only. This is the most
# that the chance of that may be for a link that is always bad, and for one that has passed too.
_STEADY_LINK, _UNSTEADY_LINK = 0.005, 0.001
_BY_LUCK = 0.001  # Two suspects are of one side once their passes together are this unlikely.


class Standing(Enum):
    OPEN = auto()
    CONFIRMED = auto()
    UNCONFIRMED = auto()


@dataclass(frozen=True)
class Suspect:
    """A node or a link that has not been cleared. With `needs_ends`, a link's nodes are next to be
    tried with others. With `needs_peers`, only its peers are to run. A node is next to be paired
    with the suspect that it `meets`."""

    finding: Finding
    standing: Standing
    needs_ends: bool = False
    needs_peers: bool = False
    meets: str | None = None

    @property
    def nodes(self) -> Names:
        return self.finding.nodes

    @property
    def size(self) -> int:
        return self.finding.symptom.size


@dataclass(frozen=True)
class _Case:
    """A suspect's launches in which the check ran, from the first that was bad."""

    nodes: Names
    symptom: Symptom
    launches: Sequence[Launch]


class Evidence:
    """All that the launches show. Symptoms in `widespread` are held against nobody."""

    def __init__(self, nodes: Sequence[str], launches: Sequence[Launch], options: Options) -> None:
        self._places = {node: place for place, node in enumerate(nodes)}
        self._options = options
        self._ran = [it for it in launches if it.readings]
        self.slowness: Mapping[tuple[Launch, str], Slowness] = slowness(
            self._ran, options.tolerance
        )
        self._symptoms = {it: list(self._symptoms_of(it)) for it in self._ran}
        self._of_node: dict[tuple[str, int], list[Launch]] = defaultdict(list)
        for launch in self._ran:
            for node in launch.nodes:
                self._of_node[node, len(launch.nodes)].append(launch)
        seen = {symptom for symptoms in self._symptoms.values() for symptom in symptoms}
        self.widespread: list[Widespread] = []
        for symptom in sorted(filter(self._is_everywhere, seen), key=repr):
            self._excuse(Widespread(symptom))
        alone = self._weigh([*self._cases_alone()], size=1)
        guilty = {it.nodes[0] for it in alone if it.standing is Standing.CONFIRMED}
        pairs = [it for it in self._ran if it.nodes[1:] and guilty.isdisjoint(it.nodes)]
        while True:
            self.proven = {node for it in pairs if not self._symptoms[it] for node in it.nodes}
            paired = self._weigh(self._cases_in_pairs(pairs), 2, guilty)
            if not (side := self._side(paired)):
                break
            self._excuse(side)
        self.suspects = [*alone, *(self._held_for_fellows(it, paired) for it in paired)]

    def _excuse(self, common: Widespread) -> None:
        self.widespread.append(common)
        for symptoms in self._symptoms.values():
            if common.symptom in symptoms:
                symptoms.remove(common.symptom)

    def led_when_bad(self, node: str, suspect: Suspect) -> bool:
        """Returns whether the node had the first rank in most of the suspect's bad launches."""
        symptom, own = suspect.finding.symptom, set(suspect.nodes)
        launches = (it for it in self.launches_of(node, 2) if own.issubset(it.nodes))
        led = [it.nodes[0] == node for it in launches if symptom in self._symptoms[it]]
        return 2 * sum(led) > len(led)

    def launches_of(self, node: str, size: int) -> Sequence[Launch]:
        """Returns the node's launches of that size in which some check ran."""
        return self._of_node.get((node, size), ())

    @property
    def noise(self) -> float | None:
        """The share by which a launch had to be slower to count, if that is over the tolerance."""
        limit = max((it.limit for it in self.slowness.values()), default=0) - 1
        return limit if limit > self._options.tolerance * 1.01 else None

    def on_most(self, findings: Iterable[Finding]) -> list[Symptom]:
        """Returns the symptoms of which over half of the nodes are suspected."""
        nodes: dict[Symptom, set[str]] = defaultdict(set)
        for finding in (it for it in findings if it.kind == "node"):
            nodes[finding.symptom].update(finding.nodes)
        return [it for it in nodes if self._is_on_most(it, nodes[it])]

    def _is_on_most(self, symptom: Symptom, nodes: Collection[str]) -> bool:
        """Returns whether the nodes are over half of those that could have shown the symptom."""
        kinds = {it.like for node in nodes for it in self.launches_of(node, symptom.size)}
        able = {
            node
            for it in self._ran
            if self._tells(it, symptom) and (it.like in kinds or not symptom.slow)
            for node in it.nodes
        }
        return 2 * len(nodes) > len(able)

    def _symptoms_of(self, launch: Launch) -> Iterator[Symptom]:
        for check, reading in launch.readings.items():
            if reading.failed:
                yield Symptom(check, len(launch.nodes))
            elif (slow := self.slowness.get((launch, check))) and slow.is_slow:
                yield Symptom(check, len(launch.nodes), slow=True)

    def _tells(self, launch: Launch, symptom: Symptom) -> bool:
        """Returns whether the launch shows that the symptom is there, or that it is not."""
        if len(launch.nodes) != symptom.size:
            return False
        if symptom.slow:
            return (launch, symptom.check) in self.slowness
        return symptom.check in launch.readings

    def _is_everywhere(self, symptom: Symptom) -> bool:
        """Returns whether most nodes have the symptom.

        A node has it if it failed alone. Slowness may be noise, and a healthy node may have met
        two bad partners, so in those cases it must have shown it in each of three launches.
        """
        is_telling = symptom.size == 1 and not symptom.slow
        always = []
        for node in {
            node for it, its in self._symptoms.items() if symptom in its for node in it.nodes
        }:
            launches = self.launches_of(node, symptom.size)
            shown = [symptom in self._symptoms[it] for it in launches if self._tells(it, symptom)]
            if any(shown) if is_telling else len(shown) >= _PARTNERS and all(shown):
                always.append(node)
        return bool(always) and self._is_on_most(symptom, always)

    def _case(self, nodes: Names, launches: Sequence[Launch]) -> _Case | None:
        """Returns the case for the worst symptom in the launches that has not been cleared."""
        if not (seen := [symptom for it in launches for symptom in self._symptoms[it]]):
            return None
        counts = Counter(seen)
        for symptom in sorted(counts, key=lambda it: (it.slow, -counts[it])):
            telling = [it for it in launches if self._tells(it, symptom)]
            first = next(n for n, it in enumerate(telling) if symptom in self._symptoms[it])
            # Noise makes any launch slow now and then, but never wrong.
            if not symptom.slow or len(telling) - first < 3 * counts[symptom]:
                return _Case(nodes, symptom, telling[first:])
        return None

    def _cases_alone(self) -> Iterator[_Case]:
        for (node, size), launches in self._of_node.items():
            if size == 1 and (case := self._case((node,), launches)):
                yield case

    def _cases_in_pairs(self, pairs: Sequence[Launch]) -> list[_Case]:
        """Returns the nodes that explain the most bad pairs, and then the links that are left."""
        links: dict[Names, list[Launch]] = defaultdict(list)
        for launch in pairs:
            links[launch.members].append(launch)
        bad = {link: case for link, its in links.items() if (case := self._case(link, its))}
        partners: dict[str, set[str]] = defaultdict(set)
        for link in bad:
            partners[link[0]].add(link[1])
            partners[link[1]].add(link[0])
        # That two such nodes pass together clears neither: `_side` weighs that.
        worst = {node for node, its in partners.items() if len(its & self.proven) >= _PARTNERS}
        usable = {it for it in pairs if self._symptoms[it] or not worst.issuperset(it.nodes)}
        blamed: set[str] = set()
        cases = []
        while partners:
            node = max(partners, key=lambda it: (len(partners[it] - blamed), it not in self.proven))
            against = partners.pop(node) - blamed
            if len(against) < 2:
                break
            own = [it for it in self._of_node[node, 2] if it in usable and not blamed & {*it.nodes}]
            with_others = sum(against.isdisjoint(it.nodes) for it in own)
            steady = all(self._symptoms[it] for it in own if not against.isdisjoint(it.nodes))
            are_links = len(against) < _PARTNERS and with_others >= _PASSES_OF_AN_END and steady
            if not are_links and (case := self._case((node,), own)):
                blamed.add(node)
                cases.append(case)
        return [*cases, *(case for link, case in bad.items() if blamed.isdisjoint(link))]

    def _fellows(self, one: Suspect, suspects: Sequence[Suspect]) -> dict[Suspect, Tally]:
        """Returns the other nodes that are suspected of what a confirmed node is, the nearest in
        the fleet's order first, with how it did when it was paired with each."""
        if one.nodes[1:] or one.standing is not Standing.CONFIRMED:
            return {}
        (node,), symptom = one.nodes, one.finding.symptom
        own = [it for it in self.launches_of(node, 2) if self._tells(it, symptom)]
        others = [it for it in suspects if it.finding.symptom == symptom and not it.nodes[1:]]
        fellows = {}
        for other in sorted(others, key=lambda it: self._distance(one, it))[1:]:
            shown = [symptom in self._symptoms[it] for it in own if other.nodes[0] in it.nodes]
            fellows[other] = Tally(sum(shown), len(shown))
        return fellows

    def _distance(self, one: Suspect, other: Suspect) -> int:
        return abs(self._places[one.nodes[0]] - self._places[other.nodes[0]])

    def _side(self, suspects: Sequence[Suspect]) -> Widespread | None:
        """Returns a symptom whose suspects pass with each other, as the nodes of one rack do."""
        for one in suspects:
            for other, met in self._fellows(one, suspects).items():
                if not met.shown and (_passing(one) * _passing(other)) ** met.runs <= _BY_LUCK:
                    symptom = one.finding.symptom
                    return Widespread(symptom, side=self._passing_with(one, symptom, suspects))
        return None

    def _passing_with(self, one: Suspect, symptom: Symptom, suspects: Sequence[Suspect]) -> Names:
        """Returns the node, and the suspects that passing pairs of suspects join it to."""
        side = [*one.nodes]
        left = {it.nodes[0] for it in suspects if not it.nodes[1:]} - {*side}
        for node in side:
            for launch in self.launches_of(node, 2):
                if self._tells(launch, symptom) and symptom not in self._symptoms[launch]:
                    side += left.intersection(launch.nodes)
                    left.difference_update(launch.nodes)
        return tuple(sorted(side, key=self._places.__getitem__))

    def _held_for_fellows(self, one: Suspect, suspects: Sequence[Suspect]) -> Suspect:
        """Reopens a confirmed node until it has been bad with a fellow suspect too.

        It goes on with one that it has only passed with. It also meets its neighbours, which are
        likeliest to share its rack, and else one that has met nobody yet.
        """
        fellows = self._fellows(one, suspects)
        due = [it for it, met in fellows.items() if met.runs and not met.shown]
        due += [it for it, met in fellows.items() if not met.runs and self._distance(one, it) == 1]
        if fellows and not any(met.runs for met in fellows.values()):
            nodes = {it.nodes[0] for it in fellows}
            pairs = (it for node in nodes for it in self.launches_of(node, 2))
            busy = {node for it in pairs if nodes.issuperset(it.nodes) for node in it.nodes}
            due += [it for it in fellows if it.nodes[0] not in busy]
        return replace(one, standing=Standing.OPEN, meets=due[0].nodes[0]) if due else one

    def _weigh(
        self, cases: Sequence[_Case], size: int, guilty: Collection[str] = ()
    ) -> list[Suspect]:
        """Returns each case's standing.

        The launches of one that is plainly bad are no peers of the others, or they would hide
        each other. The chance of error is shared among all that were ever in a bad launch.
        """
        plain = {it.nodes for it in cases if self._is_plain(it)} | {(it,) for it in guilty}
        nodes = {it[0] for it in plain if not it[1:]}
        rest = [
            it
            for it in self._ran
            if len(it.nodes) == size and nodes.isdisjoint(it.nodes) and it.members not in plain
        ]
        peers = {
            symptom: [it for it in rest if self._tells(it, symptom)]
            for symptom in {case.symptom for case in cases}
        }
        ever = {each for it in rest if self._symptoms[it] for each in _subjects(it)}
        doubt = (1 - self._options.confidence) / max(len(ever | {it.nodes for it in cases}), 1)
        return [self._suspect(it, peers[it.symptom], plain, doubt) for it in cases]

    def _is_plain(self, case: _Case) -> bool:
        shown = [case.symptom in self._symptoms[it] for it in case.launches]
        return len(shown) > _LEAST_REPEATS and all(shown)

    def _suspect(
        self, case: _Case, peers: Sequence[Launch], plain: Collection[Names], doubt: float
    ) -> Suspect:
        symptom, own = case.symptom, set(case.nodes)
        kinds = {it.like for it in case.launches} if symptom.slow else None
        peers = [
            it for it in peers if not own.issubset(it.nodes) and (not kinds or it.like in kinds)
        ]
        bad = [it for it in case.launches if symptom in self._symptoms[it]]
        times = [self.slowness[it, symptom.check].times for it in bad if symptom.slow]
        # Noise that is past the limit is still far from a tenfold slowdown.
        least = math.sqrt(min(times, default=0))

        def shows(launch: Launch) -> bool:
            if symptom not in self._symptoms[launch]:
                return False
            return not symptom.slow or self.slowness[launch, symptom.check].times >= least

        def tally(launches: Sequence[Launch]) -> Tally:
            return Tally(sum(map(shows, launches)), len(launches))

        theirs = [it for it in peers if shows(it)]
        # A round in which its peers were bad too says nothing: something may have struck all.
        runs, struck = (Counter(it.round for it in each) for each in (peers, theirs))
        fresh = [it for it in case.launches[1:] if 2 * struck[it.round] <= runs[it.round]]
        repeats, others = tally(fresh), Tally(len(theirs), len(peers))
        chance = _chance(repeats, others)
        finding = Finding(
            case.nodes, symptom, repeats, others, chance, median(times) if times else None
        )
        is_sure = repeats.shown >= _LEAST_REPEATS and chance <= doubt * _share(repeats)
        needs_ends, spent = False, len(case.launches) > _MOST_REPEATS
        if case.nodes[1:]:
            ends = [[it for it in peers if end in it.nodes] for end in case.nodes]
            whole = tally(case.launches)
            most = _STEADY_LINK if whole.shown == whole.runs else _UNSTEADY_LINK
            apart = all(_chance(whole, tally(it)) <= most for it in ends)
            apart &= symptom.slow or not any(tally(it).shown for it in ends)
            fewest = min(map(len, ends))
            needs_ends = not apart and fewest < whole.runs and (is_sure or 2 * fewest < whole.runs)
            # Where many links are as bad, they are the fleet's layout.
            is_sure = is_sure and apart and 5 * others.shown <= others.runs
        elif symptom.size > 1:
            is_sure = is_sure and self._has_partners_enough(case, bad, plain)
        if is_sure:
            # Peers that passed only earlier prove nothing: the whole fleet may have changed since.
            since = [it.round for it in fresh if shows(it)][_LEAST_REPEATS - 1]
            if any(it >= since and 2 * struck[it] <= number for it, number in runs.items()):
                return Suspect(finding, Standing.CONFIRMED)
            waited = sum(it >= since for it in runs)
            standing = Standing.OPEN if waited < _LEAST_REPEATS else Standing.UNCONFIRMED
            return Suspect(finding, standing, needs_peers=True)
        return Suspect(finding, Standing.UNCONFIRMED if spent else Standing.OPEN, needs_ends)

    def _has_partners_enough(
        self, case: _Case, bad: Sequence[Launch], plain: Collection[Names]
    ) -> bool:
        """Returns whether the node was bad with several partners that pass with others."""
        partners = {node for it in bad for node in it.nodes if node in self.proven}
        others = {node for node in self.proven if (node,) not in plain} - {*case.nodes}
        return len(partners - {*case.nodes}) >= max(min(_PARTNERS, len(others)), 2)


def _subjects(launch: Launch) -> list[Names]:
    """Returns the nodes and the link that a launch tries."""
    return [launch.members, *((node,) for node in launch.nodes)]


def _share(repeats: Tally) -> float:
    """Returns the share of a suspect's chance of error that goes to a record with so many passes.

    Each pass leads to another look, and so to another chance of a wrong answer. The shares add up
    to one.
    """
    passes = repeats.runs - repeats.shown
    return 0.3 / (passes * (passes + 1)) if passes else 0.7


def _passing(suspect: Suspect) -> float:
    """Returns the chance that a suspect's own fault spares a launch, erring on the high side."""
    repeats = suspect.finding.repeats
    return 1 - repeats.shown / (repeats.runs + 1) if suspect.standing is Standing.CONFIRMED else 1


def _chance(own: Tally, others: Tally) -> float:
    return chance_of_so_many(own.shown, own.runs, others.shown, others.runs)
