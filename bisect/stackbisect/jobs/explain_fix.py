"""Writes fix.patch, and checks it at the end of the range that fails."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from stackbisect.jobs.explain_trials import PartTrials
from stackbisect.jobs.finding import Finding
from stackbisect.record.explanation import FixChecked
from stackbisect.search.shrink import Answer, BudgetSpentError
from stackbisect.search.shrink_judges import Side
from stackbisect.sources.partial import carry_over, write_patch

FIX_FILE = "fix.patch"


@dataclass(frozen=True)
class Cure:
    """Three commits: `cured` is `failing` with as little of `passing` as makes it pass."""

    failing: str
    cured: str
    passing: str


def write_fix(finding: Finding, trials: PartTrials, cures: Sequence[Cure]) -> None:
    """A patch that does not fit the end is written for the revisions where it was found."""
    if not cures:
        return
    mirror, journal, end = finding.setup.source.mirror, finding.run.journal, finding.ends.failing
    patched: str | None = end.commit
    for cure in cures:
        if patched == cure.failing:
            patched = cure.cured
        elif patched:
            patched = carry_over(mirror, cure.failing, cure.cured, patched)
    # A merge that changes nothing means that the end has undone these lines itself.
    at_end = write_patch(mirror, end.commit, patched) if patched else b""
    patch = at_end or b"".join(write_patch(mirror, it.failing, it.cured) for it in cures)
    (finding.run.path / FIX_FILE).write_bytes(patch)
    moves_submodule = bool(re.search(rb"(?m)^(index \S+|(new|deleted) file mode) 160000$", patch))
    written = FixChecked(FIX_FILE, end.label, bool(at_end), moves_submodule=moves_submodule)
    journal.append(written)
    if not (patched and at_end):
        return
    with suppress(BudgetSpentError):
        trials.admit(patched, f"{end.label} with {FIX_FILE}", owed=True)
        answer = trials.judge(end.commit, cures[0].passing).is_on(Side.PASSING, patched, sure=True)
        seen = trials.last[patched].observation
        is_known = answer is not Answer.UNKNOWN or seen.verdict.is_failure
        passes = answer is Answer.YES if is_known else None
        journal.append(replace(written, passes=passes, seen=seen.summary))
