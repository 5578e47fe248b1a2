"""Finds the nodes that suit a cell, with a short job on each until there are enough."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stackbisect.cluster.commands import Listed
from stackbisect.cluster.engine import Engine, NoSuchNodesError
from stackbisect.cluster.orders import Hardware
from stackbisect.cluster.roster import Objection, Roster, Rosters
from stackbisect.config.cell import Cell
from stackbisect.config.placement import gpu_access
from stackbisect.config.slurm import Pool, Request, SlurmFile
from stackbisect.host import Host
from stackbisect.probes.host_names import remember_hosts
from stackbisect.wording import count

_MOST_UNSUITED = 16

Look = Callable[[Request, Sequence[str]], object]
"""Has one of those nodes seen, or raises NoSuchNodesError."""


@dataclass(frozen=True)
class Seat:
    """Where a cell's jobs go: the nodes of `pool` that are like `host`, and have `gpus` each."""

    pool: Pool
    hardware: Hardware
    host: Host
    gpus: int = 0


class Seats:
    def __init__(self, file: SlurmFile, nodes: int, engine: Engine, rosters: Rosters) -> None:
        self._file, self._nodes, self._engine, self._rosters = file, nodes, engine, rosters
        self._turns: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def find(self, cell: Cell, on_gpus: bool, look: Look) -> Seat | str:
        """Or else why there is none."""

        def objection(host: Host) -> str | None:
            why_not = gpu_access(cell, host).why_not if on_gpus else None
            return why_not and why_not.replace("; this host", ", and it").replace("this host", "it")

        reasons = []
        for pool in self._file.gpu_pools(cell) if on_gpus else [self._file.cpu_pool]:
            request = Request(pool, gpus=int(on_gpus))
            with self._turns[request.choice]:
                found = self._find_in(request, objection, look)
            if isinstance(found, Seat):
                return found
            reasons.append(found)
        return "; ".join(dict.fromkeys(reasons)) or "no [[gpus]] of the Slurm file is for the cell"

    def _find_in(self, request: Request, objection: Objection, look: Look) -> Seat | str:
        roster = self._rosters.of(request)
        listed = [it for it in self._engine.nodes(request.pool) if it.gpus >= request.gpus]
        remember_hosts(it.name for it in listed)
        refusals: list[str] = []

        def seen(among: Sequence[str]) -> bool:
            try:
                look(request, among)
            except NoSuchNodesError as error:
                refusals.append(error.why)
                return False
            return True

        while not (node := roster.choose(objection, self._nodes)):
            if len(roster.latest) >= _MOST_UNSUITED + self._nodes and roster.unseen(listed):
                why = self._why_none(request, roster, objection, listed)
                return f"{why} ({len(roster.latest)} of {len(listed)} seen: name yours in [[gpus]])"
            if not any(map(seen, roster.next_looks(listed, objection))):
                why = self._why_none(request, roster, objection, listed)
                return f"{why}: {refusals[-1]}" if refusals and not roster.seen else why
        gpus = self._engine.gpus_of(node, listed) if request.gpus else 0
        return Seat(request.pool, Hardware.of(node.host, request.holds_gpus), node.host, gpus)

    def _why_none(
        self, request: Request, roster: Roster, objection: Objection, listed: Sequence[Listed]
    ) -> str:
        where = self._engine.name_of(request.pool)
        if not listed:
            return f"{where} has no {'GPUs' if request.gpus else 'nodes'}"
        objections = {objection(node.host): node.name for node in reversed(roster.seen)}
        if objections and all(objections):
            why = "; ".join(sorted(f"on {name}, {it}" for it, name in objections.items()))
        elif objections:
            why = f"{where} has no {self._nodes} nodes that suit the cell and are alike"
        else:
            why = f"no node of {where} can take {' '.join(request.options)}"
        down = [node for node in listed if not node.up and node.name not in roster.latest]
        return f"{why} ({count(len(down), 'node')} down or drained)" if down else why
