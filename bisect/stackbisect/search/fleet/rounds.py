"""Tries each node alone and then in pairs, in rounds in which no node is used twice.

Each round first repeats what is suspected, beside launches of its peers. The nodes that are left
try pairs that are new.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence

from stackbisect.search.fleet.model import (
    Conclusion,
    Finding,
    Gap,
    History,
    Launch,
    Names,
    Options,
    Widespread,
)
from stackbisect.search.fleet.suspects import Evidence, Standing, Suspect

ALL_PAIRS_UP_TO = 8
PAIR_ROUNDS = 3
_SPARE_ROUNDS = 24  # The most that confirming may add.
_MOST_LOST = {1: 2, 2: 3}  # By the size of the launches: one of a pair may be its partner's doing.
_ENOUGH_PEERS, _PEERS_OF_A_ROUND = 30, 3
_PARTNERS_CONSIDERED = 16


def alone_and_in_pairs(nodes: Names, options: Options, history: History) -> Conclusion:
    """Runs rounds until each node has been tried and each suspicion is settled."""
    tries_all = options.pair_rounds is None and len(nodes) <= ALL_PAIRS_UP_TO
    exploring = len(nodes) if tries_all else options.pair_rounds or PAIR_ROUNDS
    alone = options.repeats * (options.least_nodes == 1)
    while True:
        evidence = Evidence(nodes, history.launches, options)
        # In a smaller fleet, a suspect's peers may take up a whole round.
        pairs = Counter(it.round for it in history.launches if it.nodes[1:])
        explored = sum(4 * number >= len(nodes) for number in pairs.values())
        is_early = explored < exploring and history.rounds < alone + 2 * exploring
        groups = _Round(nodes, options, history, evidence).plan(tries_all or is_early)
        if not groups or history.rounds >= alone + exploring + _SPARE_ROUNDS:
            return _conclude(nodes, history, evidence)
        history.run(groups)


def _unanswered(launches: Sequence[Launch]) -> dict[str, list[Launch]]:
    """Returns each node's last launches that were all lost, or ran no check where others' did."""
    sizes = {len(it.nodes) for it in launches if it.readings}
    empty: dict[str, list[Launch]] = defaultdict(list)
    for launch in launches:
        for node in launch.nodes:
            if launch.readings:
                empty.pop(node, None)
            elif launch.lost or len(launch.nodes) in sizes:
                empty[node].append(launch)
    return dict(empty)


def _is_given_up(unanswered: Sequence[Launch]) -> bool:
    return len(unanswered) >= _MOST_LOST[len(unanswered[-1].nodes)]


class _Round:
    """Plans one round."""

    def __init__(self, nodes: Names, options: Options, history: History, evidence: Evidence):
        self._options, self._evidence, self._kinds = options, evidence, history.kinds
        self._number = history.rounds
        self._unanswered = _unanswered(history.launches)
        gone = {node for node, its in self._unanswered.items() if _is_given_up(its)}
        self._suspects = [it for it in evidence.suspects if gone.isdisjoint(it.nodes)]
        suspected = {it.nodes[0] for it in self._suspects if not it.nodes[1:]}
        self._doubted = {node for it in self._suspects for node in it.nodes}
        self._links = {it.nodes for it in self._suspects}
        self._sound = [it for it in nodes if it not in gone and it not in suspected]
        self._free = dict.fromkeys(it for it in nodes if it not in gone)
        self._tried = Counter(it.members for it in history.launches)
        self._answered = Counter(it.members for it in history.launches if not it.lost)
        self._paired = Counter(node for it in history.launches if it.nodes[1:] for node in it.nodes)
        self._led = Counter(it.nodes[0] for it in history.launches if it.nodes[1:])
        self._works_alone = any(it.readings for it in history.launches if not it.nodes[1:])
        self._groups: list[Names] = []

    def plan(self, explores: bool) -> list[Names]:
        """Returns the round's groups. Without `explores`, no pair is tried only as it is new."""
        for node in self._sound:
            if self._is_due_alone(node):
                self._take((node,))
        waiting = [it for it in self._suspects if it.standing is Standing.OPEN]
        repeated = [it for it in sorted(waiting, key=_urgency) if self._repeat(it)]
        self._add_peers(repeated, size=1)
        self._retry_lost_pairs()
        if explores:
            self._explore(self._sound)
        else:
            unpaired = [it for it in self._sound if not self._evidence.launches_of(it, 2)]
            self._explore([it for it in unpaired if self._paired[it] < _MOST_LOST[2]], anyone=True)
        for node in self._sound:  # It may have gone down since it passed.
            if node in self._unanswered and self._unanswered[node][-1].lost:
                self._pair_up(node)
        self._add_peers(repeated, size=2)
        return self._groups

    def _take(self, group: Names, first: str | None = None) -> bool:
        """Adds a launch if its nodes are free. Some faults show in one place of a pair only, so
        the first rank goes to the node that has had it least, unless it is for `first`."""
        if group[0] not in self._free or group[-1] not in self._free:
            return False
        if (first or min(group, key=self._lead)) != group[0]:
            group = group[::-1]
        for node in group:
            del self._free[node]
        self._groups.append(group)
        return True

    def _lead(self, node: str) -> int:
        """Returns how much more often the node has been first in a pair than second."""
        return 2 * self._led[node] - self._paired[node]

    def _is_due_alone(self, node: str) -> bool:
        if self._options.least_nodes > 1:
            return False
        if self._works_alone:
            return len(self._evidence.launches_of(node, 1)) < self._options.repeats
        return not self._answered[node,]

    def _repeat(self, suspect: Suspect) -> bool:
        """Adds the launches that the suspect needs next, and returns whether there was room."""
        if suspect.needs_peers:
            return True
        if suspect.size == 1:
            return self._take(suspect.nodes)
        leads = {it: self._evidence.led_when_bad(it, suspect) for it in suspect.nodes}
        one, other = suspect.nodes[0], suspect.meets or suspect.nodes[-1]
        if one == other:
            return self._pair_up(one, leads[one])
        if suspect.needs_ends:
            ends = sorted(suspect.nodes, key=lambda it: len(self._evidence.launches_of(it, 2)))
            if sum(self._pair_up(end, leads[end]) for end in ends):
                return True
        return self._take((one, other), one if leads[one] else other)

    def _retry_lost_pairs(self) -> None:
        """Adds each pair that was lost though its nodes run with others: its link may be down."""
        for link, tried in self._tried.items():
            is_due = link[1:] and not self._answered[link] and tried < _MOST_LOST[1]
            if is_due and self._evidence.proven.issuperset(link):
                self._take(link)

    def _pair_up(self, node: str, leads: bool | None = None) -> bool:
        """Pairs a node with the least doubted of its like that it has met least often."""
        if node not in self._free:
            return False
        partners = [
            it
            for it in self._sound
            if it in self._free and it != node and _link(node, it) not in self._links
        ]
        if not partners:
            return False

        def unfitness(other: str) -> tuple[int, bool, int, bool, bool]:
            silent = len(self._unanswered.get(other, ()))
            unlike = self._kinds.get(other) != self._kinds.get(node)
            unproven = other not in self._evidence.proven
            return silent, unlike, self._tried[_link(node, other)], other in self._doubted, unproven

        partner = min(partners, key=unfitness)
        first = None if leads is None else node if leads else partner
        return self._take(_link(node, partner), first)

    def _explore(self, nodes: Sequence[str], anyone: bool = False) -> None:
        """Pairs the nodes in ways that are new, with their like first.

        One that has no like and has had no pair gets a partner of another kind. With `anyone`, so
        does each that is left over.
        """
        by_kind: dict[str, list[str]] = defaultdict(list)
        for node in (it for it in nodes if it in self._free):
            by_kind[self._kinds.get(node, "")].append(node)
        for alike in by_kind.values():
            self._match(alike)
        left = [it for it in nodes if it in self._free]
        if len(self._sound) <= ALL_PAIRS_UP_TO:
            self._match(left)
        for node in left:
            is_due = self._paired[node] < _MOST_LOST[2] and not self._evidence.launches_of(node, 2)
            if is_due and (anyone or len(by_kind[self._kinds.get(node, "")]) == 1):
                self._pair_up(node)

    def _match(self, nodes: Sequence[str]) -> None:
        """Adds new pairs of the nodes. A large fleet has the choice, and first takes those in
        which neither node has to keep the only place that it has had."""
        only_first = {it for it in nodes if 0 < self._led[it] == self._paired[it]}
        only_second = {it for it in nodes if 0 == self._led[it] < self._paired[it]}
        for is_choosy in (True, False) if len(nodes) > ALL_PAIRS_UP_TO else (False,):
            for link in _pairings(nodes, self._number, self._free):
                if is_choosy and (only_first.issuperset(link) or only_second.issuperset(link)):
                    continue
                if not self._answered[link] and self._tried[link] < _MOST_LOST[1]:
                    self._take(link)

    def _add_peers(self, repeated: Sequence[Suspect], size: int) -> None:
        """Adds launches without the suspects: as many as there is room for where they have few
        peers, and else a few, which show whether the round as a whole was sound."""
        wanted: dict[str | None, int] = {}
        for suspect in (it for it in repeated if it.size == size):
            finding = suspect.finding
            kind = self._kinds.get(finding.nodes[0]) if finding.symptom.slow else None
            missing = max(_ENOUGH_PEERS - finding.peers.runs, _PEERS_OF_A_ROUND)
            wanted[kind] = max(wanted.get(kind, 0), missing)
        for kind, number in wanted.items():
            alike = [it for it in self._sound if kind in (None, self._kinds.get(it))]
            if size > 1:
                number -= sum(self._doubted.isdisjoint(it) for it in self._groups if it[1:])
            free = [it for it in alike if it in self._free][: max(number, 0) * size]
            if size == 1:
                groups: Iterator[Names] = ((it,) for it in free)
            else:  # Pairs that have passed, so that this raises no new suspicion late.
                known = (it for it in self._answered if it[1:] and it not in self._links)
                groups = filter(set(alike).issuperset, known)
            for group in groups:
                if number > 0 and self._take(group):
                    number -= 1
        if wanted and size > 1 and len(self._sound) <= 2:
            self._alternate(repeated)

    def _alternate(self, repeated: Sequence[Suspect]) -> None:
        """Gives the round to the only pair of peers, if a suspect has had more runs than it."""
        link = tuple(sorted(self._sound))
        is_owed = all(it.finding.repeats.runs > it.finding.peers.runs for it in repeated)
        if link[1:] and link not in self._links and is_owed:
            self._groups = [it for it in self._groups if {*link}.isdisjoint(it)] + [link]


