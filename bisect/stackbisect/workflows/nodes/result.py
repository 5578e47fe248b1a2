"""Reads what was found in a fleet from its journal, and builds its `Result` and result.json."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from functools import cached_property
from statistics import median_low

from stackbisect.journal.events.nodes import GroupRan, NodeDescribed, NodesConcluded, NodesPlanned
from stackbisect.journal.journal import Journal
from stackbisect.model.observation import Observation, Table, Verdict
from stackbisect.model.wording import count, some_of
from stackbisect.report.result import (
    Case,
    Document,
    Result,
    Section,
    Status,
    evidence_text,
    known_facts,
    why_stopped,
)
from stackbisect.runtimes.packages.differences import Suspect
from stackbisect.search.fleet.baseline import slowness
from stackbisect.search.fleet.model import Conclusion, Finding, Gap, Names, Symptom, Widespread
from stackbisect.search.quantities import show
from stackbisect.suite.catalogue import matches
from stackbisect.workflows.nodes.apart import Stack, sets_apart
from stackbisect.workflows.nodes.names import advice, compressed, exclusions, to_exclude

_VERBS = {Verdict.WRONG: "fails", Verdict.CRASH: "crashes in", Verdict.HANG: "hangs in"}
_SUBJECTS = {"run": "the command", "script": "the script"}
_MOST_DIFFERENCES, _MOST_PEERS = 50, 100


class Outcome(StrEnum):
    PASSED = "passed"
    FAULTY = "faulty"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"
    INCOMPLETE = "incomplete"
    INFRASTRUCTURE = "infrastructure-error"
    NOTHING_RAN = "nothing-ran"
    STOPPED = "stopped"
    LISTED = "listed"


class State(StrEnum):
    """What is known of a node or a pair."""

    BAD = "bad"
    SUSPECT = "suspect"
    HEALTHY = "healthy"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Account:
    """A finding in words. `seen` is a launch that shows it, and `apart` has, for each of its nodes
    that could be compared, what differs from its healthy peers."""

    finding: Finding
    sentence: str
    proof: str
    seen: GroupRan
    apart: Mapping[str, Sequence[Suspect]]

    @property
    def observation(self) -> Observation:
        return self.seen.checks[self.finding.symptom.check]

    @property
    def name(self) -> str:
        return " and ".join(self.finding.nodes)


@dataclass(frozen=True)
class FleetResult:
    """All that a run has found so far. `concluded` is None until its search has ended."""

    plan: NodesPlanned
    launches: Sequence[GroupRan]
    stacks: Mapping[str, Stack]
    concluded: Conclusion | None
    stopped: str | None

    @property
    def conclusion(self) -> Conclusion:
        return self.concluded or Conclusion()

    @cached_property
    def outcome(self) -> Outcome:
        found = self.conclusion
        if self.stopped:
            return Outcome.STOPPED
        if self.plan.saved:
            return Outcome.LISTED
        if found.culprits or found.widespread:
            return Outcome.FAULTY if found.culprits else Outcome.FAILED
        if found.unconfirmed:
            return Outcome.INCONCLUSIVE
        if not self._checks_that_ran:
            is_lost = any(it.lost for it in self.launches)
            return Outcome.INFRASTRUCTURE if is_lost else Outcome.NOTHING_RAN
        return Outcome.INCOMPLETE if self.gaps else Outcome.PASSED

    @property
    def headline(self) -> str:
        found, nodes = self.conclusion, count(len(self.plan.nodes), "node")
        outliers = [it.name for it in self.suspects]
        if self.outcome is Outcome.LISTED:
            total = count(len(self.plan.nodes), "result")
            if not outliers:
                return f"None of the {total} stands out"
            return f"{count(len(outliers), 'outlier')} among {total}: {some_of(outliers)}"
        if self.outcome is Outcome.FAULTY:
            named = [
                f"the link between {it.name}" if it.finding.nodes[1:] else it.name
                for it in self.culprits
            ]
            return f"At fault among {nodes}: {some_of(named)}"
        if self.outcome is Outcome.FAILED:
            if found.widespread[0].side:
                return "Some nodes do well with each other and badly with the rest"
            if found.widespread[0].passes_on is None:
                return "Something is wrong, and no single node is at fault"
            return "The job fails for its size, whichever nodes it has"
        return {
            Outcome.PASSED: f"All {nodes} pass",
            Outcome.INCONCLUSIVE: f"A fault of {some_of(outliers)} was seen, and not confirmed",
            Outcome.INCOMPLETE: f"No fault was found, but the {nodes} were not wholly tested",
            Outcome.INFRASTRUCTURE: "No node could be tested",
            Outcome.NOTHING_RAN: "No check could run",
            Outcome.STOPPED: "The search did not finish",
        }[self.outcome]

    @cached_property
    def culprits(self) -> list[Account]:
        return list(map(self._account, self.conclusion.culprits))

    @cached_property
    def suspects(self) -> list[Account]:
        return list(map(self._account, self.conclusion.unconfirmed))

    @cached_property
    def widespread(self) -> list[tuple[str, GroupRan, Observation]]:
        """A sentence on each symptom that is no single node's, and a launch that shows it."""
        found = []
        for each in self.conclusion.widespread:
            seen = self._showing(each.symptom, (), any_size=each.passes_on is not None)
            found.append((self._about(each, seen), seen, seen.checks[each.symptom.check]))
        return found

    @cached_property
    def states(self) -> dict[str, State]:
        found = self.conclusion
        states = dict.fromkeys(self.plan.nodes, State.UNKNOWN)
        states |= dict.fromkeys(found.healthy, State.HEALTHY)
        states |= {node: State.SUSPECT for it in found.unconfirmed for node in it.nodes}
        return states | {it.nodes[0]: State.BAD for it in found.culprits if it.kind == "node"}

    @cached_property
    def pairs(self) -> dict[Names, State]:
        """Each pair that was tried. One is a suspect if it was bad with a node that is not healthy,
        or in most of its launches."""
        verdicts: dict[Names, list[bool]] = defaultdict(list)
        for ran in self.launches:
            if len(ran.nodes) == 2 and ran.as_launch().readings:
                verdicts[tuple(sorted(ran.nodes))].append(bool(self.verdict_of(ran)))
        states = {}
        for pair, bad in verdicts.items():
            is_sound = all(self.states[it] is State.HEALTHY for it in pair)
            states[pair] = State.SUSPECT if any(bad) and not is_sound else State.HEALTHY
        return states | {it.nodes: State.BAD for it in self.conclusion.culprits if it.nodes[1:]}

    @property
    def coverage(self) -> str:
        possible = len(self.plan.nodes) * (len(self.plan.nodes) - 1) // 2
        rounds = count(max((it.round for it in self.launches), default=0), "round")
        tried = "all" if len(self.pairs) == possible else f"{len(self.pairs):,} of"
        words = f"{rounds} and {len(self.launches):,} launches tried {tried} {possible:,} pairs"
        limit = self.conclusion.noise
        noisy = (
            f" Timings were noisy, so a node up to {1 + limit:.1f} times as slow may have passed."
            if limit
            else ""
        )
        if self.plan.saved:
            return f"Each result is one measurement, so nothing is confirmed.{noisy}"
        return f"{words if possible > 1 else rounds}.{noisy}"

    @cached_property
    def untested(self) -> dict[str, list[str]]:
        """The nodes that were not wholly tested, by reason."""
        nodes: dict[str, list[str]] = defaultdict(list)
        for node, gap in self.conclusion.gaps.items():
            nodes[self._why_untested(node, gap)].append(node)
        return nodes

    @cached_property
    def gaps(self) -> list[str]:
        """Sentences on what was asked for and gave no result."""
        sentences = [f"{compressed(it)}: {why.rstrip('.')}." for why, it in self.untested.items()]
        answered = {frozenset(it.nodes) for it in self.launches if not it.lost}
        sound = set(self.conclusion.healthy)
        lost = {it.nodes: it.lost for it in self.launches if frozenset(it.nodes) not in answered}
        sentences += [
            f"{' and '.join(pair)} run with others, but not together: {why.rstrip('.')}."
            for pair, why in lost.items()
            if len(pair) == 2 and sound.issuperset(pair)
        ]
        ran = self._checks_that_ran
        for asked in self.plan.asked if ran and self.concluded else ():
            if not any(matches(asked, check) for check in ran):
                checks = (each for it in reversed(self.launches) for each in it.checks.items())
                why = next((it.summary for check, it in checks if matches(asked, check)), "")
                sentences.append(f"There is no result of {asked}: {why.rstrip('.')}.")
        return sentences

    @cached_property
    def excluded(self) -> list[str]:
        return to_exclude(self.conclusion.culprits, self.plan.nodes)

    @property
    def advice(self) -> list[tuple[str, str]]:
        untried = (Gap.ABSENT, Gap.LOST, Gap.NOT_RUN)
        out = {*self.excluded, *(it for it, gap in self.conclusion.gaps.items() if gap in untried)}
        others = [it for it in self.plan.nodes if it not in out]
        return advice(self.excluded, self.plan.cluster, others)

    @cached_property
    def usual(self) -> Table:
        """Each metric's median over the launches that were not slow."""
        figures: dict[tuple[str, int, str], list[tuple[float, str]]] = defaultdict(list)
        for number, ran in enumerate(self.launches):
            kinds = " with ".join(sorted(set(ran.kinds.values())))
            for check, cost in ran.costs.items():
                if (number, check) not in self._slow:
                    figures[check, len(ran.nodes), kinds].append((cost, _figure(ran.checks[check])))
        rows = [
            (check, str(size), median_low(its)[1], str(len(its)), kinds)
            for (check, size, kinds), its in sorted(figures.items())
        ]
        columns = ("check", "nodes", "median", "launches", "hardware")
        return Table("What is usual in this fleet", columns, tuple(rows))

    def verdict_of(self, ran: GroupRan) -> str:
        """Returns what was wrong with a launch, as in "hang" or "3.1x slower", if anything was."""
        number = self._numbers[id(ran)]
        failures = (it.verdict.value for it in ran.checks.values() if it.verdict.is_failure)
        times = max((self._slow.get((number, check), 0) for check in ran.costs), default=0)
        return next(failures, f"{times:.3g}x slower" if times else "")

    def launches_with(self, nodes: Names) -> list[GroupRan]:
        return [it for it in self.launches if not {*nodes}.isdisjoint(it.nodes)]

    @cached_property
    def kinds(self) -> dict[str, str]:
        return {node: kind for it in reversed(self.launches) for node, kind in it.kinds.items()}

    @property
    def mixed(self) -> list[str]:
        """A line for each kind of hardware, the rarest first, if there are several."""
        nodes: dict[str, list[str]] = defaultdict(list)
        for node, kind in self.kinds.items():
            nodes[kind].append(node)
        ordered = sorted(nodes.items(), key=lambda it: len(it[1])) if len(nodes) > 1 else []
        return [f"{kind}: {compressed(its)}" for kind, its in ordered]

    @cached_property
    def _numbers(self) -> dict[int, int]:
        return {id(it): number for number, it in enumerate(self.launches)}

    @cached_property
    def _slow(self) -> dict[tuple[int, str], float]:
        """How many times slower each slow launch was, by its number and the check."""
        numbers = {it.as_launch(): number for number, it in enumerate(self.launches)}
        found = slowness(numbers, self.plan.tolerance).items()
        return {(numbers[launch], check): it.times for (launch, check), it in found if it.is_slow}

    @cached_property
    def _checks_that_ran(self) -> set[str]:
        return {check for it in self.launches for check in it.as_launch().readings}

    def _showing(self, symptom: Symptom, nodes: Names, any_size: bool = False) -> GroupRan:
        """Returns the last launch with these nodes that shows the symptom most plainly."""

        def fitness(ran: GroupRan) -> tuple[bool, bool]:
            is_slow = (self._numbers[id(ran)], symptom.check) in self._slow
            shows = is_slow if symptom.slow else ran.checks[symptom.check].verdict.is_failure
            return shows, any_size or len(ran.nodes) == symptom.size

        launches = (it for it in reversed(self.launches) if symptom.check in it.checks)
        return max((it for it in launches if {*nodes} <= {*it.nodes}), key=fitness)

    def _account(self, finding: Finding) -> Account:
        symptom = finding.symptom
        seen = self._showing(symptom, finding.nodes)
        observation = seen.checks[symptom.check]
        subject = (
            f"The link between {' and '.join(finding.nodes)}"
            if finding.nodes[1:]
            else finding.nodes[0]
        )
        where = {1: "" if self.plan.saved else " alone", 2: " with any partner"}.get(
            symptom.size, f" on {symptom.size} nodes"
        )
        if symptom.size == 2 and (finding.nodes[1:] or finding not in self.conclusion.culprits):
            where = "" if finding.nodes[1:] else " in pairs"
        does = _does(symptom, observation, finding.times)
        sentence = f"{subject} {does}{where}: {observation.summary.rstrip('.')}."
        repeats, peers = finding.repeats, finding.peers
        proof = (
            f"That was so in {repeats.shown} of {count(repeats.runs, 'repeat')}, and in "
            f"{peers.shown} of {peers.runs} comparable launches without it."
        )
        if self.plan.saved:
            proof = f"That is so for {peers.shown} of its {count(peers.runs, 'peer')}."
        return Account(finding, sentence, proof, seen, dict(self._apart(finding, observation)))

    def _apart(self, finding: Finding, seen: Observation) -> Iterator[tuple[str, list[Suspect]]]:
        healthy = [it for it in self.conclusion.peers if it in self.stacks]
        healthy = [it for it in healthy if it not in finding.nodes]
        for node in finding.nodes if healthy else ():
            if node in self.stacks:
                alike = [it for it in healthy if self.kinds.get(it) == self.kinds.get(node)]
                peers = [self.stacks[it] for it in (alike or healthy)[:_MOST_PEERS]]
                clues = seen.summary if seen.verdict.is_failure else ""
                found = sets_apart(self.stacks[node], peers, clues, finding.symptom.slow)
                yield node, found[:_MOST_DIFFERENCES]

    def _about(self, each: Widespread, seen: GroupRan) -> str:
        symptom, observation = each.symptom, seen.checks[each.symptom.check]
        does = _does(symptom, observation, None)
        if each.passes_on is not None:
            opening = (
                f"Each group of {symptom.size} nodes that was tried {does}, and each of "
                f"{each.passes_on} passes"
            )
        elif each.side:
            times = self._slow.get((self._numbers[id(seen)], symptom.check))
            return (
                f"{compressed(each.side)} pass with each other, but a group that joins them to "
                f"others {_does(symptom, observation, times)}: {observation.summary.rstrip('.')}. "
                "They may be in another rack, or behind a bad switch. To find single nodes, search "
                f"each rack by itself{', or raise --tolerance' * symptom.slow}."
            )
        elif symptom.size > 2:
            opening = f"A group of {symptom.size} nodes {does}, and no node was shown to be why"
        elif len(self.plan.nodes) == symptom.size == 2:
            opening = f"The only pair {does}, and it takes a third node to tell whose fault that is"
        else:
            where = "" if self.plan.saved else " in pairs" if symptom.size > 1 else " alone"
            opening = f"Most of the fleet {does}{where}"
        return f"{opening}: {observation.summary.rstrip('.')}."

    def _why_untested(self, node: str, gap: Gap) -> str:
        own = [it for it in reversed(self.launches) if node in it.nodes]
        if gap is Gap.ABSENT and self.plan.cluster == "ssh":
            return "it cannot be reached, or is not among the hosts of --ssh"
        if gap is Gap.ABSENT:
            return "the cluster does not offer it, as when a node is down, drained or cordoned"
        if gap is Gap.LOST:
            return next((it.lost for it in own if it.lost), "its launches were lost")
        if gap is Gap.NOT_RUN:
            missed = (
                seen.summary if name in _SUBJECTS else f"{name} did not run: {seen.summary}"
                for it in own
                for name, seen in it.checks.items()
                if seen.verdict is Verdict.NOT_RUN
            )
            return next(missed, "too few sound nodes were left to run the job")
        if gap is Gap.UNPAIRED:
            return "not tried in a pair, for want of a sound partner"
        return f"a speed had no like node or pair to be compared with ({self.kinds.get(node)})"


