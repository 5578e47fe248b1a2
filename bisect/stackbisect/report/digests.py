"""Writes a run's junit.xml and summary.md, from its result.json."""

import json
from collections.abc import Callable
from pathlib import Path

from stackbisect.cache import write_atomically
from stackbisect.report.digest import Digest, Document
from stackbisect.report.digest_checks import digest_matrix, digest_probe
from stackbisect.report.digest_searches import digest_search
from stackbisect.report.file_names import JUNIT, RESULT, SUMMARY
from stackbisect.report.junit import junit_xml
from stackbisect.report.summary import summary_markdown


def _digest_qualification(result: Document) -> Digest:
    # It brings in all of `qualification`, which no other job needs.
    from stackbisect.report.digest_qualification import digest_qualification

    return digest_qualification(result)


_DIGESTS: dict[str, Callable[[Document], Digest]] = {
    "matrix": digest_matrix,
    "qualify": _digest_qualification,
    "probe": digest_probe,
    **dict.fromkeys(("bisect", "axis", "triage", "compare"), digest_search),
}


def write_digests(run: Path) -> None:
    digest = digest_of(json.loads((run / RESULT).read_bytes()))
    write_atomically(run / JUNIT, junit_xml(digest))
    write_atomically(run / SUMMARY, summary_markdown(digest))


def digest_of(result: Document) -> Digest:
    return _DIGESTS[result["job"]](result)
