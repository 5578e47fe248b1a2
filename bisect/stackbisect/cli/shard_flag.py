"""`--shard I/N`, for the commands that run over a matrix."""

import argparse
import re
from collections.abc import Callable

from stackbisect.config.shards import Shard

MOST_SHARDS = 10_000


def add_shard_flag(add: Callable[..., object]) -> None:
    add(
        "--shard",
        type=_shard,
        metavar="I/N",
        help="only the Ith of N parts of the cells; `report --merge` joins the runs",
    )


def _shard(text: str) -> Shard:
    found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= MOST_SHARDS:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not I/N, such as 2/4, with I from 1 to N and N up to {MOST_SHARDS:,}"
        )
    return Shard(int(found[1]), int(found[2]))
