"""Runs the search's rounds on a fleet, and journals each launch."""

import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from stackbisect.config.cell import Cell
from stackbisect.executors.fleet import Fleet, Group
from stackbisect.failures.host_names import remember_hosts
from stackbisect.journal.arguments import CommandLine
from stackbisect.journal.directory import RunDirectory, new_run_path
from stackbisect.journal.events.nodes import GroupRan, NodeDescribed, NodesConcluded, NodesPlanned
from stackbisect.journal.events.trials import RunStarted
from stackbisect.model.errors import StackbisectError, UsageError
from stackbisect.model.observation import Observation, Verdict
from stackbisect.model.progress import Progress
from stackbisect.model.wording import count
from stackbisect.probes.base import Probe, Target
from stackbisect.probes.commands import ShellCommand
from stackbisect.probes.suite import SuiteCheck, run_checks
from stackbisect.runner.recording import recorded
from stackbisect.runtimes.base import Contents, Toolchain
from stackbisect.runtimes.host import LocalEnvironment
from stackbisect.runtimes.packages.lock import Lock
from stackbisect.search.fleet.model import Conclusion, Gap, Launch, Names, Options
from stackbisect.search.fleet.search import search
from stackbisect.search.quantities import Better
from stackbisect.storage.cache.files import remove_tree
from stackbisect.suite.proof import tally
from stackbisect.suite.settings import Settings
from stackbisect.system.host import Host, Node, detect_host
from stackbisect.system.parallel import in_parallel
from stackbisect.system.process import EarlierLines
from stackbisect.workflows.bisect.trials import Patterns
from stackbisect.workflows.nodes.costs import cost_of
from stackbisect.workflows.nodes.names import compressed
from stackbisect.workflows.nodes.result import FleetResult, journalled_result
from stackbisect.workflows.nodes.view import build_report

Stack = Mapping[str, Mapping[str, str]]
_PEERS_DESCRIBED, _SUSPECTS_DESCRIBED = 6, 32
_MOST_LINES = 8  # Of bad launches in a round.


@dataclass(frozen=True)
class Request:
    """What to try, and where. `ranks` and `gpus` are for each node, and None leaves them to it.

    The nodes that are `absent` were named, and cannot be had. `way` says which is better for a
    metric whose unit does not. A command starts in `directory`, if the nodes see that.
    """

    cluster: str
    nodes: Names
    probes: Sequence[Probe]
    python: str
    timeout: float
    settings: Settings = field(default_factory=Settings)
    options: Options = field(default_factory=Options)
    absent: frozenset[str] = frozenset()
    metric: re.Pattern[str] | None = None
    way: Better | None = None
    ranks: int | None = None
    gpus: int | None = None
    at_once: int = 1
    asked: tuple[str, ...] = ()
    directory: Path | None = None
    out: Path | None = None
    resumes: RunStarted | None = None


def find_bad_nodes(
    fleet: Fleet, request: Request, command_line: CommandLine, progress: Progress
) -> tuple[FleetResult, Path]:
    """Searches the fleet, and returns the result and the run directory."""
    path = request.out or new_run_path(Path("reports"), "nodes")
    opened = (command_line, path, detect_host(), progress, build_report)
    with recorded("nodes", *opened, {}, request.resumes) as run, fleet.attached(run):
        probes = tuple(it.name for it in request.probes)
        plan = NodesPlanned(
            request.nodes, probes, request.options.tolerance, request.cluster, request.asked
        )
        plan = next(iter(run.earlier(NodesPlanned)), plan)  # The cluster may have changed since.
        run.journal.append(plan)
        remember_hosts(plan.nodes)
        progress.say(f"{count(len(plan.nodes), 'node')}: {compressed(plan.nodes)}")
        launcher = _Launcher(fleet, request, run, progress)
        offered = tuple(it for it in plan.nodes if it not in request.absent)
        conclusion = search(offered, request.options, launcher.run_round)
        absent = {it: Gap.ABSENT for it in plan.nodes if it in request.absent}
        conclusion = replace(conclusion, gaps={**conclusion.gaps, **absent})
        launcher.describe(conclusion)
        run.journal.append(NodesConcluded(conclusion))
    return journalled_result(run.journal), run.path


