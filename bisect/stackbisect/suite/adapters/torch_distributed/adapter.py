"""torch.distributed as the suite sees it: its build, its back ends, and its ranks under srun."""

from __future__ import annotations

import socket
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Sequence

from ...facts import TORCH, Build, Facts
from ...outcome import NotRunError
from ...plan import Check, Context, LaunchConfig
from ...rendezvous import Rendezvous
from ..base import Adapter, Backend
from . import checks

_BACKENDS = ("nccl", "gloo", "mpi")


class TorchDistributed(Adapter):
    """There is nothing to start: a rank joins torch.distributed in its first `world.group()`."""

    name = title = TORCH

    def describe(self) -> Build:
        import torch
        import torch.distributed as dist

        known = _BACKENDS if dist.is_available() else ()
        built = [name for name in known if getattr(dist, f"is_{name}_available")()]
        details = torch.__config__.show().strip()
        return Build(str(torch.__version__), built, details, has_nccl="nccl" in built)

    def checks(self) -> Sequence[Check]:
        families = (checks.communication, checks.torch_family, checks.node_family)
        return [check for family in families for check in family(self.configure)]

    def training_checks(self) -> Sequence[Check]:
        return checks.training(self.configure)

    def backends(self) -> dict[str, Backend]:
        function = "adapters.torch_distributed.speed.measure"
        return {
            name: Backend(partial(self.configure, backend=name), function, uses_nccl=name == "nccl")
            for name in _BACKENDS
        }

    def proof(self, build: Build) -> dict[str, str]:
        return {"torch": build.version, "torch build": build.details}

    def needs_rendezvous(self, facts: Facts, is_program: bool) -> bool:
        return is_program  # The suite's own jobs join through a file.

    def rendezvous(self, directory: Path, rank: int, size: int, needed: bool) -> Rendezvous:
        return (_TorchrunRendezvous if needed else Rendezvous)(directory, rank, size)

    def configure(self, context: Context, backend: str = "") -> LaunchConfig:
        """Returns the launch for a back end; by default, for the one that suits the device."""
        self.require(context.facts)
        backend = backend or ("nccl" if context.device == "gpu" else "gloo")
        if backend not in context.facts.build(TORCH).features:
            raise NotRunError(f"torch was built without the {backend} back end")
        if backend == "nccl" and context.device != "gpu":
            raise NotRunError("NCCL needs GPUs")
        if backend == "mpi":
            return replace(self.configure_under("mpirun", context), backend="mpi")
        return super().configure(context)


class _TorchrunRendezvous(Rendezvous):
    """Gives a rank the variables that torchrun would."""

    def variables(self, nodes: Sequence[str], address: str, interface: str) -> dict[str, object]:
        with socket.socket() as placeholder:
            placeholder.bind((address, 0))
            master = self.gather("master", placeholder.getsockname())[0]
        return {
            "MASTER_ADDR": master[0],
            "MASTER_PORT": master[1],
            "RANK": self.rank,
            "WORLD_SIZE": self.size,
            "LOCAL_RANK": nodes[: self.rank].count(nodes[self.rank]),
            "LOCAL_WORLD_SIZE": nodes.count(nodes[self.rank]),
        }
