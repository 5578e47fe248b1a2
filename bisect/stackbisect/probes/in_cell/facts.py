"""What the stack has, as far as that decides which checks can run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Mapping, Sequence


@dataclass(frozen=True)
class Facts:
    """`torch` and `horovod` are versions, and `mpirun` and `srun` what they say of themselves.

    Each is empty where absent. `gpus` are those that torch can use, and `host_gpus` those of
    nvidia-smi, or `driver_error` what it says when it fails.
    `slurm` are the caller's variables that srun needs, and `relay` the command that stands in for
    srun in a job of stackbisect's, which has so many `nodes`.
    """

    torch: str = ""
    torch_build: str = ""
    torch_cuda: str = ""
    backends: Sequence[str] = ()
    torchrun: bool = False
    gpus: Sequence[str] = ()
    horovod: str = ""
    horovod_built: Sequence[str] = ()
    frameworks: Sequence[str] = ()
    mpirun: str = ""
    srun: str = ""
    slurm: Mapping[str, str] = field(default_factory=dict)
    relay: Sequence[str] = ()
    nodes: int = 1
    driver: str = ""
    host_gpus: Sequence[str] = ()
    driver_error: str = ""
