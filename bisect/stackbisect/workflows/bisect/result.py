"""Reads a bisection from its journal, and builds its `Result` and result.json."""

import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path

from stackbisect.failures.tally import retold
from stackbisect.journal.arguments import without
from stackbisect.journal.directory import RunDirectory
from stackbisect.journal.events.bisection import (
    BARE_PROJECT,
    BisectionConcluded,
    BisectionPlanned,
    CheckCarried,
    ProbeChosen,
    ReproducerWritten,
    ShortcutsDropped,
    StepsTaken,
    trials_that_count,
    without_carried,
)
from stackbisect.journal.events.dependency import Through
from stackbisect.journal.events.trials import (
    AppliedFixup,
    BuildEnded,
    EnvironmentReady,
    RunStarted,
    TrialRan,
)
from stackbisect.model.observation import Verdict
from stackbisect.model.wording import count
from stackbisect.probes.commands import Script
from stackbisect.probes.kernel_load import was_overruled
from stackbisect.probes.training import Training, diverges
from stackbisect.report.grid import Standing
from stackbisect.report.log_excerpt import end_of_log
from stackbisect.report.result import Document, Result, why_stopped
from stackbisect.report.search import search_result
from stackbisect.report.time_spent import time_fields
from stackbisect.search.model import Conclusion, Find, MetricChange, Outcome
from stackbisect.sources.repository import CommitInfo
from stackbisect.workflows.bisect.explanation import Account, Explanation, read_explanation
from stackbisect.workflows.bisect.inside import Inside, read_inside
from stackbisect.workflows.bisect.meaning import Meaning, find_meaning

_MISSING = re.compile(r"No such file|not found|can't open|cannot open|no makefile found", re.I)


@dataclass(frozen=True)
class NextCommand:
    """A command to suggest. `purpose` is a sentence that leads up to it."""

    purpose: str
    command: str


