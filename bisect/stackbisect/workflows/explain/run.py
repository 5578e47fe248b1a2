"""Explains a culprit: what it changed in the build, its guilty lines, and a checked patch."""

import re
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from stackbisect.builds.builders import Build, InPlaceBuilder
from stackbisect.builds.difference import Built, compare_builds
from stackbisect.builds.isolation.pristine import as_built
from stackbisect.journal.events.bisection import (
    BuildsCompared,
    ExplanationEnded,
    ExplanationStarted,
    FixChecked,
    Lines,
    LinesNarrowed,
    TwinsSought,
    VariantChecked,
    VariantTried,
)
from stackbisect.journal.events.trials import BuildEnded, TrialRan
from stackbisect.model.errors import InfraError
from stackbisect.model.wording import count, duration
from stackbisect.report.writer import write_report
from stackbisect.runner.trials import TrialRunner
from stackbisect.search.model import Find
from stackbisect.search.shrink.cause import Narrowed, Narrowing
from stackbisect.search.shrink.judges import Side
from stackbisect.search.shrink.minimal import Answer, BudgetSpentError
from stackbisect.sources.changes import Change, FileDiff, changes_with, edits_of
from stackbisect.sources.partial import PartialCommits, carry_over, write_patch
from stackbisect.sources.repository import Repository
from stackbisect.workflows.bisect.run import Finding
from stackbisect.workflows.bisect.view import build_report
from stackbisect.workflows.explain.breakage import Breakage
from stackbisect.workflows.explain.coherence import Coherence
from stackbisect.workflows.explain.diff import (
    CulpritDiff,
    NotInTheFilesError,
    list_lines,
    remember_keys_in,
    weigh_edits,
)
from stackbisect.workflows.explain.names import find_ties
from stackbisect.workflows.explain.trials import Budget, PartTrials
from stackbisect.workflows.explain.twins import InVariant, find_look_alikes, find_twins

FIX_FILE = "fix.patch"
_SECONDS_BETWEEN_REPORTS = 5
_KNOWN = {Answer.YES: True, Answer.NO: False}
_NOT_IN_THE_FILES = (
    "No lines are named: the same files behave differently in another commit, so the check "
    "depends on more than the files, such as the commit's ID, tag or message."
)
_NO_PARENT_DIFFERS = (
    "No lines are named, as no parent of the commit was seen to behave differently."
)


@dataclass(frozen=True)
class Cure:
    """Three commits: `cured` is `failing` with as little of `passing` as makes it pass.

    `variants` are those that the usual build's guilty lines alone did not cure. If it is
    `confirmed`, repeats have shown that `cured` passes.
    """

    failing: str
    cured: str
    passing: str
    variants: tuple[InVariant, ...]
    confirmed: bool


def explain(finding: Finding, budget: Budget, used: Collection[str] = ()) -> None:
    """Finds the guilty lines of each culprit within the budget, and writes fix.patch. `used` are
    the files that the check was seen to import, which are tried first.

    Trouble here leaves the commit's verdict standing, so it is reported and not raised.
    """
    journal, trials = finding.run.journal, PartTrials(finding, budget)
    so_far = (len(journal.read(TrialRan)), len(journal.read(BuildEnded)))
    journal.append(ExplanationStarted(*so_far, budget.trials, budget.seconds))
    limits = f"{count(budget.trials, 'trial')} or {duration(budget.seconds)}"
    finding.context.progress.say(f"looking for the lines, for at most {limits}")
    finding.context.progress.expect(0)
    stopped = "The search for the lines was interrupted."
    try:
        culprits, cures = finding.conclusion.culprits, []
        for culprit in culprits:
            trials.follow(culprit.tests, culprit.commit)
            if parent := trials.differing_parent(culprit.commit):
                cures.append(_narrow(finding, trials, culprit.commit, parent, used))
        trials.follow([test for it in culprits for test in it.tests], culprits[0].commit)
        _write_fix(finding, trials, [cure for cure in cures if cure])
        stopped = trials.stopped if cures else _NO_PARENT_DIFFERS
    except NotInTheFilesError:
        stopped = _NOT_IN_THE_FILES
    except (InfraError, OSError) as error:
        stopped = f"The search for the lines failed: {error}"
    finally:
        journal.append(ExplanationEnded(trials.seconds, stopped))
        write_report(finding.run, build_report)
        finding.trials.printer.sum_up()


