"""The last layers of an image: the builds of a revision, and of the parts that it stands on."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from stackbisect.cache import content_key
from stackbisect.runtimes.docker import names
from stackbisect.runtimes.docker.bases import BaseImage
from stackbisect.runtimes.docker.context import Context
from stackbisect.runtimes.docker.daemon import Daemon
from stackbisect.runtimes.docker.environment import DockerEnvironment
from stackbisect.runtimes.docker.templates import Templates

# Stands for the number of compilers in a recipe's variables, until the building machine is known.
JOBS = -987654321


@dataclass(frozen=True)
class Part:
    """A project in an image. `key` changes with all that decides its build.

    With a `command`, the image compiles it from `sources/NAME` in the context. Without, the
    context holds it ready in `builds/NAME`. `prepend` and `nccl_library` are relative to `home`.
    """

    name: str
    label: str
    commit: str
    key: str
    prepend: Mapping[str, str]
    nccl_library: str | None
    command: str | None = None
    variables: Mapping[str, str] = field(default_factory=dict)

    @property
    def home(self) -> str:
        return home_of(self.name)


def home_of(name: str) -> str:
    return f"/opt/stack/builds/{name}"


def on_top_of(environment: DockerEnvironment, daemon: Daemon) -> Context:
    """A context that starts from a finished image, in place of the steps that made it."""
    inspected = daemon.require_image(environment.image)
    labels = {names.DESCRIPTION_LABEL: inspected["Config"]["Labels"][names.DESCRIPTION_LABEL]}
    base = BaseImage(environment.image, environment.image, inspected["Id"])
    steps = f"FROM {environment.image}\n"
    return Context(environment.image, steps, labels, {}, environment.contents.lock, base)


def revision_context(
    environment: Context,
    parts: Sequence[Part],
    variables: Mapping[str, str],
    nccl_library: str | None,
    templates: Templates,
) -> Context:
    """The last of `parts` is the revision. `nccl_library` is the environment's own."""
    values = {
        "parts": parts,
        "variables": variables,
        "prepended": _prepended(parts, nccl_library),
        "unfinished_label": names.UNFINISHED_LABEL,
    }
    steps = environment.steps + templates.render("revision.j2", values)
    scripts = {f"build-{part.name}.sh": _script(part, templates) for part in parts if part.command}
    key = content_key(environment.name, steps, scripts, [part.key for part in parts])
    revision = parts[-1]
    stack = environment.labels[names.DESCRIPTION_LABEL]
    labels = {
        **environment.labels,
        "org.opencontainers.image.title": revision.name,
        "org.opencontainers.image.version": revision.label,
        "org.opencontainers.image.revision": revision.commit,
        names.ENVIRONMENT_LABEL: environment.name,
        names.DESCRIPTION_LABEL: f"{revision.name} {revision.label} with {stack}",
    }
    name, files = names.image_name("build", key), {**environment.files, **scripts}
    return replace(environment, name=name, steps=steps, labels=labels, files=files)


def _prepended(parts: Sequence[Part], nccl_library: str | None) -> list[tuple[str, str]]:
    """What a probe is given, in the same order."""
    entries = []
    for part in parts:
        home = PurePosixPath(part.home)
        entries += [(name, str(home / relative)) for name, relative in part.prepend.items()]
        if part.nccl_library:
            nccl_library = str(home / part.nccl_library)
    if nccl_library:
        library = PurePosixPath(nccl_library)
        entries += [("LD_LIBRARY_PATH", str(library.parent)), ("LD_PRELOAD", library.name)]
    return entries


def _script(part: Part, templates: Templates) -> str:
    words = {
        name: '"$jobs"'.join(map(shlex.quote, value.split(str(JOBS))))
        for name, value in part.variables.items()
    }
    values = {"part": part, "variables": words, "command": shlex.quote(part.command or "")}
    return templates.render("build-part.sh.j2", values)
