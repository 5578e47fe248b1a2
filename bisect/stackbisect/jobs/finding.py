"""A concluded bisection whose workbench is still open, for the work that follows it."""

from dataclasses import dataclass

from stackbisect.jobs.bisect_ends import Ends
from stackbisect.jobs.bisect_trials import Trials
from stackbisect.jobs.setup import Setup
from stackbisect.record.directory import RunDirectory
from stackbisect.search.model import Conclusion, History, Options


@dataclass(frozen=True)
class Finding:
    setup: Setup
    run: RunDirectory
    trials: Trials
    history: History
    options: Options
    ends: Ends
    conclusion: Conclusion
