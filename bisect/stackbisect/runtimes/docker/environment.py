"""A finished image as an environment: what it holds, and tasks run in it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from stackbisect.cache import content_key
from stackbisect.config.cell import BaseKind, Cell
from stackbisect.errors import UsageError
from stackbisect.output import LineHandler
from stackbisect.process import Command, Completed
from stackbisect.runtimes.base import Contents, Task, Toolchain
from stackbisect.runtimes.docker.containers import Containers
from stackbisect.runtimes.docker.context import STACK, USUAL_CUDA_HOME, Context
from stackbisect.runtimes.docker.inspection import Observed, observe_by
from stackbisect.runtimes.docker.names import CONTENT_LABEL, is_own_name
from stackbisect.runtimes.docker.packages import uses_nccl_of_base
from stackbisect.runtimes.layout import stack_contents
from stackbisect.runtimes.lock import LOCK, Lock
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

    def elsewhere(self, task: Task, with_gpus: bool = False) -> Command:
        raise UsageError(
            "The docker runtime runs only where its daemon is, and not on a cluster's nodes.",
            "Use --runtime apptainer, which runs the same images, or --runtime conda.",
        )


def content_name(inspected: dict[str, Any]) -> str | None:
    labels: dict[str, str] = inspected["Config"].get("Labels") or {}
    name = labels.get(CONTENT_LABEL, "")
    return name if is_own_name(name) else None


def environment_of(
    cell: Cell, inspected: dict[str, Any], containers: Containers
) -> DockerEnvironment:
    name, image_id = content_name(inspected) or inspected["Id"], inspected["Id"]
    variables = dict(entry.partition("=")[::2] for entry in inspected["Config"].get("Env") or ())
    contents = contents_of(cell, name, image_id, variables, partial(containers.run, image_id))
    return DockerEnvironment(contents, name, containers)


def contents_of(
    cell: Cell,
    name: str,
    image_id: str,
    variables: Mapping[str, str],
    run: Callable[[Task], Completed],
) -> Contents:
    """All is read from the image, so one that was pulled is as good as one built here."""
    kind = cell.base.kind
    observed = observe_by(run, image_id, with_torch=kind is BaseKind.OWN)
    lock = replace(_lock(name, observed, kind), image=name, image_digest=image_id)
    # Not the image's ID: an image that is pruned and built again keeps its cached builds.
    key = content_key(name, lock.apt, lock.pip)
    if kind is BaseKind.PLAIN:
        contents = stack_contents(STACK, key, lock)
    else:
        contents = _observed_contents(cell, key, lock, observed)
    return replace(contents, variables=variables)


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


def planned_contents(cell: Cell, context: Context) -> Contents:
    """What the image of `context` will hold, as far as is known without building it."""
    if cell.base.kind is BaseKind.PLAIN:
        return stack_contents(STACK, context.name, context.lock)
    promised = Observed(
        python=cell.python or "",
        torch=cell.torch or "",
        cuda=cell.cuda or "",
        cuda_home=USUAL_CUDA_HOME,
    )
    has_nccl = "nccl" in context.lock.conda or uses_nccl_of_base(cell, context.base)
    observed = replace(context.base.observed or promised, nccl_home=f"{STACK}/nccl" * has_nccl)
    return _observed_contents(cell, context.name, context.lock, observed)


def _observed_contents(cell: Cell, key: str, lock: Lock, observed: Observed) -> Contents:
    found = {"python": observed.python, "torch": observed.torch, "cuda": observed.cuda}
    nccl_home = observed.nccl_home or None
    return Contents(
        key,
        lock,
        Toolchain.SYSTEM,
        versions={part: text for part, text in found.items() if text} | locked_versions(lock),
        variables={},
        python=observed.python_path,
        cuda_home=observed.cuda_home if cell.cuda else None,
        nccl_home=nccl_home,
        nccl_library=nccl_home and f"{nccl_home}/lib/libnccl.so.2",
    )
