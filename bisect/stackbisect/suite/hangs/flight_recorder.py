"""Gets each rank's last collectives out of torch's flight recorder.

A rank that waits in C++ runs no signal handler, but it has released the interpreter's lock. So a
thread of the rank reads the recorder when the wrapper asks, and reports it as an event.
"""

from __future__ import annotations

import _thread
import io
import json
import operator
import os
import pickle
import re
import sys
import time
import traceback
from contextlib import suppress
from functools import reduce
from typing import Any, Iterator, Mapping, NoReturn, Sequence

from ..events import Rank, Reporter
from .parting import WORLD, Call, Group, Position

EVENT = "collectives"
_NEW_NAME, _OLD_NAME = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
_ENTRIES = "2000"
# NCCL has a recorder of its own. Its first dumps were pickles.
_DUMPS = (("_dump_fr_trace_json",), ("_dump_nccl_trace_json", "_dump_nccl_trace"))
# In the others, such as gather and all_to_all, ranks may rightly give tensors of different sizes.
_OF_ONE_SIZE = re.compile(r"all_?reduce|broadcast|reduce|_?(all_?gather|reduce_scatter)_base")
_BETWEEN_PEERS = re.compile(r"send|recv|p2p|pipelining|monitored_barrier")
_MOST_PENDING = 16
_SECONDS_FOR_THE_STACK, _SECONDS_TO_MOVE = 0.2, 0.5
_USUAL_AFTER, _LEEWAY = 3, 1.5


class Recorder:
    """Links a wrapper to its rank's flight recorder. It is made before the rank is forked."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._asked, self._asking = os.pipe()

    def start(self, plan: Mapping[str, Any]) -> None:
        """In the rank: turns the recorder on, unless the user chose or the launch is timed."""
        is_timed = any("speed" in function for function, _ in plan.get("jobs", ()))
        if not (is_timed or _NEW_NAME in os.environ or _OLD_NAME in os.environ):
            os.environ[_NEW_NAME] = _ENTRIES
            if plan["device"] == "gpu":
                os.environ[_OLD_NAME] = _ENTRIES
        # `threading` does not list such a thread, so a program that joins all of its own can end.
        _thread.start_new_thread(self._answer, ())

    def ask(self) -> None:
        """In the wrapper: has the rank report its collectives."""
        os.write(self._asking, b"?")

    def report_failed_wait(self, error: BaseException) -> None:
        """In a rank whose wait raised. Gloo has by then marked its collective as ended.

        It records no send or receive, so only the traceback tells whether it was a collective.
        """
        code = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)][-1]
        place = f"{code.co_filename.rpartition('/torch/')[2]} {code.co_name}"
        in_collective = "/torch/" in code.co_filename and not _BETWEEN_PEERS.search(place)
        self._reporter.report(EVENT, groups=summarise(_entries(), _members(), in_collective))

    def _answer(self) -> None:
        with suppress(OSError):  # The program may close what it did not open.
            os.read(self._asked, 1)
            time.sleep(_SECONDS_FOR_THE_STACK)
            entries, asked = _entries(), time.time()
            before = summarise(entries, _members(), last_failed=False)
            time.sleep(_SECONDS_TO_MOVE if before else 0)
            after = summarise(_entries(), _members(), last_failed=False)
            self._reporter.report(
                EVENT,
                groups=[{**it, "moves": it not in before} for it in after],
                has_recorder=is_complete(entries),
                is_usual_pause=is_usual_pause(entries, asked),
            )


def is_complete(entries: Sequence[Mapping[str, Any]]) -> bool:
    """Returns whether having no entry for a group means that this rank has made no call in it.

    That is not so if the recorder is off, or has written over its oldest entries.
    """
    is_on = os.environ.get(_NEW_NAME, os.environ.get(_OLD_NAME)) != "0"
    numbers = {it.get("record_id", 0) for it in entries}
    return is_on and max(numbers, default=-1) < len(numbers)


def is_usual_pause(entries: Sequence[Mapping[str, Any]], now: float) -> bool:
    """Returns whether the rank has several times gone about as long without a new collective."""
    times = sorted(it["time_created_ns"] / 1e9 for it in entries if "time_created_ns" in it)
    pauses = sorted(map(operator.sub, times[1:], times))
    return len(pauses) >= _USUAL_AFTER and now - times[-1] <= _LEEWAY * pauses[-_USUAL_AFTER]


def _entries() -> list[dict[str, Any]]:
    c10d = sys.modules.get("torch._C._distributed_c10d")
    entries = []
    for names in _DUMPS:
        for name in [it for it in names if hasattr(c10d, it)][:1]:
            with suppress(Exception):  # These are private, and the stacks remain to go by.
                entries += read_dump(getattr(c10d, name)())
    return entries


def _members() -> dict[str, list[int]]:
    """Returns each group's ranks, by its name. In Gloo's dump they are wrong."""
    with suppress(Exception):
        world = sys.modules["torch.distributed.distributed_c10d"]._world
        return {name: sorted(world.pg_group_ranks[it]) for it, name in world.pg_names.items()}
    return {}


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"a dump holds plain data, and not {module}.{name}")


def read_dump(dump: bytes) -> list[dict[str, Any]]:
    """Returns a dump's entries, if they are of a torch that counts collectives apart from sends."""
    whole = json.loads(dump) if dump.startswith(b"{") else _PlainData(io.BytesIO(dump)).load()
    entries = whole.get("entries", ()) if isinstance(whole, dict) else ()
    return [it for it in entries if "collective_seq_id" in it and "process_group" in it]


