"""Notices a `--build` that installs outside its checkout, as `pip install .` does.

A repeat then tests whichever revision was built last, and the search would take that for
flakiness. So the passing end is run again while a failing revision is the last one built: if it
now fails, builds replace each other.
"""

from collections import defaultdict

from stackbisect.search.model import Options, Status, Trial


class Isolation:
    def __init__(self, passing_end: str, options: Options) -> None:
        self.passing_end = passing_end
        self.broken = False
        self._seen: dict[str, list[Status]] = defaultdict(list)
        self._passes = 0
        self._passes_if_flaky = options.passes_to_rule_out

    def record(self, trial: Trial, last_built: str | None) -> None:
        if trial.commit == self.passing_end != last_built and self._passed_when_fresh():
            self.broken |= trial.status is Status.FAILED or (
                trial.status is Status.TIMED_OUT and self._does(last_built, Status.TIMED_OUT)
            )
            self._passes += self._fails(last_built)
        self._seen[trial.commit].append(trial.status)

    def wants_a_run(self, last_built: str | None) -> bool:
        """Whether to run the passing end now."""
        return self.unproven and self._fails(last_built)

    @property
    def unproven(self) -> bool:
        flaky = any(self._fails(it) and self._does(it, Status.PASSED) for it in list(self._seen))
        needed = self._passes_if_flaky if flaky else 1
        return self._passed_when_fresh() and not self.broken and self._passes < needed

    def _passed_when_fresh(self) -> bool:
        return self._seen[self.passing_end][:1] == [Status.PASSED]

    def _fails(self, commit: str | None) -> bool:
        return self._does(commit, Status.FAILED) or self._does(commit, Status.TIMED_OUT)

    def _does(self, commit: str | None, status: Status) -> bool:
        return status in self._seen.get(commit or "", ())
