"""Shares out hosts among the launches of this process, in the order in which they ask."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from stackbisect.executors.ssh.hosts import SshHost
from stackbisect.system.process import raise_if_cancelled


class HostPool:
    """A host serves one launch at a time, or as many as its slots have room for."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._taken = Counter[str]()
        self._waiting: dict[object, set[str]] = {}

    @contextmanager
    def holding(
        self, hosts: Sequence[SshHost], count: int, slots: int | None
    ) -> Iterator[list[SshHost]]:
        """Waits for `slots` on each of `count` hosts, or with None for all their slots.

        It takes those that are least busy, and of them the first.
        """
        ticket = object()
        with self._changed:
            self._waiting[ticket] = {it.name for it in hosts}
            try:
                while len(free := self._free(hosts, slots, ticket)) < count:
                    self._changed.wait(0.2)
                    raise_if_cancelled()
            finally:
                del self._waiting[ticket]
                self._changed.notify_all()
            chosen = sorted(free, key=lambda it: self._taken[it.name])[:count]
            share = Counter({it.name: _share(it, slots) for it in chosen})
            self._taken += share
        try:
            yield sorted(chosen, key=hosts.index)
        finally:
            with self._changed:
                self._taken -= share
                self._changed.notify_all()

    def _free(self, hosts: Sequence[SshHost], slots: int | None, ticket: object) -> list[SshHost]:
        """Returns the hosts that have room, and that no earlier launch is waiting for."""
        wanted: set[str] = set()
        for other, names in self._waiting.items():
            if other is ticket:
                break
            wanted |= names
        return [
            it
            for it in hosts
            if it.name not in wanted and self._taken[it.name] + _share(it, slots) <= (it.slots or 1)
        ]


def _share(host: SshHost, slots: int | None) -> int:
    return min(slots or host.slots or 1, host.slots or 1)
