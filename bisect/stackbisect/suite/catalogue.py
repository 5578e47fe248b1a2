"""Lists every check, selects checks by name, family or glob, and finds a selection's gaps."""

from __future__ import annotations

from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Iterator, Mapping, Sequence

from .adapters.base import not_installed
from .adapters.table import ADAPTERS
from .checks.launchers import launcher_check, lightning_check
from .checks.speed import figure_check, speed_check
from .facts import TORCH
from .launch.launchers import LAUNCHERS
from .outcome import LACKING
from .plan import Check
from .topology import COLLECTIVES

DEFAULT, EDGE = "correctness", "edge"
# The default checks without the `torch` family, which no revision of a framework above it changes.
CORE = f"{DEFAULT}/core"
# A check of one framework is listed in its adapter, and one that spans frameworks here.
_ALL = [
    *(check for adapter in ADAPTERS.values() for check in adapter.training_checks()),
    *(check for adapter in ADAPTERS.values() for check in adapter.checks()),
    *map(launcher_check, LAUNCHERS),
    lightning_check(),
    *map(speed_check, COLLECTIVES),
]
CHECKS = {check.name: check for check in _ALL}
FAMILIES = [DEFAULT, *dict.fromkeys(name.partition("/")[0] for name in CHECKS if "/" in name)]


def matches(pattern: str, name: str) -> bool:
    """Returns whether the pattern is the check's name, its family, or a glob that matches it."""
    is_edge = name in CHECKS and CHECKS[name].is_edge
    if pattern in (DEFAULT, CORE):
        left_out = ("speed/", "node/", *[f"{TORCH}/"] * (pattern == CORE))
        return name in CHECKS and not is_edge and not name.startswith(left_out)
    if is_edge and pattern.rstrip("/*") == EDGE:  # Not all of them have it in their names.
        return True
    return fnmatchcase(name, pattern) or name.startswith(f"{pattern.rstrip('/')}/")


def select(patterns: Sequence[str]) -> list[Check]:
    """Returns the checks that the patterns match, each once, in the order asked for.

    Raises ValueError for a pattern that matches nothing.
    """
    chosen = {}
    for pattern in patterns:
        found = [check for name, check in CHECKS.items() if matches(pattern, name)]
        if not found and pattern.startswith("speed/") and pattern.count("/") > 1:
            found = [figure_check(pattern)]
        if not found:
            nearest = get_close_matches(pattern, [*FAMILIES, CORE, *CHECKS], n=1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else "--list names them."
            raise ValueError(f"There is no probe {pattern!r}. {hint}")
        chosen.update({check.name: check for check in found})
    return list(chosen.values())


NOT_INSTALLED = tuple(not_installed(it.title) for it in ADAPTERS.values())
_NO_FRAMEWORK = tuple(it for it in NOT_INSTALLED if it != not_installed(TORCH))


def gaps(
    asked: Sequence[str], ran: Sequence[str], not_run: Mapping[str, tuple[str, str]]
) -> Iterator[str]:
    """Yields a sentence for each reason that left checks without a result.

    `not_run` has each check's obstacle and reason. A stack may do without a feature, or without any
    framework but torch. That leaves a gap only where no check of an `asked` pattern ran.
    """
    unanswered = [it for it in asked if not any(matches(it, name) for name in ran)]
    missed: dict[str, list[str]] = {}
    for name, (obstacle, reason) in not_run.items():
        is_lacking = obstacle == LACKING or reason.endswith(_NO_FRAMEWORK)
        if not is_lacking or any(matches(it, name) for it in unanswered):
            missed.setdefault(reason.rstrip("."), []).append(name)
    for reason, names in missed.items():
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        yield f"There is no result of {', '.join(names[:3])}{more}: {reason}."
