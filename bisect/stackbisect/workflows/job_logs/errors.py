"""Finds the lines of a log that tell of trouble, and says of each what it proves."""

import re
import signal
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from enum import Enum, auto
from itertools import pairwise

from stackbisect.search.signature import is_echo
from stackbisect.suite.hangs.watchdog import GLOBAL_RANK, MARKS, STATUS, TIMED_OUT
from stackbisect.workflows.job_logs.processes import HOST_AND_PID, Process, Tags, tags_of


class Kind(Enum):
    UNCAUGHT = auto()  # The process's own error, which ended it.
    RAISED = auto()  # Its own exception, which it may have caught.
    FAULT = auto()  # An error of its own that NCCL met.
    KILLED = auto()  # SIGKILL, which is the kernel's for want of memory, or a launcher's.
    PORT_DOWN = auto()
    WARNED = auto()  # Any other warning of NCCL's.
    LOST_PEER = auto()  # NCCL lost a peer, which it also does when a job ends well.
    VICTIM = auto()  # It failed, and another rank may be why.
    TIMED_OUT = auto()
    STATUS = auto()  # Where its collectives stand.
    EXITED = auto()  # The launcher says that it failed, and not why.
    ENDED = auto()  # The job failed.
    STOPPED = auto()  # The scheduler or the user ended the job.


ENDINGS = (Kind.KILLED, Kind.EXITED, Kind.ENDED, Kind.STOPPED)


@dataclass(frozen=True, slots=True)
class Error:
    """One line of trouble. `order` counts the errors before it.

    The line may name its `rank`, `host` or `pid`, and its `tags` may tell. `peer` is the name or
    the address of a host that it complains of. `is_repeated` if it came just before, tagged alike.
    """

    kind: Kind
    text: str
    file: int = 0
    line: int = 0
    order: int = 0
    time: datetime | None = None
    tags: Tags = ()
    rank: int | None = None
    host: str = ""
    pid: int | None = None
    device: int | None = None
    peer: str = ""
    process: Process | None = None
    is_repeated: bool = False


