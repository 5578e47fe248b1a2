"""Lists what differs between two jobs' logs, the most telling first, and says what each means.

Two jobs seldom have the same hosts. So a host of the second differs if it has a value that no host
of the first has, and the other way round. What a log does not show is unknown, and no difference.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from stackbisect.journal.events.job_logs import Change
from stackbisect.model.wording import some_of
from stackbisect.runtimes.packages.differences import Kind
from stackbisect.suite.masking import shown
from stackbisect.system.text import clipped
from stackbisect.workflows.job_logs import errors
from stackbisect.workflows.job_logs.first_failure import key_of
from stackbisect.workflows.job_logs.job import Job
from stackbisect.workflows.job_logs.nccl_info import NONE, Fact

_UNSET = ""
_OF_ONE_JOB = re.compile(r"NCCL_(?:COMM_ID|HOSTID|RAS_ADDR|DEBUG\w*|\w+_DUMP_FILE)$")
_OF_ONE_PROCESS = re.compile(r"(?<=/proc/self/fd/)\d+|(?<=^/tmp/)[^/]*\w{6}$")
_CHOOSES_A_PATH = re.compile(r"DISABLE|_NET$|_NET_(?:GDR|PLUGIN)|IFNAME|HCA|GID|ALGO|PROTO|_LEVEL")
_LEADS_NOWHERE = re.compile(r"\b(?:lo|docker\d|virbr\d|veth\*|br-\*)(?!\w)")
_RDMA = re.compile(r"(?:g?IB|IBext\w*|NCCL RDMA Plugin.*)$")
_OF_A_RELEASE = re.compile(r"^AWS |[ _]v\d+$")
_FROM_NEAR_TO_FAR = ("LOC", "NVL", "NVB", "C2C", "PIX", "PXB", "P2C", "PXN", "PHB", "SYS", "NET")
_GPUDIRECT = (Fact.GDR_RECEIVE, Fact.GDR_SEND, Fact.GDR_SUPPORT)
# More values of these come as connections are made, so a log that is cut short lacks some.
_GROWING = (*_GPUDIRECT, Fact.WITHIN, Fact.P2P)
_OF_THE_NETWORK = (
    *(Fact.NETWORK, Fact.NICS, Fact.LINK_LAYER, Fact.SOCKETS, Fact.PLUGIN, Fact.PROVIDER),
    *(Fact.OFI, Fact.NIC_PATH, *_GPUDIRECT),
)
# A job that has lines for these in one log has them in the other too, unless that lacks lines.
_ALWAYS_LOGGED = (Fact.NCCL, Fact.NETWORK, Fact.BOOTSTRAP, Fact.RANKS)
_MOST_WARNINGS, _WIDEST = 5, 300
_MINOR = 25  # Up to this weight.


@dataclass(frozen=True)
class _Moved:
    """A fact that has another value on some hosts. `on` names those, or is empty for all.

    If `is_gone`, they are the first job's hosts, and no host of the second has their value.
    """

    name: str
    old: str
    new: str
    hosts: tuple[str, ...]
    on: str
    good: Job
    bad: Job
    is_gone: bool = False


_Meaning = tuple[int, str]
"""How telling a difference is, from 0 to 100, and the sentence for it."""


def changes(good: Job, bad: Job) -> list[Change]:
    """Returns the differences, the most telling first."""
    weighed = []
    names = dict.fromkeys([*_MEANINGS, *sorted({*_variables(good), *_variables(bad)})])
    for moved in (it for name in names for it in _moves(name, good, bad)):
        kind, mean = _MEANINGS.get(moved.name, (Kind.VARIABLE, _variable))
        weight, meaning = _gone(moved) if moved.is_gone else mean(moved)
        if moved.name in _OF_THE_NETWORK and _has_one_node(bad):
            weight, meaning = weight // 10, f"{meaning}, though a job on one node hardly uses it"
        old, new = (clipped(it, _WIDEST) or None for it in (moved.old, moved.new))
        is_minor = weight <= _MINOR and kind is not Kind.VARIABLE
        meaning = clipped(meaning, 2 * _WIDEST)
        change = Change(kind, str(moved.name), old, new, meaning, moved.hosts, is_minor)
        weighed.append((weight + 5 * bool(moved.on), change))  # An odd host tells more.
    ordered = [change for _, change in sorted(weighed, key=lambda it: -it[0])]
    return [*_with_one_gpudirect(ordered), *_new_warnings(good, bad)]


def unknowns(good: Job, bad: Job) -> list[str]:
    """Returns sentences on what could not be compared."""
    said = []
    for job, other in ((good, bad), (bad, good)):
        said += job.notes
        lacking = [
            str(name)
            for name in _MEANINGS
            if _values(name, other) and not _values(name, job)
            if name in _ALWAYS_LOGGED or not job.whole_hosts
        ]
        if job.processes and not job.whole_hosts:
            said.append(
                f"{job.path} shows no rank's start from beginning to end, so a variable or a "
                "transport that it does not mention may still have been in use."
            )
        if job.processes and lacking:
            said.append(f"Not compared, as {job.path} does not show them: {some_of(lacking, 8)}.")
        if 0 < (seen := len(job.processes.by_rank)) < job.processes.size:
            said.append(f"{job.path} shows only {seen} of the job's {job.processes.size} ranks.")
    return said


def _variables(job: Job) -> list[str]:
    return [it for it in job.facts if it.startswith("NCCL_") and not _OF_ONE_JOB.match(it)]


def _values(name: str, job: Job) -> dict[str, set[str]]:
    """Returns a fact's values on each host where it is known."""
    hosts = dict(job.facts.get(name, {}))
    if name.startswith("NCCL_"):
        hosts = {
            host: {shown(name, _OF_ONE_PROCESS.sub("*", it)) for it in values}
            for host, values in hosts.items()
        }
        hosts = {host: {_UNSET} for host in job.whole_hosts} | hosts
    if name == Fact.PLUGIN:  # Not every version says that it loaded one, and several may be tried.
        hosts |= {it: {"aws-ofi-nccl"} for it in job.facts.get(Fact.OFI, {})}
    if name == Fact.SOCKETS:  # Old versions list them even if they use another network.
        networks = job.facts.get(Fact.NETWORK, {})
        hosts = {it: hosts[it] for it in hosts if "Socket" in networks.get(it, ["Socket"])}
    if name in (Fact.PLUGIN, Fact.TUNER):
        hosts = {host: values - {NONE} or values for host, values in hosts.items()}
    return {host: values for host, values in hosts.items() if values}


