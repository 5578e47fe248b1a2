"""Slurm's commands, and what their answers mean."""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass

from stackbisect.cluster.steps import variables_for_slurm
from stackbisect.errors import InfraError, UsageError
from stackbisect.process import Command, Completed, run

_ANSWER_SECONDS = 180  # sbatch itself waits two minutes for room in a full queue.
_SECONDS_TO_CANCEL = 10
_GPUS = re.compile(r"(?:^|,)gpu(?::[^:,(]+)?:(\d+)")
_UNUSABLE = re.compile(r"down|drain|drng|fail|futr|inval|unk|\*")
_GOING_ON = ("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING")


@dataclass(frozen=True)
class Listed:
    """A node as Slurm describes it. Nodes of one `kind` have the same GRES and features."""

    name: str
    gpus: int = 0
    kind: str = ""
    up: bool = True


@dataclass(frozen=True)
class Queued:
    job: str
    state: str
    reason: str

    @property
    def goes_on(self) -> bool:
        return self.state in _GOING_ON


def require_slurm() -> None:
    for program in ("sbatch", "srun", "squeue", "scancel", "sinfo", "scontrol"):
        if not shutil.which(program):
            raise UsageError(
                f"--slurm needs {program}, which is not on PATH.",
                "Run this on the cluster's login node, or leave out --slurm.",
            )


def ask(argv: Sequence[str]) -> Completed:
    return run(Command(argv, _ANSWER_SECONDS, env=_variables(), sealed=True))


def complaint(completed: Completed) -> str:
    lines = [it for it in completed.last_lines(8).splitlines() if not it.startswith("**")][-2:]
    return "; ".join(re.sub(r"^(\w+: )?error: ", "", line).rstrip(".") for line in lines)


def require_controller() -> None:
    """Sooner than any other command gives up."""
    if "UP" not in (pinged := ask(["scontrol", "ping"])).output.split():
        raise InfraError(f"Slurm does not answer: {complaint(pinged)}.", "Check with `sinfo`.")


def list_nodes(where: str | None) -> list[Listed]:
    """`where` is an option of sinfo, or None for the default partition."""
    listed = ask(["sinfo", "--Node", "-h", "-o", "%N|%P|%t|%G|%f", *filter(None, [where])])
    if not listed.ok:
        raise InfraError(f"Slurm does not answer: {complaint(listed)}.", "Check with `sinfo`.")
    return read_nodes(listed.output, default_only=not where)


def read_nodes(text: str, default_only: bool) -> list[Listed]:
    rows = [line.split("|", 4) for line in text.splitlines() if line.count("|") >= 4]
    if default_only:
        rows = [row for row in rows if row[1].endswith("*")] or rows
    nodes = {
        name: Listed(name, _count(gres), f"{gres} {features}", not _UNUSABLE.search(state))
        for name, _, state, gres, features in rows
    }
    return list(nodes.values())


def find_job(name: str) -> Queued | None:
    """Or the step of that name. None once Slurm has forgotten it."""
    listed = ask(["squeue", *_named(name), "--states=all", "-h", "-o", "%i|%T|%r"])
    if not listed.ok:
        raise InfraError(f"Slurm does not answer: {complaint(listed)}.", "Check with `squeue`.")
    rows = [line.split("|", 2) for line in listed.output.splitlines() if line.count("|") >= 2]
    return (
        Queued(*rows[0]) if rows else next((Queued(it, "RUNNING", "") for it in _steps(name)), None)
    )


def cancel(name: str) -> bool:
    """By name, which is known before the job is, so that no interruption can miss one."""
    if (answered := _tidy(["scancel", *_named(name)]).ok) and (steps := _steps(name)):
        _tidy(["scancel", "--signal=TERM", *steps])  # So that the agent can end its own steps.
    return answered


def _steps(name: str) -> list[str]:
    listed = _tidy(["squeue", "--steps", f"--user={os.getuid()}", "-h", "-o", "%i %j"])
    return [line.split()[0] for line in listed.output.splitlines() if line.endswith(f" {name}")]


def _tidy(argv: Sequence[str]) -> Completed:
    return run(Command(argv, _SECONDS_TO_CANCEL, env=_variables(), sealed=True, tidies=True))


def _named(name: str) -> list[str]:
    return [f"--name={name}", f"--user={os.getuid()}"]


def _variables() -> dict[str, str]:
    """Without the user's own filters, which could hide a job."""
    filters = ("SQUEUE_", "SINFO_", "SCANCEL_")
    return {name: it for name, it in variables_for_slurm().items() if not name.startswith(filters)}


def _count(gres: str) -> int:
    return sum(map(int, _GPUS.findall(gres)))