def _narrow(
    finding: Finding, trials: PartTrials, culprit: str, parent: str, used: Collection[str]
) -> Cure | None:
    """Narrows the culprit's diff to its guilty lines, and journals each improvement.

    A merge is compared with one parent, so its diff is all that it brought in.
    """
    mirror, is_fix = finding.context.source.mirror, finding.options.find is Find.FIX
    failing, passing = (parent, culprit) if is_fix else (culprit, parent)
    commits = PartialCommits(mirror, parent, culprit)
    remember_keys_in(mirror, parent, culprit)
    whole = Lines(len(commits.edits), len(commits.files))
    about = (culprit, parent, mirror.label(parent), whole)
    report_due = time.monotonic() + _SECONDS_BETWEEN_REPORTS

    def record(result: Narrowed[Change]) -> None:
        nonlocal report_due
        standing = (result.minimal, result.confirmed, result.alone)
        causes = tuple(list_lines(it, mirror) for it in result.causes)
        finding.run.journal.append(
            LinesNarrowed(*about, list_lines(result.cure, mirror), *standing, causes)
        )
        if time.monotonic() >= report_due:  # For whoever watches, and in case of a kill.
            write_report(finding.run, build_report)
            report_due = time.monotonic() + _SECONDS_BETWEEN_REPORTS

    record(Narrowed(tuple(changes_with(commits.files, commits.edits))))
    built = _compare_builds(finding, parent, culprit, commits.files)
    if not commits.edits:
        return None
    seen = (it.observation for it in trials.earlier if it.commit == failing)
    symptom = next((it for it in seen if it.verdict.is_failure), None)
    suspicion = weigh_edits(mirror, failing, commits.files, symptom, built, used)
    imported = [it for it in commits.files if it.path in used]
    coherence = Coherence(mirror, imported, (failing, passing)) if imported else None
    breakage = None if used else Breakage(mirror, commits.files, parent, culprit)
    subject = CulpritDiff(commits, suspicion, trials, failing, passing, is_fix, coherence, breakage)
    subject.follow(breakage.ties() if breakage else find_ties(mirror, imported, not is_fix))
    narrowing = Narrowing(subject, record, entangled=bool(used))
    try:
        with suppress(BudgetSpentError):
            narrowing.narrow(with_causes=not is_fix)
    except NotInTheFilesError:
        record(Narrowed(()))
        raise
    tried = _seek_twins(finding, trials, culprit, subject, narrowing.result)
    undone = [*narrowing.result.cure, *(twin for it in tried for twin in it.twins)]
    uncured = tuple(it for it in tried if it.fails is Answer.YES)
    confirmed = narrowing.result.confirmed and len(undone) == len(narrowing.result.cure)
    return Cure(failing, subject.cured(undone), passing, uncured, confirmed)


def _seek_twins(
    finding: Finding, trials: PartTrials, culprit: str, diff: CulpritDiff, found: Narrowed[Change]
) -> list[InVariant]:
    """Tries the lines that look like the guilty ones in the project's variants, and journals it."""
    if not (found.minimal and found.confirmed):
        return []
    if not (look_alikes := find_look_alikes(diff.commits.files, found.cure)):
        return []
    tried = find_twins(diff, trials, found.cure, look_alikes)
    guilty = edits_of(it for group in (*found.causes, *(it.twins for it in tried)) for it in group)
    unproven = [it for it in look_alikes if guilty.isdisjoint(it.edits)]
    listed = partial(list_lines, mirror=finding.context.source.mirror)
    variants = tuple(
        VariantTried(it.variant.name, it.variant.title, _KNOWN.get(it.fails), listed(it.twins))
        for it in tried
    )
    finding.run.journal.append(TwinsSought(culprit, variants, list_lines(unproven)))
    return tried


