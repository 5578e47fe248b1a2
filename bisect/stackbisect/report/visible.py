"""Spells out the characters that could hide or reorder a page's text."""

import re

_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# Controls, direction marks, and the stand-ins for bytes that were not UTF-8.
_UNSEEN = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff"
    r"\ud800-\udfff]"
)


def without_colours(text: str) -> str:
    return _COLOURS.sub("", text)


def visible(text: str) -> str:
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], without_colours(text))
