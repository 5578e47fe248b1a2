"""The digest of a qualification. Only what stands in the release's way counts as failed."""

from collections.abc import Iterator

from stackbisect.observation import Table
from stackbisect.report.digest import Case, Digest, Document, Section, Status, known
from stackbisect.report.digest_checks import check_sections, shard_facts, tally, title_of
from stackbisect.wording import count

_PASSES = ("passed", "fixed")
_ABSENT = ("not-run", "not-applicable", "undecided")


def digest_qualification(result: Document) -> Digest:
    cases = [_case(cell["id"], check) for cell in result["cells"] for check in cell["checks"]]
    facts = known(
        *(("Because", reason) for reason in result["reasons"]),
        ("Candidate", _side(result["candidate"])),
        ("Baseline", _side(result["baseline"])),
        ("Checks", tally(cases)),
        ("Matrix", result["matrix"]),
        *shard_facts(result),
    )
    waivers = [f"{it['state']}, until {it['expires']}: {it['reason']}" for it in result["waivers"]]
    sections = (
        Section("Causes", tuple(_causes(result))),
        *check_sections(cases),
        Section("Waivers", tuple(waivers)),
        Section("What it covers", table=_covers(result)),
        Section("Warnings", tuple(result["warnings"])),
    )
    status = {"go": Status.PASSED, "no-go": Status.FAILED}.get(result["outcome"], Status.ERROR)
    reasons = "\n".join(result["reasons"])
    verdict = Case("stackbisect", "go", status, result["outcome"], result["headline"], reasons)
    headline = f"{result['outcome']}: {result['headline']}"
    return Digest("qualify", headline, facts, sections, (*cases, verdict))


def _case(cell: str, check: Document) -> Case:
    state, seen = check["status"], check["candidate"]
    if check["blocks"]:
        status = Status.ERROR if state in _ABSENT else Status.FAILED
    else:
        status = Status.PASSED if state in _PASSES else Status.SKIPPED
    marks = [mark for mark, it in (("flaky", check["flaky"]), ("waived", check["waiver"])) if it]
    word = state.replace("-", " ") + "".join(f" ({mark})" for mark in marks)
    detail = "\n".join(
        f"{side}: {it['verdict']} ({it['failures']} of {count(it['runs'], 'run')} failed): "
        f"{it['summary']}"
        for side, it in (("candidate", seen), ("baseline", check["baseline"]))
    )
    message = check["reason"] or seen["summary"]
    return Case(cell, title_of(check), status, word, message, detail, seen["log"])


def _side(side: Document) -> str:
    return " ".join(dict.fromkeys(filter(None, [side["label"], side["commit"]])))


def _causes(result: Document) -> Iterator[str]:
    for group in result["groups"]:
        search = group["bisection"] or {"headline": "It was not bisected", "lines": ()}
        places = [f"{it['path']}:{it['line']}" for it in search["lines"] if it["line"]]
        where = f" ({', '.join(places[:3])})" if places else ""
        checks = count(len(group["checks"]), "check")
        yield f"{search['headline']}{where}. In {checks}: {group['summary']}"


def _covers(result: Document) -> Table:
    rows = tuple(
        (it["cell"], it["hardware"], it["image_digest"] or it["runtime"], it["lock_sha256"])
        for it in result["covers"]
    )
    return Table("", ("cell", "hardware", "image or runtime", "lock"), rows)
