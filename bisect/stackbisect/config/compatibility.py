"""Applies the compatibility tables: why a cell is impossible, what to warn of, and which of a
host's GPUs it may use.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache

from stackbisect.config import versions
from stackbisect.config.axes import VersionRange
from stackbisect.config.cell import BaseKind, Cell, Gpu
from stackbisect.config.choice import Choice
from stackbisect.config.gpus import is_data_center, recognise_gpu
from stackbisect.config.project import Project
from stackbisect.config.tables import (
    TorchSeries,
    cuda_table,
    gpu_table,
    system_table,
    torch_table,
)
from stackbisect.system.host import Host, HostGpu


class DriverFit(Enum):
    FULL = auto()
    MINOR_VERSION = auto()  # It runs machine code of this CUDA, but cannot compile its PTX.
    FORWARD = auto()  # Only with the newer user-space driver of the cuda-compat package.
    TOO_OLD = auto()
    UNKNOWN = auto()


@cache
def driver_fit(cuda: str, driver: str) -> DriverFit:
    release = cuda_table().releases.get(versions.series(cuda))
    if release is None:
        same_major = [it for it in cuda_table().releases if versions.within(it, cuda.split(".")[0])]
        hopeless = same_major and all(
            driver_fit(it, driver) is DriverFit.TOO_OLD for it in same_major
        )
        return DriverFit.TOO_OLD if hopeless else DriverFit.UNKNOWN
    if not versions.older(driver, release.driver):
        return DriverFit.FULL
    if not versions.older(driver, _oldest_driver(cuda)):
        return DriverFit.MINOR_VERSION
    forward = versions.parts(driver)[0] in release.forward_compatible
    return DriverFit.FORWARD if forward else DriverFit.TOO_OLD


def why_driver_cannot(cuda: str, driver: str, base: BaseKind, gpus: Iterable[Gpu]) -> str | None:
    fit = driver_fit(cuda, driver)
    if fit not in (DriverFit.FORWARD, DriverFit.TOO_OLD):
        return None
    too_old = f"CUDA {cuda} needs driver {_oldest_driver(cuda)} or newer, not {driver}"
    if fit is DriverFit.TOO_OLD:
        return too_old
    if not all(map(is_data_center, gpus)):
        return f"{too_old}; forward compatibility is for data center GPUs only"
    if base is BaseKind.PLAIN:
        return f'{too_old}; with base = "nvidia", forward compatibility allows it'
    return None


def _oldest_driver(cuda: str) -> str:
    table = cuda_table()
    major = versions.parts(cuda)[0]
    release = table.releases.get(versions.series(cuda)) or next(
        release for name, release in table.releases.items() if versions.parts(name)[0] == major
    )
    of_its_major = table.minor_version_driver.get(major, release.driver)
    return min(release.driver, of_its_major, key=versions.parts)


@cache
def why_no_wheel(torch: str, python: str) -> str | None:
    if (series := _series(torch)) is None:
        return None
    oldest, newest = series.python
    if versions.older(python, oldest) or versions.older(newest, python):
        return f"torch {torch} has wheels for Python {oldest} to {newest}, not {python}"
    return None


def nccl_needed_by(torch: str) -> str | None:
    """Returns the oldest NCCL that may be loaded in place of this torch's own, or None for any."""
    series = _series(torch)
    if series is None or series.nccl is None:
        return None
    # A build for another CUDA may pin an earlier patch release, as 2.13.0+cu126 does.
    return series.nccl if wheel_cuda(torch) == series.cuda else versions.series(series.nccl)


@cache
def why_nccl_is_too_old(torch: str, nccl: str) -> str | None:
    if (needed := nccl_needed_by(torch)) and versions.older(nccl, needed):
        return (
            f"torch {torch} needs NCCL {needed} or newer, not {nccl}: the cell's NCCL is "
            "loaded in place of torch's own"
        )
    return None


