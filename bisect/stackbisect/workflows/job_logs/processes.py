"""The processes of a job, and which of them printed a line."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

# NCCL's own prefix, less the thread and the device.
HOST_AND_PID = r"(?<![\w<-])(<?[\w-]{1,253}>?):(\d{1,9})"
MOST_PROCESSES = 1 << 17
# What a launcher puts before a line, where it says who printed it.
_TAG = re.compile(
    r"\[([\w.@,-]{1,200})\]<std(?:out|err)>"  # mpirun, horovodrun
    r"|\[((?:default|pod/)[\w./-]{1,400}|\d{1,6})\]"  # torchrun --tee, kubectl, MPICH
    r"|\([^()]{0,200}?\b(pid=\d+(?:, ip=[\d.]+)?)\)"  # Ray, SkyPilot
    r"|(?:^|(?<=\s))([\w.-]{1,100}:)(?= )"  # srun --label, pdsh
)
_LONGEST_PREFIX = 400

Tags = tuple[str, ...]


def tags_of(prefix: str, file: int) -> Tags:
    """Returns the marks by which lines of one process, or of one host, can be told to be so."""
    found = _TAG.finditer(prefix[-_LONGEST_PREFIX:])
    return (f"file {file}", *(it[it.lastindex or 0] for it in found))


@dataclass(eq=False, slots=True)
class Process:
    """One process that NCCL logged from. Times count the errors that were read before.

    `ranks` has its rank on each device, in its largest communicator, which has `size` ranks.
    """

    host: str
    pid: int
    first_seen: int
    tags: Tags = ()
    lines: int = 0
    began: bool = False
    last_initialised: int | None = None
    size: int = 0
    ranks: dict[int, int] = field(default_factory=dict)


class Processes:
    """All processes of a job. Once the log is read, `settle` makes the questions answerable."""

    def __init__(self) -> None:
        self._all: dict[tuple[str, int], Process] = {}
        self._tagged: dict[Tags, list[Process]] = defaultdict(list)
        self._by_pid: dict[int, list[Process]] = defaultdict(list)
        self._twins: dict[Process, Process] = {}
        self.by_rank: dict[int, Process] = {}
        self.size = 0
        self.overflowed = False

    def __len__(self) -> int:
        return len(self._all)

    @property
    def all(self) -> list[Process]:
        return list(self._all.values())

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(it.host for it in self._all.values()))

    def get(self, host: str, pid: int, now: int, tags: Tags) -> Process | None:
        """Returns the process, which is added if it is new and there is room."""
        if (host, pid) not in self._all:
            if len(self._all) >= MOST_PROCESSES:
                self.overflowed = True
                return None
            self._all[host, pid] = Process(host, pid, now, tags)
        return self._all[host, pid]

    def settle(self, highest_rank: int) -> dict[str, str]:
        """Numbers the ranks. Returns the real name of each host whose name was garbled.

        `highest_rank` is the highest that torch or a launcher has named.
        """
        renamed = self._join_twins()
        for process in self._all.values():
            self._by_pid[process.pid].append(process)
            for length in range(1, len(process.tags) + 1):
                self._tagged[process.tags[:length]].append(process)
                self._tagged[process.tags[1:length]].append(process)
        self.size = max((it.size for it in self._all.values()), default=0)
        if self.size <= highest_rank:  # The largest communicator is only a subgroup.
            self.size = 0
            return renamed
        seats: dict[int, tuple[str, int]] = {}
        for process in (it for it in self._all.values() if it.size == self.size):
            for device, rank in process.ranks.items():
                self.by_rank[rank] = process
                # Several communicators of one size are subgroups, whose ranks are not the job's.
                if seats.setdefault(rank, (process.host, device)) != (process.host, device):
                    self.by_rank, self.size = {}, 0
                    return renamed
        return renamed

    def _join_twins(self) -> dict[str, str]:
        """Joins to each process those that are only its name with another's text run into it."""
        usual: dict[int, dict[str, Process]] = defaultdict(dict)
        for it in sorted(self._all.values(), key=lambda it: -it.lines):
            alike = usual[it.pid]
            real = next((alike[end] for end in _endings(it.host) if end in alike), None)
            if real and real.lines > 2 * it.lines:
                self._twins[it] = real
                del self._all[it.host, it.pid]
                real.began |= it.began
                times = [t for t in (real.last_initialised, it.last_initialised) if t is not None]
                real.last_initialised = max(times, default=None)
                if it.size > real.size:
                    real.size, real.ranks = it.size, it.ranks
            else:
                alike[it.host] = it
        hosts = set(self.hosts)
        return {it.host: real.host for it, real in self._twins.items() if it.host not in hosts}

    def real(self, process: Process) -> Process:
        return self._twins.get(process, process)

    def rank_of(self, process: Process, device: int | None = None) -> int | None:
        if not self.size or process.size != self.size:
            return None
        if len(process.ranks) == 1:
            return next(iter(process.ranks.values()))
        return None if device is None else process.ranks.get(device)

    def behind(self, tags: Tags, pid: int | None, host: str) -> list[Process]:
        """Returns the processes that a line with these tags may be of, or be about."""
        shorter = [tags[:length] for length in range(len(tags), 0, -1)]
        # Standard error may have a file of its own.
        keys = [*shorter, *(it[1:] for it in shorter if it[1:])]
        found = next(filter(None, map(self._tagged.get, keys)), [])
        if pid is not None:
            found = [it for it in found if it.pid == pid] or self._by_pid.get(pid, [])
        return [it for it in found if host in ("", it.host)]


def _endings(name: str) -> list[str]:
    return [name[at:] for at in range(1, len(name))]
