"""Asks Horovod and torch where this rank is, and has the ranks prove it by gathering."""

from __future__ import annotations

from typing import Any, Sequence

import torch

from . import frameworks
from .world import World


def places(world: World, with_torch: bool, installed: Sequence[str]) -> dict[str, Any]:
    """Each place is a rank, a size, and the launcher's ranks of all who answered."""
    mine = torch.tensor([world.rank])
    found = {}
    if world.hvd:
        world.step("gathering through Horovod")
        found["Horovod"] = [world.hvd.rank(), world.hvd.size(), world.hvd.allgather(mine).tolist()]
    if with_torch:
        dist, group = torch.distributed, world.group("gloo")
        world.step("gathering through torch.distributed")
        gathered = [torch.zeros_like(mine) for _ in range(dist.get_world_size())]
        dist.all_gather(gathered, mine, group=group)
        found["torch"] = [dist.get_rank(), dist.get_world_size(), torch.cat(gathered).tolist()]
    return {"places": found, **frameworks.choices(world, installed)}
