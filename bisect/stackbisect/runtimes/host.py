"""The host runtime runs tasks as processes of this machine, with its own Python, torch and
compilers.
"""

import json
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from stackbisect.config.cell import BaseKind, Cell, Controller, Gpu
from stackbisect.model.progress import Progress
from stackbisect.runtimes.base import Contents, Environment, Task, Toolchain
from stackbisect.runtimes.driver import with_driver
from stackbisect.runtimes.packages.lock import Lock
from stackbisect.runtimes.packages.resolve import Solver
from stackbisect.storage.cache.files import content_key
from stackbisect.system import network, process
from stackbisect.system.host import Host, cuda_variables
from stackbisect.system.process import Command, Completed, LineHandler, run

_KEPT_WHEN_SEALED = ("HOME", "USER", "LOGNAME", "TERM", "TMPDIR")


_LIST_PACKAGES = """
import json, platform
from importlib import metadata
each = (it.metadata for it in metadata.distributions())
pins = sorted({"%s==%s" % (it["Name"], it["Version"]) for it in each})
print(json.dumps([platform.python_version(), pins]))
"""
# These choose the toolchain. A project's own variables count in the key of its recipe.
_BUILD_VARIABLE = re.compile(
    r"CC|CXX|[A-Z]*FLAGS|CPATH|(LD_)?LIBRARY_PATH|PYTHONPATH|(CMAKE|CUDA|NCCL|MPI)\w*"
)


@dataclass(frozen=True)
class LocalEnvironment:
    """Runs tasks as local processes. If `sealed`, they inherit only a few basic variables."""

    contents: Contents
    sealed: bool

    def run(
        self, task: Task, log: Path | None = None, on_line: LineHandler | None = None
    ) -> Completed:
        return process.run(self._command(task), log, on_line)

    def attach(self, task: Task) -> int:
        return process.attach(self._command(task))

    def wrap_command(self, task: Task, with_gpus: bool = False) -> Command:
        command = self._command(replace(task, gpus=()))
        env = {name: it for name, it in command.env.items() if name != "CUDA_VISIBLE_DEVICES"}
        return replace(command, env=env)

    def _command(self, task: Task) -> Command:
        env = {**self.contents.variables, **task.env}
        if self.sealed:
            kept = {name: os.environ[name] for name in _KEPT_WHEN_SEALED if name in os.environ}
            env = kept | network.proxy_variables() | env
        else:
            env = {name: value for name, value in env.items() if os.environ.get(name) != value}
        if task.gpus:
            env |= cuda_variables(task.gpus)
        elif self.sealed:
            env["CUDA_VISIBLE_DEVICES"] = ""
        command = Command(task.argv, task.timeout, task.cwd, env, self.sealed)
        return with_driver(command) if task.gpus else command


class HostRuntime:
    name = "host"
    uses_containers = False

    def why_unusable(self, cell: Cell) -> str | None:
        if cell.base.kind is BaseKind.OWN:
            return f"the cell is the image {cell.base.image}, which needs Docker"
        if cell.cuda and _cuda_home() is None:
            return "the cell needs CUDA, and there is no nvcc on PATH or under CUDA_HOME"
        for part, wanted in (("python", cell.python), ("torch", cell.torch), ("cuda", cell.cuda)):
            found = self._contents.versions.get(part, "none")
            if wanted and not re.match(rf"{re.escape(wanted)}\b", found):
                return f"the cell needs {part} {wanted}, and this host has {found} (set `{part}`)"
        if cell.gcc not in (Cell.gcc, self._gcc):  # The default is no one's choice.
            return f"the cell needs GCC {cell.gcc}, and this host has {self._gcc}"
        if cell.controller is Controller.MPI and not shutil.which("mpirun"):
            return "the cell needs MPI, and there is no mpirun on PATH"
        if isinstance(cell.nccl, str):
            return f"the cell needs NCCL {cell.nccl}, and the host runtime installs nothing"
        return None

    def cached(self, cell: Cell) -> Environment | None:
        return None if self.why_unusable(cell) else LocalEnvironment(self._contents, sealed=False)

    def plan(self, cell: Cell, log: Path, solve: Solver) -> Lock:
        return self._contents.lock

    def prepare(
        self, cell: Cell, progress: Progress, log: Path, lock: Lock | None = None
    ) -> Environment:
        if cell.python and cell.gcc != self._gcc:
            progress.say(f"warning: the host's compiler is used, whose version is {self._gcc}")
        if missing := _missing(cell.packages.pip, self._contents.lock.pip):
            progress.say(f"warning: the host runtime installs nothing, and lacks {missing}")
        if lock and set(lock.pip) - set(self._contents.lock.pip):
            progress.say("warning: the host runtime installs nothing, and differs from the lock")
        return LocalEnvironment(self._contents, sealed=False)

    @cached_property
    def _gcc(self) -> str:
        asked = run(Command([os.environ.get("CXX", "c++"), "-dumpversion"], 60))
        return asked.output.strip().partition(".")[0] if asked.ok else "none"

    @cached_property
    def _contents(self) -> Contents:
        python = shutil.which("python") or shutil.which("python3") or "python"
        return host_contents(python, *_python_and_pins(python))


