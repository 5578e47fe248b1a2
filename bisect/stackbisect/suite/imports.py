"""Imports each framework and writes how it was built. The survey runs this in a process of its
own, since an import may crash or hang.
"""

from __future__ import annotations

import faulthandler
import json
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Iterable

from .adapters.table import ADAPTERS
from .facts import TORCH

_LIGHTNING = ("pytorch_lightning", "lightning")


def main(answer: str, *frameworks: str) -> None:
    """Adds fields of `Facts` to the JSON file `answer`.

    Its `importing` names the framework whose import never returned, if there is one.
    """
    faulthandler.enable()
    file = Path(answer)
    facts = {**json.loads(file.read_text()), "lightning": _installed(_LIGHTNING)}
    for name in _installed(frameworks):
        file.write_text(json.dumps({**facts, "importing": name}))
        _describe(name, facts)
    file.write_text(json.dumps({**facts, "importing": None}))


def on_a_rank(framework: str) -> dict[str, Any] | None:
    """Returns what `main` would write, or None if the rank cannot tell without more imports."""
    installed = _installed(ADAPTERS)
    if not {TORCH, framework}.issuperset(installed):
        return None
    facts = {"frameworks": {}, "lightning": _installed(_LIGHTNING)}
    try:
        for name in installed:
            _describe(name, facts)
    except Exception:
        return None  # The survey will meet it too, and knows how to report it.
    return facts


def _describe(framework: str, facts: dict[str, Any]) -> None:
    facts["frameworks"][framework] = asdict(ADAPTERS[framework].describe())
    if framework == TORCH:
        facts.update(_ask_torch())


def _installed(modules: Iterable[str]) -> list[str]:
    return list(filter(_is_installed, modules))


def _is_installed(module: str) -> bool:
    spec = find_spec(module)
    return bool(spec and spec.origin)  # A mere directory of that name has no origin.


def _ask_torch() -> dict[str, Any]:
    """Returns what torch can do for every framework: reach GPUs, and launch ranks."""
    import torch

    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return {
        "torch_cuda": torch.version.cuda or "",
        "torchrun": _is_installed("torch.distributed.run"),
        "gpus": [torch.cuda.get_device_name(index) for index in gpus],
    }
