"""Imports torch, then Horovod, and writes what each has. It is a process of its own, since
either import may crash."""

from __future__ import annotations

import faulthandler
import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_HOROVOD_PARTS = ("Gloo", "MPI", "NCCL", "CUDA", "ROCm", "CCL", "DDL")
_FRAMEWORKS = ("pytorch_lightning", "lightning")


def main(answer: str) -> None:
    """`importing` stays in the answer if that import never returns."""
    faulthandler.enable()
    facts: dict[str, Any] = {"frameworks": [name for name in _FRAMEWORKS if _is_there(name)]}
    for module, describe in (("torch", _torch), ("horovod", _horovod)):
        if _is_there(module):
            Path(answer).write_text(json.dumps({**facts, "importing": module}))
            facts.update(describe())
    Path(answer).write_text(json.dumps(facts))


def _is_there(module: str) -> bool:
    spec = find_spec(module)
    return bool(spec and spec.origin)  # A mere directory of that name has no origin.


def _torch() -> dict[str, Any]:
    import torch
    import torch.distributed as dist

    backends = ("gloo", "nccl", "mpi") if dist.is_available() else ()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return {
        "torch": str(torch.__version__),
        "torch_build": torch.__config__.show().strip(),
        "torch_cuda": torch.version.cuda or "",
        "backends": [name for name in backends if getattr(dist, f"is_{name}_available")()],
        "torchrun": _is_there("torch.distributed.run"),
        "gpus": [torch.cuda.get_device_name(index) for index in gpus],
    }


def _horovod() -> dict[str, Any]:
    import horovod
    import horovod.torch.mpi_ops as ops  # horovod.torch itself hides a missing extension.

    built = [name for name in _HOROVOD_PARTS if getattr(ops, f"{name.lower()}_built", bool)()]
    return {"horovod": horovod.__version__, "horovod_built": built}
