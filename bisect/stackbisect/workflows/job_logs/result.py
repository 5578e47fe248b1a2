"""The result and the page of a comparison of two jobs' logs."""

from dataclasses import asdict, dataclass

from stackbisect.journal.directory import RunDirectory
from stackbisect.journal.events.job_logs import FirstFailure, LogsCompared, LogSummary
from stackbisect.model.observation import Table
from stackbisect.model.wording import count
from stackbisect.report.html import Page
from stackbisect.report.result import Case, Document, Result, Section, Status, known_facts
from stackbisect.report.writer import Report
from stackbisect.workflows.environment.result import build_diagnosis_result, read_diagnosis

WORKFLOW = "compare-logs"
_NOTHING = LogSummary("", 0, None, None)


@dataclass(frozen=True)
class Comparison:
    """Two logs as they are shown, in the terminal and in each report."""

    compared: LogsCompared
    finished: bool = True

    @property
    def outcome(self) -> str:
        return "listed" if self.finished else "inconclusive"

    @property
    def failures(self) -> list[tuple[str, FirstFailure]]:
        """Each failed job's log and what went wrong in it, the second job first."""
        logs = (self.compared.new, self.compared.old)
        return [(it.path, it.failure) for it in logs if it.failure]

    @property
    def headline(self) -> str:
        compared = self.compared
        if not self.finished:
            return "The run did not finish"
        telling = [it for it in compared.changes if not it.is_minor]
        if compared.new.failure and (compared.new.failure.names_someone or not telling):
            return compared.new.failure.summary
        if telling:
            return telling[0].meaning
        if not self._show_the_setup:
            return "The logs show too little of NCCL's setup to be compared"
        if compared.changes:
            return "Nothing differs that is likely to matter"
        return "Nothing differs in what both logs show"

    @property
    def _show_the_setup(self) -> bool:
        return bool(self.compared.old.hosts and self.compared.new.hosts)

    @property
    def reason(self) -> str:
        compared, said = self.compared, []
        for path, failure in self.failures:
            said += [f"In {path}, {failure.summary}."] * (failure.summary != self.headline)
        if not self.failures:
            said.append("Neither log shows a failure.")
        elif not compared.new.failure:
            said.append("Only the first log shows a failure. The good job's log should come first.")
        if not compared.changes:
            alike = "NCCL was set up alike, as far as both logs show."
            return " ".join([*said, alike if self._show_the_setup else "No setup was compared."])
        first = compared.changes[0].meaning
        which = "" if first == self.headline else f" The most telling: {first}."
        listed = f"The logs show {count(len(compared.changes), 'difference')}, read and not tested."
        return " ".join([*said, listed + which])

    @property
    def differences(self) -> Table:
        rows = tuple(
            (it.name, it.old or "(absent)", it.new or "(absent)", it.meaning)
            for it in self.compared.changes
        )
        columns = ("what", self.compared.old.path, self.compared.new.path, "meaning")
        return Table("Differences, the most telling first", columns, rows)

    @property
    def evidence(self) -> list[Table]:
        return [
            Table(
                f"What {path} says of its failure", ("",), tuple((str(it),) for it in found.quotes)
            )
            for path, found in self.failures
        ]

    @property
    def facts(self) -> tuple[tuple[str, str], ...]:
        return known_facts(("A", self.compared.old.title), ("B", self.compared.new.title))


def read_comparison(run: RunDirectory) -> Comparison:
    found = run.journal.read(LogsCompared)
    return Comparison(found[-1] if found else LogsCompared(_NOTHING, _NOTHING, (), ()), bool(found))


def build_report(run: RunDirectory) -> Report:
    it = read_comparison(run)
    sections = (
        *(Section(t.title, listing="\n".join(row[0] for row in t.rows)) for t in it.evidence),
        Section(it.differences.title, table=it.differences),
        Section("What is not known", it.compared.unknown),
    )
    status = Status.PASSED if it.finished else Status.ERROR
    case = Case("compare", "the logs were compared", status, it.outcome, it.headline, it.reason)
    facts, headline = (("Reason", it.reason), *it.facts), f"{it.outcome}: {it.headline}"
    result = Result(WORKFLOW, it.outcome, headline, _document(run, it), (case,), facts, sections)
    return Report(result, Page({"run": it}, 0))


def _document(run: RunDirectory, it: Comparison) -> Document:
    """Returns result.json, which has the fields of any comparison that runs nothing."""
    compared = it.compared
    differences = [
        {"kind": change.kind, "name": change.name, "old": change.old, "new": change.new}
        | {"layer": "", "why": change.meaning, "hosts": change.hosts}
        for change in compared.changes
    ]
    return {
        **build_diagnosis_result(read_diagnosis(run)).document,
        "job": "compare",
        "outcome": it.outcome,
        "finished": it.finished,
        "headline": it.headline,
        "reason": it.reason,
        "old": compared.old.path,
        "new": compared.new.path,
        "differences": differences,
        "logs": {"old": asdict(compared.old), "new": asdict(compared.new)},
        "unknown": compared.unknown,
    }
