"""Runs a bisection: checks both ends, searches, and records the conclusion."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stackbisect.config.cell import Cell
from stackbisect.journal.directory import RunDirectory
from stackbisect.journal.events.bisection import (
    BisectionConcluded,
    BisectionPlanned,
    KernelRole,
    PullRequestsFound,
    RangeListed,
)
from stackbisect.journal.events.trials import BuildEnded
from stackbisect.model.observation import Device
from stackbisect.model.wording import count
from stackbisect.probes.base import Probe
from stackbisect.report.writer import write_report
from stackbisect.runner.context import RunContext
from stackbisect.runner.recording import recorded_run
from stackbisect.runner.trials import open_runner
from stackbisect.search.model import Conclusion, Culprit, Find, History, Options, Outcome
from stackbisect.sources.forge import forge_of
from stackbisect.sources.landmarks import Landmarks
from stackbisect.sources.patches import Patch
from stackbisect.sources.repository import GIT_VARIABLES, Repository
from stackbisect.sources.source import Source
from stackbisect.workflows.bisect.check import Answer, search_with_one_check
from stackbisect.workflows.bisect.ends import Ends, raise_if_machine_failed
from stackbisect.workflows.bisect.loop import Round, SharedSearch
from stackbisect.workflows.bisect.progress import TrialPrinter
from stackbisect.workflows.bisect.result import Bisection, read_bisection
from stackbisect.workflows.bisect.shortcuts import allow_shortcuts
from stackbisect.workflows.bisect.stepping import Stepping
from stackbisect.workflows.bisect.trials import Patterns, Trials
from stackbisect.workflows.bisect.view import build_report

_DESCRIBED_CANDIDATES = 50
_MOST_ENDS = 4  # Each costs a search.


@dataclass(frozen=True)
class OpenRange:
    """A range of which only the failing end is known. `between` reads it once both are."""

    landmarks: Landmarks
    between: Callable[[str, str], History]


@dataclass(frozen=True)
class Request:
    """What to bisect, in which cell, and with which probes."""

    history: History | OpenRange
    cell: Cell
    probes: Sequence[Probe]
    options: Options
    patterns: Patterns
    out: Path | None = None
    rebuild: bool = False
    device: Device | None = None
    shortcuts: bool = True


@dataclass(frozen=True)
class Finding:
    """A concluded bisection, with its runner still open for the explanation and reproducer."""

    context: RunContext
    run: RunDirectory
    trials: Trials
    history: History
    options: Options
    ends: Ends
    conclusion: Conclusion


def bisect(context: RunContext, request: Request, then: Callable[[Finding], None]) -> Bisection:
    """Runs a bisection in a run directory, and returns its result.

    `then` is called once the conclusion is in the journal and the reports, if there was a range.
    """
    span, options = request.history, request.options
    with recorded_run("bisect", context, request.out, build_report) as run:
        context.progress.say(f"source: {context.source.description}")
        if isinstance(span, History):
            _announce(context, span, options, run)
        with open_runner(context, request.cell, run) as runner:
            runner.rebuilds, runner.may_be_timed = request.rebuild, options.by_metric
            printer = TrialPrinter(context.progress)
            shared = SharedSearch(run, runner, options, request.patterns, request.device, printer)
            if isinstance(span, History):
                _follow_up(context, span, _search(shared, context, request, span), then)
            else:
                _step_and_search(shared, context, request, span, then)
    return read_bisection(run)


def _search(shared: SharedSearch, context: RunContext, request: Request, span: History) -> Answer:
    if request.shortcuts:
        allow_shortcuts(shared.new_trials(context), span, request.probes)
    if shared.options.jobs == 1:  # More keep the cores busy by themselves.
        shared.runner.allow_builds_ahead()
    answer = search_with_one_check(Round(shared, context, span, request.probes))
    shared.runner.end_shortcuts()
    shared.runner.end_builds_ahead()
    return answer


def _step_and_search(
    shared: SharedSearch,
    context: RunContext,
    request: Request,
    span: OpenRange,
    then: Callable[[Finding], None],
) -> None:
    """Searches from an end that passes, and steps on if the search finds the failure there too.

    That happens where a flaky failure spared the end, or a release's branch has its own fix.
    """
    stepping = Stepping(shared, context, span.landmarks, request.probes)
    for number, end in enumerate(stepping.passing_ends(), start=1):
        old, new = (end, span.landmarks.start)[:: -1 if shared.options.find is Find.FIX else 1]
        history = span.between(old, new)
        _announce(context, history, shared.options, shared.run)
        answer = _search(shared, context, request, history)
        if answer.conclusion.outcome is not Outcome.NO_REGRESSION or number == _MOST_ENDS:
            _follow_up(context, history, answer, then)
            return
        context.progress.say(f"the failure lies beyond {context.source.label(end)} after all")
        if answer.context.spec.overlays != context.spec.overlays:
            shared.runner.lay(context.spec.overlays)
    _append_conclusion(context, shared.run, stepping.conclusion())


def _follow_up(
    context: RunContext, history: History, answer: Answer, then: Callable[[Finding], None]
) -> None:
    last, run, options = answer.round, answer.round.shared.run, answer.round.shared.options
    conclusion = _record(context, run, history, last, answer.conclusion)
    write_report(run, build_report)
    own = tuple(it for it in conclusion.culprits if it.commit not in answer.from_other_checks)
    conclusion = replace(conclusion, culprits=own)
    then(Finding(answer.context, run, last.trials, last.history, options, last.ends, conclusion))


def _record(
    context: RunContext, run: RunDirectory, history: History, last: Round, conclusion: Conclusion
) -> Conclusion:
    """Journals the conclusion, with what the patches add to it, and returns that."""
    conclusion = allow_for_patches(
        conclusion,
        context.spec.patches,
        run.journal.read(BuildEnded),
        lambda commit: history.parents.get(commit, ()),
        last.ends.passing.commit,
    )
    if conclusion.outcome is Outcome.NOT_REPRODUCED and (why := last.trials.without_gpus):
        unseen = f" The check had no GPU ({why}), so a fault on GPUs would not have shown."
        conclusion = replace(conclusion, reason=conclusion.reason + unseen)
    raise_if_machine_failed(last.ran, [last.history.old, last.history.new])
    run.journal.append(find_pull_requests(context.source, history, conclusion.culprits))
    _append_conclusion(context, run, conclusion)
    return conclusion


def _append_conclusion(context: RunContext, run: RunDirectory, conclusion: Conclusion) -> None:
    named = tuple(map(context.source.mirror.describe, _named_commits(conclusion)))
    run.journal.append(BisectionConcluded(conclusion, named))


def _announce(context: RunContext, history: History, options: Options, run: RunDirectory) -> None:
    source = context.source
    old, new = source.mirror.describe(history.old), source.mirror.describe(history.new)
    size = len(history.parents)
    project, find = context.spec.project, options.find
    roles = tuple(KernelRole(**it.model_dump()) for it in project.kernels)
    run.journal.append(
        BisectionPlanned(project.name, source.description, find, old, new, size, roles)
    )
    run.journal.append(list_range(source, history))
    context.progress.say(f"range: {old.label} to {new.label}, {count(size, 'revision')}")


def _named_commits(conclusion: Conclusion) -> list[str]:
    failures = filter(None, [conclusion.failure, *conclusion.adjacent_failures])
    named = [
        *(culprit.commit for culprit in conclusion.culprits),
        *conclusion.candidates[:_DESCRIBED_CANDIDATES],
        *(failure.first_seen for failure in failures),
    ]
    return list(dict.fromkeys(named))


def list_range(source: Source, history: History) -> RangeListed:
    """Returns the event that lists the range's commits, and which of them the forge lacks."""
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
    """Finds each culprit's pull request, in its message or that of the merge that brought it."""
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
    """Returns the merge that brought the commit into the new end's first-parent line, if any."""
    reaching = {commit}
    for child, parents in reversed(list(history.parents.items())):
        if reaching.intersection(parents):
            reaching.add(child)
    at = history.new
    while (parents := history.parents.get(at, ())) and parents[0] in reaching:
        at = parents[0]
    return [at] if at != commit else []


