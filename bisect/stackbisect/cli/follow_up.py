"""What follows a bisection's conclusion: the answer is printed, and then explained."""

import argparse
from collections.abc import Callable

from stackbisect.cli.bisect_summary import print_summary
from stackbisect.cli.terminal import Terminal
from stackbisect.jobs.finding import Finding
from stackbisect.report.bisection import read_bisection


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("after the commit is found").add_argument
    add("--no-explain", action="store_true", help="name the commit, and do not look into its lines")


def follow_up(args: argparse.Namespace, terminal: Terminal) -> Callable[[Finding], None]:
    def then(finding: Finding) -> None:
        print_summary(read_bisection(finding.run), terminal)

    return then
