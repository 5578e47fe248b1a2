"""Ranks nodes that were each measured once, and cannot be tried again."""

from collections.abc import Sequence

from stackbisect.search.fleet.model import Conclusion, Finding, Launch, Options, Widespread
from stackbisect.search.fleet.rounds import gaps_of
from stackbisect.search.fleet.suspects import Evidence


def rank_outliers(launches: Sequence[Launch], options: Options) -> Conclusion:
    """Returns the outliers as `unconfirmed`: those that fail first, and then the slowest."""
    nodes = [it.nodes[0] for it in launches]
    evidence = Evidence(nodes, launches, options)
    findings = [it.finding for it in evidence.suspects]
    common = evidence.on_most(findings)
    failures = {it.nodes: sum(each.failed for each in it.readings.values()) for it in launches}

    def rank(it: Finding) -> tuple[bool, float]:
        return it.symptom.slow, -(it.times or failures[it.nodes])

    outliers = sorted((it for it in findings if it.symptom not in common), key=rank)
    gaps = gaps_of(nodes, launches, evidence, in_pairs=False)
    odd = {*(it.nodes[0] for it in outliers), *gaps}
    return Conclusion(
        unconfirmed=tuple(outliers),
        widespread=(*evidence.widespread, *map(Widespread, common)),
        gaps=gaps,
        healthy=tuple(it for it in nodes if it not in odd),
        noise=evidence.noise,
    )
