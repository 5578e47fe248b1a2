"""The JSON files in a job's directory: the spec that its agent reads, and the result it writes."""

import sys
from dataclasses import dataclass
from pathlib import Path

from stackbisect.executors.hardware import Hardware
from stackbisect.model.errors import ExitCode, StackbisectError, UsageError
from stackbisect.system.host import Node
from stackbisect.system.process import Command, Completed

SPEC, RESULT, OUTPUT, AGENT_LOG = "spec.json", "result.json", "output.log", "agent.log"


@dataclass(frozen=True)
class JobCommand:
    """The command that a job runs, provided that its nodes have this `hardware`, if any is given.

    Its first `prefix_length` words enter the cell's environment, so each rank starts with them too.
    With `own_srun`, the command gets the job's variables and starts any ranks itself.
    """

    command: Command
    prefix_length: int
    hardware: Hardware | None
    own_srun: bool = False


@dataclass(frozen=True)
class JobSpec:
    """What the agent is to do: describe its nodes, check that each sees the `paths`, and run the
    `work` if there is any."""

    nodes: int
    with_gpus: bool
    paths: tuple[Path, ...] = ()
    work: JobCommand | None = None


@dataclass(frozen=True)
class JobError:
    """A StackbisectError from a node, in a form that can be written as JSON."""

    cause: str
    remedy: str
    exit_code: ExitCode

    def as_exception(self) -> StackbisectError:
        kind = UsageError if self.exit_code is ExitCode.USAGE else StackbisectError
        error = kind(self.cause, self.remedy)
        error.exit_code = self.exit_code
        return error


@dataclass(frozen=True)
class JobResult:
    """What the agent saw: the job's nodes, and how its command `completed`.

    `completed` is None if the nodes had other hardware than the spec's, after an `error`, and if
    Slurm disturbed the job. `why_lost` then says how, as a phrase that follows "Slurm job N".
    """

    job: str
    nodes: tuple[Node, ...] = ()
    completed: Completed | None = None
    why_lost: str = ""
    error: JobError | None = None


def agent_command(role: str, directory: Path, *arguments: str) -> list[str]:
    """Returns the command that starts the agent, in one of its roles, on a job's directory."""
    python = [sys.executable, "-P", "-Xutf8"]
    return [*python, "-m", "stackbisect.executors.slurm.agent", role, str(directory), *arguments]
