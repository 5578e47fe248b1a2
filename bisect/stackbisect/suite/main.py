"""The command line of the exported suite: its flags, its progress lines and its result."""

from __future__ import annotations

import argparse
import json
import math
import os
import signal
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Mapping, Sequence

from . import catalogue
from .adapters.table import ADAPTERS
from .assumption import Assumption, WrongAssumptionError
from .checks.users import users_check
from .facts import Facts, imported_json
from .inventory import describe_stack
from .launch.launchers import (
    AGENT,
    EVERY_LAUNCHER,
    LAUNCHERS,
    NO_LAUNCHER,
    for_srun,
    launcher_variables,
)
from .masking import known, masked, masked_throughout
from .outcome import FAILURES, INFRA, NOT_RUN, BrokenStackError, NotRunError, Outcome
from .plan import Check, Context, LaunchConfig
from .recorder.run import record
from .run import as_outcome, run_checks, run_users_program
from .settings import DEFAULT_RANKS, Settings, add_device_flag, add_flags, flag_type
from .survey import import_frameworks, survey_host

RESULT_MARK = "stackbisect-result: "
PROGRESS_MARK = "* "


def main(work: Path, arguments: Sequence[str]) -> int:
    """Runs the suite in the directory `work`, and returns the exit code of `stackbisect probe`."""
    parser = _parser()
    args = parser.parse_args(arguments)
    own = [users_check(*function) for function in args.function]
    try:
        checks = [
            *catalogue.select(args.probe or [catalogue.DEFAULT] * (not own and not args.result)),
            *own,
        ]
    except ValueError as error:
        parser.error(str(error))
    if args.list:
        print("\n".join(check.name for check in checks))
        return 0
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # As it is under nohup.
            signal.signal(number, signal.default_int_handler)
    try:
        context = _prepare(args, work)
        if args.program:
            _deliver(_program_document(args, context), args.result)
            return 0
        assumed = context.assumption
        outcomes, context = _run(checks, args, context)
    except KeyboardInterrupt:
        return 130
    asked = [*args.probe, *(check.name for check in own)]
    missed = [] if args.result else _gaps(asked, outcomes)
    for gap in missed:
        print(f"incomplete: {masked(gap)}")
    document = {**_document(outcomes, context), "asked": asked}
    if args.earlier:
        document["imported"] = None if context.facts.broken else imported_json(context.facts)
        document["was_misled"] = context.assumption is not assumed
    else:
        document["stack"] = describe_stack(context.facts, context.settings.env)
    _deliver(document, args.result)
    verdicts = {outcome.verdict for outcome in outcomes.values()}
    if verdicts & set(FAILURES):
        return 1
    return 3 if INFRA in verdicts else 4 if missed or verdicts == {NOT_RUN} else 0


def _run(
    checks: Sequence[Check], args: argparse.Namespace, context: Context
) -> tuple[dict[str, Outcome], Context]:
    """Runs the checks, and returns their outcomes with a context whose facts are borne out."""
    try:
        outcomes = run_checks(checks, context, _show)
        if context.assumption:
            context.assumption.settle()  # Unless a launch has.
    except WrongAssumptionError as error:
        print("starting again: this stack is not like that of the last run", flush=True)
        context = _context(args, context.work, error.facts)
        outcomes = run_checks(checks, context, _show)
    return outcomes, context


def _gaps(asked: Sequence[str], outcomes: Mapping[str, Outcome]) -> list[str]:
    absent = {name: it for name, it in outcomes.items() if it.verdict == NOT_RUN}
    ran = [name for name in outcomes if name not in absent]
    return list(
        catalogue.gaps(asked, ran, {name: (it.obstacle, it.summary) for name, it in absent.items()})
    )


