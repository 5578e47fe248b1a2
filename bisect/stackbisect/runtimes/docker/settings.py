"""A container's settings, once as a request to the daemon and once as a `docker run` line."""

import csv
import io
import os
import pwd
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import docker.types
import psutil

from stackbisect.runtimes.base import Task
from stackbisect.runtimes.docker.daemon import DaemonFacts
from stackbisect.runtimes.docker.labels import VOLUME_LABEL
from stackbisect.runtimes.docker.mounts import COVER, Mount, Volume, plan_mounts, sockets_within
from stackbisect.system import network
from stackbisect.system.host import by_index
from stackbisect.system.redaction import redact

HOME = "/run/stackbisect/home"
_HOME_OPTIONS = "exec,mode=1777"
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "CURL_CA_BUNDLE")
CA_FILE = "/run/stackbisect/ca.pem"
_FEWEST_CPU_SHARES = 2
INFINIBAND = Path("/dev/infiniband")


@dataclass(frozen=True)
class Settings:
    """All that a container is created with.

    `inherited` are variables of this process, whose values stay off the command line. A `remote`
    daemon has no `mounts`: it gets the files as `copied` and `volumes`.
    """

    image: str
    argv: Sequence[str]
    cwd: Path
    user: str
    shared_memory: int
    env: Mapping[str, str] = field(default_factory=dict)
    inherited: Mapping[str, str] = field(default_factory=dict)
    groups: Sequence[str] = ()
    mounts: Sequence[Mount] = ()
    covered: Sequence[Path] = ()
    ca_bundle: Path | None = None
    gpus: Sequence[str] = ()
    devices: Sequence[str] = ()
    capabilities: Sequence[str] = ()
    security: Sequence[str] = ()
    host_users: bool = False
    unlimited_memlock: bool = True
    cpu_shares: int | None = None
    remote: bool = False
    copied: Sequence[Mount] = ()
    volumes: Sequence[Volume] = ()


def settings_for(
    task: Task, image: str, daemon: DaemonFacts, infiniband: Path = INFINIBAND
) -> Settings:
    """Returns the settings for a daemon that sees this machine's files."""
    devices = sorted(str(path) for path in infiniband.glob("*") if path.is_char_device())
    settings = common_settings(task, image, daemon, devices, psutil.virtual_memory().total)
    groups = () if "rootless" in daemon.security else [str(group) for group in os.getgroups()]
    mounts = plan_mounts(task.reads, [task.cwd, *task.writes])
    covered = sockets_within(mount.path for mount in mounts)
    mounts = tuple(mount for mount in mounts if mount.path not in covered)
    return replace(settings, groups=groups, mounts=mounts, covered=covered)


def common_settings(
    task: Task, image: str, daemon: DaemonFacts, devices: Sequence[str], memory: int
) -> Settings:
    """Returns the settings that are the same for a local and a remote daemon."""
    bundle = network.ca_bundle()
    return Settings(
        image,
        task.argv,
        task.cwd,
        # A rootless daemon's root is the user who runs it.
        user="0:0" if "rootless" in daemon.security else f"{os.getuid()}:{os.getgid()}",
        shared_memory=max(1 << 30, memory >> 31 << 30),
        env={**user_variables(), **task.env, **_gpu_variables(task.gpus)},
        inherited=network.proxy_variables(),
        ca_bundle=bundle.resolve() if bundle else None,
        gpus=task.gpus,
        devices=devices,
        # NCCL pins memory for InfiniBand, and places its buffers on the GPU's NUMA node.
        capabilities=["IPC_LOCK"] * bool(devices) + ["SYS_NICE"] * bool(task.gpus),
        security=["label=disable"] if "selinux" in daemon.security else [],
        host_users="userns" in daemon.security,
        cpu_shares=_FEWEST_CPU_SHARES if task.niced else None,
    )


