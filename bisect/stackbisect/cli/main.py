"""The `stackbisect` command: picks a subcommand, and turns errors into messages and exit codes."""

import argparse
import atexit
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NoReturn

from stackbisect import __version__
from stackbisect.cli.help import Parser
from stackbisect.journal.arguments import CommandLine
from stackbisect.model.errors import ExitCode, InfraError, StackbisectError, UsageError, suggest
from stackbisect.system.redaction import remember_secrets
from stackbisect.system.text import printable

# Each is the module of that name in this package, imported only when it is used.
COMMANDS = {
    "bisect": "find the commit that brought a failure, a slowdown or a fix",
    "explain": "find the lines of a commit that cause a failure",
    "triage": "find out why a run that was green has turned red",
    "compare": "list what differs between two environments, and find what of it matters",
    "matrix": "build one revision in each cell of a matrix, and run the probes",
    "qualify": "say whether a release is a go, against a baseline over a matrix",
    "probe": "run the probes on a stack that is already installed",
    "nodes": "find the bad nodes and links of a cluster",
    "report": "render a run again, merge shards, or judge a saved result",
    "resume": "go on with a run that was interrupted or killed",
    "inspect": "list the CUDA kernels of a library or wheel, and the GPUs they run on",
    "images": "render, build, push, pull and prune the cells' Docker images",
    "cache": "show or prune the cache, or fill it for machines that have no network",
    "shell": "open a shell in a cell, with a revision built",
    "doctor": "check this machine's Docker, GPUs, disk and network",
    "init": "write a starter matrix, project file and noxfile for your own project",
    "completion": "print the tab completion for bash, zsh or fish",
}


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        _use_utf8()
    arguments = list(sys.argv[1:] if argv is None else argv)
    gc.set_threshold(200_000, 20, 20)  # A large report makes millions of objects, and no garbage.
    atexit.register(gc.freeze)  # Collecting every module at exit would take a quarter of a second.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # As it is under nohup.
            signal.signal(number, signal.default_int_handler)
    try:
        return _dispatch(arguments)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return ExitCode.INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except StackbisectError as error:
        return _report(error)
    except OSError as error:
        return _report(InfraError(f"{error}.", "Check the disk's free space and permissions."))


def _use_utf8() -> None:
    """Makes files, paths, variables and output UTF-8, whatever the locale.

    Python takes that choice only as it starts. An option, unlike a variable, reaches no build.
    """
    if sys.getfilesystemencoding() != "utf-8" and not sys.flags.utf8_mode:
        from stackbisect.system.process import become  # Few starts get here.

        become([sys.executable, "-X", "utf8", *sys.orig_argv[1:]], os.environ)
    if isinstance(sys.stdout, io.TextIOWrapper):  # PYTHONIOENCODING outranks the option.
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)


def top_parser(with_arguments: bool = False) -> Parser:
    """Returns the parser of the command names. `with_arguments` is slow, since it imports every
    command.
    """
    parser = Parser(
        prog="stackbisect",
        description="Find the commit that broke a torch, NCCL and CUDA stack.",
    )
    parser.add_argument("--version", action="version", version=f"stackbisect {__version__}")
    commands = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if with_arguments:
            _add_arguments(command, name)
    return parser


def _dispatch(arguments: list[str]) -> int:
    parser = top_parser()
    if not arguments or arguments[0].startswith("-"):
        parser.parse_args(arguments or ["--help"])
    name = arguments[0]
    if name not in COMMANDS:
        parser.error(f"there is no command {name!r}. {suggest(name, COMMANDS)}")
    return _run_command(CommandLine(tuple(arguments)))


def _run_command(command_line: CommandLine) -> int:
    from stackbisect.cli.delivery import delivering
    from stackbisect.cli.supply_flags import supplied
    from stackbisect.sources.repository import forget_enclosing_repository
    from stackbisect.storage.cache.entries import using_cache

    remember_secrets([os.environ, list(command_line.arguments[1:])])
    command, args = parse_command(command_line)
    forget_enclosing_repository()
    with delivering(args) as terminal, supplied(args), using_cache(terminal.say):
        if vars(args).get("shows_job"):
            from stackbisect.cli.run_spec import job_from

            print(job_from(args, terminal))
            return ExitCode.OK
        if "matrix" in vars(args):
            from stackbisect.cli.own_repository import add_what_is_found

            add_what_is_found(args, terminal)
        return int(command.run(args, terminal))


def parse_command(command_line: CommandLine) -> tuple[ModuleType, argparse.Namespace]:
    """Returns the command's module and its flags, which hold the `command_line` too."""
    name, *arguments = command_line.arguments
    parser = _CommandParser(f"stackbisect {name}", description=COMMANDS[name], allow_abbrev=False)
    command = _add_arguments(parser, name)
    try:
        return command, parser.parse_args(arguments, argparse.Namespace(command_line=command_line))
    except _ArgumentError as error:
        remedy = f"`{error.prog} --help-all` lists the arguments."
        if any(it.startswith("-") and it[1:2] not in ("", "-") for it in arguments):
            remedy += " A revision or path that starts with a dash goes after `--`."
        raise UsageError(f"{error.message}.", remedy) from None


def _add_arguments(parser: argparse.ArgumentParser, name: str) -> ModuleType:
    from stackbisect.cli.delivery import add_json_flag

    command = importlib.import_module(f"stackbisect.cli.{name}")
    command.add_arguments(parser)
    add_json_flag(parser, name)
    return command


@dataclass
class _ArgumentError(Exception):
    prog: str
    message: str


class _CommandParser(Parser):
    def error(self, message: str) -> NoReturn:
        """Raises the message alone, where argparse would bury it under the whole usage."""
        raise _ArgumentError(self.prog, message)


def _report(error: StackbisectError) -> int:
    print(printable(f"error: {error.cause}\n{error.remedy}"), file=sys.stderr)
    return error.exit_code
