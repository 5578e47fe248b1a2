"""`stackbisect shell`: a shell in a cell, with a revision built."""

import argparse

from stackbisect.cli import options
from stackbisect.cli.terminal import Terminal
from stackbisect.jobs.shell import open_shell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s REVISION [--cell ID] [options] [-- COMMAND ...]"
    parser.add_argument("revision", metavar="REVISION", help="a tag, branch or commit")
    parser.add_argument("--cell", metavar="ID", help="default: the matrix's first")
    # With nargs="*", argparse would take it as empty as soon as a flag follows REVISION.
    command = parser.add_argument(
        "command", nargs="+", metavar="COMMAND", help="after --: run this in place of a shell"
    )
    command.required = False
    options.add_project_flags(parser)
    options.add_runtime_flags(parser)


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    """The status is the shell's or the command's own."""
    terminal.console.stderr = True  # Standard output is the command's.
    cell = options.one_cell(args)
    setup = options.setup_from(args, terminal)
    commit = setup.source.resolve(args.revision)
    terminal.say(f"source: {setup.source.description}")
    return open_shell(setup, cell, commit, args.command or ())
