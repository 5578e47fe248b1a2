"""`stackbisect cache`: shows the cache, prunes it, and fills it for runs that have no network."""

import argparse

from stackbisect import network
from stackbisect.cache import cache_directory
from stackbisect.cli import cache_usage, options
from stackbisect.cli.terminal import Terminal
from stackbisect.errors import ExitCode, UsageError
from stackbisect.jobs.fetch import Fetch
from stackbisect.runtimes.host import host_cell

_SHOW = "show what the cache holds, by kind (the default)"
_PRUNE = "remove what was used longest ago; never reports, locks, or what a run is using"
_FETCH = "gather the sources, environments and images that a run with --offline needs"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION")
    parser.set_defaults(act=cache_usage.show)
    show = actions.add_parser("show", help=_SHOW, description=_SHOW, allow_abbrev=False)
    prune = actions.add_parser("prune", help=_PRUNE, description=_PRUNE, allow_abbrev=False)
    prune.set_defaults(act=cache_usage.prune)
    how_far = prune.add_mutually_exclusive_group()
    how_far.add_argument("--to", metavar="SIZE", help="such as 20G (default: the cache's limit)")
    how_far.add_argument("--all", action="store_true", help="all that no run is using")
    prune.add_argument(
        "--dry-run", action="store_true", help="say what would go, and remove nothing"
    )
    for action in (show, prune):
        # With a default, this would undo a --json that came before the action.
        action.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print it as JSON"
        )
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
