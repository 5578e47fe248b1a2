"""Keeps probes on one host off each other's GPUs, whichever run or user they belong to."""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from stackbisect.model.errors import InfraError
from stackbisect.model.progress import Progress
from stackbisect.model.wording import count
from stackbisect.system.process import pause

_VARIABLE = "STACKBISECT_GPU_LOCKS"
_DEPTH = "STACKBISECT_GPU_LOCK_DEPTH"
_POLL_SECONDS = 0.1


@contextmanager
def leased(uuids: Sequence[str], number: int, progress: Progress) -> Iterator[tuple[str, ...]]:
    """Waits until `number` of the GPUs are free at once, and holds them while the block runs.

    The kernel frees the leases of a killed run.
    """
    if not (held := _take(uuids, number)) and number:
        progress.say(f"waiting for {count(number, 'GPU')}, which other probes hold")
        while not (held := _take(uuids, number)):
            pause(_POLL_SECONDS)
    try:
        yield tuple(held)
    finally:
        _release(held)


def inside_a_lease() -> dict[str, str]:
    """Returns the variables for a command that runs under a lease.

    A run that it starts then takes locks of its own, and does not wait for ever for its caller's.
    """
    return {_DEPTH: str(_depth() + 1)}


def lock_name(uuid: str, depth: int = 0) -> str:
    return f"stackbisect-{uuid.replace('/', '-')}{f'.{depth}' if depth else ''}.lock"


def _depth() -> int:
    setting = os.environ.get(_DEPTH, "")
    return int(setting) if setting.isdecimal() else 0


def _take(uuids: Sequence[str], number: int) -> dict[str, int]:
    """Locks `number` GPUs or none, so that two runs never wait for each other's."""
    held: dict[str, int] = {}
    try:
        for uuid in uuids:
            descriptor = _open(uuid)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                continue
            held[uuid] = descriptor
            if len(held) == number:
                return held
    except OSError as error:
        _release(held)
        cause = f"The GPU's lock {error.filename} cannot be opened: {error.strerror}."
        raise InfraError(cause, f"Set {_VARIABLE} to a directory that all runs share.") from error
    _release(held)
    return {}


def _open(uuid: str) -> int:
    # Not TMPDIR, which CI runners set for each job.
    file = Path(os.environ.get(_VARIABLE) or "/tmp") / lock_name(uuid, _depth())
    with suppress(FileExistsError):  # O_CREAT alone is refused on another user's file in /tmp.
        created = os.open(file, os.O_CREAT | os.O_EXCL)
        os.fchmod(created, 0o644)
        os.close(created)
    return os.open(file, os.O_RDONLY | os.O_NOFOLLOW)


def _release(held: dict[str, int]) -> None:
    for descriptor in held.values():
        os.close(descriptor)
