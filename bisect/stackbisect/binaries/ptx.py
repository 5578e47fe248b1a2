"""Finds the kernels that a PTX text defines."""

import re

from stackbisect.binaries.region import BinaryError

_ENTRY = re.compile(rb"\.entry\s+([\w$%]+)")
_TARGET = re.compile(rb"\.target\s+(?:sm|compute)_\d")
_LONGEST_LEAD = 1024  # Looking back without a limit is quadratic in a text with no line ends.


def kernel_symbols(text: bytes) -> set[str]:
    if not _TARGET.search(text):
        raise BinaryError("a PTX entry is damaged or obfuscated")
    return {match[1].decode() for match in _ENTRY.finditer(text) if _defines(text, match.start())}


def _defines(text: bytes, position: int) -> bool:
    before = text[max(position - _LONGEST_LEAD, 0) : position].rpartition(b"\n")[2]
    return set(before.split()) <= {b".visible", b".weak"}
