"""`stackbisect resume DIR`: a run's own command again, with its finished trials kept."""

import argparse
import os
from pathlib import Path

from stackbisect.cli.main import parse_command
from stackbisect.cli.supply_flags import supplied
from stackbisect.cli.terminal import Terminal
from stackbisect.journal.arguments import CommandLine, without
from stackbisect.journal.directory import saved_run
from stackbisect.journal.events.trials import RunStarted
from stackbisect.journal.secrets import is_masked, restored_arguments
from stackbisect.model.errors import ExitCode, UsageError
from stackbisect.model.wording import some_of
from stackbisect.runner.resuming import (
    changed_variables,
    enclosing_run,
    left_its_environment,
    new_variables,
    without_variables,
)

_RESUMABLE = ("bisect", "explain", "triage", "compare", "matrix", "qualify", "nodes")
_AFRESH = "Start its command again, with a new --out."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR", help="the run directory")


def run(args: argparse.Namespace, terminal: Terminal) -> ExitCode:
    path = args.directory.resolve()
    started = _start_of(path)
    try:
        os.chdir(started.directory)
    except OSError as error:
        cause = f"The run was started in {started.directory}: {error.strerror}."
        raise UsageError(cause, "Restore that directory, or start the run again.") from error
    if changes := changed_variables(started, path):
        cause = f"{path} cannot be resumed: {'; '.join(changes)}."
        remedy = "Set the variables as they were, or start the run's command again."
        if left_its_environment(started):
            remedy = f"Activate the Python environment that the run started in. {remedy}"
        raise UsageError(cause, remedy)
    with without_variables(new := new_variables(started, path)):
        if new:
            terminal.say(f"left unset, as when the run started: {some_of(new)}")
        return _resume(path, started, args.command_line, terminal)


def _resume(path: Path, started: RunStarted, own: CommandLine, terminal: Terminal) -> ExitCode:
    arguments = restored_arguments(started.arguments)
    if any(map(is_masked, without(arguments, ["--out"]))):
        raise UsageError(
            "The run's command held a secret, or a value that may be one, which is not stored.",
            f"Give the same command again, with --out {path}.",
        )
    command, stored = parse_command(CommandLine(tuple(arguments), own.began))
    vars(stored).update(out=path, resumes=started)
    with supplied(stored):
        return ExitCode(command.run(stored, terminal))


def _start_of(path: Path) -> RunStarted:
    started = next(iter(saved_run(path).journal.read(RunStarted)), None)
    if started is None:
        raise UsageError(f"The run in {path} was stopped before it began.", _AFRESH)
    name = next(iter(started.arguments), started.job)
    if name not in _RESUMABLE:
        raise UsageError(f"A run of `stackbisect {name}` has no trials to resume.", _AFRESH)
    if outer := enclosing_run(path):
        raise UsageError(f"{path} is a part of the run in {outer}.", "Resume that one.")
    return started
