"""The search of a fleet: nodes alone and in pairs, and then all together if that is asked for."""

from dataclasses import replace

from stackbisect.search.fleet.model import Conclusion, History, Names, Options, RunRound
from stackbisect.search.fleet.rounds import alone_and_in_pairs
from stackbisect.search.fleet.scale import ScaleSearch


def search(nodes: Names, options: Options, run_round: RunRound) -> Conclusion:
    """Returns what is wrong with the nodes. The same launches always lead to the same rounds."""
    history = History(run_round)
    if options.least_nodes > 2:
        return _at_scale(Conclusion(healthy=nodes), nodes, options, history)
    found = alone_and_in_pairs(nodes, options, history)
    if not options.at_scale:
        return found
    if not any(it.readings or it.lost for it in history.launches):  # It asks for more nodes.
        return _at_scale(Conclusion(healthy=nodes), nodes, replace(options, least_nodes=3), history)
    ends = {it.nodes[0] for it in found.culprits}
    sound = tuple(it for it in found.healthy if it not in ends)
    return _at_scale(found, sound, options, history) if sound[2:] else found


def _at_scale(found: Conclusion, nodes: Names, options: Options, history: History) -> Conclusion:
    scale = ScaleSearch(nodes, options, history)
    scale.run()
    named = {it.nodes[0] for it in scale.culprits if not it.nodes[1:]}
    gaps = dict.fromkeys(scale.nodes, scale.gap) if scale.gap else {}
    healthy = tuple(it for it in found.healthy if it not in named and it not in gaps)
    return replace(
        found,
        culprits=(*found.culprits, *scale.culprits),
        widespread=tuple(scale.widespread),
        gaps={**found.gaps, **gaps},
        healthy=() if scale.widespread else healthy,
        rounds=history.rounds,
    )