def summarise(
    entries: Sequence[Mapping[str, Any]], members: Mapping[str, list[int]], last_failed: bool
) -> list[dict[str, Any]]:
    """Returns, for each group, the number of the last collective and those that have not ended."""
    groups: dict[tuple[str, str], dict[str, Any]] = {}
    for entry in entries:
        name, description = entry["process_group"]
        backend, _, called = entry["profiling_name"].partition(":")
        title = WORLD if description == "default_pg" else f"group {name[:12]}"
        if description not in ("default_pg", "undefined", ""):
            title += f" {description}"
        fresh = {"name": title, "members": members.get(name, []), "last": 0, "pending": {}}
        group = groups.setdefault((name, backend), {**fresh, "backend": backend})
        # NCCL also retires what has timed out, and Gloo has no state but `scheduled`.
        has_ended = entry["state"] == "completed" or (backend == "gloo" and entry["retired"])
        has_ended = has_ended and not (last_failed and entry is entries[-1])
        group["awaits_peer"] = bool(entry.get("is_p2p")) and not has_ended
        if entry.get("is_p2p"):
            continue
        number = entry["collective_seq_id"]
        # A lower number is of a new group with the old name. NCCL ends its collectives in order.
        if number < group["last"] or (has_ended and backend != "gloo"):
            group["pending"].clear()
        group["last"] = number
        if not has_ended and len(group["pending"]) < _MOST_PENDING:
            group["pending"].setdefault(number, _call(called, entry))
    return list(groups.values())


def _call(name: str, entry: Mapping[str, Any]) -> list[str]:
    sizes, types = entry.get("input_sizes", []), entry.get("input_dtypes", [])
    if len(sizes) != 1 or not types:
        return [name]
    shape = f"{types[0].lower()}{list(sizes[0])}"
    size = f"{reduce(operator.mul, sizes[0], 1)} {types[0]}"
    is_even = _OF_ONE_SIZE.fullmatch(name) or entry["profiling_name"] == "gloo:all_gather"
    return [name, size if is_even else "", shape]


def groups_of(rank: Rank) -> Sequence[Mapping[str, Any]]:
    groups: Sequence[Mapping[str, Any]] = rank.latest.get(EVENT, {}).get("groups", ())
    return groups


def positions(ranks: Sequence[Rank], size: int) -> Iterator[Position]:
    """Yields where each rank stands in each group, but for groups whose collectives go on."""
    reported = [(rank.number, it) for rank in ranks for it in groups_of(rank)]
    known = {(it["name"], tuple(it["members"])) for _, it in reported if it["members"]}

    def group_of(rank: int, it: Mapping[str, Any]) -> Group:
        # A rank that has destroyed its groups no longer knows their members.
        others = (members for name, members in known if name == it["name"] and rank in members)
        members = range(size) if it["name"] == WORLD else it["members"] or next(others, ())
        return Group(it["name"], tuple(members), it["backend"])

    moving = {group_of(rank, it) for rank, it in reported if it.get("moves")}
    for rank, it in reported:
        group = group_of(rank, it)
        if group not in moving:
            pending = {int(number): Call(*call) for number, call in it["pending"].items()}
            yield Position(rank, group, it["last"], pending)
