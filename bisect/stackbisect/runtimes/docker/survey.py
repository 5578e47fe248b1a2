"""Lists all that an image holds, so that two can be compared."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from stackbisect.cache import work_directory
from stackbisect.progress import Progress
from stackbisect.runtimes.base import Task
from stackbisect.runtimes.docker import names, transfers
from stackbisect.runtimes.docker.inspection import Observed, observe
from stackbisect.runtimes.docker.runtime import DockerRuntime
from stackbisect.runtimes.lock import package_name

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
    """`id` is the image's. `parts` are its system, Python, CUDA and NCCL."""

    name: str
    id: str
    observed: Observed
    parts: Mapping[str, str]
    pip: Mapping[str, str]
    apt: Mapping[str, str]
    libraries: Mapping[str, str]
    variables: Mapping[str, str]


def survey(runtime: DockerRuntime, name: str, progress: Progress, log: Path) -> Survey:
    """Pulls the image if it is not here."""
    if not runtime.daemon.image(names.checked_reference(name)):
        with progress.activity(f"pulling {name}"):
            transfers.pull(runtime.daemon, name, log)
    inspected = runtime.daemon.require_image(name)
    with progress.activity(f"looking into {name}"), work_directory() as directory:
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
