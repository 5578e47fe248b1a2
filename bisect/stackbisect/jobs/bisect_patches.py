"""A carried fix changes what is tested, so a conclusion must not charge its effect to a commit."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from stackbisect.record.events import BuildEnded
from stackbisect.search.model import Conclusion, Outcome
from stackbisect.sources.patches import Patch


def allow_for_patches(
    conclusion: Conclusion,
    patches: Sequence[Patch],
    builds: Sequence[BuildEnded],
    parents: Callable[[str], Sequence[str]],
    passing_end: str,
) -> Conclusion:
    for patch in patches:
        patched = {it.commit for it in builds if patch.name in (f.name for f in it.fixups)}
        conclusion = _allow_for(conclusion, patch, patched, parents, passing_end)
    return conclusion


def _allow_for(
    conclusion: Conclusion,
    patch: Patch,
    patched: set[str],
    parents: Callable[[str], Sequence[str]],
    passing_end: str,
) -> Conclusion:
    note = ""
    for culprit in (it.commit for it in conclusion.culprits):
        if culprit in patched and not patched.issuperset(parents(culprit)):
            reason = (
                f"{conclusion.reason} But {culprit} was built with {patch.name}, which its parent "
                "did not take, so either of the two may be the cause."
            )
            candidates = (*conclusion.candidates, *filter(None, [patch.commit]))
            return replace(
                conclusion, outcome=Outcome.RANGE, reason=reason, culprits=(), candidates=candidates
            )
    if not patched:
        note = f" {patch.name} changed none of the revisions that were built."
    elif conclusion.outcome is Outcome.NO_REGRESSION and passing_end in patched:
        note = f" {passing_end} was built with {patch.name}, which may itself be the cause."
    return replace(conclusion, reason=conclusion.reason + note)
