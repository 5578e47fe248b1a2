"""Message sizes, as people write them."""

import re

_UNITS = {"GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10, "B": 1}
_LARGEST = 16 << 30


def read_size(text: str) -> int:
    """As in nccl-tests, K, M and G are powers of 1024."""
    found = re.fullmatch(r"([0-9]{1,12})(?:([KMG])(?:i?B)?|B)?", text.strip(), re.IGNORECASE)
    size = int(found[1]) * _UNITS[f"{found[2].upper()}iB" if found[2] else "B"] if found else 0
    if not 0 < size <= _LARGEST:
        raise ValueError(f"{text!r} is not a size from 1B to {write_size(_LARGEST)}, such as 4MiB")
    return size


def write_size(size: int) -> str:
    unit = next(name for name, unit in _UNITS.items() if (size % unit == 0 and size) or unit == 1)
    return f"{size // _UNITS[unit]}{unit}"
