"""`stackbisect report FILE`: a result from elsewhere, judged and written as a report."""

import argparse
from pathlib import Path

from stackbisect.cli import options
from stackbisect.cli.exit_codes import EXIT_CODES
from stackbisect.cli.probe_summary import print_result
from stackbisect.cli.terminal import Terminal
from stackbisect.errors import ExitCode, UsageError
from stackbisect.jobs.probe import record
from stackbisect.observation import Device
from stackbisect.probes.in_cell.bandwidth import COLLECTIVES
from stackbisect.probes.in_cell.settings import add_topology_flag
from stackbisect.probes.nccl_tests import judge_nccl_tests
from stackbisect.record.probed import CheckRan
from stackbisect.report.probe_result import ProbeResult, parse_probe_result, read_saved


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file",
        type=Path,
        metavar="FILE",
        help="what the exported suite or nccl-tests printed, or -",
    )
    options.add_out_flag(add)
    add = parser.add_argument_group("for nccl-tests").add_argument
    add_topology_flag(add)
    add("--collective", choices=COLLECTIVES, help="where the output does not say")


def run(args: argparse.Namespace, terminal: Terminal) -> ExitCode:
    file = Path("/dev/stdin") if str(args.file) == "-" else args.file
    text = read_saved(file)
    result = parse_probe_result(file, text)
    if result and (args.topology or args.collective):
        raise UsageError(
            "--topology and --collective are for the output of nccl-tests.",
            "The suite judges as it runs: give --topology to it.",
        )
    result = result or _of_nccl_tests(file, text, args)
    print_result(result, record(result, args.out, terminal), terminal)
    return EXIT_CODES[result.outcome]


def _of_nccl_tests(file: Path, text: str, args: argparse.Namespace) -> ProbeResult:
    judged = judge_nccl_tests(text, file.name, args.topology or {}, args.collective)
    if not judged:
        raise UsageError(
            f"{file} holds neither a result of the probes nor timings of nccl-tests.",
            "Give it all that they printed. Other runs have their report in index.html.",
        )
    return ProbeResult(file.name, [CheckRan(name, Device.GPU, it) for name, it in judged.items()])
