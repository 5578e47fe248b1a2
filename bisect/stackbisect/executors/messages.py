"""Dataclasses as private JSON files, which a job's agent or a resumed run reads."""

import json
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

Message = TypeVar("Message")


def write(file: Path, message: object) -> None:
    """Writes a dataclass as JSON, atomically. Only the owner may read it, as it may hold secrets.

    The text comes from `json`, since pydantic's own writer refuses the lone surrogates that stand
    for bytes outside UTF-8. Pydantic's warnings are off because they quote values.
    """
    fields = _adapter(type(message)).dump_python(message, warnings=False)
    # JSON has no infinite number, so such a timeout becomes the string "Infinity".
    fields = json.loads(json.dumps(fields, default=os.fspath), parse_constant=str)
    partial = file.with_name(f"{file.name}.partial")
    partial.touch(mode=0o600)
    partial.write_text(json.dumps(fields), encoding="ascii")
    partial.replace(file)


def read(file: Path, kind: type[Message]) -> Message | None:
    """Returns the dataclass in a file, or None if the file is missing or holds anything else."""
    try:
        # Listing the directory makes NFS look again for a name that it has cached as missing.
        if file.name not in os.listdir(file.parent):  # noqa: PTH208
            return None
        message: Message = _adapter(kind).validate_python(json.loads(file.read_bytes()))
    except (OSError, ValueError):
        return None
    return message


_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)
