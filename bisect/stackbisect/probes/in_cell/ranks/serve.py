"""A rank's life: join the others, then do each job when the supervisor orders it."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any, Sequence

from .. import libraries
from ..launch.events import Reporter, order
from ..outcome import NotRunError
from .world import World


def serve(
    directory: Path,
    plan: dict[str, Any],
    reporter: Reporter,
    place: tuple[int, int, int],
    leaked: Sequence[str],
) -> None:
    world = World(plan, place, directory, reporter, leaked)
    if plan["horovod"]:
        world.step("hvd.init")
        world.hvd = importlib.import_module("horovod.torch")
        world.hvd.init()
    reporter.report("loaded", files=libraries.loaded())
    reporter.report("ready", horovod=world.hvd and [world.hvd.rank(), world.hvd.size()])
    for number, (function, arguments) in enumerate(plan["jobs"]):
        world.wait_for(order(number))
        world.step("")
        module, _, name = function.partition(".")
        work = getattr(importlib.import_module(f"{__package__}.{module}"), name)
        try:
            done = {"report": work(world, **arguments)}
        except NotRunError as error:
            done = {"lacks": str(error)}
        world.step("")  # Ahead of any rank that is still in the job.
        reporter.report("loaded", files=libraries.loaded())
        reporter.report("done", job=number, **done)
    world.wait_for(order(len(plan["jobs"])))
    if world.hvd:
        world.step("hvd.shutdown")
        world.hvd.shutdown()
    if world.has_groups:
        importlib.import_module("torch.distributed").destroy_process_group()
