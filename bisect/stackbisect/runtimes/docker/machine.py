"""The machine of a remote daemon: its CPU, driver and GPUs, as containers there see them."""

from collections.abc import Sequence
from pathlib import Path

from stackbisect import host
from stackbisect.cache import work_directory
from stackbisect.config.cell import Cell
from stackbisect.errors import InfraError
from stackbisect.host import Host, HostGpu
from stackbisect.process import Completed
from stackbisect.progress import Progress
from stackbisect.runtimes.base import Task
from stackbisect.runtimes.docker import transfers
from stackbisect.runtimes.docker.containers import GPU_REMEDY
from stackbisect.runtimes.docker.inventory import own_images
from stackbisect.runtimes.docker.runtime import DockerRuntime

_BYTES_PER_COMPILER = 2 << 30


def image_at_hand(docker: DockerRuntime, cell: Cell) -> str | None:
    """Any image will do: the NVIDIA runtime brings the machine's own nvidia-smi into it."""
    base = docker.base_name(cell)
    if docker.daemon.image(base):
        return base
    return next((image.id for image in own_images(docker.daemon)), None)


def obtain_image(docker: DockerRuntime, cell: Cell, progress: Progress, log: Path) -> str:
    if not image_at_hand(docker, cell):
        docker.take_from_store(cell, progress, log)
    if image := image_at_hand(docker, cell):
        return image
    with progress.activity(f"pulling {docker.base_name(cell)}"):
        transfers.pull(docker.daemon, docker.base_name(cell), log)
    return docker.base_name(cell)


def observe_machine(docker: DockerRuntime, image: str) -> tuple[Host, str | None]:
    """Also why containers get no GPUs there, if it has NVIDIA's driver."""
    facts, why_none = docker.daemon.facts, None
    with work_directory() as work:

        def ask(argv: Sequence[str], gpus: Sequence[str] = ("all",)) -> Completed:
            return docker.containers.run(image, Task(argv, work, 120, gpus=gpus))

        cpuinfo = ask(["cat", "/proc/cpuinfo"], gpus=())
        if not cpuinfo.ok:
            cause = f"`cat` does not run in the image {image}: {cpuinfo.last_lines()}"
            raise InfraError(cause, "Name another with --base-image.")
        gpus: Sequence[HostGpu]
        try:
            driver, gpus = host.gpus_from(ask)
        except InfraError as error:
            if error.remedy != GPU_REMEDY:
                raise
            driver, gpus = None, ()
            why_none = error.cause if ask(["test", "-d", "/proc/driver/nvidia"], ()).ok else None
    # As many as its memory has room for compilers.
    cores = max(1, min(facts.cores, facts.memory // _BYTES_PER_COMPILER))
    processors = (facts.machine, cores, host.cpu_features_in(cpuinfo.output))
    model = host.cpu_model_in(cpuinfo.output)
    return Host(facts.system, *processors, driver, host._visible(gpus), model), why_none
