"""Describes the installed stack and its host, so that two hosts can be compared."""

from __future__ import annotations

import os
import platform
import re
import socket
import sys
from pathlib import Path
from typing import Mapping

from . import libraries
from .adapters.table import VARIABLE_PREFIXES
from .facts import Facts
from .hardware import describe_hardware
from .masking import shown
from .proof import tally

_MATTERS = re.compile(
    r"(NCCL|CUDA|NVIDIA|GLOO|TORCH|PYTORCH|OMPI|OPAL|PMIX|UCX|FI|OMP|MKL|LD|SLURM)_\w+"
    r"|PATH|PYTHONPATH"
)
_DISTRIBUTION = re.compile(r"([^-]+)-([^-]+)(-py[\d.]+)?\.(dist|egg)-info")


def describe_stack(facts: Facts, variables: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """Returns the host's properties, hardware, packages, driver libraries and relevant variables.

    `variables` are those that the user gave, which are listed whatever their names.
    """
    host = {
        "name": socket.gethostname(),
        "system": platform.platform(),
        "python": platform.python_version(),
        "CPU": _cpu_model(),
        "cores": str(len(os.sched_getaffinity(0))),
        "driver": facts.driver or facts.driver_error or "none",
        "GPUs": tally(facts.host_gpus),
        "MPI": facts.mpirun.partition("\n")[0] or "none",
    }
    found = {name: libraries.locate(name) for name in libraries.DRIVER_LIBRARIES}
    matter = [it for it in os.environ if _MATTERS.fullmatch(it) or it.startswith(VARIABLE_PREFIXES)]
    names = sorted({*matter, *variables})
    return {
        "host": host,
        "hardware": describe_hardware(),
        "packages": _packages(),
        "libraries": {**found, "compatibility package": libraries.compatibility_package()},
        "variables": {name: shown(name, os.environ[name]) for name in names},
    }


def _cpu_model() -> str:
    found = re.search(r"(?m)^model name\s*:(.*)", Path("/proc/cpuinfo").read_text(errors="replace"))
    return " ".join(found[1].split()) if found else platform.machine()


def _packages() -> dict[str, str]:
    """Returns each installed package's version.

    It reads the names of their directories, as Python 3.7 has no importlib.metadata.
    """
    packages: dict[str, str] = {}
    for directory in filter(None, sys.path):
        for found in map(
            _DISTRIBUTION.fullmatch, (it.name for it in Path(directory).glob("*-info"))
        ):
            if found:
                packages.setdefault(re.sub(r"[_.]+", "-", found[1]).lower(), found[2])
    return dict(sorted(packages.items()))
