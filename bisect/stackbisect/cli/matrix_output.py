"""A matrix on the terminal: the plan that `--list` prints, and the grid of a run."""

from collections import defaultdict
from collections.abc import Sequence

from rich.text import Text

from stackbisect.cli.terminal import Terminal, printable
from stackbisect.config.matrix import Dropped, Matrix
from stackbisect.jobs.matrix_list import ListedCell
from stackbisect.observation import Verdict
from stackbisect.report.matrix_result import Entry, MatrixResult
from stackbisect.wording import count

_WIDEST_ALIGNED_ID = 90


def print_plan(matrix: Matrix, listed: Sequence[ListedCell], terminal: Terminal) -> None:
    width = _id_width([each.cell.id for each in listed])
    lines = [f"{matrix.path}: {count(len(listed), 'cell')}, {len(matrix.dropped)} dropped"]
    for each in listed:
        expected = matrix.expected_failures.get(each.cell.id, ())
        notes = "".join(f"; expected to fail: {entry.reason}" for entry in expected)
        lines.append(f"  {each.cell.id:{width}}  {_prospect(each)}{notes}")
    lines += _dropped_lines(matrix.dropped)
    lines += [f"warning: {warning}" for warning in matrix.warnings]
    _write(lines, terminal)


def print_grid(result: MatrixResult, terminal: Terminal) -> None:
    columns = result.columns
    rows = [[Text("cell", "bold"), *(Text(check.title, "bold") for check in columns)]]
    for row in result.rows:
        rows.append([Text(row.cell), *(_word(row.entries.get(check)) for check in columns)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    terminal.say("")
    for texts in rows if result.rows else ():
        for text, width in zip(texts[:-1], widths, strict=False):
            text.pad_right(width - len(text))
        terminal.console.print(Text("  ").join(texts))
    _write(["", *_explanations(result), *_dropped_lines(result.plan.dropped)], terminal)
    ending = result.outcome.replace("-", " ")
    terminal.say(f"{result.plan.project} {result.plan.label}: {ending} ({result.tally})")


def _prospect(listed: ListedCell) -> str:
    readiness, gpus = listed.readiness, listed.gpus
    if readiness.why_not:
        return f"cannot run here ({readiness.why_not})"
    environment = f"{readiness.runtime}, {'cached' if readiness.cached else 'not cached'}"
    if gpus.uuids:
        return f"{environment}; runs on {count(len(gpus.uuids), 'GPU')}"
    if not listed.cell.cuda:
        return f"{environment}; runs on CPUs"
    return f"{environment}; CPU and static checks only ({listed.cell.static_only or gpus.why_not})"


def _word(entry: Entry | None) -> Text:
    if entry is None:
        return Text("-", "dim")
    if entry.is_unexpected_failure:
        return Text(entry.word, "bold red")
    if entry.expected or entry.verdict is Verdict.INFRA:
        return Text(entry.word, "yellow")
    return Text(entry.word, "green" if entry.verdict is Verdict.PASS else "dim")


def _explanations(result: MatrixResult) -> list[str]:
    """For all but plain passes. Checks of one cell that share an explanation share its lines."""
    lines = []
    for row in result.rows:
        titles: dict[str, list[str]] = defaultdict(list)
        for entry in row.entries.values():
            if entry.verdict is not Verdict.PASS or entry.expected:
                titles[_explanation(entry)].append(entry.check.title)
        lines += [f"{row.cell}:"] if titles else []
        lines += [f"  {', '.join(checks)}: {text}" for text, checks in titles.items()]
    return lines


def _explanation(entry: Entry) -> str:
    parts = [f"{entry.word}: {entry.observation.summary}"]
    if entry.expected:
        parts.append(f"a failure was expected: {entry.expected}")
    if entry.log:
        parts.append(f"log: {entry.log}")
    return "\n".join(parts).replace("\n", "\n    ")


def _dropped_lines(dropped: Sequence[Dropped]) -> list[str]:
    width = _id_width([each.id for each in dropped])
    lines = [f"  {each.id:{width}}  {each.reason}" for each in dropped]
    return ["dropped:", *lines] if lines else []


def _id_width(ids: Sequence[str]) -> int:
    return min(_WIDEST_ALIGNED_ID, max(map(len, ids), default=0))


def _write(lines: Sequence[str], terminal: Terminal) -> None:
    """Past rich, which takes seconds to lay out thousands of lines."""
    terminal.console.file.write(printable("".join(f"{line}\n" for line in lines)))
    terminal.console.file.flush()
