"""Reads one job's log, in memory that grows with its processes and not with its length."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from stackbisect.workflows.job_logs.errors import (
    Error,
    Kind,
    errors_in,
    highest_rank,
    suspect_lines,
)
from stackbisect.workflows.job_logs.nccl_info import Fact, Facts, InfoReader
from stackbisect.workflows.job_logs.processes import MOST_PROCESSES, Processes
from stackbisect.workflows.job_logs.starts import split_into_starts
from stackbisect.workflows.job_logs.stream import Block, CutShortError, blocks_of, files_of

_MOST_OF_ONE_SOURCE, _MOST_ERRORS = 8, 50_000
_KEPT_TEXT, _NEAR = 700, 200
_NO_DIGITS = str.maketrans("", "", "0123456789")
# Of a repeated error of these kinds the last counts, since the process outlived the others.
_OWN = (Kind.UNCAUGHT, Kind.RAISED, Kind.FAULT, Kind.LOST_PEER)


@dataclass(frozen=True)
class Job:
    """What a log shows. `lengths` has the number of lines of each of its `files`, and `notes` say
    what could not be read. `starts` has the processes and errors of each time that it began."""

    path: Path
    files: list[Path]
    lengths: list[int]
    processes: Processes
    facts: Facts
    errors: list[Error]
    notes: list[str]
    starts: list[tuple[Processes, list[Error]]]

    @property
    def is_silent(self) -> bool:
        """Whether the log has no line of NCCL's and no sign of a failure."""
        has_errors = any(it.kind is not Kind.RAISED for it in self.errors)
        return not (self.facts or self.processes or has_errors)

    @cached_property
    def whole_hosts(self) -> set[str]:
        """The hosts on which the log shows NCCL's start from its first line to its last."""
        return {
            it.host for it in self.processes.all if it.began and it.last_initialised is not None
        }


def read_job(path: Path, advance: Callable[[int], None] = lambda _: None) -> Job:
    """Reads a file, or all files of a directory. `advance` is told the percentage of the files."""
    reader, files, notes, lengths = _Reader(), files_of(path), [], []
    for number, file in enumerate(files):
        lengths.append(0)
        try:
            for block in blocks_of(file):
                reader.read(block, number)
                lengths[-1] = block.line + block.text.count(b"\n")
        except CutShortError:
            notes.append(f"{file} is cut short, and was read up to line {lengths[-1]}.")
        advance(100 * number // len(files))
    processes, errors = reader.processes, reader.errors
    facts = reader.info.facts(processes.settle(highest_rank(errors)))
    starts = [
        (members, list(_attributed(its_errors, members)))
        for members, its_errors in split_into_starts(processes, errors, files)
    ]
    errors = [it for _, its_errors in starts for it in its_errors]
    if starts[1:]:
        notes.append(f"{path} holds {len(starts)} starts of a job. A difference may be of any one.")
    if not processes and facts.keys() <= {Fact.NCCL, Fact.CUDA}:
        notes.append(f"{path} has no NCCL INFO lines. Run the job with NCCL_DEBUG=INFO.")
    if processes.overflowed:
        notes.append(f"Only the first {MOST_PROCESSES:,} processes of {path} were read.")
    if reader.overflowed:
        notes.append(f"Only the first {_MOST_ERRORS:,} distinct errors of {path} were read.")
    return Job(path, files, lengths, processes, facts, errors, notes, starts)


class _Reader:
    def __init__(self) -> None:
        self.processes = Processes()
        self.info = InfoReader(self.processes)
        self.overflowed = False
        self._errors: dict[object, dict[str, Error]] = {}
        self._kept = self._now = 0
        self._earlier = b""

    def read(self, block: Block, file: int) -> None:
        """Reads the errors and NCCL's lines in their order, which shows who outlived an error."""
        text = block.text.replace(b"\r", b"\n")
        done, counted, line = 0, 0, block.line
        for start, end in suspect_lines(text):
            self.info.read(text[done : end + 1], file, self._now)
            line += block.text.count(b"\n", counted, start)
            done, counted = end + 1, start
            for error in errors_in(text, start, end, self._earlier, file):
                self._keep(error, file, line)
        self.info.read(text[done:], file, self._now)
        self._earlier = text

    def _keep(self, error: Error, file: int, line: int) -> None:
        order, self._now = self._now, self._now + 1
        # A job's later start has more processes before it, so its errors are no repeats.
        start = len(self.processes) if error.kind is not Kind.WARNED else 0
        source = error.kind, error.rank, error.host, error.pid, error.tags, start
        if source not in self._errors and self._kept >= _MOST_ERRORS:
            self.overflowed = True
            return
        kept = self._errors.setdefault(source, {})
        # With no prefix, the watchdogs' lines of all ranks have one source.
        is_watchdogs = error.kind in (Kind.TIMED_OUT, Kind.STATUS) and error.rank is None
        key = error.text if is_watchdogs else error.text[:200].translate(_NO_DIGITS) + error.peer
        is_full = self._kept >= _MOST_ERRORS or (
            len(kept) >= _MOST_OF_ONE_SOURCE and not is_watchdogs
        )
        if key in kept or (is_full and kept):
            if error.kind not in _OWN:
                return
            earlier = kept.pop(key) if key in kept else kept.popitem()[1]
            error = replace(error, is_repeated=line - earlier.line <= _NEAR)
            self._kept -= 1
        process = None
        if error.device is not None and error.pid is not None:
            process = self.processes.get(error.host, error.pid, order, error.tags)
        text = error.text if len(error.text) <= _KEPT_TEXT else _cut(error.text)
        kept[key] = replace(error, text=text, file=file, line=line, order=order, process=process)
        self._kept += 1

    @property
    def errors(self) -> list[Error]:
        kept = (it for errors in self._errors.values() for it in errors.values())
        return sorted(kept, key=lambda it: it.order)


def _attributed(errors: list[Error], processes: Processes) -> Iterator[Error]:
    """Yields each error with all that can be told of who had it."""
    by_marks = cache(processes.behind)
    for error in errors:
        process, host = error.process, error.host.partition(".")[0]
        if error.rank is not None and processes.size:
            process = processes.by_rank.get(error.rank)
        elif process:
            process = processes.real(process)
        else:
            process, host = by_marks(error.tags, error.pid, host)
        rank = error.rank
        if process:
            host = process.host
            rank = processes.rank_of(process, error.device) if rank is None else rank
        yield replace(error, process=process, host=host, rank=rank)


def _cut(text: str) -> str:
    """Shortens text at a space, since half of a secret could not be masked."""
    return f"{text[:_KEPT_TEXT].rpartition(' ')[0]} ..."
