"""Facts about this machine: its cores and memory, CPU features, NVIDIA driver and GPUs."""

import os
import platform
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

from stackbisect.model.errors import InfraError
from stackbisect.system.process import Command, Completed, run

_MOUNT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNTED_DRIVER = Path("/usr/local/nvidia")  # Where GKE puts it, unknown to the loader.


def core_limits(mount: Path = _MOUNT, membership: Path = _MEMBERSHIP) -> Iterator[float]:
    """Yields each cgroup's limit on the cores that this process may use."""
    for group in _groups("cpu", mount, membership):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                yield quota / period


def memory_limits(mount: Path = _MOUNT, membership: Path = _MEMBERSHIP) -> Iterator[int]:
    """Yields each cgroup's limits on this process's memory, in bytes."""
    for group in _groups("memory", mount, membership):
        yield from _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes")


def _groups(controller: str, mount: Path, membership: Path) -> Iterator[Path]:
    """Yields this process's cgroup and all above it, since Slurm and systemd limit a parent.

    In a container, only the topmost may exist.
    """
    for line in _text(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = PurePosixPath(path.lstrip("/"))
            yield from (mount / controllers / group for group in (own, *own.parents))


def _numbers(group: Path, *files: str) -> list[int]:
    """Returns the numbers in a cgroup's files, without "max" and -1, which mean no limit."""
    return [int(word) for file in files for word in _text(group / file).split() if word.isdigit()]


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


# A project may compile for the build machine's CPU, so these belong in a build's key.
_CPU_FEATURES = frozenset({"avx", "avx2", "avx512f", "f16c", "fma"})
_BYTES_PER_COMPILER = 2 << 30
_DRIVER_LIBRARIES = ("libcuda.so.1", "libnvidia-ml.so.1")


@dataclass(frozen=True)
class HostGpu:
    """A GPU or a MIG instance. `sm` is None under drivers too old to report it."""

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

    `name` is the cluster's, and empty for the host of the run itself.
    """

    name: str
    host: Host


@dataclass(frozen=True)
class _Card:
    """A whole GPU. In MIG mode, only its `instances` can run anything."""

    gpu: HostGpu
    in_mig_mode: bool
    instances: tuple[HostGpu, ...]


@dataclass(frozen=True)
class GpuListing:
    """`names` has what CUDA_VISIBLE_DEVICES must call each of the usable `gpus`, by its UUID."""

    driver: str | None
    gpus: tuple[HostGpu, ...]
    names: dict[str, str]


RunOnHost = Callable[[Sequence[str]], Completed]
_FIELDS, _MODES = "driver_version,uuid,name", "uuid,mig.mode.current"
GPU_QUERIES = (
    *(
        ("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader")
        for fields in (f"{_FIELDS},compute_cap", _FIELDS, _MODES)
    ),
    ("nvidia-smi", "-L"),
)
"""All that is asked of nvidia-smi to list a machine's GPUs."""


def detect_host() -> Host:
    driver, gpus = gpus_from(_run_here)
    cpuinfo = Path("/proc/cpuinfo").read_text()
    processors = (platform.machine(), _cores(), cpu_features_in(cpuinfo))
    return Host(platform.platform(), *processors, driver, gpus, cpu_model_in(cpuinfo))


def compile_jobs(host: Host, builds_at_once: int = 1) -> int:
    """Returns how many compilers one build may run without exhausting the cores or the memory."""
    return max(1, min(host.cores, _affordable_compilers()) // builds_at_once)


def has_room_for_a_second_build(host: Host) -> bool:
    """Returns whether a build of low priority can run here and hinder nothing else.

    It cannot under a CPU quota, which it would use up whatever its priority.
    """
    return _affordable_compilers() >= 2 * host.cores and not any(core_limits())


def _affordable_compilers() -> int:
    return int(min([psutil.virtual_memory().total, *memory_limits()]) // _BYTES_PER_COMPILER)


def _cores() -> int:
    return max(1, round(min([len(os.sched_getaffinity(0)), *core_limits()])))


def cpu_features_in(cpuinfo: str) -> tuple[str, ...]:
    return tuple(sorted(_CPU_FEATURES.intersection(cpuinfo.split())))


def cpu_model_in(cpuinfo: str) -> str:
    found = re.search(r"(?m)^model name\s*:(.*)", cpuinfo)
    return " ".join(found[1].split()) if found else ""


def gpus_from(run_there: RunOnHost) -> tuple[str | None, tuple[HostGpu, ...]]:
    """Returns the driver and the usable GPUs of the machine where `run_there` runs nvidia-smi."""
    driver, cards = _cards(run_there)
    return driver, _usable(cards, os.environ.get("CUDA_VISIBLE_DEVICES"))


def gpus_listed(answers: Sequence[Completed], setting: str | None) -> GpuListing:
    """Returns another machine's GPUs, from its `answers` to `GPU_QUERIES` and its
    CUDA_VISIBLE_DEVICES."""
    driver, cards = _cards(lambda argv: answers[GPU_QUERIES.index(tuple(argv))])
    gpus, order = _usable(cards, setting), [card.gpu.uuid for card in cards]
    by_uuid = any(card.in_mig_mode for card in cards)
    names = {it.uuid: it.uuid if by_uuid else str(order.index(it.uuid)) for it in gpus}
    return GpuListing(driver, gpus, names)


def gpus_shown_by(setting: str | None) -> tuple[HostGpu, ...]:
    """Returns this machine's usable GPUs, if CUDA_VISIBLE_DEVICES is `setting`."""
    return _usable(_cards(_run_here)[1], setting)


def cuda_variables(uuids: Sequence[str]) -> dict[str, str]:
    """Returns the variables that show a process of this machine these GPUs and no others.

    They are named by index, because torch 1.13 counts no GPU that is named by UUID. Where a card is
    in MIG mode, CUDA's indices are not nvidia-smi's, and only UUIDs will do, unless there is just
    one instance, as in a pod.
    """
    modes = {row[0]: row[1] for row in _query(_run_here, _MODES)}
    if modes.keys() >= set(uuids) and set(modes.values()) <= {"Disabled", "[N/A]"}:
        return by_index(map(list(modes).index, uuids))
    cards = _cards(_run_here)[1]
    if lost := [uuid for uuid in uuids if not _named(cards, uuid)]:
        raise InfraError(f"nvidia-smi no longer lists {lost[0]}.", "Run `stackbisect doctor`.")
    if len(cards) == 1 and [it.uuid for it in cards[0].instances] == list(uuids):
        return by_index([0])
    if any(card.in_mig_mode for card in cards):
        return {"CUDA_VISIBLE_DEVICES": ",".join(uuids)}
    listed = [card.gpu.uuid for card in cards]
    return by_index(map(listed.index, uuids))


def by_index(indices: Iterable[int | str]) -> dict[str, str]:
    """Returns the variables that show a process the GPUs with these indices in nvidia-smi."""
    # CUDA's own order has the fastest GPU first.
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, indices)), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def find_nvidia_smi() -> str | None:
    return shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path=_MOUNTED_DRIVER / "bin")


