"""Notes what a bisection's page needs to draw the search and link to the forge."""

from collections.abc import Sequence

from stackbisect.record.bisection import PullRequestsFound, RangeListed
from stackbisect.search.model import Culprit, History
from stackbisect.sources.forge import forge_of
from stackbisect.sources.repository import GIT_VARIABLES, Repository
from stackbisect.sources.source import Source


def list_range(source: Source, history: History) -> RangeListed:
    forge = forge_of(source.origin.submodule_base)
    return RangeListed(
        RangeListed.shorten([history.old, *reversed(list(history.parents))]),
        any(len(parents) > 1 for parents in history.parents.values()) or bool(history.merge_bases),
        forge,
        RangeListed.shorten(
            _made_here(source, history) + _unpushed(source, history) if forge else []
        ),
    )


def find_pull_requests(
    source: Source, history: History, culprits: Sequence[Culprit]
) -> PullRequestsFound:
    """A culprit names its pull request itself, or else the merge that brought it in does."""
    numbers = {}
    if forge := forge_of(source.origin.submodule_base):
        for commit in (culprit.commit for culprit in culprits):
            messages = (
                source.mirror.git("log", "-1", "--no-show-signature", "--format=%B", it, "--")
                for it in (commit, *_merges_of(commit, history))
            )
            if number := next(filter(None, map(forge.pull_request_in, messages)), None):
                numbers[commit] = number
    return PullRequestsFound(numbers)


def _merges_of(commit: str, history: History) -> list[str]:
    """The merge that brought it to the new end's line of first parents, if it was not on it."""
    reaching = {commit}
    for child, parents in reversed(list(history.parents.items())):
        if reaching.intersection(parents):
            reaching.add(child)
    at = history.new
    while (parents := history.parents.get(at, ())) and parents[0] in reaching:
        at = parents[0]
    return [at] if at != commit else []


def _made_here(source: Source, history: History) -> list[str]:
    """Such as those that stand for release archives, or for a working tree."""
    author = f"--author=<{GIT_VARIABLES['GIT_AUTHOR_EMAIL']}>"
    walk = (history.new, history.old, "--not", f"{history.old}^@", "--")
    return source.mirror.git("rev-list", author, *walk).split()


def _unpushed(source: Source, history: History) -> list[str]:
    """Those that the user's clone knows the forge to lack. With nothing fetched, it cannot know."""
    if source.origin.local is None:
        return []
    theirs = Repository(source.origin.local)
    if not theirs.ask("for-each-ref", "--count=1", "refs/remotes/origin"):
        return []
    ends = (history.old, history.new)
    return (theirs.ask("rev-list", *ends, "--not", "--remotes=origin", "--") or "").split()
