"""Lists what differs between two environments, and ranks it by how likely it is to matter.

The ranking is a guess. It decides the order of trials and never the answer.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cache

from stackbisect.config.cell import Cell, NcclSource
from stackbisect.runtimes.packages.lock import (
    CONDA_CPU,
    CONDA_TORCH,
    CondaPackage,
    Lock,
    conda_name,
)
from stackbisect.suite.credentials import MASK
from stackbisect.suite.masking import shown
from stackbisect.system.redaction import redact
from stackbisect.system.resources import shipped

BASE = "base image"
NCCL_SOURCE = "nccl source"
REST = "the rest of the image"
REST_OF_ENVIRONMENT = "the rest of the environment"


class Kind(StrEnum):
    SETTING = "setting"
    PYPI = "pypi"
    CONDA = "conda"
    APT = "apt"
    VARIABLE = "variable"
    LIBRARY = "library"
    HOST = "host"
    HARDWARE = "hardware"


# The sections of the suite's description of a stack.
SECTIONS = {
    "host": Kind.HOST,
    "hardware": Kind.HARDWARE,
    "packages": Kind.PYPI,
    "libraries": Kind.LIBRARY,
    "variables": Kind.VARIABLE,
}


@dataclass(frozen=True)
class Difference:
    """One package, setting or variable that differs between two environments.

    `old` or `new` is None where it is absent. `layer` is set for a conda package.
    """

    kind: Kind
    name: str
    old: str | None
    new: str | None
    layer: str = ""

    @property
    def title(self) -> str:
        plain = self.layer in ("", "python", self.name)
        return self.name if plain else f"{self.name} ({self.layer})"

    @property
    def is_the_rest(self) -> bool:
        """Whether it stands for all that cannot be moved one by one."""
        return self.name in (REST, REST_OF_ENVIRONMENT)

    def __str__(self) -> str:
        if self.is_the_rest:
            return self.name
        start = f"{self.title}=" if self.kind is Kind.VARIABLE else f"{self.title} "
        if self.old is None:
            return f"{start}{self.new} added"
        return f"{start}{self.old} " + ("removed" if self.new is None else f"to {self.new}")


@dataclass(frozen=True)
class EnvironmentSpec:
    """Describes an environment that can be made.

    `cell` is without the project's packages. With no `lock`, the runtime chooses the packages.
    `unset` are variables that its tasks must not have.
    """

    cell: Cell
    lock: Lock | None = None
    unset: tuple[str, ...] = ()


def differences(old: EnvironmentSpec, new: EnvironmentSpec) -> list[Difference]:
    """Returns every setting, package and variable that differs between the two."""
    first, second = (spec.lock or Lock("") for spec in (old, new))
    layers = dict.fromkeys([*first.conda, *second.conda])
    pypi = _versions(first.pins), _versions(second.pins)
    conda = [it for layer in layers for it in _conda(layer, first, second)]
    # torch is one difference, wherever each side has it from.
    builds = [conda_torch_of(spec) for spec in (old, new)]
    if any(builds):
        conda = [it for it in conda if it.name != CONDA_TORCH]
        rebuilt = len({it and it.version for it in builds}) == 1
        for side, build in zip(pypi, builds, strict=True):
            if build:
                side["torch"] = f"{build.version}{CONDA_CPU} {build.build * rebuilt}".strip()
    return [
        *between(Kind.SETTING, _settings(old.cell, first), _settings(new.cell, second)),
        *between(Kind.PYPI, *pypi),
        *conda,
        *between(Kind.APT, apt_versions(first), apt_versions(second)),
        *between(Kind.VARIABLE, old.cell.env, new.cell.env),
    ]


def conda_torch_of(spec: EnvironmentSpec) -> CondaPackage | None:
    """Returns the torch from conda-forge that stands in for a wheel, if there is one."""
    is_added = CONDA_TORCH in map(conda_name, spec.cell.packages.conda)
    return spec.lock.conda_torch if spec.lock and not is_added else None


def between(kind: Kind, old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[Difference]:
    """Yields the entries that differ between two mappings, with secret values masked."""
    for name in sorted({*old, *new}):
        first, second = old.get(name), new.get(name)
        if first != second and kind is Kind.VARIABLE:
            was_masked = any(it and it.startswith(MASK) for it in (first, second))
            first, second = (it and masked({name: it})[name] for it in (first, second))
            if not (was_masked and _may_be_equal(first, second)):
                yield Difference(kind, name, first, second)
        elif first != second:
            yield Difference(kind, name, first, second)


def _may_be_equal(first: str | None, second: str | None) -> bool:
    """Returns whether two masked values may be equal. A mask with no fingerprint matches any."""
    return None not in (first, second) and (first == second or MASK in (first, second))


def masked(variables: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables in a form to store: harmless values, and fingerprints of the rest."""
    return {name: redact(shown(name, value)) for name, value in variables.items()}


def apt_versions(lock: Lock) -> dict[str, str]:
    return {spec.partition("=")[0]: spec.partition("=")[2] or "any" for spec in lock.apt}


