"""The `when` of a project file: which cells an entry applies to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from pydantic import PlainSerializer, PlainValidator, ValidationInfo

from stackbisect.config.cell import BaseKind, Cell, Controller
from stackbisect.config.spelling import as_specifier
from stackbisect.config.toml_file import ANY_CASE, Section, invalid


def _requirement(value: object, info: ValidationInfo) -> bool | SpecifierSet:
    if isinstance(value, bool):
        return value
    try:
        return SpecifierSet(as_specifier(info.field_name or "", str(value)))
    except InvalidSpecifier:
        remedy = 'Write true, false, or a range such as ">=2.1" or "==1.10.*".'
        raise invalid(f"{value!r} is not a version range", remedy) from None


Requirement = Annotated[bool | SpecifierSet, PlainValidator(_requirement), PlainSerializer(str)]
"""A version range, or whether the cell has that part at all."""


@dataclass(frozen=True)
class Facts:
    """`toolchain` is None until the environment exists."""

    versions: Mapping[str, str]
    controller: Controller
    toolchain: str | None = None
    quick: bool = False


def planned_facts(cell: Cell) -> Facts:
    versions = {"python": cell.python, "torch": cell.torch, "cuda": cell.cuda}
    versions["gcc"] = cell.gcc if cell.python and cell.base.kind is not BaseKind.OWN else None
    return Facts({name: value for name, value in versions.items() if value}, cell.controller)


class Condition(Section):
    python: Requirement | None = None
    torch: Requirement | None = None
    cuda: Requirement | None = None
    gcc: Requirement | None = None
    controller: Annotated[Controller | None, ANY_CASE] = None
    toolchain: Annotated[Literal["conda-forge", "system"] | None, ANY_CASE] = None
    quick: bool | None = None

    def holds(self, facts: Facts) -> bool:
        wanted = {"python": self.python, "torch": self.torch, "cuda": self.cuda}
        return (
            all(_meets(facts.versions.get(name), need) for name, need in wanted.items())
            # An image's or a host's own compiler may be any.
            and ("gcc" not in facts.versions or _meets(facts.versions["gcc"], self.gcc))
            and self.controller in (None, facts.controller)
            and self.toolchain in (None, facts.toolchain)
            and self.quick in (None, facts.quick)
        )


def _meets(version: str | None, need: bool | SpecifierSet | None) -> bool:
    if need is None:
        return True
    if isinstance(need, bool):
        return need == (version is not None)
    return version is not None and need.contains(version, prereleases=True)
