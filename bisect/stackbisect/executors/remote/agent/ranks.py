"""Starts a node's part of a launch, and tells each process its place."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Any, Callable

from .mirror import Mirror
from .node import interfaces, kill, start
from .spec import Spec

_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.005, 0.04


def run_ranks(
    spec: Spec,
    env: dict[str, str],
    launch: dict[str, Any],
    address: str,
    output: int,
    mirror: Mirror,
    goes_on: Callable[[bool], bool],
) -> int:
    """Runs this node's ranks and mirrors their files. Returns the status of one that failed, or 0.

    `goes_on` is told whether any of them still runs. Ranks fill one node after another.
    """
    size, nodes = launch["ranks"], len(spec.nodes)
    first, end = (-(-size * index // nodes) for index in (spec.index, spec.index + 1))
    env = {
        **env,
        **launch["env"],
        "PATH": f"{env.get('PATH', os.defpath)}:{Path(spec.python[-1]).parent}",
        "STACKBISECT_NODE": spec.nodes[spec.index],
        "STACKBISECT_ADDRESS": address,
        "STACKBISECT_TORCH_STORE": launch["store"],
        "STACKBISECT_SIZE": str(size),
    }
    argv, cwd = [*spec.python, *launch["argv"][1:]], launch["cwd"]
    places = (
        {"STACKBISECT_RANK": str(rank), "STACKBISECT_LOCAL_RANK": str(rank - first)}
        for rank in range(first, end)
    )
    ranks = [start(argv, cwd, {**env, **place}, output) for place in places]
    pause = _POLL_SECONDS
    statuses: list[int | None] = [None] * len(ranks)
    while not any(statuses) and goes_on(None in statuses):
        statuses = [rank.poll() for rank in ranks]
        changed = mirror.push(launch["shared"])
        pause = _POLL_SECONDS if changed else min(1.2 * pause, _SLOWEST_POLL_SECONDS)
        time.sleep(pause)
    for rank in ranks:
        kill(rank)
        rank.wait()
    mirror.push(launch["shared"])
    return next(filter(None, statuses), 0)


def with_place(spec: Spec, env: dict[str, str], master: list[Any], address: str) -> dict[str, str]:
    """Returns the variables for a command that every node runs. The task's own come first."""
    place = {
        "MASTER_ADDR": master[0],
        "MASTER_PORT": master[1],
        "NNODES": len(spec.nodes),
        "NODE_RANK": spec.index,
        "NPROC_PER_NODE": spec.shown or 1,
    }
    place.update({f"PET_{name}": value for name, value in place.items()})  # What torchrun reads.
    # Gloo would look up the node's own name, which often means its loopback.
    place["GLOO_SOCKET_IFNAME"] = env.get("GLOO_SOCKET_IFNAME") or interfaces().get(address, "")
    return {**env, **{name: str(it) for name, it in place.items() if it != ""}, **spec.env}
