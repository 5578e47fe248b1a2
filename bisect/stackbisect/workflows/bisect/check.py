"""Keeps a check that is committed beside the code from deciding the answer.

Where an end lacks the check, or the commit that was found changes it, the newer check is carried
over the range and the search goes on. Each version of the check runs under a name of its own, such
as `run@v1.2`, so that its trials are never counted with those of another.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stackbisect.journal.events.bisection import CheckCarried, ProbeChosen, carried_name
from stackbisect.journal.events.trials import TrialRan
from stackbisect.model.observation import Observation, Obstacle, Verdict
from stackbisect.model.wording import some_of
from stackbisect.probes.base import Probe
from stackbisect.probes.commands import PytestSelection, ShellCommand
from stackbisect.runner.context import RunContext
from stackbisect.search.model import Conclusion, Find, History, Outcome
from stackbisect.sources.check.files import Commands
from stackbisect.sources.check.overlay import Overlay
from stackbisect.sources.check.versions import CheckChange, CheckVersions
from stackbisect.sources.repository import read_history
from stackbisect.workflows.bisect.loop import Round


@dataclass(frozen=True)
class Answer:
    """A conclusion, and the search `round` that it rests on.

    That round found all the culprits but those in `from_other_checks`. `part_overlays` hold the
    check for the trials of parts of a culprit's diff.
    """

    round: Round
    conclusion: Conclusion
    carried: tuple[CheckCarried, ...] = ()
    from_other_checks: tuple[str, ...] = ()
    part_overlays: tuple[Overlay, ...] = ()

    @property
    def context(self) -> RunContext:
        context = self.round.context
        return context.with_overlays((*context.spec.overlays, *self.part_overlays))

    def tests_of(self, culprit: str) -> tuple[str, ...]:
        return next(it.tests for it in self.conclusion.culprits if it.commit == culprit)


def search_with_one_check(first: Round) -> Answer:
    """Searches until the answer rests on one version of the check, and returns that answer.

    The runner and the journal are left with that version.
    """
    carrier = _CheckCarrier(first)
    answer = carrier.search(first)
    carrier.lay(answer.context)
    journal = first.shared.run.journal
    if (chosen := journal.read(ProbeChosen)[-1]).probe != answer.round.ends.probe.name:
        journal.append(replace(chosen, probe=answer.round.ends.probe.name))
    for carried in answer.carried:
        journal.append(carried)
    return answer


class _CheckCarrier:
    """Repeats a search with another revision's check, wherever the check may have decided it."""

    def __init__(self, first: Round) -> None:
        self._shared, self._laid = first.shared, first.context.spec.overlays
        self._source, self._say = first.context.source, first.context.progress.say
        self._seeks_fix = first.shared.options.find is Find.FIX
        self._timed = first.shared.options.by_metric

    def search(self, first: Round) -> Answer:
        if not (_command_of(first.ends.probe) and first.old.ran and first.new.ran):
            return Answer(first, first.conclude())
        return self._carry_between_ends(first) or self._conclude(first)

    def lay(self, context: RunContext) -> None:
        """Gives the runner the context's version of the check, unless it has it."""
        if context.spec.overlays != self._laid:
            self._shared.runner.lay(context.spec.overlays)
            self._laid = context.spec.overlays

    def _carry_between_ends(self, first: Round) -> Answer | None:
        """Searches with one end's check, if the other lacks one or the two cannot be compared.

        Returns None where each revision is to keep its own check.
        """
        old, new, versions = first.old, first.new, _versions(first)
        if lacks_check(old) or lacks_check(new):
            lacking, other = (old, new) if lacks_check(old) else (new, old)
            # A program that the new end has lost may be the very fault that is sought.
            doubtful = "A" if lacking is old else ""
            change = versions.change(lacking.commit, other.commit, doubtful, _tests_of(other))
            why = f"{lacking.commit} lacks the check"
        elif self._timed or not self._old_end_is_as_expected(old):
            change = versions.change(old.commit, new.commit)
            why = "The two ends have different checks"
        else:
            return None
        if change is None:
            return None
        carried = self._start(first, change, first.history)
        if lacks_check(old) or lacks_check(new) or self._old_end_is_as_expected(carried.old):
            return self._conclude_carried(carried, change, why)
        self._say(
            "that check does not tell the ends apart; going on with each revision's own check"
        )
        return None

    def _old_end_is_as_expected(self, old: TrialRan) -> bool:
        """Returns whether the old end passes, or fails where a fix is sought."""
        verdict = old.observation.verdict
        return verdict.is_failure if self._seeks_fix and not self._timed else _passed(old)

    def _conclude(self, search: Round, sought: Sequence[str] = ()) -> Answer:
        """Runs the search to its end, and verifies that no culprit only changed the check."""
        self.lay(search.context)
        answer = Answer(search, search.conclude(sought))
        if fuller := self._fill_gap(answer):
            return fuller
        for culprit in [it.commit for it in answer.conclusion.culprits]:
            for parent in search.history.parents.get(culprit, ()):
                if culprit in (it.commit for it in answer.conclusion.culprits):
                    answer = self._verify_culprit(answer, search, culprit, parent)
        return answer

    def _fill_gap(self, answer: Answer) -> Answer | None:
        """Returns a fuller answer, if commits were untestable only for want of the check."""
        search, new = answer.round, answer.round.new
        if not (lacking := _lacking(search, answer.conclusion)):
            return None
        if not (change := _versions(search).change(lacking, new.commit, "A", _tests_of(new))):
            return None
        carried = self._start(search, change, search.history)
        found = self._conclude_carried(carried, change, f"{lacking} lacks the check")
        is_fuller = not answer.conclusion.culprits or (
            _traced(found.conclusion) > _traced(answer.conclusion)
        )
        return found if found.conclusion.culprits and is_fuller else None

    def _verify_culprit(self, answer: Answer, search: Round, culprit: str, parent: str) -> Answer:
        """Returns the answer, corrected if the culprit and its parent differ only in the check."""
        change = _versions(search).change(parent, culprit, doubtful="AMT")
        if change is None:
            return self._unless_it_adds_the_test(answer, search, culprit, parent)
        self._say(f"{self._source.label(culprit)} changes the check: {some_of(change.files)}")
        pair = History(parent, culprit, {culprit: [parent]})
        tried = None if change.nothing_else else self._start(search, change, pair)
        if tried and (standing := self._if_still_guilty(answer, search, tried, change)):
            return standing
        history = self._up_to(search.history, culprit)
        is_same = tried and history.old == parent
        carried = tried if tried and is_same else self._start(search, change, history)
        found = self._conclude_carried(
            carried, change, f"{culprit} changed the check", answer.tests_of(culprit)
        )
        is_settled = found.conclusion.outcome is not Outcome.INCONCLUSIVE
        if is_settled and not (found.conclusion.culprits or found.conclusion.candidates):
            if change.doubtful:
                return _with_note(
                    answer,
                    f"It changed {some_of(change.doubtful)}, which the command uses: with that "
                    f"change alone, {history.old} behaves as it does.",
                )
            if tried and self._breaks_older_check(search, pair):
                return _with_note(answer, "It also changed the check, and fails its parent's too.")
        return _in_place_of(answer, culprit, found)

    def _unless_it_adds_the_test(
        self, answer: Answer, search: Round, culprit: str, parent: str
    ) -> Answer:
        """Withdraws a culprit whose parent passes only for want of tests that cannot be carried."""
        tests = answer.tests_of(culprit)
        runs = [it.observation for it in search.ran if it.commit == parent]
        if self._seeks_fix or not tests or any(it.shows_pass(t) for it in runs for t in tests):
            return answer
        files = [_versions(search).written_into(parent, culprit, it) for it in tests]
        if not all(files):
            return answer
        reason = (
            f"{culprit} adds {some_of(tests)} to {some_of(files[0])}, where it fails. Its parent "
            "has no such test, and one that lies among code cannot be carried back, so the fault "
            "may be older. Put the test in a file of its own, and give that with --with."
        )
        conclusion = Conclusion(Outcome.INCONCLUSIVE, reason, failure=answer.conclusion.failure)
        return _in_place_of(answer, culprit, Answer(search, conclusion))

    def _if_still_guilty(
        self, answer: Answer, search: Round, pair: Round, change: CheckChange
    ) -> Answer | None:
        """Returns the answer if the culprit and its parent differ under the culprit's check.

        None means that the blame is in doubt.
        """
        culprit, parent, seen = pair.history.new, pair.history.old, pair.old.observation
        also = f"{culprit} also changed {some_of(change.files)}"
        part_overlays = (*answer.part_overlays, replace(change.overlay, children_of=parent))
        own = next((it.observation for it in search.ran[::-1] if it.commit == parent), seen)
        if seen.verdict is Verdict.INFRA:
            return None
        if _passed(pair.old):
            if (self._seeks_fix and not self._timed) or not (found := pair.conclude()).culprits:
                return None
            if self._timed and len(answer.conclusion.culprits) == 1:
                # Only the pair's numbers were measured with one and the same check.
                carried = (*answer.carried, self._carried_event(change))
                return _with_note(Answer(pair, found, carried), f"{also}, and both ran with that.")
            stands = _with_note(answer, f"{also}; its parent passes that check too.")
            return replace(stands, part_overlays=part_overlays)
        if self._seeks_fix and seen.verdict.is_failure:
            if seen.signature == own.signature:
                answer = replace(answer, part_overlays=part_overlays)
            elif _has_failure(seen, own, pair.new.observation) is False:
                return None
            return _with_note(answer, f"{also}; its parent fails that check too.")
        if seen.verdict.is_failure and self._fails_alike(seen, pair.new.observation, own):
            return None
        return _with_note(
            answer, f"{also}; with that check, its parent does otherwise: {seen.summary}."
        )

    def _fails_alike(self, seen: Observation, sought: Observation, before: Observation) -> bool:
        if self._shared.options.any_failure or seen.signature == sought.signature:
            return True
        return not sought.verdict.is_failure or bool(_has_failure(seen, sought, before))

    def _breaks_older_check(self, search: Round, pair: History) -> bool:
        """Returns whether the culprit fails in the same way under its parent's check."""
        older = (
            None if self._seeks_fix or self._timed else _versions(search).change(pair.new, pair.old)
        )
        if older is None:
            return False
        tried = self._start(search, older, pair)
        failed = (it.observation for it in search.ran if it.commit == pair.new)
        is_alike = any(it.signature == tried.new.observation.signature for it in failed)
        return tried.ends.differ and is_alike and bool(tried.conclude().culprits)

    def _start(self, search: Round, change: CheckChange, history: History) -> Round:
        """Starts a round in which every revision has the check of `change`."""
        label, probe = self._source.label(change.commit), search.ends.probe
        assert isinstance(probe, ShellCommand | PytestSelection)
        ends = " and ".join(map(self._source.label, (history.old, history.new)))
        self._say(f"running {ends} with the check of {label}: {some_of(change.files)}")
        context = search.context.with_overlays((*search.context.spec.overlays, change.overlay))
        self.lay(context)
        renamed = replace(probe, name=carried_name(probe.name, label))
        return Round(self._shared, context, history, [renamed])

    def _conclude_carried(
        self, carried: Round, change: CheckChange, why: str, sought: Sequence[str] = ()
    ) -> Answer:
        """Concludes a round with a carried check, and says in its reason why it was carried."""
        answer = self._conclude(carried, sought)
        conclusion, old = answer.conclusion, carried.history.old
        preface = (
            f"{why}, so the search ran {some_of(change.files)} as {change.commit} has "
            f"{'them' if change.files[1:] else 'it'}."
        )
        is_own = answer.round is carried and conclusion.outcome is not Outcome.INCONCLUSIVE
        if is_own and not self._timed and self._never_differs(carried):
            outcome = Outcome.NOT_REPRODUCED if self._seeks_fix else Outcome.NO_REGRESSION
            said = f"passes at {old} too" if self._seeks_fix else f"fails at {old} too"
            nothing = "is the fix" if self._seeks_fix else "is to blame"
            reason = f"That check {said}, so no change to the code since then {nothing}."
            conclusion = Conclusion(outcome, reason, failure=conclusion.failure)
        conclusion = replace(conclusion, reason=f"{preface} {conclusion.reason}")
        return replace(
            answer, conclusion=conclusion, carried=(self._carried_event(change), *answer.carried)
        )

    def _never_differs(self, carried: Round) -> bool:
        """Returns whether the old end, and all that was tried since, behaved like the new end."""
        if self._seeks_fix:
            failed = any(it.observation.verdict.is_failure for it in carried.ran)
            return _passed(carried.old) and not failed
        sought = carried.new.observation.cases
        passes = (
            _passed(it) or (cases and sought and any(map(cases.passes, sought.failed)))
            for it in carried.ran
            for cases in [it.observation.cases]
        )
        return carried.old.observation.verdict.is_failure and not any(passes)

    def _carried_event(self, change: CheckChange) -> CheckCarried:
        return CheckCarried(change.commit, self._source.label(change.commit), change.files)

    def _up_to(self, history: History, commit: str) -> History:
        """Returns the history up to the commit. Later commits may not suit its check."""
        part = read_history(self._source.mirror, history.old, commit)
        parents = {it: history.parents[it] for it in part.parents if it in history.parents}
        suspects = history.suspects and history.suspects.intersection(parents)
        return replace(part, parents=parents, suspects=suspects or None)


