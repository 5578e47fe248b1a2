"""The journal events of a matrix run, besides those that every job writes."""

from dataclasses import dataclass

from stackbisect.config.matrix import Dropped
from stackbisect.observation import Device, Observation, Verdict


@dataclass(frozen=True)
class Check:
    """A column of the grid. `device` is None for a probe that cannot use GPUs."""

    probe: str
    device: Device | None = None

    @property
    def title(self) -> str:
        return f"{self.probe} ({self.device.upper()})" if self.device else self.probe


@dataclass(frozen=True)
class Expectation:
    """One of `checks` is expected to fail, with one of `verdicts`."""

    reason: str
    checks: tuple[Check, ...]
    verdicts: tuple[Verdict, ...]


@dataclass(frozen=True)
class PlannedCell:
    id: str
    checks: tuple[Check, ...]
    expectations: tuple[Expectation, ...] = ()


@dataclass(frozen=True)
class MatrixPlanned:
    matrix: str
    project: str
    source: str
    commit: str
    label: str
    cells: tuple[PlannedCell, ...]
    dropped: tuple[Dropped, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class ChecksAbandoned:
    """These checks of a cell never reached their probe, and `observation` says why."""

    cell: str
    checks: tuple[Check, ...]
    observation: Observation
    log: str | None = None
