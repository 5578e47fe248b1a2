"""Orders differences by how likely each is to matter. Only the order rests on this: whatever is
blamed has been tried."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from stackbisect.runtimes.differences import Difference, Kind

_OF_THE_STACK = re.compile(
    r"torch|horovod|nccl|cuda|nvidia|cudnn|mpi(?!le)|gloo|ucx|numpy|lightning|driver|gpu"
    r"|controller|ibverbs|fabric|^python$|^gcc$",
    re.IGNORECASE,
)
_JIT = re.compile(r"ptxjit|nvvm|jitlink|compat|libcuda\.", re.IGNORECASE)
_STEERS_THE_STACK = re.compile(
    r"(NCCL|HOROVOD|CUDA|NVIDIA|TORCH|PYTORCH|GLOO|OMPI|PMI|PMIX|UCX|FI|OMP|MKL|LD)_|PYTHONPATH$"
)
# These differ between any two hosts or jobs.
_INCIDENTAL = re.compile(
    r"^(host)?name$|^(old)?pwd$|^home$|^user$|^logname$|^term$|^shlvl$|^ssh_|job_?id|uuid|^cores$"
    r"|^tzdata$|^certifi$|^ca-certificates$",
    re.IGNORECASE,
)
_ABSENT = (None, "missing")


@dataclass(frozen=True)
class Suspect:
    difference: Difference
    why: str = ""


def likeliest_first(differences: Iterable[Difference], clues: str = "") -> list[Suspect]:
    """`clues` is what the failure printed."""
    words = set(re.findall(r"[a-z0-9_]+", clues.lower().replace("-", "_")))
    scored = [(it, list(_grounds(it, words))) for it in differences]
    scored.sort(key=lambda pair: -sum(points for points, _ in pair[1]))
    return [Suspect(it, "; ".join(why for _, why in grounds if why)) for it, grounds in scored]


def _grounds(it: Difference, words: set[str]) -> Iterator[tuple[int, str]]:
    if _INCIDENTAL.search(it.name):
        yield -10, "differs as a matter of course"
        return
    if it.name.lower().replace("-", "_") in words and it.name != "python":
        yield 6, "named in the failure"
    if it.kind is Kind.LIBRARY and _JIT.search(it.name):
        yield 6, "the driver loads kernels with it"
    elif it.kind is Kind.VARIABLE:
        yield (4, "steers the stack") if _STEERS_THE_STACK.match(it.name) else (0, "")
    elif _OF_THE_STACK.search(it.name):
        yield 4, "part of the stack"
    if it.layer == "toolchain":  # Dozens of these follow one setting, and would bury the rest.
        yield -4, ""
    if it.kind in (Kind.SETTING, Kind.PYPI, Kind.LIBRARY):
        yield 1, ""
    if it.old in _ABSENT or it.new in _ABSENT:
        yield 3 if it.kind is Kind.LIBRARY else 1, "on one side only"
    elif it.kind is not Kind.VARIABLE:
        yield from _size_of_step(it.old or "", it.new or "")


def _size_of_step(old: str, new: str) -> Iterator[tuple[int, str]]:
    if not (old[:1].isdigit() and new[:1].isdigit()):
        return
    before, after = (re.findall(r"\d+", text) for text in (old, new))
    if before[:1] != after[:1]:
        yield 2, "another major version"
    elif before[:2] != after[:2]:
        yield 1, ""