@dataclass(frozen=True)
class Bisection:
    """All that a bisection's journal holds, for the terminal, the page and result.json.

    `conclusion` is None for a run that stopped early. `builds` and `trials` are those of the search
    for the commit. `build_count` and `run_count` also count those of the explanation.
    """

    directory: Path
    started: RunStarted
    plan: BisectionPlanned | None
    environment: EnvironmentReady | None
    chosen: ProbeChosen | None
    builds: tuple[BuildEnded, ...]
    trials: tuple[TrialRan, ...]
    conclusion: Conclusion | None
    commits: dict[str, CommitInfo]
    stopped: str
    explanation: Explanation | None = None
    reproducer: ReproducerWritten | None = None
    shortcuts_dropped: ShortcutsDropped | None = None
    carried: tuple[CheckCarried, ...] = ()
    time_fields: Document = field(default_factory=dict)
    inside: tuple[Inside, ...] = field(default=(), kw_only=True)
    steps: tuple[StepsTaken, ...] = field(default=(), kw_only=True)

    @property
    def outcome(self) -> Outcome:
        return self.conclusion.outcome if self.conclusion else Outcome.INCONCLUSIVE

    @property
    def title(self) -> str:
        if self.plan is None or self.has_no_end:
            return "Bisection"
        whose = "" if self.plan.project == BARE_PROJECT else f" of {self.plan.project}"
        return f"Bisection{whose} from {self.plan.old.label} to {self.plan.new.label}"

    @property
    def finding(self) -> str:
        """The outcome in a word or two, for the top of the page."""
        if self.conclusion is None:
            return "unfinished"
        is_found = self.outcome is Outcome.FOUND
        return f"{'fix' if self.seeks_fix else 'regression'} found" if is_found else self.outcome

    @property
    def standing(self) -> Standing:
        if self.outcome is not Outcome.FOUND:
            return Standing.UNSURE
        return Standing.GOOD if self.seeks_fix else Standing.BAD

    @property
    def seeks_fix(self) -> bool:
        return any(it.find is Find.FIX for it in (*self.steps, self.plan) if it)

    @property
    def has_no_end(self) -> bool:
        """Whether `--bad` found no end that passes."""
        return bool(self.steps) and not self.steps[-1].found

    @property
    def may_be_reworded(self) -> bool:
        """Whether --any-failure could turn this range into an answer."""
        if self.conclusion is None or self.outcome is not Outcome.RANGE:
            return False
        others = {it.signature for it in self.conclusion.adjacent_failures}
        seen = (it.observation for it in self.searched)
        would_count = any(it.signature in others and it.verdict is not Verdict.HANG for it in seen)
        allows_any_failure = self._flags.isdisjoint({"--any-failure", "--expect", "--metric"})
        return bool(self.conclusion.failure) and would_count and allows_any_failure

    @property
    def next_command(self) -> NextCommand | None:
        """A command that takes the search further. A bisection inside `qualify` has none."""
        if self.conclusion is None or self.started.arguments[:1] not in (("bisect",), ("triage",)):
            return None
        if self.may_be_reworded:
            purpose = "If these errors all come from one fault, this command finds where it began:"
            return NextCommand(purpose, self._command(["--any-failure"]))
        if self.outcome is Outcome.NO_REGRESSION:
            return self._stepping_further()
        if self.plan is None or self.outcome is not Outcome.INCONCLUSIVE:
            return None
        old, new = (self._verdicts(end.commit) for end in (self.plan.old, self.plan.new))
        for passing, failing, find in ((old, new, Find.REGRESSION), (new, old, Find.FIX)):
            only_fails = bool(failing) and all(it.is_failure for it in failing)
            if "--metric" in self._flags and passing == {Verdict.PASS} and only_fails:
                did = "ended" if find is Find.FIX else "began"
                purpose = f"A run that fails has no metric. This finds where the failure {did}:"
                command = self._command(["--find", find], dropped=["--metric", "--find"])
                return NextCommand(purpose, command)
        return None

    @property
    def build_count(self) -> int:
        later = self.explanation.build_count if self.explanation else 0
        later += sum(it.build_count for it in self.inside)
        return sum(build.compiled for build in self.builds) + later

    @property
    def run_count(self) -> int:
        later = self.explanation.run_count if self.explanation else 0
        later += sum(it.run_count for it in self.inside)
        return sum(trial.ran for trial in self.trials) + later

    @property
    def headline(self) -> str:
        if self.conclusion is None:
            return "The bisection did not finish"
        if self.conclusion.culprits:
            *others, last = (self.label(it.commit) for it in self.conclusion.culprits)
            names = f"{', '.join(others)} and {last}" if others else last
            verb = "are the culprits" if others else "is the culprit"
            return f"{names} {'fixed it' if self.seeks_fix else verb}"
        sought = "fix" if self.seeks_fix else "culprit"
        candidates = count(len(self.conclusion.candidates), "revision")
        if self.has_no_end and self.conclusion.failure:
            return "No revision was found that passes, so none is blamed"
        symptom = "change" if "--metric" in self._flags else "failure"
        return {
            Outcome.RANGE: f"The {sought} is one of {candidates}",
            Outcome.NO_REGRESSION: f"There is no {sought} between these two revisions",
            Outcome.NOT_REPRODUCED: f"The {symptom} could not be reproduced here",
        }.get(self.outcome, "There is no single answer")

    @property
    def reason(self) -> str:
        """The evidence for the outcome, with labels for commit IDs, or why the run stopped."""
        if self.conclusion is None:
            return self.stopped
        return re.sub(r"\b[0-9a-f]{40,64}\b", lambda id: self.label(id[0]), self.conclusion.reason)

    @property
    def advice(self) -> str:
        """What to try next, where the trials suggest that the check is at fault."""
        if self.conclusion is None or self.outcome is Outcome.FOUND:
            return ""
        flags = self._flags
        if self.outcome is Outcome.RANGE:
            can_carry = self.started.arguments[:1] == ("bisect",) and "--axis" not in flags
            if can_carry and self.conclusion.adjacent_failures:
                return "To test the commits that fail differently, fix them with --pick or --patch."
            return ""
        if overruled := next((it for it in self.trials if was_overruled(it.observation)), None):
            return (
                f"At {overruled.label}, {overruled.observation.summary}. Another host may refuse "
                "those kernels. To find the commit that brought the risk, add --probe "
                "kernel-coverage."
            )
        if self.carried:
            return ""
        seen = [it.observation for it in self.searched]
        failed = [it for it in seen if it.verdict.is_failure]
        if self.outcome is Outcome.NOT_REPRODUCED and not failed and "--metric" not in flags:
            return when_nothing_fails(self.chosen.probe if self.chosen else "")
        if flags & {"--run", "--build"} and any(_MISSING.search(it.summary) for it in failed):
            return (
                "Commands run at the top of a private checkout. If they need a file that it "
                "lacks, name that with --with."
            )
        if failed and all(it.verdict is Verdict.BUILD_FAILED for it in seen):
            return "Nothing was built, so the check never ran. Fix the error in the build's log."
        if failed and all(it.verdict is Verdict.HANG for it in seen):
            return "Every run timed out. If the check needs longer, raise --timeout."
        return ""

    @property
    def searched(self) -> list[TrialRan]:
        """The trials that the search used: those of the chosen probe that still count."""
        trials = [it for it in self.trials if self.chosen and it.probe == self.chosen.probe]
        return trials_that_count(trials, self.shortcuts_dropped is not None)

    def passed(self, trial: TrialRan, tests: Sequence[str] | None = None) -> bool:
        """Returns whether the search counted the trial as a pass.

        Only the given tests count, or by default the culprits'. Tests that were set aside never do.
        """
        seen, conclusion = trial.observation, self.conclusion
        if not (conclusion and seen.findings and seen.cases):
            return seen.verdict is Verdict.PASS
        if tests is None:
            tests = [test for culprit in conclusion.culprits for test in culprit.tests]
        if tests:
            is_known = seen.cases.complete or all(seen.has(it) is False for it in tests)
            return is_known and not any(map(seen.has, tests))
        return set(seen.findings) <= set(conclusion.set_aside)

    def as_counted(
        self, trial: TrialRan, tests: Sequence[str] | None = None, excerpt: bool = False
    ) -> TrialRan:
        """Returns the trial with a verdict and a summary for only these tests, or the culprits'.

        With `excerpt`, its evidence is cut again from its log.
        """
        if not (self.conclusion and trial.observation.findings):
            return trial
        if tests is None:
            tests = [test for culprit in self.conclusion.culprits for test in culprit.tests]
        output = end_of_log(self.directory / trial.log) if excerpt and trial.log else None
        passed, aside = self.passed(trial, tests), self.conclusion.set_aside
        return replace(trial, observation=retold(trial.observation, passed, tests, aside, output))

    def all_as_counted(self, trials: Sequence[TrialRan]) -> list[TrialRan]:
        return [self.as_counted(it) for it in trials]

    @property
    def symptom(self) -> TrialRan | None:
        return next(iter(self.symptoms), None)

    @cached_property
    def symptoms(self) -> list[TrialRan]:
        """The trials that show the failure: one for each culprit with tests of its own, or else the
        one nearest to the answer.
        """
        found = []
        for culprit in self.conclusion.culprits if self.conclusion else ():
            near = self.commits[culprit.commit].parents if self.seeks_fix else (culprit.commit,)
            shown = [it for it in self.searched if any(map(it.observation.has, culprit.tests))]
            shown += self._divergences(culprit.commit)
            if trial := next((it for it in shown if it.commit in near), None):
                found.append(self.as_counted(trial, culprit.tests, excerpt=True))
        if found or (trial := self._nearest_failure()) is None:
            return found
        return [trial if self.passed(trial) else self.as_counted(trial, excerpt=True)]

    @cached_property
    def meaning(self) -> Meaning | None:
        """What the symptom means for users, where the project says what its kernels are for."""
        if not (self.conclusion and self.plan and self.chosen and self.symptom):
            return None
        accounts = self.explanation.accounts if self.explanation else ()
        found = (it.narrowed for it in accounts if it.narrowed.culprit == self.symptom.commit)
        lines = sum(it.cure.count for it in found if it.minimal and it.confirmed)
        return find_meaning(self.plan.kernels, self.symptom, self.chosen, self.trials, lines)

    def _divergences(self, culprit: str) -> list[TrialRan]:
        """Returns the divergences from a reference that the culprit's passing side agrees with."""
        side = (culprit,) if self.seeks_fix else self.commits[culprit].parents
        passes = (it for it in self.trials if it.observation.verdict is Verdict.PASS)
        probes = {it.probe for it in passes if it.commit in side and not it.observation.recording}
        return [it for it in self.trials if it.probe in probes and diverges(it.observation)]

    def _nearest_failure(self) -> TrialRan | None:
        """Returns the failure that was looked for, as seen nearest to the answer."""
        failure = self.conclusion.failure if self.conclusion else None
        failed = [it for it in self.searched if it.observation.verdict.is_failure]
        alike = [it for it in failed if failure and it.observation.signature == failure.signature]
        if self.conclusion and any(it.tests for it in self.conclusion.culprits):
            alike = [it for it in failed if it.observation.findings and not self.passed(it)]
        near = self._failing_side()
        pool = alike or (failed if self.outcome is not Outcome.NOT_REPRODUCED else [])
        return next(
            (it for it in [*(t for t in failed if t.commit in near and t in pool), *pool]), None
        )

    @property
    def contrast(self) -> TrialRan | None:
        """A passing trial on the other side of the culprit, to show beside the symptom."""
        near = self._failing_side(opposite=True)
        passed = (self.as_counted(it) for it in self.searched if self.passed(it))
        return next((it for it in passed if it.commit in near), None) if self.symptom else None

    @property
    def fixups(self) -> dict[AppliedFixup, list[str]]:
        """Each change made to the source, with the revisions that got it."""
        applied: dict[AppliedFixup, list[str]] = {}
        for build in self.builds:
            for fixup in build.fixups:
                applied.setdefault(fixup, []).append(build.label)
        return applied

    def label(self, commit: str) -> str:
        if commit in self.commits:
            return self.commits[commit].label
        return next((it.label for it in self.trials if it.commit == commit), commit[:10])

    @property
    def _flags(self) -> set[str]:
        return {argument.partition("=")[0] for argument in self.started.arguments}

    def _command(self, added: Sequence[str], dropped: Sequence[str] = ()) -> str:
        """Returns this run's command with flags added and dropped.

        It has no --out, so that this run's directory is kept.
        """
        kept = without(self.started.arguments, ["--out", *dropped])
        end = kept.index("--") if "--" in kept else len(kept)
        return shlex.join(["stackbisect", *kept[:end], *added, *kept[end:]])

    def _stepping_further(self) -> NextCommand | None:
        """Returns the command that steps on from the end that should pass, if that fails too."""
        arguments = self.started.arguments
        is_compared = self._flags & {"--metric", "--train"}
        if not (self.plan and arguments[0] == "bisect") or is_compared:
            return None
        end = self.plan.new if self.seeks_fix else self.plan.old
        if not any(it.is_failure for it in self._verdicts(end.commit)):
            return None
        if "--bad" in self._flags:
            name, kept = end.label.rpartition(" ")[2], without(arguments, ["--bad"])
        elif places := self._places_of_the_ends(self.plan):
            name = arguments[places[self.seeks_fix]]
            kept = [it for at, it in enumerate(arguments) if at not in places and it != "--"]
        else:
            return None
        bad = [f"--bad={name}"] if name.startswith("-") else ["--bad", name]
        way = "forward" if self.seeks_fix else "back"
        return NextCommand(
            f"This steps {way} from {end.label} until the check passes, and then bisects:",
            shlex.join(["stackbisect", "bisect", *bad, *without(kept[1:], ["--out"])]),
        )

    def _places_of_the_ends(self, plan: BisectionPlanned) -> list[int]:
        """Returns where GOOD and BAD are among the arguments, or nothing if that is unclear."""
        words, revisions = self.started.arguments, self.started.revisions
        ends = {plan.old.commit, plan.new.commit}
        free = [at for at in range(1, len(words)) if not words[at].startswith("--")]
        # What follows a flag is its value, unless the flag is a switch.
        sure = [at for at in free if not re.fullmatch(r"--[\w-]+", words[at - 1])]
        named = (at for at in free if ends & {revisions.get(words[at]), *self._releases(words[at])})
        places = sure if sure[1:] else sorted({*sure, *named})
        return places if len(places) == 2 else []

    def _releases(self, version: str) -> list[str]:
        """Returns the ends that are this version of a package."""
        ends = (self.plan.old, self.plan.new) if self.plan else ()
        return [it.commit for it in ends if it.label.endswith(f" {version}")]

    def _verdicts(self, commit: str) -> set[Verdict]:
        return {it.observation.verdict for it in self.searched if it.commit == commit}

    def _failing_side(self, opposite: bool = False) -> set[str]:
        """Returns the commits at the change that fail: the culprits, or a fix's parents.

        With `opposite`, it returns those that pass.
        """
        culprits = [it.commit for it in self.conclusion.culprits] if self.conclusion else []
        if self.seeks_fix == opposite:
            return set(culprits)
        return {parent for commit in culprits for parent in self.commits[commit].parents}