def conda_packages(lock: Lock, layer: str) -> dict[str, CondaPackage]:
    return {package.name: package for package in lock.conda.get(layer, ())}


def _settings(cell: Cell, lock: Lock) -> dict[str, str]:
    source = cell.nccl if isinstance(cell.nccl, NcclSource) else None
    digest = (lock.base_digest or "").rpartition(":")[2][:12]
    values = {
        BASE: lock.base_image and f"{lock.base_image} {digest}".strip(),
        "cuda": cell.cuda,
        "gcc": cell.gcc,
        "controller": cell.controller.value,
        "gpu": "+".join(gpu.name for gpu in cell.gpus),
        "driver": cell.driver,
        NCCL_SOURCE: source and (lock.nccl_commit or source.revision or source.location),
    }
    return {name: value for name, value in values.items() if value}


def _versions(pins: Mapping[str, str]) -> dict[str, str]:
    return {name: pin.partition("==")[2] or pin for name, pin in pins.items()}


def _conda(layer: str, old: Lock, new: Lock) -> Iterator[Difference]:
    before, after = conda_packages(old, layer), conda_packages(new, layer)
    for name in sorted({*before, *after}):
        pair = before.get(name), after.get(name)
        if pair[0] != pair[1]:
            rebuilt = len({it and it.version for it in pair}) == 1
            first, second = (
                f"{it.version} {it.build * rebuilt}".strip() if it else None for it in pair
            )
            yield Difference(Kind.CONDA, name, first, second, layer)


_STACK_COMPONENT = re.compile(
    r"torch|nccl|cuda|nvidia|cudnn|mpi(?!le)|gloo|ucx|numpy|lightning|driver|gpu"
    r"|controller|ibverbs|fabric|^python$|^gcc$",
    re.IGNORECASE,
)
_JIT = re.compile(r"ptxjit|nvvm|jitlink|compat|libcuda\.", re.IGNORECASE)
_STACK_VARIABLE = re.compile(
    r"(NCCL|CUDA|NVIDIA|TORCH|PYTORCH|GLOO|OMPI|PMI|PMIX|UCX|FI|OMP|MKL|LD)_|PYTHONPATH$"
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
    """A difference, with the reasons for its rank."""

    difference: Difference
    why: str = ""


def likeliest_first(differences: Iterable[Difference], clues: str = "") -> list[Suspect]:
    """Ranks differences by how likely each is to cause a failure that printed `clues`."""
    words = set(re.findall(r"[a-z0-9_]+", clues.lower().replace("-", "_")))
    scored = [(it, list(_scores(it, words))) for it in differences]
    scored.sort(key=lambda pair: -sum(points for points, _ in pair[1]))
    return [Suspect(it, "; ".join(why for _, why in scores if why)) for it, scores in scored]


def is_incidental(name: str) -> bool:
    """Returns whether an entry of that name differs between any two hosts or jobs."""
    return bool(_INCIDENTAL.search(name))


def _scores(it: Difference, words: set[str]) -> Iterator[tuple[int, str]]:
    """Yields points for or against a difference, each with its reason if that is worth showing."""
    if is_incidental(it.name):
        yield -10, "differs between any two runs"
        return
    if it.name.lower().replace("-", "_") in words and it.name != "python":
        yield 6, "named in the failure"
    if it.kind is Kind.LIBRARY and _JIT.search(it.name):
        yield 6, "the driver loads kernels with it"
    elif it.kind is Kind.VARIABLE:
        yield (4, "configures the stack") if _is_stack_variable(it.name) else (0, "")
    elif _is_stack_component(it.name):
        yield 4, "part of the stack"
    if it.layer == "toolchain":  # Dozens of these follow one setting, and would bury the rest.
        yield -4, ""
    if it.kind in (Kind.SETTING, Kind.PYPI, Kind.LIBRARY):
        yield 1, ""
    if it.old in _ABSENT or it.new in _ABSENT:
        yield 3 if it.kind is Kind.LIBRARY else 1, "on one side only"
    elif it.kind is not Kind.VARIABLE:
        yield from _version_step_scores(it.old or "", it.new or "")


def _is_stack_component(name: str) -> bool:
    return bool(_STACK_COMPONENT.search(name)) or any(it in name.lower() for it in _projects())


def _is_stack_variable(name: str) -> bool:
    return bool(_STACK_VARIABLE.match(name)) or name.startswith(
        tuple(f"{project.upper()}_" for project in _projects())
    )


@cache
def _projects() -> tuple[str, ...]:
    """Returns the names of the shipped projects, whose packages and variables are of the stack."""
    return tuple(file.stem for file in shipped("matrices/projects").glob("*.toml"))


def _version_step_scores(old: str, new: str) -> Iterator[tuple[int, str]]:
    if not (old[:1].isdigit() and new[:1].isdigit()):
        return
    before, after = (re.findall(r"\d+", text) for text in (old, new))
    if before[:1] != after[:1]:
        yield 2, "another major version"
    elif before[:2] != after[:2]:
        yield 1, ""
