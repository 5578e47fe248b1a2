"""The answer of a search as the terminal shows it, and the steps that follow a found commit.

An answer fits a screen. Guilty lines and then blank rows give way to make it fit, and nothing that
qualifies it does. Evidence and the comparison of the builds are in the report.
"""

import argparse
import textwrap
from collections.abc import Callable, Iterator
from itertools import pairwise
from os.path import commonprefix

from stackbisect.cli import options
from stackbisect.cli.terminal import Answer, Terminal, aligned
from stackbisect.journal.directory import RunDirectory
from stackbisect.journal.events.bisection import Lines, ReproducerWritten
from stackbisect.journal.events.environment import SidesListed
from stackbisect.journal.events.trials import TrialRan
from stackbisect.model.errors import ExitCode
from stackbisect.model.observation import Table, Verdict
from stackbisect.model.wording import count, percent, some_of
from stackbisect.report.result import PAGE
from stackbisect.runner.context import RunContext
from stackbisect.runtimes.packages.differences import Suspect
from stackbisect.search.model import Outcome
from stackbisect.search.quantities import show
from stackbisect.system.text import clipped, plain
from stackbisect.workflows.bisect.explanation import Account
from stackbisect.workflows.bisect.progress import describe_verdict
from stackbisect.workflows.bisect.result import Bisection, read_bisection
from stackbisect.workflows.bisect.run import Finding
from stackbisect.workflows.dependency.run import look_inside_commit, look_inside_release
from stackbisect.workflows.environment.axis import ReleaseFinding
from stackbisect.workflows.environment.result import Diagnosis, build_diagnosis_result, read_axis
from stackbisect.workflows.explain.run import explain
from stackbisect.workflows.explain.trials import Budget
from stackbisect.workflows.job_logs.result import read_comparison
from stackbisect.workflows.reproducer.run import write_reproducer

_SCREEN_ROWS, _SCREEN_COLUMNS = 25, 100
_MOST_UNSEARCHED_CHANGES = 100
_FEWEST_DIFF_ROWS = 5
_GAP_WITHIN_A_SPAN = 10
_MOST_COLUMNS_BEFORE_A_CHANGE = 50
_SHOWN_CANDIDATES = 10
_SHOWN_DIFFERENCES = 15
_WIDEST_VALUE = 40


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("after the commit or release is found").add_argument
    add("--no-explain", action="store_true", help="name it, and do not look into its lines")
    add_budget_flags(add)


def add_budget_flags(add: Callable[..., object]) -> None:
    add(
        "--explain-trials",
        type=options.whole_number,
        metavar="N",
        help=f"try at most N parts of its diff (default: {Budget.trials}, or the project's)",
    )
    add(
        "--explain-time",
        type=options.seconds,
        metavar="SECONDS",
        help=f"try no new part after this (default: {Budget.seconds}, or the project's)",
    )


def follow_up(
    args: argparse.Namespace, terminal: Terminal, last: bool = False
) -> Callable[[Finding], None]:
    """Returns the step after a search: it explains the culprit, writes the reproducer, and gives
    the answer, even if it is interrupted. For `last`, see `print_summary`."""

    def then(finding: Finding) -> None:
        run = finding.run
        try:
            if finding.conclusion.culprits and not args.no_explain:
                _explain(finding, _budget(args, finding.context), terminal)
            if folder := write_reproducer(finding):
                files = tuple(sorted(file.name for file in folder.iterdir() if file.is_file()))
                run.journal.append(ReproducerWritten(run.relative(folder), files))
        finally:
            print_summary(read_bisection(run), terminal, last)

    return then


def _budget(args: argparse.Namespace, context: RunContext) -> Budget:
    usual = context.spec.project.explain
    return Budget(
        args.explain_trials or usual.trials or Budget.trials,
        args.explain_time or usual.time or Budget.seconds,
    )


def _explain(finding: Finding, budget: Budget, terminal: Terminal) -> None:
    """Names the commit first, as the search for its lines may take many minutes."""
    run = finding.run
    terminal.say(f"{read_bisection(run).headline}; report so far: {run.path / PAGE}")
    with run.clock.explaining():
        explain(finding, budget)
    explanation = read_bisection(run).explanation
    for account in explanation.accounts if explanation else ():
        if account.build_summary:
            terminal.say(f"build: {account.build_summary}")
    with run.clock.explaining():
        look_inside_commit(finding, budget)


