"""Turns a kernel's mangled symbol into the name that its author wrote."""

import re

# Separable compilation makes a file-local kernel unique: __nv_static_<n>_<n characters>_<symbol>.
_FILE_LOCAL = re.compile(r"__nv_static_(\d{1,4})_")
# _Z, a nested name's N, std's St, then length-prefixed parts: L marks internal linkage.
_START = re.compile(r"_Z(N?)(?:St)?")
_PART = re.compile(r"L?([1-9]\d{0,3})")


def base_name(symbol: str) -> str:
    """Without namespaces, template arguments or parameters; the symbol itself if in doubt.

    A kernel cannot be a member of a class, so only namespaces can come before its name.
    """
    if local := _FILE_LOCAL.match(symbol):
        symbol = symbol[local.end() + int(local[1]) + 1 :] or symbol
    name = symbol
    if start := _START.match(symbol):
        position = start.end()
        while part := _PART.match(symbol, position):
            position = part.end() + int(part[1])
            name = symbol[part.end() : position] if position <= len(symbol) else symbol
            if not start[1]:
                break
    return printable(name)


def printable(text: str) -> str:
    """Names come from the file, and may hold control characters."""
    return text if text.isprintable() else ascii(text)[1:-1]
