"""Made-up logs of jobs, in the line formats of several versions of NCCL and torch."""

import json
import random
from dataclasses import dataclass, field, replace

VERSIONS = ("2.7.8", "2.12.12", "2.18.5", "2.22.3", "2.27.3", "2.32.3")
TORCHES = ("1.13", "2.4", "2.5", "2.13")


@dataclass(frozen=True)
class Node:
    nccl: str = "2.22.3"
    driver: int = 12040
    nics: tuple[str, ...] = ("mlx5_0", "mlx5_1")
    interface: str = "eth0"
    gdr: bool = True
    p2p: bool = True
    plugin: str = ""
    variables: tuple[tuple[str, str], ...] = (("NCCL_IB_TIMEOUT", "22"),)
    link: str = "NVL"
    channels: int = 2


@dataclass(frozen=True)
class Job:
    """`odd` has the fields in which a host differs from `node`. `seed` varies the pids."""

    hosts: tuple[str, ...] = ("node6", "node7")
    node: Node = field(default_factory=Node)
    odd: dict = field(default_factory=dict)
    per_node: int = 2
    seed: int = 0

    @property
    def size(self):
        return len(self.hosts) * self.per_node

    def host(self, rank):
        return self.hosts[rank // self.per_node]

    def pid(self, rank):
        return 1000 * (self.seed + 1) + rank % self.per_node

    def address(self, rank):
        return f"10.{self.seed}.0.{rank // self.per_node + 1}"

    def header(self, rank):
        return f"{self.host(rank)}:{self.pid(rank)}:{self.pid(rank) + 50} [{rank % self.per_node}]"

    def warn(self, rank, message):
        return rank, f"{self.header(rank)} transport/net.cc:{100 + self.seed} NCCL WARN {message}"

    def lines(self):
        """Returns each line with its rank, the ranks interleaved."""
        chance = random.Random(self.seed)
        left = {rank: self.lines_of(rank) for rank in range(self.size)}
        turns = [rank for rank in left for _ in left[rank]]
        chance.shuffle(turns)
        return [(rank, left[rank].pop(0)) for rank in turns]

    def lines_of(self, rank):
        node = replace(self.node, **self.odd.get(self.host(rank), {}))
        minor = int(node.nccl.split(".")[1])
        said = [f"{self.header(rank)} NCCL INFO {it}" for it in self._messages(rank, node, minor)]
        version = f"NCCL version {node.nccl}+cuda12.2"
        if minor >= 22:
            said.insert(2, f"{self.header(rank)} NCCL INFO {version}")
        elif rank == 0:
            said.insert(2, version)
        return said

    def _messages(self, rank, node, minor):
        device, socket = rank % self.per_node, f"{node.interface}:{self.address(rank)}<0>"
        yield f"Bootstrap{' ' * (minor < 24)}: Using {'[0]' * (minor < 8)}{socket}"
        if minor >= 14:
            yield f"cudaDriverVersion {node.driver}"
        if node.plugin:
            yield f"NET/Plugin: Loaded net plugin {node.plugin} (v8)"
        elif minor < 21:
            yield "NET/Plugin : No plugin found (libnccl-net.so), using internal implementation"
        else:
            yield "NET/Plugin: Could not find: libnccl-net.so. Using internal network plugin."
        for name, value in node.variables:
            yield f"{name} set by environment to {value}{'.' * value.isdigit()}"
        yield f"NCCL_COMM_ID set by environment to {self.address(0)}:{4000 + self.seed}"
        nics = " ".join(f"[{at}]{name}:1/IB" for at, name in enumerate(node.nics))
        if nics:
            yield f"NET/IB : Using {nics} {'[RO]' * (minor >= 12)}; OOB {socket}"
        else:
            yield from ("NET/IB : No device found.", f"NET/Socket : Using [0]{socket}")
        network = node.plugin or ("IB" if nics else "Socket")
        yield f"Using network {network}"
        comm = f"comm 0x55{self.seed:02x}{rank:06x}0 rank {rank}"
        called = "ncclCommInitRankConfig " * (minor >= 22)
        ids = f"nvmlDev {device} busId 1{device}000 commId 0x{self.seed + 77:x}"
        init = f"{called}{comm} nranks {self.size} cudaDev {device} "
        init += ids if minor >= 18 else f"busId 1{device}000"
        if minor >= 18:
            yield f"{f'[Rank {rank}] ' * (minor >= 32)}{init} - Init START"
        graph = f"nChannels 2, bw 20.000000/20.000000, type {node.link}/PIX"
        yield f"Pattern 4, crossNic 0, {graph}, sameChannels 1"
        if minor >= 20:
            nodes = f"nNodes {len(self.hosts)} localRanks {self.per_node} localRank {device}"
            yield f"{comm} nRanks {self.size} {nodes} MNNVL 0"
        yield "Trees [0] -1/-1/-1->1->0 [1] -1/-1/-1->1->0"
        shared = "direct shared memory" if minor < 13 else "SHM/direct/direct"
        inside = ("P2P/IPC" if minor < 19 else "P2P/CUMEM") if node.p2p else shared
        gdr = "/GDRDMA" * (node.gdr and network != "Socket")
        for channel in range(node.channels):
            ends = f"Channel {channel:02}{'/0' * (minor >= 12)} : {rank}[{device}] -> 1[1]"
            yield f"{ends} via {inside}"
            if self.hosts[1:]:
                yield from (f"{ends} [{it}] via NET/{network}/0{gdr}" for it in ("receive", "send"))
        nvls = "0 nvls channels, " * (minor >= 17)
        yield f"2 coll channels, {nvls}2 p2p channels, 1 p2p channels per peer"
        yield f"{init} - Init COMPLETE"


def watchdog_lines(rank, number, name="ALLREDUCE", elements=8, torch="2.13", group=("0", None)):
    """Returns what NCCL's watchdog prints. `group` is its name, and the rank's place in it."""
    group_name, place = group[0], rank if group[1] is None else group[1]
    start = f"[rank{rank}]:[E626 06:24:44.903881913 ProcessGroupNCCL.cpp:616] "
    sizes = f" NumelIn={elements}, NumelOut={elements},"
    if torch == "1.13":
        start, sizes = "[E ProcessGroupNCCL.cpp:821] ", ""
    lines = [
        f"{start}[Rank {place}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum="
        f"{number}, OpType={name},{sizes} Timeout(ms)=600000) ran for 600020 milliseconds before "
        "timing out."
    ]
    description = "default_pg" if group_name == "0" else "undefined"
    prefix = f"[PG ID {group_name} PG GUID {group_name}({description}) Rank {place}]"
    if torch == "2.13":
        lines.append(
            f"{start}{prefix}  failure detected by watchdog at work sequence id: {number} PG "
            f"status: last enqueued work: {number + 2}, last started work: -1, "
            f"last completed work: {number - 1}"
        )
    elif torch != "1.13":
        prefix = f"[PG {group_name} Rank {place}]" if torch == "2.4" else prefix
        lines.append(
            f"{start}{prefix} Exception (either an error or timeout) detected by watchdog at work: "
            f"{number}, last enqueued NCCL work: {number + 2}, "
            f"last completed NCCL work: {number - 1}."
        )
    return [*lines, f"{start}To avoid data inconsistency, we are taking the entire process down."]


def dump_signal_line(rank, last, completed=None):
    """Returns what a rank prints when another one's watchdog has timed out."""
    return (
        f"[rank{rank}]:[E626 06:24:45.110956967 ProcessGroupNCCL.cpp:1746] [PG ID 0 PG GUID "
        f"0(default_pg) Rank {rank}] Received a dump signal due to a collective timeout from  rank "
        f"0 and we will try our best to dump the debug info. Last enqueued NCCL work: {last}, last "
        f"completed NCCL work: {last if completed is None else completed}.This is most likely"
    )


def _time(at):
    return f"2025-03-04T05:{at // 60_000 % 60:02}:{at // 1000 % 60:02}.{at % 1000:03}000000Z"


def _docker(job, rank, at, line):
    record = json.dumps({"log": f"{line}\n", "stream": "stdout", "time": _time(at)})
    return record.replace("<", "\\u003c").replace(">", "\\u003e")


# How each launcher writes a rank's line, which is the log's line number `at`.
LAUNCHERS = {
    "none": lambda job, rank, at, line: line,
    "torchrun": lambda job, rank, at, line: f"[default{rank % job.per_node}]:{line}",
    "mpirun": lambda job, rank, at, line: f"[1,{rank}]<stdout>:{line}",
    "mpirun 5": lambda job, rank, at, line: f"[prterun-login-77@1,{rank}]<stdout>: {line}",
    "srun": lambda job, rank, at, line: f"{rank:2}: {line}",
    "horovodrun": lambda job, rank, at, line: f"Tue Mar  4 05:06:07 2025[{rank}]<stdout>:{line}",
    "pdsh": lambda job, rank, at, line: f"{job.host(rank)}: {line}",
    "ray": lambda job, rank, at, line: (
        f"\x1b[36m(RayTrainWorker pid={job.pid(rank)}, ip={job.address(rank)})\x1b[0m {line}"
    ),
    "skypilot": lambda job, rank, at, line: (
        f"\x1b[36m(head, rank={rank // job.per_node}, pid=9, ip={job.address(rank)})\x1b[0m {line}"
    ),
    "kubectl": lambda job, rank, at, line: f"[pod/{job.host(rank)}/main] {_time(at)} {line}",
    "ci": lambda job, rank, at, line: f"{_time(at)} \x1b[0;32m{line}\x1b[0m\r",
    "docker": _docker,
    "fluent": lambda job, rank, at, line: json.dumps({"time": _time(at), "message": line}),
}


def log_of(job, ending=(), launcher="none"):
    """Returns the job's log. `ending` has more lines, each with its rank or None."""
    write = LAUNCHERS[launcher]
    plain = write if launcher in ("docker", "fluent", "ci") else LAUNCHERS["none"]
    lines = enumerate([*job.lines(), *ending])
    return "".join(
        f"{(plain if rank is None else write)(job, rank, at, line)}\n" for at, (rank, line) in lines
    )
