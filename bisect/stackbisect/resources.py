"""Finds the templates and matrices that come with stackbisect."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent


def shipped(relative: str) -> Path:
    """A path such as `matrices/default.toml`: in the wheel, or at the top of a source checkout."""
    in_wheel = _PACKAGE / "shipped"
    return (in_wheel if in_wheel.is_dir() else _PACKAGE.parent.parent) / relative
