"""The doctor's checks of Docker, near or remote, and of Apptainer."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from stackbisect.cache import work_directory
from stackbisect.config.cell import Cell
from stackbisect.errors import InfraError
from stackbisect.host import Host
from stackbisect.jobs.doctor_checks import Check, Health, check_disk, check_gpus
from stackbisect.process import Command, run
from stackbisect.runtimes.apptainer import containers as apptainer
from stackbisect.runtimes.docker import machine
from stackbisect.runtimes.docker.containers import GPU_REMEDY
from stackbisect.runtimes.docker.daemon import Daemon
from stackbisect.runtimes.docker.runtime import DockerRuntime

_NVIDIA_HOOKS = ("nvidia-container-runtime-hook", "nvidia-cdi-hook")
_NVIDIA_RUNTIME = "NVIDIA runtime"
_USER_NAMESPACES = "Ask for unprivileged user namespaces, or for Apptainer's setuid installation."


def check_docker_and_gpus(docker: DockerRuntime, cell: Cell, host: Host) -> Iterator[Check]:
    """With a remote daemon, the driver and the GPUs are those of its machine."""
    instead = "Until then, cells use the conda runtime."
    try:
        daemon, reason, remote = docker.daemon, docker.why_unusable(cell), docker.is_remote()
    except InfraError as error:
        yield Check("Docker", Health.NOTE, error.cause.rstrip("."), f"{error.remedy} {instead}")
        yield from check_gpus(host)
        return
    rootless = ", rootless" * ("rootless" in daemon.facts.security)
    copied = f"; files are copied to {daemon.describe()}" * remote
    yield Check("Docker", Health.OK, f"version {daemon.facts.version}{rootless}{copied}")
    if reason:
        remedy = f"Name an image that you have with --base-image. {instead}"
        yield Check("base image", Health.NOTE, reason, remedy)
    else:
        yield Check("base image", Health.OK, docker.base_name(cell))
    if remote:
        yield from _check_remote_gpus(docker, cell)
        return
    if os.access(daemon.facts.data_root, os.F_OK):  # Not so where the daemon is in a VM.
        yield check_disk("Docker's disk", daemon.facts.data_root, "Run `stackbisect images prune`.")
    yield _check_nvidia_runtime(daemon, host)
    yield from check_gpus(host)


def check_apptainer() -> Check:
    """Starts a container of an empty directory, with this machine's programs in it."""
    subject = "Apptainer"
    if not (program := apptainer.find_program()):
        return Check(subject, Health.NOTE, "not on PATH, and needed only for --runtime apptainer")
    variables = apptainer.own_variables(program)
    version = run(Command([program, "--version"], 60, env=variables, sealed=True)).last_lines(1)
    with work_directory() as root:
        system = [it for it in ("/bin", "/lib", "/lib64", "/usr") if Path(it).exists()]
        for directory in system:
            Path(f"{root}{directory}").mkdir()
        argv = [program, "--silent", "exec", "--no-privs", "--no-mount=home,cwd", "--pwd=/"]
        argv += [f"--bind={','.join(system)}", str(root), "/bin/sh", "-c", "exit"]
        started = run(Command(argv, 120, env=variables, sealed=True))
    if not started.ok:
        failure = apptainer.start_failure(started)
        why = failure.cause.rstrip(".") if failure else started.last_lines(1)
        return Check(subject, Health.NOTE, f"{version}: {why}", _USER_NAMESPACES)
    return Check(subject, Health.OK, version)


def _check_remote_gpus(docker: DockerRuntime, cell: Cell) -> Iterator[Check]:
    if not (image := machine.image_at_hand(docker, cell)):
        finding = "unknown until the daemon has an image to look from"
        yield Check("GPUs", Health.NOTE, finding, f"Run `docker pull {docker.base_name(cell)}`.")
        return
    try:
        host, why_no_gpus = machine.observe_machine(docker, image)
    except InfraError as error:
        yield Check("containers", Health.PROBLEM, error.cause.rstrip("."), error.remedy)
        return
    if why_no_gpus:
        yield Check(_NVIDIA_RUNTIME, Health.PROBLEM, why_no_gpus.rstrip("."), GPU_REMEDY)
    else:
        yield from check_gpus(host, pci=None)


def _check_nvidia_runtime(daemon: Daemon, host: Host) -> Check:
    subject = _NVIDIA_RUNTIME
    if "nvidia" in daemon.facts.runtimes or any(map(shutil.which, _NVIDIA_HOOKS)):
        return Check(subject, Health.OK, "installed")
    if host.gpus:
        return Check(subject, Health.PROBLEM, "missing: containers cannot get GPUs", GPU_REMEDY)
    return Check(subject, Health.NOTE, "missing, and not needed without a GPU")
