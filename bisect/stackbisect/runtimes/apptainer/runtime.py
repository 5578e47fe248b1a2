"""Finds a cell's image: in the store, in the cache, or from a Docker daemon if there is one."""

from dataclasses import dataclass, replace
from pathlib import Path

from stackbisect import network
from stackbisect.cache import work_directory
from stackbisect.config.cell import Cell
from stackbisect.errors import InfraError
from stackbisect.output import LineHandler
from stackbisect.process import Command, Completed
from stackbisect.progress import Progress
from stackbisect.runtimes.apptainer import images
from stackbisect.runtimes.apptainer.containers import Containers, find_program
from stackbisect.runtimes.apptainer.images import Converted
from stackbisect.runtimes.base import Contents, RuntimeOptions, Task
from stackbisect.runtimes.docker import names
from stackbisect.runtimes.docker.environment import contents_of
from stackbisect.runtimes.docker.runtime import DockerRuntime
from stackbisect.runtimes.docker.stored import content_name_of, save_image
from stackbisect.runtimes.lock import Lock
from stackbisect.runtimes.resolve import Solver
from stackbisect.stores.choice import current_store
from stackbisect.stores.directory import DirectoryBackend
from stackbisect.stores.images import StoredImage, find_image
from stackbisect.stores.store import Store

_WHERE_FROM = (
    "Where there is Docker, run `stackbisect images build --store STORE` with this run's project, "
    "cells and base image; then give this run the same --store."
)


@dataclass(frozen=True)
class ApptainerEnvironment:
    contents: Contents
    file: Path
    containers: Containers

    def run(
        self, task: Task, log: Path | None = None, on_line: LineHandler | None = None
    ) -> Completed:
        return self.containers.run(str(self.file), task, log, on_line)

    def attach(self, task: Task) -> int:
        return self.containers.attach(str(self.file), task)

    def elsewhere(self, task: Task, with_gpus: bool = False) -> Command:
        return self.containers.command(str(self.file), task, with_gpus)


class ApptainerRuntime:
    name = "apptainer"

    def __init__(self, options: RuntimeOptions) -> None:
        self._docker = DockerRuntime(options)
        self._asks_no_registry = options.offline

    def why_unusable(self, cell: Cell) -> str | None:
        if not find_program():
            return "there is no `apptainer` on PATH"
        request = self._docker.request_name(cell)
        if images.remembered(request) or self._asks_no_registry or network.is_offline():
            return None  # When offline, `prepare` says what to fetch.
        if current_store() or not (why := self._docker.why_unusable(cell)):
            return None  # A lock may name another image than the cell's.
        return f"no --store has its image, and Docker cannot build it ({why.rstrip('.')})"

    def cached(self, cell: Cell) -> ApptainerEnvironment | None:
        converted = images.remembered(self._docker.request_name(cell))
        return self._environment(cell, converted) if converted and find_program() else None

    def plan(self, cell: Cell, log: Path, solve: Solver) -> Lock:
        return self._docker.plan(cell, log, solve)

    def prepare(
        self, cell: Cell, progress: Progress, log: Path, lock: Lock | None = None
    ) -> ApptainerEnvironment:
        name = self._wanted(cell, log, lock)
        converted = (
            self._from_store(name, progress, log)
            or self._from_docker(cell, progress, log, lock)
            or images.remembered(name)
        )
        if not converted:
            network.require_online(f"the image of {cell.id}")
            store = current_store()
            where = f"The store {store.location} has no" if store else "There is no --store for a"
            cause = f"{where} usable image of {cell.id} ({name}), and Apptainer builds none."
            raise InfraError(cause, _WHERE_FROM)
        images.remember(converted, name, converted.name)
        return self._environment(cell, converted)

    def _wanted(self, cell: Cell, log: Path, lock: Lock | None) -> str:
        if lock is None:
            return self._docker.request_name(cell)
        if lock.image and names.is_own_name(lock.image):
            return lock.image
        return self._docker.context(cell, log, lock).name

    def _from_store(self, name: str, progress: Progress, log: Path) -> Converted | None:
        """The store outranks the cache: its builds were compiled in its image."""
        if not (store := current_store()):
            return None
        try:
            stored = find_image(store, names.tag_of(name))
            return self._convert(stored, name, progress, log) if stored else None
        except InfraError as error:
            progress.say(f"warning: the store's image is not used: {error}")
            return None

    def _from_docker(
        self, cell: Cell, progress: Progress, log: Path, lock: Lock | None
    ) -> Converted | None:
        if self._docker.why_unusable(cell):
            return None
        name = self._docker.prepare(cell, progress, log, lock).image
        known = images.remembered(name)
        if known and known.id == self._docker.daemon.require_image(name)["Id"]:
            return known
        with work_directory() as work:
            passage = Store(DirectoryBackend(work))
            with progress.activity(f"saving {name}"):
                save_image(self._docker.daemon, [name], passage)
            stored = find_image(passage, names.tag_of(name))
            return self._convert(stored, name, progress, log) if stored else None

    def _convert(self, stored: StoredImage, name: str, progress: Progress, log: Path) -> Converted:
        content = content_name_of(stored, name)
        with progress.activity(f"converting {content} for Apptainer"):
            return images.convert(_program(), stored, content, log)

    def _environment(self, cell: Cell, converted: Converted) -> ApptainerEnvironment:
        variables = dict(entry.partition("=")[::2] for entry in converted.variables)
        containers, file = Containers(_program(), variables), converted.file
        contents = contents_of(
            cell,
            converted.name,
            converted.id,
            variables,
            lambda task: containers.run(str(file), task),
        )
        lock = replace(contents.lock, runtime=self.name)
        return ApptainerEnvironment(replace(contents, lock=lock), file, containers)


def _program() -> str:
    if program := find_program():
        return program
    raise InfraError("There is no `apptainer` on PATH.", "Install it, or load its module.")