def find_driver_libraries() -> Path | None:
    """Returns the directory of the driver's libraries, if it is not one of the loader's own."""
    on_path = [Path(it) for it in os.environ.get("LD_LIBRARY_PATH", "").split(":") if it]
    for directory in (*on_path, _MOUNTED_DRIVER / "lib64", _MOUNTED_DRIVER / "lib"):
        # A toolkit's `compat` has only the first, and its `stubs` are for linking.
        is_whole = all(os.access(directory / it, os.R_OK) for it in _DRIVER_LIBRARIES)
        if is_whole and directory.name != "stubs":
            return directory.absolute()
    return None


def _run_here(argv: Sequence[str]) -> Completed:
    """Runs nvidia-smi on this machine, wherever the driver lies."""
    libraries = find_driver_libraries()
    env = {"LD_LIBRARY_PATH": str(libraries)} if libraries else {}
    return run(Command([find_nvidia_smi() or argv[0], *argv[1:]], 30, env=env))


def _cards(run_there: RunOnHost) -> tuple[str | None, list[_Card]]:
    """Returns the driver, and all cards in nvidia-smi's order, which is that of the PCI bus."""
    # Drivers before 510 refuse the whole query when it asks for compute_cap.
    rows = _query(run_there, f"{_FIELDS},compute_cap") or _query(run_there, _FIELDS)
    if not rows:
        return None, []
    modes = {row[0]: row[1] for row in _query(run_there, _MODES)}
    listing = run_there(["nvidia-smi", "-L"]).output  # No query gives the instances.
    cards = []
    for _, uuid, name, *capability in rows:
        gpu = HostGpu(uuid, name, _sm(capability))
        instances = _instances(gpu, listing)
        cards.append(_Card(gpu, bool(instances) or modes.get(uuid) == "Enabled", instances))
    return rows[0][0], cards