def _does(symptom: Symptom, seen: Observation, times: float | None) -> str:
    check = _SUBJECTS.get(symptom.check, symptom.check)
    if symptom.slow:
        how = f"{times:.3g} times slower than its peers" if times else "slower than the fastest"
        return f"is {how} in {check}"
    return f"{_VERBS.get(seen.verdict, 'is too slow in')} {check}"


def _figure(seen: Observation) -> str:
    return show(seen.metric or 0, seen.unit)


def journalled_result(journal: Journal) -> FleetResult:
    plan = [NodesPlanned((), (), 0), *journal.read(NodesPlanned)][-1]
    concluded = next((it.conclusion for it in journal.read(NodesConcluded)), None)
    stacks = {it.node: it.stack for it in journal.read(NodeDescribed)}
    launches = sorted(journal.read(GroupRan), key=lambda it: (it.round, it.nodes))
    return FleetResult(plan, launches, stacks, concluded, why_stopped(journal, bool(concluded)))


def differences_table(node: str, differences: Sequence[Suspect]) -> Table:
    rows = [
        (it.kind.value, it.title, it.new or "(absent)", it.old or "(absent)")
        for it in (each.difference for each in differences)
    ]
    columns = ("", "", node, "its healthy peers")
    return Table(f"What sets {node} apart (listed, not tested)", columns, tuple(rows))


