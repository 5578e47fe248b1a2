"""The doctor: what this machine can do, and a remedy for all that it cannot."""

import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import requests

from stackbisect import network
from stackbisect.cache import cache_directory
from stackbisect.config.cell import Cell
from stackbisect.config.drivers import DriverFit, driver_fit
from stackbisect.config.project import Project, is_url
from stackbisect.config.tables import cuda_table
from stackbisect.errors import InfraError, UsageError
from stackbisect.host import Host
from stackbisect.redaction import redact
from stackbisect.runtimes.docker.containers import GPU_REMEDY
from stackbisect.runtimes.docker.daemon import Daemon
from stackbisect.runtimes.docker.mounts import shares_files
from stackbisect.runtimes.docker.runtime import DockerRuntime
from stackbisect.sources.mirror import reach
from stackbisect.wording import count

_GIB = 1 << 30
_ROOM_FOR_A_CPU_CELL, _ROOM_FOR_CUDA_CELLS = 5 * _GIB, 20 * _GIB
_NVIDIA_HOOKS = ("nvidia-container-runtime-hook", "nvidia-cdi-hook")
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


def examine(docker: DockerRuntime, cell: Cell, project: Project, host: Host) -> list[Check]:
    """`cell` and `project` are those whose base image and repository must be within reach."""
    try:
        cache = cache_directory("images").parent
    except UsageError as error:
        return [Check("cache", Health.PROBLEM, error.cause, error.remedy), *check_gpus(host)]
    groups: list[Callable[[], list[Check]]] = [
        lambda: list(_check_docker(docker, cell, host)),
        lambda: check_gpus(host),
        lambda: [check_disk("cache", cache, "Free some space, or move STACKBISECT_CACHE.")],
        lambda: [_check_url("PyPI", network.package_index(), "pip/")],
        lambda: [_check_url("conda-forge", network.conda_channel(), "noarch/repodata.json")],
        lambda: [_check_repository(project)],
    ]
    with ThreadPoolExecutor(len(groups)) as pool:  # Each silent host costs seconds.
        return [check for checks in pool.map(lambda group: group(), groups) for check in checks]


def check_gpus(host: Host, pci: Path = Path("/sys/bus/pci/devices")) -> list[Check]:
    without = "CPU probes and the check of compiled kernels work without; GPU probes are not run."
    if not host.driver:
        fitted = _has_nvidia_card(pci)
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


def _check_docker(docker: DockerRuntime, cell: Cell, host: Host) -> Iterator[Check]:
    instead = "Until then, cells use the conda runtime."
    try:
        daemon = docker.daemon
        if not shares_files(daemon):
            remedy = "Run stackbisect on the daemon's machine."
            raise InfraError("The daemon does not see this machine's files.", remedy)
        reason = docker.why_unusable(cell)
    except InfraError as error:
        yield Check("Docker", Health.NOTE, error.cause.rstrip("."), f"{error.remedy} {instead}")
        return
    rootless = ", rootless" * ("rootless" in daemon.facts.security)
    yield Check("Docker", Health.OK, f"version {daemon.facts.version}{rootless}")
    if reason:
        remedy = f"Name an image that you have with --base-image. {instead}"
        yield Check("base image", Health.NOTE, reason, remedy)
    else:
        yield Check("base image", Health.OK, docker.base_name(cell))
    if os.access(daemon.facts.data_root, os.F_OK):  # Not so where the daemon is in a VM.
        yield check_disk("Docker's disk", daemon.facts.data_root, "Run `stackbisect images prune`.")
    yield _check_nvidia_runtime(daemon, host)


def _check_nvidia_runtime(daemon: Daemon, host: Host) -> Check:
    subject = "NVIDIA runtime"
    if "nvidia" in daemon.facts.runtimes or any(map(shutil.which, _NVIDIA_HOOKS)):
        return Check(subject, Health.OK, "installed")
    if host.gpus:
        return Check(subject, Health.PROBLEM, "missing: containers cannot get GPUs", GPU_REMEDY)
    return Check(subject, Health.NOTE, "missing, and not needed without a GPU")


def _check_url(subject: str, url: str, page: str) -> Check:
    bundle = network.ca_bundle()
    remedy = network.REMEDY
    try:
        # Only the headers are read.
        with requests.get(
            f"{url}/{page}", stream=True, timeout=5, verify=str(bundle) if bundle else True
        ) as response:
            if response.ok:
                return Check(subject, Health.OK, redact(url))
            why = f"answers {response.status_code} {response.reason}"
    except requests.exceptions.SSLError:
        why = "has a certificate that is not trusted"
        remedy = "Set SSL_CERT_FILE to a bundle with your organisation's certificate authority."
    except (requests.RequestException, ValueError):
        why = "does not answer"
    return Check(subject, Health.PROBLEM, f"{redact(url)} {why}", remedy)


def _check_repository(project: Project) -> Check:
    if not shutil.which("git"):
        return Check("git", Health.PROBLEM, "not on PATH", "Install git.")
    subject, location = "source", project.repository
    if not location:
        return Check(subject, Health.OK, f"{project.name} names no repository")
    if reach(location).ok if is_url(location) else Path(location).is_dir():
        return Check(subject, Health.OK, redact(location))
    finding, remedy = f"{redact(location)} cannot be reached", "Give --repo a clone of your own."
    if project.pypi:
        return Check(
            subject, Health.NOTE, finding, f"{remedy} Until then, releases come from PyPI."
        )
    return Check(subject, Health.PROBLEM, finding, remedy)


def _has_nvidia_card(pci: Path) -> bool:
    try:
        return any(
            (device / "vendor").read_text().strip() == _NVIDIA_VENDOR
            and (device / "class").read_text().startswith(_DISPLAY_CLASS)
            for device in pci.iterdir()
        )
    except OSError:
        return False
