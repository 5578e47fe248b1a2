"""Reads what NCCL says of its setup at NCCL_DEBUG=INFO, in the wording of 2.4 to 2.32.

No pattern is tied to the start of a line, so a launcher's prefix does not matter. A large log is
mostly these lines: each distinct message is parsed once, and after that only counted.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum
from itertools import pairwise

from stackbisect.workflows.job_logs.processes import HOST_AND_PID, Process, Processes, tags_of


class Fact(StrEnum):
    """What is known of each host. The name of a variable is a fact's name too."""

    NCCL = "NCCL"
    CUDA = "CUDA that NCCL was built with"
    DRIVER = "CUDA of the driver"
    NETWORK = "network"
    WHY_NO_IB = "why there is no InfiniBand"
    NICS = "RDMA devices"
    LINK_LAYER = "link layer"
    SOCKETS = "socket interfaces"
    BOOTSTRAP = "bootstrap interface"
    ADDRESS = "address"
    GDR_RECEIVE = "GPUDirect RDMA, receiving"
    GDR_SEND = "GPUDirect RDMA, sending"
    GDR_SUPPORT = "GPUDirect RDMA of the NICs"
    WITHIN = "transport within a node"
    P2P = "kind of P2P"
    PLUGIN = "network plugin"
    OFI = "aws-ofi-nccl"
    PROVIDER = "libfabric provider"
    TUNER = "tuner plugin"
    NVLS = "NVLink SHARP (NVLS)"
    CHANNELS = "channels"
    GPU_PATH = "path between GPUs"
    NIC_PATH = "path from GPU to NIC"
    BANDWIDTH = "bandwidth of a ring"
    RANKS = "ranks"
    NODES = "nodes"


NONE = "none"
Reading = tuple[tuple[str, str], ...]
"""The facts in one message, each with its value."""
Facts = dict[str, dict[str, set[str]]]
"""Each fact's values, by host. The host is empty for a line that names none."""

_MARK = b" NCCL INFO "
_NAMELESS = "?"  # The host of a line whose header is torn, or was taken out before it was shared.
_LONGEST_MESSAGE, _LONGEST_HEADER = 2000, 300
_DEVICES = {(b"[%d]" % it)[-3:]: it for it in range(100)}
_MOST_REMEMBERED, _MOST_READINGS, _MOST_VALUES, _MOST_TORN = 20_000, 100_000, 64, 5_000
_HEADER = re.compile(rf"{HOST_AND_PID}$".encode())
_COMMUNICATOR = re.compile(rb"comm \S+ rank (\d{1,7}) n[rR]anks (\d{1,7}) (?:nNodes (\d{1,7}) )?")
_BARE_VERSION = re.compile(rb"NCCL version (?<!INFO NCCL version )[\d.]{1,20}\+cuda[\d.]{1,9}\s")
_REPEATED = re.compile(r"\s*\[repeated \d+x across cluster\].*")  # Ray's.
_INTERFACE = re.compile(r"(?:^|(?<=[\] ]))([\w.@-]+):([\w.:%-]*)<\d+>")
_NIC = re.compile(r"\[\d+\](\S+?):(\d+)/(IB|RoCE)")
# The part of an interface's name that is made anew on each host.
_GENERATED = re.compile(r"(?:(?<=veth|cali)|(?<=br-|enx|lxc|ibP|enP))\w+")
_NETWORK_AND_MORE = re.compile(r"^(Using network [\w ]+).*")
_DIRECTIONS = {b"nd]": b"send ", b"ve]": b"receive "}
_NO_TRANSPORT = b"a list of ranks"
_FIRST = (b"NCCL_", b"Boot")  # What a process says before anything that would make it known.
_BYTES_TO_SETTLE = 1 << 21
_NETWORKS = ("IB", "IBext", "Socket", "Libfabric", "AWS Libfabric")


def _interfaces(fact: Fact, text: str) -> Iterator[tuple[str, str]]:
    found = _INTERFACE.findall(text)
    if found:
        yield fact, " ".join(sorted({_GENERATED.sub("*", name) for name, _ in found}))
    yield from ((Fact.ADDRESS, address.partition("%")[0]) for _, address in found if address)


