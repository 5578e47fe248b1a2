"""A finding of the doctor, and its checks of the GPUs and the disk."""

import shutil
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from stackbisect.config.drivers import DriverFit, driver_fit
from stackbisect.config.tables import cuda_table
from stackbisect.host import Host
from stackbisect.wording import count

_GIB = 1 << 30
_ROOM_FOR_A_CPU_CELL, _ROOM_FOR_CUDA_CELLS = 5 * _GIB, 20 * _GIB
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"


class Health(StrEnum):
    OK = "ok"
    NOTE = "note"  # Something is out of reach, and the rest works without it.
    PROBLEM = "problem"  # Runs will fail.


@dataclass(frozen=True)
class Check:
    subject: str
    health: Health
    finding: str
    remedy: str = ""


def check_gpus(host: Host, pci: Path | None = Path("/sys/bus/pci/devices")) -> list[Check]:
    without = "CPU probes and the check of compiled kernels work without; GPU probes are not run."
    if not host.driver:
        fitted = pci and _has_nvidia_card(pci)
        finding = "an NVIDIA card is fitted, but nvidia-smi does not answer" if fitted else "none"
        remedy = "Install NVIDIA's driver, or reboot if it was updated." if fitted else ""
        return [
            Check("driver", Health.NOTE, finding, remedy),
            Check("GPUs", Health.NOTE, "none", without),
        ]
    runs = [
        cuda for cuda in cuda_table().releases if driver_fit(cuda, host.driver) is DriverFit.FULL
    ]
    if runs:
        driver = Check("driver", Health.OK, f"{host.driver}, for CUDA up to {runs[-1]}")
    else:
        driver = Check("driver", Health.NOTE, f"{host.driver}, too old", "Update the driver.")
    models = ", ".join(dict.fromkeys(gpu.name for gpu in host.gpus))
    if not host.gpus:
        gpus = Check("GPUs", Health.NOTE, "none is visible", "Unset CUDA_VISIBLE_DEVICES.")
    elif len(host.gpus) == 1:
        remedy = "NCCL needs a GPU for each rank; use a host with two or more."
        gpus = Check("GPUs", Health.NOTE, f"1 GPU ({models})", remedy)
    else:
        gpus = Check("GPUs", Health.OK, f"{count(len(host.gpus), 'GPU')} ({models})")
    return [driver, gpus]


def check_disk(subject: str, directory: Path, remedy: str) -> Check:
    free = shutil.disk_usage(directory).free
    finding = f"{free / _GIB:.0f} GiB free in {directory}"
    if free < _ROOM_FOR_A_CPU_CELL:
        return Check(subject, Health.PROBLEM, f"{finding}, too little for one cell", remedy)
    if free < _ROOM_FOR_CUDA_CELLS:
        return Check(subject, Health.NOTE, f"{finding}; a CUDA cell takes 5 to 15", remedy)
    return Check(subject, Health.OK, finding)


def _has_nvidia_card(pci: Path) -> bool:
    try:
        return any(
            (device / "vendor").read_text().strip() == _NVIDIA_VENDOR
            and (device / "class").read_text().startswith(_DISPLAY_CLASS)
            for device in pci.iterdir()
        )
    except OSError:
        return False
