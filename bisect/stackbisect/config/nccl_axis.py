"""The NCCL axis: a prebuilt version, or a table that names a source."""

import re
from dataclasses import dataclass
from pathlib import Path

from stackbisect.config import axes
from stackbisect.config.cell import NcclSource
from stackbisect.config.toml_file import Section, Text, invalid

_GIT_URL = re.compile(r"((https?|ssh|git|file)://|\w[\w.-]*@[\w.-]+:)[\w.~%@:/+-]+", re.ASCII)
_REVISION = r"[A-Za-z0-9_][A-Za-z0-9_./+~^-]*"


@dataclass(frozen=True)
class NamedSource:
    """`written` is the location as the file has it, which is the same on every machine."""

    source: NcclSource
    written: str


class _SourceTable(Section):
    git: str | None = None
    revision: Text | None = None
    directory: str | None = None
    archive: str | None = None


def read_nccl(value: object, relative_to: Path) -> str | NamedSource | None:
    if not isinstance(value, dict):
        return axes.nccl_version(value)
    table = _SourceTable.model_validate(value)
    places = [place for place in (table.git, table.directory, table.archive) if place]
    if len(places) != 1 or bool(table.git) != bool(table.revision):
        raise invalid(
            "this table does not name one NCCL source",
            "Give `git` with `revision`, or `directory` alone, or `archive` alone.",
        )
    written = places[0]
    revision = table.revision and axes.matching(
        table.revision, _REVISION, "a git revision", '"v2.26.2-1"'
    )
    if table.git and _GIT_URL.fullmatch(written):
        return NamedSource(NcclSource(written, revision), written)
    path = _existing(written, relative_to, is_file=bool(table.archive))
    return NamedSource(NcclSource(str(path), revision or None), written)


def _existing(written: str, relative_to: Path, is_file: bool) -> Path:
    remedy = "Give a path on this machine. A relative one starts at the matrix file's directory."
    try:
        path = (relative_to / Path(written).expanduser()).resolve()
        found = written.isprintable() and (path.is_file() if is_file else path.is_dir())
    except (OSError, RuntimeError, ValueError) as error:
        raise invalid(f"{written!r} is not a usable path", remedy) from error
    if not found:
        raise invalid(f"{str(path)!r} is not a {'file' if is_file else 'directory'}", remedy)
    return path
