"""Reads a TOML file into a pydantic model, with errors that name the file, key and remedy."""

import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from stackbisect.errors import UsageError, suggest
from stackbisect.redaction import remember_secrets


class TypedNumber(str):
    """A TOML float as it was typed: `3.10` is not `3.1`."""


def _number_as_text(value: object) -> object:
    return str(value) if isinstance(value, int) and not isinstance(value, bool) else value


Text = Annotated[str, BeforeValidator(_number_as_text)]
"""A string that may have been written without quotes, as versions often are."""


def invalid(cause: str, remedy: str) -> PydanticCustomError:
    """For validators to raise; the file and the key are added for them."""
    return PydanticCustomError("invalid", "{cause}", {"cause": cause, "remedy": remedy})


class Section(BaseModel):
    """A table of a file. Keys are written with hyphens, and an unknown one is an error."""

    model_config = ConfigDict(frozen=True, alias_generator=lambda name: name.replace("_", "-"))

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, table: Any) -> Any:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in table if isinstance(table, dict) else ():
            if key not in known:
                raise invalid(f"unknown key {key!r}", suggest(key, known))
        return table


Model = TypeVar("Model", bound=BaseModel)


def read_toml(path: Path, model: type[Model]) -> Model:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"), parse_float=TypedNumber)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.", "Check the path.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f"{path} is not valid TOML: {error}.",
            'Correct that line. Text, and a version such as "1.10.2", needs quotes.',
        ) from error
    except (ValueError, RecursionError) as error:
        cause = f"{path} has a number that is too long, or a value nested too deep."
        raise UsageError(cause, "Correct that value.") from error
    remember_secrets(document)
    try:
        return model.model_validate(document, context={"path": path})
    except ValidationError as error:
        raise _explain(path, error.errors()[0]) from error


def _explain(path: Path, problem: ErrorDetails) -> UsageError:
    key = _key(problem["loc"])
    where = f"{path}: {key}" if key else str(path)
    context = problem.get("ctx", {})
    if problem["type"] == "invalid":
        return UsageError(f"{where}: {context['cause']}.", context["remedy"])
    if problem["type"] == "missing":
        return UsageError(f"{where} is missing.", "Add it.")
    cause = f"{where}: {problem['input']!r} is not valid."
    if problem["type"] in ("enum", "literal_error"):
        choices = re.findall(r"'([^']*)'", context["expected"])
        return UsageError(cause, suggest(str(problem["input"]), choices))
    wanted = _TOML_TYPES.get(problem["type"])
    if problem["type"] == "tuple_type" and isinstance(problem["input"], dict):
        wanted = f"it as [[{key}]], with two brackets"
    return UsageError(cause, f"Write {wanted}." if wanted else f"{problem['msg']}.")


_TOML_TYPES = {
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "dict_type": "a table",
    "list_type": "a list in brackets",
    "model_type": "a table",
    "string_type": "text in quotes",
    "tuple_type": "a list in brackets",
}


def _key(location: Sequence[int | str]) -> str:
    parts = [f"[{part}]" if isinstance(part, int) else f".{part}" for part in location]
    return "".join(part for part in parts if part != ".[key]").lstrip(".")
