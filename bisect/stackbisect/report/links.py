"""Which of a bisection's commits have a page on a forge."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stackbisect.record.bisection import PullRequestsFound, RangeListed
from stackbisect.record.journal import Journal
from stackbisect.sources.forge import Forge


@dataclass(frozen=True)
class Links:
    forge: Forge | None = None
    unpushed: frozenset[str] = frozenset()
    pull_requests: Mapping[str, int] = field(default_factory=dict)

    def commit(self, commit: str) -> str | None:
        if self.forge is None or RangeListed.short(commit) in self.unpushed:
            return None
        return self.forge.commit_url(commit)

    def pull_request(self, commit: str, subject: str) -> tuple[str, str] | None:
        """Its name and its URL."""
        if self.forge is None:
            return None
        if number := self.pull_requests.get(commit) or self.forge.pull_request_in(subject):
            return self.forge.pull_request_name(number), self.forge.pull_request_url(number)
        return None


def read_links(journal: Journal) -> Links:
    listed = next(iter(journal.read(RangeListed)), None)
    # A journal may come from anyone, and a link's scheme could run a script.
    if not (listed and listed.forge and listed.forge.home.startswith(("https://", "http://"))):
        return Links()
    found = [PullRequestsFound({}), *journal.read(PullRequestsFound)][-1]
    return Links(listed.forge, frozenset(listed.unpushed.split()), found.numbers)
