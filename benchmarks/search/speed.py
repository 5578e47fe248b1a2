"""CPU time and memory on long histories with merges: `python -m benchmarks.search.speed`."""

import random
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import pairwise, product
from statistics import fmean

from stackbisect.search.engine import Search
from stackbisect.search.model import Options, Step
from tests.search import simulation as sim


def measure(commits: int, branches: int) -> str:
    """One search with 5% wrong answers. A decision's time includes recording the trial before."""
    rng = random.Random(0)
    history = sim.branching(commits, rng, branches)
    culprit = rng.choice(list(history.parents))
    behaviour = sim.flaky(sim.descendants(history, culprit), rng, bad=0.95, good=0.05)
    marks = [time.process_time()]
    search = Search(history, Options())
    marks.append(time.process_time())
    while isinstance(step := search.decide(), Step):
        marks.append(time.process_time())
        search.record(replace(behaviour(step.commits[0]), run_seconds=1.0))
    setup, *decisions = (end - start for start, end in pairwise(marks))
    merges = sum(len(parents) > 1 for parents in history.parents.values())
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return (
        f"| {commits:,} | {branches} | {merges:,} | {setup:.2f} s "
        f"| {1000 * fmean(decisions):.1f} ms ({1000 * max(decisions):.1f}) | {megabytes:.0f} MB |"
    )


def main() -> None:
    print("| commits | open branches | merges | setup | decision, mean (most) | peak memory |")
    print("|---|---|---|---|---|---|")
    for commits, branches in product((10_000, 100_000), (4, 100)):
        # A process of its own, because a process's peak memory never goes down.
        with ProcessPoolExecutor(1) as pool:
            print(pool.submit(measure, commits, branches).result(), flush=True)


if __name__ == "__main__":
    main()
