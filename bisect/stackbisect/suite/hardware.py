"""Describes the network cards and GPUs of this host, as far as like hosts should agree."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

from .proof import tally
from .survey import nvidia_smi, output_of

_OF_A_CARD = {"speed": "Mbit/s", "mtu": "MTU", "operstate": "state"}
_OF_A_PORT = {"state": "state", "phys_state": "physical state", "rate": "rate"}
_OF_A_GPU = {
    "vbios_version": "VBIOS",
    "power.limit": "power limit",
    "clocks.max.sm": "top clock",
    "pcie.link.width.current": "PCIe lanes",
    "ecc.mode.current": "ECC",
    "memory.total": "memory",
}
# Containers add and remove these all the time, under names that are never the same.
_OF_CONTAINERS = re.compile(r"lo$|veth|cali|lxc|docker|br-|cni|flannel|tunl|tap|gke")
_SHAPER = re.compile(r"(?m)^qdisc (tbf|netem|htb|hfsc|cake) \S+ dev (\S+) \S+(?: refcnt \d+)?(.*)")
_COUNTER = re.compile(r" direct_packets_stat \d+")


def describe_hardware(sys_class: Path = Path("/sys/class")) -> dict[str, str]:
    """Returns each card's link, each InfiniBand port's state, any traffic shaping, and the GPUs'
    settings."""
    found = {}
    for card in sorted(sys_class.glob("net/*")):
        if not _OF_CONTAINERS.match(card.name):
            found.update(_read(card, _OF_A_CARD, card.name))
    for adapter in sorted(sys_class.glob("infiniband/*")):
        found.update(_read(adapter, {"fw_ver": "firmware"}, adapter.name))
        for port in sorted(adapter.glob("ports/*")):
            found.update(_read(port, _OF_A_PORT, f"{adapter.name} port {port.name}"))
    for kind, card_name, settings in _SHAPER.findall(output_of(["tc", "qdisc", "show"])):
        found[f"{card_name} shaping"] = kind + _COUNTER.sub("", settings).rstrip()
    return {**found, **_gpu_settings()}


def _read(directory: Path, titles: dict[str, str], subject: str) -> dict[str, str]:
    found = {}
    for name, title in titles.items():
        with suppress(OSError, ValueError):  # A card that is down refuses to give its speed.
            found[f"{subject} {title}"] = (directory / name).read_text().strip()
    return found


def _gpu_settings() -> dict[str, str]:
    query = [f"--query-gpu={','.join(_OF_A_GPU)}", "--format=csv,noheader"]
    printed = output_of([*nvidia_smi(), *query]) if nvidia_smi() else ""
    rows = [line.split(", ") for line in printed.splitlines()]
    columns = zip(*(row for row in rows if len(row) == len(_OF_A_GPU)))
    return {f"GPU {title}": tally(sorted(it)) for title, it in zip(_OF_A_GPU.values(), columns)}