def _compare_builds(
    finding: Finding, parent: str, culprit: str, files: Sequence[FileDiff]
) -> BuildsCompared | None:
    """Compares the culprit's build with its parent's, and journals the differences.

    Returns None where nothing is built, or a side does not build.
    """
    runner = finding.trials.runner
    if not isinstance(runner, TrialRunner) or not runner.builder.compiler.recipe.command:
        return None
    builds = {commit: runner.built(commit) or runner.build(commit) for commit in (parent, culprit)}
    if any(build.failure for build in builds.values()):
        return None
    in_place = isinstance(runner.builder, InPlaceBuilder)
    sides = (side for file in files for side in (file.old, file.new) if side and in_place)
    with finding.context.progress.activity("comparing the two builds"):
        before, after = map(_built, builds.values())
        compared = compare_builds(culprit, before, after, {side.path for side in sides})
    if in_place and compared.unchanged:
        made_here = Repository(after.files).ask("ls-files", "--others", "--directory")
        if runner.rebuilds or not made_here:  # What it makes is elsewhere, and cannot be seen.
            return None
    finding.run.journal.append(compared)
    write_report(finding.run, build_report)
    return compared


def _built(build: Build) -> Built:
    return Built(as_built(build.directory), build.directory, build.commands)


def _write_fix(finding: Finding, trials: PartTrials, cures: Sequence[Cure]) -> None:
    """Writes fix.patch for the failing end, and checks that the end then passes.

    A patch that does not fit that end is written for the revisions where its lines were found.
    """
    if not cures:
        return
    mirror, journal, end = finding.context.source.mirror, finding.run.journal, finding.ends.failing
    patched: str | None = end.commit
    for cure in cures:
        if patched == cure.failing:
            patched = cure.cured
        elif patched:
            patched = carry_over(mirror, cure.failing, cure.cured, patched)
    # A merge that changes nothing means that the end has undone these lines itself.
    at_end = write_patch(mirror, end.commit, patched) if patched else b""
    patch = at_end or b"".join(write_patch(mirror, it.failing, it.cured) for it in cures)
    (finding.run.path / FIX_FILE).write_bytes(patch)
    moves_submodule = bool(re.search(rb"(?m)^(index \S+|(new|deleted) file mode) 160000$", patch))
    uncured = {it.variant.name: it for cure in cures for it in cure.variants}
    variants = {name: VariantChecked(name, it.variant.title) for name, it in uncured.items()}
    written = FixChecked(FIX_FILE, end.label, bool(at_end), moves_submodule=moves_submodule)
    written = replace(written, variants=tuple(variants.values()))
    journal.append(written)
    if not (patched and at_end):
        return
    title, passing = f"{end.label} with {FIX_FILE}", cures[0].passing
    with suppress(BudgetSpentError):
        passes: bool | None
        is_the_cure = patched == cures[0].cured and len(finding.conclusion.culprits) == 1
        if is_the_cure and cures[0].confirmed:
            passes, seen = True, trials.last[patched].observation.summary
        else:
            passes, seen = _check(trials, patched, title, end.commit, passing)
        journal.append(written := replace(written, passes=passes, seen=seen))
        for name, it in uncured.items():
            commit = trials.in_variant(patched, it.variant)
            passes, seen = _check(
                trials, commit, f"{title} and {it.variant.title}", it.commit, passing
            )
            if passes and trials.lost_its_variant(commit, it.commit, it.variant):
                passes, seen = None, f"a fix-up of that variant does not fit {end.label}"
            variants[name] = replace(variants[name], passes=passes, seen=seen)
            journal.append(replace(written, variants=tuple(variants.values())))


def _check(
    trials: PartTrials, patched: str, title: str, failing: str, passing: str
) -> tuple[bool | None, str]:
    """Returns whether a patched commit passes, or None if unknown, and what its last run saw."""
    trials.admit(patched, title, confirms=True)
    answer = trials.judge(failing, passing).is_on(Side.PASSING, patched, sure=True)
    seen = trials.last[patched].observation
    is_known = answer is not Answer.UNKNOWN or seen.verdict.is_failure
    return answer is Answer.YES if is_known else None, seen.summary
