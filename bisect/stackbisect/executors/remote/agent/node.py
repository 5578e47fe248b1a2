"""What the agent needs of its node: processes, GPU leases, variables, addresses and file opens."""

from __future__ import annotations

import fcntl
import glob
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

from .spec import LostError, Spec

_PR_SET_CHILD_SUBREAPER = 36
_KILL_TIMEOUT_SECONDS = 3  # A process that is stuck in the kernel may never die.
_SIOCGIFADDR = 0x8915
_IN_OPEN = 0x20
_EVENT = struct.Struct("iIII")
_MOUNTED_DRIVER = Path("/usr/local/nvidia")  # Where GKE puts it, unknown to the loader.
_DRIVER_LIBRARIES = ("libcuda.so*", "libcudadebugger.so*", "libnvidia-*.so*")


def _libc() -> Any:
    import ctypes  # A Python that was built without libffi has none.

    return ctypes.CDLL(None)


def start(argv: Sequence[str], cwd: str, env: Mapping[str, str], output: int) -> Any:
    """Starts a program in a session of its own. As in a shell, a missing one gives status 127."""
    if not Path(cwd).is_dir():
        raise LostError(f"does not have {cwd}")
    return subprocess.Popen(
        ["/bin/sh", "-c", 'exec "$@"', "sh", *argv] if _is_missing(argv[0], env) else argv,
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )


def _is_missing(program: str, env: Mapping[str, str]) -> bool:
    return not shutil.which(program, path=env.get("PATH"))


def kill(process: Any) -> None:
    if process.poll() is None:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)


def adopt_orphans() -> None:
    with suppress(ImportError):
        _libc().prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_descendants() -> None:
    """Kills every child until none is left. Each round makes orphans for the next."""
    give_up = time.monotonic() + _KILL_TIMEOUT_SECONDS
    with suppress(ChildProcessError):
        while time.monotonic() < give_up:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            for pid in (int(it.name) for it in Path("/proc").glob("[0-9]*")):
                if _status_of(pid)[1:2] == [str(os.getpid())]:
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.002)


def start_time(pid: int) -> str:
    """Returns when the process started, or nothing if it has ended."""
    fields = _status_of(pid)
    return fields[19] if fields and fields[0] not in "ZX" else ""


def _status_of(pid: int) -> list[str]:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    return []


@contextmanager
def lease(spec: Spec, wait: Callable[[], None]) -> Iterator[list[int]]:
    """Locks the task's GPUs all at once, and yields the places in `spec.gpus` of those it shows.

    The locks are those that a run on the node itself takes.
    """
    while True:
        with ExitStack() as locks:
            held: list[int] = []
            for place, (name, _) in enumerate(spec.gpus):
                if len(held) < spec.held and _lock(name, locks):
                    held.append(place)
            if len(held) == spec.held:
                yield held[: spec.shown]
                return
        wait()


def _lock(name: str, locks: ExitStack) -> bool:
    file = Path(os.environ.get("STACKBISECT_GPU_LOCKS") or "/tmp", name)
    with suppress(FileExistsError):  # O_CREAT alone is refused on another user's file in /tmp.
        created = os.open(file, os.O_CREAT | os.O_EXCL)
        os.fchmod(created, 0o644)
        os.close(created)
    descriptor = os.open(file, os.O_RDONLY | os.O_NOFOLLOW)
    locks.callback(os.close, descriptor)
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def variables(spec: Spec, gpus: Sequence[int], directory: Path) -> dict[str, str]:
    """Returns the task's variables on this node."""
    names = [name for name in os.environ if re.fullmatch(spec.inherited or ".*", name)]
    env = {**{name: os.environ[name] for name in names}, **spec.env}
    for name, entries in spec.paths.items():
        env[name] = ":".join(filter(None, [entries, env.get(name)]))
    if gpus:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(spec.gpus[place][1] for place in gpus)
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    if spec.shown and spec.inherited is not None:
        _add_driver(env, directory / "driver")
    return env


def _add_driver(env: dict[str, str], links: Path) -> None:
    """Puts the driver at the end of search paths that replace the node's. It is given as links,
    since its directory may also hold an NCCL that would replace the cell's."""
    places = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), str(_MOUNTED_DRIVER / "lib64")]
    whole = (Path(it) for it in places if it and Path(it, "libnvidia-ml.so.1").exists())
    libraries = next((it for it in whole if it.name != "stubs"), None)
    program = shutil.which("nvidia-smi") or shutil.which(f"{_MOUNTED_DRIVER}/bin/nvidia-smi")
    files = [it for name in _DRIVER_LIBRARIES for it in libraries.glob(name)] if libraries else []
    links.mkdir()
    for name, found in (("LD_LIBRARY_PATH", files), ("PATH", [Path(program)] if program else [])):
        for file in found:
            (links / file.name).symlink_to(file)
        if found:
            env[name] = ":".join(filter(None, [env.get(name), str(links)]))


def free_bytes(paths: Sequence[str]) -> int | None:
    """Returns the least room on the disks of these paths, or None if none of them counts it."""
    found = []
    for path in paths:
        with suppress(OSError):
            disk = os.statvfs(path)
            blocks = disk.f_bavail if os.geteuid() else disk.f_bfree
            if disk.f_blocks:
                found.append(0 if disk.f_files and not disk.f_favail else blocks * disk.f_frsize)
    return min(found, default=None)


def interfaces() -> dict[str, str]:
    """Returns the network interface of each of this node's IPv4 addresses."""
    found = {}
    with socket.socket() as asker:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(asker, _SIOCGIFADDR, name.encode().ljust(256, b"\0"))
                found[socket.inet_ntoa(answer[20:24])] = name
    return found


def free_port() -> int:
    with socket.socket() as placeholder:
        placeholder.bind(("", 0))
        return int(placeholder.getsockname()[1])


class Opens:
    """Sees which of some files are opened. It sees none where the kernel offers no inotify."""

    def __init__(self, files: Sequence[str]) -> None:
        self._queue = _libc().inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if files else -1
        self._watched: dict[int, str] = {}
        for file in map(Path, files):
            # An earlier task may have left bytecode, which is opened in place of the source.
            for each in (file, *file.parent.glob(f"__pycache__/{glob.escape(file.stem)}.*.pyc")):
                watch = _libc().inotify_add_watch(self._queue, bytes(each), _IN_OPEN)
                self._watched[watch] = str(file)

    def __enter__(self) -> Opens:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            os.close(self._queue)

    def files(self) -> list[str]:
        with suppress(OSError):
            events = _EVENT.iter_unpack(os.read(self._queue, 1 << 20))
            return sorted({self._watched[it] for it, mask, _, _ in events if mask & _IN_OPEN})
        return []
