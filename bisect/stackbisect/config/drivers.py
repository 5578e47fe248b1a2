"""Whether an NVIDIA driver runs a CUDA version, and by which of NVIDIA's mechanisms."""

from collections.abc import Iterable
from enum import Enum, auto
from functools import cache

from stackbisect.config import versions
from stackbisect.config.cell import BaseKind, Gpu
from stackbisect.config.gpus import is_data_center
from stackbisect.config.tables import cuda_table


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