def host_contents(python: str, version: str | None, pins: tuple[str, ...]) -> Contents:
    """Describes this machine with a Python of that version, which has those packages."""
    versions = {"python": version} if version else {}
    versions |= dict(pin.split("==", 1) for pin in pins if pin.startswith("torch=="))
    cuda_home = _cuda_home()
    if cuda_home and (cuda := _cuda_version(cuda_home)):
        versions["cuda"] = cuda
    compiler = run(Command([os.environ.get("CXX", "c++"), "--version"], 60)).output
    settings = {name: it for name, it in os.environ.items() if _BUILD_VARIABLE.fullmatch(name)}
    key = content_key(python, versions, pins, compiler, cuda_home, settings)
    return Contents(
        key,
        Lock(HostRuntime.name, pip=pins),
        Toolchain.SYSTEM,
        versions,
        dict(os.environ),
        python,
        cuda_home,
        os.environ.get("NCCL_HOME"),
    )


def host_cell(host: Host, any_gpu: bool = False) -> Cell:
    """Describes this machine as a cell: a CUDA one if it has both GPUs and a toolkit."""
    gpus = tuple({Gpu(f"sm_{gpu.sm}", gpu.sm): None for gpu in host.gpus if gpu.sm})
    cuda_home = _cuda_home() if gpus else None
    cuda = _cuda_version(cuda_home) if cuda_home else None
    return Cell("host", cuda=cuda, gpus=gpus if cuda else (), any_gpu=any_gpu and not cuda)


def _missing(wanted: Sequence[str], pins: Sequence[str]) -> str:
    """Lists the packages in `wanted` that `pins` lack."""
    have = {canonicalize_name(pin.partition("==")[0]) for pin in pins}
    names = {canonicalize_name(Requirement(text).name) for text in wanted}
    return ", ".join(sorted(names - have))


def _cuda_home() -> str | None:
    nvcc = shutil.which("nvcc")
    homes = [os.environ.get("CUDA_HOME"), nvcc and str(Path(nvcc).resolve().parent.parent)]
    return next((home for home in homes if home and Path(home, "bin/nvcc").exists()), None)


def _cuda_version(cuda_home: str) -> str | None:
    printed = run(Command([f"{cuda_home}/bin/nvcc", "--version"], 60)).output
    found = re.search(r"release \S+, V([\d.]+)", printed)
    return ".".join(found[1].split(".")[:2]) if found else None


def _python_and_pins(python: str) -> tuple[str | None, tuple[str, ...]]:
    """Returns the Python's version, and a pin for every installed package."""
    listed = run(Command([python, "-c", _LIST_PACKAGES], 120, cwd=Path("/")))
    if not listed.ok:
        return None, ()
    version, pins = json.loads(listed.output.splitlines()[-1])
    return version, tuple(pins)
