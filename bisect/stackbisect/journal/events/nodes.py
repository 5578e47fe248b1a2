"""The journal's events of a search for bad nodes, and of a ranking of saved results."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stackbisect.journal.journal import stored_as
from stackbisect.model.observation import Observation
from stackbisect.search.fleet.model import Conclusion, Launch, Reading


@stored_as("nodes-planned")
@dataclass(frozen=True)
class NodesPlanned:
    """The nodes to try, and the probes. `asked` are the names, families and globs that must each
    give a result. With `saved`, the nodes are saved results, and nothing is run."""

    nodes: tuple[str, ...]
    probes: tuple[str, ...]
    tolerance: float
    cluster: str = ""
    asked: tuple[str, ...] = ()
    saved: bool = False


@stored_as("group-ran")
@dataclass(frozen=True)
class GroupRan:
    """One launch of the probes on a group of nodes.

    `lost` says why it gave no result, if the nodes failed. `costs` has each check's metric as a
    time, or as one over a rate. `kinds` has each node's hardware.
    """

    round: int
    nodes: tuple[str, ...]
    checks: Mapping[str, Observation] = field(default_factory=dict)
    costs: Mapping[str, float] = field(default_factory=dict)
    kinds: Mapping[str, str] = field(default_factory=dict)
    lost: str = ""
    log: str | None = None

    def as_launch(self) -> Launch:
        readings = {
            name: Reading(seen.verdict.is_failure, self.costs.get(name))
            for name, seen in self.checks.items()
            if seen.verdict.is_failure or seen.verdict == "pass"
        }
        return Launch(self.round, self.nodes, readings, self.kinds, bool(self.lost))


@stored_as("node-described")
@dataclass(frozen=True)
class NodeDescribed:
    """What is installed on a node, in the sections of the suite's description of a stack."""

    node: str
    stack: Mapping[str, Mapping[str, str]]


@stored_as("nodes-concluded")
@dataclass(frozen=True)
class NodesConcluded:
    conclusion: Conclusion
