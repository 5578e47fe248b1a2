"""A set of versions in a selector: a prefix such as "12", or a range such as ">=2.1,<2.5"."""

from dataclasses import dataclass
from functools import cache

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from stackbisect.config import axes
from stackbisect.config.spelling import as_specifier
from stackbisect.config.toml_file import invalid


@dataclass(frozen=True)
class VersionRange:
    """`specifier` is None for the cells that leave the axis unset."""

    specifier: str | None

    def holds(self, version: str | None) -> bool:
        if self.specifier is None or version is None:
            return self.specifier is None and version is None
        return _holds(self.specifier, version)


def read_range(value: object, axis: str = "") -> VersionRange:
    if axes.word(value) in ("none", "cpu", "any"):
        return VersionRange(None)
    given = as_specifier(axis, axes.text(value))
    try:
        if SpecifierSet(given):
            return VersionRange(given)
    except InvalidSpecifier:
        pass
    raise invalid(f"{value!r} is not a version", 'Write it like "12", "12.4" or ">=2.1,<2.5".')


@cache
def _holds(specifier: str, version: str) -> bool:
    try:
        return SpecifierSet(specifier).contains(Version(version), prereleases=True)
    except InvalidVersion:
        return False
