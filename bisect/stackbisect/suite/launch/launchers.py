"""The table of launchers, and the variables that they set.

A launcher that comes with a framework is defined in that framework's adapter.
"""

from __future__ import annotations

import re
import socket
import sys
from pathlib import Path
from typing import Iterable, Mapping

from .. import mpi
from ..adapters.table import ADAPTERS, VARIABLE_PREFIXES
from ..facts import TORCH, Facts
from ..plan import Invocation, Launcher

_OF_A_LAUNCHER = re.compile(
    r"(OMPI|ORTE|PRTE|PMIX?|SLURMD?|SRUN|HYDRA|TORCHELASTIC)_\w+|MPI_LOCALN?RANK\w+"
    r"|((LOCAL|GROUP|ROLE|NODE)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
)
_FOR_SRUN = ("SLURM_CONF", "SLURM_JOB_ID")
# In a job of stackbisect's: the socket that starts ranks for the suite, how many nodes there are,
# and `AGENT` unless srun does it.
RELAY = "STACKBISECT_RELAY"
RELAYED = "STACKBISECT_RELAYED"  # What a launch tells the relay, as JSON.
AGENT = "agent"  # The launcher across nodes that share no files, which the agents mirror.
ENTRY = Path(__file__).parents[1] / "entry.py"
_QUEUE_SECONDS = 30


def launcher_variables(names: Iterable[str]) -> list[str]:
    """Returns those of the names that a launcher or a framework reads a rank's place from."""
    return sorted(
        it for it in names if it.startswith(VARIABLE_PREFIXES) or _OF_A_LAUNCHER.fullmatch(it)
    )


def for_srun(env: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that srun needs in order to find its cluster and its allocation."""
    return {name: env[name] for name in _FOR_SRUN if name in env}


def _mpirun(ranks: int, facts: Facts) -> Invocation:
    if "Open MPI" not in facts.mpirun and "OpenRTE" not in facts.mpirun:
        return Invocation(["mpirun", "-np", str(ranks), sys.executable])
    flags = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", str(ranks)]
    return Invocation(["mpirun", *flags, sys.executable], mpi.open_mpi_variables(ranks))


def _torchrun(ranks: int, facts: Facts) -> Invocation:
    with socket.socket() as placeholder:  # The default port would collide with another trial's.
        placeholder.bind(("127.0.0.1", 0))
        port = placeholder.getsockname()[1]
    module = ["torch.distributed.run", "--monitor_interval=0.2", "--max_restarts=0"]
    if not facts.torchrun:  # Its forerunner, before torch 1.9.
        module = ["torch.distributed.launch", "--use_env"]
    flags = [f"--nproc_per_node={ranks}", f"--master_port={port}"]
    return Invocation([sys.executable, "-m", *module, *flags], {"OMP_NUM_THREADS": "1"})


def _srun(ranks: int, facts: Facts) -> Invocation:
    with_mpi = _joins_by_srun(facts) != TORCH
    if facts.relay:
        mpi_type = "pmix" if with_mpi else "none"
        return Invocation([*facts.relay, str(ranks), mpi_type, sys.executable], relayed=True)
    flags = [f"--ntasks={ranks}", "--overcommit", "--cpu-bind=none", "--export=ALL", "--unbuffered"]
    # As variables, which a Slurm that lacks them ignores, and which --env can replace.
    env = {"SLURM_OVERLAP": "1", "SLURM_IMMEDIATE": str(_QUEUE_SECONDS), **facts.slurm}
    if with_mpi:
        env["SLURM_MPI_TYPE"] = "pmix"
    return Invocation(["srun", *flags, sys.executable], env)


def _joins_by_mpi(facts: Facts) -> str:
    """Returns the first framework that finds its world through MPI, or else plain torch."""
    return next((name for name, build in facts.frameworks.items() if build.joins_by_mpi), TORCH)


def _joins_by_srun(facts: Facts) -> str:
    return _joins_by_mpi(facts) if "pmix" in facts.srun else TORCH


def _why_no_torchrun(facts: Facts) -> str:
    return "" if facts.build(TORCH).features else "torch was built without torch.distributed"


def _why_no_srun(facts: Facts) -> str:
    return "" if facts.srun else "there is no working srun on PATH"


LAUNCHERS = {
    **{name: it for adapter in ADAPTERS.values() for name, it in adapter.launchers().items()},
    "mpirun": Launcher(_mpirun, mpi.why_no_mpirun, _joins_by_mpi, mpi.PLACES),
    "torchrun": Launcher(
        _torchrun, _why_no_torchrun, lambda facts: TORCH, [("RANK", "WORLD_SIZE", "LOCAL_RANK")]
    ),
    "srun": Launcher(
        _srun, _why_no_srun, _joins_by_srun, [("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID")]
    ),
}
NO_LAUNCHER = "none"  # For one process that may start ranks of its own.
_PLAIN_PYTHON = Launcher(
    lambda ranks, facts: Invocation([sys.executable]),
    lambda facts: "",
    lambda facts: TORCH,
    [("", "", "")],
)
_BY_AGENTS = Launcher(
    lambda ranks, facts: Invocation([*facts.agent, str(ranks), "none", sys.executable], {}, True),
    lambda facts: "",
    lambda facts: TORCH,
    [("STACKBISECT_RANK", "STACKBISECT_SIZE", "STACKBISECT_LOCAL_RANK")],
)
EVERY_LAUNCHER = {**LAUNCHERS, NO_LAUNCHER: _PLAIN_PYTHON, AGENT: _BY_AGENTS}
"""With those that only stackbisect chooses."""
BARE_LAUNCHERS = ("srun", AGENT)  # They tell a rank its place, and not where the others are.


def launcher_named(name: str) -> Launcher:
    return EVERY_LAUNCHER[name]
