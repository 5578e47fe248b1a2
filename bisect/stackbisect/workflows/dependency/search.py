"""Makes one search inside a dependency: an ordinary bisection, in a run directory of its own.

Its answer counts only if its ends are seen to behave as the culprit and its parent do.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from stackbisect.journal.directory import RunDirectory
from stackbisect.journal.events.bisection import BisectionConcluded, BisectionPlanned
from stackbisect.journal.events.dependency import INSIDE, LookedInside, Through
from stackbisect.journal.events.environment import AxisPlanned
from stackbisect.journal.events.trials import EnvironmentReady, TrialRan
from stackbisect.model.errors import StackbisectError, UsageError
from stackbisect.model.observation import Verdict
from stackbisect.model.wording import count
from stackbisect.probes.base import Probe
from stackbisect.report.writer import ReportBuilder, write_report
from stackbisect.runner.context import RunContext
from stackbisect.runner.recording import recorded_run
from stackbisect.search.model import Conclusion, Find, History, Options, Outcome
from stackbisect.sources.source import Source
from stackbisect.workflows.bisect.ends import Ends, check_ends
from stackbisect.workflows.bisect.inside import read_inside
from stackbisect.workflows.bisect.loop import SearchLoop
from stackbisect.workflows.bisect.result import read_bisection
from stackbisect.workflows.bisect.run import Finding, find_pull_requests, list_range
from stackbisect.workflows.bisect.trials import Patterns, TrialsOn
from stackbisect.workflows.bisect.view import build_report
from stackbisect.workflows.dependency.runner import DependencyRunner, Placing
from stackbisect.workflows.environment.axis_search import as_commits, of_releases
from stackbisect.workflows.environment.view import build_axis_report
from stackbisect.workflows.explain.trials import Budget

_DESCRIBED_CANDIDATES = 50
_ONE_ROUND = 0.7  # The confidence that one fresh run of each side gives.


class DeadEndError(Exception):
    """A search inside a dependency can have no answer. The text is a clause that says why."""


@dataclass(frozen=True)
class Lead:
    """What the search that named the culprit has established.

    `passing` and `failing` are its trials on the two sides of the culprit.
    """

    context: RunContext
    run: RunDirectory
    build_report: ReportBuilder
    probe: Probe
    options: Options
    patterns: Patterns
    conclusion: Conclusion
    passing: Sequence[TrialRan]
    failing: Sequence[TrialRan]
    budget: Budget

    @contextmanager
    def looking_inside(
        self, subject: str, through: Through, is_submodule: bool = False
    ) -> Iterator["Search"]:
        """Yields a search. Whatever goes wrong in the block ends only that search, and is
        journalled as its obstacle."""
        journal = self.run.journal
        number = (
            1 + Counter(it.event.through for it in read_inside(self.run.path, journal))[through]
        )
        name = f"{through}-{number}" if number > 1 else str(through)
        journal.append(event := LookedInside(name, subject, through, is_submodule))
        try:
            yield Search(self, event)
        except Exception as error:  # The culprit stands whatever happens here.
            why = error.cause if isinstance(error, StackbisectError) else str(error)
            journal.append(replace(event, obstacle=" ".join(why.split()) or repr(error)))
            self.context.progress.say(read_inside(self.run.path, journal)[-1].headline)
        finally:
            write_report(self.run, self.build_report)

    def what_is_left(self) -> Options:
        """Returns the options with the runs that remain, or raises DeadEndError if none do."""
        options, journal = self.options, self.run.journal
        spent = len(journal.read(TrialRan))
        spent += sum(it.run_count for it in read_inside(self.run.path, journal))
        if options.max_runs is not None and spent + 2 >= options.max_runs:
            raise DeadEndError("the budget of --max-runs is spent")
        if options.max_seconds and time.monotonic() - self.context.started >= options.max_seconds:
            raise DeadEndError("the budget of --max-time is spent")
        return replace(options, max_runs=options.max_runs and options.max_runs - spent, jobs=1)


@dataclass
class Search:
    """One search inside a dependency. It raises DeadEndError if it finds nothing."""

    lead: Lead
    event: LookedInside
    has_answer: bool = False

    def of_commits(
        self,
        source: Source,
        history: History,
        find: Find,
        placing: Placing,
        then: Callable[[Finding], None],
    ) -> None:
        """Bisects commits of `source`, and calls `then` while the run is still open."""
        context, mirror = replace(self.lead.context, source=source), source.mirror
        with self._recorded("bisect", context, build_report, placing) as run:
            old, new = mirror.describe(history.old), mirror.describe(history.new)
            plan = (self.event.subject, source.description, find, old, new, len(history.parents))
            run.journal.append(BisectionPlanned(*plan))
            run.journal.append(list_range(source, history))
            runner = DependencyRunner(placing, run, source.label)
            conclusion, finding = self._conclude(context, run, runner, history, find)
            run.journal.append(find_pull_requests(source, history, conclusion.culprits))
            failures = filter(None, [conclusion.failure, *conclusion.adjacent_failures])
            named = dict.fromkeys(
                [
                    *(it.commit for it in conclusion.culprits),
                    *conclusion.candidates[:_DESCRIBED_CANDIDATES],
                    *(it.first_seen for it in failures),
                ]
            )
            run.journal.append(BisectionConcluded(conclusion, tuple(map(mirror.describe, named))))
            if finding:
                write_report(run, build_report)
                write_report(self.lead.run, self.lead.build_report)
                then(finding)
        if finding is None:
            raise DeadEndError(read_bisection(run).reason)

    def of_releases(self, versions: Mapping[str, str], find: Find, placing: Placing) -> str:
        """Bisects releases, given by their labels from the old end to the new. Returns the
        culprit's label."""
        context, labels, subject = self.lead.context, list(versions), self.event.subject
        infos = as_commits(labels)
        history = History(labels[0], labels[-1], {it.commit: it.parents for it in infos[:0:-1]})
        with self._recorded("axis", context, build_axis_report, placing) as run:
            commit, cell = placing.commit_for(labels[0]), placing.runner.stack.cell.id
            revision, project = context.source.label(commit), context.spec.project.name
            run.journal.append(AxisPlanned(subject, cell, commit, revision, dict(versions)))
            plan = (project, context.source.description, find, infos[0], infos[-1], len(infos) - 1)
            run.journal.append(BisectionPlanned(*plan))
            runner = DependencyRunner(placing, run, str)
            conclusion = of_releases(self._conclude(context, run, runner, history, find)[0])
            run.journal.append(BisectionConcluded(conclusion, infos))
        if not conclusion.culprits:
            raise DeadEndError(conclusion.reason)
        return conclusion.culprits[0].commit

    @contextmanager
    def _recorded(
        self, workflow: str, context: RunContext, report: ReportBuilder, placing: Placing
    ) -> Iterator[RunDirectory]:
        lead, event, stack = self.lead, self.event, placing.runner.stack
        lead.what_is_left()
        context.progress.say(f"searching the {event.through} of {event.subject}")
        with recorded_run(workflow, context, lead.run.path / INSIDE / event.name, report) as run:
            run.journal.append(EnvironmentReady(stack.cell.id, stack.lock, 0, ""))
            yield run

    def _conclude(
        self,
        context: RunContext,
        run: RunDirectory,
        runner: DependencyRunner,
        history: History,
        find: Find,
    ) -> tuple[Conclusion, Finding | None]:
        lead = self.lead
        options, device = replace(lead.what_is_left(), find=find), lead.failing[0].device
        trials: TrialsOn[Any] = TrialsOn(context, runner, options, lead.patterns, device)
        if len(history.parents) > 1:
            context.progress.say(f"range: {count(len(history.parents), 'revision')}")
        order = [history.old, history.new][:: -1 if find is Find.FIX else 1]
        try:
            ends = check_ends(context, trials, [lead.probe], order, run)
        except UsageError as error:
            return Conclusion(Outcome.INCONCLUSIVE, error.cause), None
        if why := _why_unlike(lead, ends):
            return Conclusion(Outcome.INCONCLUSIVE, why), None
        # The two releases are confirmed already, and so will the lines be that come of their files.
        is_known = self.event.through is Through.FILES and _is_steady(lead)
        asked = replace(options, confidence=min(options.confidence, _ONE_ROUND if is_known else 1))
        found = SearchLoop(context, trials, ends, history, asked, run.replay).conclude()
        if not found.culprits:
            return found, None
        if is_known:
            sure = min(it.confidence for it in lead.conclusion.culprits)
            found = replace(found, culprits=(replace(found.culprits[0], confidence=sure),))
        if not _is_the_same_change(lead, found, find):
            return Conclusion(Outcome.INCONCLUSIVE, "its ends differ, but in another way"), None
        self.has_answer = True
        return found, Finding(context, run, trials, history, options, ends, found)


