"""The values of the HTML page of `nodes`, whose template is reports/templates/nodes.html.j2."""

from collections import defaultdict
from dataclasses import dataclass

from stackbisect.journal.directory import RunDirectory
from stackbisect.report.grid import Standing
from stackbisect.report.html import Page
from stackbisect.report.writer import Report
from stackbisect.workflows.nodes.names import compressed
from stackbisect.workflows.nodes.result import (
    FleetResult,
    Outcome,
    State,
    build_result,
    differences_table,
    journalled_result,
)

_MOST_NAMED = 48  # On the map of nodes. A larger fleet has a square for each.
_MOST_IN_A_TABLE = 24  # On the map of pairs. A larger fleet has a dot for each.
_ACROSS = 32
_STANDINGS = {
    State.BAD: Standing.BAD,
    State.SUSPECT: Standing.UNSURE,
    State.HEALTHY: Standing.GOOD,
    State.UNKNOWN: Standing.ABSENT,
}
_OF_OUTCOMES = {
    Outcome.PASSED: Standing.GOOD,
    Outcome.FAULTY: Standing.BAD,
    Outcome.FAILED: Standing.BAD,
}


@dataclass(frozen=True)
class Square:
    """A node or a pair on a map. `anchor` is that of its account, if it has one."""

    title: str
    standing: Standing
    anchor: str | None


def build_report(run: RunDirectory) -> Report:
    """Returns the result of the search, and the values of nodes.html.j2."""
    found = journalled_result(run.journal)
    accounts = [*found.culprits, *found.suspects]
    anchors = {it.finding.nodes: f"finding-{number}" for number, it in enumerate(accounts)}
    nodes = [
        Square(node, _STANDINGS[state], anchors.get((node,)))
        for node, state in found.states.items()
    ]
    pairs = {
        pair: Square(" and ".join(pair), _STANDINGS[state], anchors.get(pair))
        for pair, state in found.pairs.items()
    }
    is_small = len(nodes) <= _MOST_IN_A_TABLE
    values = {
        "result": found,
        "standing": _OF_OUTCOMES.get(found.outcome, Standing.UNSURE),
        "anchors": anchors,
        "nodes": nodes,
        "rows": [nodes[it : it + _ACROSS] for it in range(0, len(nodes), _ACROSS)]
        * (len(nodes) > _MOST_NAMED),
        "pairs": pairs | {pair[::-1]: it for pair, it in pairs.items()} if is_small else {},
        "dots": {} if is_small else _dots(found),
        "compressed": compressed,
        "differences_table": differences_table,
    }
    return Report(build_result(found), Page(values, len(nodes)))


def _dots(found: FleetResult) -> dict[Standing, str]:
    """Returns an SVG path for the pairs of each standing, the most urgent last. Each pair is drawn
    on both sides of the diagonal, so that a bad node shows as a row."""
    places = {node: place for place, node in enumerate(found.plan.nodes)}
    paths: dict[Standing, list[str]] = defaultdict(list)
    for pair, state in found.pairs.items():
        one, other = (places[it] for it in pair)
        paths[_STANDINGS[state]].append(f"M{one} {other}h0M{other} {one}h0")
    return {it: "".join(paths[it]) for it in sorted(paths, reverse=True)}