def _urgency(suspect: Suspect) -> tuple[int, int, int]:
    return suspect.size, len(suspect.nodes), suspect.finding.repeats.runs


def _link(one: str, other: str) -> Names:
    return (one, other) if one < other else (other, one)


def _pairings(nodes: Sequence[str], start: int, free: Container[str]) -> Iterator[Names]:
    """Yields the free pairs of successive rounds of a round-robin, from round `start`."""
    seats: list[str | None] = [*nodes, *[None] * (len(nodes) % 2)]
    turning = len(seats) - 1
    for step in range(min(turning, _PARTNERS_CONSIDERED)):
        # The rounds of a large fleet are far apart, or each node would meet only neighbours.
        turn = (start * max(turning // 5, 1) + step) % turning
        order = [seats[-1], *seats[turn:turning], *seats[:turn]]
        for one, other in zip(order[: len(seats) // 2], order[::-1], strict=False):
            if one in free and other in free and one and other:
                yield _link(one, other)


def _conclude(nodes: Names, history: History, evidence: Evidence) -> Conclusion:
    common = evidence.on_most(it.finding for it in evidence.suspects)
    widespread = (*evidence.widespread, *map(Widespread, common))
    culprits: list[Finding] = []
    unconfirmed: list[Finding] = []
    for suspect in evidence.suspects:
        if suspect.finding.symptom not in common:
            is_sure = suspect.standing is Standing.CONFIRMED
            (culprits if is_sure else unconfirmed).append(suspect.finding)
    named = {it.nodes[0] for it in culprits if not it.nodes[1:]}
    doubted = {node for it in unconfirmed for node in it.nodes}
    gaps = gaps_of([it for it in nodes if it not in named], history.launches, evidence)
    others = {*named, *doubted, *gaps}
    return Conclusion(
        tuple(culprits),
        tuple(unconfirmed),
        widespread,
        gaps,
        () if widespread else tuple(it for it in nodes if it not in others),
        history.rounds,
        evidence.noise,
    )


def gaps_of(
    nodes: Sequence[str], every: Sequence[Launch], evidence: Evidence, in_pairs: bool = True
) -> dict[str, Gap]:
    """Returns why each node that was not wholly tried was not."""
    unanswered = _unanswered(every)
    usual: dict[object, set[str]] = defaultdict(set)
    for launch in every:
        usual[launch.like].update(launch.readings)
    pairs = [it for it in every if it.nodes[1:]]
    pairs_apply = in_pairs and (not pairs or any(it.readings or it.lost for it in pairs))

    def gap_of(node: str) -> Gap | None:
        alone, paired = (evidence.launches_of(node, size) for size in (1, 2))
        if (last := unanswered.get(node)) and (last[-1].lost or _is_given_up(last)):
            return Gap.LOST if last[-1].lost else Gap.NOT_RUN
        if not (alone or paired):
            return Gap.NOT_RUN
        for launches in filter(None, (alone, paired)):
            ran = {check for it in launches for check in it.readings}
            if any(usual[it.like] - ran for it in launches):
                return Gap.NOT_RUN
        if pairs_apply and not paired:
            return Gap.UNPAIRED
        for launches in (alone, paired):
            costs = [
                (it, check)
                for it in launches
                for check, reading in it.readings.items()
                if reading.cost is not None
            ]
            if {it[1] for it in costs} - {it[1] for it in costs if it in evidence.slowness}:
                return Gap.NO_PEER
        return None

    return {node: gap for node in nodes if (gap := gap_of(node))}