def _made_here(source: Source, history: History) -> list[str]:
    """Returns the commits that stackbisect made, as for release archives or a working tree."""
    author = f"--author=<{GIT_VARIABLES['GIT_AUTHOR_EMAIL']}>"
    walk = (history.new, history.old, "--not", f"{history.old}^@", "--")
    return source.mirror.git("rev-list", author, *walk).split()


def _unpushed(source: Source, history: History) -> list[str]:
    """Returns the commits that the user's clone has not pushed.

    A clone that has fetched nothing cannot tell, and gives none.
    """
    if source.origin.local is None:
        return []
    theirs = Repository(source.origin.local)
    if not theirs.ask("for-each-ref", "--count=1", "refs/remotes/origin"):
        return []
    ends = (history.old, history.new)
    return (theirs.ask("rev-list", *ends, "--not", "--remotes=origin", "--") or "").split()


def allow_for_patches(
    conclusion: Conclusion,
    patches: Sequence[Patch],
    builds: Sequence[BuildEnded],
    parents: Callable[[str], Sequence[str]],
    passing_end: str,
) -> Conclusion:
    """Qualifies the conclusion where a --pick or --patch may be the cause, or changed nothing."""
    for patch in patches:
        patched = {it.commit for it in builds if patch.name in (f.name for f in it.fixups)}
        conclusion = _allow_for(conclusion, patch, patched, parents, passing_end)
    return conclusion


def _allow_for(
    conclusion: Conclusion,
    patch: Patch,
    patched: set[str],
    parents: Callable[[str], Sequence[str]],
    passing_end: str,
) -> Conclusion:
    note = ""
    for culprit in (it.commit for it in conclusion.culprits):
        if culprit in patched and not patched.issuperset(parents(culprit)):
            reason = (
                f"{conclusion.reason} But {culprit} was built with {patch.name}, which its parent "
                "did not take, so either of the two may be the cause."
            )
            candidates = (*conclusion.candidates, *filter(None, [patch.commit]))
            return replace(
                conclusion, outcome=Outcome.RANGE, reason=reason, culprits=(), candidates=candidates
            )
    if not patched:
        note = f" {patch.name} changed none of the revisions that were built."
    elif conclusion.outcome is Outcome.NO_REGRESSION and passing_end in patched:
        note = f" {passing_end} was built with {patch.name}, which may itself be the cause."
    return replace(conclusion, reason=conclusion.reason + note)
