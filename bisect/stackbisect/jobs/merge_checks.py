"""Refuses to merge runs that are not parts of one whole."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from stackbisect.errors import UsageError
from stackbisect.jobs.merge_parts import Part
from stackbisect.record.arguments import values_of

# These say where or when a machine found something, or what it calls it.
_MAY_DIFFER = frozenset(
    {"time", "matrix", "source", "warnings", "label", "path", "description", "today"}
)
_OF_ITS_CELLS = frozenset({"cells", "dropped"})
_SHAPE_A_CHECK = ("--run", "--hold")
_TEXT_FILES = (".py", ".sh", ".toml")
_ONE_COMMAND = "Run every shard with one command, and name the revision by its commit."


def check_belong_together(parts: Sequence[Part]) -> None:
    first = parts[0]
    for part in parts[1:]:
        if difference := next(_differences(first, part), None):
            raise UsageError(f"{first.path} and {part.path} {difference}.", _ONE_COMMAND)
    if first.taken is None and first.started.job != "matrix" and len(parts) > 1:
        raise UsageError(
            "These qualifications are not shards of one, so what they leave out is not known.",
            "Run them with --shard I/N.",
        )
    owners: dict[str, Part] = {}
    for part in parts:
        for claim in _claims(part):
            if (other := owners.setdefault(claim, part)) is not part:
                raise UsageError(
                    f"{other.path} and {part.path} are both runs of {claim}.",
                    "Name only one of them: a merge does not choose between results.",
                )


def cells_of(part: Part) -> tuple[str, ...]:
    return part.taken.own if part.taken else tuple(it["id"] for it in part.plans[0]["cells"])


def _claims(part: Part) -> list[str]:
    if part.taken:
        return [f"shard {part.taken.shard}"]
    return [f"the cell {name}" for name in cells_of(part)]


def _differences(one: Part, other: Part) -> Iterator[str]:
    """The most telling first."""
    if one.started.job != other.started.job:
        yield f"are runs of {one.started.job} and of {other.started.job}"
    divisions = [
        f"{it.taken.shard.count} shards" if it.taken else "no shards" for it in (one, other)
    ]
    if divisions[0] != divisions[1]:
        yield f"are of runs with {divisions[0]} and with {divisions[1]}"
    yield from _plan_differences(one, other)
    if one.taken and other.taken and one.taken.cells != other.taken.cells:
        yield "are of different matrices, or were given different --cell"
    for flag in _SHAPE_A_CHECK:
        if values_of(one.started.arguments, flag) != values_of(other.started.arguments, flag):
            yield f"were given different {flag}"
    for name, digest in one.started.inputs.items():
        if Path(name).suffix in _TEXT_FILES and other.started.inputs.get(name, digest) != digest:
            yield f"had different contents in {name}"


def _plan_differences(one: Part, other: Part) -> Iterator[str]:
    if len(one.plans) != len(other.plans):
        yield "have different plans"
    for left, right in zip(one.plans, other.plans, strict=False):
        for name in left:
            if name in _MAY_DIFFER or (name in _OF_ITS_CELLS and not one.taken):
                continue
            if _essence(left[name]) != _essence(right.get(name)):
                yield _said(name, left[name], right.get(name))


def _said(name: str, left: Any, right: Any) -> str:
    if name in _OF_ITS_CELLS:
        return "are of different matrices, or have different cells or probes"
    one, other = (it.get("commit") if isinstance(it, dict) else it for it in (left, right))
    if isinstance(one, str) and isinstance(other, str) and one != other:
        return f"differ in their {name}: {one[:12]} and {other[:12]}"
    return f"differ in their {name}"


def _essence(value: Any) -> Any:
    if isinstance(value, dict):
        # A cell's axes may name a local path, and its ID stands for them.
        left_out = _MAY_DIFFER | {"axes"}
        return {name: _essence(it) for name, it in value.items() if name not in left_out}
    return [_essence(it) for it in value] if isinstance(value, list) else value
