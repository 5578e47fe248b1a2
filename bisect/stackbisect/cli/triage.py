"""`stackbisect triage GREEN_RUN RED_RUN`. What no flag says is taken from the red run's command."""

import argparse
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NoReturn

from stackbisect.cli import answer, matrix, options, run_spec, search_flags
from stackbisect.cli.answer import conclude
from stackbisect.cli.matrix import FLAGS
from stackbisect.cli.terminal import Terminal
from stackbisect.config.project import Project, is_url
from stackbisect.journal.directory import check_usable
from stackbisect.journal.secrets import is_masked, restored_arguments, stored
from stackbisect.model.errors import ExitCode, UsageError
from stackbisect.probes.base import Probe
from stackbisect.probes.table import PROBES
from stackbisect.runtimes.packages.differences import Difference, Kind, between
from stackbisect.suite.settings import Settings
from stackbisect.workflows.environment.experiment import Method
from stackbisect.workflows.environment.triage import TriageRequest, triage
from stackbisect.workflows.environment.triage_runs import (
    MatrixRun,
    Regression,
    find_regressions,
    read_matrix_run,
    suspect_training,
    unrecalled_differences,
)

# Not inherited: the runs' own cells, locks and variables are used, and the check that turned red.
_OF_ONE_RUN = {"revision", "cell", "probe", "matrix", "lock", "out", "list", "runtime", "env"}
_OF_ONE_RUN |= {"shard", "with_files", *FLAGS}
_PATHS = {"project", "repo", "hold_repo", "script", "templates"}
_PATHS |= {"slurm_config", "kubernetes_config"}
_SHAPE_THE_CHECK = {"run", "script", "timeout", "project", "hold", "launcher"}
_SHAPE_THE_CHECK |= {"ranks", "nodes", "gpus"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("green", type=Path, metavar="GREEN_RUN", help="the directory of a matrix run that passed")
    add("red", type=Path, metavar="RED_RUN", help="that of a later one that failed")
    add("--cell", metavar="GLOB", help="where several cells turned red, the one to look into")
    add("--list", action="store_true", help="name the checks that turned red, and run nothing")
    add("--rebuild", action="store_true", help="share no build between environments")
    search_flags.add_check_flags(parser, "the first that turned red", metric=False)
    search_flags.add_search_flags(parser)
    answer.add_flags(parser)
    options.add_project_flags(parser)
    options.add_runtime_flags(parser)
    options.add_run_flags(parser)
    parser.set_defaults(source=None)


def run(args: argparse.Namespace, terminal: Terminal) -> ExitCode:
    if args.lock:
        raise UsageError("The runs hold their own locks.", "Leave out --lock.")
    green, red = read_matrix_run(args.green), read_matrix_run(args.red)
    if args.out:
        if any(it.resolve().is_relative_to(args.out.resolve()) for it in (args.green, args.red)):
            raise UsageError(f"{args.out} holds a run that is to be read.", "Give another --out.")
        check_usable(args.out)
    named = args.probe or [name for name in ("run", "script") if getattr(args, name)]
    if args.train is None:
        regression, *others = find_regressions(green, red, args.cell, named)
    elif args.list:
        raise UsageError("--list names what turned red, and runs nothing.", "Leave out --train.")
    else:
        regression, others = suspect_training(green, red, args.cell), []
    if args.list:
        _list([regression, *others], red, terminal)
        return ExitCode.OK
    green, red = green.at(regression.green), red.at(regression.red)
    has_own_check = args.run or args.with_files
    _inherit(args, red, regression)
    green, red, overridden = _share_out_variables(args, green, red)
    project = run_spec.project_from(args)
    probe = _probe(args, project, red, regression)
    files_of = None if has_own_check else (red.directory_of(regression.red), red.started)
    context = run_spec.context_from(args, terminal, project, files_of)
    patterns = search_flags.patterns_from(args)
    request = TriageRequest(
        green,
        red,
        regression,
        tuple(others),
        (*_changed_flags(green, red), *overridden, *unrecalled_differences(green, red, regression)),
        probe,
        Method(search_flags.options_from(args), patterns, args.rebuild, regression.check.device),
        answer.follow_up(args, terminal),
        answer.follow_up_release(args, terminal),
        args.out,
    )
    return conclude(triage(context, request), terminal)


def _list(regressions: Sequence[Regression], red: MatrixRun, terminal: Terminal) -> None:
    """Prints the checks that turned red. The first would be looked into, and its shard tells CI
    which runner suits.
    """
    listed = []
    for regression in regressions:
        seen, part = (
            regression.failure.observation,
            red.result.sharding.shard_of(regression.red.cell),
        )
        listed.append(
            {
                "cell": regression.red.cell,
                **asdict(regression.check),
                "shard": part and str(part.shard),
            }
            | {"verdict": seen.verdict, "summary": seen.summary}
        )
        terminal.say(f"{regression}: {seen.verdict}: {seen.summary}")
    terminal.document = {"schema": 1, "job": "triage-list", "turned_red": listed}


class _RecordedParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"A run's command cannot be read: {message}.", "Name another run.")


