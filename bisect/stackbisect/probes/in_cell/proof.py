"""What really ran, and the refusal to pass a run on GPUs that was not one."""

from __future__ import annotations

import re
from collections import Counter
from typing import Mapping, Sequence

from .launch.events import Rank
from .libraries import KINDS
from .outcome import Outcome, wrong
from .plan import Context, Result, Venue
from .topology import INFINIBAND

TRANSPORT = "NCCL transport"
UNUSED = "not used"
_CHANNEL = re.compile(r" via (?:direct )?(shared memory|NET/[^/\s]+|[A-Z][A-Z0-9]+)")
_NETWORK = re.compile(r"NCCL INFO Using network (.+)")


def prove(venue: Venue, context: Context, ranks: Sequence[Rank], nccl_log: str) -> dict[str, str]:
    facts = context.facts
    files = sorted(
        {file for rank in ranks for file in rank.latest.get("loaded", {}).get("files", ())}
    )
    hosts = Counter(rank.latest["started"]["host"] for rank in ranks)
    version = re.search(r"NCCL version (\S+)", nccl_log)
    proof = {
        "device": context.device,
        "world size": str(len(ranks)),
        "launcher": venue.launcher,
        "nodes": str(len(hosts)),
        "GPUs": tally(facts.gpus if context.device == "gpu" else ()),
        "driver": facts.driver or "none",
        TRANSPORT: read_transport(nccl_log),
        "NCCL version": version[1] if version else UNUSED,
    }
    for kind, pattern in KINDS.items():
        of_kind = [file for file in files if re.match(pattern, file.rpartition("/")[2])]
        proof[kind] = ", ".join(of_kind) or "no shared library loaded"
    return {
        **proof,
        "Horovod": facts.horovod or "none",
        "Horovod built with": ", ".join(facts.horovod_built) or "nothing",
        "torch": facts.torch,
        "torch build": facts.torch_build,
    }


def tally(names: Sequence[str]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in Counter(names).items()) or "none"


def read_transport(nccl_log: str) -> str:
    """From NCCL_DEBUG=INFO: the channels that were connected, and the network that was chosen."""
    if "Init COMPLETE" not in nccl_log:
        return UNUSED
    channels = {found.replace("shared memory", "SHM") for found in _CHANNEL.findall(nccl_log)}
    networks = [f"network {name.strip()}" for name in set(_NETWORK.findall(nccl_log))]
    return ", ".join([*sorted(channels), *sorted(networks)]) or "no channel"


def fallback(result: Result, context: Context) -> Outcome | None:
    """Why a job that was meant for GPUs and NCCL does not count as having used them."""
    if context.device != "gpu" or not result.job.needs_nccl:
        return None
    venue, transport = result.job.venue, result.proof[TRANSPORT]
    if any(name in context.settings.sweeps for name, _ in venue.variables):
        return None  # A sweep may turn a transport off on purpose.
    if venue.horovod and "NCCL" not in context.facts.horovod_built:
        summary = "Horovod was built without NCCL, so GPU tensors went through another back end"
        return wrong("fell back from NCCL", summary)
    if venue.ranks > 1 and transport == UNUSED:
        summary = "NCCL never made a communicator, so GPU tensors went through another back end"
        return wrong("fell back from NCCL", summary)
    return sockets_for_infiniband(transport, context.settings.topology)


def sockets_for_infiniband(transport: str, declared: Mapping[str, str]) -> Outcome | None:
    if declared.get("transport") == INFINIBAND and "Socket" in transport:
        did = "used sockets" if "NET/Socket" in transport else "would reach other nodes by sockets"
        summary = f"InfiniBand is required, and NCCL {did} ({transport})"
        return wrong("sockets in place of InfiniBand", summary)
    return None
