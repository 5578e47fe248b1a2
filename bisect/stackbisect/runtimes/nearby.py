"""Resolves packages near a lock: what can stay as it is there does."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from stackbisect.cache import cache_directory, content_key, write_atomically
from stackbisect.config import versions
from stackbisect.errors import UsageError
from stackbisect.runtimes import installers
from stackbisect.runtimes.installers import PipLimits
from stackbisect.runtimes.lock import CondaPackage, Lock, by_name, conda_name, package_name
from stackbisect.runtimes.resolve import Wanted, pip_target, usable_glibc
from stackbisect.runtimes.specs import conda_platform

Answer = TypeVar("Answer")
Target = tuple[str, str]
_LAYER = TypeAdapter(tuple[CondaPackage, ...])
_PINS = TypeAdapter(dict[str, tuple[str, ...]])


def resolve_near(wanted: Wanted, anchor: Lock, log: Path, before: datetime | None = None) -> Lock:
    """PyPI packages that must move, or are new, are taken from `before` then if that can be had:
    today's release of a dependency often breaks an old release of what needs it."""
    conda = {
        layer: layer_near(specs, anchor.conda.get(layer, ()), wanted.glibc, log)
        for layer, specs in wanted.conda.items()
    }
    if not wanted.pip:
        return Lock("conda", conda)
    target, then = pip_target(conda, wanted.glibc), pip_target(anchor.conda, wanted.glibc)
    if then[0] and versions.series(then[0]) != versions.series(target[0]):
        # A pin that has no wheel for this Python should move, and not be compiled.
        with suppress(UsageError):
            limits = PipLimits(preferred=anchor.pip, wheels_only=True)
            anchor = replace(anchor, pip=tuple(solve_pins(wanted.pip, target, limits, log)))
    return Lock("conda", conda, _pins_near(wanted.pip, anchor, target, before, log))


def layer_near(
    specs: Sequence[str], preferred: Sequence[CondaPackage], glibc: str, log: Path
) -> tuple[CondaPackage, ...]:
    def solve() -> tuple[CondaPackage, ...]:
        return installers.solve_conda({"": specs}, glibc, log, {"": preferred})[""]

    question = [specs, [it.sha256 for it in preferred], glibc, conda_platform()]
    solved = _remembered(question, _LAYER, solve)
    # The order is part of a layer's name in the cache.
    return tuple(preferred) if set(solved) == set(preferred) else solved


def solve_pins(
    specs: Sequence[str], target: Target, limits: PipLimits, log: Path
) -> dict[str, tuple[str, ...]]:
    return _remembered(
        [specs, target, repr(limits)],
        _PINS,
        lambda: installers.solve_pip(specs, *target, log, limits),
    )


def requirements(lock: Lock, specs: Sequence[str], log: Path) -> dict[str, set[str]]:
    """For each PyPI package of the lock, those that it needs, with the extras that `specs` name."""
    extras = [spec[: spec.index("]") + 1] for spec in specs if "]" in spec.partition(";")[0]]
    asked = [*lock.pip, *(spec for spec in extras if package_name(spec) in lock.pins)]
    needs: dict[str, set[str]] = {name: set() for name in lock.pins}
    target = pip_target(lock.conda, usable_glibc())
    for pin, needed_by in solve_pins(asked, target, PipLimits(), log).items():
        for name in needed_by:
            needs.setdefault(name, set()).add(package_name(pin))
    return needs


def with_all_they_need(names: Iterable[str], needs: Mapping[str, set[str]]) -> set[str]:
    found, waiting = set(), list(names)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += needs.get(name, ())
    return found


def pinning_pypi(wanted: Wanted, pin: str) -> Wanted:
    """With `pin` in place of whatever else is asked of that package."""
    others = [spec for spec in wanted.pip if package_name(spec) != package_name(pin)]
    return replace(wanted, pip=(*others, pin))


def pinning_conda(wanted: Wanted, pin: str, layers: Iterable[str]) -> Wanted:
    conda = dict(wanted.conda)
    for layer in conda.keys() & set(layers):
        conda[layer] = (*(it for it in conda[layer] if conda_name(it) != conda_name(pin)), pin)
    return replace(wanted, conda=conda)


def _pins_near(
    specs: Sequence[str], anchor: Lock, target: Target, before: datetime | None, log: Path
) -> tuple[str, ...]:
    exact = by_name(spec for spec in specs if "==" in spec)

    def holding(pins: Sequence[str], before: datetime | None) -> tuple[str, ...]:
        limits = PipLimits(pins, (), before, sorted({*by_name(pins), *exact}))
        return tuple(solve_pins(specs, target, limits, log))

    others = [pin for name, pin in anchor.pins.items() if name not in exact]
    for date in dict.fromkeys([before, None]):
        with suppress(UsageError):
            return holding(others, date)
        if date is None:
            break
        loose = solve_pins(specs, target, PipLimits(preferred=anchor.pip), log)
        with suppress(UsageError):
            return holding([pin for pin in loose if pin in anchor.pip], date)
    return tuple(solve_pins(specs, target, PipLimits(preferred=anchor.pip), log))


def _remembered(
    question: object, adapter: TypeAdapter[Answer], solve: Callable[[], Answer]
) -> Answer:
    """So that a search which is run again meets the same environments, and their builds."""
    entry = cache_directory("locks") / f"near-{content_key(question)}.json"
    with suppress(OSError, ValidationError):
        return adapter.validate_json(entry.read_bytes())
    answer = solve()
    write_atomically(entry, adapter.dump_json(answer).decode())
    return answer
