"""`stackbisect cache`: fills the cache for runs that have no network."""

import argparse

from stackbisect import network
from stackbisect.cache import cache_directory
from stackbisect.cli import options
from stackbisect.cli.terminal import Terminal
from stackbisect.errors import ExitCode, UsageError
from stackbisect.jobs.fetch import Fetch
from stackbisect.runtimes.host import host_cell

_FETCH = "gather the sources, environments and images that a run with --offline needs"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    fetch = actions.add_parser("fetch", help=_FETCH, description=_FETCH, allow_abbrev=False)
    fetch.set_defaults(act=_fetch)
    add = fetch.add_argument
    add(
        "revisions",
        nargs="*",
        metavar="REVISION",
        help="all between the first two is taken too (default: the newest)",
    )
    add("--cell", action="append", default=[], metavar="GLOB", help="may be repeated")
    add("--compile", action="store_true", help="build each revision too, for the cache and --store")
    options.add_project_flags(fetch)
    options.add_runtime_flags(fetch)


def run(args: argparse.Namespace, terminal: Terminal) -> ExitCode:
    code: ExitCode = args.act(args, terminal)
    return code


def _fetch(args: argparse.Namespace, terminal: Terminal) -> ExitCode:
    project = options.project_from(args)
    if args.compile and project.build is None:
        raise UsageError(f"{project.name} has no [build] table.", "Leave out --compile.")
    of_matrix = args.runtime != "host" or args.matrix or args.cell
    cells = options.matrix_from(args).select(args.cell) if of_matrix else None
    setup = options.setup_from(args, terminal, project)
    Fetch(setup, args.compile).gather(args.revisions, cells or [host_cell(setup.host)])
    done = "is in" if network.is_offline() else "is now in"
    terminal.say(f"All that a run with --offline needs {done} {cache_directory('work').parent}.")
    return ExitCode.OK