def build_result(found: FleetResult) -> Result:
    """Returns the result, with a case for each node and for each link that is in doubt."""
    accounts = [*found.culprits, *found.suspects]
    sections = [
        Section("At fault", tuple(f"{it.sentence} {it.proof}" for it in found.culprits)),
        Section(
            "Outliers" if found.plan.saved else "Not confirmed",
            tuple(f"{it.sentence} {it.proof}" for it in found.suspects),
        ),
        Section("Of no single node", tuple(it[0] for it in found.widespread)),
        Section("To keep off them", listing="\n".join(it for _, it in found.advice)),
        Section("Hardware", tuple(found.mixed)),
        Section("Not tested", tuple(found.gaps)),
        *(
            Section(f"What sets a node apart, {number}", table=differences_table(*each))
            for number, each in enumerate((x for it in accounts for x in it.apart.items()), 1)
        ),
    ]
    facts = known_facts(
        ("Stopped", found.stopped),
        ("Checks", some_of(found.plan.probes, 8)),
        ("Tried", found.coverage),
    )
    cases = tuple(_cases(found))
    return Result(
        "nodes", found.outcome, found.headline, _document(found), cases, facts, tuple(sections)
    )


def _cases(found: FleetResult) -> Iterator[Case]:
    if found.outcome is Outcome.LISTED:
        yield Case("nodes", "outliers", Status.PASSED, "listed", found.headline)
        return
    for accounts, status in ((found.culprits, Status.FAILED), (found.suspects, Status.ERROR)):
        for it in accounts:
            detail = "\n".join([it.proof, evidence_text(asdict(it.observation))]).strip()
            word = "slow" if it.finding.symptom.slow else it.observation.verdict.value
            yield Case(
                f"{it.finding.kind}s", it.name, status, word, it.sentence, detail, it.seen.log
            )
    for sentence, seen, observation in found.widespread:
        name = f"groups of {len(seen.nodes)}"
        yield Case("fleet", name, Status.FAILED, observation.verdict.value, sentence, log=seen.log)
    for sentence in [*found.gaps, *filter(None, [found.stopped])]:
        yield Case("fleet", "coverage", Status.ERROR, found.outcome.value, sentence)
    for node in found.conclusion.healthy:
        yield Case("nodes", node, Status.PASSED, "healthy", "It passes as its peers do.")


