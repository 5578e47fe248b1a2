"""Turns parsed flags into a `RunSpec`, and into the project, cells and probes that they name."""

import argparse
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from stackbisect.cli import check_flags, own_repository
from stackbisect.cli.options import DEFAULT_MATRIX, DEFAULT_PROJECT, cluster_named
from stackbisect.config.cell import Cell
from stackbisect.config.default_cell import cell_named
from stackbisect.config.matrix import Matrix, load_matrix
from stackbisect.config.matrix_file import DeclaredProbe
from stackbisect.config.project import Project, load_project
from stackbisect.executors.base import Executor, ExecutorOptions
from stackbisect.executors.fleet import Fleet
from stackbisect.executors.table import DRY_RUNS, EXECUTORS, FLEETS
from stackbisect.journal.directory import read_locks
from stackbisect.journal.events.bisection import BARE_PROJECT
from stackbisect.journal.events.trials import RunStarted
from stackbisect.model.errors import UsageError
from stackbisect.model.progress import Progress
from stackbisect.probes.base import Probe
from stackbisect.probes.commands import BuildAlone, Script, ShellCommand
from stackbisect.probes.table import find_probes
from stackbisect.probes.training import DEFAULT_STEPS, Training
from stackbisect.runner.context import RunContext
from stackbisect.runner.machine import settle_machine
from stackbisect.runner.resuming import PinnedSource, stored_files, unfinished_run, why_not_resume
from stackbisect.runner.spec import Held, RunSpec
from stackbisect.runtimes.base import Runtime, RuntimeOptions
from stackbisect.runtimes.host import host_cell
from stackbisect.runtimes.table import AUTO, candidate_runtimes
from stackbisect.sources.check.overlay import Overlay
from stackbisect.sources.patches import Patch, picked, read_patch
from stackbisect.sources.source import Source, SourceKind, open_source
from stackbisect.suite import settings
from stackbisect.system.host import Host, detect_host

_NEEDS_RANKS = re.compile(rb"distributed|horovod|deepspeed|mpi4py|RANK|WORLD_SIZE")


def context_from(
    args: argparse.Namespace,
    progress: Progress,
    project: Project | None = None,
    files_of: tuple[Path, RunStarted] | None = None,
) -> RunContext:
    """Returns the run's spec in its context. This opens the source, so it may use the network.

    The check's files are those at hand, or else the `files_of` an earlier run.
    """
    flag = vars(args).get  # Each command has only some of the flags.
    project = project or project_from(args)
    check_flags.point_at_checkouts(args, project)
    locks = read_locks(args.lock) if args.lock else {}
    executor = _executor_from(args, progress)
    runtimes, host = _machine_from(args, project, progress)
    resumes = flag("resumes")
    if resumes and (reason := why_not_resume(resumes, host)):
        raise UsageError(f"{args.out} cannot be resumed: {reason}.", "Start its command again.")
    source = open_source(project, progress, args.repo, SourceKind(args.source))
    declared = matrix_from(args).probes if flag("matrix") else ()
    at_hand = partial(check_flags.files_from, args, declared, source, progress)
    if stored := ((args.out, resumes) if resumes else files_of):
        files = stored_files(stored[0], stored[1], at_hand)
    else:
        files = at_hand()
    check_flags.announce(files, progress)
    resumes = resumes or unfinished_run(
        flag("out"), args.command_line.arguments, host, source, files, progress
    )
    pins = dict(resumes.revisions if resumes else {})
    source = PinnedSource(source.origin, source.version_file, source.labels, pins=pins)
    spec = RunSpec(
        project=project,
        command_line=args.command_line,
        resumes=resumes,
        held=_held(args, project, progress),
        locks=locks,
        build_command=flag("build"),
        build_timeout=args.build_timeout,
        builds_at_once=flag("jobs") or 1,
        patches=_patches(flag("pick", ()), flag("patch", ()), source),
        overlays=(Overlay(files),),
        timeout=flag("timeout") or RunSpec.timeout,
        ranks=flag("ranks") or (args.nodes if (flag("nodes") or 1) > 1 else None),
        gpus=flag("gpus"),
        suite=settings.Settings.from_flags(args),
    )
    return RunContext(spec, source, runtimes, host, progress, executor)


def _patches(picks: Sequence[str], files: Sequence[Path], source: Source) -> tuple[Patch, ...]:
    commits = [picked(source.mirror, source.resolve_change(name)) for name in picks]
    return (*commits, *(read_patch(source.mirror, file) for file in files))


def _held(args: argparse.Namespace, project: Project, progress: Progress) -> Held | None:
    if project.held is None:
        if args.hold or args.hold_repo:
            raise UsageError(f"{project.name} holds no other project fixed.", "Leave out --hold.")
        return None
    held = load_project(project.held.project)
    source = open_source(held, progress, args.hold_repo, SourceKind(args.source))
    return Held(held, source, source.resolve(args.hold or project.held.revision))