def when_nothing_fails(probe: str) -> str:
    """Returns what to try if the user's script passes on both sides, or "" for another check."""
    return {
        Script.name: "A script passes whenever it exits with 0. If it trains a model that may be "
        "silently wrong, give it with --train, which compares gradients and updates.",
        Training.name: "If the fault shows later in the training, raise --steps.",
    }.get(probe, "")


def read_bisection(run: RunDirectory) -> Bisection:
    journal = run.journal
    concluded = next(iter(journal.read(BisectionConcluded)), None)
    plan = next(reversed(journal.read(BisectionPlanned)), None)
    commits = {info.commit: info for info in concluded.commits} if concluded else {}
    explanation = read_explanation(journal, commits, plan is not None and plan.find is Find.FIX)
    if explanation and concluded and concluded.conclusion.set_aside:
        explanation = replace(explanation, has_tests_aside=True)
    later = explanation.started if explanation else None
    return Bisection(
        run.path,
        journal.read(RunStarted)[0],
        plan,
        next(iter(journal.read(EnvironmentReady)), None),
        next(reversed(journal.read(ProbeChosen)), None),
        tuple(journal.read(BuildEnded)[: later.builds_before if later else None]),
        tuple(journal.read(TrialRan)[: later.trials_before if later else None]),
        concluded.conclusion if concluded else None,
        commits,
        why_stopped(journal, finished=concluded is not None) or "",
        explanation,
        next(iter(journal.read(ReproducerWritten)), None),
        next(iter(journal.read(ShortcutsDropped)), None),
        tuple(journal.read(CheckCarried)),
        time_fields(journal),
        inside=read_inside(run.path, journal),
        steps=tuple(journal.read(StepsTaken)),
    )


