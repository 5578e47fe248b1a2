"""Prints the answer of a triage or a comparison."""

from collections.abc import Iterator, Sequence

from stackbisect.cli.terminal import Terminal, printable
from stackbisect.errors import ExitCode
from stackbisect.record.environment import SidesListed
from stackbisect.report.inquiry import Inquiry
from stackbisect.search.model import Outcome
from stackbisect.wording import count

_SHOWN = 15
_WIDEST = 48


def print_sides(sides: SidesListed, terminal: Terminal) -> None:
    lines = []
    if sides.verdicts:
        lines += [
            "checks that differ:",
            *_aligned([("check", "A", "B"), *sides.verdicts], "checks"),
        ]
    if sides.suspects:
        rows = [
            (it.kind, it.title, it.old or _nothing(it.old), it.new or _nothing(it.new), suspect.why)
            for suspect in sides.suspects
            for it in [suspect.difference]
        ]
        lines += [f"{count(len(rows), 'difference')}, the likeliest first:"]
        lines += _aligned([("kind", "name", "A", "B", ""), *rows], "differences")
    terminal.say("\n".join([f"A: {sides.old}", f"B: {sides.new}", *lines]))


def conclude(run: Inquiry, terminal: Terminal) -> ExitCode:
    terminal.console.print(printable(f"\n{run.outcome}: {run.answer.headline}"), style="bold")
    lines = [run.answer.reason]
    if run.corners:
        corners = [(it.code, it.environment, it.result) for it in run.corners]
        lines += _aligned([("code", "environment", ""), *corners], "rows")
    lines += [f"  {it.headline}: {run.directory / it.directory}/index.html" for it in run.searches]
    if symptom := run.symptom:
        seen = symptom.observation
        lines += ["", f"At {symptom.label}, {seen.verdict}: {seen.summary}"]
    if run.trials:
        lines += ["", f"{count(run.build_count, 'build')}, {count(run.run_count, 'run')}"]
    terminal.say("\n".join([*lines, f"report: {run.directory / 'index.html'}"]))
    answered = run.answer.outcome in (None, Outcome.FOUND)
    return ExitCode.OK if answered else ExitCode.NO_SINGLE_ANSWER


def _nothing(value: str | None) -> str:
    return "(absent)" if value is None else "(empty)"


def _aligned(rows: Sequence[Sequence[str]], what: str) -> Iterator[str]:
    """The first row is the heading."""
    shown = [[_cut(text) for text in row] for row in rows[: _SHOWN + 1]]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    yield from (f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in shown)
    if len(rows) > len(shown):
        yield f"  and {len(rows) - len(shown)} more {what}, in the report"


def _cut(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _WIDEST else f"{text[: _WIDEST - 3]}..."