_LONGEST_LINE, _LOOKING_BACK = 2000, 4000
# Each word is looked for by itself, which is many times faster than one pattern for all. The
# pattern beside it must match there.
_WORDS = (
    *((it, re.compile(b"")) for it in (b"rror:", b"Error\n", b"NCCL WARN ", b"Test NCCL failure")),
    (b"xception", re.compile(rb"xception[:\n]")),
    (b"StopIter", re.compile(b"")),
    (b".exc.", re.compile(rb"\.exc\.\w+: ")),
    (b"ignal", re.compile(rb"ignal:? (?:\d|SIG|[A-Z][a-z])")),
    (b"code", re.compile(rb"code(?:(?<=exitcode)|(?<=xit code)|(?<=turn code)|(?<=atus code))")),
    *((mark.encode(), re.compile(b"")) for mark in MARKS),
)
_TIME = re.compile(r"(\d{4}-\d\d-\d\d)[T _](\d\d:\d\d:\d\d(?:[.,]\d+)?)")
_RANK_MARK = re.compile(r"\[rank\d+\]:")
_WARNING = re.compile(rf"{HOST_AND_PID}:\d+ \[(\d{{1,2}})\] [^\[\]]{{0,300}}?NCCL WARN ")
_NEXT_HEADER = re.compile(r"[\w-]+:\d+:\d+ \[\d+\] .*|\s*\[repeated \d+x across.*")
_PEER = re.compile(r"(?:peer|[Cc]onnect to|connecting to) \[?([\w.:-]+?)(?:%\w+)?(?:<\d+>|\]:\d+)")
# Statuses 5 and 9 to 13 of a work request are the peer's doing, or follow from an earlier error.
_OF_A_PEER = re.compile(
    r"remote peer|Connection (?:closed|reset|refused|timed out)|[Cc]onnect to .* failed"
    r"|No route to host|Broken pipe|(?:status=(?:\w+\()?|with error )(?:5|9|1[0-3])\b"
    r"|NET/OFI Request.* completed with error|access of peer GPU memory"
)
_OWN_FAULT = re.compile(
    r"Cuda failure(?!.*(?:already enabled|driver shutting down))|Failed to CUDA (?:calloc|malloc)"
    r"|Call to ibv_(?:reg_\w*mr\w*|create_\w+|alloc_pd) failed|async fatal event"
    r"|Got completion.*(?:status=|with error )\S+ "
    r"|shared memory segment|failed to extend /dev/shm|posix_fallocate failed|Duplicate GPU"
    r"|Multiple Ranks are using|no socket interface found|Failed to initialize any NET"
    r"|Error: network \S+ not found|Too many open files"
)
_PORT_DOWN = re.compile(r"async event ?: (?:port error|local catastrophic)")
_EXCEPTION = re.compile(
    r"(?:^|(?<=[\s:\]]))(?<!raise )(?<!except )(?:\w+\.){0,9}"
    r"(?:\w{1,60}(?:Error|Exception)|(?<!\w )Exception|StopIteration|exc\.\w{1,60})(?:: .*|$)"
)
_FATAL = re.compile(
    r"(?:(?<=terminated with exception: )|(?<=what\(\):  ))CUDA (?:driver )?error: .*"
    r"|Fatal Python error: (?:Segm|Bus|Illegal|Floating).*"
)
_OF_COMMUNICATION = re.compile(
    r"NCCL [Ee]rror|nccl[A-Z]\w+(?:Error|Usage)|nccl\w+ failed|Dist(?:Backend|Network|Store)Error"
    r"|/gloo/|TCPStore|Rendezvous\w*Error|Socket Timeout|HorovodInternalError|Broken pipe"
    r"|Test NCCL failure|ActorDiedError|RayActorError|access of peer GPU memory|CheckpointException"
    r"|monitoredBarrier|store based barrier|client socket has (?:timed out|failed to connect)"
    r"|Detected mismatch between collectives|DDP expects same model"
)
_OF_ITS_GPU = re.compile(r"unhandled cuda error|ncclUnhandledCudaError")
_OF_THE_END = re.compile(
    r"SignalException|killed by signal: (?:Terminated|Interrupt)|Process(?:Exited|Raised)Exception"
    r"|mpirun failed|Horovod detected|RayTaskError|^srun: error: \S+: tasks? |CANCELLED AT"
    r"|a non-zero exit code"
)
# These words may also be part of the name of a pod or a host.
_HANDLED = re.compile(r"WARN|\[W\d* |(?<![-/])(?i:warn|retry|ignor)(?!\w*[-/])")
_LIVES_ON = re.compile(rb"Exception (?:ignored|in thread)|--- Logging error ---")
_CHAINED = re.compile(rb"During handling of the above|was the direct cause of the following")
_STOPPED = re.compile(
    r"CANCELLED AT \S+( DUE TO (?:TIME LIMIT|PREEMPTION|JOB REQUEUE))"
    r"|JOB \d+ ON \S+ CANCELLED AT \S+ \*"
)
_NODE_FAILURE = re.compile(r"error: Node failure on ([\w.-]+)")
_SRUN = re.compile(
    r"srun: error: ([\w.-]+): (tasks? [\d,-]+): "
    r"(Killed|Out Of Memory|Segmentation fault|Bus error|Illegal instruction|Floating point)"
)
_MPIRUN = re.compile(
    r"process rank (\d{1,7}) with PID \d+ on node (\S+) exited on signal (\d{1,2})"
)
_HANDLER = re.compile(
    r"\[([\w.-]+) *:(\d{1,9})(?::\d+:\d+)?\] (?:Caught signal |Signal: .*?\()(\d{1,2})"
)
_HOROVODRUN = re.compile(r"Process (\d{1,7}) exit with status code (\d{1,3})")
_DEEPSPEED = re.compile(r"exits with return code = (-?[1-9]\d{0,2})")
_SPAWN = re.compile(r"ProcessExitedException: process \d+ terminated with signal (SIG[A-Z]+)")
_TORCHRUN = re.compile(r"failed \(exitcode: (-?\d{1,3})\) local_rank: \d+ \(pid: (\d{1,9})\)")
_TORCHRUN_REPORT = re.compile(r"exitcode +: (-?\d{1,3}) \(pid: (\d{1,9})\)")
_OF_THE_REPORT = re.compile(r"Root Cause|\b(?:host|rank|exitcode)  +: ")
_ROOT_CAUSE = re.compile(r"Root Cause.*\n.* host +: (\S+).*\n.* rank +: (\d{1,7}) ")
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


