"""The remote of the user's shallow clone, from which the mirror gets the history that it lacks."""

from contextlib import nullcontext

from stackbisect.config.project import is_url
from stackbisect.progress import Progress
from stackbisect.redaction import redact
from stackbisect.sources.mirror import ALL_TAGS, fetch, is_out_of_reach, reach
from stackbisect.sources.repository import Repository

_BY_HAND = "run `git fetch --unshallow --tags` there, or give --repo a URL."


class Upstream:
    """Asked only when a revision or a range needs it, and never again once it has failed."""

    def __init__(self, clone: Repository, progress: Progress | None) -> None:
        self._progress = progress
        remotes = clone.git("remote").split()
        self.remote = "origin" if "origin" in remotes or not remotes else remotes[0]
        url = clone.ask("remote", "get-url", "--", self.remote)
        self._url = url if not url or is_url(url) else str(clone.path / url)
        self._failure = ""

    @property
    def advice(self) -> str:
        """For what is missing after `deepen`."""
        if self._failure:
            return f"It is a shallow clone, and {self._failure}: {_BY_HAND}"
        return f"It is a shallow clone; {redact(self._url or '')} was asked too."

    def deepen(self, mirror: Repository) -> None:
        if not self._failure:
            self._failure = redact(self._why_not_fetched(mirror))

    def _why_not_fetched(self, mirror: Repository) -> str:
        if not self._url:
            return "it has no remote"
        if is_out_of_reach(self._url):
            return f"{self._url} is not asked while offline"
        if (answer := reach(self._url)).ok:
            refspecs = [f"+refs/heads/*:refs/remotes/{self.remote}/*", ALL_TAGS]
            label = f"fetching older commits from {redact(self._url)}"
            with self._progress.activity(label) if self._progress else nullcontext():
                answer = fetch(mirror, self._url, refspecs, prune=False, deepen=True)
        if answer.ok:
            return ""
        detail = answer.output.strip().partition("\n")[0] or answer.last_lines()
        return f"{self._url} gave no more ({detail})"