def _moves(name: str, good: Job, bad: Job) -> Iterator[_Moved]:
    before, after = _values(name, good), _values(name, bad)
    if not before or (name in _GROWING and not good.whole_hosts):
        return
    usual = set[str]().union(*before.values())
    everywhere = set.intersection(*before.values())
    alike = defaultdict(list)
    for host, values in sorted(after.items()):
        lost_p2p = name == Fact.WITHIN and "P2P" in everywhere - values and host in bad.whole_hosts
        if values - usual or lost_p2p:
            alike[_joined(values)].append(host)
    for value, hosts in alike.items():
        named = tuple(filter(None, hosts))
        is_all = len(hosts) == len(after) or not named
        on = "" if is_all else f" on {some_of(named)}"
        yield _Moved(name, _joined(usual), value, named, on, good, bad)
    hosts, now = bad.processes.hosts, set[str]().union(*after.values())
    is_whole = 0 < bad.processes.size == len(bad.processes.by_rank) and after.keys() >= set(hosts)
    odd = sorted(host for host, values in before.items() if host and values.isdisjoint(now))
    if odd and is_whole and not alike:
        old, on = _joined(set[str]().union(*(before[it] for it in odd))), f" on {some_of(odd)}"
        if name == Fact.NETWORK and now == {"Socket"}:
            yield _Moved(name, old, "Socket", tuple(hosts), "", good, bad)
        else:
            yield _Moved(name, old, _joined(now), (), on, good, bad, is_gone=True)


def _gone(moved: _Moved) -> _Meaning:
    subject = f"the {moved.name}" if moved.name.islower() else moved.name
    old, new = (it or "unset" for it in (moved.old, moved.new))
    weight = 40 if moved.name in (Fact.NETWORK, Fact.NCCL, Fact.WITHIN, *_GPUDIRECT) else 10
    return weight, f"{subject} was {old}{moved.on} in the first job, and is {new} on every host"


def _joined(values: set[str]) -> str:
    return ", ".join(sorted(values - {_UNSET}))


def _has_one_node(job: Job) -> bool:
    nodes = job.facts.get(Fact.NODES)
    return nodes == {"": {"1"}} if nodes else job.processes.is_on_one_node


def _on_hosts(moved: _Moved) -> str:
    """Names the hosts even if all have the new value."""
    everywhere = f" on all {len(moved.hosts)} hosts" if moved.hosts[1:] else ""
    return moved.on or everywhere or "".join(f" on {it}" for it in moved.hosts)