def hardware_of(host: Host) -> str:
    """Returns what two nodes must share for their speeds to be compared. The driver is no part of
    it, since a node may be slow for its driver."""
    cpu = host.cpu_model or host.machine
    return f"{tally(sorted(gpu.name for gpu in host.gpus))} on {cpu}" if host.gpus else cpu


class _Launcher:
    """Launches the probes on groups of nodes. A resumed run takes what it can from its journal."""

    def __init__(self, fleet: Fleet, request: Request, run: RunDirectory, progress: Progress):
        self._fleet, self._request, self._run, self._progress = fleet, request, run, progress
        contents = Contents("", Lock("host"), Toolchain.SYSTEM, {}, {}, request.python)
        self._environment = LocalEnvironment(contents, sealed=False)
        self._kinds: dict[str, str] = {}
        self._described: set[str] = set()
        self._refusals: list[UsageError] = []
        self._gpu_owners: dict[str, str] = {}
        for earlier in run.earlier(NodeDescribed):
            self._note(earlier.node, earlier.stack)

    def run_round(self, number: int, groups: Sequence[Names]) -> list[Launch]:
        title, done, counting = f"round {number}: {_describe_round(groups)}", 0, threading.Lock()
        with self._progress.activity(title) as on_percent:

            def launch(nodes: Names) -> GroupRan:
                nonlocal done
                ran = self._run.replay.launch(number, nodes) or self._launch(number, nodes)
                with counting:
                    done += 1
                    on_percent(100 * done // len(groups))
                return ran

            launches = in_parallel(launch, groups, self._request.at_once)
        if len(self._refusals) == len(groups) and number == 1:
            raise self._refusals[0]
        troubles = [line for it in launches if (line := _trouble(it))]
        more = [f"and {len(troubles) - _MOST_LINES} more"] * (len(troubles) > _MOST_LINES)
        self._progress.say("\n  ".join([title, *troubles[:_MOST_LINES], *more]))
        self._kinds = {
            name: kind for it in launches for name, kind in it.kinds.items()
        } | self._kinds
        return [it.as_launch() for it in launches]

    def describe(self, conclusion: Conclusion) -> None:
        """Describes the suspects and some of their healthy peers, where no launch has."""
        findings = (*conclusion.culprits, *conclusion.unconfirmed)
        wanted = [*dict.fromkeys(node for it in findings for node in it.nodes)]
        del wanted[_SUSPECTS_DESCRIBED:]
        peers = [it for it in conclusion.peers if it not in wanted]
        for kind in {self._kinds.get(node) for node in wanted}:
            alike = [it for it in peers if self._kinds.get(it) == kind] or peers
            wanted += alike[:_PEERS_DESCRIBED]
        if peers and (due := [it for it in dict.fromkeys(wanted) if it not in self._described]):
            with self._progress.activity(f"describing {count(len(due), 'node')}"):
                in_parallel(self._describe, due, self._request.at_once)

    def _describe(self, node: str) -> None:
        target = self._target(self._run.new_log("describe", node))
        try:
            observe = partial(run_checks, [])
            (document, _), _ = self._fleet.run_on(self._group((node,)), target, observe, self._run)
            self._note(node, document["stack"])
        except StackbisectError as error:
            self._progress.say(f"{node} could not be described: {error.cause}")
        finally:
            remove_tree(target.scratch)

    def _note(self, node: str, stack: Stack) -> None:
        if node not in self._described:
            self._described.add(node)
            self._run.journal.append(NodeDescribed(node, stack))

    def _launch(self, number: int, nodes: Names) -> GroupRan:
        names = nodes if len(nodes) <= 2 else (nodes[0], f"and-{len(nodes) - 1}")
        target = self._target(self._run.new_log(f"round-{number}", *names))
        ran = GroupRan(number, nodes, log=self._run.relative(target.log))
        try:
            observe = partial(self._observe, nodes)
            checks, seen = self._fleet.run_on(self._group(nodes), target, observe, self._run)
        except StackbisectError as error:  # What one node lacks must not end the search.
            ran = replace(ran, lost=str(error))
            if isinstance(error, UsageError):
                self._refusals.append(error)
        else:
            self._refuse_aliases(seen)
            ran = replace(ran, kinds={it.name: hardware_of(it.host) for it in seen})
            if lost := [it.summary for it in checks.values() if it.verdict is Verdict.INFRA]:
                ran = replace(ran, lost=lost[0])
            else:
                brief = {name: _brief(it) for name, it in checks.items()}
                ran = replace(ran, checks=brief, costs=self._costs(checks))
        finally:
            remove_tree(target.scratch)
        self._run.journal.append(ran)
        return ran

    def _refuse_aliases(self, nodes: Sequence[Node]) -> None:
        """Raises if two hosts have the same GPU. They would slow each other, and be named."""
        for node in nodes if self._request.cluster == "ssh" else ():
            for gpu in node.host.gpus:
                if (owner := self._gpu_owners.setdefault(gpu.uuid, node.name)) != node.name:
                    raise UsageError(
                        f"{owner} and {node.name} are one machine: both have the GPU {gpu.uuid}.",
                        "Name each host once.",
                    )

    def _observe(self, nodes: Names, target: Target) -> dict[str, Observation]:
        probes, seen = self._request.probes, dict[str, Observation]()
        if checks := [it for it in probes if isinstance(it, SuiteCheck)]:
            document, seen = run_checks(checks, target)
            if not nodes[1:]:
                self._note(nodes[0], document["stack"])
        for own in (it for it in probes if not isinstance(it, SuiteCheck)):
            seen[own.name] = self._observe_own(own, target)
        return seen

    def _observe_own(self, probe: Probe, target: Target) -> Observation:
        patterns, outputs = Patterns(metric=self._request.metric), list[str]()
        earlier = EarlierLines(patterns.excerpting) if patterns.excerpting else None
        checkout = self._request.directory if isinstance(probe, ShellCommand) else None
        on_line = earlier.add if earlier else None
        seen = probe.observe(
            replace(target, on_output=outputs.append, on_line=on_line, checkout=checkout)
        )
        return patterns.read(seen, earlier.before("".join(outputs))) if earlier else seen

    def _costs(self, checks: Mapping[str, Observation]) -> dict[str, float]:
        costs = {name: cost_of(name, it, self._request.way) for name, it in checks.items()}
        unread = any(it.metric is not None and costs[name] is None for name, it in checks.items())
        if unread and self._request.metric:
            raise UsageError(
                "The metric has no unit that says whether more is better.",
                "Add --better higher or --better lower.",
            )
        return {name: cost for name, cost in costs.items() if cost is not None}

    def _group(self, nodes: Names) -> Group:
        gpus = 0 if self._request.settings.device == "cpu" else self._request.gpus
        return Group(len(nodes), nodes, self._request.ranks, gpus, alone=True)

    def _target(self, log: Path) -> Target:
        scratch, settings = log.with_suffix(""), self._request.settings
        scratch.mkdir()
        log.touch()
        places = (Cell("host"), self._environment, scratch, scratch, log, self._request.timeout)
        return Target(*places, variables=settings.env, settings=settings, automatic=True)


def _brief(seen: Observation) -> Observation:
    """Returns a pass without its details, which for a large fleet would be most of the journal."""
    if seen.verdict.is_failure:
        return seen
    return replace(seen, evidence=(), proof={}, command_line="", cases=None)


def _describe_round(groups: Sequence[Names]) -> str:
    sizes = [len(it) for it in groups]
    alone, pairs = sizes.count(1), sizes.count(2)
    larger = [it for it in sizes if it > 2]
    parts = [
        f"{count(alone, 'node')} alone" * bool(alone),
        count(pairs, "pair") * bool(pairs),
        f"{count(len(larger), 'group')} of {larger[0]} nodes" if larger else "",
    ]
    return ", ".join(filter(None, parts))


def _trouble(ran: GroupRan) -> str:
    """Returns a line for a launch that was lost or failed, and else nothing."""
    failures = (
        f"{name}: {it.verdict}: {it.summary}"
        for name, it in ran.checks.items()
        if it.verdict.is_failure
    )
    why = f"not tested: {ran.lost}" if ran.lost else next(failures, "")
    return why and f"{compressed(ran.nodes)}: {why.splitlines()[0][:200]}"