def _nics(found: re.Match[str]) -> Iterator[tuple[str, str]]:
    nics = _NIC.findall(found[1])
    if nics:
        # Some versions list two ports that they use as one as `mlx5_0+mlx5_1`.
        each = ((name, port) for merged, port, _ in nics for name in merged.split("+"))
        names = {name if port == "1" else f"{name}:{port}" for name, port in each}
        yield Fact.NICS, " ".join(sorted(names))
        yield Fact.LINK_LAYER, " and ".join(sorted({layer for *_, layer in nics}))
    yield from (it for it in _interfaces(Fact.SOCKETS, found[2]) if it[0] == Fact.ADDRESS)


def _between_nodes(found: re.Match[str]) -> Iterator[tuple[str, str]]:
    direction, network, flags = found.groups()
    yield Fact.NETWORK, network
    if "Socket" not in network:
        fact = Fact.GDR_SEND if direction == "send" else Fact.GDR_RECEIVE
        yield fact, "on" if "GDRDMA" in flags else "off"


def _ring(found: re.Match[str]) -> Reading:
    channels, bandwidth, between_gpus, to_nic = found.groups()
    rate = f"{int(channels) * float(bandwidth):g} GB/s"
    return (Fact.GPU_PATH, between_gpus), (Fact.NIC_PATH, to_nic), (Fact.BANDWIDTH, rate)


_Rule = tuple[str, Callable[[re.Match[str]], Iterable[tuple[str, str]]]]
# These end in fixed text, so they hold even if another rank's line follows with no newline.
_CLOSED: tuple[_Rule, ...] = (
    (
        r"NCCL version ([\d.]+)\+cuda(\d+\.\d)",
        lambda it: ((Fact.NCCL, it[1]), (Fact.CUDA, it[2])),
    ),
    (
        r"cudaDriverVersion ([1-8]\d|9)(\d\d)0",
        lambda it: [(Fact.DRIVER, f"{it[1]}.{int(it[2])}")],
    ),
    (r"Bootstrap ?: Using (\S+<\d+>)", lambda it: _interfaces(Fact.BOOTSTRAP, it[1])),
    (r"NET/IB ?: Using(.*?); OOB (\S*)", _nics),
    (r"NET/IB ?: No device found", lambda _: [(Fact.WHY_NO_IB, "NCCL found no RDMA device")]),
    (r"Failed to open libibverbs", lambda _: [(Fact.WHY_NO_IB, "libibverbs could not be loaded")]),
    (
        r"NET/(?!Socket)[\w ]+ : GPU Direct RDMA (Enabled|Disabled) for HCA",
        lambda it: [(Fact.GDR_SUPPORT, "on" if it[1] == "Enabled" else "off")],
    ),
    (r"NET/Plugin ?: Loaded net plugin (.+?) \(v\d+\)", lambda it: [(Fact.PLUGIN, it[1])]),
    (
        r"NET/Plugin ?: (?:No plugin found|Could not find|Using internal net)",
        lambda _: [(Fact.PLUGIN, NONE)],
    ),
    (r"TUNER/Plugin: (?:Could not find|Using internal)", lambda _: [(Fact.TUNER, NONE)]),
    (
        r"NVLS multicast support is (not )?available",
        lambda it: [(Fact.NVLS, "off" if it[1] else "on")],
    ),
    (r"(\d+) coll channels, ", lambda it: [(Fact.CHANNELS, it[1])]),
    (
        r"Pattern 4, crossNic \d, nChannels (\d{1,4}), (?:bw|speed) (\d+\.\d+)/[\d.]+, "
        r"type (\w+)/(\w+),",
        _ring,
    ),
    (r"(NCCL_\w+) set by environment to (-?\d+)\.(?!\d)", lambda it: [(it[1], it[2])]),
)
_OPEN: tuple[_Rule, ...] = (
    (r"Using network (\w[\w .-]*)$", lambda it: [(Fact.NETWORK, it[1])]),
    (r"NET/Socket ?: Using (\[.*)", lambda it: _interfaces(Fact.SOCKETS, it[1])),
    (r"NET/OFI (?:Using|Initializing) aws-ofi-nccl (\S+)", lambda it: [(Fact.OFI, it[1])]),
    (r"NET/OFI Selected [Pp]rovider is ([\w;]+)", lambda it: [(Fact.PROVIDER, it[1])]),
    (r"TUNER/Plugin: Using (?:tuner plugin )?([\w-]+)", lambda it: [(Fact.TUNER, it[1])]),
    (r"(NCCL_\w+) set (?:by environment )?to (.+)", lambda it: [(it[1], it[2])]),
    (r"(send|receive) NET/([^/]+)/\d+(?:\(\d+\))?((?:/[\w()]+)*)$", _between_nodes),
    (
        r"P2P/(IPC|CUMEM|MNNVL|direct pointer)(?:/\w+)*$",
        lambda it: ((Fact.WITHIN, "P2P"), (Fact.P2P, it[1])),
    ),
    (r"(?:direct shared memory|SHM(?:/\w+)*)$", lambda _: [(Fact.WITHIN, "shared memory")]),
)
_CLOSED_RULES, _OPEN_RULES = ([(re.compile(a), b) for a, b in it] for it in (_CLOSED, _OPEN))

