"""The jobs that a CI service is to start for a matrix: a shard each, with its runner's labels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from stackbisect.config.cell import Cell
from stackbisect.config.shards import Hardware, Shard, divide, hardware_of
from stackbisect.errors import UsageError, suggest
from stackbisect.wording import count

Labels = Mapping[str, tuple[str, ...]]
"""The user's own labels, in place of each of ours."""


@dataclass(frozen=True)
class CiJob:
    """`labels` are ours: `cpu`; or `self-hosted`, `gpu` or `gpu-NAME`, and `driver-VERSION`."""

    shard: Shard
    cells: tuple[str, ...]
    labels: tuple[str, ...]

    @property
    def name(self) -> str:
        more = f" and {len(self.cells) - 1} more" if len(self.cells) > 1 else ""
        return f"{self.cells[0]}{more}"


def plan_jobs(cells: Sequence[Cell], most: int, own: Labels) -> list[CiJob]:
    """A job for each cell; beyond `most`, cells that need the same runner share one."""
    kinds = len({hardware_of(cell) for cell in cells})
    if kinds > most:
        raise UsageError(
            f"The cells need {kinds} kinds of runner, which is more than {count(most, 'job')}.",
            "Raise --shards if it can be, or choose fewer GPUs and drivers with --cell.",
        )
    total = min(most, len(cells))
    return [
        CiJob(Shard(index, total), tuple(it.id for it in part), _labels(hardware_of(part[0]), own))
        for index, part in enumerate(divide(cells, total), start=1)
    ]


def idle_labels(cells: Sequence[Cell], own: Labels) -> Iterator[str]:
    """A misspelt label would leave jobs waiting for a runner that does not exist."""
    kinds = {hardware_of(cell) for cell in cells}
    ours = {label for kind in kinds for label in (*_labels(kind, own), *_gpu_labels(kind))}
    for label in own:
        if label not in ours:
            yield f"no cell has the label {label!r}. {suggest(label, sorted(ours))}"


def _labels(hardware: Hardware, own: Labels) -> tuple[str, ...]:
    """A runner must have every label, and a cell needs only one of its GPUs: so the first, or
    else the first that the user has a label for."""
    if not hardware.wants_gpu:
        return ("cpu",)
    gpus = _gpu_labels(hardware) or ["gpu"]
    driver = [f"driver-{hardware.driver}"] if hardware.driver else []
    return ("self-hosted", next((it for it in gpus if it in own), gpus[0]), *driver)


def _gpu_labels(hardware: Hardware) -> list[str]:
    return [f"gpu-{name.lower()}" for name in hardware.gpus]
