"""A finished image as an environment: what it holds, and tasks run in it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from stackbisect.cache import content_key
from stackbisect.config.cell import BaseKind, Cell
from stackbisect.errors import UsageError
from stackbisect.output import LineHandler
from stackbisect.process import Completed
from stackbisect.runtimes.base import Contents, Task, Toolchain
from stackbisect.runtimes.docker.containers import Containers
from stackbisect.runtimes.docker.context import LOCK, STACK
from stackbisect.runtimes.docker.inspection import Observed, observe
from stackbisect.runtimes.docker.names import CONTENT_LABEL
from stackbisect.runtimes.layout import stack_contents
from stackbisect.runtimes.lock import Lock
from stackbisect.runtimes.resolve import locked_versions


@dataclass(frozen=True)
class DockerEnvironment:
    """`image` is the content tag."""

    contents: Contents
    image: str
    containers: Containers

    def run(
        self, task: Task, log: Path | None = None, on_line: LineHandler | None = None
    ) -> Completed:
        return self.containers.run(self.image, task, log, on_line)

    def attach(self, task: Task) -> int:
        return self.containers.attach(self.image, task)


def content_name(inspected: dict[str, Any]) -> str | None:
    labels: dict[str, str] = inspected["Config"].get("Labels") or {}
    return labels.get(CONTENT_LABEL)


def environment_of(
    cell: Cell, inspected: dict[str, Any], containers: Containers
) -> DockerEnvironment:
    """All is read from the image, so one that was pulled is as good as one built here."""
    kind = cell.base.kind
    name = content_name(inspected) or inspected["Id"]
    observed = observe(containers, inspected["Id"], with_torch=kind is BaseKind.OWN)
    lock = replace(_lock(name, observed, kind), image=name, image_digest=inspected["Id"])
    # Not the image's ID: an image that is pruned and built again keeps its cached builds.
    key = content_key(name, lock.apt, lock.pip)
    if kind is BaseKind.PLAIN:
        contents = stack_contents(STACK, key, lock)
    else:
        contents = _observed_contents(cell, key, lock, observed)
    variables = dict(entry.partition("=")[::2] for entry in inspected["Config"].get("Env") or ())
    return DockerEnvironment(replace(contents, variables=variables), name, containers)


def _lock(name: str, observed: Observed, kind: BaseKind) -> Lock:
    try:
        lock = LOCK.validate_json(observed.lock)
    except ValidationError as error:
        raise UsageError(
            f"The image {name} does not hold its lock.",
            "End your Dockerfile.j2 with `COPY lock.json /opt/stackbisect/`.",
        ) from error
    pip = tuple(observed.pip.split()) if kind is BaseKind.OWN else lock.pip
    return replace(lock, pip=pip, apt=tuple(observed.apt.split()))


def _observed_contents(cell: Cell, key: str, lock: Lock, observed: Observed) -> Contents:
    # An own image's CUDA counts even where the cell names no version: it is the image's.
    has_cuda = bool(observed.cuda) and (bool(cell.cuda) or cell.base.kind is BaseKind.OWN)
    found = {"python": observed.python, "torch": observed.torch, "cuda": observed.cuda * has_cuda}
    nccl_home = observed.nccl_home if has_cuda and observed.nccl_home else None
    return Contents(
        key,
        lock,
        Toolchain.SYSTEM,
        versions=locked_versions(lock) | {part: text for part, text in found.items() if text},
        variables={},
        python=observed.python_path,
        cuda_home=observed.cuda_home if has_cuda else None,
        nccl_home=nccl_home,
        nccl_library=nccl_home and f"{nccl_home}/lib/libnccl.so.2",
    )