def _why_unlike(lead: Lead, ends: Ends) -> str:
    """Returns how an end departs from what its side of the culprit does in every run, if one does.

    Where that side varies, one run says nothing, and the search has to find out.
    """
    for trial, earlier in ((ends.passing, lead.passing), (ends.failing, lead.failing)):
        usual, seen = {_ending(lead, it) for it in earlier}, trial.observation
        if (
            len(usual) == 1
            and _ending(lead, trial) not in usual
            and seen.verdict is not Verdict.INFRA
        ):
            if seen.verdict is Verdict.PASS:
                return f"{trial.label} passes here, unlike {earlier[0].label}"
            return f"{trial.label} does not behave as {earlier[0].label} does: {seen.summary}"
    return ""


def _is_steady(lead: Lead) -> bool:
    """Returns whether the culprit brings a failure, and each side ended alike in all its runs."""
    endings = ({_ending(lead, it) for it in side} for side in (lead.passing, lead.failing))
    return bool(lead.conclusion.failure) and all(len(it) == 1 for it in endings)


def _ending(lead: Lead, trial: TrialRan) -> tuple[bool, str]:
    seen = trial.observation
    passed = seen.verdict is Verdict.PASS
    return passed, "" if passed or lead.options.any_failure else seen.signature


def _is_the_same_change(lead: Lead, found: Conclusion, find: Find) -> bool:
    """Returns whether a search found the failure that the culprit brings, or its change of the
    metric, in the same direction."""
    sought = lead.conclusion
    if sought.failure and found.failure:
        tests = [{test for it in each.culprits for test in it.tests} for each in (sought, found)]
        is_alike = found.failure.signature == sought.failure.signature or tests[0] & tests[1]
        return bool(is_alike) or lead.options.any_failure
    if sought.change and found.change:
        rise = [it.after > it.before for it in (sought.change, found.change)]
        return (rise[0] == rise[1]) == (find is lead.options.find)
    return False


def opposite(find: Find) -> Find:
    """Returns what is sought where a range is searched from its other end, as after a downgrade."""
    return Find.REGRESSION if find is Find.FIX else Find.FIX
