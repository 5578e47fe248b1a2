"""The journal's events of a bisection."""

from dataclasses import dataclass

from stackbisect.search.model import Conclusion, Find
from stackbisect.sources.repository import CommitInfo


@dataclass(frozen=True)
class BisectionPlanned:
    project: str
    source: str
    find: Find
    old: CommitInfo
    new: CommitInfo
    commits_between: int


@dataclass(frozen=True)
class ProbeChosen:
    """`also_differ` are the other probes that tell the two ends apart."""

    probe: str
    also_differ: tuple[str, ...] = ()


@dataclass(frozen=True)
class BisectionConcluded:
    """`commits` describes those that the conclusion names."""

    conclusion: Conclusion
    commits: tuple[CommitInfo, ...]


@dataclass(frozen=True)
class ReproducerWritten:
    """Paths from the run directory."""

    folder: str
    files: tuple[str, ...]