def _network(moved: _Moved) -> _Meaning:
    def title(network: str, job: Job) -> str:
        is_roce = set[str]().union(*_values(Fact.LINK_LAYER, job).values()) == {"RoCE"}
        if _RDMA.match(network):
            return "RoCE" if is_roce else "InfiniBand"
        return "sockets" if network == "Socket" else network

    if _is_renamed(moved):
        return 30, f"another release of the plugin drives the network: {moved.new}, not {moved.old}"
    old = title(moved.old, moved.good)
    if "Socket" in moved.new.split(", "):
        return 100, f"fell back from {old} to sockets{_on_hosts(moved)}{_why_sockets(moved)}"
    if old == (new := title(moved.new, moved.bad)):
        return 45, f"{old} is driven by {moved.new} in place of {moved.old}{moved.on}"
    return 80, f"the network went from {old} to {new}{moved.on}"


def _is_renamed(moved: _Moved) -> bool:
    return _OF_A_RELEASE.sub("", moved.old) == _OF_A_RELEASE.sub("", moved.new)


def _why_sockets(moved: _Moved) -> str:
    def has(name: str, job: Job) -> set[str]:
        values = _values(name, job)
        hosts = (moved.hosts or [""]) if job is moved.bad else values
        return set[str]().union(*(values.get(it, ()) for it in hosts))

    if "socket" in {it.lower() for it in has("NCCL_NET", moved.bad)}:
        return ": NCCL_NET asks for them"
    if not _RDMA.match(moved.old) and has(Fact.PLUGIN, moved.bad) == {NONE}:
        return ": the network plugin was not found"
    if has("NCCL_IB_DISABLE", moved.bad) - has("NCCL_IB_DISABLE", moved.good) - {_UNSET, "0"}:
        return ": NCCL_IB_DISABLE is set"
    reasons = has(Fact.WHY_NO_IB, moved.bad) - has(Fact.WHY_NO_IB, moved.good)
    return f": {max(reasons)}" if reasons else ""


def _gpudirect(moved: _Moved) -> _Meaning:
    if moved.new == "on":
        return 55, f"GPUDirect RDMA came on{moved.on}"
    state = "is off" if moved.new == "off" else "is off for some channels"
    return 85, f"GPUDirect RDMA {state}{_on_hosts(moved)}, so data goes through the host's memory"


def _with_one_gpudirect(ordered: list[Change]) -> Iterator[Change]:
    """Gives a change of GPUDirect once, where several facts show it."""
    alike = defaultdict(list)
    for it in (it for it in ordered if it.name in _GPUDIRECT):
        alike[it.meaning].append(it)
    for it in ordered:
        twins = alike[it.meaning] if it.name in _GPUDIRECT else [it]
        if it is twins[0]:
            yield replace(it, name="GPUDirect RDMA") if twins[1:] else it


def _within(moved: _Moved) -> _Meaning:
    if "shared memory" in moved.new and "P2P" in moved.old:
        return 85, f"GPUs fell back from P2P to shared memory{_on_hosts(moved)}"
    return 55, f"GPUs use {moved.new} in place of {moved.old}{moved.on}"


def _nics(moved: _Moved) -> _Meaning:
    old, new = (set(it.replace(",", "").split()) for it in (moved.old, moved.new))
    if new < old and "," not in moved.old:
        missing = some_of(sorted(old - new))
        return 78, f"only {len(new)} of {len(old)} RDMA devices are used{moved.on}: not {missing}"
    if len(new) == len(old) or "," in moved.old:
        return 15, f"the RDMA devices have other names{moved.on}"
    return 68, f"the number of RDMA devices went from {len(old)} to {len(new)}{moved.on}"


def _interface(use: str, weight: int) -> Callable[[_Moved], _Meaning]:
    def mean(moved: _Moved) -> _Meaning:
        said = f"{use} {moved.new} in place of {moved.old}{moved.on}"
        strays = set(_LEADS_NOWHERE.findall(moved.new)) - set(_LEADS_NOWHERE.findall(moved.old))
        if strays and not _has_one_node(moved.bad):
            return 90, f"{said}, and other nodes cannot reach {some_of(sorted(strays))}"
        return weight, said

    return mean


def _plugin(moved: _Moved) -> _Meaning:
    weight = 75 if moved.name == Fact.PLUGIN else 45
    if moved.new == NONE:
        return weight, f"the {moved.name} {moved.old} was not loaded{moved.on}"
    weight = 45 if _is_renamed(moved) else weight
    instead = "" if moved.old == NONE else f" in place of {moved.old}"
    return weight - 20, f"the {moved.name} {moved.new} was loaded{instead}{moved.on}"


