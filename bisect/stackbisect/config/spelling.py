"""Versions as people and other tools write them: v2.1.0, cu113, py310, GCC-11, R535."""

import re

LABELS = {
    "cuda": ("cuda", "cu"),
    "torch": ("pytorch", "torch"),
    "python": ("python", "py", "cp"),
    "gcc": ("gcc",),
    "nccl": ("nccl",),
    "driver": ("driver", "r"),
}
_WITHOUT_DOT = {
    "cuda": r"cu(?:da)?(1[0-9]|[89])([0-9])",  # But cu12 is every CUDA 12, as in pip's names.
    "python": r"(?:python|py|cp)(3)([0-9]{1,2})",
}


def plain_version(axis: str, written: str) -> str:
    """In lower case, and without a label of this axis or a `v`. It checks nothing."""
    text = written.strip().lower()
    if axis in _WITHOUT_DOT and (short := re.fullmatch(_WITHOUT_DOT[axis], text)):
        return ".".join(short.groups())
    labels = "|".join(LABELS.get(axis, ()))
    text = re.sub(rf"^(({labels})[ _-]?)?v?(?=[0-9])" if labels else r"^v(?=[0-9])", "", text)
    # NCCL's tags end with the number of the package's build, as in v2.26.2-1.
    return re.sub(r"(?<=[0-9])-[0-9]$", "", text) if axis == "nccl" else text


def as_specifier(axis: str, written: str) -> str:
    """A range as pip writes it. A version with no operator is a prefix."""
    text = plain_version(axis, written)
    if re.fullmatch(r"[0-9.]+(\+\w+)?", text):
        return f"=={text}" if "+" in text else f"=={text}.*"
    return re.sub(r"(?<=[<>=])[^<>=,]+", lambda it: plain_version(axis, it[0]), text)
