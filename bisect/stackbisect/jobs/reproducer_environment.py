"""A reproducer's environment: a Dockerfile pinned by the lock, or the machine as it is."""

from dataclasses import dataclass, replace
from pathlib import Path

from stackbisect.cache import remove_tree
from stackbisect.config.cell import Base, BaseKind
from stackbisect.errors import UsageError
from stackbisect.jobs.reproducer_case import Side
from stackbisect.jobs.reproducer_shell import variable
from stackbisect.jobs.setup import Setup
from stackbisect.runtimes.base import Contents, RuntimeOptions
from stackbisect.runtimes.host import HostRuntime


@dataclass(frozen=True)
class Place:
    """Where a side runs. `directory` has its Dockerfile; with none, it is the reader's machine.

    Places with one `key` are the same.
    """

    key: str
    contents: Contents
    directory: str | None = None
    base: str | None = None


def write_places(setup: Setup, sides: dict[str, Side], folder: Path, log: Path) -> dict[str, Place]:
    """Sides that differ in nothing that is installed share one Dockerfile."""
    places = {
        name: _host(setup, side)
        if side.lock.runtime == HostRuntime.name
        else _image(setup, side, folder / f"environment-{name}", log)
        for name, side in sides.items()
    }
    first, second = places.values()
    if not (first.directory and second.directory and first.key == second.key):
        return places
    (folder / first.directory).rename(folder / "environment")
    remove_tree(folder / second.directory)
    return dict.fromkeys(places, replace(first, directory="environment"))


def _host(setup: Setup, side: Side) -> Place:
    runtime = next((it for it in setup.runtimes if it.name == HostRuntime.name), HostRuntime())
    environment = runtime.cached(side.cell)
    if environment is None:
        raise UsageError(f"This machine is no longer the cell {side.cell.id}.", "Run it again.")
    contents = environment.contents
    theirs = replace(
        contents,
        cuda_home=contents.cuda_home and variable("cuda_home"),
        nccl_home=contents.nccl_home and variable("nccl_home"),
    )
    return Place(contents.key, theirs)


def _image(setup: Setup, side: Side, directory: Path, log: Path) -> Place:
    # Docker's SDK is slow to import, and a run on the host has no other use for it.
    from stackbisect.runtimes.docker import context, environment, packages
    from stackbisect.runtimes.docker.bases import BaseImage
    from stackbisect.runtimes.docker.runtime import DockerRuntime

    at_hand = (it for it in setup.runtimes if isinstance(it, DockerRuntime))
    docker = next(at_hand, None) or DockerRuntime(RuntimeOptions())
    if side.lock.base_image:  # Docker's own image, or the same under Apptainer.
        cell = side.cell
        planned = docker.context(cell, log, side.lock)
    else:  # The conda runtime brings compilers and CUDA, whichever base the cell names.
        cell = (
            side.cell if side.cell.base.kind is BaseKind.PLAIN else replace(side.cell, base=Base())
        )
        base = BaseImage(docker.base_name(cell), docker.base_name(cell))
        lock = packages.replay_packages(cell, base, side.lock)
        planned = context.environment_context(cell, base, lock, docker.templates)
    reference = planned.base.reference
    # The reader may have no access to that base, and NVIDIA deletes old ones.
    steps = planned.steps.replace(
        f"\nFROM {reference}\n", f"\nARG BASE_IMAGE={reference}\nFROM ${{BASE_IMAGE}}\n", 1
    )
    directory.mkdir()
    context.write_context(replace(planned, steps=steps), docker.templates, directory, log)
    contents = environment.planned_contents(cell, planned)
    return Place(planned.name.rpartition("-")[2], contents, directory.name, reference)
