"""Lends the hosts of `--ssh`, as a `Cluster`."""

import json
import os
import re
import resource
import shlex
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from stackbisect.executors.base import ExecutorOptions
from stackbisect.executors.remote.cluster import (
    OWN_DIRECTORY,
    Channel,
    Job,
    JobRequest,
    NodeLostError,
)
from stackbisect.executors.ssh.connection import CONNECTS_AT_ONCE, OPTIONS, Connection, Connections
from stackbisect.executors.ssh.hosts import SshHost, read_hosts
from stackbisect.executors.ssh.pool import HostPool
from stackbisect.model.errors import InfraError, UsageError
from stackbisect.model.progress import Progress
from stackbisect.model.wording import count, some_of
from stackbisect.storage.cache.files import cache_directory, content_key, write_atomically

DIRECTORY = "STACKBISECT_SSH_DIRECTORY"
_JOB = "STACKBISECT_SSH_JOB"  # Marks a job's processes, which are the only ones that it ends.
_LEAST_SECONDS_OUT, _TIMES_AS_LONG_OUT = 5, 20  # So that dead hosts take little of a run's time.
_FILES_EACH = 8
_END_JOB = """
signal() {{
    marked=$(grep -ls {mark} /proc/[0-9]*/environ | cut -d/ -f3)
    [ -n "$marked" ] || exit 0
    kill -$1 $marked 2>/dev/null
}}
signal TERM
for wait in 0.1 0.2 0.5 1 1 1 1 1 1 1; do sleep $wait; signal 0; done
signal KILL
"""


@dataclass(frozen=True)
class SshMachine:
    connection: Connection
    job: str

    @property
    def name(self) -> str:
        return self.connection.host.name

    @property
    def address(self) -> str | None:
        return self.connection.address

    @property
    def directory(self) -> str | None:
        # Never the user's directory itself, since what grows old in ours is deleted.
        parent = os.environ.get(DIRECTORY)
        return f"{re.sub('^~(?=/|$)', '.', parent)}/{OWN_DIRECTORY}" if parent else None

    def shell(self, script: str) -> AbstractContextManager[Channel]:
        return self.connection.shell(script, {_JOB: self.job})


@dataclass(frozen=True)
class SshJob:
    name: str
    machines: Sequence[SshMachine]

    def why_lost(self) -> str:
        return ""


