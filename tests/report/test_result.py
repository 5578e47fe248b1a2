"""Every outcome has an exit code, JUnit and Markdown hold any text, and a summary stays short."""

from xml.etree import ElementTree

from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from stackbisect.model.observation import Table
from stackbisect.report.checks import check_sections
from stackbisect.report.junit import junit_xml
from stackbisect.report.result import EXIT_CODES, Case, Result, Section, Status
from stackbisect.report.summary import summary_markdown
from stackbisect.search.model import Outcome as SearchOutcome
from stackbisect.system.text import plain
from stackbisect.workflows.matrix.result import Outcome as CheckOutcome
from stackbisect.workflows.nodes.result import Outcome as NodesOutcome
from stackbisect.workflows.qualify.verdict import Outcome as QualifyOutcome

_PIECES = [*"`*|\\<>&\"' \n\r\0\x1b\udc80\uffff", "a", "]]>", "---", "<b>"]
texts = st.lists(st.sampled_from(_PIECES), max_size=8).map("".join)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def test_the_exit_codes_are_those_of_every_outcome_of_every_workflow():
    assert set(EXIT_CODES) == {*SearchOutcome, *NodesOutcome, *CheckOutcome, *QualifyOutcome}
    passing = {outcome for outcome, code in EXIT_CODES.items() if code == 0}
    assert passing == {"found", "listed", "passed", "go"}


@seeded
@given(texts)
def test_xml_holds_any_text(text):
    case = Case(text, text, Status.FAILED, "wrong", text, text)

    root = ElementTree.fromstring(junit_xml(Result("matrix", "failed", text, {}, (case,))).encode())

    assert root.find("testsuite/testcase/failure").get("message") == plain(text)


@seeded
@given(texts)
def test_a_tables_cell_holds_any_text(text):
    section = Section("Failures", table=Table("", ("one", "two"), ((text, "end"),)))
    summary = summary_markdown(Result("matrix", "failed", "it", {}, sections=(section,)))

    *_, cell, last = (
        it for it in MarkdownIt().enable("table").parse(summary) if it.type == "inline"
    )

    assert {it.type for it in cell.children} <= {"text", "code_inline"}
    words = plain(text.replace("\r\n", "?\n")).split()
    assert ("".join(it.content for it in cell.children), last.content) == (" ".join(words), "end")


def test_what_failed_is_listed_before_what_gave_no_answer():
    cases = [
        Case("a", "x", Status.ERROR, "not run", ""),
        Case("a", "y", Status.FAILED, "wrong", ""),
    ]

    assert [row[0] for row in next(check_sections(cases)).table.rows] == ["wrong", "not run"]


def test_a_summary_of_a_huge_run_fits_a_comment_and_says_what_it_leaves_out():
    rows = (("é" * 5000,),) * 10_000
    sections = (Section("Failures", table=Table("", ("why",), rows)),) * 5

    summary = summary_markdown(Result("matrix", "failed", "it", {}, sections=sections))

    assert len(summary.encode()) < 65_536
    assert "And 9960 more." in summary and summary.endswith("`result.json`.\n")