def build_result(bisection: Bisection) -> Result:
    """Returns the result of a bisection of commits."""
    return search_result(_document(bisection))


def _document(run: Bisection) -> dict[str, object]:
    conclusion = run.conclusion or Conclusion(Outcome.INCONCLUSIVE, run.stopped)
    culprits = [{**asdict(it), "label": run.label(it.commit)} for it in conclusion.culprits]
    symptom = run.symptom
    return {
        "schema": 1,
        "job": "bisect",
        "outcome": run.outcome,
        "culprits": culprits,
        "candidates": conclusion.candidates or [it.commit for it in conclusion.culprits],
        **inside_fields(run.inside, _lines(run.explanation) if run.explanation else []),
        "builds": run.build_count,
        "runs": run.run_count,
        "finished": run.conclusion is not None,
        "headline": run.headline,
        "meaning": asdict(run.meaning) if run.meaning else None,
        "reason": run.reason,
        "subjects": {commit: info.subject for commit, info in run.commits.items()},
        "find": next((it.find for it in (run.plan, *run.steps) if it), None),
        "source": run.plan.source if run.plan else None,
        "cell": run.environment.cell if run.environment else None,
        "runtime": run.environment.lock.runtime if run.environment else None,
        "probe": without_carried(run.chosen.probe) if run.chosen else None,
        "check": {
            "laid": [file.path for file in run.started.files],
            "carried": [asdict(it) for it in run.carried],
        },
        "also_differ": run.chosen.also_differ if run.chosen else [],
        "symptom": {"commit": symptom.commit, **asdict(symptom.observation)} if symptom else None,
        "symptoms": symptom_fields(run),
        "set_aside": conclusion.set_aside,
        "steps": step_fields(run),
        "adjacent_failures": [asdict(failure) for failure in conclusion.adjacent_failures],
        "change": change_fields(conclusion.change) if conclusion.change else None,
        "fixups": [{**asdict(fixup), "revisions": labels} for fixup, labels in run.fixups.items()],
        "explanation": _explanation(run.explanation) if run.explanation else None,
        "reproducer": run.reproducer.folder if run.reproducer else None,
        **run.time_fields,
    }


