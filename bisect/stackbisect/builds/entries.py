"""A build's entry in the cache: its files, and the record of how they were made."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from stackbisect.cache import discard
from stackbisect.errors import InfraError
from stackbisect.record.events import AppliedFixup

OUTPUT = "output"
_COMMANDS = "commands.json"
_FIXUPS = TypeAdapter(tuple[AppliedFixup, ...])


@dataclass(frozen=True)
class Made:
    """`libraries` are directories that a build from another machine cannot find by itself."""

    fixups: tuple[AppliedFixup, ...]
    commands: tuple[str, ...]
    libraries: tuple[str, ...] = ()


def write_made(entry: Path, made: Made) -> None:
    (entry / "fixups.json").write_bytes(_FIXUPS.dump_json(made.fixups))
    (entry / _COMMANDS).write_text(json.dumps(made.commands))
    if made.libraries:
        (entry / "libraries.json").write_text(json.dumps(made.libraries))


def read_made(entry: Path) -> Made:
    """An entry from before listings were kept may be damaged without the cache knowing."""
    try:
        return _read_made(entry)
    except (FileNotFoundError, ValueError, TypeError) as error:
        discard(entry)
        cause = f"The record of the cached build {entry} is damaged."
        raise InfraError(cause, "It is built again when it is next needed.") from error


def _read_made(entry: Path) -> Made:
    libraries = []
    with suppress(FileNotFoundError):
        libraries = json.loads((entry / "libraries.json").read_text())
    fixups = _FIXUPS.validate_json((entry / "fixups.json").read_bytes())
    return Made(fixups, tuple(json.loads((entry / _COMMANDS).read_text())), tuple(libraries))
