"""Starts steps inside a job that is running."""

import math
import os
from collections.abc import Mapping, Sequence

from stackbisect.probes.in_cell.launch.variables import launcher_variables
from stackbisect.process import Command, run

_ANSWER_SECONDS = 30


def variables_for_slurm() -> dict[str, str]:
    """Without those of a job around this process, which sbatch and srun would take for options."""
    inherited = {*launcher_variables(os.environ), "CUDA_VISIBLE_DEVICES"} - {"SLURM_CONF"}
    return {name: value for name, value in os.environ.items() if name not in inherited}


class Steps:
    """`job` has the variables that name the job and its cluster."""

    def __init__(self, job: Mapping[str, str], nodes: Sequence[str]) -> None:
        self.job, self.nodes = job, nodes
        self.variables = {**variables_for_slurm(), **job}

    def srun(self, tasks: int, mpi: str = "none") -> list[str]:
        """Spreads the tasks evenly. They share the job's CPUs and GPUs with their caller."""
        each = math.ceil(tasks / len(self.nodes))
        nodes = self.nodes[: math.ceil(tasks / each)]
        return [
            *("srun", f"--nodelist={','.join(nodes)}", f"--nodes={len(nodes)}"),
            *(f"--ntasks={tasks}", f"--ntasks-per-node={each}", f"--mpi={mpi}"),
            *("--overlap", "--overcommit", "--cpu-bind=none", "--export=ALL", "--unbuffered"),
        ]

    def why_ending(self) -> str:
        """Slurm changes a job's state before it signals the job."""
        argv = ["squeue", f"--jobs={self.job['SLURM_JOB_ID']}", "--states=all", "-h", "-o", "%T"]
        asked = run(Command(argv, _ANSWER_SECONDS, env=self.variables, sealed=True))
        states = asked.output.split() if asked.ok else []
        return "was ended by Slurm" if states and "RUNNING" not in states else ""
