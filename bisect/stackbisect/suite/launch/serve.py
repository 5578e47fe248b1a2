"""A rank's main loop: it starts the framework, and runs each job when the supervisor signals."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any, Sequence

from .. import imports, libraries
from ..adapters.table import ADAPTERS
from ..events import Reporter, job_signal
from ..outcome import NotRunError
from ..ranks.world import World


def serve(
    directory: Path,
    plan: dict[str, Any],
    reporter: Reporter,
    place: tuple[int, int, int],
    leaked: Sequence[str],
) -> None:
    world = World(plan, place, directory, reporter, leaked)
    adapter = ADAPTERS[plan["framework"]]
    session = world.session = adapter.start(world)
    world.modules = dict.fromkeys(it.alias for it in ADAPTERS.values() if it.alias)
    if session and adapter.alias:
        world.modules[adapter.alias] = session.module
    reporter.report("loaded", files=libraries.loaded())
    facts = imports.on_a_rank(adapter.name) if plan["describes"] else None
    reporter.report("ready", place=session and [session.rank, session.size], facts=facts)
    for number, (function, arguments) in enumerate(plan["jobs"]):
        world.wait_for(job_signal(number))
        world.job = number
        world.step("")
        module, _, name = function.rpartition(".")
        work = getattr(importlib.import_module(f"..{module}", __package__), name)
        try:
            done = {"report": work(world, **arguments)}
        except NotRunError as error:
            done = {"lacks": str(error)}
        world.step("")  # Ahead of any rank that is still in the job.
        reporter.report("loaded", files=libraries.loaded())
        reporter.report("done", job=number, **done)
    world.wait_for(job_signal(len(plan["jobs"])))
    if session:
        session.shut_down()
    if world.has_groups:
        importlib.import_module("torch.distributed").destroy_process_group()