class SshCluster:
    """The hosts that the user names. One that cannot be reached is named and left out."""

    assigns_gpus = runs_images = False

    def __init__(self, hosts: Sequence[SshHost], progress: Progress) -> None:
        self._hosts, self._progress = hosts, progress
        self._pool, self._connections = HostPool(), Connections()
        self._ways = {it.name: Connection(it, self._connections) for it in hosts}
        self._unreachable: dict[str, tuple[float, NodeLostError]] = {}
        self._faults = Counter[str]()
        self._reached: set[str] = set()
        self._listing = threading.Lock()
        _allow_open_files(len(hosts) * _FILES_EACH)

    @classmethod
    def from_options(cls, options: ExecutorOptions, progress: Progress) -> Self:
        hosts = read_hosts(options.hosts or "")
        if options.nodes > len(hosts):
            raise UsageError(
                f"--nodes {options.nodes} is more than the {count(len(hosts), 'host')} of --ssh.",
                "Name more hosts.",
            )
        if not options.dry_run and not shutil.which("ssh"):
            raise UsageError("There is no ssh on PATH.", "Install the OpenSSH client.")
        return cls(hosts, progress)

    @property
    def jobs_at_once(self) -> int:
        return sum(it.slots or 1 for it in self._hosts)

    def gpus_on(self, name: str) -> int | None:
        return None

    def node_names(self) -> Sequence[str]:
        with self._listing:
            now = time.monotonic()
            due = {name for name, (until, _) in [*self._unreachable.items()] if until <= now}
            known = {*self._reached, *self._unreachable} - due
            self._reach([it for it in self._hosts if it.name not in known])
        if not (names := [it.name for it in self._hosts if it.name not in self._unreachable]):
            raise self._too_few(self._hosts, 1)
        return names

    @contextmanager
    def job(self, request: JobRequest) -> Iterator[Job]:
        name = content_key(request.run, request.key)
        record = _records_of(request.run) / name
        slots = None if request.alone else max(request.gpus_each, 1)
        suitable, tried = self._suitable(request), set[str]()
        earlier = [it for name in _hosts_in(record) for it in suitable if it.name == name]
        while True:
            hosts = self._preferred([it for it in suitable if it.name not in tried], request)
            if len(earlier) == request.nodes and tried.isdisjoint(it.name for it in earlier):
                hosts = earlier
            if len(hosts) < request.nodes:
                raise self._too_few(suitable, request.nodes)
            with self._pool.holding(hosts, request.nodes, slots) as held:
                if failed := self._reach([it for it in held if not self._ways[it.name].is_open]):
                    tried.update(failed)
                    continue
                record.parent.mkdir(exist_ok=True)
                self._end(name, [it for it in earlier if held != earlier and it.name not in tried])
                write_atomically(record, json.dumps([it.name for it in held]))
                try:
                    yield SshJob(name, [SshMachine(self._ways[it.name], name) for it in held])
                except NodeLostError as error:
                    self._faults.update(error.nodes)
                    raise
                finally:
                    self._end(name, held)
                    record.unlink(missing_ok=True)
                return

    def describe(self, request: JobRequest) -> str:
        hosts = self._suitable(request)
        lines = [f"# Each trial runs on {request.nodes} of these, through a shell on each."]
        return "\n".join(
            [*lines, *(shlex.join(["ssh", *OPTIONS, *it.destination]) for it in hosts)]
        )

    def cancel(self, run: str) -> None:
        records = _records_of(run)
        for record in records.glob("[!.]*"):
            self._end(record.name, [it for it in self._hosts if it.name in _hosts_in(record)])
        shutil.rmtree(records, ignore_errors=True)

    def close(self) -> None:
        """Closes the connections, as happens anyway when this process ends."""
        self._connections.close()

    def _suitable(self, request: JobRequest) -> list[SshHost]:
        named = [self._ways[it].host for it in request.among if it in self._ways]
        hosts = [
            it for it in (named if request.among else self._hosts) if it.name not in request.avoid
        ]
        suitable = [it for it in hosts if it.slots is None or it.slots >= request.gpus_each]
        if len(suitable) < request.nodes:
            raise InfraError(
                f"A run needs {count(request.nodes, 'host')} with "
                f"{count(request.gpus_each, 'slot')}, and --ssh gives {len(suitable)}.",
                "Name more hosts, give them more slots, or use fewer ranks.",
            )
        return suitable

    def _preferred(self, hosts: Sequence[SshHost], request: JobRequest) -> list[SshHost]:
        """Returns the hosts that have failed least, or more of them if those are too few."""
        now = time.monotonic()

        def trouble(host: SshHost) -> tuple[bool, int]:
            until, _ = self._unreachable.get(host.name, (now, None))
            return until > now, self._faults[host.name]

        if len(hosts) <= request.nodes:
            return list(hosts)
        worst = sorted(map(trouble, hosts))[request.nodes - 1]
        return [it for it in hosts if trouble(it) <= worst]

    def _reach(self, hosts: Sequence[SshHost]) -> list[str]:
        """Logs in to hosts, and returns the names of those on which that failed."""

        def log_in(host: SshHost) -> None:
            started = time.monotonic()
            try:
                with self._ways[host.name].shell(":", {}) as channel:
                    channel.wait(60)
            except NodeLostError as error:
                if host.name not in self._unreachable:
                    self._progress.say(f"warning: {error.cause} It is left out.")
                seconds = _LEAST_SECONDS_OUT + _TIMES_AS_LONG_OUT * (time.monotonic() - started)
                self._unreachable[host.name] = started + seconds, error
            else:
                self._unreachable.pop(host.name, None)
                self._reached.add(host.name)

        try:
            _on_each(hosts, log_in)
        except KeyboardInterrupt:
            for host in hosts:
                self._ways[host.name].stop_connecting()
            raise
        return [it.name for it in hosts if it.name in self._unreachable]

    def _end(self, job: str, hosts: Sequence[SshHost]) -> None:
        """Ends what is left of a job's processes. On a lost host, they end by themselves."""
        script = _END_JOB.format(mark=f"{_JOB}={job}")

        def end(host: SshHost) -> None:
            with suppress(NodeLostError), self._ways[host.name].shell(script, {}) as channel:
                channel.wait(30)

        _on_each(hosts, end)

    def _too_few(self, hosts: Sequence[SshHost], needed: int) -> InfraError:
        names = [it.name for it in hosts if it.name in self._unreachable]
        _, first = self._unreachable[names[0]]
        cause = first.cause
        if names[1:]:
            cause += f" Nor can {some_of(names[1:])}."
        if len(hosts) > 1:
            cause += f" That leaves {len(hosts) - len(names)} of the {needed} that a run needs."
        if self._reached.isdisjoint(names):  # They never worked, so trying again is of no use.
            return InfraError(cause, first.remedy)
        return NodeLostError(cause, first.remedy, names)


def _on_each(hosts: Sequence[SshHost], work: Callable[[SshHost], None]) -> None:
    pool = ThreadPoolExecutor(CONNECTS_AT_ONCE)
    try:
        list(pool.map(work, hosts))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _records_of(run: str) -> Path:
    """Returns the directory that lists the hosts of each job that runs, for a resumed run."""
    return cache_directory("ssh-jobs") / content_key(run)


def _hosts_in(record: Path) -> list[str]:
    try:
        return list(json.loads(record.read_bytes()))
    except (OSError, ValueError):
        return []


def _allow_open_files(more: int) -> None:
    """Raises the usual limit of 1,024 open files, if a shell on every host would pass it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < 2 * more:
        wanted = soft + more
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard)
        )
