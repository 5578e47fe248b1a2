"""The digest of a qualification. Only what stands in the release's way counts as failed."""

from collections.abc import Iterator, Mapping, Sequence

from stackbisect.observation import Table
from stackbisect.qualification.classes import Status as Class
from stackbisect.qualification.wording import number_of
from stackbisect.report.bisection import percent
from stackbisect.report.digest import Case, Digest, Document, Section, Status, known
from stackbisect.report.digest_checks import check_sections, shard_facts, title_of
from stackbisect.report.digest_searches import diff_of
from stackbisect.wording import count

_PASSES = ("passed", "fixed")
_ABSENT = ("not-run", "not-applicable", "undecided")
_MOST_CAUSES = 10
_MOST_REASONS = 10
_NOT_BISECTED: Document = {"headline": "It was not bisected.", "culprits": (), "lines": ()}


def digest_qualification(result: Document) -> Digest:
    cases = [_case(cell["id"], check) for cell in result["cells"] for check in cell["checks"]]
    outcome, reasons = result["outcome"], result["reasons"]
    facts = known(
        *(("Because", reason) for reason in reasons[:_MOST_REASONS]),
        ("And", reasons[_MOST_REASONS:] and count(len(reasons) - _MOST_REASONS, "more reason")),
        ("Candidate", _side(result["candidate"])),
        ("Baseline", _side(result["baseline"])),
        ("Checks", _tally(result["counts"])),
        ("Matrix", result["matrix"]),
        *shard_facts(result),
    )
    waivers = [f"{it['state']}, until {it['expires']}: {it['reason']}" for it in result["waivers"]]
    sections = (
        *_causes(result["groups"]),
        *check_sections(cases),
        Section("Waivers", tuple(waivers)),
        Section("What the go covers" if outcome == "go" else "Where it ran", table=_covers(result)),
        Section("Warnings", tuple(result["warnings"])),
    )
    status = {"go": Status.PASSED, "no-go": Status.FAILED}.get(outcome, Status.ERROR)
    verdict = Case("stackbisect", "go", status, outcome, result["headline"], "\n".join(reasons))
    headline = f"{outcome}: {result['headline']}"
    return Digest("qualify", headline, facts, sections, (*cases, verdict))


def _case(cell: str, check: Document) -> Case:
    state, seen = check["status"], check["candidate"]
    if check["blocks"]:
        status = Status.ERROR if state in _ABSENT else Status.FAILED
    else:
        status = Status.PASSED if state in _PASSES else Status.SKIPPED
    marks = [mark for mark, it in (("flaky", check["flaky"]), ("waived", check["waiver"])) if it]
    word = state.replace("-", " ") + (f" ({', '.join(marks)})" if marks else "")
    detail = "\n".join(
        f"{side}: {it['verdict']} ({it['failures']} of {count(it['runs'], 'run')} failed): "
        f"{it['summary']}"
        for side, it in (("candidate", seen), ("baseline", check["baseline"]))
    )
    message = check["reason"] or seen["summary"]
    if seen["failures"] and seen["summary"] not in message:  # A CI service may show only this.
        message = f"{seen['summary']} ({message})"
    seconds = seen.get("seconds", 0)
    return Case(cell, title_of(check), status, word, message, detail, seen["log"], seconds)


def _tally(counts: Mapping[str, int]) -> str:
    return ", ".join(number_of(number, Class(name)) for name, number in counts.items() if number)


def _side(side: Document) -> str:
    """Exactly which it is. A commit with no name is labelled with the start of its ID."""
    exact = f"sha256:{side['sha256']}" if side["sha256"] else side["commit"]
    return exact if exact.startswith(side["label"]) else f"{side['label']} {exact}"


def _causes(groups: Sequence[Document]) -> Iterator[Section]:
    for number, group in enumerate(groups[:_MOST_CAUSES], 1):
        search = group["bisection"] or _NOT_BISECTED
        blamed = [
            f"Culprit: {it['label']} {it['subject']} (confidence {percent(it['confidence'])})"
            for it in search["culprits"]
        ]
        seen = f"In {count(len(group['checks']), 'check')}: {group['summary']}"
        title = f"Cause {number} of {len(groups)}" if groups[1:] else "The cause"
        sentences = (seen, *(blamed or [search["headline"]]))
        yield Section(title, sentences, listing=diff_of(search["lines"]), language="diff")


def _covers(result: Document) -> Table:
    rows = tuple(
        (it["cell"], it["hardware"], it["image_digest"] or it["runtime"], it["lock_sha256"])
        for it in result["covers"]
    )
    return Table("", ("cell", "hardware", "image or runtime", "lock"), rows)