def _parser() -> argparse.ArgumentParser:
    frameworks = " and ".join(adapter.title for adapter in reversed(list(ADAPTERS.values())))
    parser = argparse.ArgumentParser(
        description=f"Checks the {frameworks} of this Python. `stackbisect report` reads what "
        "it prints.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--probe", action="append", default=[], metavar="NAME", help="a check, family or glob")
    add("--list", action="store_true", help="name the checks, and run nothing")
    add("--ranks", type=flag_type(_whole), metavar="N", help="default: every GPU, or 2 on CPUs")
    add_device_flag(add)
    add("--timeout", type=flag_type(_seconds), metavar="SECONDS", help="without progress")
    add(
        "--function",
        action="append",
        default=[],
        nargs=3,
        metavar=("NAME", "FILE", "FUNCTION"),
        help="a probe of your own",
    )
    add_flags(add, LAUNCHERS)
    add("--verbose", action="store_true", help="show what the launchers and ranks print")
    # How stackbisect itself runs the file, in an environment that it has already cleaned.
    add("--result", type=Path, help=argparse.SUPPRESS)
    add("--named", action="append", help=argparse.SUPPRESS)
    add("--earlier", type=Path, help=argparse.SUPPRESS)  # In a trial: see `_assumption`.
    add("--slurm", type=json.loads, help=argparse.SUPPRESS)
    add("--steps", type=int, help=argparse.SUPPRESS)
    add("--alone", action="store_true", help=argparse.SUPPRESS)
    add("--reference", type=Path, help=argparse.SUPPRESS)
    add("--program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _prepare(args: argparse.Namespace, work: Path) -> Context:
    """Sets the variables that ranks inherit, and surveys the stack."""
    settings = Settings.from_flags(args)
    args.slurm = args.slurm or for_srun(os.environ)
    withheld = [] if args.result else launcher_variables(set(os.environ) - set(settings.env))
    for name in withheld:
        del os.environ[name]
    if withheld:
        print(f"withheld from the ranks (--env passes one on): {', '.join(withheld)}", flush=True)
    os.environ.update(settings.env)
    known.add_variables(settings.env.items())
    # The MPI of an environment that was never activated is beside its Python.
    os.environ["PATH"] = os.pathsep.join(
        dict.fromkeys([*os.get_exec_path(), str(Path(sys.executable).parent)])
    )
    assumption = _assumption(args, work)
    installed = assumption.facts if assumption else import_frameworks(work)
    return replace(_context(args, work, installed), assumption=assumption)


def _assumption(args: argparse.Namespace, work: Path) -> Assumption | None:
    """Reads what an earlier run `imported`, if there was one and it could see no GPU."""
    if not (args.device == "cpu" and args.earlier and args.earlier.exists()):
        return None
    earlier = json.loads(args.earlier.read_text())
    return None if earlier["gpus"] else Assumption(earlier, lambda: import_frameworks(work))


def _context(args: argparse.Namespace, work: Path, installed: Facts) -> Context:
    """Surveys the host, and chooses device and ranks."""
    settings, facts = Settings.from_flags(args), survey_host(installed, args.slurm)
    meant_for_gpus = facts.gpus or (facts.torch_cuda and (facts.host_gpus or facts.driver_error))
    device = args.device or ("gpu" if meant_for_gpus else "cpu")
    ranks = settings.ranks or (len(facts.gpus) if device == "gpu" else 0) or DEFAULT_RANKS
    named = args.named or args.probe
    if facts.agent:
        settings = replace(settings, launcher=AGENT)
    return Context(facts, EVERY_LAUNCHER, settings, device, ranks, work, named, args.verbose)


def _show(names: Sequence[str], outcome: Outcome) -> None:
    name = f"{len(names)} checks" if names[1:] else names[0]
    print(f"{PROGRESS_MARK}{name}: {outcome.verdict}: {masked(outcome.summary)}", flush=True)


def _program_document(args: argparse.Namespace, context: Context) -> dict[str, Any]:
    try:
        if args.steps:
            return record(args.program, args.steps, args.alone, args.reference, context)
        if args.alone and not (context.facts.frameworks or context.facts.broken):
            without_torch = replace(context, device="cpu", ranks=1)  # It may still see the GPUs.
            alone = LaunchConfig(NO_LAUNCHER, ranks=1)
            return run_users_program(args.program, without_torch, alone)
        return run_users_program(args.program, context)
    except (NotRunError, BrokenStackError) as error:
        return {"outcome": asdict(as_outcome(error)), "proof": {}}


def _document(outcomes: Mapping[str, Outcome], context: Context) -> dict[str, Any]:
    """Returns the result as JSON. Checks of one launch share a proof, which is written once."""
    proofs: list[Mapping[str, str]] = []
    checks = []
    for name, outcome in outcomes.items():
        if outcome.proof not in proofs:
            proofs.append(outcome.proof)
        fields = {**asdict(outcome), "proof": proofs.index(outcome.proof)}
        checks.append({"probe": name, "device": context.device, **fields})
    return {"schema": 1, "job": "probe", "checks": checks, "proofs": proofs}


def _deliver(document: Mapping[str, Any], file: Path | None) -> None:
    if file:
        file.write_text(json.dumps(document))
    else:
        print(RESULT_MARK + json.dumps(masked_throughout(document)))


def _whole(text: str) -> int:
    if not (text.isdigit() and int(text) > 0):
        raise ValueError(f"{text!r} is not a whole number above 0")
    return int(text)


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(f"{text!r} is not a number of seconds above 0")
    return float(text)
