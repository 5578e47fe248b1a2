"""Compares two images, and makes the environments between them: one image, with some of the other's
contents.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from stackbisect.config.cell import Base, BaseKind, Cell, Packages
from stackbisect.model.progress import Progress
from stackbisect.runtimes.base import Task
from stackbisect.runtimes.docker import transfers
from stackbisect.runtimes.docker.inspection import Observed, observe
from stackbisect.runtimes.docker.labels import checked_reference
from stackbisect.runtimes.docker.runtime import DockerRuntime
from stackbisect.runtimes.packages.differences import (
    REST,
    Difference,
    EnvironmentSpec,
    Kind,
    between,
)
from stackbisect.runtimes.packages.lock import package_name
from stackbisect.storage.cache.files import work_directory

# Each line is a section, a name and a value. Python 3.7 has no importlib.metadata.
_SCRIPT = r"""
exec >surveyed
cd /
python=$(command -v python || command -v python3)
[ -z "$python" ] || "$python" -c '
try:
    from importlib.metadata import distributions
    found = [(it.metadata["Name"], it.version) for it in distributions()]
except ImportError:
    from pkg_resources import working_set
    found = [(it.project_name, it.version) for it in working_set]
for pair in reversed(found):
    print("pip %s %s" % pair)'
dpkg-query --show --showformat='${db:Status-Status} ${Package} ${Version}\n' 2>/dev/null
PATH=$PATH:/sbin:/usr/sbin ldconfig -p 2>/dev/null |
    grep -E 'lib(cuda|nvidia-|nvJitLink|nccl|cudnn\.|ibverbs|mpi)' |
    while read -r name rest; do echo "library $name $(readlink -f "${rest##*=> }")"; done
for file in /usr/local/cuda*/compat/lib*.so.[0-9] /usr/local/cuda*/compat/*/lib*.so.[0-9]; do
    [ ! -e "$file" ] || echo "library compat/${file##*/} $(readlink -f "$file")"
done
[ ! -r /etc/os-release ] || { . /etc/os-release && echo "system system $PRETTY_NAME"; }
"""


@dataclass(frozen=True)
class Survey:
    """All that an image holds. `parts` are the versions of its system, Python, CUDA and NCCL."""

    name: str
    id: str
    observed: Observed
    parts: Mapping[str, str]
    pip: Mapping[str, str]
    apt: Mapping[str, str]
    libraries: Mapping[str, str]
    variables: Mapping[str, str]


def survey(runtime: DockerRuntime, name: str, progress: Progress, log: Path) -> Survey:
    """Lists the packages, libraries and variables of an image, and pulls it first if need be."""
    if not runtime.daemon.image(checked_reference(name)):
        with progress.activity(f"pulling {name}"):
            transfers.pull(runtime.daemon, name, log)
    inspected = runtime.daemon.require_image(name)
    with progress.activity(f"inspecting {name}"), work_directory() as directory:
        seen = observe(runtime.containers, inspected["Id"], with_torch=False)
        runtime.containers.run(inspected["Id"], Task(["sh", "-c", _SCRIPT], directory, 300), log)
        lines = (directory / "surveyed").read_text(errors="replace").splitlines()
    rows = [row for line in lines if len(row := line.split(" ", 2)) == 3]

    def section(wanted: str) -> dict[str, str]:
        return {key: value for kind, key, value in rows if kind == wanted}

    parts = {"python": seen.python, "glibc": seen.glibc, "cuda": seen.cuda, "nccl": seen.nccl}
    return Survey(
        name,
        inspected["Id"],
        seen,
        section("system") | {part: version for part, version in parts.items() if version},
        {package_name(key): version for key, version in section("pip").items()},
        section("installed"),
        section("library"),
        dict(entry.partition("=")[::2] for entry in inspected["Config"].get("Env") or ()),
    )


def image_differences(old: Survey, new: Survey) -> list[Difference]:
    return [
        *between(Kind.SETTING, old.parts, new.parts),
        *between(Kind.LIBRARY, old.libraries, new.libraries),
        *between(Kind.PYPI, old.pip, new.pip),
        *between(Kind.APT, old.apt, new.apt),
        *between(Kind.VARIABLE, old.variables, new.variables),
    ]


class ImageMixer:
    """Makes environments that have some of the differences between two images.

    Variables can be set and unset, and packages added. All else, torch included, is the one
    difference `REST`: with it the mixture starts from the new image, and undoes the others.
    """

    def __init__(self, old: Survey, new: Survey) -> None:
        self._old, self._new = old, new
        self._rest = Difference(Kind.SETTING, REST, old.name, new.name)
        self.units = list(filter(_can_be_moved, image_differences(old, new)))
        if old.id != new.id:
            self.units.append(self._rest)
        self.old, self.new = self.mix([]), self.mix(self.units)

    def mix(self, chosen: Collection[Difference]) -> EnvironmentSpec:
        """Returns the old image with the `chosen` differences applied."""
        start, other = (self._new, self._old) if self._rest in chosen else (self._old, self._new)
        moved = self._moved(chosen)

        def names(kind: Kind) -> list[str]:
            return [it.name for it in moved if it.kind is kind]

        variables = names(Kind.VARIABLE)
        cuda = start.observed.cuda if start.observed.cuda and other.observed.cuda else None
        # A `runtime` image has no nvcc, but asks NVIDIA's container runtime for GPUs.
        asks_for_gpus = all("NVIDIA_VISIBLE_DEVICES" in it.variables for it in (start, other))
        cell = Cell(
            "image",
            cuda=cuda,
            any_gpu=asks_for_gpus and not cuda,
            base=Base(BaseKind.OWN, start.name),
            env={name: other.variables[name] for name in variables if name in other.variables},
            # An archive keeps only the newest version of an apt package.
            packages=Packages(
                pip=tuple(f"{name}=={other.pip[name]}" for name in names(Kind.PYPI)),
                apt=tuple(names(Kind.APT)),
            ),
        )
        return EnvironmentSpec(
            cell, unset=tuple(name for name in variables if name not in other.variables)
        )

    def taken(self, chosen: Collection[Difference]) -> list[Difference]:
        """Returns the units that the mixture really has."""
        moved = self._moved(chosen)
        return [it for it in self.units if (it in moved) != (self._rest in chosen)]

    def _moved(self, chosen: Collection[Difference]) -> list[Difference]:
        """Returns the changes to make to the starting image. No package can be removed."""
        from_new = self._rest in chosen
        wanted = [it for it in self.units if it != self._rest and (it in chosen) != from_new]
        return [it for it in wanted if it.kind is Kind.VARIABLE or (it.old if from_new else it.new)]


def _can_be_moved(it: Difference) -> bool:
    if it.kind is Kind.APT:
        return None in (it.old, it.new)
    return it.kind is Kind.VARIABLE or (it.kind is Kind.PYPI and it.name != "torch")
