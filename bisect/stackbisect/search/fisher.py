"""Fisher's exact test."""

import math


def chance_of_so_many(shown: int, runs: int, others_shown: int, others: int) -> float:
    """Returns the chance that `shown` or more of all the failures fall among these `runs`, if they
    fail no more often than the `others`."""
    failures = shown + others_shown
    ways = sum(
        math.comb(failures, ours) * math.comb(runs + others - failures, runs - ours)
        for ours in range(shown, min(failures, runs) + 1)
    )
    return ways / math.comb(runs + others, runs)
