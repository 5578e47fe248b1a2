"""The `[[probe]]` tables of a matrix file. Their paths start at the file."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, PlainValidator, ValidationInfo, model_validator

from stackbisect.config import axes
from stackbisect.config.toml_file import Section, invalid


def _directory(info: ValidationInfo) -> Path:
    assert info.context is not None
    return Path(info.context["path"]).resolve().parent


def _file(value: object, info: ValidationInfo) -> Path:
    name = axes.matching(value, r"[^\0]{1,1000}", "a path", '"probes/check.py"')
    file = _directory(info) / Path(name).expanduser()
    if not file.is_file():
        raise invalid(f"there is no file {file}", "A path starts at the matrix file's directory.")
    return file.resolve()


def _function(value: object, info: ValidationInfo) -> tuple[Path, str]:
    given = axes.matching(value, r".+:[A-Za-z_]\w*", "a file's function", '"probes.py:check"')
    file, _, function = given.rpartition(":")
    return _file(file, info), function


def _name(value: object) -> str:
    part = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,60}"
    return axes.matching(value, rf"{part}(/{part})?", "a probe's name", '"ours/checkpoint"')


class DeclaredProbe(Section):
    name: Annotated[str, PlainValidator(_name)]
    script: Annotated[Path | None, PlainValidator(_file)] = None
    function: Annotated[tuple[Path, str] | None, PlainValidator(_function)] = None
    pytest: Annotated[tuple[str, ...], PlainValidator(lambda it: axes.each(it, axes.text))] = ()
    in_checkout: bool = False
    ranks: int | None = Field(default=None, gt=0, strict=True)
    _directory: Path = Path()

    @property
    def directory(self) -> Path:
        return self._directory

    @model_validator(mode="after")
    def _have_one_kind(self, info: ValidationInfo) -> Self:
        if sum(map(bool, (self.script, self.function, self.pytest))) != 1:
            raise invalid(f"{self.name} is not of one kind", "Give it script, function or pytest.")
        if self.in_checkout and not self.pytest:
            raise invalid("in-checkout is for pytest", "Leave it out.")
        self._directory = _directory(info)
        return self
