"""Saves a sharded training with torch.distributed.checkpoint, and resumes it in a new model."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from ...ranks import training
from ...ranks.comparisons import Case, Comparisons
from ...ranks.world import World
from .features import require_numpy, whole_mesh
from .sharding import fully_shard, require_fsdp

_STEPS_OF_A_STAGE = 2
# How far an element may be from that of the reference. GPUs may multiply in TF32.
_ROUNDING = {"cpu": 1e-4, "cuda": 2e-2}


def resume(world: World, on_fewer_ranks: bool) -> dict[str, Any]:
    """Trains in stages, each of which loads what the one before saved.

    What is loaded must be exactly what was saved, and each stage must end where a single process
    does that never stopped. With `on_fewer_ranks`, the middle one of three has a smaller world.
    """
    if on_fewer_ranks and world.size < 2:
        world.not_run("a change of the world's size needs two ranks")
    if not world.shares_files:
        world.not_run("a checkpoint needs a file system that the nodes share")
    require_fsdp(world)
    require_numpy(world)
    fewer = max(it for it in range(1, world.size // 2 + 1) or [1] if world.size % it == 0)
    sizes = [world.size, *[fewer] * on_fewer_ranks, world.size]
    title = "resuming with " + ", then ".join(map(str, sizes)) + " ranks"
    comparisons = Comparisons(world, title if on_fewer_ranks else "resuming")
    reference = _Training(world, training.make("layers", world.size)[0].double())
    saved: dict[str, Any] = {}
    for stage, size in enumerate(sizes):
        world.step(f"stage {stage + 1}, on {size} of {world.size} ranks")
        reference.train(stage)
        mesh = _mesh(world, size)
        if mesh is None:
            saved = {}
        else:
            model = training.make("layers", world.size)[0].to(world.device)
            fully_shard(model, mesh)
            sharded = _Training(world, model, mesh)
            if stage:
                sharded.load(stage - 1)
                _compare(comparisons, sharded.state(), saved, f"as loaded in stage {stage + 1}", 0)
            sharded.train(stage)
            saved, allowed = sharded.state(), _ROUNDING[world.device.type]
            _compare(comparisons, saved, reference.state(), f"after stage {stage + 1}", allowed)
            sharded.save(stage)
        everyone = torch.zeros(1, device=world.device)
        dist.all_reduce(everyone, group=world.group())  # No rank loads before it is all saved.
        world.synchronize()
    return comparisons.report()


def _mesh(world: World, size: int) -> Any:
    """Returns the mesh of the first `size` ranks, or None on the others."""
    from torch.distributed.device_mesh import DeviceMesh

    if size == world.size:
        return whole_mesh(world)
    group = dist.new_group(list(range(size)))
    return DeviceMesh.from_group(group, world.device.type) if world.rank < size else None


def _compare(
    comparisons: Comparisons,
    observed: dict[str, Any],
    expected: dict[str, Any],
    when: str,
    allowed: float,
) -> None:
    for name, right in expected.items():
        if name in observed:
            case = Case("float32", tuple(right.shape))
            comparisons.compare(
                case, observed[name], right.cpu(), note=f"{name} {when}", within=allowed
            )
        else:
            comparisons.expect(f"{name} {when}", "nothing", "a tensor", "state")


class _Training:
    """A model and its optimizer, on a mesh or else in this process alone."""

    def __init__(self, world: World, model: Any, mesh: Any = None) -> None:
        self._world, self._model, self._mesh = world, model, mesh
        # With the usual eps, Adam would blow up the rounding of a gradient that is near 0.
        self._optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, eps=0.1)

    def train(self, stage: int) -> None:
        """Takes a stage's steps. Each has the same data, however many ranks share it."""
        world, weight = self._world, next(self._model.parameters())
        batch = training.whole_batch(training.make("layers", world.size)[1])
        for step in range(stage * _STEPS_OF_A_STAGE, (stage + 1) * _STEPS_OF_A_STAGE):
            data = [it.to(weight.device, weight.dtype) for it in batch(0, world.size, step)]
            if self._mesh is not None:
                data = [it.chunk(self._mesh.size())[world.rank] for it in data]
            self._optimizer.zero_grad()
            self._model(*data).backward()
            self._optimizer.step()

    def state(self) -> dict[str, Any]:
        """Returns a whole copy of each parameter and of the optimizer's state for it."""
        state = {}
        for name, parameter in self._model.named_parameters():
            state[name] = parameter
            for key, value in sorted(self._optimizer.state[parameter].items()):
                state[f"Adam's {key} of {name}"] = value
        device = self._world.device
        return {name: training.whole(it).clone().to(device) for name, it in state.items()}

    def save(self, stage: int) -> None:
        from torch.distributed import checkpoint

        self._world.step(f"saving stage {stage + 1}")
        checkpoint.save(self._state_dict(), **self._place(stage))

    def load(self, stage: int) -> None:
        from torch.distributed import checkpoint
        from torch.distributed.checkpoint.state_dict import set_state_dict

        self._world.step(f"loading stage {stage + 1}")
        state = self._state_dict()
        checkpoint.load(state, **self._place(stage))
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self._model, self._optimizer, **parts)

    def _state_dict(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_state_dict

        return dict(zip(("model", "optimizer"), get_state_dict(self._model, self._optimizer)))

    def _place(self, stage: int) -> dict[str, Any]:
        directory = self._world.scratch / f"stage-{stage}"
        return {"checkpoint_id": str(directory), "process_group": self._mesh.get_group()}
