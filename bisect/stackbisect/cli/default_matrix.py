"""Turns the flags of a command without `--matrix` into a default matrix that fits its run."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

from stackbisect.cli import run_spec
from stackbisect.cli.options import DEFAULT_MATRIX, cluster_named
from stackbisect.config import versions
from stackbisect.config.cell_id import ids_meant
from stackbisect.config.default_cell import Subject, cell_named
from stackbisect.config.matrix import load_matrix
from stackbisect.config.project import Project
from stackbisect.config.tables import torch_table
from stackbisect.runner.context import RunContext
from stackbisect.runner.default_matrix import (
    Fitted,
    Needs,
    fit_to_host,
    fit_to_project,
    giving_gpus,
)
from stackbisect.runtimes.base import Runtime
from stackbisect.system.host import Host, detect_host


def fit_to_run(
    args: argparse.Namespace,
    context: RunContext,
    releases: Sequence[str | None],
    wants_cuda: bool = True,
) -> RunContext:
    """Fits the default matrix to a run that builds these releases, for `matrix_from` to return.

    A run that is resumed or has a `--lock` keeps the cell that was chosen then.
    """
    if args.matrix or args.runtime == "host":
        return context
    spec = context.spec
    subjects = [Subject(spec.project, releases)]
    if spec.held:
        subjects.append(Subject(spec.held.project, [spec.held.source.version(spec.held.commit)]))
    host = context.host if wants_cuda and _takes_this_machine(args) else None
    runtimes = giving_gpus(context.runtimes, host) if host else context.runtimes
    if runtimes != context.runtimes:
        context.progress.say("docker is not used: it lacks the NVIDIA Container Toolkit")
    earlier = [spec.resumes.default_cell or ""] if spec.resumes else list(spec.locks)
    machine = None if spec.resumes else host
    if fitted := _fit(args, subjects, runtimes, machine, earlier):
        context.progress.say(str(fitted))
    cell = run_spec.matrix_from(args).cells[0]
    return replace(context, spec=replace(spec, default_cell=cell.id), runtimes=runtimes)


def fit_to_machine(
    args: argparse.Namespace,
    subject: Subject,
    runtimes: tuple[Runtime, ...],
    host: Host,
    locked: Sequence[str] = (),
) -> Fitted | None:
    """Fits the default matrix as `fit_to_run` would, for a command that opens no source.

    `locked` are the IDs of the cells in its `--lock`.
    """
    if args.matrix or vars(args).get("runtime") == "host":
        return None
    machine = host if _takes_this_machine(args) else None
    return _fit(args, [subject], giving_gpus(runtimes, host), machine, locked)


def newest_of(project: Project) -> Subject:
    """Returns the subject of a command that is told no release and opens no source.

    A run fits a project that does not state its version to every rule, and so does this.
    """
    return Subject(project, newest=project.version is not None)


def older_releases_note(fitted: Fitted, project: Project) -> str:
    """Says so if the cell that was fitted to `newest_of(project)` does not suit every release."""
    why = Subject(project).why_not(fitted.cell)
    if not why or newest_of(project).why_not(fitted.cell):
        return ""
    return (
        f"The CUDA cell is for the newest releases, and {why}. "
        "`stackbisect matrix RELEASE --list` shows the cell of another."
    )


def awaits_fitting(args: argparse.Namespace) -> bool:
    """Returns whether `--cell` may match a cell that the matrix has only once it is fitted."""
    return bool(args.cell and not args.matrix and _takes_this_machine(args) and detect_host().gpus)


def _fit(
    args: argparse.Namespace,
    subjects: Sequence[Subject],
    runtimes: Sequence[Runtime],
    host: Host | None,
    earlier: Sequence[str],
) -> Fitted | None:
    """Replaces the matrix that the command has read, and returns what was chosen for the host.

    A CUDA cell among the `earlier` IDs is kept, and nothing is chosen.
    """
    kept = next((cell for cell in map(cell_named, earlier) if cell and cell.cuda), None)
    axis, own_base = vars(args).get("axis"), bool(run_spec.runtime_options(args).base_image)
    torch = _release(args.old) if axis == "torch" else None
    needs = Needs(subjects, torch, axis in ("torch", "python"), own_base)
    matrix = fit_to_project(load_matrix(DEFAULT_MATRIX), needs)
    cell, *others = matrix.cells
    fitted = fit_to_host(cell, needs, runtimes, host) if host and not kept else None
    cell = fitted.cell if fitted else kept or cell
    run_spec.set_default_matrix(args, replace(matrix, cells=(cell, *others)))
    return fitted


def _takes_this_machine(args: argparse.Namespace) -> bool:
    """Returns whether the command's CUDA cell is for this machine's GPUs.

    The nodes of a cluster need not have them, and the shards of a matrix must agree on its cells.
    `--cell` may name only the CPU cell, or whole IDs.
    """
    if cluster_named(args) or any(map(vars(args).get, ("shard", "format"))):
        return False
    cuda, cpu = (cell.id for cell in load_matrix(DEFAULT_MATRIX).cells)
    globs = run_spec.cell_globs(args)
    return not globs or any(
        not cell_named(it) and ids_meant(it, [cuda, cpu]) != [cpu] for it in globs
    )


def _release(written: str) -> str | None:
    """Returns the release of torch that an end of a search means, if the tables have it."""
    version = versions.plain_version("torch", written)
    known = [it for series in torch_table().series.values() for it in series.releases]
    return next((it for it in reversed(known) if f"{it}.".startswith(f"{version}.")), None)
