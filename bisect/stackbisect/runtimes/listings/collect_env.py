"""Reads the output of `python -m torch.utils.collect_env`, which bug reports ask for.

It lists only the packages whose names match a few patterns, so it is always partial.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from packaging.utils import canonicalize_name

from stackbisect.runtimes.listings import conda
from stackbisect.runtimes.listings.listing import Listing, PipEntry, same_version
from stackbisect.runtimes.listings.pip import NAME
from stackbisect.runtimes.listings.saved import Text, quoted
from stackbisect.runtimes.packages.differences import Kind

IS_COLLECT_ENV = re.compile(r"\\?\[(?:pip3?|conda)\\?\] |.*\bPyTorch version *: ")
_FIELD = re.compile(r"(?:.*\b(?=PyTorch version))?([A-Za-z][\w /]*?) *:(?: +(.*))?")
_PACKAGE = re.compile(r"\[(pip3?|conda|uv)\] +(.*)")
_PIN = re.compile(rf"({NAME})(?:===?| +\(?)(\d[^\s)]*).*")
_NOTHING = re.compile(r"Could not collect|No relevant packages|N/A$|Probably one of")
_FACTS = {
    "Is debug build": (Kind.SETTING, "debug build of torch"),
    "CUDA used to build PyTorch": (Kind.SETTING, "torch's cuda"),
    "ROCM used to build PyTorch": (Kind.SETTING, "torch's rocm"),
    "OS": (Kind.HOST, "system"),
    "GCC version": (Kind.HOST, "gcc"),
    "Clang version": (Kind.HOST, "clang"),
    "CMake version": (Kind.HOST, "cmake"),
    "Libc version": (Kind.HOST, "libc"),
    "Python platform": (Kind.HOST, "platform"),
    "Is CUDA available": (Kind.HOST, "cuda is available"),
    "CUDA runtime version": (Kind.HOST, "cuda toolkit"),
    "CUDA_MODULE_LOADING set to": (Kind.VARIABLE, "CUDA_MODULE_LOADING"),
    "Nvidia driver version": (Kind.HOST, "driver"),
    "HIP runtime version": (Kind.HOST, "hip"),
    "MIOpen runtime version": (Kind.LIBRARY, "miopen"),
    "Caching allocator config": (Kind.SETTING, "cuda allocator"),
    "cuDNN version": (Kind.LIBRARY, "cudnn"),
    "Model name": (Kind.HOST, "cpu"),
}
_OTHER_FIELDS = (
    *("PyTorch version", "Python version", "GPU models and configuration", r"GPU \d+", "CPU"),
    *("Is XNNPACK available", "Is XPU available", "XPU used to build PyTorch", "Stepping"),
    *("CPU family", "Versions of relevant libraries"),
)
# Outside a fence, Markdown joins the lines. An issue's bot adds its "cc" to the last.
_NEXT_LINE = re.compile(
    rf" (?=(?:{'|'.join([*_FACTS, *_OTHER_FIELDS])}) *:|\[(?:pip3?|conda|uv)\] |cc @)"
)
_ONCE_SPELT = {"Yes": "True", "No": "False"}


def read_collect_env(text: Text) -> Listing:
    fields: dict[str, str] = {}
    pip, of_conda = {}, []
    lines = [*_lines(text)]
    for number, line in lines:
        if found := _FIELD.fullmatch(line):
            if found[1] == "PyTorch version" and found[1] in fields:
                cause = "a second report of collect_env begins"
                raise text.error(number, cause, "Save each in a file of its own.")
            fields.setdefault(found[1], found[2] or "")
        elif (found := _PACKAGE.fullmatch(line)) and not _NOTHING.match(found[2]):
            if found[1] == "conda" and (row := conda.row_entry(found[2])):
                of_conda.append(row)
            elif found[1] != "conda" and (pin := _PIN.fullmatch(found[2])):
                pip[str(canonicalize_name(pin[1]))] = PipEntry(canonicalize_name(pin[1]), pin[2])
            # Its grep lets conda's head through, and what an interrupted pip has left.
            elif not found[2].startswith(("#", "-", "~")):
                raise text.error(number, f"{quoted(line)} is no package with its version")
    known = {name: it for name, it in fields.items() if it and not _NOTHING.match(it)}
    listing = conda.listing_of(text.name, "the output of collect_env", of_conda)
    pip = {**listing.pip, **pip}
    if imported := re.match(r"(\d[^\s+]*)\S*", known.get("PyTorch version", "")):
        listed = (pip["torch"].version or "") if "torch" in pip else ""
        if not same_version(listed.partition("+")[0], imported[1]):  # pip may be another Python's.
            pip["torch"] = PipEntry("torch", imported[0])
    python = re.match(r"\d\.\d+(\.\d+)?", known.get("Python version", ""))
    facts = {_FACTS[name]: _ONCE_SPELT.get(it, it) for name, it in known.items() if name in _FACTS}
    facts |= _hardware("\n".join(line for _, line in lines))
    return replace(
        listing, pip=pip, python=python and python[0], partial=True, resolved=False, facts=facts
    )


def _lines(text: Text) -> Iterator[tuple[int, str]]:
    """Yields the lines as they were printed, each after the number of the file's line."""
    for number, escaped in text.numbered():
        line = re.sub(r"\\(?=[\[\]_*])", "", escaped)  # As Markdown escapes them.
        yield from ((number, it.strip()) for it in _NEXT_LINE.split(line))


def _hardware(text: str) -> dict[tuple[Kind, str], str]:
    """Returns the facts that take several lines."""
    gpus = [it.strip() for it in re.findall(r"\bGPU \d+: ([^\n(]+)", text)]
    cudnn = sorted(set(re.findall(r"libcudnn\.so\.([\d.]+)", text)))
    facts = {
        (Kind.HOST, "gpus"): ", ".join(f"{gpus.count(it)} x {it}" for it in dict.fromkeys(gpus)),
        (Kind.LIBRARY, "cudnn"): ", ".join(cudnn),
    }
    return {key: value for key, value in facts.items() if value}
