"""Reads the date and the build in the version of a nightly, which is a dated pre-release.

Examples are 2.6.0.dev20241112+cu124, 2.9.0a20250801 and 2.2.0.dev0+git20241112.3f1c2ab.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

_PRE_RELEASE = re.compile(r"[^+]*\d\.?(a|b|rc|dev)\d")
_STAMP = re.compile(r"(?<!\d)20\d\d[01]\d[0-3]\d\d{0,6}(?!\d)")
_COMMIT = re.compile(r"(?:git|g)?([0-9a-f]{7,40})")
_TYPED = re.compile(
    r"(?:(?P<base>\d[\d.]*?)\.?dev|\.?dev|nightly-?)?"
    r"(?P<day>20\d\d-\d\d-\d\d|20\d{6})(?:\+(?P<build>[\w.]+))?"
)


def stamp_of(version: str) -> str:
    """Returns a nightly's date and time as 14 digits, and "" for any other version."""
    found = _STAMP.search(version) if _PRE_RELEASE.match(version) else None
    return found[0].ljust(14, "0") if found and _day(found[0][:8]) else ""


def day_of(version: str) -> date | None:
    return _day(stamp_of(version)[:8])


def build_of(version: str) -> str:
    """Returns the local label, such as cu124, without the parts that are a commit or a date."""
    parts = version.partition("+")[2].split(".")
    return ".".join(it for it in parts if not (_COMMIT.fullmatch(it) or _STAMP.search(it)))


def commit_of(version: str) -> str | None:
    """Returns the commit in the local label, as of 3.1.0+cf34004b8a or 0.7.dev12+g1a2b3c4."""
    parts = (it for it in version.partition("+")[2].split(".") if not _STAMP.search(it))
    return next((found[1] for found in map(_COMMIT.fullmatch, parts) if found), None)


@dataclass(frozen=True)
class TypedNightly:
    """A nightly as a user names it: by its day, and perhaps its base version and its build."""

    day: date
    base: str = ""
    build: str = ""

    @staticmethod
    def of(text: str) -> "TypedNightly | None":
        """Reads 20241112, 2024-11-12+cu124, dev20241112 or a whole version."""
        if found := _TYPED.fullmatch(text):
            day = _day(found["day"])
            return TypedNightly(day, found["base"] or "", found["build"] or "") if day else None
        day = day_of(text)
        return TypedNightly(day, re.split(r"\.?[a-z]", text)[0], build_of(text)) if day else None

    def names(self, version: str) -> bool:
        """Returns whether the version has this day and base, whatever its build."""
        own = TypedNightly.of(version)
        return bool(
            own and stamp_of(version) and own.day == self.day and self.base in ("", own.base)
        )


def _day(text: str) -> date | None:
    with suppress(ValueError):
        return date.fromisoformat(text)
    return None