def _document(found: FleetResult) -> Document:
    reasons = {node: why for why, nodes in found.untested.items() for node in nodes}
    size = len(found.plan.nodes)
    return {
        "schema": 1,
        "job": "nodes",
        "outcome": found.outcome,
        "headline": found.headline,
        "stopped": found.stopped,
        "probes": found.plan.probes,
        "culprits": list(map(_finding, found.culprits)),
        "suspects": list(map(_finding, found.suspects)),
        "widespread": [
            {"probe": each.symptom.check, "size": each.symptom.size, "passes_on": each.passes_on}
            | {"side": each.side, "summary": sentence, "log": seen.log}
            for each, (sentence, seen, _) in zip(
                found.conclusion.widespread, found.widespread, strict=True
            )
        ],
        "gaps": found.gaps,
        "exclude": exclusions(found.excluded),
        "nodes": [
            {"name": node, "state": state, "hardware": found.kinds.get(node)}
            | {"untested": reasons.get(node)}
            for node, state in found.states.items()
        ],
        "pairs": [{"nodes": pair, "state": state} for pair, state in found.pairs.items()],
        "possible_pairs": size * (size - 1) // 2,
        "rounds": found.conclusion.rounds,
        "launches": len(found.launches),
        "slow_from": max(found.plan.tolerance, found.conclusion.noise or 0),
    }


def _finding(account: Account) -> Document:
    finding, symptom = account.finding, account.finding.symptom
    return {
        "kind": finding.kind,
        finding.kind: finding.nodes if finding.nodes[1:] else finding.nodes[0],
        "probe": symptom.check,
        "verdict": Verdict.SLOW if symptom.slow else account.observation.verdict,
        "size": symptom.size,
        "times_slower": finding.times,
        "summary": account.sentence,
        "repeats": asdict(finding.repeats),
        "peers": asdict(finding.peers),
        "chance": finding.chance,
        "log": account.seen.log,
        "differences": [
            {"node": node, "kind": it.kind, "name": it.name, "value": it.new, "usual": it.old}
            for node, its in account.apart.items()
            for it in (each.difference for each in its)
        ],
    }
