"""GPUs by name or by compute capability."""

import re
from collections.abc import Iterable
from functools import cache

from stackbisect.config.cell import Gpu
from stackbisect.config.tables import gpu_table
from stackbisect.errors import UsageError, suggest

_BRANDS = frozenset({"NVIDIA", "TESLA", "GEFORCE", "QUADRO"})
_TARGET = r"(?:sm|compute)[_ -]?([1-9][0-9]{1,2})[af]?|(?:sm_?)?([1-9][0-9]?\.[0-9])"


def find_gpu(name: str) -> Gpu:
    """`name` is a model such as "V100" or "rtx 4090", or a target such as "sm_70" or "7.0"."""
    if target := re.fullmatch(_TARGET, name.strip().lower()):
        return _target(int(target[1] or target[2].replace(".", "")))
    model = "".join(_words(name))
    if model in _models():
        return _models()[model]
    remedy = f"{suggest(model, _models())} Any GPU can be given by its target, such as sm_86."
    raise UsageError(f"{name!r} is not a known GPU.", remedy)


def recognise_gpu(product: str) -> Gpu | None:
    """The model in a name that the driver reports, such as "Tesla V100-SXM2-16GB"."""
    words = _words(product)
    starts = ("".join(words[:count]) for count in range(len(words), 0, -1))
    return next((_models()[start] for start in starts if start in _models()), None)


def has_gpu(gpus: Iterable[Gpu], wanted: Gpu) -> bool:
    """A target, such as sm_80, stands for all its models."""
    return any(wanted.name in (gpu.name, f"sm_{gpu.sm}") for gpu in gpus)


def is_data_center(gpu: Gpu) -> bool:
    """A bare target counts if it has a data center model."""
    capability = gpu_table().sm.get(gpu.sm)
    models = capability.data_center if capability else ()
    return gpu.name in models or (gpu.name == f"sm_{gpu.sm}" and bool(models))


def _target(sm: int) -> Gpu:
    known = gpu_table().sm
    if sm not in known and sm < max(known):
        closest = min(known, key=lambda each: abs(each - sm))
        raise UsageError(f"'sm_{sm}' is not a known GPU target.", f"Did you mean 'sm_{closest}'?")
    return Gpu(f"sm_{sm}", sm)


def _words(name: str) -> list[str]:
    return [word for word in re.split(r"[\s_-]+", name.upper()) if word not in _BRANDS]


@cache
def _models() -> dict[str, Gpu]:
    return {
        name: Gpu(name, sm)
        for sm, capability in gpu_table().sm.items()
        for name in (*capability.data_center, *capability.others)
    }
