"""The values of a bisection's HTML page, whose template is reports/templates/bisect.html.j2.

Most of this module is the picture of the search: which revisions were tried, in which order.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from stackbisect.journal.directory import RunDirectory
from stackbisect.journal.events.bisection import RangeListed, read_links
from stackbisect.journal.events.trials import TrialRan
from stackbisect.model.observation import Verdict
from stackbisect.report.grid import Standing
from stackbisect.report.html import Page
from stackbisect.report.plot import Plot, Rule, Series, plottable
from stackbisect.report.writer import Report
from stackbisect.workflows.bisect.result import Bisection, build_result, read_bisection

_MOST_STEPS = 60
_MOST_DOTS = 1500


def build_report(run: RunDirectory) -> Report:
    """Returns a bisection's result, and the values of bisect.html.j2."""
    bisection = read_bisection(run)
    picture = _picture(bisection, next(reversed(run.journal.read(RangeListed)), None))
    values = {"run": bisection, "picture": picture, "links": read_links(run.journal)}
    return Report(build_result(bisection), Page(values, len(bisection.trials)))


@dataclass(frozen=True)
class Step:
    """One revision that the search tried, with the result of all its runs.

    `place` is its position in the range in percent, or None if it lies outside. `between` is the
    span from the nearest pass to the nearest failure at the time when it was chosen.
    """

    commit: str
    label: str
    place: float | None
    standing: Standing
    words: str
    between: tuple[float, float] | None


class SearchPicture:
    """The picture of a search: each revision that was tried, on a line from old to new.

    `order` has the revisions from the old end to the new, and is empty if they are not known.
    """

    def __init__(self, run: Bisection, order: Sequence[str], is_line: bool) -> None:
        self._run, self.size, self.is_line = run, len(order), is_line
        self._index = {commit: index for index, commit in enumerate(order)}
        self._runs: dict[str, list[TrialRan]] = defaultdict(list)
        stepped_to = {visit.revision for steps in run.steps for visit in steps.visits}
        for trial in run.searched:
            if trial.commit in stepped_to and self._position(trial.commit) is None:
                continue  # The page has a table of those.
            self._runs[trial.commit].append(trial)
        conclusion, self._symptom = run.conclusion, run.symptom
        self._change = conclusion.change if conclusion else None
        self._others = (
            {it.signature for it in conclusion.adjacent_failures} if conclusion else set()
        )
        self.culprits = [it.commit for it in conclusion.culprits] if conclusion else []
        self.left_out = max(len(self._runs) - _MOST_STEPS, 0)

    def place(self, commit: str) -> float | None:
        index = self._position(commit)
        return None if index is None else round(100 * index / (self.size - 1), 2)

    @property
    def answers(self) -> list[float]:
        return [place for place in map(self.place, self.culprits) if place is not None]

    @property
    def steps(self) -> list[Step]:
        """The revisions, in the order in which they were first tried."""
        if self.size < 2:
            return []
        steps: list[Step] = []
        for commit, runs in list(self._runs.items())[:_MOST_STEPS]:
            found = (self.place(commit), *self._seen(runs), self._between(steps))
            steps.append(Step(commit, runs[0].label, *found))
        return steps

    @property
    def metric(self) -> Plot | None:
        """The plot of the metric by revision, or None if fewer than two were measured."""
        plan, measured = self._run.plan, {}
        for commit, runs in self._runs.items():
            if (index := self._position(commit)) is not None and (values := _metrics(runs)):
                measured[index] = values
        if plan is None or len(measured) < 2:
            return None
        dots = [(x, y) for x, values in measured.items() for y in values][:_MOST_DOTS]
        medians = sorted((x, median(values)) for x, values in measured.items())
        places = ((self._run.label(it), self._position(it)) for it in self.culprits)
        return Plot(
            "From the old end to the new",
            [Series("median", medians, marked=False), Series("one run", dots, joined=False)],
            [Rule(plan.old.label, 0), Rule(plan.new.label, self.size - 1)],
            events=[Rule(label, index) for label, index in places if index is not None],
        )

    def _position(self, commit: str) -> int | None:
        return self._index.get(commit, self._index.get(RangeListed.short(commit)))

    def _seen(self, runs: Sequence[TrialRan]) -> tuple[Standing, str]:
        """Returns the standing of one revision's runs, and their result in words."""
        if values := _metrics(runs):
            middle = median(values)
            words = f"{middle:.4g}" + (f", median of {len(values)}" if values[1:] else "")
            return self._side_of(middle), words
        standing = min(map(self._standing, runs), key=lambda it: (it is Standing.UNSURE, it))
        verdicts = Counter(it.observation.verdict for it in runs if self._standing(it) is standing)
        (verdict, times), *_ = verdicts.most_common()
        word = verdict.replace("not-run", "not run")
        if standing is Standing.GOOD and verdict is not Verdict.PASS:
            word = "pass (other tests fail)"
        if standing is Standing.UNSURE and runs[0].observation.signature in self._others:
            word = f"{word} (another failure)"
        return standing, f"{word}, {times} of {len(runs)}" if runs[1:] else word

    def _standing(self, trial: TrialRan) -> Standing:
        seen = trial.observation
        if self._run.passed(trial):
            return Standing.GOOD
        seeks_build = self._symptom and self._symptom.observation.verdict is Verdict.BUILD_FAILED
        untestable = seen.verdict is Verdict.BUILD_FAILED and not seeks_build
        is_sought = seen.verdict.is_failure and not (untestable or seen.signature in self._others)
        return Standing.BAD if is_sought else Standing.UNSURE

    def _side_of(self, value: float) -> Standing:
        """Returns whether a measurement is nearer to the good side of the change or to the bad.

        Until the search has found a change, it is neither.
        """
        if not (self._change and self.culprits):
            return Standing.ABSENT
        is_after = abs(value - self._change.after) < abs(value - self._change.before)
        return Standing.BAD if is_after != self._run.seeks_fix else Standing.GOOD

    def _between(self, earlier: Sequence[Step]) -> tuple[float, float] | None:
        """Returns the span between the nearest pass and the nearest failure in these steps.

        There is none in a history with branches, or where the results contradict each other.
        """
        sides = (Standing.GOOD, Standing.BAD)[:: -1 if self._run.seeks_fix else 1]
        old, new = (
            [it.place for it in earlier if it.standing is side and it.place is not None]
            for side in sides
        )
        return (
            (max(old), min(new)) if self.is_line and old and new and max(old) < min(new) else None
        )


def _metrics(runs: Sequence[TrialRan]) -> list[float]:
    values = (plottable(trial.observation.metric) for trial in runs)
    return [value for value in values if value is not None]


def _picture(run: Bisection, listed: RangeListed | None) -> SearchPicture:
    if listed:
        return SearchPicture(run, listed.commits.split(), not listed.has_branches)
    return SearchPicture(run, _order_by_parents(run), is_line=True)


def _order_by_parents(run: Bisection) -> list[str]:
    """Returns the range from old to new by following first parents, or [] if some are unknown.

    This is for a journal that does not list its range, but describes each commit of a short one.
    """
    if run.plan is None:
        return []
    known, line = {**run.commits, run.plan.new.commit: run.plan.new}, [run.plan.new.commit]
    while len(line) <= run.plan.commits_between and (info := known.get(line[-1])) and info.parents:
        line.append(info.parents[0])
    is_whole = line[-1] == run.plan.old.commit and len(line) == run.plan.commits_between + 1
    return line[::-1] if is_whole else []
