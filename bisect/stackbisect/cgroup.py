"""The cores and memory that this process's control groups grant, in versions 1 and 2."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MOUNT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def core_limits(mount: Path = _MOUNT, membership: Path = _MEMBERSHIP) -> Iterator[float]:
    for group in _groups("cpu", mount, membership):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                yield quota / period


def memory_limits(mount: Path = _MOUNT, membership: Path = _MEMBERSHIP) -> Iterator[int]:
    for group in _groups("memory", mount, membership):
        yield from _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes")


def _groups(controller: str, mount: Path, membership: Path) -> Iterator[Path]:
    """Its own and all above it, since Slurm and systemd limit a parent. In a container, only the
    topmost may be there."""
    for line in _text(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = PurePosixPath(path.lstrip("/"))
            yield from (mount / controllers / group for group in (own, *own.parents))


def _numbers(group: Path, *files: str) -> list[int]:
    """Without "max" and -1, which mean no limit."""
    return [int(word) for file in files for word in _text(group / file).split() if word.isdigit()]


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
