"""The Docker runtime: finds or builds a cell's image."""

import platform
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from stackbisect import network
from stackbisect.cache import content_key, locked, work_directory
from stackbisect.config.cell import BaseKind, Cell, NcclSource
from stackbisect.config.tables import cuda_table
from stackbisect.errors import InfraError, UsageError
from stackbisect.progress import Progress
from stackbisect.runtimes.base import RuntimeOptions
from stackbisect.runtimes.docker import names, packages, transfers
from stackbisect.runtimes.docker.bases import BaseImage, check_base, digests_of
from stackbisect.runtimes.docker.containers import Containers
from stackbisect.runtimes.docker.context import Context, environment_context, write_context
from stackbisect.runtimes.docker.daemon import Daemon
from stackbisect.runtimes.docker.environment import DockerEnvironment, content_name, environment_of
from stackbisect.runtimes.docker.inspection import observe
from stackbisect.runtimes.docker.inventory import build_lock, own_images
from stackbisect.runtimes.docker.stored import ImageExchange, is_stored
from stackbisect.runtimes.docker.templates import Templates
from stackbisect.runtimes.lock import Lock
from stackbisect.runtimes.resolve import Solver
from stackbisect.stores.choice import current_store

T = TypeVar("T")


class DockerRuntime:
    name = "docker"

    def __init__(self, options: RuntimeOptions) -> None:
        self._base_image = options.base_image and names.checked_reference(options.base_image)
        self._offline = options.offline
        self.templates = Templates(options.templates)
        # A matrix asks the same of the daemon for thousands of cells.
        self._answers: dict[tuple[str, ...], Any] = {}

    @cached_property
    def daemon(self) -> Daemon:
        return Daemon()

    @cached_property
    def containers(self) -> Containers:
        return Containers(self.daemon)

    def base_name(self, cell: Cell) -> str:
        return self._base_image or names.checked_reference(cell.base.image)

    def request_name(self, cell: Cell) -> str:
        """The tag for what the cell asks of its image. GPUs, driver and variables play no part."""
        nccl = "source" if isinstance(cell.nccl, NcclSource) else cell.nccl
        versions = [cell.python, cell.torch, cell.cuda, nccl, cell.gcc, cell.controller]
        added = [cell.packages.pip, cell.packages.conda, cell.packages.apt]
        base = [cell.base.kind, self.base_name(cell), platform.machine()]
        return names.image_name("cell", content_key(base, versions, added, self.templates.key))

    def is_remote(self) -> bool:
        return not self._why_no_daemon() and self.containers.is_remote

    def why_unusable(self, cell: Cell) -> str | None:
        if reason := _why_impossible(cell) or self._why_no_daemon():
            return reason
        if self._offline or self.request_name(cell) in self._own_names():
            return None
        if self._once(("stored", request := self.request_name(cell)), lambda: is_stored(request)):
            return None
        if network.is_offline():
            return (
                "its image is not here, and --offline builds none: `stackbisect cache fetch` does"
            )
        base = self.base_name(cell)
        return self._once(("obtainable", base), lambda: self._why_no_base(base))

    def cached(self, cell: Cell) -> DockerEnvironment | None:
        if self._why_no_daemon() or not self._own_names():
            return None
        request = self.request_name(cell)
        if request not in self._own_names():
            return None
        return self._once(("cached", request), lambda: self.current(cell))

    def plan(self, cell: Cell, log: Path, solve: Solver) -> Lock:
        return packages.choose_packages(cell, self._base_at_hand(cell, None), log, solve)

    def prepare(
        self, cell: Cell, progress: Progress, log: Path, lock: Lock | None = None
    ) -> DockerEnvironment:
        _require_possible(cell)
        shared = self.take_from_store(cell, progress, log, lock)
        found = self._replayed(cell, lock) if lock else self.current(cell)
        environment = found or self._build(cell, progress, log, lock)
        if (store := current_store()) and not (shared and found):
            tagged = [environment.image, *([] if lock else [self.request_name(cell)])]
            ImageExchange(self.daemon, store, progress, log).give(tagged)
        return environment

    def take_from_store(
        self, cell: Cell, progress: Progress, log: Path, lock: Lock | None = None
    ) -> bool:
        """Whether the store has the image, which is then here. It outranks one that was built
        here, since the store's builds were compiled in it."""
        name = (lock.image or "") if lock else self.request_name(cell)
        if not ((store := current_store()) and names.is_own_name(name)):
            return False
        self._answers.clear()
        base = None if lock else self.base_name(cell)
        return ImageExchange(self.daemon, store, progress, log).take(name, base)

    def _build(
        self, cell: Cell, progress: Progress, log: Path, lock: Lock | None
    ) -> DockerEnvironment:
        base = self._obtain_base(cell, lock, progress, log)
        with progress.activity(f"resolving the packages of {cell.id}"):
            context = self._context(cell, base, log, lock)
        if not self.daemon.image(context.name):
            network.require_online(f"the image of {cell.id}")
        with progress.activity(f"building the image of {cell.id}") as report:
            write = partial(write_context, context, self.templates, log=log)
            self.build_once(context.name, write, log, report)
        if lock is None:
            self.daemon.tag(context.name, self.request_name(cell))
        self._answers.clear()
        return environment_of(cell, self.daemon.require_image(context.name), self.containers)

    def current(self, cell: Cell) -> DockerEnvironment | None:
        """The image last made for this request, unless its base has been replaced since."""
        inspected = self.daemon.image(self.request_name(cell))
        if not inspected or not (name := content_name(inspected)):
            return None
        environment = environment_of(cell, inspected, self.containers)
        base = self.daemon.image(self.base_name(cell))
        if base and environment.contents.lock.base_digest not in digests_of(base):
            return None
        if name not in inspected["RepoTags"]:
            self.daemon.tag(inspected["Id"], name)
        return environment

    def context(self, cell: Cell, log: Path, lock: Lock | None = None) -> Context:
        """What `prepare` would build. Needs no daemon, but is more exact with the base at hand."""
        return self._context(cell, self._base_at_hand(cell, lock), log, lock)

    def build_once(
        self, name: str, write: Callable[[Path], None], log: Path, report: Callable[[int], None]
    ) -> None:
        """Build the context that `write` puts in a directory, unless the image is there."""
        with locked(build_lock()):
            if not self.daemon.image(name):
                with work_directory() as directory:
                    write(directory)
                    transfers.build(self.daemon, directory, name, log, report)

    def _once(self, question: tuple[str, ...], ask: Callable[[], T]) -> T:
        try:
            answer: T = self._answers[question]
        except KeyError:
            answer = self._answers[question] = ask()
        return answer

    def _own_names(self) -> set[str]:
        return self._once(
            ("names",), lambda: {name for image in own_images(self.daemon) for name in image.names}
        )

    def _why_no_daemon(self) -> str | None:
        def ask() -> str | None:
            try:
                theirs, ours = self.daemon.facts.machine, platform.machine()
                return None if theirs == ours else f"the daemon is on {theirs}, and this is {ours}"
            except InfraError as error:
                cause = error.cause.rstrip(".")
                return cause if cause.startswith("Docker") else cause[0].lower() + cause[1:]

        return self._once(("daemon",), ask)

    def _why_no_base(self, base: str) -> str | None:
        if self.daemon.image(base) or not (why := transfers.why_not_pullable(self.daemon, base)):
            return None
        return f"the base image {base} is not here and cannot be pulled ({why})"

    def _replayed(self, cell: Cell, lock: Lock) -> DockerEnvironment | None:
        """The very image of the lock, if it is still here."""
        if not lock.image_digest or self._base_image not in (None, lock.base_image):
            return None
        inspected = self.daemon.image(names.checked_reference(lock.image_digest))
        if not inspected or content_name(inspected) not in inspected["RepoTags"]:
            return None
        return environment_of(cell, inspected, self.containers)

    def _base_source(self, cell: Cell, lock: Lock | None) -> tuple[str, str]:
        """The base's name, and what to ask the daemon for. Only another base outranks a lock's."""
        if lock and lock.base_image and self._base_image in (None, lock.base_image):
            return lock.base_image, names.checked_reference(lock.base_digest or lock.base_image)
        return self.base_name(cell), self.base_name(cell)

    def _base_at_hand(self, cell: Cell, lock: Lock | None) -> BaseImage:
        _require_possible(cell)
        name, source = self._base_source(cell, lock)
        at_hand = not self._why_no_daemon() and self.daemon.image(source)
        return self._examine_base(cell, name, source) if at_hand else BaseImage(name, source)

    def _obtain_base(
        self, cell: Cell, lock: Lock | None, progress: Progress, log: Path
    ) -> BaseImage:
        name, source = self._base_source(cell, lock)
        if not self.daemon.image(source):
            if source.startswith("sha256:"):
                raise InfraError(
                    f"The lock's base image ({name}, {source[:19]}) is not here, and came from "
                    "no registry.",
                    "Load it with `docker load`, or name another with --base-image.",
                )
            with progress.activity(f"pulling {source}"):
                transfers.pull(self.daemon, source, log)
        return self._examine_base(cell, name, source)

    def _examine_base(self, cell: Cell, name: str, source: str) -> BaseImage:
        inspected = self.daemon.require_image(source)
        is_own = cell.base.kind is BaseKind.OWN
        observed = observe(self.containers, inspected["Id"], with_torch=is_own)
        check_base(cell, name, observed)
        digest = digests_of(inspected)[0]
        named = self.daemon.image(name)
        # BuildKit cannot start from a bare ID, so a local image goes by its name while it has it.
        by_name = "@" not in digest and named and named["Id"] == inspected["Id"]
        return BaseImage(name, name if by_name else digest, digest, observed)

    def _context(self, cell: Cell, base: BaseImage, log: Path, lock: Lock | None) -> Context:
        if lock:
            chosen = packages.replay_packages(cell, base, lock)
        else:
            chosen = packages.choose_packages(cell, base, log)
        return environment_context(cell, base, chosen, self.templates)


def _require_possible(cell: Cell) -> None:
    if reason := _why_impossible(cell):
        raise UsageError(f"No image can be made for {cell.id}: {reason}.", "Change the cell.")


def _why_impossible(cell: Cell) -> str | None:
    kind = cell.base.kind
    if kind is BaseKind.PLAIN and cell.cuda and cuda_table().predates_conda_forge(cell.cuda):
        return f"conda-forge has no compiler for CUDA {cell.cuda}; it needs an nvidia/cuda base"
    if kind is BaseKind.OWN and cell.packages.conda:
        return "conda packages cannot be added to an image with its own Python"
    return None