def highest_rank(errors: Iterable[Error]) -> int:
    """Returns the highest rank that torch or a launcher has named, or -1."""
    return max((it.rank for it in errors if it.rank is not None), default=-1)


def suspect_lines(text: bytes) -> list[tuple[int, int]]:
    """Returns the span of each line that may tell of trouble, in order."""
    spans = set()
    for word, pattern in _WORDS:
        at = text.find(word)
        while at >= 0:
            end = at + 1
            if pattern.match(text, at):
                start, limit = max(at - _LONGEST_LINE, 0), min(at + _LONGEST_LINE, len(text))
                end = text.find(b"\n", at, limit)
                end = limit if end < 0 else end
                spans.add((max(text.rfind(b"\n", start, at) + 1, start), end))
            at = text.find(word, end)
    return sorted(spans)


def errors_in(text: bytes, start: int, end: int, earlier: bytes, file: int) -> Iterator[Error]:
    """Yields what one line tells. `earlier` is the text that came before `text`."""
    line = text[start:end].decode(errors="replace").rstrip()
    if "NCCL WARN " in line:
        errors = list(_warnings(line, file))
    else:
        before = earlier[-_LOOKING_BACK:] * (start < _LOOKING_BACK)
        before += text[max(start - _LOOKING_BACK, 0) : start]
        each = (
            _of_slurm(it, file) or _of_launcher(it, before, file) or _of_rank(it, before, file)
            for it in _parts(line)
        )
        errors = list(filter(None, each))
    yield from (_with_time(it, line) for it in errors)


def _with_time(error: Error, line: str) -> Error:
    if found := _TIME.search(line[:200].partition(error.text[:20])[0]):
        with suppress(ValueError):
            time = datetime.fromisoformat(f"{found[1]} {found[2]}")
            return replace(error, time=time.replace(tzinfo=UTC))
    return error


def _parts(line: str) -> list[str]:
    """Returns the lines of the ranks that ran into each other in this one."""
    marks = list(_RANK_MARK.finditer(line))
    starts = [0, *(mark.start() for last, mark in pairwise(marks) if mark.start() > last.end() + 1)]
    return [line[start:end] for start, end in pairwise([*starts, len(line)])]


def _warnings(line: str, file: int) -> Iterator[Error]:
    for found in _WARNING.finditer(line):
        message = _NEXT_HEADER.sub("", line[found.end() :]).strip()
        kinds = (
            (_OF_A_PEER, Kind.LOST_PEER),
            (_OWN_FAULT, Kind.FAULT),
            (_PORT_DOWN, Kind.PORT_DOWN),
        )
        yield Error(
            next((kind for pattern, kind in kinds if pattern.search(message)), Kind.WARNED),
            f"NCCL WARN {message}",
            tags=tags_of(line[: found.start()], file),
            host=found[1],
            pid=int(found[2]),
            device=int(found[3]),
            peer=_peer(message),
        )


def _peer(text: str) -> str:
    found = _PEER.search(text)
    return found[1] if found else ""


def _of_slurm(line: str, file: int) -> Error | None:
    if found := _STOPPED.search(line):
        return Error(Kind.STOPPED, f"cancelled{(found[1] or '').lower()}")
    if found := _NODE_FAILURE.search(line):
        return Error(Kind.UNCAUGHT, "Slurm reports a failure of the node", host=found[1])
    if found := _SRUN.search(line):
        kind = Kind.KILLED if found[3] == "Killed" else Kind.UNCAUGHT
        label = (f"file {file}", f"{found[2].partition(' ')[2]}:")
        return Error(kind, f"{found[2]}: {found[3]}", host=found[1], tags=label)
    return None


