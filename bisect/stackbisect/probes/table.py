"""The probes that can be asked for by name."""

from stackbisect.errors import UsageError, suggest
from stackbisect.probes.base import Probe
from stackbisect.probes.commands import BuildAlone
from stackbisect.probes.gradient_average import GradientAverage
from stackbisect.probes.kernel_coverage import KernelCoverage
from stackbisect.probes.nccl_loaded import NcclLoaded

_ALL: tuple[Probe, ...] = (
    GradientAverage(),
    KernelCoverage(),
    NcclLoaded(),
    BuildAlone(),
)
PROBES = {probe.name: probe for probe in _ALL}


def find_probe(name: str) -> Probe:
    if name not in PROBES:
        raise UsageError(f"There is no probe {name!r}.", suggest(name, PROBES))
    return PROBES[name]
