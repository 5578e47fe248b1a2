"""The packages that go into a cell's image, which depend on what its base already has."""

import re
from dataclasses import replace
from pathlib import Path

from stackbisect.config.cell import BaseKind, Cell, Controller, NcclSource
from stackbisect.errors import UsageError
from stackbisect.redaction import redact
from stackbisect.runtimes.docker.bases import BaseImage
from stackbisect.runtimes.lock import Lock
from stackbisect.runtimes.resolve import Solver, resolve, wanted_by
from stackbisect.runtimes.specs import BUILD_TOOLS

_USUAL_GLIBC = "2.28"  # Assumed of a base that is not at hand; every supported release has it.
_APT_SPEC = re.compile(r"[a-z0-9][a-z0-9+.:-]*(=[\w+.:~-]+)?", re.ASCII)
_CONDA_PATH = re.compile(r"[\w-]+/[\w.+!=-]+#[0-9a-f]{64}", re.ASCII)
# With the CUDA libraries that come with it, torch is gigabytes; all else is small.
_PART_OF_TORCH = re.compile(r"(torch|triton|nvidia-[\w-]+|cuda-[\w-]+)==")


def choose_packages(cell: Cell, base: BaseImage, log: Path, solve: Solver = resolve) -> Lock:
    """What to install. apt's packages, and pip's on an own base, get exact only in the build."""
    lock = Lock("docker", apt=_apt_specs(cell), base_image=base.name, base_digest=base.digest)
    if cell.base.kind is BaseKind.OWN:
        return replace(lock, pip=cell.packages.pip)
    wanted = wanted_by(cell, base.observed.glibc if base.observed else _USUAL_GLIBC)
    if cell.base.kind is BaseKind.NVIDIA:
        layers = {**wanted.conda, "toolchain": BUILD_TOOLS}
        if uses_nccl_of_base(cell, base):
            layers.pop("nccl", None)
        wanted = replace(wanted, conda=layers)
    resolved = solve(wanted, log)
    return replace(lock, conda=resolved.conda, pip=resolved.pip)


def replay_packages(cell: Cell, base: BaseImage, lock: Lock) -> Lock:
    """The packages of an earlier run, which may have used the conda runtime."""
    has_compilers = any(p.name.startswith("gxx_") for p in lock.conda.get("toolchain", ()))
    made_for = BaseKind.PLAIN if has_compilers else BaseKind.NVIDIA if lock.conda else BaseKind.OWN
    if made_for is not cell.base.kind or not (lock.conda or lock.base_image):
        raise UsageError(
            f"The lock of {cell.id}, from the {lock.runtime} runtime, does not describe an image "
            f"on a base of the kind {cell.base.kind.value!r}.",
            "Replay it with the matrix and the runtime that made it.",
        )
    apt = lock.apt or _apt_specs(cell)
    return Lock("docker", lock.conda, lock.pip, apt, base.name, base.digest)


def uses_nccl_of_base(cell: Cell, base: BaseImage) -> bool:
    """A base that is not at hand is taken to have one, as NVIDIA's images do."""
    has_one = base.observed is None or bool(base.observed.nccl_library)
    if cell.base.kind is BaseKind.OWN:
        return has_one and bool(cell.cuda) and not isinstance(cell.nccl, NcclSource)
    return has_one and cell.base.kind is BaseKind.NVIDIA and cell.nccl is None


def package_lists(lock: Lock) -> dict[str, str]:
    """The files that the Dockerfile's steps read: no package's name is ever part of a command."""
    lists = {
        f"{layer}.txt": [_checked(f"{p.path}#{p.sha256}", _CONDA_PATH) for p in lock.conda[layer]]
        for layer in ("toolchain", "python", "nccl")
        if layer in lock.conda
    }
    lists["apt.txt"] = [_checked(spec, _APT_SPEC) for spec in lock.apt]
    large = [pin for pin in lock.pip if lock.conda and _PART_OF_TORCH.match(pin)]
    lists["torch.txt"] = [_checked_pip(pin) for pin in large]
    lists["pip.txt"] = [_checked_pip(pin) for pin in lock.pip if pin not in large]
    return {name: "\n".join(lines) + "\n" for name, lines in lists.items() if lines}


def gcc_major(cell: Cell) -> str:
    return _checked(cell.gcc.split(".")[0], re.compile(r"[0-9]+"))


def _apt_specs(cell: Cell) -> tuple[str, ...]:
    specs = []
    if cell.base.kind is BaseKind.NVIDIA:
        specs.append(f"g++-{gcc_major(cell)}")
        if cell.controller is Controller.MPI:
            specs += ["libopenmpi-dev", "openmpi-bin"]
    return (*specs, *cell.packages.apt)


def _checked(spec: str, pattern: re.Pattern[str]) -> str:
    if not pattern.fullmatch(spec):
        raise UsageError(f"{spec!r} is not a package or a version.", "Correct the cell or lock.")
    return spec


def _checked_pip(spec: str) -> str:
    if redact(spec) != spec:
        raise UsageError(
            f"The requirement {redact(spec)!r} holds credentials, which would stay in the image.",
            "Put the package on an index, and the credentials in PIP_INDEX_URL.",
        )
    return _checked(spec, re.compile(r"[A-Za-z0-9][^\r\n]*"))
