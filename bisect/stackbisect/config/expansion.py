"""From a table of axes to every combination of their values, and which of them a selector means."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields
from typing import Any

from stackbisect.config.choice import Choice, settled
from stackbisect.config.gpus import has_gpu
from stackbisect.config.matrix_file import Axes, Defaults, Selector
from stackbisect.config.nccl_axis import NamedSource

_AXES = tuple(field.name for field in fields(Choice) if field.name != "env")
_VERSION_AXES = ("cuda", "torch", "python", "driver", "nccl", "gcc")
_EXACT_AXES = ("os", "base", "image", "controller")


def count(table: Axes) -> int:
    lists = [*(getattr(table, axis) for axis in _AXES), *table.env.values()]
    return math.prod(len(values) or 1 for values in lists)


def expand(table: Axes, defaults: Defaults) -> Iterator[Choice]:
    """Settled choices. The axes of `Choice` vary in their order, the last one fastest."""
    inherited = {axis: getattr(defaults, axis) for axis in _AXES if axis != "packages"}
    lists: dict[str, Any] = {
        axis: values for axis in _AXES if (values := getattr(table, axis) or inherited.get(axis))
    }
    lists["env"] = _environments(table, defaults)
    for values in itertools.product(*lists.values()):
        yield settled(Choice(**dict(zip(lists, values, strict=True))))


def variables(choice: Choice, defaults: Defaults) -> dict[str, str]:
    merged = {name: values[0] for name, values in defaults.env.items()} | dict(choice.env)
    return {name: value for name, value in merged.items() if value is not None}


def selects(
    selector: Selector, globs: Collection[str], choice: Choice, env: Mapping[str, str]
) -> bool:
    """`globs` are those of the file that mean this cell."""
    for axis in _VERSION_AXES:
        if ranges := getattr(selector, axis):
            version = getattr(choice, axis)
            if isinstance(version, NamedSource) or not any(r.holds(version) for r in ranges):
                return False
    for axis in _EXACT_AXES:
        if (values := getattr(selector, axis)) and getattr(choice, axis) not in values:
            return False
    return (
        all(env.get(variable) in values for variable, values in selector.env.items())
        and (not selector.gpu or any(has_gpu(choice.gpu, gpu) for gpu in selector.gpu))
        and (not selector.cell or any(glob in globs for glob in selector.cell))
    )


def _environments(table: Axes, defaults: Defaults) -> list[tuple[tuple[str, str | None], ...]]:
    names = sorted(table.env)
    return [
        tuple(
            (name, value)
            for name, value in zip(names, values, strict=True)
            if value != defaults.env.get(name, (None,))[0]
        )
        for values in itertools.product(*(table.env[name] for name in names))
    ]
