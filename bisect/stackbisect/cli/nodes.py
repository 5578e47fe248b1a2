"""`stackbisect nodes`: finds the bad nodes and links of a cluster, and prints them last."""

import argparse
import textwrap
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from stackbisect.cli import options, run_spec, search_flags
from stackbisect.cli.terminal import Answer, Terminal, aligned
from stackbisect.config.matrix import load_probes
from stackbisect.config.project import Project
from stackbisect.executors.fleet import Fleet
from stackbisect.journal.directory import check_usable
from stackbisect.journal.events.trials import RunStarted
from stackbisect.model.errors import ExitCode, UsageError, suggest
from stackbisect.model.wording import count
from stackbisect.probes.base import Probe
from stackbisect.probes.commands import Script, ShellCommand
from stackbisect.report.result import PAGE
from stackbisect.runner.resuming import unfinished_run, why_not_resume
from stackbisect.runner.spec import RunSpec
from stackbisect.search.fleet.model import Names, Options
from stackbisect.search.fleet.rounds import ALL_PAIRS_UP_TO, PAIR_ROUNDS
from stackbisect.search.quantities import Better, better_by_words
from stackbisect.suite import settings
from stackbisect.suite.launch.launchers import LAUNCHERS
from stackbisect.system.host import detect_host
from stackbisect.workflows.nodes.result import (
    Account,
    FleetResult,
    build_result,
    differences_table,
)
from stackbisect.workflows.nodes.run import Request, find_bad_nodes

DEFAULT_PROBES = ("node", "torch/allreduce-sum", "torch/allgather-single")
_AT_ONCE = 128
_MOST_SHOWN, _MOST_DIFFERENCES, _WIDTH = 12, 6, 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "only these, as in gpu[01-64], 'gpu*' or @FILE (default: all of the cluster's)"
    parser.add_argument("names", nargs="*", metavar="NODE", help=text)
    options.add_cluster_flags(parser.add_argument_group("the cluster").add_argument)
    group = parser.add_argument_group("the check (default: arithmetic, collectives and speeds)")
    one, add = group.add_mutually_exclusive_group().add_argument, group.add_argument
    one("--probe", action="append", metavar="NAME", help=options.PROBE_HELP)
    one("--script", type=Path, metavar="FILE", help="a Python script, run on each rank")
    one("--run", metavar="CMD", help="a shell command; on Slurm it runs its own srun")
    add("--metric", type=options.regex, metavar="REGEX", help="compare its group's value too")
    add("--better", choices=[it.value for it in Better], help="where the metric has no unit")
    add("--matrix", metavar="FILE", help="also the probes that this matrix declares")
    add("--python", default="python3", metavar="PATH", help="on the nodes (default: python3)")
    _add_search_flags(parser)
    add = parser.add_argument_group("each launch").add_argument
    number = options.whole_number
    add("--ranks", type=number, metavar="N", help="on each node (default: one for each GPU)")
    add("--gpus", type=number, metavar="N", help="on each node (default: all)")
    settings.add_device_flag(add)
    add("--timeout", type=options.seconds, metavar="SECONDS", help=options.TIMEOUT_HELP)
    settings.add_flags(add, LAUNCHERS)
    options.add_out_flag(add)
    parser.set_defaults(expect=None)


def _add_search_flags(parser: argparse.ArgumentParser) -> None:
    add, number = (
        parser.add_argument_group("the search of the nodes").add_argument,
        options.whole_number,
    )
    add("--confidence", type=options.probability, default=0.99, metavar="P", help="default: 0.99")
    text = "a launch is slow from this much over its peers' time (default: 20)"
    add("--tolerance", type=options.percentage, default=20, metavar="PERCENT", help=text)
    text = f"that try new pairs (default: {PAIR_ROUNDS}, or up to {ALL_PAIRS_UP_TO} nodes, all)"
    add("--rounds", type=number, metavar="N", help=text)
    text = "passes that a node alone, or a group at scale, needs (default: 1)"
    add("--repeats", type=number, default=1, metavar="N", help=text)
    add("--min-nodes", type=number, default=1, metavar="N", help="the fewest that the job runs on")
    text = "also run on all nodes together (default: for --script and --run)"
    add("--at-scale", action="store_true", default=None, help=text)
    add("--no-at-scale", dest="at_scale", action="store_false", default=None, help="stop at pairs")
    text = f"the most launches at once (default: {_AT_ONCE})"
    add("--jobs", type=number, default=_AT_ONCE, metavar="N", help=text)


def run(args: argparse.Namespace, terminal: Terminal) -> ExitCode:
    if not (cluster := options.cluster_named(args)):
        raise UsageError("No cluster is named.", "Add --ssh HOST,..., --kubernetes or --slurm.")
    probes = _probes(args)
    metric = search_flags.patterns_from(args).metric
    by_words = better_by_words(metric.pattern) if metric else None
    if args.out:
        check_usable(args.out)
    is_own = bool(args.script or args.run)
    fleet = run_spec.fleet_from(args, terminal)
    assert fleet
    nodes, absent = _chosen(args.names, fleet, args.min_nodes, args.ssh)
    request = Request(
        cluster,
        nodes,
        probes,
        args.python,
        args.timeout or RunSpec.timeout,
        settings.Settings.from_flags(args),
        Options(
            args.confidence,
            args.tolerance / 100,
            args.rounds,
            args.min_nodes,
            is_own if args.at_scale is None else args.at_scale,
            args.repeats,
        ),
        absent=absent,
        metric=metric,
        way=Better(args.better) if args.better else by_words,
        ranks=args.ranks,
        gpus=args.gpus,
        at_once=args.jobs,
        asked=tuple(args.probe or (() if is_own else DEFAULT_PROBES)),
        directory=Path.cwd() if cluster == "slurm" else None,
        out=args.out,
        resumes=_resumed(args, terminal),
    )
    return conclude(*find_bad_nodes(fleet, request, args.command_line, terminal), terminal)


