"""Converts an image to Apptainer's one file, once, and remembers which a cell last used."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from stackbisect.cache import (
    cache_directory,
    fill_once,
    is_complete,
    work_directory,
    write_atomically,
)
from stackbisect.errors import InfraError
from stackbisect.process import Command, run
from stackbisect.runtimes.apptainer.containers import own_variables
from stackbisect.runtimes.docker.names import tag_of
from stackbisect.stores.images import StoredImage

_CONVERSION_SECONDS = 2 * 3600


@dataclass(frozen=True)
class Converted:
    """`id` and `name` are Docker's ID and content tag. `variables` are NAME=VALUE."""

    id: str
    name: str
    variables: list[str]

    @property
    def file(self) -> Path:
        return cache_directory("apptainer") / self.id.removeprefix("sha256:")[:32] / "image.sif"


def convert(program: str, stored: StoredImage, name: str, log: Path) -> Converted:
    converted = Converted(stored.id, name, list(stored.variables))

    def fill(_: Path) -> None:
        with work_directory() as work:
            stored.write_layout(work / "layout")
            (work / "tmp").mkdir()
            # /tmp is often too small. The site's choice, a node's own disk, is the better one.
            env = {"APPTAINER_TMPDIR": str(work / "tmp"), **own_variables(program)}
            env["APPTAINER_CACHEDIR"] = str(work / "tmp")
            argv = [program, "build", str(converted.file), "oci:layout"]
            done = run(Command(argv, _CONVERSION_SECONDS, work, env, sealed=True), log)
        if not done.ok:
            raise InfraError(
                f"Apptainer could not convert {name}: {done.last_lines(2)}",
                f"See {log}. It needs room for the image three times; APPTAINER_TMPDIR says where.",
            )

    fill_once(converted.file.parent, fill)
    return converted


def remember(converted: Converted, *names: str) -> None:
    for name in names:
        write_atomically(_note(name), json.dumps(asdict(converted)))


def remembered(name: str) -> Converted | None:
    with suppress(OSError, ValueError, TypeError):
        converted = Converted(**json.loads(_note(name).read_bytes()))
        if is_complete(converted.file.parent) and converted.file.exists():
            return converted
    return None


def _note(name: str) -> Path:
    return cache_directory("apptainer") / f"{tag_of(name)}.json"
