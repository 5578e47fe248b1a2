"""The event of a comparison of two jobs' logs."""

from dataclasses import dataclass

from stackbisect.journal.journal import stored_as
from stackbisect.model.wording import count
from stackbisect.runtimes.packages.differences import Kind


@dataclass(frozen=True)
class Quote:
    """What one line of a log says, and whose line it is."""

    file: str
    line: int
    rank: int | None
    host: str | None
    text: str

    def __str__(self) -> str:
        rank = None if self.rank is None else f"rank {self.rank}"
        who = " on ".join(filter(None, [rank, self.host]))
        return ": ".join(filter(None, [f"{self.file}:{self.line}", who, self.text]))


@dataclass(frozen=True)
class FirstFailure:
    """What went wrong first in a job. It has no `ranks` and no `host` if the log cannot tell."""

    summary: str
    ranks: tuple[int, ...] = ()
    host: str | None = None
    quotes: tuple[Quote, ...] = ()

    @property
    def names_someone(self) -> bool:
        return bool(self.ranks or self.host)


@dataclass(frozen=True)
class LogSummary:
    """One job: how many hosts its log shows, how many ranks it had, and how it failed if it did."""

    path: str
    hosts: int
    ranks: int | None
    failure: FirstFailure | None

    @property
    def title(self) -> str:
        ranks = f"{count(self.ranks, 'rank')}, " if self.ranks else ""
        return f"{self.path} ({ranks}{count(self.hosts, 'host')})" if self.hosts else self.path


@dataclass(frozen=True)
class Change:
    """One difference, what it means, and the hosts of the second job that have it.

    A minor one is such as two healthy jobs have.
    """

    kind: Kind
    name: str
    old: str | None
    new: str | None
    meaning: str
    hosts: tuple[str, ...]
    is_minor: bool = False


@stored_as("logs-compared")
@dataclass(frozen=True)
class LogsCompared:
    """`changes` has the most telling first. `unknown` says what could not be compared."""

    old: LogSummary
    new: LogSummary
    changes: tuple[Change, ...]
    unknown: tuple[str, ...]