def host_config(settings: Settings) -> dict[str, Any]:
    """Returns the arguments for the SDK's `create_host_config`."""
    gpus = docker.types.DeviceRequest(device_ids=list(settings.gpus), capabilities=[["gpu"]])
    memlock = docker.types.Ulimit(name="memlock", soft=-1, hard=-1)
    return {
        "init": True,
        # Works without a bridge, reaches a proxy on loopback, and shows NCCL the real interfaces.
        "network_mode": "host",
        "log_config": {"type": "none"},
        "shm_size": settings.shared_memory,
        "cpu_shares": settings.cpu_shares,
        "tmpfs": {HOME: _HOME_OPTIONS},
        "mounts": [
            docker.types.Mount(target, source, "bind", read_only=not writable)
            for source, target, writable in _binds(settings)
        ]
        + [*map(_volume_mount, settings.volumes)],
        "group_add": list(settings.groups),
        "ulimits": [memlock] if settings.unlimited_memlock else [],
        "device_requests": [gpus] if settings.gpus else None,
        "devices": list(settings.devices),
        "cap_add": list(settings.capabilities),
        "security_opt": list(settings.security),
        "userns_mode": "host" if settings.host_users else None,
    }


def shell_line(settings: Settings) -> str:
    """Returns the equivalent `docker run` command, for logs and reports."""
    binds = [
        csv_line(
            "type=bind", f"source={source}", f"target={target}", *["readonly"] * (not writable)
        )
        for source, target, writable in _binds(settings)
    ]
    options: dict[str, Sequence[object]] = {
        "network": ["host"],
        "userns": ["host"] * settings.host_users,
        "user": [settings.user],
        "group-add": settings.groups,
        "shm-size": [settings.shared_memory],
        "cpu-shares": [settings.cpu_shares] * bool(settings.cpu_shares),
        "ulimit": ["memlock=-1"] * settings.unlimited_memlock,
        "gpus": [csv_line("device=" + ",".join(settings.gpus))] * bool(settings.gpus),
        "device": settings.devices,
        "cap-add": settings.capabilities,
        "security-opt": settings.security,
        "tmpfs": [f"{HOME}:{_HOME_OPTIONS}"],
        "mount": binds,
        "env": [*settings.inherited, *(f"{name}={value}" for name, value in settings.env.items())],
        "workdir": [settings.cwd],
        "entrypoint": [""],
    }
    flags = [f"--{name}={value}" for name, values in options.items() for value in values]
    argv = ["docker", "run", "--rm", "--init", *flags, settings.image, *settings.argv]
    return redact(shlex.join(argv)) + "  # with copies of its files" * settings.remote


def _volume_mount(volume: Volume) -> docker.types.Mount:
    target, read_only = str(volume.mount.path), not volume.mount.writable
    labels = {VOLUME_LABEL: volume.origin}
    return docker.types.Mount(target, volume.name, read_only=read_only, no_copy=True, labels=labels)


def _binds(settings: Settings) -> list[tuple[str, str, bool]]:
    if settings.remote:
        return []
    binds = [(str(mount.path), str(mount.path), mount.writable) for mount in settings.mounts]
    binds += [(COVER, str(socket), False) for socket in settings.covered]
    return binds + ([(str(settings.ca_bundle), CA_FILE, False)] if settings.ca_bundle else [])


def user_variables() -> dict[str, str]:
    """Returns the variables that give a container the user's name, home and certificates.

    The image has no account for the user, and `getpass` and others fall back on these.
    """
    try:
        name = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        name = "stackbisect"
    certificates = dict.fromkeys(_CA_VARIABLES, CA_FILE) if network.ca_bundle() else {}
    return {"HOME": HOME, "USER": name, "LOGNAME": name, **certificates}


def _gpu_variables(gpus: Sequence[str]) -> dict[str, str]:
    if not gpus:  # NVIDIA's images ask for every GPU unless told otherwise.
        return {"NVIDIA_VISIBLE_DEVICES": "void", "CUDA_VISIBLE_DEVICES": ""}
    return {
        "NVIDIA_VISIBLE_DEVICES": ",".join(gpus),
        **by_index(range(len(gpus))),  # The container has only these, and numbers them anew.
        "NVIDIA_DRIVER_CAPABILITIES": "compute,utility",
        # The compatibility rules have judged the driver; the image's own test is stricter.
        "NVIDIA_DISABLE_REQUIRE": "1",
    }


def csv_line(*fields: str) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(fields)
    return text.getvalue().removesuffix("\r\n")
