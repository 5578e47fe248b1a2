"""The lock: enough to make a cell's environment again."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from packaging.utils import canonicalize_name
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

    @property
    def pins(self) -> dict[str, str]:
        """Each line of `pip`, by the name of its package."""
        return by_name(self.pip)

    def altered(self, **changes: Any) -> "Lock":
        """A lock of another environment, so without the image and the cell of this one."""
        return replace(self, image=None, image_digest=None, asked={}, **changes)


def package_name(spec: str) -> str:
    """Of a pip requirement, as PyPI spells it."""
    return canonicalize_name(re.split(r"[^\w.-]", spec, maxsplit=1)[0])


def conda_name(spec: str) -> str:
    return re.split(r"[^\w.-]", spec, maxsplit=1)[0].lower()


def by_name(pins: Iterable[str]) -> dict[str, str]:
    return {package_name(pin): pin for pin in pins}


LOCK = TypeAdapter(Lock)
