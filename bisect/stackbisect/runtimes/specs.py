"""The conda-forge and PyPI packages that a cell asks for, layer by layer."""

import platform

from stackbisect.config import versions
from stackbisect.config.cell import Cell, Controller, NcclSource

# torch's headers include those of cuBLAS, cuSPARSE and cuSOLVER.
_CUDA_PACKAGES = (
    "cuda-nvcc",
    "cuda-cudart-dev",
    "cuda-cudart-static",
    "cuda-cuobjdump",
    "libcublas-dev",
    "libcusparse-dev",
    "libcusolver-dev",
)
BUILD_TOOLS = ("cmake<4", "make", "ccache")


def conda_platform() -> str:
    return "linux-64" if platform.machine() == "x86_64" else f"linux-{platform.machine()}"


def conda_specs(cell: Cell) -> dict[str, tuple[str, ...]]:
    """Layers are solved apart, so that cells which differ in one still share the others."""
    layers = {
        "toolchain": _toolchain(cell),
        "python": (f"python={cell.python or 3}", "pip", *cell.packages.conda),
    }
    if cell.cuda and not isinstance(cell.nccl, NcclSource):
        layers["nccl"] = (f"nccl={cell.nccl}" if cell.nccl else "nccl", _cuda_version(cell.cuda))
    return layers


def pip_specs(cell: Cell) -> tuple[str, ...]:
    if not cell.torch:
        return cell.packages.pip
    newest_patch = ".*" if len(versions.parts(cell.torch)) < 3 else ""
    return (f"torch=={cell.torch}{newest_patch}", *cell.packages.pip)


def _toolchain(cell: Cell) -> tuple[str, ...]:
    # An old sysroot has kernel headers that old Gloo compiles against. CUDA 13 needs glibc 2.28.
    glibc = "2.28" if cell.cuda and versions.parts(cell.cuda)[0] >= 13 else "2.17"
    subdir = conda_platform()
    specs = [f"gxx_{subdir}={cell.gcc}", f"sysroot_{subdir}={glibc}", *BUILD_TOOLS]
    if cell.cuda:
        specs += [_cuda_version(cell.cuda), *_CUDA_PACKAGES]
    if cell.controller is Controller.MPI:
        specs.append("openmpi=4")
    return tuple(specs)


def _cuda_version(cuda: str) -> str:
    return f"cuda-version={versions.series(cuda)}"