def project_from(args: argparse.Namespace) -> Project:
    """Returns the project, without one that it holds on request unless that was asked for.

    The default is only for its own source, so another repository has no recipe and no probes.
    """
    if not args.project and own_repository.is_meant(args):
        return own_repository.bare_project(args)
    project = load_project(args.project or DEFAULT_PROJECT)
    is_asked_for = vars(args).get("hold") or vars(args).get("hold_repo")
    if project.held and project.held.on_request and not is_asked_for:
        return project.model_copy(update={"held": None})
    return project


def project_or_repository(args: argparse.Namespace) -> Project:
    """Returns the project of a command that takes the user's own `--build` and `--run`.

    With no `--project`, those mean the user's repository, on this machine as it is.
    """
    for flag, command in (("--build", args.build), ("--run", args.run)):
        if command is not None and not command.strip():
            raise UsageError(f"{flag} is empty.", "Give it a shell command.")
    if args.project or not (args.build or args.run or own_repository.is_meant(args)):
        return project_from(args)
    if not vars(args).get("axis"):
        prefer_host(args)
    return own_repository.bare_project(args)


def require_something_to_check(probes: Sequence[Probe], project: Project) -> None:
    if project.build is None and any(isinstance(probe, BuildAlone) for probe in probes):
        if project.name == BARE_PROJECT:
            raise UsageError(
                "No check is given, and the repository has no project file that names one.",
                "Give --run CMD or --script FILE. `stackbisect init` writes a project file.",
            )
        raise UsageError(
            f"{project.name} has no [build] table, so there is no build to check.",
            "Add one to the project file, or give --run.",
        )


def chosen_probes(
    args: argparse.Namespace, project: Project, declared: Sequence[DeclaredProbe] | None = None
) -> list[Probe]:
    """Returns the probes of `--probe`, `--script`, `--train` and `--run`, or else the project's and
    those that the matrix declares.
    """
    if declared is None:
        declared = matrix_from(args).probes if getattr(args, "matrix", None) else ()
    probes = find_probes(args.probe or (), declared)
    if args.script:
        if not args.script.is_file():
            raise UsageError(f"There is no script {args.script}.", "Correct the path of --script.")
        probes.append(_script(args, project))
    if training := _training(args):
        probes.append(training)
    if args.run is not None:
        if not args.run.strip():
            raise UsageError("--run is empty.", "Give it a shell command.")
        check_flags.point_at_checkouts(args, project)
        probes.append(ShellCommand(args.run))
    usual = [*project.probes, *(each.name for each in declared)]
    return probes or find_probes(usual, declared) or [BuildAlone()]


def _script(args: argparse.Namespace, project: Project) -> Script:
    """Returns the probe of `--script`. Unless something speaks of ranks, it can do without them."""
    file, flag = args.script.resolve(), vars(args).get
    is_several = max(flag("ranks") or 1, flag("nodes") or 1) > 1
    is_asked = is_several or flag("launcher") or cluster_named(args)
    is_of_a_stack = project.needs_torch or project.held or project.run.nccl_library
    needs_ranks = is_asked or is_of_a_stack or _NEEDS_RANKS.search(file.read_bytes())
    return Script(file, may_run_alone=not needs_ranks)


def _training(args: argparse.Namespace) -> Training | None:
    """Returns the probe of `--train`, whose value is a file, or a file and its arguments."""
    flag = vars(args).get
    if (command := flag("train")) is None:
        if flag("steps"):
            raise UsageError("--steps is for --train, which is not given.", "Leave it out.")
        return None
    try:
        name, *arguments = [command] if os.path.isfile(command) else shlex.split(command) or [""]  # noqa: PTH113
    except ValueError as error:
        raise UsageError(f"--train cannot be read: {error}.", "Quote it as for a shell.") from None
    if not os.path.isfile(file := os.path.expanduser(name)):  # noqa: PTH111, PTH113
        raise UsageError(
            f"There is no script {name!r}.",
            "Give --train a Python file and its arguments, as in 'train.py --lr 0.1', with no "
            "python or launcher in front. --ranks starts the ranks.",
        )
    ranks = None if flag("ranks") or (flag("nodes") or 1) > 1 else 1
    steps = flag("steps") or DEFAULT_STEPS
    return Training(Path(file).resolve(), tuple(arguments), steps, ranks, Path.cwd())


def matrix_from(args: argparse.Namespace) -> Matrix:
    """Returns the matrix, which is read once for each command: it may be large, or a pipe."""
    name = args.matrix or DEFAULT_MATRIX
    read: dict[str, Matrix] = vars(args).setdefault("matrices_read", {})
    if name not in read:
        on_host = getattr(args, "runtime", None) == "host"
        read[name] = load_matrix(name, partial(_host_cell, args) if on_host else None)
        if not args.matrix:
            set_default_matrix(args, read[name])
    return read[name]


