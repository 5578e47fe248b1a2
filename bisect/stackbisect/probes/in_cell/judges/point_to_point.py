"""Holds each back end of torch.distributed to its own way of matching sends with receives."""

from __future__ import annotations

from typing import Sequence

from ..outcome import PASS, Outcome, Table, wrong
from ..plan import Context, Result

SENT, ASKED = (8, 1, 3), (1, 3, 8)
_ANSWERS = {"by tag": [200 + tag for tag in ASKED], "by order": [200 + tag for tag in SENT]}
_DOCUMENTED = {"gloo": "by tag", "mpi": "by tag", "nccl": "by order"}


def judge_matching(results: Sequence[Result], context: Context) -> Outcome:
    (result,) = results
    backend = result.job.arguments["backend"]
    documented = _DOCUMENTED[backend]
    reports = [report for report in result.reports if report]  # An odd rank out has no partner.
    got = next((it["tagged"] for it in reports if it["tagged"] != _ANSWERS[documented]), None)
    got = got or _ANSWERS[documented]
    rows = [["sent with that tag", *map(str, _ANSWERS["by tag"])], ["received", *_numbers(got)]]
    title = f"Sent with tags {', '.join(map(str, SENT))}, in that order"
    table = Table(title, ["", *(f"receive for tag {tag}" for tag in ASKED)], rows)
    first = f"a receive for tag {ASKED[0]} got {got[0]:g}"
    if got != _ANSWERS[documented]:
        way = next((way for way, answer in _ANSWERS.items() if got == answer), "neither way")
        summary = f"{backend} matches messages {way}, and is meant to {documented}: {first}"
        return wrong(f"matches {way}", f"{summary}, not {_ANSWERS[documented][0]}", table)
    for report in reports:
        if report["same tag"] != [0, 1, 2]:
            order = ", ".join(_numbers(report["same tag"]))
            summary = f"on {backend}, messages 0, 1 and 2 with one tag arrive as {order}"
            return wrong("out of order", summary, table)
    if documented == "by tag":
        return Outcome(PASS, f"{backend} matches messages by tag, in order", evidence=[table])
    summary = (
        f"known difference: {backend} ignores tags and matches by order, so {first}, not "
        f"{_ANSWERS['by tag'][0]}"
    )
    caveat = "This is documented, and no regression. Code that relies on tags needs Gloo or MPI."
    return Outcome(PASS, summary, evidence=[table], caveat=caveat)


def _numbers(values: Sequence[float]) -> list[str]:
    return [f"{value:g}" for value in values]