def _flags_of(matrix_run: MatrixRun) -> dict[str, object]:
    parser = _RecordedParser(add_help=False, allow_abbrev=False)
    matrix.add_arguments(parser)
    return vars(parser.parse_known_args(restored_arguments(matrix_run.started.arguments[1:]))[0])


def _inherit(args: argparse.Namespace, red: MatrixRun, regression: Regression) -> None:
    """Fills the flags that were not given from the red run's command."""
    own = options.cluster_named(args)
    others = [flags for kind, flags in options.CLUSTER_FLAGS.items() if own not in (None, kind)]
    for name, value in _flags_of(red).items():
        if name in _OF_ONE_RUN.union(*others) or getattr(args, name, None) is not None:
            continue
        if is_masked(_as_text(value)):
            flag = f"--{name.replace('_', '-')}"
            raise UsageError(f"{red.path} does not keep the secret in {flag}.", f"Give {flag}.")
        if name in _PATHS and value and not is_url(str(value)):
            # There may well be a directory that has a shipped project's name.
            there = _find(red, str(value), os.path.isfile if name == "project" else os.path.exists)
            value = Path(there) if isinstance(value, Path) else there
        if name == "ssh" and str(value).startswith("@"):
            value = f"@{_find(red, str(value)[1:], os.path.exists)}"
        setattr(args, name, value)
    assert regression.red.environment
    # A lock that Docker made serves conda too, where there is no Docker.
    made_by = regression.red.environment.lock.runtime
    args.runtime = args.runtime or (None if made_by == "docker" else made_by)


def _find(matrix_run: MatrixRun, name: str, exists: Callable[[Path], bool]) -> str:
    """Returns a path as the run found it; or, for a run from another machine, in the checkout
    here."""
    there = Path(matrix_run.started.directory, name)
    if exists(there):
        return str(there)
    if Path(name).is_relative_to(matrix_run.started.directory):
        return str(Path(name).relative_to(matrix_run.started.directory))
    return name


def _share_out_variables(
    args: argparse.Namespace, green: MatrixRun, red: MatrixRun
) -> tuple[MatrixRun, MatrixRun, list[Difference]]:
    """Gives each run the `--env` values that the other lacks, so that they can be tried. The rest
    stay flags, which no build sees. Returns too the differences that triage's own `--env` hides."""
    given = Settings.from_flags(args).env
    old, new = (Settings.from_flags(argparse.Namespace(**_flags_of(it))).env for it in (green, red))
    alike = {name: it for name, it in new.items() if old.get(name) == it and name not in given}
    shared = {**red.with_secrets(alike), **given}
    args.env = [shared]
    green, red = (
        replace(matrix_run, variables={name: it for name, it in env.items() if name not in shared})
        for matrix_run, env in ((green, old), (red, new))
    )
    return green, red, [it for it in between(Kind.VARIABLE, old, new) if it.name in given]


def _probe(
    args: argparse.Namespace, project: Project, red: MatrixRun, regression: Regression
) -> Probe:
    name = regression.check.probe
    args.run, args.script = (getattr(args, it) if it == name else None for it in ("run", "script"))
    args.probe = [] if args.run or args.script or args.train is not None else [name]
    if args.probe and name not in PROBES and not name.startswith("speed/"):
        args.matrix = args.matrix or _find(red, red.result.plan.matrix, os.path.exists)
    return run_spec.chosen_probes(args, project)[0]


def _as_text(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(_as_text, value))
    if isinstance(value, dict):
        return " ".join(f"{name}={it}" for name, it in value.items())
    return str(value)


def _changed_flags(green: MatrixRun, red: MatrixRun) -> tuple[Difference, ...]:
    old, new = (
        {
            f"--{name}": stored([_as_text(it)])[0]
            for name, it in flags.items()
            if it and name in _SHAPE_THE_CHECK
        }
        | {"stackbisect": matrix_run.started.version}
        | {
            f"the check's {it.path}": it.digest[:12]
            for it in matrix_run.started.files
            if not it.withheld
        }
        for matrix_run, flags in ((green, _flags_of(green)), (red, _flags_of(red)))
    )
    return tuple(between(Kind.SETTING, old, new))