def _path(moved: _Moved) -> _Meaning:
    said = f"the {moved.name} went from {moved.old} to {moved.new}{moved.on}"
    if not {moved.old, moved.new} <= set(_FROM_NEAR_TO_FAR):
        return 40, said
    is_longer = _FROM_NEAR_TO_FAR.index(moved.new) > _FROM_NEAR_TO_FAR.index(moved.old)
    if is_longer and moved.old == "NVL":
        return 82, f"NVLink no longer joins all GPUs{moved.on}: some are linked by {moved.new}"
    return (65, f"{said}, which is a longer way") if is_longer else (35, said)


def _nccl(moved: _Moved) -> _Meaning:
    if "," in moved.new and "," not in moved.old and not moved.on:  # It may hold several programs.
        return 70, f"the log shows several versions of NCCL: {moved.new}, in place of {moved.old}"
    if moved.on:
        return (
            92,
            f"the ranks run different versions of NCCL: {moved.new}{moved.on}, not {moved.old}",
        )
    return 60, f"NCCL went from {moved.old} to {moved.new}"


def _variable(moved: _Moved) -> _Meaning:
    weight = 58 if _CHOOSES_A_PATH.search(moved.name) else 42
    if not moved.old:
        return weight, f"NCCL now reads {moved.name}={moved.new}{moved.on}"
    if not moved.new:  # NCCL logs a variable only once it has a use for it.
        return weight - 22, f"{moved.name}={moved.old} is no longer set, or not read{moved.on}"
    return weight, f"{moved.name} went from {moved.old} to {moved.new}{moved.on}"


def _plainly(weight: int, subject: str = "") -> Callable[[_Moved], _Meaning]:
    return lambda it: (
        weight,
        f"{subject or f'the {it.name}'} went from {it.old} to {it.new}{it.on}",
    )


_MEANINGS: Mapping[str, tuple[Kind, Callable[[_Moved], _Meaning]]] = {
    Fact.NETWORK: (Kind.SETTING, _network),
    Fact.NCCL: (Kind.LIBRARY, _nccl),
    Fact.DRIVER: (Kind.HOST, _plainly(50, "the driver's CUDA version")),
    Fact.CUDA: (Kind.LIBRARY, _plainly(38)),
    **dict.fromkeys(_GPUDIRECT, (Kind.SETTING, _gpudirect)),
    Fact.WITHIN: (Kind.SETTING, _within),
    Fact.NICS: (Kind.HOST, _nics),
    Fact.LINK_LAYER: (Kind.HOST, _plainly(70)),
    Fact.SOCKETS: (Kind.HOST, _interface("data goes over", 52)),
    Fact.BOOTSTRAP: (Kind.HOST, _interface("ranks find each other over", 25)),
    Fact.PLUGIN: (Kind.LIBRARY, _plugin),
    Fact.OFI: (Kind.LIBRARY, _plainly(55, "aws-ofi-nccl")),
    Fact.PROVIDER: (Kind.SETTING, _plainly(88)),
    Fact.TUNER: (Kind.LIBRARY, _plugin),
    Fact.NVLS: (Kind.SETTING, _plainly(56, Fact.NVLS)),
    Fact.GPU_PATH: (Kind.HOST, _path),
    Fact.NIC_PATH: (Kind.HOST, _path),
    Fact.RANKS: (Kind.HOST, _plainly(48, "the number of ranks")),
    Fact.NODES: (Kind.HOST, _plainly(49, "the number of nodes")),
    Fact.BANDWIDTH: (Kind.HOST, _plainly(30, "the bandwidth that NCCL expects of its rings")),
    Fact.CHANNELS: (Kind.SETTING, _plainly(18, "the number of channels")),
    Fact.P2P: (Kind.SETTING, _plainly(16)),
}


def _new_warnings(good: Job, bad: Job) -> Iterator[Change]:
    """Yields the warnings that only the second job has, and that are no failure by themselves."""
    usual = {key_of(it.text) for it in good.errors}
    alike = defaultdict(list)
    for it in bad.errors if good.whole_hosts else ():
        if it.kind in (errors.Kind.WARNED, errors.Kind.PORT_DOWN, errors.Kind.FAULT):
            alike[key_of(it.text)].append(it)
    for first, *rest in [its for key, its in alike.items() if key not in usual][:_MOST_WARNINGS]:
        hosts = tuple(sorted({it.host for it in (first, *rest)}))
        text = clipped(first.text.removeprefix("NCCL WARN "), _WIDEST)
        meaning = f"NCCL now warns on {some_of(hosts)}: {text}"
        yield Change(Kind.SETTING, "warning", None, text, meaning, hosts)
