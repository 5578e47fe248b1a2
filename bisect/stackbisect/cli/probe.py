"""`stackbisect probe`: runs the probes on an installed stack, and prints the failures last."""

import argparse
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from stackbisect.cli import options, run_spec
from stackbisect.cli.options import PROBE_HELP
from stackbisect.cli.terminal import Terminal, aligned
from stackbisect.config.matrix import load_probes
from stackbisect.config.project import Project
from stackbisect.executors.fleet import Group
from stackbisect.journal.directory import check_usable
from stackbisect.journal.events.probe import CheckRan
from stackbisect.model.errors import ExitCode, UsageError
from stackbisect.model.observation import Verdict
from stackbisect.model.wording import some_of
from stackbisect.probes.base import Probe, has_speed_check
from stackbisect.probes.commands import Script
from stackbisect.probes.suite import is_exported_suite, suite_source
from stackbisect.report.result import PAGE
from stackbisect.runner.spec import RunSpec
from stackbisect.suite import catalogue
from stackbisect.suite.settings import Settings, add_device_flag
from stackbisect.system.process import Command
from stackbisect.system.process import run as run_command
from stackbisect.system.text import printable
from stackbisect.workflows.matrix.result import Outcome
from stackbisect.workflows.probe.result import ProbeResult, build_result
from stackbisect.workflows.probe.run import Request, probe

_MOST_TIMING_ROWS = 60


def print_result(result: ProbeResult, directory: Path, terminal: Terminal) -> None:
    alike: dict[tuple[Verdict, str], list[CheckRan]] = defaultdict(list)
    for check in result.failures_first:
        seen = check.observation
        is_own = seen.verdict is Verdict.PASS
        alike[seen.verdict, check.probe if is_own else seen.summary].append(check)
    by_weight = sorted(alike.items(), key=lambda it: (it[0][0].is_failure, it[0][0] != "pass"))
    for (verdict, _), checks in by_weight:
        terminal.say("\n".join(_lines(verdict, checks, len(result.checks) == 1)))
    if result.outcome is Outcome.INCOMPLETE:
        terminal.say("\n".join(["", *result.gaps]))
    failed = {it.probe for it in result.checks if it.observation.verdict.is_failure}
    if edge := [it.name for it in catalogue.select([catalogue.EDGE]) if it.name in failed]:
        terminal.say(
            f"\nThe calls of {some_of(edge)} are legal but unusual. Healthy stacks fail some "
            "edge checks, so this matters only if your code makes such calls."
        )
    ending = result.outcome.replace("-", " ")
    terminal.console.print(
        printable(f"\n{result.subject}: {ending} ({result.tally})"), style="bold"
    )
    terminal.say(f"report: {directory / PAGE}")


def _lines(verdict: Verdict, checks: Sequence[CheckRan], is_alone: bool) -> Iterator[str]:
    """Yields the lines for checks that have one verdict for one reason."""
    seen = checks[0].observation
    names = ", ".join(check.probe for check in checks)
    if checks[1:] and seen.summary in catalogue.NOT_INSTALLED:
        names = f"{len(checks)} checks"
    gap = "\n" if verdict.is_failure else ""
    yield f"{gap}{verdict.replace('-', ' '):8} {names}: {seen.summary}"
    is_timing = checks[0].probe.startswith("speed/")
    if verdict.is_failure or is_timing or is_alone:
        for table in seen.evidence:
            yield from aligned(table, _MOST_TIMING_ROWS) if is_timing else aligned(table)
        if seen.caveat:
            yield f"  {seen.caveat}"


