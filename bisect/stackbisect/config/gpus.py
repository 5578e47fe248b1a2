"""GPUs by name or by compute capability."""

import re
from functools import cache

from stackbisect.config.cell import Gpu
from stackbisect.config.toml_file import Section, read_toml
from stackbisect.errors import UsageError, suggest
from stackbisect.resources import shipped


class _GpuTable(Section):
    gpus: dict[str, int]


@cache
def _known() -> dict[str, int]:
    return read_toml(shipped("matrices/tables/gpus.toml"), _GpuTable).gpus


def find_gpu(name: str) -> Gpu:
    """`name` is a model such as "V100", in either case, or a target such as "sm_70"."""
    if target := re.fullmatch(r"sm_?([1-9][0-9]{1,2})", name.lower()):
        return Gpu(f"sm_{target[1]}", int(target[1]))
    if name.upper() in _known():
        return Gpu(name.upper(), _known()[name.upper()])
    raise UsageError(f"{name!r} is not a known GPU.", suggest(name.upper(), _known()))