def _command_of(probe: Probe) -> str | None:
    """Returns the probe's shell command, or None if it reads none of the revision's files."""
    if isinstance(probe, PytestSelection) and probe.directory is None:
        return shlex.join(["pytest", *probe.arguments])
    return probe.command if isinstance(probe, ShellCommand) else None


def _versions(search: Round) -> CheckVersions:
    return check_versions(search.context, search.ends.probe, search.shared.options.by_metric)


def check_versions(context: RunContext, probe: Probe, timed: bool) -> CheckVersions:
    """Returns the reader of how the probe's files differ between revisions."""
    commands = Commands((_command_of(probe) or "",), context.spec.build_command)
    builds = bool(context.spec.build_command or context.spec.project.build)
    return CheckVersions(
        context.source, commands, builds, context.spec.patches, context.spec.overlays, timed
    )


def _passed(trial: TrialRan) -> bool:
    return trial.observation.verdict is Verdict.PASS


def lacks_check(trial: TrialRan) -> bool:
    return trial.observation.obstacle is Obstacle.NO_CHECK


def _lacking(search: Round, conclusion: Conclusion) -> str | None:
    """Returns a commit that was tried and lacks the check, or a test that has no culprit yet."""
    if conclusion.outcome not in (Outcome.FOUND, Outcome.RANGE):
        return None
    failing = search.ends.failing.observation.cases
    untraced = (
        set(failing.failed if failing else ()) - _traced(conclusion) - {*conclusion.set_aside}
    )
    for trial in search.ran:
        cases = trial.observation.cases
        lacks_test = cases and cases.complete and any(cases.passes(it) is None for it in untraced)
        if lacks_test or (lacks_check(trial) and trial.commit in conclusion.candidates):
            return trial.commit
    return None