def _lines(explanation: Explanation) -> list[dict[str, object]]:
    """Returns the guilty lines, each culprit's followed by their twins, which name a variant."""
    lines: list[dict[str, object]] = []
    for account in explanation.accounts:
        lines += map(asdict, account.lines)
        for it in account.with_twins:
            lines += ({**asdict(line), "variant": it.name} for line in it.twins.listed)
    return lines


def inside_fields(searches: Sequence[Inside], own: Sequence[Document] = ()) -> dict[str, object]:
    """Returns `inside` for result.json, and `lines`: the culprit's `own`, then those inside it."""

    def lines(search: Inside) -> list[dict[str, object]]:
        return [{**asdict(line), "inside": search.event.subject} for line in search.lines]

    def fields(it: Inside) -> dict[str, object]:
        is_release = it.culprit and it.event.through is Through.RELEASES
        return {
            "subject": it.event.subject,
            "through": it.event.through,
            "headline": it.headline,
            "obstacle": it.event.obstacle or None,
            "version": it.culprit.label.rpartition(" ")[2] if it.culprit and is_release else None,
            "commit": it.commit and it.commit.commit,
            "message": it.commit and it.commit.subject,
            "url": it.commit and it.links.commit(it.commit.commit),
            "confidence": it.confidence,
            "explanation": it.explanation and _explanation(it.explanation),
            "patch": it.patch,
            "directory": it.directory,
        }

    return {
        "lines": [*own, *(line for it in searches for line in lines(it))],
        "inside": [fields(it) for it in searches if it.is_worth_showing],
    }


