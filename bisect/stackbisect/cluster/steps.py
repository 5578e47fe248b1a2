"""Starts steps inside a job that is running."""

import math
import os
import re
from collections.abc import Mapping, Sequence

from stackbisect.probes.in_cell.launch.variables import launcher_variables
from stackbisect.process import Command, Completed, run

_ANSWER_SECONDS = 30
_CANCELLED = re.compile(r"\*\*\* STEP (\S+) ON \S+ CANCELLED AT \S+ \*\*\*")
# Slurm says the same when it ends a step because a task failed, or because srun was told to.
_OF_ITS_OWN = re.compile(
    r"tasks? [\d,-]+: (?!Killed|Terminated)|MPI_A(BORT|bort)|[Tt]erminating Step|forcing job term"
)


def why_a_step_was_lost(completed: Completed) -> str:
    """For a command that runs srun itself, of whose steps there is only the output."""
    cancelled = None if completed.ok or completed.timed_out else _CANCELLED.search(completed.output)
    is_lost = cancelled and not _OF_ITS_OWN.search(completed.output)
    return f"had its step {cancelled[1]} cancelled" if cancelled and is_lost else ""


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