def _of_launcher(line: str, before: bytes, file: int) -> Error | None:
    if found := _MPIRUN.search(line):
        return replace(_ending(-int(found[3])), rank=int(found[1]), host=found[2])
    if found := _HANDLER.search(line):
        return replace(_ending(-int(found[3])), host=found[1], pid=int(found[2]))
    if found := _HOROVODRUN.search(line):
        status = int(found[2])
        return replace(_ending(128 - status if status > 128 else status), rank=int(found[1]))
    if found := _DEEPSPEED.search(line):
        return replace(_ending(int(found[1])), tags=tags_of(line[: found.start()], file))
    if (found := _SPAWN.search(line)) and found[1] in signal.Signals.__members__:
        tags = tags_of(line[: found.start()], file)
        return replace(_ending(-signal.Signals[found[1]]), tags=tags)
    if found := _TORCHRUN.search(line):
        tags = tags_of(line[: found.start()], file)
        return replace(_ending(int(found[1])), pid=int(found[2]), tags=tags)
    if found := _TORCHRUN_REPORT.search(line):
        return _root_cause(found, before, file)
    return None


def _root_cause(found: re.Match[str], before: bytes, file: int) -> Error:
    """Reads the first failure in torchrun's report, whose lines other nodes' may come between."""
    tags = tags_of(found.string[: found.start()], file)
    lines = filter(_OF_THE_REPORT.search, before.decode(errors="replace").splitlines())
    own = [it for it in lines if tags_of(it, file)[: len(tags)] == tags]
    report = "\n".join(own[-3:])
    cause = _ROOT_CAUSE.search(report)
    if not cause or len(_OF_THE_REPORT.findall(f"{report}\n{found.string}")) != 4:
        return Error(Kind.ENDED, found[0])
    return replace(_ending(int(found[1])), host=cause[1], rank=int(cause[2]), pid=int(found[2]))


def _ending(status: int) -> Error:
    """Returns what an exit status proves. It is negative for a signal."""
    name = next((it.name for it in signal.Signals if it == -status), None)
    text = f"it was killed by {name}" if name else f"it exited with {status}"
    if -status == signal.SIGKILL:
        return Error(Kind.KILLED, f"{text}, as when a host runs out of memory")
    if -status in _CRASHES:
        return Error(Kind.UNCAUGHT, text)
    return Error(Kind.ENDED if -status in (signal.SIGTERM, signal.SIGINT) else Kind.EXITED, text)


def _of_rank(line: str, before: bytes, file: int) -> Error | None:
    raised, fatal = _EXCEPTION.search(line), _FATAL.search(line)
    said = fatal or raised
    prefix = line[: said.start()] if said else line.partition("ProcessGroupNCCL")[0]
    text, ranked = said[0] if said else line, GLOBAL_RANK.match(prefix)
    if TIMED_OUT.search(line):
        kind, text = Kind.TIMED_OUT, line
    elif STATUS.search(line):
        kind, text = Kind.STATUS, line
    elif fatal:
        kind = Kind.VICTIM if _OF_COMMUNICATION.search(text) else Kind.UNCAUGHT
    elif _HANDLED.search(prefix) or (raised and not ranked and _is_survived(before)):
        return None
    elif _OF_THE_END.search(line) or "ChildFailedError:" in line:
        kind = Kind.ENDED
    elif _is_of_a_victim(text, bool(raised)):
        kind = Kind.VICTIM
    # torch puts the rank before the traceback that ends a process, and before no other.
    elif raised and ranked and prefix.endswith(f"[rank{ranked[1]}]: "):
        kind = Kind.UNCAUGHT
    elif raised and b", line " in before:
        kind = Kind.RAISED
    else:
        return None
    rank = int(ranked[1]) if ranked else None
    return Error(kind, text, tags=tags_of(prefix, file), rank=rank, peer=_peer(text))


def _is_of_a_victim(text: str, is_raised: bool) -> bool:
    follows = (is_raised and is_echo(text)) or _OF_COMMUNICATION.search(text)
    return bool(follows) and not (is_raised and _OF_ITS_GPU.search(text))


def _is_survived(before: bytes) -> bool:
    """Returns whether the traceback that ends here is a thread's, a finaliser's or a logger's."""
    *marked, since = _LIVES_ON.split(before)
    return bool(marked) and since.count(b"Traceback (") - len(_CHAINED.findall(since)) == 1