def follow_up_release(
    args: argparse.Namespace, terminal: Terminal, last: bool = False
) -> Callable[[ReleaseFinding], None]:
    """Returns the step after a search of releases, which does as that of `follow_up` does."""

    def then(finding: ReleaseFinding) -> None:
        run = finding.experiment.run
        try:
            finding.write_reproducer()  # First, as what follows may take long, or be interrupted.
            if finding.pair and not args.no_explain:
                terminal.say(f"{read_axis(run).headline}; report so far: {run.path / PAGE}")
                with run.clock.explaining():
                    look_inside_release(finding, _budget(args, finding.experiment.context))
                if any(it.lines for it in read_axis(run).inside):
                    finding.write_reproducer()
        finally:
            print_summary(read_axis(run), terminal, last)

    return then


def print_summary(run: Bisection, terminal: Terminal, last: bool = False) -> None:
    """Prints a bisection's answer: at once, or with `last`, after all else that is printed."""
    answer = Answer(f"{run.outcome}: {run.headline}", _answer_lines(run))
    if last:
        terminal.answer = answer
    else:
        terminal.show(answer)


def _answer_lines(run: Bisection) -> list[str]:
    """Lays out all but the headline. The guilty lines get the rows that the rest leaves."""
    accounts = run.explanation.accounts if run.explanation else ()

    def lay_out(diff_rows: int) -> list[str]:
        commits, reason = list(_commits(run)), _wrapped(run.reason, run.advice)
        verdict = commits + reason if run.outcome is Outcome.FOUND else reason + commits
        if meaning := _meaning(run):
            sections = [meaning, [*verdict, *_notes(run)]]
        else:
            sections = [verdict, [*_symptoms(run), *_notes(run)]]
        sections += (_guilty_lines(account, diff_rows) for account in accounts)
        sections[-1] += _fix(run)
        sections.append(_inside(run, diff_rows))
        sections.append(list(_cost_and_files(run)))
        return [line for section in sections if section for line in ("", *section)][1:]

    free = _SCREEN_ROWS - 1 - len(lay_out(0))
    lines = lay_out(max(_FEWEST_DIFF_ROWS, free // max(len(accounts) + bool(run.inside), 1)))
    blank = [at for at, line in enumerate(lines) if not line]
    excess = len(lines) - (_SCREEN_ROWS - 1)
    dropped = blank[-excess:] if 0 < excess <= len(blank) else []
    return [line for at, line in enumerate(lines) if at not in dropped]


def _meaning(run: Bisection) -> list[str]:
    """Says what the failure means for users, and then what was seen."""
    if not ((meaning := run.meaning) and (symptom := run.symptom)):
        return []
    inferred, seen = f"Inferred: {meaning.inferred}", symptom.observation
    if meaning.load_tried or meaning.probe != symptom.probe:
        return [*_wrapped(f"Observed: {meaning.observed}", inferred), *_symptoms(run)]
    return _wrapped(inferred, f"Observed: At {symptom.label}, {seen.summary}", seen.caveat)


def _commits(run: Bisection) -> Iterator[str]:
    """Yields the culprits with their confidence, or else the candidates."""
    if (conclusion := run.conclusion) is None:
        return
    for culprit in conclusion.culprits:
        info = run.commits[culprit.commit]
        byline = f" ({info.author}, {info.date})" if info.author else ""
        tests = f"{'fixed' if run.seeks_fix else 'broke'} {some_of(culprit.tests)}"
        yield from _wrapped(
            f"{info.commit} {_one_row(info.subject)}{byline}",
            tests if culprit.tests else "",
            f"confidence {percent(culprit.confidence)}",
            indent="  ",
        )
    if not conclusion.culprits:
        for commit in conclusion.candidates[:_SHOWN_CANDIDATES]:
            yield _one_row(f"  {run.label(commit)} {run.commits[commit].subject}")
        if len(conclusion.candidates) > _SHOWN_CANDIDATES:
            yield f"  and {len(conclusion.candidates) - _SHOWN_CANDIDATES} more, in result.json"


def _symptoms(run: Bisection) -> Iterator[str]:
    for symptom in run.symptoms if run.conclusion else ():
        yield from _symptom(symptom)


def _symptom(trial: TrialRan) -> list[str]:
    """Describes a failure, with its caveat."""
    seen = trial.observation
    text = f"At {trial.label}, {describe_verdict(trial.probe, seen.verdict)}: {seen.summary}"
    return _wrapped(text, seen.caveat)


def _notes(run: Bisection) -> Iterator[str]:
    """Yields the measured change, and all else that qualifies the conclusion."""
    if (conclusion := run.conclusion) is None:
        return
    if change := conclusion.change:
        before, after = (show(it, change.unit) for it in (change.before, change.after))
        interval = f"95% interval {change.ratio_low:.3g} to {change.ratio_high:.3g}"
        interval = "a bound, as runs timed out" if change.timed_out else interval
        yield f"metric: {before} to {after}, {change.ratio:.3g}x ({interval})"
    if conclusion.adjacent_failures:
        for failure in filter(None, [*conclusion.adjacent_failures, conclusion.failure]):
            yield from _wrapped(f"from {run.label(failure.first_seen)}: {failure.signature}")
    if advised := run.next_command:
        yield advised.purpose
        yield f"  {advised.command}"
    if run.fixups:
        yield from _wrapped(f"Changed before building: {', '.join(it.name for it in run.fixups)}.")
    if dropped := run.shortcuts_dropped:
        yield from _wrapped(f"{dropped.reason}, so no trial on a shortcut counts.")
    if run.chosen and run.chosen.also_differ:
        yield from _wrapped(f"The ends also differ in {', '.join(run.chosen.also_differ)}.")


def _guilty_lines(account: Account, most_rows: int) -> list[str]:
    """Shows one culprit's guilty lines in about `most_rows`, and what proves them."""
    causes, rows = account.groups, []
    if not account.narrowed.minimal and sum(it.count for it in causes) > _MOST_UNSEARCHED_CHANGES:
        most_rows = 0  # The first few of so many would only look guilty.
    for number, cause in enumerate(causes if most_rows else (), start=1):
        own = [f"cause {number}:"] * (len(causes) > 1) + list(_diff_rows(cause))
        rows += _cut(own, max(most_rows // len(causes), _FEWEST_DIFF_ROWS), cause)
    warning = f"warning: {account.warning}" if account.warning else ""
    rows += _wrapped(account.proof, warning)
    for variant in account.with_twins:
        rows += _wrapped(account.twin_proof(variant))
        rows += _cut(list(_diff_rows(variant.twins)), _FEWEST_DIFF_ROWS, variant.twins)
    return [f"lines: {account.headline}", *rows, *_wrapped(account.look_alikes)]


def _cut(rows: list[str], most: int, lines: Lines) -> list[str]:
    """Cuts the rows of these lines to `most`. The last then says where in their file all are."""
    if len(rows) <= most:
        return rows
    spans: list[list[int]] = []
    for number in sorted(it.line for it in lines.listed if it.line):
        if spans and number - spans[-1][-1] <= _GAP_WITHIN_A_SPAN:
            spans[-1].append(number)
        else:
            spans.append([number])
    places = ", ".join(f"{it[0]}-{it[-1]}" if it[-1] > it[0] else str(it[0]) for it in spans)
    is_whole = lines.file_count == 1 and lines.count == len(lines.listed) and places
    last = "  and more, in the report" + (f"; all are at lines {places}" if is_whole else "")
    return [*rows[: most - 1], _one_row(last)]


def _diff_rows(lines: Lines) -> Iterator[str]:
    """Yields the rows of a diff. A long changed line is cut so that the change stays in sight."""
    rows = [(mark, plain(text).expandtabs(4)) for mark, text in lines.as_diff()]
    for at, ((mark, old), (next_mark, new)) in enumerate(pairwise(rows)):
        alike = len(commonprefix([old, new]))  # noqa: RUF071  These are not paths.
        if (mark, next_mark) == ("-", "+") and alike > _MOST_COLUMNS_BEFORE_A_CHANGE:
            start = alike - _MOST_COLUMNS_BEFORE_A_CHANGE
            if max(len(old), len(new)) > _SCREEN_COLUMNS - len("    - "):
                rows[at : at + 2] = ("-", f"...{old[start:]}"), ("+", f"...{new[start:]}")
    for mark, text in rows:
        yield _one_row(f"    {mark} {text}") if mark in ("+", "-") else f"  {text}"


def _fix(run: Bisection) -> list[str]:
    """Says why the search for the lines stopped early, and whether the patch works."""
    if (explanation := run.explanation) is None:
        return []
    verdict = f"{explanation.fix.file} {explanation.fix_verdict}" if explanation.fix else ""
    return _wrapped(explanation.stopped, verdict)


def _inside(run: Bisection, diff_rows: int) -> list[str]:
    """Shows what was found inside the package or submodule that the culprit moves."""
    rows = []
    for it in (it for it in run.inside if it.is_worth_showing):
        rows += _wrapped(it.headline)
        if info := it.commit:
            byline = f"{info.commit} {_one_row(info.subject)} ({info.author}, {info.date})"
            rows += _wrapped(byline, f"confidence {percent(it.confidence or 0)}", indent="  ")
        if found := it.explanation:
            rows += [row for account in found.accounts for row in _guilty_lines(account, diff_rows)]
            verdict = f"{it.patch} {found.fix_verdict} {it.how_to_apply}" if it.patch else ""
            rows += _wrapped(found.stopped, verdict)
    return rows


def _cost_and_files(run: Bisection) -> Iterator[str]:
    yield f"{count(run.build_count, 'build')}, {count(run.run_count, 'run')}"
    # The log of a risk holds nothing that the report lacks.
    if run.symptom and run.symptom.log and run.symptom.observation.verdict is not Verdict.AT_RISK:
        yield f"log of {run.symptom.label}: {run.directory / run.symptom.log}"
    if run.explanation and run.explanation.fix:
        yield f"patch: {run.directory / run.explanation.fix.file}"
    yield from (
        f"patch of {it.event.subject}: {run.directory / it.patch}" for it in run.inside if it.patch
    )
    yield f"report: {run.directory / PAGE}"


def _wrapped(*paragraphs: str, indent: str = "") -> list[str]:
    """Breaks text into lines that fit the screen, and leaves out empty paragraphs.

    Credentials are masked first, since one that is split could no longer be recognised.
    """
    wrapper = textwrap.TextWrapper(
        _SCREEN_COLUMNS, indent, indent, break_long_words=False, break_on_hyphens=False
    )
    return [line for text in paragraphs for line in wrapper.wrap(plain(text))]


def _one_row(text: str) -> str:
    return clipped(plain(text).expandtabs(4), _SCREEN_COLUMNS)


def print_sides(sides: SidesListed, terminal: Terminal) -> None:
    """Prints what differs between two environments."""
    lines = [f"A: {sides.old}", f"B: {sides.new}"]
    if sides.verdicts:
        lines += aligned(Table("Checks that differ", ("check", "A", "B"), sides.verdicts))
    if sides.timings:
        lines += aligned(Table("Timings that differ", ("check", "A", "B"), sides.timings))
    if sides.suspects:
        title = f"{count(len(sides.suspects), 'difference')}, the likeliest first"
        rows = tuple(map(_row, sides.suspects))
        lines += aligned(Table(title, ("kind", "name", "A", "B", ""), rows), _SHOWN_DIFFERENCES)
    terminal.say("\n".join(lines))


def conclude(run: Diagnosis, terminal: Terminal) -> ExitCode:
    """Leaves the answer of `compare` or `triage` to be printed last, and returns the exit code."""
    lines = _wrapped(run.answer.reason)
    if run.corners:
        corners = tuple((it.code, it.environment, it.result) for it in run.corners)
        lines += aligned(Table("Tried apart", ("code", "environment", ""), corners))
    lines += [f"  {it.headline}: {run.directory / it.directory}/index.html" for it in run.searches]
    if run.symptom:
        lines += ["", *_symptom(run.symptom)]
    if run.trials:
        lines += ["", f"{count(run.build_count, 'build')}, {count(run.run_count, 'run')}"]
    lines.append(f"report: {run.directory / PAGE}")
    terminal.answer = Answer(f"{run.outcome}: {run.answer.headline}", lines)
    return build_diagnosis_result(run).exit_code


def conclude_logs(run: RunDirectory, terminal: Terminal) -> ExitCode:
    """Leaves the answer of `compare` for two jobs' logs to be printed last."""
    it = read_comparison(run)
    terminal.say("\n".join(f"{side}: {title}" for side, title in it.facts))
    lines = _wrapped(it.reason)
    for table in it.evidence:
        lines += [f"  {table.title}:", *(_one_row(f"    {row[0]}") for row in table.rows[:3])]
    if changes := [(change.meaning,) for change in it.compared.changes]:
        more = len(changes) - _SHOWN_DIFFERENCES
        rows = [*changes[:_SHOWN_DIFFERENCES], *[(f"and {more} more, in the report",)] * (more > 0)]
        lines += aligned(Table(it.differences.title, ("",), tuple(rows)))
    lines += [*_wrapped(*it.compared.unknown), f"report: {run.path / PAGE}"]
    terminal.answer = Answer(f"{it.outcome}: {it.headline}", lines)
    return ExitCode.OK


def _row(suspect: Suspect) -> tuple[str, ...]:
    it = suspect.difference
    return (it.kind, it.title, _short(it.old), _short(it.new), suspect.why)


def _short(value: str | None) -> str:
    """Shortens a value for a table. The end is kept, as that of a path says the most."""
    text = "(absent)" if value is None else " ".join(value.split())
    return text if len(text) <= _WIDEST_VALUE else f"...{text[3 - _WIDEST_VALUE :]}"