@cache
def why_wheel_is_static_only(torch: str, cuda: str, gpus: tuple[Gpu, ...]) -> str | None:
    """Returns why this torch compiles with this CUDA but runs on none of `gpus`, or None."""
    built_for = wheel_cuda(torch)
    if is_for_another_cuda(torch, cuda) and not _may_run_beside(torch, cuda):
        return f"the torch {torch} wheel is for CUDA {built_for}, and the cell has CUDA {cuda}"
    series, build = _series(torch), versions.suffix(torch)
    # A nightly or a vendor's build may carry PTX, which runs on any later GPU.
    if not (gpus and series and built_for and re.fullmatch(r"(\+cu[0-9]+)?", build)):
        return None
    names = " or ".join(gpu.name for gpu in gpus)
    if built_for != series.cuda:
        if not all(_predates(built_for, gpu) for gpu in gpus):
            return None
        return f"the torch {torch} wheel is for CUDA {built_for}, which has no kernels for {names}"
    oldest, newest = series.sm
    # Machine code runs on the later GPUs of its own major version.
    if any(oldest <= gpu.sm and gpu.sm // 10 <= newest // 10 for gpu in gpus):
        return None
    return f"the torch {torch} wheel has kernels for sm_{oldest} to sm_{newest}, not for {names}"


def is_for_another_cuda(torch: str, cuda: str) -> bool:
    """Returns whether this torch was built with another major version of CUDA."""
    built_for = wheel_cuda(torch)
    return bool(built_for and versions.parts(built_for)[0] != versions.parts(cuda)[0])


def _may_run_beside(torch: str, cuda: str) -> bool:
    """Returns whether this is a build named for CUDA 11, in a cell of CUDA 12.

    conda-forge has no compiler for CUDA 11, so without Docker there is no nearer pair. torch and
    the project then each load their own CUDA runtime, and share the driver's context and streams.
    """
    built_for, oldest = wheel_cuda(torch), versions.parts(cuda_table().oldest_on_conda_forge)[0]
    if not built_for or "+cu" not in torch:
        return False
    return (versions.parts(built_for)[0], versions.parts(cuda)[0]) == (oldest - 1, oldest)


def build_for(release: str, cuda: str) -> str:
    """Returns the version of a release's build for this CUDA, such as 1.10.2+cu113."""
    return f"{release}+cu{cuda.replace('.', '')}"


def is_from_conda_forge(torch: str) -> bool:
    """Returns whether this is a build that conda-forge has, and no index of wheels."""
    series = _series(torch)
    cuda = series.conda_cuda if series else None
    return bool(cuda and versions.suffix(torch) == build_for("", cuda))


def _predates(cuda: str, gpu: Gpu) -> bool:
    """Returns whether this CUDA is older than every target of the GPU's major version."""
    firsts = [it.first_cuda for sm, it in gpu_table().sm.items() if sm // 10 == gpu.sm // 10]
    return bool(firsts) and all(versions.older(cuda, first) for first in firsts)


def wheel_cuda(torch: str) -> str | None:
    """Returns the CUDA that a wheel was built with, or None for an unknown build with no `+cu`."""
    if built := re.search(r"\+cu([0-9]+)([0-9])", torch):
        return ".".join(built.groups())
    series = _series(torch)
    return series.cuda if series and versions.suffix(torch) in ("", "+cpu") else None


def _series(torch: str) -> TorchSeries | None:
    return torch_table().series.get(versions.series(torch))


def why_impossible(choice: Choice) -> str | None:
    """Returns the first rule by which no such cell can be made, or None."""
    return next(filter(None, _conflicts(choice)), None)


def why_static_only(choice: Choice) -> str:
    """Returns why the cell can be built and inspected but not run on a GPU, or ""."""
    if not (choice.cuda and choice.torch) or choice.base is BaseKind.OWN:
        return ""
    return why_wheel_is_static_only(choice.torch, choice.cuda, choice.gpu) or ""


def why_release_cannot(project: Project, release: str, cell: Cell) -> str | None:
    """Returns why a release of the project is known not to build in the cell, or None."""
    for rule in project.torch_rules if cell.torch else ():
        applies = VersionRange(rule.releases).holds(release)
        if applies and not VersionRange(rule.torch).holds(cell.torch):
            return f"{project.name} {release} needs torch {rule.torch}: {rule.reason}"
    return None


@cache
def why_cuda_cannot(cuda: str, gpu: Gpu) -> str | None:
    if (capability := gpu_table().sm.get(gpu.sm)) is None:
        return None
    if versions.older(cuda, capability.first_cuda):
        return f"{gpu.name} needs CUDA {capability.first_cuda} or newer, not {cuda}"
    if capability.last_cuda and versions.older(capability.last_cuda, cuda):
        return (
            f"CUDA {cuda} cannot compile for {gpu.name}: {capability.generation} GPUs end at "
            f"CUDA {capability.last_cuda}"
        )
    return None


def warnings_for(choice: Choice) -> Iterator[str]:
    for axis in ("cuda", "torch", "python", "gcc", "driver", "nccl"):
        version = getattr(choice, axis)
        if isinstance(version, str) and (warning := _beyond_the_tables(axis, version)):
            yield warning
    for gpu in choice.gpu:
        if gpu.sm not in gpu_table().sm:
            yield f"gpu {gpu.name} is newer than the compatibility tables, and is not checked"
    if choice.torch and choice.base is not BaseKind.OWN:
        yield from _warnings_of_build(choice.torch, choice.cuda)
    if (
        choice.cuda
        and choice.base is BaseKind.NVIDIA
        and cuda_table().image_is_deleted(choice.cuda)
    ):
        yield (
            f"NVIDIA has deleted the nvidia/cuda images of CUDA {choice.cuda}: unless Docker "
            "still has one, name a copy with --base-image"
        )
    if choice.cuda and choice.driver:
        pair = f"driver {choice.driver} runs CUDA {choice.cuda} only through"
        fit = driver_fit(choice.cuda, choice.driver)
        if fit is DriverFit.MINOR_VERSION:
            yield f"{pair} minor-version compatibility, and cannot compile its PTX"
        if fit is DriverFit.FORWARD:
            yield f"{pair} forward compatibility, with the image's cuda-compat package"


def _warnings_of_build(torch: str, cuda: str | None) -> Iterator[str]:
    if not re.fullmatch(r"(\+cpu|\+cu[0-9]+)?", versions.suffix(torch)):
        yield f"torch {torch} is not on PyPI: PIP_INDEX_URL must name an index that has it"
    if cuda and _may_run_beside(torch, cuda):
        yield (
            f"torch {torch} brings its own CUDA {wheel_cuda(torch)}, and the project is compiled "
            f"with CUDA {cuda}: torch.utils.cpp_extension refuses such a pair"
        )


def _conflicts(choice: Choice) -> Iterator[str | None]:
    if choice.cuda:
        yield from (why_cuda_cannot(choice.cuda, gpu) for gpu in choice.gpu)
    if choice.cuda and choice.driver and choice.base:
        yield why_driver_cannot(choice.cuda, choice.driver, choice.base, choice.gpu)
        yield from (_why_driver_lacks(choice.driver, gpu) for gpu in choice.gpu)
    if choice.base is BaseKind.OWN:  # Its compiler and its torch are not those of the tables.
        return
    if choice.cuda and choice.base and choice.os and choice.gcc:
        yield _why_no_toolchain(choice.cuda, choice.base, choice.os, int(choice.gcc))
    if choice.torch and choice.python:
        yield why_no_wheel(choice.torch, choice.python)
    if choice.torch and isinstance(choice.nccl, str):
        yield why_nccl_is_too_old(choice.torch, choice.nccl)
    if choice.cuda and choice.torch and "+cpu" in choice.torch:
        yield f"torch {choice.torch} has no CUDA support to build against"


@cache
def _why_driver_lacks(driver: str, gpu: Gpu) -> str | None:
    if (capability := gpu_table().sm.get(gpu.sm)) is None:
        return None
    if capability.last_driver and versions.older(capability.last_driver, driver):
        return (
            f"driver {driver} does not support {gpu.name}: {capability.generation} GPUs end at "
            f"driver {capability.last_driver}"
        )
    first = cuda_table().releases.get(capability.first_cuda)
    if first and versions.older(driver, branch := first.driver.partition(".")[0]):
        return f"{gpu.name} needs driver {branch} or newer, not {driver}"
    return None


@cache
def _why_no_toolchain(cuda: str, base: BaseKind, system: str, gcc: int) -> str | None:
    release = cuda_table().releases.get(versions.series(cuda))
    if release and gcc > release.newest_gcc:
        return f"nvcc {cuda} accepts GCC {release.newest_gcc} at most, not {gcc}"
    if base is not BaseKind.NVIDIA:
        return None
    offered = system_table().systems[system].gcc
    if not offered or (release and system not in release.systems):
        return f"there is no nvidia/cuda image of CUDA {cuda} on {system}"
    if gcc not in offered:
        return f"{system} has GCC {offered[0]} to {offered[-1]}, not {gcc}"
    return None


@cache
def _beyond_the_tables(axis: str, version: str) -> str | None:
    known = {
        "cuda": tuple(cuda_table().releases),
        "torch": tuple(torch_table().series),
        "python": system_table().python,
        "gcc": system_table().gcc,
        "driver": (cuda_table().newest_driver,),
        "nccl": (system_table().newest_nccl,),
    }[axis]
    if versions.newer_than_all(version, known):
        return f"{axis} {version} is newer than the compatibility tables, and is not checked"
    return None


@dataclass(frozen=True)
class GpuAccess:
    """The GPUs of a host that a cell may use. If there are none, `why_not` has the reason."""

    uuids: tuple[str, ...] = ()
    why_not: str | None = None


def gpu_access(cell: Cell, host: Host) -> GpuAccess:
    if cell.any_gpu:
        uuids = tuple(gpu.uuid for gpu in host.gpus)
        return GpuAccess(uuids, None if uuids else "this host has no GPU")
    if not cell.cuda:
        return GpuAccess(why_not="the cell has no CUDA")
    no_gpu = None if host.gpus and host.driver else "this host has no GPU"
    if cell.static_only or no_gpu or not host.driver:
        return GpuAccess(why_not="; on any host, ".join(filter(None, [no_gpu, cell.static_only])))
    if cell.driver and not versions.within(host.driver, cell.driver):
        return GpuAccess(
            why_not=f"the cell is for driver {cell.driver}; this host has {host.driver}"
        )
    reasons = {gpu.uuid: _why_not_on(gpu, cell, cell.cuda, host.driver) for gpu in host.gpus}
    if uuids := tuple(uuid for uuid, reason in reasons.items() if not reason):
        return GpuAccess(uuids)
    return GpuAccess(why_not="; ".join(dict.fromkeys(filter(None, reasons.values()))))


def _why_not_on(found: HostGpu, cell: Cell, cuda: str, driver: str) -> str | None:
    """Returns why the cell cannot use this GPU, or None.

    Models with one compute capability run the same code, so any of them will do.
    """
    gpu = identify(found)
    if cell.gpus and (gpu is None or all(gpu.sm != wanted.sm for wanted in cell.gpus)):
        names = " or ".join(wanted.name for wanted in cell.gpus)
        return f"the cell is for {names}; this host has {found.name}"
    if gpu is None:
        return why_driver_cannot(cuda, driver, cell.base.kind, ())
    wheel = cell.torch if cell.base.kind is not BaseKind.OWN else None
    return (
        why_cuda_cannot(cuda, gpu)
        or why_driver_cannot(cuda, driver, cell.base.kind, [gpu])
        or (why_wheel_is_static_only(wheel, cuda, (gpu,)) if wheel else None)
    )


def identify(found: HostGpu) -> Gpu | None:
    """Returns the model of a host's GPU, from its name and its compute capability.

    Drivers before 510, which are all that a K80 can have, report no compute capability.
    """
    by_name = recognise_gpu(found.name)
    if found.sm is None or (by_name and by_name.sm == found.sm):
        return by_name
    return Gpu(found.name, found.sm)
