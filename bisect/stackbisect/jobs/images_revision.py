"""Images that hold a revision: compiled by their Dockerfile, or laid over from the build cache."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from stackbisect.builds.fixups import apply_changes
from stackbisect.builds.recipe import plan_recipe
from stackbisect.cache import content_key, remove_tree, work_directory
from stackbisect.config.cell import BaseKind, Cell, NcclSource
from stackbisect.config.project import Project, load_project
from stackbisect.errors import UsageError
from stackbisect.jobs.errand import require_build
from stackbisect.jobs.setup import Setup
from stackbisect.jobs.stack import Stack, cell_with_packages
from stackbisect.record.directory import RunDirectory
from stackbisect.redaction import redact
from stackbisect.runtimes.base import Contents
from stackbisect.runtimes.docker import names
from stackbisect.runtimes.docker.context import write_context, write_dockerfile
from stackbisect.runtimes.docker.environment import DockerEnvironment, planned_contents
from stackbisect.runtimes.docker.revisions import JOBS, Part, home_of, on_top_of, revision_context
from stackbisect.runtimes.docker.runtime import DockerRuntime
from stackbisect.sources.source import Source, open_nccl_source


@dataclass(frozen=True)
class _Pinned:
    project: Project
    source: Source
    commit: str

    def part(self, key: str) -> Part:
        run, label = self.project.run, self.source.label(self.commit)
        return Part(self.project.name, label, self.commit, key, run.prepend, run.nccl_library)


class RevisionImages:
    def __init__(self, setup: Setup, commit: str, docker: DockerRuntime) -> None:
        if setup.project.build is None:
            raise UsageError(
                f"{setup.project.name} has no [build] table, so no image can hold a build of it.",
                "Add one to the project file, or leave out the revision.",
            )
        self._setup, self._commit = replace(setup, runtimes=(docker,)), commit
        self._docker = docker

    def request_name(self, cell: Cell) -> str:
        """Known before anything is built, and the same on every machine."""
        environment = self._docker.request_name(cell_with_packages(self._setup.project, cell))
        sources = [
            [pin.project.model_dump_json(include={"name", "build", "fixups", "run"}), tree]
            for pin in self._pins(cell)
            for tree in [pin.source.tree(pin.commit)]
        ]
        targets = sorted({gpu.sm for gpu in cell.gpus})
        key = content_key(environment, sources, targets, _public_variables(cell))
        return names.image_name("revision", key)

    def render(self, cell: Cell, directory: Path, log: Path) -> None:
        cell = replace(cell_with_packages(self._setup.project, cell), env=_public_variables(cell))
        environment = self._docker.context(cell, log, self._setup.locks.get(cell.id))
        contents = planned_contents(cell, environment)
        if cell.base.kind is BaseKind.OWN and environment.base.observed is None:
            self._setup.progress.say(
                f"warning: {cell.base.image} is not here, so fix-ups and variables are chosen by "
                f"the versions that {cell.id} names"
            )
        parts: list[Part] = []
        for pin in self._pins(cell):
            nccl_homes = [part.home for part in parts if part.nccl_library]
            recipe = plan_recipe(pin.project, cell, contents, *nccl_homes[-1:])
            checkout = directory / "sources" / pin.project.name
            checkout.parent.mkdir(exist_ok=True)
            pin.source.check_out(pin.commit, checkout)
            for fixup in apply_changes(checkout, recipe.fixups):
                self._setup.progress.say(f"{cell.id}: applied the fix-up {fixup.name}")
            for repository in list(checkout.rglob(".git")):  # Their objects are in the cache.
                remove_tree(repository)
            part = pin.part(content_key(pin.source.tree(pin.commit), recipe.identity))
            variables = recipe.variables(home_of(part.name), JOBS)
            parts.append(replace(part, command=recipe.command, variables=variables))
        templates = self._docker.templates
        context = revision_context(environment, parts, cell.env, _nccl(cell, contents), templates)
        write_context(context, templates, directory, log)

    def build(self, cell: Cell, run: RunDirectory) -> str:
        """Compiles as a run does, into the shared caches, so only the last layers are new."""
        setup, docker = self._setup, self._docker
        stack = Stack(setup, cell, run)
        assert isinstance(stack.environment, DockerEnvironment)
        with work_directory() as work:
            build = require_build(stack, stack.builder(work), setup.project, self._commit)
        builds = [*(fixed.directory for fixed in stack.fixed), build.directory]
        # A cached build's directory is named by all that went into it.
        parts = [
            pin.part(built.parent.name) for pin, built in zip(self._pins(cell), builds, strict=True)
        ]
        below = on_top_of(stack.environment, docker.daemon)
        nccl = _nccl(cell, stack.environment.contents)
        context = revision_context(below, parts, _public_variables(cell), nccl, docker.templates)

        def write(directory: Path) -> None:
            write_dockerfile(context, docker.templates, directory)
            for part, built in zip(parts, builds, strict=True):
                _copy_for_all_users(built, directory / "builds" / part.name)

        with setup.progress.activity(f"adding {parts[-1].label} to the image") as report:
            docker.build_once(context.name, write, run.new_log("image", cell.id), report)
        if cell.id not in setup.locks:
            docker.daemon.tag(context.name, self.request_name(cell))
        return context.name

    def _pins(self, cell: Cell) -> list[_Pinned]:
        """In the order in which a `Stack` builds them."""
        setup, pins = self._setup, []
        if setup.project.run.nccl_library and not cell.cuda:
            raise UsageError(f"{setup.project.name} needs CUDA.", "Choose CUDA cells with --cell.")
        if isinstance(cell.nccl, NcclSource):
            source = open_nccl_source(cell.nccl, setup.progress)
            locked = setup.locks[cell.id].nccl_commit if cell.id in setup.locks else None
            commit = locked and source.mirror.find_commit(locked)
            commit = commit or source.resolve(locked or cell.nccl.revision)
            # Under a name of its own: the project that varies may be NCCL too.
            nccl = load_project("nccl").model_copy(update={"name": "nccl-of-cell"})
            pins.append(_Pinned(nccl, source, commit))
        if setup.held:
            pins.append(_Pinned(setup.held.project, setup.held.source, setup.held.commit))
        return [*pins, _Pinned(setup.project, setup.source, self._commit)]


def _public_variables(cell: Cell) -> dict[str, str]:
    """Those that look like credentials stay out of images."""
    return {
        name: value
        for name, value in cell.env.items()
        if redact(f"{name}={value}") == f"{name}={value}"
    }


def _nccl(cell: Cell, contents: Contents) -> str | None:
    return contents.nccl_library if cell.cuda else None


def _copy_for_all_users(source: Path, destination: Path) -> None:
    shutil.copytree(source, destination, symlinks=True)
    for path in [destination, *destination.rglob("*")]:
        if not path.is_symlink():
            path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)
