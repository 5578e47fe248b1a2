"""What follows a bisection's conclusion: the answer is printed, and then explained."""

import argparse
from collections.abc import Callable

from stackbisect.cli import options
from stackbisect.cli.bisect_summary import print_explanation, print_summary
from stackbisect.cli.terminal import Terminal
from stackbisect.jobs.explain import explain
from stackbisect.jobs.explain_trials import Budget
from stackbisect.jobs.finding import Finding
from stackbisect.jobs.reproducer import write_reproducer
from stackbisect.record.bisection import ReproducerWritten
from stackbisect.report.bisection import read_bisection


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("after the commit is found").add_argument
    add("--no-explain", action="store_true", help="name the commit, and do not look into its lines")
    add_budget_flags(add)


def add_budget_flags(add: Callable[..., object]) -> None:
    add(
        "--explain-trials",
        type=options.whole_number,
        default=Budget.trials,
        metavar="N",
        help="try at most this many parts of its diff (default: %(default)s)",
    )
    add(
        "--explain-time",
        type=options.seconds,
        default=Budget.seconds,
        metavar="SECONDS",
        help="try no new part after this (default: %(default)s)",
    )


def follow_up(args: argparse.Namespace, terminal: Terminal) -> Callable[[Finding], None]:
    def then(finding: Finding) -> None:
        run = finding.run
        print_summary(read_bisection(run), terminal)
        if not finding.conclusion.culprits:
            return
        if not args.no_explain:
            try:
                with finding.run.clock.explaining():
                    explain(finding, Budget(args.explain_trials, args.explain_time))
            finally:
                print_explanation(read_bisection(run), terminal)
            terminal.say(f"report: {run.path / 'index.html'}")
        if folder := write_reproducer(finding):
            files = tuple(sorted(file.name for file in folder.iterdir() if file.is_file()))
            run.journal.append(ReproducerWritten(run.relative(folder), files))

    return then
