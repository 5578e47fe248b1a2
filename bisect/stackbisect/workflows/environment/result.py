"""Reads a search along an axis, a triage or a comparison from its journal, and builds its `Result`
and result.json.
"""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from stackbisect.journal.arguments import values_of
from stackbisect.journal.directory import RunDirectory, holds_run, saved_run
from stackbisect.journal.events.bisection import ProbeChosen, ReproducerWritten
from stackbisect.journal.events.environment import (
    AxisPlanned,
    Blamed,
    CommitsRecorded,
    CompanionsTried,
    Corner,
    CornersTried,
    Crossed,
    DiagnosisConcluded,
    Narrowed,
    SearchEnded,
    SidesListed,
    VariantMade,
    VariantNamed,
)
from stackbisect.journal.events.trials import BuildEnded, RunStarted, TrialRan
from stackbisect.journal.journal import Journal
from stackbisect.model.observation import Table
from stackbisect.model.wording import some_of
from stackbisect.report.result import Document, Result, Section, why_stopped
from stackbisect.report.search import search_result
from stackbisect.runtimes.packages.differences import Difference
from stackbisect.search.model import Conclusion, Outcome
from stackbisect.workflows.bisect.inside import Inside, read_inside
from stackbisect.workflows.bisect.result import (
    Bisection,
    NextCommand,
    change_fields,
    inside_fields,
    read_bisection,
    step_fields,
    symptom_fields,
)
from stackbisect.workflows.environment.variants import ABSENT

_LISTED = 8
_BUILD = "pip install --no-build-isolation --no-deps ."
_OF_THE_CHECK = (
    "--run",
    "--script",
    "--train",
    "--probe",
    "--ranks",
    "--expect",
    "--metric",
    "--find",
    "--timeout",
)
_CROSSED = {
    Crossed.RELEASE: "Tried apart from {name}, that is not the cause.",
    Crossed.COMPANIONS: "The earlier {name} does the same with {guilty} alone.",
    Crossed.TOGETHER: "Neither that nor {name} makes the change without the other.",
    Crossed.UNDECIDED: "Trying each without the other gave no clear answer, so none is blamed.",
}
# The tables in the summary of a triage or a comparison: title, field of result.json, and columns.
_TABLES = (
    ("Code and environment, tested separately", "corners", ("code", "environment", "result")),
    ("Checks that differ", "verdicts", ("check", "old", "new")),
    ("Timings that differ", "timings", ("check", "old", "new")),
    ("Differences, the likeliest first", "differences", ("kind", "name", "old", "new")),
)


def variant_trials(journal: Journal) -> tuple[TrialRan, ...]:
    """Returns the trials, each with its variant's label in place of its commit and label."""
    labels = _labels(journal)
    named = ((trial, labels.get(trial.cell, trial.label)) for trial in journal.read(TrialRan))
    return tuple(replace(trial, commit=label, label=label) for trial, label in named)


def variant_builds(journal: Journal) -> tuple[BuildEnded, ...]:
    """Returns the builds, each with the label of the variant that asked for it as its `cell`."""
    labels = _labels(journal)
    return tuple(replace(it, cell=labels.get(it.cell, it.cell)) for it in journal.read(BuildEnded))


def _labels(journal: Journal) -> dict[str, str]:
    return {named.cell: named.label for named in journal.read(VariantNamed)}


