"""A build context: a Dockerfile and the files beside it, named by a hash of both."""

import re
import shutil
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import requests.utils

from stackbisect import __version__, network
from stackbisect.cache import cache_directory, content_key, fill_once
from stackbisect.config.cell import BaseKind, Cell
from stackbisect.runtimes import installers
from stackbisect.runtimes.docker import names, packages
from stackbisect.runtimes.docker.bases import BaseImage
from stackbisect.runtimes.docker.templates import Templates
from stackbisect.runtimes.layout import stack_contents
from stackbisect.runtimes.lock import LOCK, Lock
from stackbisect.runtimes.resolve import Wanted, locked_versions, resolve

STACK = "/opt/stack"
USUAL_CUDA_HOME = "/usr/local/cuda"
_INSTALLER = Wanted({"installer": ("micromamba>=2,<3",)}, (), glibc="2.17")
_CERTIFICATE = re.compile(f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", re.DOTALL)


@dataclass(frozen=True)
class Context:
    """`steps` is the Dockerfile without its labels; `name` is the image's content tag."""

    name: str
    steps: str
    labels: Mapping[str, str]
    files: Mapping[str, str]
    lock: Lock
    base: BaseImage


def environment_context(cell: Cell, base: BaseImage, lock: Lock, templates: Templates) -> Context:
    lock_text = LOCK.dump_json(lock, indent=1, exclude_defaults=True).decode()
    files = packages.package_lists(lock) | {"lock.json": lock_text}
    kind = cell.base.kind
    steps = templates.render(
        "Dockerfile.j2",
        {
            "base": names.checked_reference(base.reference),
            "kind": kind.value,
            "gcc": packages.gcc_major(cell),
            "files": sorted(files),
            "uses_nccl_of_base": packages.uses_nccl_of_base(cell, base),
            "variables": _variables(kind, base, lock),
            "unfinished_label": names.UNFINISHED_LABEL,
        },
    )
    name = names.image_name("env", content_key(steps, files, templates.key))
    labels = {
        "org.opencontainers.image.title": "stackbisect environment",
        names.DESCRIPTION_LABEL: _describe(base, lock),
        "org.opencontainers.image.base.name": base.name,
        names.BASE_DIGEST_LABEL: (base.digest or "").rpartition("@")[2],
        "stackbisect.version": __version__,
    }
    return Context(name, steps, labels, files, lock, base)


def write_dockerfile(context: Context, templates: Templates, directory: Path) -> None:
    own = {names.CONTENT_LABEL: context.name, names.UNFINISHED_LABEL: "false"}
    labels = templates.render("labels.j2", {"labels": {**context.labels, **own}})
    for name, text in {**context.files, "Dockerfile": context.steps + labels}.items():
        (directory / name).write_text(text, encoding="utf-8")
        (directory / name).chmod(0o644)  # Whatever the umask: the container's user reads these.


def write_context(context: Context, templates: Templates, directory: Path, log: Path) -> None:
    """The certificates and the installer only fetch what the lock names: no tag depends on them."""
    write_dockerfile(context, templates, directory)
    setup = directory / "setup"
    setup.mkdir()
    for name, content in {"ca.pem": _certificates(), **templates.setup_files}.items():
        (setup / name).write_bytes(content)
    if context.lock.conda:
        shutil.copyfile(installer(log), setup / "micromamba")
    for path in [setup, *setup.iterdir()]:
        path.chmod(0o755)


def _variables(kind: BaseKind, base: BaseImage, lock: Lock) -> dict[str, str]:
    if kind is BaseKind.OWN:
        return {}
    # Open MPI refuses to start without an ssh, even on one host.
    variables = {"OMPI_MCA_plm_rsh_agent": "ssh : false"}
    variables |= stack_contents(STACK, "", lock).variables
    if kind is BaseKind.NVIDIA:
        for sealing in ("PATH", "LD_LIBRARY_PATH", "CMAKE_TOOLCHAIN_FILE"):
            del variables[sealing]
        home = (base.observed and base.observed.cuda_home) or USUAL_CUDA_HOME
        variables |= {"CUDA_HOME": home, "CUDACXX": f"{home}/bin/nvcc"}
        variables["CUDAHOSTCXX"] = variables["CXX"]
    return variables


def _describe(base: BaseImage, lock: Lock) -> str:
    versions = [f"{part} {version}" for part, version in locked_versions(lock).items()]
    return f"{', '.join(versions) or 'the stack'} on {base.name}"


def _certificates() -> bytes:
    """Certificates only: a bundle may also hold a client's private key."""
    bundle = network.ca_bundle() or Path(requests.utils.DEFAULT_CA_BUNDLE_PATH)
    found = _CERTIFICATE.findall(bundle.read_text(encoding="ascii", errors="ignore"))
    return "".join(f"{certificate}\n" for certificate in found).encode()


def installer(log: Path) -> Path:
    wanted = resolve(_INSTALLER, log).conda["installer"]
    entry = cache_directory("layers") / f"installer-{content_key([p.sha256 for p in wanted])}"
    prefix = fill_once(entry, lambda prefix: installers.install_conda(wanted, prefix, log))
    return prefix / "bin/micromamba"
