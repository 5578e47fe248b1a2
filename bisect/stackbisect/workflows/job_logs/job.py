"""Reads one job's log, in memory that grows with its processes and not with its length."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from stackbisect.model.errors import UsageError
from stackbisect.workflows.job_logs.errors import Error, Kind, errors_in, suspect_lines
from stackbisect.workflows.job_logs.nccl_info import Fact, Facts, InfoReader
from stackbisect.workflows.job_logs.processes import MOST_PROCESSES, Process, Processes, Tags
from stackbisect.workflows.job_logs.stream import Block, CutShortError, blocks_of, files_of

_MOST_OF_ONE_SOURCE, _MOST_ERRORS = 8, 50_000
_KEPT_TEXT = 700
_NO_DIGITS = str.maketrans("", "", "0123456789")
# Of a repeated error of these kinds the last counts, since the process outlived the others.
_OWN = (Kind.UNCAUGHT, Kind.RAISED, Kind.FAULT, Kind.LOST_PEER)


@dataclass(frozen=True)
class Job:
    """What a log shows. `lengths` has the number of lines of each of its `files`, and `notes` say
    what could not be read."""

    path: Path
    files: list[Path]
    lengths: list[int]
    processes: Processes
    facts: Facts
    errors: list[Error]
    notes: list[str]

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
    processes = reader.processes
    highest_rank = max((it.rank for it in reader.errors if it.rank is not None), default=-1)
    facts = reader.info.facts(processes.settle(highest_rank))
    errors = list(_attributed(reader.errors, processes))
    if not (facts or processes or any(it.kind is not Kind.RAISED for it in errors)):
        lines = sum(lengths) - len(lengths)
        piped = " With --list, a pipe is read as a list of packages." * path.is_fifo()
        raise UsageError(
            f"{path} has no line of NCCL's and no failed rank, in {lines:,} lines.{piped}",
            "Run the job with NCCL_DEBUG=INFO, and keep both standard output and standard error.",
        )
    if not processes and facts.keys() <= {Fact.NCCL, Fact.CUDA}:
        notes.append(f"{path} has no NCCL INFO lines. Run the job with NCCL_DEBUG=INFO.")
    if processes.overflowed:
        notes.append(f"Only the first {MOST_PROCESSES:,} processes of {path} were read.")
    if reader.overflowed:
        notes.append(f"Only the first {_MOST_ERRORS:,} distinct errors of {path} were read.")
    return Job(path, files, lengths, processes, facts, errors, notes)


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
        source = error.kind, error.rank, error.host, error.pid, error.tags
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
            del kept[key if key in kept else next(reversed(kept))]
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
    is_whole = 0 < processes.size <= len(processes.by_rank)

    @cache
    def by_marks(tags: Tags, pid: int | None, host: str) -> tuple[Process | None, str]:
        found = processes.behind(tags, pid, host)
        # A line that only shares its file with the processes that are known may be of any other.
        is_narrowed = bool(pid or tags[1:]) or (len(found) < len(processes) and not host)
        hosts = {it.host for it in found} if is_narrowed or is_whole else set()
        process = found[0] if len(found) == 1 and is_narrowed else None
        return process, hosts.pop() if len(hosts) == 1 else host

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
