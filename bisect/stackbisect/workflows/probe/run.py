"""Runs the `probe` workflow's checks with the user's own Python, and journals their results."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from stackbisect.config.cell import Cell
from stackbisect.executors.fleet import Fleet, Group, Seen
from stackbisect.journal.arguments import CommandLine
from stackbisect.journal.directory import RunDirectory, new_run_path
from stackbisect.journal.events.probe import CheckRan, ChecksPlanned, StackDescribed
from stackbisect.journal.events.trials import RunStopped
from stackbisect.model.observation import Device
from stackbisect.model.progress import Progress
from stackbisect.model.wording import count, some_of
from stackbisect.probes.base import Probe, Target, say_withheld
from stackbisect.probes.suite import SuiteCheck, run_checks
from stackbisect.runner.recording import recorded
from stackbisect.runtimes.base import Contents, Toolchain
from stackbisect.runtimes.host import LocalEnvironment
from stackbisect.runtimes.packages.lock import Lock
from stackbisect.suite.main import PROGRESS_MARK
from stackbisect.suite.settings import Settings
from stackbisect.system.gpu_leases import inside_a_lease, leased
from stackbisect.system.host import Node, detect_host, gpus_shown_by
from stackbisect.workflows.probe.result import (
    ProbeResult,
    from_document,
    journalled_result,
)
from stackbisect.workflows.probe.view import build_report

_PROGRESS = re.compile(rf"{re.escape(PROGRESS_MARK)}(?:(?P<several>\d+) checks|(?P<name>\S+)): ")


@dataclass(frozen=True)
class Request:
    """What to probe. `asked` has the names and globs that the user gave with `--probe`.

    With a `fleet`, the stack is that of a `group` of its nodes, and `python` is theirs.
    """

    python: str
    probes: Sequence[Probe]
    settings: Settings
    timeout: float
    out: Path | None = None
    asked: tuple[str, ...] = ()
    fleet: Fleet | None = None
    group: Group = field(default_factory=lambda: Group(1))


def probe(
    request: Request, command_line: CommandLine, progress: Progress
) -> tuple[ProbeResult, Path]:
    """Runs the probes, and returns the result and the run directory."""
    gpus = [] if request.fleet else _gpus_to_hold(request.settings)
    variables = inside_a_lease() if gpus else {}
    contents = Contents("", Lock("host"), Toolchain.SYSTEM, {}, variables, request.python)
    environment = LocalEnvironment(contents, sealed=False)
    if not request.fleet:
        say_withheld(environment, request.settings.env, progress)
    checks = [it for it in request.probes if isinstance(it, SuiteCheck)]
    with (
        _recorded(request.out, "probe", command_line, progress) as run,
        leased(gpus, len(gpus), progress),
        request.fleet.attached(run) if request.fleet else nullcontext(),
    ):
        run.journal.append(ChecksPlanned(tuple(it.name for it in request.probes), request.asked))
        target = _target(request, environment, run.new_log("suite"))
        request = _run_suite(request, checks, target, run, progress)
        for own in (it for it in request.probes if not isinstance(it, SuiteCheck)):
            target = _target(request, environment, run.new_log(own.name))
            with progress.activity(f"running {own.name}"):
                observation = _observed(request, target, own.observe, run)[0]
            device = observation.proof.get("device")
            log = run.relative(target.log)
            run.journal.append(
                CheckRan(own.name, Device(device) if device else None, observation, log)
            )
    return journalled_result(run.journal), run.path


def record(
    result: ProbeResult, command_line: CommandLine, out: Path | None, progress: Progress
) -> Path:
    """Makes a run directory from a result that the suite wrote elsewhere, and returns its path."""
    with _recorded(out, "report", command_line, progress) as run:
        run.journal.append(ChecksPlanned(tuple(it.probe for it in result.checks), result.asked))
        stopped = [RunStopped(result.stopped)] if result.stopped else []
        for event in (StackDescribed(result.subject, result.stack), *result.checks, *stopped):
            run.journal.append(event)
    return run.path


def _gpus_to_hold(settings: Settings) -> list[str]:
    """Returns the UUIDs of all GPUs that the checks can see, since the suite chooses among them."""
    if settings.device == "cpu":
        return []
    setting = {**os.environ, **settings.env}.get("CUDA_VISIBLE_DEVICES")
    return [gpu.uuid for gpu in gpus_shown_by(setting)]


def _observed(
    request: Request, target: Target, observe: Callable[[Target], Seen], run: RunDirectory
) -> tuple[Seen, tuple[Node, ...]]:
    if request.fleet:
        return request.fleet.run_on(request.group, target, observe, run)
    return observe(target), ()


def _run_suite(
    request: Request,
    checks: Sequence[SuiteCheck],
    target: Target,
    run: RunDirectory,
    progress: Progress,
) -> Request:
    """Runs the suite's checks and journals them. With no checks, it still describes the stack.

    Returns the request for the other probes, which keep to the nodes that were described.
    """
    names, done = {check.name for check in checks}, 0
    label = f"running {count(len(checks), 'check')}" if checks else "inspecting the installed stack"
    with progress.activity(label) as on_percent:

        def watch(line: str) -> None:
            nonlocal done
            if (found := _PROGRESS.match(line)) and (found["several"] or found["name"] in names):
                done += int(found["several"] or 1)
                on_percent(min(100 * done // len(checks), 100))

        watched, observe = replace(target, on_line=watch), partial(run_checks, checks)
        (document, observations), nodes = _observed(request, watched, observe, run)
    result, on = from_document(document), tuple(node.name for node in nodes)
    if on:
        result = replace(result, subject=some_of(on))
    run.journal.append(StackDescribed(result.subject, result.stack))
    for check in result.checks:
        seen = replace(check, observation=observations[check.probe], log=run.relative(target.log))
        run.journal.append(seen)
    return replace(request, group=replace(request.group, names=on))


def _target(request: Request, environment: LocalEnvironment, log: Path) -> Target:
    scratch, settings = log.with_suffix(""), request.settings
    scratch.mkdir()  # It stays, as the place where the logged command runs.
    places = (Cell("host"), environment, scratch, scratch, log)
    limits = (request.timeout, settings.ranks)
    return Target(*places, *limits, settings.env, settings=settings, automatic=True)


def _recorded(
    out: Path | None, job: str, command_line: CommandLine, progress: Progress
) -> AbstractContextManager[RunDirectory]:
    path = out or new_run_path(Path("reports"), job)
    return recorded(job, command_line, path, detect_host(), progress, build_report)