def _traced(conclusion: Conclusion) -> set[str]:
    return {test for culprit in conclusion.culprits for test in culprit.tests}


def _tests_of(trial: TrialRan) -> Sequence[str]:
    cases = trial.observation.cases
    return (*cases.failed, *(cases.passed or ())) if cases else ()


def _has_failure(seen: Observation, sought: Observation, contrast: Observation) -> bool | None:
    """Returns whether each test that fails in `sought` and not in `contrast` fails in `seen`.

    It is None where there are no test results to tell by.
    """
    known = contrast.cases.failed if contrast.cases else ()
    tests = [it for it in (sought.cases.failed if sought.cases else ()) if it not in known]
    if not (tests and seen.cases and seen.cases.complete):
        return None
    return all(seen.cases.passes(it) is False for it in tests)


def _with_note(answer: Answer, note: str) -> Answer:
    reason = f"{answer.conclusion.reason} {note}"
    return replace(answer, conclusion=replace(answer.conclusion, reason=reason))


def _in_place_of(answer: Answer, innocent: str, found: Answer) -> Answer:
    """Replaces the `innocent` culprit with those that a further search `found`."""
    others = tuple(it for it in answer.conclusion.culprits if it.commit != innocent)
    if not others:
        return found
    known = {it.commit for it in others}
    more = tuple(it for it in found.conclusion.culprits if it.commit not in known)
    culprits = (*others, *more)
    kept = f"With each revision's own check, the search also found {' and '.join(sorted(known))}."
    conclusion = replace(
        answer.conclusion,
        reason=f"{found.conclusion.reason} {kept}",
        culprits=culprits,
        candidates=tuple(it.commit for it in culprits),
    )
    from_others = (*answer.from_other_checks, *(it.commit for it in more))
    carried = (*answer.carried, *found.carried)
    return replace(answer, conclusion=conclusion, carried=carried, from_other_checks=from_others)