@dataclass(frozen=True, kw_only=True)
class AxisSearch(Bisection):
    """A bisection among the releases of one package.

    Its companions are the other packages whose versions change together with the culprit release.
    Between two images they are all that differs, and `comparison` is the run that narrowed them.
    """

    axis: AxisPlanned | None
    made: dict[str, VariantMade]
    companions: CompanionsTried
    recorded: tuple[CommitsRecorded, ...]
    comparison: SearchEnded | None

    @property
    def of_images(self) -> bool:
        return bool(self.axis and self.axis.digests)

    @property
    def noun(self) -> str:
        return "image" if self.of_images else "release"

    @property
    def blamed(self) -> list[Blamed]:
        """The culprits. That of a search of nightlies may be a companion."""
        if not (self.axis and self.conclusion):
            return []
        releases: dict[str, tuple[str, str | None]] = {
            **{label_of(it): (it.name, it.new) for it in self.companions.to_blame},
            **{label: (self.axis.package, it) for label, it in self.axis.versions.items()},
        }
        culprits = self.conclusion.culprits
        return [Blamed(it.commit, it.confidence, None, *releases[it.commit]) for it in culprits]

    @property
    def build_count(self) -> int:
        return super().build_count + (self.comparison.builds if self.comparison else 0)

    @property
    def run_count(self) -> int:
        return super().run_count + (self.comparison.runs if self.comparison else 0)

    @property
    def next_command(self) -> NextCommand | None:
        commands = ((it, self.command_for(it)) for it in self.recorded)
        for commits, command in commands:
            if command:
                where = "" if commits.repository else ", in a checkout of it"
                return NextCommand(
                    f"This bisects the commits of {commits.package}{where}:", command
                )
        return super().next_command

    def command_for(self, commits: CommitsRecorded) -> str | None:
        """Returns the command that bisects those commits with this run's check."""
        if commits.old == commits.new:
            return None
        arguments = self.started.arguments
        words = ["stackbisect", "bisect", commits.old, commits.new]
        words += ["--repo", commits.repository or ".", "--build", _BUILD]
        words += [
            word
            for flag in _OF_THE_CHECK
            for it in values_of(arguments, flag)
            for word in (flag, it)
        ]
        words += ["--any-failure"] * ("--any-failure" in arguments)
        if values_of(arguments, "--run"):
            words += [word for file in self.started.files for word in ("--with", file.path)]
        return shlex.join(words)

    @property
    def headline(self) -> str:
        headline = super().headline.replace("revision", self.noun)
        if not (self.axis and self.conclusion and self.conclusion.culprits):
            return headline
        if self.companions.crossed is Crossed.COMPANIONS:
            return f"{headline}, and not {self.axis.package}"
        if self.companions.crossed is Crossed.TOGETHER:
            return f"{headline}, together with what moves with it"
        if self.companions.to_blame:
            return f"{headline}, through {listed(self.companions.to_blame)}"
        return headline

    @property
    def advice(self) -> str:
        if self.conclusion and (
            self.conclusion.culprits or self.companions.crossed or self.recorded
        ):
            return " ".join([self._about_companions(), *map(_about_commits, self.recorded)])
        ends_agree = self.outcome in (Outcome.NO_REGRESSION, Outcome.NOT_REPRODUCED)
        if ends_agree and any(made.shared_build for made in self.made.values()):
            return "The releases shared one build. If they may change the build, add --rebuild."
        return super().advice

    @property
    def fixed(self) -> str:
        """The revision of the project that every trial has. It is empty if there is none."""
        return self.axis.revision if self.axis and self.axis.revision != ABSENT else ""

    @property
    def facts(self) -> list[tuple[str, str]]:
        fixed = [("Fixed", self.fixed)] if self.fixed else []
        return [
            *fixed,
            ("Moves with it", "; ".join(map(str, self.companions.companions)) or "nothing"),
        ]

    def dragged(self, label: str) -> list[Difference]:
        """Returns the other packages that differ between this release and the old end."""
        changes = self.made[label].changes if label in self.made else ()
        return [it for it in changes if self.axis and it.name != self.axis.package]

    def _about_companions(self) -> str:
        """Returns the sentences that say whether a companion is to blame, and not the release."""
        found = self.companions
        if self.comparison:
            return self.comparison.headline
        if self.of_images:
            return f"Not narrowed: {listed(found.companions)}." * bool(found.companions)
        if not found.companions:
            return "Nothing else differs between the two."
        moves = f"Moving with it: {listed(found.companions)}."
        if self.axis and found.crossed:
            name = self.axis.package
            said = _CROSSED[found.crossed].format(name=name, guilty=listed(found.to_blame))
            return f"Moving with {name}: {listed(found.companions)}. {said}"
        if found.to_blame:
            return f"{moves} The earlier release does the same with {listed(found.to_blame)} alone."
        if not found.tried:
            return f"{moves} That could not be tested without the release."
        if rest := [it for it in found.companions if it not in found.tried]:
            return f"{moves} That changes nothing by itself, but {listed(rest)} could not be tried."
        return f"{moves} That changes nothing by itself."