def set_default_matrix(args: argparse.Namespace, matrix: Matrix) -> None:
    """Sets what `matrix_from` returns without `--matrix`: this, and any cell that `--cell` spells
    out. An ID that one run printed then works in any command, and on any machine.
    """
    named = filter(None, map(cell_named, cell_globs(args)))
    cells = {cell.id: cell for cell in (*matrix.cells, *named)}
    read = vars(args).setdefault("matrices_read", {})
    read[DEFAULT_MATRIX] = replace(matrix, cells=tuple(cells.values()))


def cell_globs(args: argparse.Namespace) -> list[str]:
    """Returns the values of `--cell`, of which some commands take one and some many."""
    given = getattr(args, "cell", None) or []
    return [given] if isinstance(given, str) else list(given)


def matrix_or_host(args: argparse.Namespace) -> Matrix:
    """Returns the matrix, which is this machine alone on the host runtime if none is named."""
    if vars(args).get("runtime") == "host" and not (args.matrix or args.cell):
        return Matrix(Path("host"), (_host_cell(args),), is_host=True)
    return matrix_from(args)


def prefer_host(args: argparse.Namespace) -> None:
    """Chooses the host runtime, unless the command names a runtime or has cells to make."""
    if not (args.runtime or args.cell):
        args.runtime = "host"
        if not matrix_or_host(args).is_host:
            args.runtime = None


def _host_cell(args: argparse.Namespace) -> Cell:
    return host_cell(detect_host(), bool(getattr(args, "gpus", None)))


def one_cell(args: argparse.Namespace) -> Cell:
    """Returns the cell that `--cell` names, or else the matrix's first."""
    cells = matrix_or_host(args).select([args.cell] if args.cell else [])
    if not cells:
        raise UsageError("The matrix has no cells.", "`stackbisect matrix --list` says why.")
    if args.cell and len(cells) > 1:
        names = ", ".join(cell.id for cell in cells[:5])
        raise UsageError(f"--cell {args.cell} matches {len(cells)} cells.", f"Name one: {names}.")
    return cells[0]


def runtime_options(args: argparse.Namespace) -> RuntimeOptions:
    if args.templates and not args.templates.is_dir():
        raise UsageError(f"{args.templates} is not a directory.", "Correct --templates.")
    base_image = args.base_image or os.environ.get("STACKBISECT_BASE_IMAGE") or None
    return RuntimeOptions(base_image, args.templates)


def runtimes_from(args: argparse.Namespace) -> tuple[Runtime, ...]:
    return candidate_runtimes(args.runtime or AUTO, runtime_options(args))


def _machine_from(
    args: argparse.Namespace, project: Project, progress: Progress
) -> tuple[tuple[Runtime, ...], Host]:
    """Returns the runtimes, and the host that they run on, which may be a remote Docker
    daemon's."""

    def first_cell() -> Cell:
        chosen = matrix_from(args).select(cell_globs(args))
        return chosen[0] if chosen else Cell("none")

    return settle_machine(runtimes_from(args), project, first_cell, progress)


def _executor_from(args: argparse.Namespace, progress: Progress) -> Executor:
    """Makes the executor that the flags name, and lets it settle `--runtime auto`."""
    executor = EXECUTORS[cluster_named(args) or "local"](_executor_options(args), progress)
    if executor.default_runtime and args.runtime in (None, AUTO):
        args.runtime = executor.default_runtime
    return executor


def fleet_from(args: argparse.Namespace, progress: Progress) -> Fleet | None:
    """Returns the nodes of the cluster that the flags name, or None if they name none."""
    name = cluster_named(args)
    return FLEETS[name](_executor_options(args), progress) if name else None


def job_from(args: argparse.Namespace, progress: Progress) -> str:
    """Returns the job that the cluster would get for one trial, for `--dry-run`."""
    if not (name := cluster_named(args)):
        raise UsageError("--dry-run prints a cluster's job.", "Add --kubernetes, --ssh or --slurm.")
    return DRY_RUNS[name](_executor_options(args), progress)


def _executor_options(args: argparse.Namespace) -> ExecutorOptions:
    flag = vars(args).get
    return ExecutorOptions(
        config=flag("slurm_config") or flag("kubernetes_config"),
        hosts=flag("ssh"),
        nodes=flag("nodes") or 1,
        ranks=flag("ranks"),
        gpus=flag("gpus"),
        runtime=flag("runtime"),
        launcher=flag("launcher"),
        dry_run=bool(flag("shows_job")),
        timed=bool(flag("metric")),
    )
