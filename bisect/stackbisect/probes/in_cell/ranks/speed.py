"""Times a collective over message sizes. A size is the whole array's, as in nccl-tests."""

from __future__ import annotations

import time
from typing import Any, Callable, Sequence

import torch

from ..sizes import write_size
from .world import World

_WARM_UPS = 3
_FEWEST_SAMPLES, _MOST_SAMPLES = 11, 41
_BYTES_FOR_EACH_SIZE = 64 << 20
Call = Callable[[], Any]


def measure(world: World, collective: str, backend: str, sizes: Sequence[int]) -> list[Any]:
    """For each size: the bytes really used, and this rank's seconds in each sample."""
    if world.size < 2:
        world.not_run("timing a collective needs two ranks")
    # torch's Gloo and MPI are there to compare with, and take GPU tensors only for some calls.
    on_gpus = backend in ("horovod", "nccl") or (backend, collective) == ("gloo", "allreduce")
    device = world.device if on_gpus else torch.device("cpu")
    make = _through_horovod if backend == "horovod" else _through_torch
    line_up = make(world, "allreduce", backend, torch.zeros(1, device=device))
    measured = []
    for size in sizes:
        share = max(size // 4 // world.size, 1)
        whole = size // 4 or 1 if collective == "allreduce" else share * world.size
        given = torch.empty(share if collective == "allgather" else whole, device=device)
        call = make(world, collective, backend, given)
        samples = min(max(_BYTES_FOR_EACH_SIZE // size, _FEWEST_SAMPLES), _MOST_SAMPLES)
        seconds = []
        for _ in range(_WARM_UPS + samples):
            world.step(f"{collective} of {write_size(size)}")
            given.fill_(world.rank + 1)
            line_up()
            world.synchronize()
            started = time.perf_counter()
            result = call()
            world.synchronize()
            seconds.append(time.perf_counter() - started)
        _verify(result, collective, world.size, whole)
        measured.append([whole * 4, seconds[_WARM_UPS:]])
    return measured


def _verify(result: Any, collective: str, ranks: int, length: int) -> None:
    """A collective that does nothing would be the fastest of all."""
    senders = torch.arange(1, ranks + 1, dtype=result.dtype)
    wanted = senders.sum() if collective == "allreduce" else senders[:, None]
    rows = 1 if collective == "allreduce" else ranks
    if result.numel() != length or not (result.cpu().reshape(rows, -1) == wanted).all():
        raise AssertionError(f"the timed {collective} gives wrong values")


def _through_horovod(world: World, collective: str, backend: str, given: Any) -> Call:
    name = f"{collective}.{given.numel()}"  # As in training, so that Horovod's cache is used.
    if collective == "allreduce":
        return lambda: world.hvd.allreduce_(given, name=name, op=world.hvd.Sum)
    call = world.needs(collective)
    return lambda: call(given, name=name)


def _through_torch(world: World, collective: str, backend: str, given: Any) -> Call:
    dist, group = torch.distributed, world.group(backend)
    if collective == "alltoall" and not hasattr(dist, "all_to_all_single"):
        world.not_run("this torch has no all_to_all_single")
    length = given.numel() * (world.size if collective == "allgather" else 1)
    result = given if collective == "allreduce" else given.new_empty(length)
    pieces = list(result.chunk(world.size))

    def call() -> Any:
        if collective == "allreduce":
            dist.all_reduce(given, group=group)
        elif collective == "allgather":
            dist.all_gather(pieces, given, group=group)
        else:
            dist.all_to_all_single(result, given, group=group)
        return result

    return call
