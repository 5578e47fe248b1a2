"""Which of a host's GPUs a cell may use."""

from dataclasses import dataclass

from stackbisect.config import versions, wheels
from stackbisect.config.cell import BaseKind, Cell, Gpu
from stackbisect.config.compatibility import why_cuda_cannot
from stackbisect.config.drivers import why_driver_cannot
from stackbisect.config.gpus import recognise_gpu
from stackbisect.host import Host, HostGpu


@dataclass(frozen=True)
class GpuAccess:
    """Either `uuids` names some GPUs, or `why_not` says why there are none."""

    uuids: tuple[str, ...] = ()
    why_not: str | None = None


def gpu_access(cell: Cell, host: Host) -> GpuAccess:
    if cell.any_gpu:
        uuids = tuple(gpu.uuid for gpu in host.gpus)
        return GpuAccess(uuids, None if uuids else "this host has no GPU")
    if not cell.cuda:
        return GpuAccess(why_not="the cell has no CUDA")
    no_gpu = None if host.gpus and host.driver else "this host has no GPU"
    if cell.static_only or no_gpu or not host.driver:
        return GpuAccess(why_not="; on any host, ".join(filter(None, [no_gpu, cell.static_only])))
    if cell.driver and not versions.within(host.driver, cell.driver):
        return GpuAccess(
            why_not=f"the cell is for driver {cell.driver}; this host has {host.driver}"
        )
    objections = {gpu.uuid: _why_not_on(gpu, cell, cell.cuda, host.driver) for gpu in host.gpus}
    if uuids := tuple(uuid for uuid, objection in objections.items() if not objection):
        return GpuAccess(uuids)
    return GpuAccess(why_not="; ".join(dict.fromkeys(filter(None, objections.values()))))


def _why_not_on(found: HostGpu, cell: Cell, cuda: str, driver: str) -> str | None:
    """Models with one compute capability run the same code, so any of them will do."""
    gpu = _identify(found)
    if cell.gpus and (gpu is None or all(gpu.sm != wanted.sm for wanted in cell.gpus)):
        names = " or ".join(wanted.name for wanted in cell.gpus)
        return f"the cell is for {names}; this host has {found.name}"
    if gpu is None:
        return why_driver_cannot(cuda, driver, cell.base.kind, ())
    wheel = cell.torch if cell.base.kind is not BaseKind.OWN else None
    return (
        why_cuda_cannot(cuda, gpu)
        or why_driver_cannot(cuda, driver, cell.base.kind, [gpu])
        or (wheels.why_static_only(wheel, cuda, (gpu,)) if wheel else None)
    )


def _identify(found: HostGpu) -> Gpu | None:
    """Drivers before 510, which are all that a K80 can have, report no compute capability."""
    by_name = recognise_gpu(found.name)
    if found.sm is None or (by_name and by_name.sm == found.sm):
        return by_name
    return Gpu(found.name, found.sm)
