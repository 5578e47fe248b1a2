"""The `Result` of the workflows that search for a cause: bisect, axis, triage and compare."""

from collections.abc import Iterable, Iterator, Sequence

from stackbisect.model.errors import ExitCode
from stackbisect.model.wording import count, percent
from stackbisect.report.result import (
    EXIT_CODES,
    Case,
    Document,
    Fact,
    Result,
    Section,
    Status,
    evidence_text,
    known_facts,
)


def search_result(document: Document, more_sections: Sequence[Section] = ()) -> Result:
    """Returns a search's result, given its result.json. Its one case passes if it has an answer."""
    workflow, outcome, headline = document["job"], document["outcome"], document["headline"]
    meaning = document.get("meaning") or {}
    facts = known_facts(
        ("Observed", meaning.get("observed")),
        ("Inferred", meaning.get("inferred")),
        ("Reason", document["reason"]),
        *_culprits(document),
        *_inside(document.get("inside", ())),
        ("Blame", document.get("blame")),
        ("Metric", _change(document.get("change"))),
        ("Check", document["probe"]),
        ("Cell", document.get("cell")),
        ("Reproducer", document["reproducer"]),
        ("Cost", f"{count(document['builds'], 'build')}, {count(document['runs'], 'run')}"),
    )
    diff = diff_of(document.get("lines", ()))
    sections = (
        Section(_title_of_lines(document), listing=diff, language="diff"),
        *_symptoms(document.get("symptoms") or [*filter(None, [document["symptom"]])]),
        _candidates(document),
        _steps(document.get("steps", ())),
        *more_sections,
    )
    unanswered = Status.FAILED if document["finished"] else Status.ERROR
    status = Status.PASSED if EXIT_CODES[outcome] is ExitCode.OK else unanswered
    detail = "\n".join([*(f"{name}: {value}" for name, value in facts), diff])
    case = Case(workflow, "the search has an answer", status, outcome, headline, detail)
    return Result(workflow, outcome, f"{outcome}: {headline}", document, (case,), facts, sections)


def diff_of(lines: Iterable[Document]) -> str:
    """Returns the `lines` of a result.json as the text of a diff."""
    rows = []
    for line in lines:
        if line["line"] is None:
            rows.append(f"@@ {line['path']}: {line['text']}")
            continue
        twin = f", in the variant {line['variant']}" if line.get("variant") else ""
        rows.append(f"@@ {line['path']}:{line['line']}{twin}")
        rows += [] if line["was"] is None else [f"- {line['was']}"]
        rows.append(f"{'-' if line['change'] == 'removed' else '+'} {line['text']}")
    return "\n".join(rows)


def _title_of_lines(document: Document) -> str:
    explanations = (it.get("explanation") for it in (document, *document.get("inside", ())))
    is_done = all(it["minimal"] for each in explanations if each for it in each["culprits"])
    return "Lines" if is_done else "Lines that are not ruled out yet"


def _culprits(document: Document) -> Iterator[Fact]:
    for culprit in document["culprits"]:
        commit = culprit["commit"] or ""
        name = "" if commit.startswith(culprit["label"]) else culprit["label"]
        words = filter(None, [name, commit, document.get("subjects", {}).get(commit)])
        yield "Fix" if document.get("find") == "fix" else "Culprit", " ".join(words)
        yield "Confidence", percent(culprit["confidence"])


def _inside(searches: Iterable[Document]) -> Iterator[Fact]:
    for it in searches:
        commit = f" {it['commit']} {it['message']}" if it["commit"] else ""
        yield f"Inside {it['subject']}", it["headline"] + commit
        if it["patch"]:
            yield f"Patch for {it['subject']}", it["patch"]


def _change(change: Document | None) -> str | None:
    if not change or None in (change["before"], change["after"], change["ratio"]):
        return None
    return f"{change['before']:.4g} to {change['after']:.4g}, {change['ratio']:.3g}x"


def _symptoms(symptoms: Sequence[Document]) -> Iterator[Section]:
    for symptom in symptoms:
        title = f"The failure at {symptom['label']}" if symptoms[1:] else "The failure"
        said = f"{symptom['verdict']}: {symptom['summary']}"
        yield Section(title, (said,), listing=evidence_text(symptom))


def _steps(steps: Iterable[Document]) -> Section:
    rows = (f"{it['label']}: {it['why'] or it['seen']}" for it in steps)
    return Section("Steps to an end that passes", tuple(rows))


def _candidates(document: Document) -> Section:
    subjects = document.get("subjects", {})
    candidates = [] if document["culprits"] else document.get("candidates", ())
    return Section("Candidates", tuple(f"{it} {subjects.get(it, '')}" for it in candidates))