_IS_NEW_ENOUGH = "import sys; sys.stdout.write('usable' * (sys.version_info >= (3, 7)))"
_FOR_THE_EXPORTED_FILE = (
    "probe",
    "ranks",
    "device",
    "timeout",
    "launcher",
    "env",
    "sweep",
    "sizes",
    "topology",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--python", metavar="PATH", help="the stack's Python (default: the one on PATH)")
    add("--export", type=Path, metavar="FILE", help="write the suite as one file, and run nothing")
    add("--list", action="store_true", help="name the probes, and run nothing")
    add = parser.add_argument_group("the checks (default: correctness)").add_argument
    add("--probe", action="append", default=[], metavar="NAME", help=PROBE_HELP)
    add("--script", type=Path, metavar="FILE", help="a Python script, run on each rank")
    add("--matrix", metavar="FILE", help="also the probes that this matrix declares")
    add_device_flag(add)
    options.add_probe_flags(parser, usual_ranks="one for each GPU, or 2 on CPUs")
    options.add_executor_flags(parser)
    parser.set_defaults(run=None)


def run(args: argparse.Namespace, terminal: Terminal) -> ExitCode:
    if args.export:
        _export(args)
        terminal.say(
            f"wrote {args.export}; run it with the stack's Python, and save what it prints"
        )
        return ExitCode.OK
    if args.list and not args.probe:
        args.probe = ["*"]
    project = Project(name="stack", probes=(catalogue.DEFAULT,))
    probes = _runnable(
        run_spec.chosen_probes(args, project, load_probes(args.matrix) if args.matrix else ())
    )
    if args.list:
        names = [each.name for each in probes]
        terminal.document = {"schema": 1, "job": "probe-list", "probes": names}
        terminal.say("\n".join(names))
        return ExitCode.OK
    if args.out:
        check_usable(args.out)
    timeout = args.timeout or RunSpec.timeout
    asked = (*args.probe, *[Script.name] * bool(args.script))
    settings = Settings.from_flags(args)
    fleet, nodes = run_spec.fleet_from(args, terminal), args.nodes or 1
    if not fleet and (args.gpus or nodes > 1):
        raise UsageError(
            "--gpus and --nodes need a cluster.", "Add --ssh, --kubernetes or --slurm."
        )
    python = (args.python or "python3") if fleet else _python(args.python)
    ranks, gpus = (it and it // nodes for it in (args.ranks, args.gpus))
    group = Group(nodes, (), ranks, gpus, alone=has_speed_check(probes))
    request = Request(python, probes, settings, timeout, args.out, asked, fleet, group)
    result, directory = probe(request, args.command_line, terminal)
    print_result(result, directory, terminal)
    if result.outcome is Outcome.NOTHING_RAN and not args.python:
        terminal.say(f"This checked {request.python}. To check another Python, give --python.")
    return build_result(result).exit_code


def _runnable(probes: list[Probe]) -> list[Probe]:
    """Returns the probes that need no build. A glob may match others, which are left out."""
    runnable = [each for each in probes if each.traits.uses_gpus and not each.traits.needs_cuda]
    if not runnable:
        raise UsageError(
            f"{probes[0].name} looks at a build in a cell, and `probe` builds nothing.",
            "Use `stackbisect matrix`. `stackbisect inspect FILE` reads an installed library, and "
            "with --load has the driver load its kernels.",
        )
    return runnable


def _python(given: str | None) -> str:
    found = shutil.which(given) if given else shutil.which("python") or shutil.which("python3")
    remedy = "Give --python the Python, 3.7 or later, that has the framework to check."
    if found is None:
        raise UsageError(f"There is no program {given or 'python'}.", remedy)
    if "usable" not in run_command(Command([found, "-c", _IS_NEW_ENOUGH], 120)).output.split():
        raise UsageError(f"{found} is not Python 3.7 or later.", remedy)
    return str(Path(found).absolute())  # A virtual environment's is a link that must stay one.


def _export(args: argparse.Namespace) -> None:
    file: Path = args.export
    if cluster := options.cluster_named(args):
        raise UsageError(f"--export runs nothing, and takes no --{cluster}.", "Leave it out.")
    for flag in (*_FOR_THE_EXPORTED_FILE, "script", "matrix", "python", "out", "json"):
        if getattr(args, flag):
            remedy = f"Give --{flag} to the file when you run it."
            raise UsageError(
                f"--export writes the whole suite, and takes no --{flag}.",
                remedy if flag in _FOR_THE_EXPORTED_FILE else "Leave it out.",
            )
    try:
        if file.is_file() and file.stat().st_size and not is_exported_suite(file):
            raise UsageError(f"{file} holds something else.", "Give --export a new file.")
        file.write_text(suite_source(), encoding="utf-8")
    except OSError as error:
        cause = f"{file} cannot be written: {error.strerror}."
        raise UsageError(cause, "Give --export a file that you can write to.") from error
