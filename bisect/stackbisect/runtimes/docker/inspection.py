"""Looks inside an image: its C library, Python, torch, CUDA and NCCL."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from functools import partial

from stackbisect.cache import cache_directory, content_key, work_directory, write_atomically
from stackbisect.errors import UsageError
from stackbisect.process import Completed
from stackbisect.resources import shipped
from stackbisect.runtimes.base import Task
from stackbisect.runtimes.docker.containers import Containers


@dataclass(frozen=True)
class Observed:
    """What `dockerfiles/setup/observe.sh` prints. `apt` and `pip` are what a build added."""

    glibc: str = ""
    python: str = ""
    python_path: str = ""
    torch: str = ""
    cuda: str = ""
    cuda_home: str = ""
    nccl: str = ""
    nccl_library: str = ""
    nccl_home: str = ""
    apt: str = ""
    pip: str = ""
    lock: str = ""


def observe(containers: Containers, image_id: str, *, with_torch: bool) -> Observed:
    return observe_by(partial(containers.run, image_id), image_id, with_torch=with_torch)


def observe_by(run: Callable[[Task], Completed], image_id: str, *, with_torch: bool) -> Observed:
    """An image never changes, so the answer is kept."""
    script = shipped("dockerfiles/setup/observe.sh").read_text()
    entry = cache_directory("images") / f"{content_key(image_id, script, with_torch)}.json"
    try:
        return Observed(**json.loads(entry.read_text()))
    except (OSError, ValueError, TypeError):
        pass
    with work_directory() as directory:
        # To a file: the lock is one line, and longer than the lines that output keeps whole.
        argv = ["sh", "-c", f"exec >observed\n{script}", "observe.sh", *["torch"] * with_torch]
        completed = run(Task(argv, directory, timeout=300))
        if not completed.ok:
            raise UsageError(
                f"A shell script does not run in the image {image_id[:19]}: "
                f"{completed.last_lines()}",
                "Use a base image for this machine's processor that has `sh` and glibc.",
            )
        lines = (directory / "observed").read_text(errors="replace").splitlines()
    printed = dict(line.split("=", 1) for line in lines if "=" in line)
    observed = Observed(**{field.name: printed.get(field.name, "") for field in fields(Observed)})
    write_atomically(entry, json.dumps(asdict(observed)))
    return observed
