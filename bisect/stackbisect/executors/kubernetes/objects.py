"""Kubernetes objects as JSON, in which nearly every field may be absent."""

from typing import Any

Json = dict[str, Any]


def field(value: Any, *keys: str) -> Any:
    """Returns the value under these keys, or None if any of them is missing."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def items(value: Any, *keys: str) -> list[Any]:
    """Returns the list under these keys, which is empty if it is missing."""
    return field(value, *keys) or []


def condition(of: Json, kind: str) -> Json:
    """Returns an object's condition of this type, which is empty if it has none."""
    return next((it for it in items(of, "status", "conditions") if it["type"] == kind), {})
