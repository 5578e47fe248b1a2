"""The variables by which a launcher around the caller would pass for the ranks' own."""

from __future__ import annotations

import re
from typing import Iterable, Mapping

_OF_A_LAUNCHER = re.compile(
    r"(OMPI|ORTE|PRTE|PMIX?|SLURMD?|SRUN|HOROVOD|HYDRA|TORCHELASTIC)_\w+|MPI_LOCALN?RANK\w+"
    r"|((LOCAL|GROUP|ROLE|NODE)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
)
_FOR_SRUN = ("SLURM_CONF", "SLURM_JOB_ID")
# In a Slurm job of stackbisect's: the socket that runs srun for the suite, and how many nodes.
RELAY = "STACKBISECT_RELAY"


def launcher_variables(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if _OF_A_LAUNCHER.fullmatch(name))


def for_srun(env: Mapping[str, str]) -> dict[str, str]:
    """What srun, and nothing else, needs in order to find its cluster and its allocation."""
    return {name: env[name] for name in _FOR_SRUN if name in env}
