"""The JSON files in a job's directory: the spec that its agent reads, and the result it writes."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from stackbisect.model.errors import ExitCode, StackbisectError, UsageError
from stackbisect.system.host import Host, Node
from stackbisect.system.process import Command, Completed

SPEC, RESULT, OUTPUT, AGENT_LOG = "spec.json", "result.json", "output.log", "agent.log"
Message = TypeVar("Message")


@dataclass(frozen=True)
class Hardware:
    """What must be equal on two nodes for their trials to be compared."""

    cpu: str
    driver: str | None = None
    gpus: tuple[str, ...] = ()

    @staticmethod
    def of(host: Host, with_gpus: bool) -> "Hardware":
        cpu = host.cpu_model or host.machine
        models = tuple(sorted({gpu.name for gpu in host.gpus}))
        return Hardware(cpu, host.driver, models) if with_gpus and models else Hardware(cpu)

    def __str__(self) -> str:
        gpus = f"{' and '.join(self.gpus)} with driver {self.driver}, on " if self.gpus else ""
        return f"{gpus}{self.cpu}"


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


def write(file: Path, message: object) -> None:
    """Writes a dataclass as JSON, atomically. Only the owner may read it, as it may hold secrets.

    The text comes from `json`, since pydantic's own writer refuses the lone surrogates that stand
    for bytes outside UTF-8. Pydantic's warnings are off because they quote values.
    """
    fields = _adapter(type(message)).dump_python(message, warnings=False)
    # JSON has no infinite number, so such a timeout becomes the string "Infinity".
    fields = json.loads(json.dumps(fields, default=os.fspath), parse_constant=str)
    partial = file.with_name(f"{file.name}.partial")
    partial.touch(mode=0o600)
    partial.write_text(json.dumps(fields), encoding="ascii")
    partial.replace(file)


def read(file: Path, kind: type[Message]) -> Message | None:
    """Returns the dataclass in a file, or None if the file is missing or holds anything else."""
    try:
        # Listing the directory makes NFS look again for a name that it has cached as missing.
        if file.name not in os.listdir(file.parent):  # noqa: PTH208
            return None
        message: Message = _adapter(kind).validate_python(json.loads(file.read_bytes()))
    except (OSError, ValueError):
        return None
    return message


_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)
