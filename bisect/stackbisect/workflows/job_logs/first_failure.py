"""Names the first rank of a failed job to go wrong, or says why the log cannot tell.

A rank's own error comes before the timeouts and lost connections of the others, wherever it stands
in the log. Without one, the watchdogs' lines may show who never came, and then the peer that the
others lost.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import lru_cache

from stackbisect.failures.output import failure_key
from stackbisect.journal.events.job_logs import FirstFailure, Quote
from stackbisect.model.wording import some_of
from stackbisect.suite.hangs.parting import SILENT, find_parting, ranks_on_hosts
from stackbisect.suite.hangs.watchdog import Watchdogs
from stackbisect.system.text import clipped
from stackbisect.workflows.job_logs.errors import ENDINGS, Error, Kind
from stackbisect.workflows.job_logs.job import Job
from stackbisect.workflows.job_logs.nccl_info import Fact

_VICTIMS = (Kind.LOST_PEER, Kind.VICTIM, Kind.TIMED_OUT)
_PROVE_A_FAILURE = (Kind.UNCAUGHT, Kind.VICTIM, Kind.TIMED_OUT, Kind.STATUS, *ENDINGS)
_MAY_BE_HARMLESS = (Kind.RAISED, Kind.FAULT, Kind.PORT_DOWN, Kind.LOST_PEER)
_LINES_TO_THE_END = 200  # An error that is further from the job's end was survived.
_IPV6 = re.compile(r"(?<![\w:])(?:[0-9a-f]{0,4}:){3,7}[0-9a-f.]+(?:%\w+)?")
_GIST = re.compile(r"^(?:[^\s\[(]* ?){1,6}")  # What follows may be another rank's text.
_HUNG_UP = re.compile(r"Connection (?:closed|reset)")
# Hosts that chose different networks misread each other, and any of them may hang up.
_MISREAD = re.compile(r"wrong type \d+ != \d+|Message truncated : received")
_QUOTED, _WIDEST = 6, 300
# Two hosts' times that are closer may be so by skew, and those further apart by their time zones.
_SKEW, _ZONE = timedelta(seconds=10), timedelta(minutes=25)


@lru_cache(maxsize=4096)
def key_of(text: str) -> str:
    """Returns the part of an error that is the same on any rank."""
    return failure_key(_IPV6.sub("", text))


def first_failure(job: Job, healthy: Job | None = None) -> FirstFailure | None:
    """Returns what went wrong first, or None if the log shows no failure.

    What a `healthy` job printed too is not the failure. Of several starts, the last one counts in
    which somebody can be named, or else the last that failed.
    """
    usual = {key_of(it.text) for it in healthy.errors} if healthy else set()
    failures = []
    for number, (processes, errors) in enumerate(job.starts, 1):
        if found := _of_one_start(replace(job, processes=processes, errors=errors), usual):
            which = f"in start {number} of {len(job.starts)}, " * (len(job.starts) > 1)
            failures.append(replace(found, summary=which + found.summary))
    return max(reversed(failures), key=lambda it: it.names_someone, default=None)


def _of_one_start(job: Job, usual: set[str]) -> FirstFailure | None:
    errors = [
        it
        for it in job.errors
        if not (it.kind in _MAY_BE_HARMLESS and (_outlived(it) or key_of(it.text) in usual))
    ]
    signs = [it for it in errors if _proves_a_failure(job, it)]
    if not signs:
        return None
    return (
        _by_own_error(job, _own_errors(job, errors, signs[0]))
        or _by_watchdogs(job, errors)
        or _by_exit(job, errors)
        or _by_lost_peer(job, errors)
        or _untold(job, signs)
    )


def _outlived(error: Error) -> bool:
    initialised = error.process.last_initialised if error.process else None
    return initialised is not None and initialised > error.order


def _proves_a_failure(job: Job, error: Error) -> bool:
    if error.kind is Kind.FAULT and error.process and error.process.last_initialised is None:
        return True
    if error.kind is Kind.RAISED:
        return job.lengths[error.file] - error.line <= 2
    return error.kind in _PROVE_A_FAILURE or "Got completion" in error.text


def _who(error: Error) -> object:
    return error.rank if error.rank is not None else error.process or error.host or None


def _own_errors(job: Job, errors: Sequence[Error], first_sign: Error) -> list[Error]:
    """Returns the errors that follow from no other."""
    victims: dict[object, int] = {}
    waited: dict[object, int] = {}
    for it in errors:
        if it.kind in _VICTIMS and (it.rank is not None or it.process):
            victims.setdefault(_who(it), it.order)
            waited[_who(it)] = it.order if it.kind is Kind.TIMED_OUT else waited.get(_who(it), -1)
    has_lost_packets = any("Got completion" in it.text for it in errors)
    own, ending, over = [], set(), set()
    stopped: dict[int, Error] = {}
    for it in errors:
        is_late = it.file in over and it.kind is not Kind.UNCAUGHT
        is_late |= it.file in stopped and _is_before_in_the_file(stopped[it.file], it)
        if it.kind is Kind.STOPPED:
            stopped.setdefault(it.file, it)
        end = first_sign.line if it.file == first_sign.file else job.lengths[it.file]
        is_near = end - it.line <= _LINES_TO_THE_END
        if it.kind is Kind.RAISED:
            is_own = is_near and waited.get(_who(it), -1) < it.order
        elif it.kind is Kind.FAULT:  # NCCL lives through some, such as a failed registration.
            is_own = is_near or _who(it) == _who(first_sign) or _proves_a_failure(job, it)
        elif it.kind is Kind.KILLED:  # torchrun and mpirun report only the first; srun, all.
            is_own = it.file not in ending or not it.text.startswith("task")
        else:
            is_own = it.kind is Kind.UNCAUGHT
            is_own |= it.kind is Kind.PORT_DOWN and has_lost_packets
        if is_own and not is_late and victims.get(_who(it), it.order) >= it.order:
            own.append(it)
        over |= {it.file} if it.kind in (Kind.TIMED_OUT, Kind.STOPPED) else set()
        ending |= {it.file} if it.kind in ENDINGS else set()
    # What is sure to have ended a process outweighs what may have been caught.
    sure = [it for it in own if it.kind is not Kind.RAISED]
    doomed = {_who(it) for it in sure}
    return [it for it in own if not sure or it.kind is not Kind.RAISED or _who(it) in doomed]


def _by_own_error(job: Job, own: Sequence[Error]) -> FirstFailure | None:
    if not own:
        return None
    # Several lines may tell of one failure, some of them knowing less of whose it is.
    exact = [it for it in own if it.rank is not None or it.process]
    hosts = {it.host for it in exact}
    elsewhere = [it for it in own if it.host and it.host not in hosts and "" not in hosts]
    firsts: dict[object, Error] = {}
    for it in [*exact, *elsewhere] or own:
        firsts.setdefault(_who(it), it)
    each = sorted(firsts.values(), key=lambda it: it.order)
    if len(each) == 1:
        return _blame(job, _with_rank(job, each[0]), own)
    ranks = [it.rank for it in each if it.rank is not None]
    places = {it.host for it in each}
    are_alike = len({_GIST.findall(key_of(it.text))[0] for it in each}) == 1
    if are_alike:
        said = clipped(each[0].text, _WIDEST)
        if len(places) == 1 and each[0].host and len(job.processes.hosts) > 1:
            who = (
                ranks_on_hosts(ranks, dict.fromkeys(ranks, each[0].host)) if ranks else each[0].host
            )
            summary = f"{who} failed first, all alike: {said}"
            return FirstFailure(summary, tuple(sorted(ranks)), each[0].host, _quotes(job, each))
        if 2 * len(each) > (job.processes.size or len(job.processes)):
            summary = f"{len(each)} ranks failed alike, so no one rank is to blame: {said}"
            return FirstFailure(summary, quotes=_quotes(job, each))
    earliest = min(each, key=lambda it: it.time.timestamp() if it.time else 0)
    for first in (each[0], earliest):
        others = [it for it in each if it is not first]
        if all(_precedes(first, it) for it in others):
            too = f", and {some_of([_name(it) for it in others])} too" * are_alike
            return _blame(job, first, own, too)
    names = some_of([_name(it) for it in each])
    summary = f"{names} each had an error of their own, and the log does not show which came first"
    return FirstFailure(summary, quotes=_quotes(job, each))


def _precedes(one: Error, other: Error) -> bool:
    """Returns whether an error is known to be the earlier. Logs that were joined end to end, or
    that are in separate files, have no order but that of their times."""
    if other.kind is Kind.KILLED and other.pid:  # torchrun tells of it only once all have ended.
        return False
    if one.time and other.time and one.time != other.time:
        is_one_clock = bool(one.host) and one.host == other.host
        if other.time < one.time or is_one_clock or _SKEW < other.time - one.time < _ZONE:
            return one.time < other.time
    return _is_before_in_the_file(one, other)


def _is_before_in_the_file(one: Error, other: Error) -> bool:
    are_interleaved = not other.process or other.process.first_seen <= one.order
    return one.file == other.file and one.order < other.order and are_interleaved


def _with_rank(job: Job, error: Error) -> Error:
    """Gives a traceback that names no rank to the only one that the launcher says has failed."""
    if error.rank is not None or error.pid or error.process or error.is_repeated:
        return error
    exits = [it for it in _exits(job.errors) if error.host in ("", it.host)]
    victims = {it.rank for it in job.errors if it.kind in (Kind.VICTIM, Kind.TIMED_OUT)}
    if len(exits) != 1 or not victims.isdisjoint({None, exits[0].rank}):
        return error
    return replace(error, rank=exits[0].rank, host=exits[0].host, process=exits[0].process)


def _exits(errors: Iterable[Error]) -> list[Error]:
    known = (it for it in errors if it.kind is Kind.EXITED and (it.rank is not None or it.process))
    return list({_who(it): it for it in known}.values())


def _name(error: Error) -> str:
    if error.rank is not None:
        return ranks_on_hosts([error.rank], {error.rank: error.host})
    if pid := error.process.pid if error.process else error.pid:
        return f"process {pid}" + (f" on {error.host}" if error.host else "")
    return f"a rank on {error.host}" if error.host else "a rank that the log does not name"


def _blame(job: Job, error: Error, more: Sequence[Error] = (), too: str = "") -> FirstFailure:
    summary = f"{_name(error)} failed first{too}: {clipped(error.text, _WIDEST)}"
    ranks = () if error.rank is None else (error.rank,)
    rest = [it for it in more if it.order != error.order]
    victims = [it for it in job.errors if it.kind in _VICTIMS and it.order > error.order]
    return FirstFailure(
        summary, ranks, error.host or None, _quotes(job, [error, *rest, *victims[:1]])
    )


def _by_watchdogs(job: Job, errors: Sequence[Error]) -> FirstFailure | None:
    lines = [it for it in errors if it.kind in (Kind.TIMED_OUT, Kind.STATUS)]
    watchdogs = Watchdogs()
    for it in lines:
        watchdogs.read(it.text, it.rank)
    blocked = watchdogs.blocked | {
        it.rank for it in errors if it.kind in _VICTIMS and it.rank is not None
    }
    parting = find_parting(watchdogs.positions(job.processes.size), blocked=blocked)
    if not parting:
        return None
    hosts = {rank: it.host for rank, it in job.processes.by_rank.items()}
    hosts |= {it.rank: it.host for it in errors if it.rank is not None and it.host}
    places = {hosts.get(rank) for rank in parting.ranks}
    quoted = sorted(lines, key=lambda it: it.rank not in parting.ranks)
    failure = FirstFailure(parting.describe(hosts), quotes=_quotes(job, quoted))
    if parting.kind == SILENT:
        # A rank may also be silent because its lines are missing, or it was ended before its time.
        has_end = any(it.kind in ENDINGS and it.order > lines[0].order for it in errors)
        is_few = len(parting.ranks) <= len(parting.waits[0].waiting)
        heard = {it.host for it in lines}
        is_alone = len(parting.ranks) == 1 or not places <= heard
        if not (has_end and is_few and is_alone and len(places) == 1 and None not in places):
            doubt = "but the log may lack lines, so it cannot tell who is to blame"
            return replace(failure, summary=f"{failure.summary}; {doubt}")
    host = places.pop() if len(places) == 1 else None
    return replace(failure, ranks=tuple(parting.ranks), host=host)


def _by_exit(job: Job, errors: Sequence[Error]) -> FirstFailure | None:
    """Blames the one rank that exited with no word of having lost or awaited another."""
    victims = {
        _who(it) if it.rank is not None or it.process else None
        for it in errors
        if it.kind in _VICTIMS
    }
    quiet = [it for it in _exits(errors) if _who(it) not in victims]
    is_stopped = any(
        it.kind is Kind.STOPPED and it.order < q.order for q in quiet[:1] for it in errors
    )
    # Its error may be on a node whose log is missing, or only in a stream that was not kept.
    is_whole = bool(job.processes.size) and len(job.processes.by_rank) == job.processes.size
    if len(quiet) != 1 or None in victims or is_stopped or not is_whole:
        return None
    return _blame(job, quiet[0])


def _by_lost_peer(job: Job, errors: Sequence[Error]) -> FirstFailure | None:
    """Blames the host that the others lost, if it lost none itself or is the only one in common."""
    named = {it: host for host, its in job.facts.get(Fact.ADDRESS, {}).items() for it in its}
    hosts = set(job.processes.hosts)
    cutoff = next((it.order for it in errors if it.kind in (Kind.TIMED_OUT, Kind.STOPPED)), None)
    complaints = [
        it for it in errors if it.peer and it.host and (cutoff is None or it.order < cutoff)
    ]
    peers = [
        named.get(it.peer) or (it.peer.partition(".")[0] if it.peer[0].isalpha() else it.peer)
        for it in complaints
    ]
    pairs = {(it.host, peer) for it, peer in zip(complaints, peers, strict=True) if it.host != peer}
    if not pairs or any(_MISREAD.search(it.text) for it in errors):
        return None
    complaining = {it.host for it in errors if it.kind in _VICTIMS}
    quiet = {peer for _, peer in pairs} - complaining
    common = set.intersection(*map(set, pairs))
    suspects, quotes = (
        sorted(quiet | common if len(common) == 1 else quiet or common),
        _quotes(job, complaints),
    )
    # A peer that does not answer may be sound, and the fault that of the one host that asks.
    is_sure = len(pairs) > 1 or any(_HUNG_UP.search(it.text) for it in complaints)
    if len(suspects) == 1 and suspects[0] in hosts and is_sure:
        summary = f"the other ranks lost {suspects[0]}, and the log shows no error of its own there"
        return FirstFailure(summary, (), suspects[0], quotes)
    if quiet and quiet.isdisjoint(hosts):
        summary = f"ranks lost {some_of(suspects)}, of which the log shows nothing: look there"
    else:
        involved = sorted({host for pair in pairs for host in pair})
        summary = f"connections failed between {some_of(involved)}, and the log cannot tell why"
    return FirstFailure(summary, quotes=quotes)


def _untold(job: Job, signs: Sequence[Error]) -> FirstFailure:
    if signs[0].kind is Kind.STOPPED:
        summary = f"no rank failed by itself: the job was {signs[0].text}"
    elif any(it.kind in _VICTIMS for it in signs):
        summary = "the log cannot tell which rank failed first: it shows only the victims"
    else:
        summary = "the job failed, and the log cannot tell which rank did so first"
    return FirstFailure(summary, quotes=_quotes(job, signs))


def _quotes(job: Job, errors: Sequence[Error]) -> tuple[Quote, ...]:
    return tuple(
        Quote(str(job.files[it.file]), it.line, it.rank, it.host or None, clipped(it.text, _WIDEST))
        for it in errors[:_QUOTED]
    )
