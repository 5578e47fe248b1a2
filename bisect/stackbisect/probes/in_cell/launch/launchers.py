"""The launchers: the command that starts N ranks, and the variables that tell a rank its place."""

from __future__ import annotations

import os
import socket
import sys
from dataclasses import dataclass, field
from typing import Callable, Mapping, Sequence

from ..facts import Facts

_QUEUE_SECONDS = 30


@dataclass(frozen=True)
class Invocation:
    """The ranks' Python script and its arguments follow `argv`.

    Ranks that are `relayed` start with the suite's first variables, and not with the launcher's.
    """

    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    relayed: bool = False


@dataclass(frozen=True)
class Launcher:
    """Each of `places` names the variables for rank, size and local rank."""

    command: Callable[[int, Facts], Invocation]
    why_absent: Callable[[Facts], str]
    starts_horovod: Callable[[Facts], bool]
    places: Sequence[tuple[str, str, str]]

    def place(self, env: Mapping[str, str]) -> tuple[int, int, int]:
        """-1 for what the launcher does not say."""
        names = next((names for names in self.places if names[0] in env), self.places[0])
        rank, size, local = (int(env[it]) if env.get(it, "").isdigit() else -1 for it in names)
        return rank, size, local


def _horovodrun(controller: str, ranks: int, facts: Facts) -> Invocation:
    # By module: the horovodrun on PATH may belong to another Python.
    horovodrun = [sys.executable, "-W", "ignore::RuntimeWarning", "-m", "horovod.runner.launch"]
    placement = ["-np", str(ranks), "-H", f"localhost:{ranks}", f"--{controller}"]
    env = _open_mpi_variables(ranks) if controller == "mpi" else {}
    return Invocation([*horovodrun, *placement, sys.executable], env)


def _mpirun(ranks: int, facts: Facts) -> Invocation:
    if "Open MPI" not in facts.mpirun and "OpenRTE" not in facts.mpirun:
        return Invocation(["mpirun", "-np", str(ranks), sys.executable])
    flags = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", str(ranks)]
    return Invocation(["mpirun", *flags, sys.executable], _open_mpi_variables(ranks))


def _open_mpi_variables(ranks: int) -> dict[str, str]:
    # It would look for ssh even to start ranks here, and spin on cores that other ranks need.
    crowded = ranks >= len(os.sched_getaffinity(0))
    return {"OMPI_MCA_plm": "isolated", "OMPI_MCA_mpi_yield_when_idle": str(int(crowded))}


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
    if facts.relay:
        mpi = "pmix" if _srun_starts_horovod(facts) else "none"
        return Invocation([*facts.relay, str(ranks), mpi, sys.executable], relayed=True)
    flags = [f"--ntasks={ranks}", "--overcommit", "--cpu-bind=none", "--export=ALL", "--unbuffered"]
    # As variables, which a Slurm that lacks them ignores, and which --env can replace.
    env = {"SLURM_OVERLAP": "1", "SLURM_IMMEDIATE": str(_QUEUE_SECONDS), **facts.slurm}
    if _srun_starts_horovod(facts):
        env["SLURM_MPI_TYPE"] = "pmix"
    return Invocation(["srun", *flags, sys.executable], env)


def _srun_starts_horovod(facts: Facts) -> bool:
    return "MPI" in facts.horovod_built and "pmix" in facts.srun


def _why_no_horovodrun(controller: str, facts: Facts) -> str:
    if not facts.horovod:
        return "Horovod is not installed"
    if controller not in facts.horovod_built:
        return f"Horovod was built without {controller}"
    return _why_no_mpirun(facts) if controller == "MPI" else ""


def _why_no_mpirun(facts: Facts) -> str:
    return "" if facts.mpirun else "there is no working mpirun on PATH"


_MPI_PLACES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
)
LAUNCHERS = {
    "horovodrun-gloo": Launcher(
        lambda ranks, facts: _horovodrun("gloo", ranks, facts),
        lambda facts: _why_no_horovodrun("Gloo", facts),
        lambda facts: True,
        [("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK")],
    ),
    "horovodrun-mpi": Launcher(
        lambda ranks, facts: _horovodrun("mpi", ranks, facts),
        lambda facts: _why_no_horovodrun("MPI", facts),
        lambda facts: True,
        _MPI_PLACES,
    ),
    "mpirun": Launcher(
        _mpirun, _why_no_mpirun, lambda facts: "MPI" in facts.horovod_built, _MPI_PLACES
    ),
    "torchrun": Launcher(
        _torchrun,
        lambda facts: "" if facts.backends else "torch was built without torch.distributed",
        lambda facts: False,
        [("RANK", "WORLD_SIZE", "LOCAL_RANK")],
    ),
    "srun": Launcher(
        _srun,
        lambda facts: "" if facts.srun else "there is no working srun on PATH",
        _srun_starts_horovod,
        [("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID")],
    ),
}
