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

    `ranks` has each device with its rank, in its largest communicator, which has `size` ranks. A
    device has several if processes on hosts of one name have one ID, as in containers.
    """

    host: str
    pid: int
    first_seen: int
    tags: Tags = ()
    lines: int = 0
    began: bool = False
    last_initialised: int | None = None
    size: int = 0
    ranks: set[tuple[int, int]] = field(default_factory=set)


class Processes:
    """All processes of a job. Once the log is read, `settle` makes the questions answerable."""

    def __init__(self) -> None:
        self._all: list[Process] = []
        self._latest: dict[tuple[str, int], Process] = {}
        self._tagged: dict[Tags, list[Process]] = defaultdict(list)
        self._by_pid: dict[int, list[Process]] = defaultdict(list)
        self._twins: dict[Process, Process] = {}
        self.by_rank: dict[int, Process] = {}
        self.size = 0
        self.is_on_one_node = False
        self.overflowed = False

    def __len__(self) -> int:
        return len(self._all)

    @property
    def all(self) -> list[Process]:
        return list(self._all)

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(it.host for it in self._all))

    def get(self, host: str, pid: int, now: int, tags: Tags) -> Process | None:
        """Returns the process, which is added if it is new and there is room."""
        return self._latest.get((host, pid)) or self.add(host, pid, now, tags)

    def add(self, host: str, pid: int, now: int, tags: Tags) -> Process | None:
        """Adds a process if there is room. It takes over the name of any earlier one."""
        if len(self._all) >= MOST_PROCESSES:
            self.overflowed = True
            return None
        self._all.append(Process(host, pid, now, tags))
        self._latest[host, pid] = self._all[-1]
        return self._all[-1]

    def part(self, members: list[Process], highest_rank: int) -> "Processes":
        """Returns some of the processes, settled as a job of their own."""
        part = Processes()
        part._all, part._twins = members, self._twins
        part._number(highest_rank)
        return part

    def settle(self, highest_rank: int) -> dict[str, str]:
        """Numbers the ranks. Returns the real name of each host whose name was garbled.

        `highest_rank` is the highest that torch or a launcher has named.
        """
        renamed = self._join_twins()
        self._number(highest_rank)
        return renamed

    def _number(self, highest_rank: int) -> None:
        for process in self._all:
            self._by_pid[process.pid].append(process)
            for length in range(1, len(process.tags) + 1):
                self._tagged[process.tags[:length]].append(process)
                self._tagged[process.tags[1:length]].append(process)
        self.size = max((it.size for it in self._all), default=0)
        if self.size <= highest_rank:  # The largest communicator is only a subgroup.
            self.size = 0
            return
        seats: dict[int, tuple[str, int]] = {}
        for process in (it for it in self._all if it.size == self.size):
            for device, rank in process.ranks:
                self.by_rank[rank] = process
                # Several communicators of one size are subgroups, whose ranks are not the job's.
                if seats.setdefault(rank, (process.host, device)) != (process.host, device):
                    self.by_rank, self.size = {}, 0
                    return
        # Two ranks on one device are on two hosts of one name.
        self.is_on_one_node = len(set(seats.values())) == self.size > 0 and len(self.hosts) == 1

    def _join_twins(self) -> dict[str, str]:
        """Joins to each process those that are only its name with another's text run into it."""
        usual: dict[int, dict[str, Process]] = defaultdict(dict)
        for it in sorted(self._all, key=lambda it: -it.lines):
            alike = usual[it.pid]
            real = next((alike[end] for end in _endings(it.host) if end in alike), None)
            if real and real.lines > 2 * it.lines:
                self._twins[it] = real
                real.began |= it.began
                times = [t for t in (real.last_initialised, it.last_initialised) if t is not None]
                real.last_initialised = max(times, default=None)
                if it.size > real.size:
                    real.size, real.ranks = it.size, it.ranks
            else:
                alike[it.host] = it
        self._all = [it for it in self._all if it not in self._twins]
        hosts = set(self.hosts)
        return {it.host: real.host for it, real in self._twins.items() if it.host not in hosts}

    def real(self, process: Process) -> Process:
        return self._twins.get(process, process)

    def rank_of(self, process: Process, device: int | None = None) -> int | None:
        if not self.size or process.size != self.size:
            return None
        ranks = [rank for its, rank in process.ranks if its == device or len(process.ranks) == 1]
        return ranks[0] if len(ranks) == 1 else None

    def behind(self, tags: Tags, pid: int | None, host: str) -> tuple[Process | None, str]:
        """Returns the process and the host that a line is of, or is about, as far as is sure."""
        shorter = [tags[:length] for length in range(len(tags), 0, -1)]
        # Standard error may have a file of its own.
        keys = [*shorter, *(it[1:] for it in shorter if it[1:])]
        shared = next(filter(self._tagged.get, keys), ())
        found = self._tagged[shared] if shared else []
        if pid is not None:
            found = [it for it in found if it.pid == pid] or self._by_pid.get(pid, [])
        found = [it for it in found if host in ("", it.host)]
        is_own_file = len(found) < len(self) and not host
        if pid is not None or 0 < self.size <= len(self.by_rank):
            is_narrowed = bool(pid or tags[1:] or is_own_file)
            process = found[0] if len(found) == 1 and is_narrowed else None
        else:
            # Some ranks may have printed no line of NCCL's, and a tag may be that of a whole node.
            process = None
            tells_the_host = any(not it.startswith(("file ", "default")) for it in shared)
            found = found if tells_the_host or (is_own_file and not tags[1:]) else []
        hosts = {it.host for it in found}
        return process, hosts.pop() if len(hosts) == 1 else host


def _endings(name: str) -> list[str]:
    return [name[at:] for at in range(1, len(name))]
