"""Facts about this machine: cores, CPU features, the NVIDIA driver and GPUs."""

import os
import platform
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from stackbisect import cgroup
from stackbisect.process import Command, Completed, run

# Horovod compiles for the build machine's CPU, so these belong in a build's key.
_CPU_FEATURES = frozenset({"avx", "avx2", "avx512f", "f16c", "fma"})
_BYTES_PER_COMPILER = 2 << 30


@dataclass(frozen=True)
class HostGpu:
    """`sm` is None under drivers too old to report it."""

    uuid: str
    name: str
    sm: int | None


@dataclass(frozen=True)
class Host:
    system: str
    machine: str
    cores: int
    cpu_features: tuple[str, ...]
    driver: str | None = None
    gpus: tuple[HostGpu, ...] = ()
    cpu_model: str = ""


@dataclass(frozen=True)
class Node:
    """A machine on which a trial ran. Its `host` has only the GPUs that the trial held.

    `name` is Slurm's, and empty for the host of the run itself.
    """

    name: str
    host: Host


Ask = Callable[[Sequence[str]], Completed]


def detect_host() -> Host:
    driver, gpus = gpus_from(lambda argv: run(Command(argv, 30)))
    cpuinfo = Path("/proc/cpuinfo").read_text()
    processors = (platform.machine(), _cores(), cpu_features_in(cpuinfo))
    return Host(platform.platform(), *processors, driver, _visible(gpus), cpu_model_in(cpuinfo))


def compile_jobs(host: Host, builds_at_once: int = 1) -> int:
    """How many compilers one build may run without exhausting the cores or the memory."""
    affordable = (
        min([psutil.virtual_memory().total, *cgroup.memory_limits()]) // _BYTES_PER_COMPILER
    )
    return max(1, min(host.cores, affordable) // builds_at_once)


def _cores() -> int:
    return max(1, round(min([len(os.sched_getaffinity(0)), *cgroup.core_limits()])))


def cpu_features_in(cpuinfo: str) -> tuple[str, ...]:
    return tuple(sorted(_CPU_FEATURES.intersection(cpuinfo.split())))


def cpu_model_in(cpuinfo: str) -> str:
    found = re.search(r"(?m)^model name\s*:(.*)", cpuinfo)
    return " ".join(found[1].split()) if found else ""


def gpus_from(ask: Ask) -> tuple[str | None, tuple[HostGpu, ...]]:
    """The driver and all GPUs of the machine on which `ask` runs nvidia-smi."""
    fields = "driver_version,uuid,name"
    # Drivers before 510 refuse the whole query when it asks for compute_cap.
    rows = _query(ask, f"{fields},compute_cap") or _query(ask, fields)
    gpus = tuple(HostGpu(uuid, name, _sm(capability)) for _, uuid, name, *capability in rows)
    return (rows[0][0] if rows else None), gpus


def _query(ask: Ask, fields: str) -> list[list[str]]:
    answer = ask(["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"])
    rows = [[part.strip() for part in line.split(",")] for line in answer.output.splitlines()]
    return [row for row in rows if answer.ok and len(row) == fields.count(",") + 1]


def _sm(capability: list[str]) -> int | None:
    digits = "".join(capability).replace(".", "")
    return int(digits) if digits.isdigit() else None


def _visible(gpus: Sequence[HostGpu]) -> tuple[HostGpu, ...]:
    """Leave alone the GPUs that a scheduler or the user has hidden."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return tuple(gpus)
    names = [name.strip() for name in setting.split(",") if name.strip()]
    return tuple(
        gpu
        for index, gpu in enumerate(gpus)
        if str(index) in names or any(gpu.uuid.startswith(name) for name in names)
    )