# What a message is about, by its first four bytes. Any other is passed over at once.
_SETUP, _START, _CHANNEL, _OF_COMMUNICATOR, _GRAPH = range(1, 6)
_SUBJECTS = {
    **dict.fromkeys((b"NCCL", b"cuda", b"NET/", b"Fail", b"TUNE", b"NVLS", b"Usin"), _SETUP),
    b"Boot": _START,
    **dict.fromkeys((b"Chan", b"Ring"), _CHANNEL),
    **dict.fromkeys((b"comm", b"nccl", b"[Ran"), _OF_COMMUNICATOR),
    **dict.fromkeys((b"Patt", *((b"%d coll" % it)[:4] for it in range(1, 257))), _GRAPH),
}
_WORTH_PARSING = re.compile(rb"(?!NVLS)|NVLS multicast")


def _parse(message: str, is_whole: bool = True) -> Reading:
    message = _REPEATED.sub("", message).strip()
    for pattern, read in _CLOSED_RULES + _OPEN_RULES * is_whole:
        if found := pattern.match(message):
            return tuple(read(found))
    return ()


class InfoReader:
    """Gathers each host's facts, and tells `processes` who is there."""

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._by_header: dict[bytes, Process] = {}
        self._nameless = Process(_NAMELESS, 0, 0)
        self._tallies: dict[Reading, dict[str, int]] = {}
        self._by_message: dict[bytes, dict[str, int]] = {}
        self._torn: set[tuple[str, bytes]] = set()
        self._settled: set[bytes] = set()
        self._hosts: set[str] = set()
        self._bytes = 0
        self._nodes: dict[int, int] = {}

    def read(self, text: bytes, file: int, now: int) -> None:
        """Reads lines that end in newlines. `now` is the number of errors before them."""
        for version in set(_BARE_VERSION.findall(text)):
            self._tally_of(version)[""] = 1
        # In a long log, most lines only repeat what every host has said.
        self._bytes += len(text)
        if self._bytes > _BYTES_TO_SETTLE:
            self._bytes, hosts = 0, len(self._hosts)
            each = self._by_message.items()
            self._settled.update(
                it for it, tally in each if len(tally) >= hosts and not it.startswith(_FIRST)
            )
        # Each piece has the message of one line, and ends with the header of the next.
        self._read_messages(text.split(_MARK), file, now)

    def _read_messages(self, pieces: list[bytes], file: int, now: int) -> None:
        subject_of, by_header, settled = _SUBJECTS.get, self._by_header, self._settled
        for before, piece in pairwise(pieces):
            subject = subject_of(piece[:4])
            if not subject:
                continue
            message, is_whole, _ = piece.partition(b"\n")
            if subject == _CHANNEL:  # Its ranks would make each one distinct.
                ends, _, via = message.rpartition(b" via ")
                message = _DIRECTIONS.get(ends[-3:], b"") + via if ends else _NO_TRANSPORT
            if message in settled:
                continue
            words = before.rsplit(None, 2)
            header = words[-2] if len(words) > 1 else b""
            process = by_header.get(header) or self._process(header, before, file, now)
            process.lines += 1
            if subject == _OF_COMMUNICATOR:
                self._read_communicator(process, before, message, now)
            # The graphs of later communicators depend on who is in them.
            elif subject != _GRAPH or (process.began and process.last_initialised is None):
                if subject == _START:
                    process = self._begun(process, message, now)
                if is_whole:
                    tally = self._by_message.get(message) or self._tally_of(message)
                    tally[process.host] = tally.get(process.host, 0) + 1
                elif subject != _CHANNEL:
                    self._keep_torn(process.host, message)

    def _process(self, header: bytes, before: bytes, file: int, now: int) -> Process:
        """Returns the process of a header that is new, as that of each new thread is."""
        if len(self._by_header) > 2 * len(self._processes) + _MOST_REMEMBERED:
            self._by_header.clear()
        header = header[-_LONGEST_HEADER:]
        of_process, _, thread = header.rpartition(b":")
        process = self._by_header.get(of_process)
        if not process and thread.isdigit() and (found := _HEADER.search(of_process)):
            line = before[-_LONGEST_MESSAGE:].rpartition(b"\n")[2]
            tags = tags_of(line[: line.rfind(found[0])].decode(errors="replace"), file)
            process = self._processes.get(found[1].decode(), int(found[2]), now, tags)
        process = process or self._nameless
        if process.host not in self._hosts and process is not self._nameless:
            self._hosts.add(process.host)
            self._settled.clear()
        self._by_header[header] = self._by_header[of_process] = process
        return process

    def _begun(self, process: Process, message: bytes, now: int) -> Process:
        """Returns the process that begins. One that begins again is a restarted container's."""
        is_again = process.began and now > process.first_seen and b"Using" in message
        if is_again and process is not self._nameless:
            process = self._processes.add(process.host, process.pid, now, process.tags) or process
            self._by_header.clear()
        process.began = True
        return process

    def _read_communicator(self, process: Process, before: bytes, text: bytes, now: int) -> None:
        if b"Init COMPLETE" in text:
            process.last_initialised = now
        found = _COMMUNICATOR.search(text)
        if not found or (size := int(found[2])) < process.size:
            return
        if size > process.size:
            process.size, process.ranks = size, set()
        if found[3] and len(self._nodes) < _MOST_READINGS:
            self._nodes[size] = int(found[3])
        device = _DEVICES.get(before[-3:])
        if device is not None and len(process.ranks) < _MOST_REMEMBERED:
            process.ranks.add((device, int(found[1])))

    def _keep_torn(self, host: str, piece: bytes) -> None:
        if len(self._torn) < _MOST_TORN and host != _NAMELESS:
            self._torn.add((host, piece[:_LONGEST_MESSAGE]))

    def _tally_of(self, message: bytes) -> dict[str, int]:
        if len(message) > _LONGEST_MESSAGE or not _WORTH_PARSING.match(message):
            return {}
        if len(self._by_message) >= _MOST_REMEMBERED:
            self._by_message.clear()
            self._settled.clear()
        reading = _parse(message.decode(errors="replace"))
        has_room = reading in self._tallies or len(self._tallies) < _MOST_READINGS
        self._by_message[message] = self._tallies.setdefault(reading, {}) if has_room else {}
        return self._by_message[message]

    def facts(self, renamed: dict[str, str]) -> Facts:
        """Returns what was read. A fact whose only line was torn has no value for that host."""
        counts: dict[str, dict[str, dict[str, int]]] = defaultdict(lambda: defaultdict(dict))
        renamed = {**renamed, _NAMELESS: ""}
        for tally in self._tallies.values() if self._processes else ():
            tally.pop(_NAMELESS, None)
        for reading, tally in self._tallies.items():
            for name, value in reading:
                for host, times in tally.items():
                    values = counts[name][renamed.get(host, host)]
                    if len(values) < _MOST_VALUES:
                        values[value] = values.get(value, 0) + times
        facts = {
            name: {host: _ungarbled(values) for host, values in hosts.items()}
            for name, hosts in counts.items()
        }
        self._add_torn(facts, renamed)
        if size := self._processes.size:
            facts[Fact.RANKS] = {"": {str(size)}}
        if size in self._nodes:
            facts[Fact.NODES] = {"": {str(self._nodes[size])}}
        return facts

    def _add_torn(self, facts: Facts, renamed: dict[str, str]) -> None:
        """Adds the messages whose end is not marked, where they are all that a host has.

        Such a value counts if it starts with one that is known to be whole.
        """
        whole = {name: set[str]().union(*hosts.values()) for name, hosts in facts.items()}
        whole.setdefault(Fact.NETWORK, set()).update(_NETWORKS)
        for host, piece in sorted(self._torn):
            text = piece.decode(errors="replace")
            closed = _parse(text, is_whole=False)
            text = _NETWORK_AND_MORE.sub(r"\1", text)
            for name, value in closed or _parse(text):
                starts = [value] if closed else filter(value.startswith, whole.get(name, ()))
                values = facts.setdefault(name, {}).setdefault(renamed.get(host, host), set())
                values.update([] if values else sorted(starts, key=len)[-1:])


def _ungarbled(counts: dict[str, int]) -> set[str]:
    """Returns a host's values, less those that are a commoner one with other text run into it."""
    return {
        value
        for value, times in counts.items()
        if not any(value.startswith(it) and counts[it] > times for it in counts)
    }
