"""What an agent is told to do, and the files in which it says how far it has got."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

OUTPUT, STATE, HEARD, STOP = "output", "state.json", "heard", "stop"
MARK = "stackbisect-agent: "  # Sets the agent's lines apart from what a login prints.


@dataclass
class Spec:
    """One node's part of a task. It holds secrets, and so is never written to a file.

    The node is number `index` of `nodes`, and the first leads. With `everywhere`, each node runs
    `argv`. Otherwise only the lead does, and it may ask for ranks, which start with `python`.
    """

    argv: list[str]
    cwd: str
    timeout: float
    abandon_seconds: float
    nodes: list[str]
    index: int = 0
    everywhere: bool = False
    python: list[str] = field(default_factory=list)
    # Added to the node's variables, or only to those that match `inherited` if that is given.
    env: dict[str, str] = field(default_factory=dict)
    inherited: str | None = None
    # Search paths whose entries come before the node's own.
    paths: dict[str, str] = field(default_factory=dict)
    # `gpus` has each GPU's lock and its name for CUDA. It leases `held` of them, and shows `shown`.
    gpus: list[list[str]] = field(default_factory=list)
    held: int = 0
    shown: int = 0
    # The launch's directories lie in `scratch`. The opens of the `watched` files are reported, and
    # the file `stamp` is touched as the task starts.
    scratch: str = ""
    watched: list[str] = field(default_factory=list)
    stamp: str | None = None
    # Where the lead listens, and the key that signs what the nodes say to each other.
    addresses: list[str] = field(default_factory=list)
    port: int = 0
    key: str = ""
    # This node's path for each that the lead has in another place.
    places: dict[str, str] = field(default_factory=dict)

    def from_lead(self, data: bytes) -> bytes:
        return _replaced(data, self.places)

    def for_lead(self, data: bytes) -> bytes:
        return _replaced(data, {own: theirs for theirs, own in self.places.items()})


def _replaced(data: bytes, paths: dict[str, str]) -> bytes:
    new = {os.fsencode(old): os.fsencode(it) for old, it in paths.items()}
    longest_first = b"|".join(map(re.escape, sorted(new, key=len, reverse=True)))
    return (
        re.sub(rb"(?:%s)(?![\w.-])" % longest_first, lambda it: new[it[0]], data) if new else data
    )


class LostError(Exception):
    """The task was disturbed. The arguments are how, and the nodes that may be at fault."""


def read_state(directory: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((directory / STATE).read_bytes()))
    except (OSError, ValueError):
        return {}


def update_state(directory: Path, **fields: Any) -> None:
    """Adds to the state. The guard and its child take turns at this, and never overlap."""
    partial = directory / f"{STATE}.partial"
    partial.write_text(json.dumps({**read_state(directory), **fields}))
    partial.replace(directory / STATE)