def _probes(args: argparse.Namespace) -> list[Probe]:
    """Returns the probes that need no build. A glob may match others, which are left out."""
    declared = load_probes(args.matrix) if args.matrix else ()
    chosen = run_spec.chosen_probes(args, Project(name="stack", probes=DEFAULT_PROBES), declared)
    probes = [it for it in chosen if it.traits.uses_gpus and not it.traits.needs_cuda]
    if not probes:
        cause = f"{chosen[0].name} looks at a build in a cell, and `nodes` builds nothing."
        raise UsageError(cause, "`stackbisect probe --list` names the checks that it can run.")
    return probes


def _chosen(
    patterns: Sequence[str], fleet: Fleet, least: int, hosts: str | None
) -> tuple[Names, frozenset[str]]:
    """Returns the nodes that the patterns name, or else all, and those of them that the cluster
    does not offer. A range may well hold a drained node, so that is no error. The `hosts` of
    `--ssh` are the cluster, whether they can be reached or not."""
    try:
        offered = list(fleet.node_names())
    except UsageError:  # One may be allowed to run on nodes, and not to list them.
        if not patterns or any(map(_is_glob, patterns)):
            raise
        offered = [name for it in patterns for name in _listed(it, set())]
    every = _listed(hosts, set()) if hosts else offered
    known, nodes = set(every), dict.fromkeys(() if patterns else every)
    for pattern in patterns:
        if _is_glob(pattern):
            names = [it for it in every if fnmatchcase(it, pattern)]
        else:
            names = _listed(pattern, known)
        if known.isdisjoint(names):
            raise UsageError(f"The cluster offers no node {pattern!r}.", suggest(pattern, offered))
        nodes |= dict.fromkeys(names)
    if (number := len(nodes.keys() & offered)) < max(least, 2):
        raise UsageError(
            f"That is {count(number, 'node')}, and the search needs {max(least, 2)}.",
            "Name more. `stackbisect probe` checks a node by itself.",
        )
    return tuple(nodes), frozenset(nodes.keys() - offered)


def _is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern


def _listed(pattern: str, known: set[str]) -> list[str]:
    if pattern in known:
        return [pattern]
    from stackbisect.executors.ssh.hosts import read_hosts

    try:
        return [it.name for it in read_hosts(pattern)]
    except UsageError as error:
        cause = error.cause.removeprefix("--ssh").lstrip(": ")
        raise UsageError(cause, "Write nodes as in gpu1,gpu[05-16], or as @FILE.") from error


def _resumed(args: argparse.Namespace, terminal: Terminal) -> RunStarted | None:
    """Returns the start of the run that this one goes on with, if there is one."""
    host = detect_host()
    started: RunStarted | None = vars(args).get("resumes")
    if started and (reason := why_not_resume(started, host)):
        raise UsageError(f"{args.out} cannot be resumed: {reason}.", "Start its command again.")
    return started or unfinished_run(
        args.out, args.command_line.arguments, host, None, (), terminal
    )


def conclude(found: FleetResult, directory: Path, terminal: Terminal) -> ExitCode:
    """Leaves the answer to be printed last, and returns the exit code."""
    accounts = [*found.culprits, *found.suspects]
    lines = [line for it in accounts[:_MOST_SHOWN] for line in _account(it, found)]
    if accounts[_MOST_SHOWN:]:
        lines += ["", f"The report has {len(accounts) - _MOST_SHOWN} more."]
    for sentence, *_ in found.widespread:
        lines += ["", *textwrap.wrap(sentence, _WIDTH)]
    if _needs_more_nodes(found):
        lines.append("If the job cannot run on so few nodes, give --min-nodes.")
    lines += [""] + [f"not tested: {it}" for it in found.gaps[:_MOST_SHOWN]]
    lines += [f"hardware: {it}" for it in found.mixed[:_MOST_SHOWN]]
    lines += [f"{what}: {text}" for what, text in found.advice]
    lines += [found.coverage, f"report: {directory / PAGE}"]
    terminal.answer = Answer(f"{found.outcome}: {found.headline}", lines)
    return build_result(found).exit_code


def _needs_more_nodes(found: FleetResult) -> bool:
    symptoms = (it.symptom for it in found.conclusion.widespread if not it.side)
    own = (Script.name, ShellCommand.name)
    return any(it.size <= 2 and it.check in own and not it.slow for it in symptoms)


def _account(account: Account, found: FleetResult) -> Iterator[str]:
    is_doubted = account in found.suspects and not found.plan.saved
    yield ""
    yield from textwrap.wrap(f"{'Not confirmed: ' * is_doubted}{account.sentence}", _WIDTH)
    yield f"  {account.proof}"
    for node, differences in account.apart.items():
        if differences:
            yield from aligned(differences_table(node, differences), _MOST_DIFFERENCES)
        else:
            yield f"  Nothing that is recorded of {node} sets it apart."