def _explanation(explanation: Explanation) -> dict[str, object]:
    return {
        "culprits": [_account(account) for account in explanation.accounts],
        "fix": asdict(explanation.fix) if explanation.fix else None,
        "stopped": explanation.stopped,
        "trials": len(explanation.parts),
        "builds": explanation.build_count,
        "runs": explanation.run_count,
        "seconds": round(explanation.ended.seconds, 1) if explanation.ended else None,
    }


def _account(account: Account) -> dict[str, object]:
    found, sought = account.narrowed, account.sought
    groups = (*account.groups, *(it.twins for it in account.with_twins))
    return {
        "commit": found.culprit,
        "parent": found.parent,
        "changed": {"files": found.whole.file_count, "lines": found.whole.count},
        "line_count": sum(group.count for group in groups),
        "minimal": found.minimal,
        "confirmed": found.confirmed,
        "cure": [asdict(line) for line in found.cure.listed],
        "alone": found.alone,
        "causes": [[asdict(line) for line in cause.listed] for cause in found.causes],
        "variants": [
            {**asdict(it), "twins": [asdict(line) for line in it.twins.listed]}
            for it in (sought.variants if sought else ())
        ],
        "look_alikes": [asdict(line) for line in sought.unproven.listed] if sought else [],
        "proof": account.proof,
        "build": asdict(account.built) if account.built else None,
    }


def step_fields(run: Bisection) -> list[dict[str, object]]:
    """Returns the revisions that `--bad` stepped to, in their order, for result.json."""
    return [
        {"label": run.label(it.revision), "kind": steps.kind, **asdict(it)}
        for steps in run.steps
        for it in steps.visits
        if it.distance
    ]


def symptom_fields(run: Bisection) -> list[dict[str, object]]:
    """Returns the failure that each culprit brings, for result.json."""
    return [{"label": it.label, **asdict(it.observation)} for it in run.symptoms]


def change_fields(change: MetricChange) -> dict[str, object]:
    """Returns a metric's change for result.json.

    JSON has no infinity, which is the ratio to a metric of zero, so that becomes null.
    """
    fields = asdict(change).items()
    return {name: it if isinstance(it, str) or math.isfinite(it) else None for name, it in fields}
