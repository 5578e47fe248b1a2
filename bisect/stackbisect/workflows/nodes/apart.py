"""Lists what sets a node apart from its healthy peers."""

from collections import Counter
from collections.abc import Mapping, Sequence

from stackbisect.runtimes.packages.differences import (
    SECTIONS,
    Difference,
    Kind,
    Suspect,
    between,
    is_incidental,
    likeliest_first,
)

Stack = Mapping[str, Mapping[str, str]]


def sets_apart(own: Stack, peers: Sequence[Stack], clues: str, slow: bool) -> list[Suspect]:
    """Returns each entry that no peer has as the node does, and on which most peers agree.

    A difference goes from the peers' value to the node's. For a node that is `slow`, those of its
    hardware come first, and otherwise those that are likeliest to cause a failure with `clues`.
    """
    found: list[Difference] = []
    for section in dict.fromkeys(name for stack in (own, *peers) for name in stack):
        ours, theirs = own.get(section, {}), [it.get(section, {}) for it in peers]
        usual, odd = dict[str, str](), dict[str, str]()
        for name in {name for entries in (ours, *theirs) for name in entries}:
            values = Counter(it.get(name) for it in theirs)
            if not values or ours.get(name) in values or _is_of_one_job(name):
                continue
            value, holders = values.most_common(1)[0]
            if holders == len(peers) or (holders > 1 and 2 * holders >= len(peers)):
                usual |= {} if value is None else {name: value}
                odd |= {name: ours[name]} if name in ours else {}
        found += between(SECTIONS.get(section, Kind.SETTING), usual, odd)
    ranked = likeliest_first(found, clues)
    return sorted(ranked, key=lambda it: slow and it.difference.kind is not Kind.HARDWARE)


def _is_of_one_job(name: str) -> bool:
    if name == "cores":  # Two hosts may differ so for no reason, but not one from all its peers.
        return False
    return is_incidental(name) or name.startswith("SLURM_") or name == "NVIDIA_VISIBLE_DEVICES"
