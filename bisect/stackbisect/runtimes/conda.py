"""The embedded runtime: a conda-forge toolchain and PyPI wheels, in the cache, with no root."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from stackbisect.cache import cache_directory, content_key, fill_once, is_complete
from stackbisect.config.cell import BaseKind, Cell
from stackbisect.config.tables import cuda_table
from stackbisect.errors import InfraError
from stackbisect.process import Command, run
from stackbisect.progress import Progress
from stackbisect.runtimes import installers
from stackbisect.runtimes.base import Environment
from stackbisect.runtimes.layout import assembly_script, stack_contents
from stackbisect.runtimes.local import LocalEnvironment
from stackbisect.runtimes.lock import Lock
from stackbisect.runtimes.resolve import (
    Solver,
    name_of,
    resolve,
    resolved_before,
    resolved_names,
    wanted_by,
)


class CondaRuntime:
    name = "conda"

    def __init__(self) -> None:
        self._resolved: set[str] | None = None

    def why_unusable(self, cell: Cell) -> str | None:
        if cell.base.kind is BaseKind.OWN:
            return f"the cell is the image {cell.base.image}, which needs Docker"
        if cell.cuda and cuda_table().predates_conda_forge(cell.cuda):
            return f"conda-forge has no compiler for CUDA {cell.cuda}; it needs Docker"
        if cell.packages.apt:
            return "the cell adds apt packages, which needs Docker"
        return None

    def cached(self, cell: Cell) -> Environment | None:
        if self._resolved is None:
            self._resolved = resolved_names()
        wanted = wanted_by(cell)
        lock = resolved_before(wanted) if name_of(wanted) in self._resolved else None
        if lock and all(map(is_complete, [_root(lock), *_layers(lock).values()])):
            return _environment(lock)
        return None

    def plan(self, cell: Cell, log: Path, solve: Solver) -> Lock:
        return solve(wanted_by(cell), log)

    def prepare(
        self, cell: Cell, progress: Progress, log: Path, lock: Lock | None = None
    ) -> Environment:
        if lock is None:
            with progress.activity(f"resolving the packages of {cell.id}"):
                lock = resolve(wanted_by(cell), log)
            self._resolved = None
        lock = replace(Lock(self.name), conda=lock.conda, pip=lock.pip)
        for name, prefix in _layers(lock).items():
            if not is_complete(prefix):
                with progress.activity(f"installing the {name} layer of {cell.id}"):
                    _install(lock, name, prefix, log)
        fill_once(_root(lock), lambda root: _assemble(lock, root, log))
        return _environment(lock)


def _environment(lock: Lock) -> Environment:
    root = _root(lock)
    return LocalEnvironment(stack_contents(str(root), root.name, lock), sealed=True)


def _pins(lock: Lock, layer: str) -> Sequence[str]:
    return lock.pip if layer == "python" else ()


def _layers(lock: Lock) -> dict[str, Path]:
    directory = cache_directory("layers")
    return {
        name: directory / f"{name}-{content_key([*map(asdict, packages)], _pins(lock, name))}"
        for name, packages in lock.conda.items()
    }


def _root(lock: Lock) -> Path:
    names = sorted(prefix.name for prefix in _layers(lock).values())
    return cache_directory("stacks") / content_key(names, assembly_script().read_text())


def _install(lock: Lock, layer: str, prefix: Path, log: Path) -> None:
    def fill(prefix: Path) -> None:
        installers.install_conda(lock.conda[layer], prefix, log)
        if pins := _pins(lock, layer):
            installers.install_pip(pins, prefix / "bin/python", log)

    fill_once(prefix, fill)


def _assemble(lock: Lock, root: Path, log: Path) -> None:
    for name, prefix in _layers(lock).items():
        (root / name).symlink_to(prefix)
    completed = run(Command(["sh", str(assembly_script()), str(root)], timeout=120), log)
    if not completed.ok:
        raise InfraError(f"Assembling {root} failed: {completed.last_lines()}", f"See {log}.")
