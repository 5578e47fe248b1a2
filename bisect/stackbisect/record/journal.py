"""The journal: append-only JSON lines, from which every report is made."""

import json
import re
import threading
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from stackbisect.cache import write_atomically
from stackbisect.errors import UsageError
from stackbisect.redaction import redact

Event = TypeVar("Event")
_READ_AT_ONCE = 1 << 20
_ADAPTERS: dict[type, TypeAdapter[Any]] = {}


class Journal:
    """An event is a frozen dataclass, and is written under its class name: `TrialRan` as
    `trial-ran`. Stored runs must keep opening, so a new field needs a default."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writing = threading.Lock()

    def start(self, event: object) -> None:
        """Begin anew. An earlier journal stays whole until this one has its first line."""
        if self._path.exists():
            write_atomically(self._path, _line(event))
        else:
            self.append(event)

    def append(self, event: object) -> None:
        line = _line(event)
        with self._writing, self._path.open("a", encoding="utf-8") as file:
            file.write(line)

    def read(self, kind: type[Event]) -> list[Event]:
        """The events of one kind, oldest first."""
        start = f'{{"event": "{_name(kind)}"'.encode()
        with self._path.open("rb", buffering=_READ_AT_ONCE) as file:
            # A line with no end was torn by a kill.
            return [
                self._parse(kind, line, number)
                for number, line in enumerate(file, 1)
                if line.startswith(start) and line.endswith(b"\n")
            ]

    def _parse(self, kind: type[Event], line: bytes, number: int) -> Event:
        try:
            event: Event = _adapter(kind).validate_json(line)
        except ValidationError as error:
            raise UsageError(
                f"Line {number} of {self._path} cannot be read: {error.errors()[0]['msg']}.",
                "Restore the file, or use the version of stackbisect that wrote it.",
            ) from error
        return event


def _line(event: object) -> str:
    fields = _cleaned(_adapter(type(event)).dump_python(event))
    time = datetime.now(UTC).isoformat(timespec="seconds")
    return json.dumps({"event": _name(type(event)), "time": time, **fields}) + "\n"


def _cleaned(value: Any) -> Any:
    """Without credentials, and without the stray bytes that a path or an argument may hold."""
    if isinstance(value, str | Path):
        return redact(str(value)).encode(errors="replace").decode()
    if isinstance(value, dict):
        return {_cleaned(key): _cleaned(item) for key, item in value.items()}
    if isinstance(value, list | tuple | frozenset):
        return [_cleaned(item) for item in value]
    return value


def _adapter(kind: type) -> TypeAdapter[Any]:
    if kind not in _ADAPTERS:
        _ADAPTERS[kind] = TypeAdapter(kind)
    return _ADAPTERS[kind]


def _name(kind: type) -> str:
    return re.sub(r"(?<=.)(?=[A-Z])", "-", kind.__name__).lower()
