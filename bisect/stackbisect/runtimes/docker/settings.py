"""A container's settings, once as a request to the daemon and once as a `docker run` line."""

import csv
import io
import os
import pwd
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import docker.types
import psutil

from stackbisect import network
from stackbisect.redaction import redact
from stackbisect.runtimes.base import Task
from stackbisect.runtimes.docker.daemon import DaemonFacts
from stackbisect.runtimes.docker.mounts import Mount, plan_mounts

_HOME = "/run/stackbisect/home"
_HOME_OPTIONS = "exec,mode=1777"
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "CURL_CA_BUNDLE")
_CA_FILE = "/run/stackbisect/ca.pem"


@dataclass(frozen=True)
class Settings:
    """`inherited` are variables of this process, whose values stay off the command line."""

    image: str
    argv: Sequence[str]
    cwd: Path
    user: str
    shared_memory: int
    env: Mapping[str, str] = field(default_factory=dict)
    inherited: Mapping[str, str] = field(default_factory=dict)
    groups: Sequence[str] = ()
    mounts: Sequence[Mount] = ()
    ca_bundle: Path | None = None
    gpus: Sequence[str] = ()
    devices: Sequence[str] = ()
    capabilities: Sequence[str] = ()
    security: Sequence[str] = ()
    host_users: bool = False
    unlimited_memlock: bool = True


def settings_for(
    task: Task, image: str, daemon: DaemonFacts, infiniband: Path = Path("/dev/infiniband")
) -> Settings:
    # A rootless daemon's root is the user who runs it.
    rootless = "rootless" in daemon.security
    devices = sorted(str(path) for path in infiniband.glob("*") if path.is_char_device())
    bundle = network.ca_bundle()
    certificates = dict.fromkeys(_CA_VARIABLES, _CA_FILE) if bundle else {}
    return Settings(
        image,
        task.argv,
        task.cwd,
        user="0:0" if rootless else f"{os.getuid()}:{os.getgid()}",
        groups=() if rootless else [str(group) for group in os.getgroups()],
        shared_memory=max(1 << 30, psutil.virtual_memory().total >> 31 << 30),
        env={**_identity(), **certificates, **task.env, **_gpu_variables(task.gpus)},
        inherited=network.proxy_variables(),
        mounts=plan_mounts(task.reads, [task.cwd, *task.writes]),
        ca_bundle=bundle.resolve() if bundle else None,
        gpus=task.gpus,
        devices=devices,
        # NCCL pins memory for InfiniBand, and places its buffers on the GPU's NUMA node.
        capabilities=["IPC_LOCK"] * bool(devices) + ["SYS_NICE"] * bool(task.gpus),
        security=["label=disable"] if "selinux" in daemon.security else [],
        host_users="userns" in daemon.security,
    )


def host_config(settings: Settings) -> dict[str, Any]:
    """Arguments for `create_host_config`."""
    gpus = docker.types.DeviceRequest(device_ids=list(settings.gpus), capabilities=[["gpu"]])
    memlock = docker.types.Ulimit(name="memlock", soft=-1, hard=-1)
    return {
        "init": True,
        # Works without a bridge, reaches a proxy on loopback, and shows NCCL the real interfaces.
        "network_mode": "host",
        "log_config": {"type": "none"},
        "shm_size": settings.shared_memory,
        "tmpfs": {_HOME: _HOME_OPTIONS},
        "mounts": [
            docker.types.Mount(target, source, "bind", read_only=not writable)
            for source, target, writable in _binds(settings)
        ],
        "group_add": list(settings.groups),
        "ulimits": [memlock] if settings.unlimited_memlock else [],
        "device_requests": [gpus] if settings.gpus else None,
        "devices": list(settings.devices),
        "cap_add": list(settings.capabilities),
        "security_opt": list(settings.security),
        "userns_mode": "host" if settings.host_users else None,
    }


def shell_line(settings: Settings) -> str:
    binds = [
        _csv("type=bind", f"source={source}", f"target={target}", *["readonly"] * (not writable))
        for source, target, writable in _binds(settings)
    ]
    options: dict[str, Sequence[object]] = {
        "network": ["host"],
        "userns": ["host"] * settings.host_users,
        "user": [settings.user],
        "group-add": settings.groups,
        "shm-size": [settings.shared_memory],
        "ulimit": ["memlock=-1"] * settings.unlimited_memlock,
        "gpus": [_csv("device=" + ",".join(settings.gpus))] * bool(settings.gpus),
        "device": settings.devices,
        "cap-add": settings.capabilities,
        "security-opt": settings.security,
        "tmpfs": [f"{_HOME}:{_HOME_OPTIONS}"],
        "mount": binds,
        "env": [*settings.inherited, *(f"{name}={value}" for name, value in settings.env.items())],
        "workdir": [settings.cwd],
        "entrypoint": [""],
    }
    flags = [f"--{name}={value}" for name, values in options.items() for value in values]
    argv = ["docker", "run", "--rm", "--init", *flags, settings.image, *settings.argv]
    return redact(shlex.join(argv))


def _binds(settings: Settings) -> list[tuple[str, str, bool]]:
    binds = [(str(mount.path), str(mount.path), mount.writable) for mount in settings.mounts]
    return binds + ([(str(settings.ca_bundle), _CA_FILE, False)] if settings.ca_bundle else [])


def _identity() -> dict[str, str]:
    """The image has no account for the user, and `getpass` and others fall back on these."""
    try:
        name = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        name = "stackbisect"
    return {"HOME": _HOME, "USER": name, "LOGNAME": name}


def _gpu_variables(gpus: Sequence[str]) -> dict[str, str]:
    if not gpus:  # NVIDIA's images ask for every GPU unless told otherwise.
        return {"NVIDIA_VISIBLE_DEVICES": "void", "CUDA_VISIBLE_DEVICES": ""}
    return {
        "NVIDIA_VISIBLE_DEVICES": ",".join(gpus),
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        "NVIDIA_DRIVER_CAPABILITIES": "compute,utility",
        # The compatibility rules have judged the driver; the image's own test is stricter.
        "NVIDIA_DISABLE_REQUIRE": "1",
    }


def _csv(*fields: str) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(fields)
    return text.getvalue().removesuffix("\r\n")
