"""The images of a matrix's cells: render, build, push and pull them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stackbisect.cache import remove_tree
from stackbisect.config.cell import Cell
from stackbisect.config.project import Project
from stackbisect.errors import ExitCode, InfraError, StackbisectError, UsageError
from stackbisect.host import detect_host
from stackbisect.jobs.errand import passing_run
from stackbisect.jobs.images_revision import RevisionImages
from stackbisect.jobs.locks import check_lock
from stackbisect.jobs.stack import cell_with_packages
from stackbisect.progress import Progress
from stackbisect.record.directory import RunDirectory
from stackbisect.runtimes.docker import names, registry
from stackbisect.runtimes.docker.context import write_context
from stackbisect.runtimes.docker.runtime import DockerRuntime
from stackbisect.runtimes.lock import Lock
from stackbisect.stores.choice import current_store

_RENDERED = ".stackbisect"  # Marks a directory that may be rendered over.

Action = Callable[[Cell, RunDirectory], str]


class SomeCellsFailedError(StackbisectError):
    def __init__(self, failed: Mapping[str, ExitCode], total: int) -> None:
        super().__init__(f"{len(failed)} of {total} cells failed.", "The reasons are above.")
        self.exit_code = max(failed.values())


@dataclass(frozen=True)
class Images:
    """With no `revision`, the images are the environments that `project` is built in.

    Each action returns what to tell the user.
    """

    docker: DockerRuntime
    project: Project
    progress: Progress
    locks: Mapping[str, Lock]
    revision: RevisionImages | None = None

    def for_each(self, cells: Sequence[Cell], action: Action) -> None:
        """One failing cell never stops the others."""
        for cell in cells:
            check_lock(cell, self.locks.get(cell.id))
        failed = {}
        with passing_run("images", detect_host()) as run:
            for cell in cells:
                try:
                    self.progress.say(f"{cell.id}: {action(cell, run)}")
                except StackbisectError as error:
                    if len(cells) == 1:
                        raise
                    self.progress.say(f"{cell.id}: failed: {error}")
                    failed[cell.id] = error.exit_code
            if (store := current_store()) and store.refused and not failed:
                raise InfraError(store.refused[0], "The images are here; run the command again.")
            if failed:
                raise SomeCellsFailedError(failed, len(cells))

    def request_name(self, cell: Cell) -> str:
        if self.revision:
            return self.revision.request_name(cell)
        return self.docker.request_name(self._with_packages(cell))

    def render(self, cell: Cell, run: RunDirectory, parent: Path) -> str:
        directory, log = _fresh_directory(parent / cell.id), run.new_log("render", cell.id)
        try:
            if self.revision:
                self.revision.render(cell, directory.resolve(), log)
            else:
                lock = self.locks.get(cell.id)
                context = self.docker.context(self._with_packages(cell), log, lock)
                write_context(context, self.docker.templates, directory, log)
        except BaseException:
            remove_tree(directory)
            raise
        return str(directory / "Dockerfile")

    def build(self, cell: Cell, run: RunDirectory) -> str:
        if self.revision:
            return self.revision.build(cell, run)
        log, lock = run.new_log("image", cell.id), self.locks.get(cell.id)
        return self.docker.prepare(self._with_packages(cell), self.progress, log, lock).image

    def push(self, cell: Cell, run: RunDirectory, repository: str) -> str:
        """A lock's image goes by its content tag only: it is not what the cell means today."""
        content, log = self.build(cell, run), run.new_log("push", cell.id)
        with self.progress.activity(f"pushing the image of {cell.id}"):
            remote = registry.push(self.docker.daemon, content, repository, log)
            if cell.id not in self.locks:
                registry.push(self.docker.daemon, self.request_name(cell), repository, log)
        return remote

    def pull(self, cell: Cell, run: RunDirectory, repository: str) -> str:
        lock = self.locks.get(cell.id)
        if lock and (self.revision or not names.is_own_name(lock.image or "")):
            raise UsageError(
                "A lock names only the environment's image, and only if its run used Docker.",
                "Leave out --lock, or the revision.",
            )
        name = lock.image if lock and lock.image else self.request_name(cell)
        with self.progress.activity(f"pulling the image of {cell.id}"):
            content = registry.pull(self.docker.daemon, name, repository, run.new_log("pull"))
        if lock or self.revision or self.docker.current(self._with_packages(cell)):
            return content
        base = self.docker.base_name(cell)
        return f"{content}, which runs will not use while another {base} than its base is here"

    def _with_packages(self, cell: Cell) -> Cell:
        return cell_with_packages(self.project, cell)


def _fresh_directory(directory: Path) -> Path:
    try:
        if (directory / _RENDERED).exists():
            remove_tree(directory)
        directory.mkdir(parents=True, exist_ok=True)
        if any(directory.iterdir()):
            raise UsageError(f"{directory} holds other files.", "Give --out another directory.")
        (directory / _RENDERED).touch()
    except OSError as error:
        raise UsageError(
            f"{directory} cannot be written: {error.strerror}.",
            "Give --out a directory that you can write to.",
        ) from error
    return directory
