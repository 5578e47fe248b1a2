"""How well bad nodes are found: `python -m benchmarks.search.fleet`.

The peer is a pairing in two rounds: neighbours first, and then the slowest with the fastest. It
names the nodes that failed or were slow in both.
"""

import argparse
from collections.abc import Callable
from statistics import fmean, median

from stackbisect.search.fleet.model import Options
from tests.search.fleet.simulation import Fleet, named, with_bad_nodes

SCENARIOS: dict[str, Callable[[int, int], Fleet]] = {
    "1% bad, 5% noise": lambda size, seed: with_bad_nodes(size, 0.01, seed),
    "none bad, 5% noise": lambda size, seed: with_bad_nodes(size, 0, seed),
    "1% bad, 15% noise": lambda size, seed: with_bad_nodes(size, 0.01, seed, noise=0.15),
    "10% bad, 5% noise": lambda size, seed: with_bad_nodes(size, 0.1, seed),
    "1% bad in half of the launches": lambda size, seed: with_bad_nodes(size, 0.01, seed, rate=0.5),
}


def ours(fleet: Fleet) -> tuple[set[str], int]:
    found = fleet.search()
    return named(found), found.rounds


def two_rounds(fleet: Fleet) -> tuple[set[str], int]:
    order, suspects = list(fleet.nodes), set(fleet.nodes)
    pairs = list(zip(order[::2], order[1::2], strict=False))
    for number in (1, 2):
        launches = fleet.run_round(number, pairs)
        usual = {
            check: median(it.readings[check].cost or float("inf") for it in launches)
            for check in launches[0].readings
        }
        times = {
            node: max(
                (it.cost or float("inf")) / usual[check] for check, it in ran.readings.items()
            )
            for ran in launches
            for node in ran.nodes
        }
        suspects &= {node for node, it in times.items() if it > 1 + Options.tolerance}
        order.sort(key=lambda node: times.get(node, 1))
        pairs = list(zip(order[: len(order) // 2], order[::-1], strict=False))
    return suspects, 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1024)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first", action="store_true", help="only the first scenario")
    args = parser.parse_args()
    print(
        "| fleet | search | runs that name no healthy node | bad nodes named | rounds | launches |"
    )
    print("|---|---|---|---|---|---|")
    for title, make in list(SCENARIOS.items())[: 1 if args.first else None]:
        for name, search in (("stackbisect", ours), ("two rounds", two_rounds)):
            clean, found, planted, rounds, launches = 0, 0, 0, [], []
            for seed in range(args.runs):
                fleet = make(args.nodes, seed)
                bad = {it.nodes[0] for it in fleet.faults}
                blamed, took = search(fleet)
                clean += blamed <= bad
                found, planted = found + len(blamed & bad), planted + len(bad)
                rounds.append(took)
                launches.append(len(fleet.launches))
            share = f"{found / planted:.1%}" if planted else ""
            cost = f"{median(rounds):g}, at most {max(rounds)} | {fmean(launches):,.0f}"
            print(f"| {title} | {name} | {clean / args.runs:.1%} | {share} | {cost} |", flush=True)


if __name__ == "__main__":
    main()
