"""A shell, or one command, in the very stack in which a revision is probed."""

from collections.abc import Sequence
from pathlib import Path

from stackbisect.config.cell import Cell
from stackbisect.jobs.errand import passing_run, require_build
from stackbisect.jobs.machine import is_remote
from stackbisect.jobs.setup import Setup
from stackbisect.jobs.workbench import open_workbench
from stackbisect.runtimes.base import Task

# The user's start-up files would put their own Python back in front of the cell's.
_SHELL = ("sh", "-c", "command -v bash >/dev/null && exec bash --noprofile --norc; exec sh")


def open_shell(setup: Setup, cell: Cell, commit: str, command: Sequence[str]) -> int:
    """Runs in the current directory, with the cell's GPUs. Returns the command's status."""
    with passing_run("shell", setup.host) as run, open_workbench(setup, cell, run) as bench:
        build = require_build(bench.stack, bench.builder, setup.project, commit)
        exposure = bench.stack.expose(build)
        prompt = {"PS1": f"({setup.project.name} {commit[:7]}) $ "}
        task = Task(
            command or _SHELL,
            Path.cwd(),
            setup.timeout,
            env={**exposure.variables, **({} if command else prompt)},
            reads=exposure.reads,
            gpus=bench.gpus.uuids,
        )
        if is_remote(setup.runtimes):
            setup.progress.say(f"the daemon gets a copy of {task.cwd}, and changes to it are lost")
        return bench.stack.environment.attach(task)
