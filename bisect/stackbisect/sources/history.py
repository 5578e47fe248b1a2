"""Reads the commits between two ends, for the search."""

from collections.abc import Sequence

from stackbisect.errors import UsageError
from stackbisect.search.model import History
from stackbisect.sources.repository import Repository


def read_history(
    mirror: Repository, old: str, new: str, first_parent: bool = False, paths: Sequence[str] = ()
) -> History:
    merge_bases = _check_ends(mirror, old, new)
    walk = [*(["--first-parent"] if first_parent else []), new, f"^{old}", "--"]
    parents = {}
    for line in mirror.git("rev-list", "--topo-order", "--parents", *walk).splitlines():
        commit, *its_parents = line.split()
        parents[commit] = its_parents[:1] if first_parent else its_parents
    suspects = None
    if paths:
        suspects = frozenset(
            (mirror.ask("rev-list", "--full-history", *walk, *paths) or "").split()
        )
        if not suspects:
            raise UsageError(
                f"No commit between the two ends changes {' or '.join(paths)}.",
                "Give --path as seen from the top of the repository.",
            )
    return History(old, new, parents, merge_bases, suspects)


def _check_ends(mirror: Repository, old: str, new: str) -> tuple[str, ...]:
    """Refuse ends that enclose nothing. Returns the merge bases if `old` is no ancestor."""
    first, second = mirror.label(old), mirror.label(new)
    if old == new:
        raise UsageError(
            f"Both ends are the same revision, {first}.",
            "Name an older revision first and a newer one second.",
        )
    merge_bases = tuple((mirror.ask("merge-base", "--all", old, new) or "").split())
    if not merge_bases:
        raise UsageError(
            f"{first} and {second} share no history.", "Name two revisions of the same project."
        )
    if new in merge_bases:
        raise UsageError(
            f"The ends are swapped: {second} is older than {first}.",
            f"Name the older one first: {second} {first}. "
            "If the older one fails and the newer one passes, add --find fix.",
        )
    return () if old in merge_bases else merge_bases