def _about_commits(it: CommitsRecorded) -> str:
    """Returns the sentences that give the commits between two nightlies."""
    old, new = it.old[:12], it.new[:12]
    if it.old == it.new:
        return f"Both builds of {it.package} are of commit {old}, so its code is not the cause."
    said = f"The two builds of {it.package} record the commits {old} and {new}."
    if it.recorded != (it.old, it.new):
        said = (
            f"The two builds of {it.package} record snapshots on a branch of nightlies, which have "
            f"the files of the commits {old} and {new}."
        )
    elif not it.checked:
        said += (
            " Its repository was not read. If these are snapshots on a branch of nightlies, as "
            "PyTorch's are, bisect between the commits that their messages name."
        )
    return f"{said} The changes: {it.compare_url}" if it.compare_url else said


def label_of(move: Difference) -> str:
    """Returns the name under which a companion is blamed."""
    return f"{move.title} {move.new}" if move.new else str(move)


def listed(differences: Sequence[Difference]) -> str:
    return some_of([*map(str, differences)], _LISTED)


def read_axis(run: RunDirectory) -> AxisSearch:
    journal = run.journal
    plain = replace(
        read_bisection(run), trials=variant_trials(journal), builds=variant_builds(journal)
    )
    return AxisSearch(
        **vars(plain),
        axis=next(reversed(journal.read(AxisPlanned)), None),
        made={made.label: made for made in journal.read(VariantMade)},
        companions=next(reversed(journal.read(CompanionsTried)), CompanionsTried(())),
        recorded=tuple(journal.read(CommitsRecorded)),
        comparison=next(iter(journal.read(SearchEnded)), None),
    )


def build_axis_result(search: AxisSearch) -> Result:
    """Returns the result of a search among a package's releases."""
    return search_result(_axis_document(search))


def _axis_document(run: AxisSearch) -> dict[str, object]:
    conclusion = run.conclusion or Conclusion(Outcome.INCONCLUSIVE, run.stopped)
    axis = run.axis or AxisPlanned("", "", "", "", {})
    return {
        "schema": 1,
        "job": "axis",
        "outcome": run.outcome,
        "culprits": [*map(asdict, run.blamed)],
        "candidates": conclusion.candidates,
        **inside_fields(run.inside),
        "builds": run.build_count,
        "runs": run.run_count,
        "finished": run.conclusion is not None,
        "headline": run.headline,
        "reason": f"{run.reason} {run.advice}".strip(),
        "axis": axis.package,
        "revision": {"commit": axis.commit, "label": axis.revision},
        "releases": list(axis.versions.values()),
        "steps": step_fields(run),
        "digests": {tag: axis.digests[tag] for tag in axis.versions.values() if axis.digests},
        "commits": [{**asdict(it), "command": run.command_for(it)} for it in run.recorded],
        "comparison": (run.comparison and run.comparison.directory) or None,
        "companions": [*map(asdict, run.companions.companions)],
        "companions_to_blame": [*map(asdict, run.companions.to_blame)],
        "dragged": {label: [*map(asdict, run.dragged(label))] for label in run.made},
        "cell": axis.cell,
        "reproducer": run.reproducer and run.reproducer.folder,
        "find": run.plan and run.plan.find,
        "source": run.plan and run.plan.source,
        "runtime": run.environment and run.environment.lock.runtime,
        "probe": run.chosen and run.chosen.probe,
        "also_differ": run.chosen.also_differ if run.chosen else [],
        "symptom": run.symptom and {"label": run.symptom.label, **asdict(run.symptom.observation)},
        "symptoms": symptom_fields(run),
        "adjacent_failures": [*map(asdict, conclusion.adjacent_failures)],
        "change": change_fields(conclusion.change) if conclusion.change else None,
    }


@dataclass(frozen=True)
class Diagnosis:
    """All that the journal of a triage or a comparison holds."""

    directory: Path
    started: RunStarted
    sides: SidesListed
    probe: str | None
    corners: tuple[Corner, ...]
    narrowed: Narrowed | None
    searches: tuple[SearchEnded, ...]
    trials: tuple[TrialRan, ...]
    builds: tuple[BuildEnded, ...]
    answer: DiagnosisConcluded
    finished: bool
    reproducer: ReproducerWritten | None
    inside: tuple[Inside, ...]

    @property
    def outcome(self) -> str:
        return self.answer.outcome or "listed"

    @property
    def build_count(self) -> int:
        return sum(it.compiled for it in self.builds) + sum(it.builds for it in self.searches)

    @property
    def run_count(self) -> int:
        return sum(it.ran for it in self.trials) + sum(it.runs for it in self.searches)

    @property
    def symptom(self) -> TrialRan | None:
        """The failing trial that is nearest to the answer."""
        probed = [it for it in self.trials if it.probe == self.probe]
        failed = [it for it in probed if it.observation.verdict.is_failure]
        near = [it for it in failed if self.narrowed and it.label == self.narrowed.failing]
        return next(iter([*near, *failed]), None)


