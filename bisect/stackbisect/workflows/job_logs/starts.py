"""Tells apart the starts of a job that was restarted or requeued into one log.

A process is of a later start if it takes a rank that another had before the job failed.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from stackbisect.workflows.job_logs.errors import ENDINGS, Error, Kind, highest_rank
from stackbisect.workflows.job_logs.processes import Process, Processes, tags_of

_FAILURES = (Kind.UNCAUGHT, Kind.VICTIM, Kind.TIMED_OUT, *ENDINGS)


def split_into_starts(
    processes: Processes, errors: Sequence[Error], files: Sequence[Path]
) -> list[tuple[Processes, list[Error]]]:
    """Returns each start's processes and errors. A log that cannot be split is one start."""
    whole = [(processes, list(errors))]
    start_of = _number(processes.all, errors)
    if not any(start_of.values()):
        return whole
    file_of = {tags_of("", number)[0]: number for number in range(len(files))}
    in_file, in_folder = defaultdict(list), defaultdict(set)
    for process, start in start_of.items():
        in_file[file_of[process.tags[0]]].append(process)
        in_folder[files[file_of[process.tags[0]]].parent].add(start)
    errors_of = defaultdict(list)
    for error in errors:
        if error.process:
            start = start_of[processes.real(error.process)]
        elif near := in_file[error.file]:
            before = bisect_right(near, error.order, key=lambda it: it.first_seen)
            start = start_of[near[max(before - 1, 0)]]
        elif len(beside := in_folder[files[error.file].parent]) == 1:
            (start,) = beside
        else:
            return whole
        errors_of[start].append(error)
    members = defaultdict(list)
    for process, start in start_of.items():
        members[start].append(process)
    return [
        (processes.part(members[it], highest_rank(errors_of[it])), errors_of[it])
        for it in sorted(members)
    ]


def _number(processes: Sequence[Process], errors: Sequence[Error]) -> dict[Process, int]:
    failures = [it.order for it in errors if it.kind in _FAILURES]
    highest = highest_rank(errors)
    start_of: dict[Process, int] = {}
    holders: dict[int, tuple[Process, int]] = {}
    start_of_size: dict[int, int] = {}
    start = 0
    for process in processes:
        start = start_of_size.setdefault(process.size, start) if process.size else start
        for device, rank in sorted(process.ranks):
            holder, its_device = holders.get(rank, (process, device))
            holders[rank] = process, device
            if holder is process:
                continue
            since, until = (bisect_left(failures, it.first_seen) for it in (holder, process))
            # Subgroups repeat ranks too, but on other devices, and torch's ranks exceed theirs.
            is_same_rank = (holder.host, its_device) == (process.host, device)
            is_same_rank |= 0 <= highest < process.size
            start = start_of[holder] + (since < until and is_same_rank)
        start_of[process] = start
    return start_of
