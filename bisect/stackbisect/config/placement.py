"""Which of a host's GPUs a cell may use."""

from dataclasses import dataclass

from stackbisect.config.cell import Cell
from stackbisect.host import Host


@dataclass(frozen=True)
class GpuAccess:
    """Either `uuids` names some GPUs, or `why_not` says why there are none."""

    uuids: tuple[str, ...] = ()
    why_not: str | None = None


def gpu_access(cell: Cell, host: Host) -> GpuAccess:
    if not cell.cuda:
        return GpuAccess(why_not="the cell has no CUDA")
    if not host.gpus:
        return GpuAccess(why_not="this host has no GPU")
    if cell.static_only:
        return GpuAccess(why_not=cell.static_only)
    wanted = {gpu.sm for gpu in cell.gpus}
    uuids = tuple(gpu.uuid for gpu in host.gpus if gpu.sm in wanted)
    return GpuAccess(uuids, None if uuids else "this host has other GPUs")