def read_diagnosis(run: RunDirectory) -> Diagnosis:
    journal = run.journal
    stopped = why_stopped(journal, finished=False) or ""
    unfinished = DiagnosisConcluded(Outcome.INCONCLUSIVE, "The run did not finish", stopped)
    concluded, chosen = journal.read(DiagnosisConcluded), journal.read(ProbeChosen)
    return Diagnosis(
        run.path,
        journal.read(RunStarted)[0],
        [SidesListed("", "", ()), *journal.read(SidesListed)][-1],
        chosen[-1].probe if chosen else None,
        [CornersTried(()), *journal.read(CornersTried)][-1].corners,
        next(reversed(journal.read(Narrowed)), None),
        tuple(journal.read(SearchEnded)),
        variant_trials(journal),
        variant_builds(journal),
        concluded[-1] if concluded else unfinished,
        bool(concluded),
        next(iter(journal.read(ReproducerWritten)), None),
        tuple(
            it for ended in journal.read(SearchEnded) for it in _inside(run.path, ended.directory)
        ),
    )


def search_within(run: Path, search: str) -> RunDirectory | None:
    """Returns the run of one of a run's searches, or None if it is gone or lies outside."""
    is_within = (run / search).resolve().is_relative_to(run.resolve())
    return saved_run(run / search) if is_within and holds_run(run / search) else None


def _inside(run: Path, search: str) -> list[Inside]:
    """Returns what one of a run's searches found inside its culprit, with paths from the run."""
    if (found := search_within(run, search)) is None:
        return []
    own = read_inside(run / search, found.journal)
    return [replace(it, directory=it.directory and f"{search}/{it.directory}") for it in own]


def build_diagnosis_result(diagnosis: Diagnosis) -> Result:
    """Returns the result of a triage or a comparison."""
    document = _diagnosis_document(diagnosis)
    tables = [
        Section(title, table=_table(columns, document[name])) for title, name, columns in _TABLES
    ]
    return search_result(document, tables)


def _table(columns: tuple[str, ...], records: Sequence[Document]) -> Table:
    rows = (("(absent)" if it[name] is None else it[name] for name in columns) for it in records)
    return Table("", columns, tuple(map(tuple, rows)))


def _differing(rows: Sequence[Sequence[str]]) -> list[dict[str, str]]:
    return [dict(zip(("check", "old", "new"), row, strict=True)) for row in rows]


def _diagnosis_document(run: Diagnosis) -> Document:
    narrowed = run.narrowed if run.narrowed and run.narrowed.confidence else None
    return {
        "schema": 1,
        "job": run.started.job,
        "outcome": run.outcome,
        "blame": run.answer.blame,
        "headline": run.answer.headline,
        "reason": run.answer.reason,
        "finished": run.finished,
        "old": run.sides.old,
        "new": run.sides.new,
        "probe": run.probe,
        "culprits": [asdict(it) for search in run.searches for it in search.culprits],
        **inside_fields(run.inside),
        "needed": [*map(asdict, narrowed.needed)] if narrowed else [],
        "dragged": [*map(asdict, narrowed.dragged)] if narrowed else [],
        "minimal": narrowed and narrowed.minimal,
        "differences": [{**asdict(it.difference), "why": it.why} for it in run.sides.suspects],
        "unvaried": [*map(asdict, run.sides.unvaried)],
        "verdicts": _differing(run.sides.verdicts),
        "timings": _differing(run.sides.timings),
        "corners": [*map(asdict, run.corners)],
        "searches": [{"directory": it.directory, "outcome": it.outcome} for it in run.searches],
        "symptom": run.symptom and {"label": run.symptom.label, **asdict(run.symptom.observation)},
        "reproducer": run.reproducer and run.reproducer.folder,
        "builds": run.build_count,
        "runs": run.run_count,
    }