def _instances(gpu: HostGpu, listing: str) -> tuple[HostGpu, ...]:
    """Returns the MIG instances that `nvidia-smi -L` lists under a GPU, named as CUDA does."""
    below = listing.partition(f"(UUID: {gpu.uuid})")[2].partition("\nGPU ")[0]
    found = re.findall(r"(MIG \S+) +Device +\d+: \(UUID: (MIG-[^)]+)\)", below)
    return tuple(HostGpu(uuid, f"{gpu.name} {profile}", gpu.sm) for profile, uuid in found)


def _query(run_there: RunOnHost, fields: str) -> list[list[str]]:
    answer = run_there(["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"])
    rows = [[part.strip() for part in line.split(",")] for line in answer.output.splitlines()]
    return [row for row in rows if answer.ok and len(row) == fields.count(",") + 1]


def _sm(capability: list[str]) -> int | None:
    digits = "".join(capability).replace(".", "")
    return int(digits) if digits.isdigit() else None


def _usable(cards: Sequence[_Card], setting: str | None) -> tuple[HostGpu, ...]:
    """Returns the GPUs that one launch can use, if CUDA_VISIBLE_DEVICES is `setting`.

    Those are the whole GPUs, or else one MIG instance: a process sees only one, and NCCL does not
    join several.
    """
    visible: list[HostGpu] = []
    for name in map(str, range(len(cards))) if setting is None else setting.split(","):
        if (named := _named(cards, name.strip())) is None:
            break  # CUDA reads no further than the first name that it does not know.
        visible += named
    whole = [gpu for gpu in visible if not gpu.uuid.startswith("MIG-")]
    return tuple(dict.fromkeys(whole or visible[:1]))


def _named(cards: Sequence[_Card], name: str) -> Sequence[HostGpu] | None:
    """Returns what an index, a UUID or its start stands for, or None if it is unknown."""
    meanings: dict[str, Sequence[HostGpu]] = {}
    for index, card in enumerate(cards):
        devices = card.instances if card.in_mig_mode else (card.gpu,)
        meanings |= {str(index): devices, card.gpu.uuid: devices}
        meanings |= {it.uuid: (it,) for it in card.instances}
        # The form of drivers before 470, which later ones take but do not list.
        if card.instances and name.startswith(f"MIG-{card.gpu.uuid}/"):
            meanings.setdefault(name, (HostGpu(name, f"{card.gpu.name} MIG", card.gpu.sm),))
    if name in meanings or not name.startswith(("GPU-", "MIG-")):
        return meanings.get(name)
    begun = [devices for uuid, devices in meanings.items() if uuid.startswith(name)]
    return begun[0] if len(begun) == 1 else None
