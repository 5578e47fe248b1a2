"""`stackbisect init`: starter files for the user's own project."""

import argparse
import shutil
from pathlib import Path

from stackbisect.cli.terminal import Terminal
from stackbisect.model.errors import ExitCode, UsageError
from stackbisect.workflows.init import NOXFILE, plan_starter, top_of_repository, write_starter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("directory", nargs="?", type=Path, metavar="DIR", help="the repository (default: this one)")
    add(
        "--build", metavar="CMD", help="a shell command that builds the checkout (default: a guess)"
    )
    add("--run", metavar="CMD", help="a shell command that tests it (default: a guess)")


def run(args: argparse.Namespace, terminal: Terminal) -> ExitCode:
    for flag, command in (("--build", args.build), ("--run", args.run)):
        if command is not None and not command.strip():
            raise UsageError(f"{flag} is empty.", "Give it a shell command.")
    top = top_of_repository(args.directory or Path())
    starter = plan_starter(top, args.build, args.run, terminal)
    written = write_starter(top, starter)
    for name, is_new in written.items():
        terminal.say(f"wrote {top / name}" if is_new else f"kept {top / name}, which was there")
    if all(written.values()):
        terminal.say(f"build: {starter.kind.value}")
        terminal.say(f"check: {starter.check_description}")
    if not shutil.which("stackbisect"):
        terminal.say("warning: the noxfile runs `stackbisect`, which is not on PATH")
    noxfile = next(name for name in written if name.endswith(".py"))
    nox = "nox" if noxfile == NOXFILE else f"nox -f {noxfile}"
    terminal.say(f"next: `{nox} -s matrix -- --list`, then `{nox} -s bisect -- GOOD BAD`")
    return ExitCode.OK
