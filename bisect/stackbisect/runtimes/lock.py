"""The lock: enough to make a cell's environment again."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pydantic import TypeAdapter


@dataclass(frozen=True)
class CondaPackage:
    """`path` is relative to the channel, so a lock names no mirror and holds no credentials."""

    name: str
    version: str
    build: str
    path: str
    sha256: str


@dataclass(frozen=True)
class Lock:
    """`conda` has a list for each layer: `toolchain`, `python` and `nccl`, where present.

    `asked` holds the values of the cell that it was made for.
    """

    runtime: str
    conda: Mapping[str, tuple[CondaPackage, ...]] = field(default_factory=dict)
    pip: tuple[str, ...] = ()
    apt: tuple[str, ...] = ()
    base_image: str | None = None
    base_digest: str | None = None
    image: str | None = None
    image_digest: str | None = None
    nccl_commit: str | None = None
    asked: Mapping[str, str] = field(default_factory=dict)


LOCK = TypeAdapter(Lock)
