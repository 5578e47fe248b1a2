"""Runs one task on the nodes of a job, and makes one result of what their agents saw."""

import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, TypeVar

from stackbisect.executors.remote.agent.spec import Spec
from stackbisect.executors.remote.cluster import Job, Machine, NodeLostError
from stackbisect.executors.remote.connection import Connection
from stackbisect.executors.remote.staging import Staged
from stackbisect.failures.exit_status import UNTESTABLE
from stackbisect.model.progress import Progress
from stackbisect.suite.launch.blame import lost_a_peer
from stackbisect.system.disks import ran_out_of_room
from stackbisect.system.process import Completed, LineHandler, Output, cancel_all, pause

Item = TypeVar("Item")
Result = TypeVar("Result")
_POLL_SECONDS = 0.01
_SECONDS_FOR_THE_CAUSE = 0.5  # The node that is at fault may not be the first to say so.
_FETCHES = 3


class OutOfTurnError(Exception):
    """A task would wait for GPUs with its nodes out of order, and so might block another run."""


@dataclass(frozen=True)
class Part:
    """One node's part in a task. `python` runs its agent. With no `spec`, it has begun already."""

    machine: Machine
    staged: Staged
    python: str
    spec: Spec | None = None


@dataclass(frozen=True)
class TaskResult:
    """How a task `completed`, and the watched files that it `opened`.

    `gpus` has for each node the places, among those offered, of the GPUs that it leased. `silence`
    is the longest that the nodes did not hear each other, in seconds.
    """

    completed: Completed
    opened: tuple[Path, ...]
    gpus: tuple[tuple[int, ...], ...]
    silence: float


def run_task(
    job: Job,
    parts: Sequence[Part],
    command_line: str,
    log: Path | None,
    on_line: LineHandler | None,
    progress: Progress,
) -> TaskResult:
    """Runs the task, and brings back its files. However it ends, the nodes are left clean.

    Raises NodeLostError unless every node was there from the start to the end.
    """
    with ExitStack() as stack:
        kept = [stack.enter_context(tempfile.TemporaryFile()) for _ in parts[1:]]
        with Output(command_line, log, on_line) as output:
            first = _Translated(parts[0].staged, output.feed)
            sinks = [first.feed, *(file.write for file in kept)]
            with _connected(job, parts, sinks) as connections:
                _Watch(job, connections, progress).run(parts)
                first.flush()
                _fetch(job, parts)
        texts = [output.text]
        for part, file in zip(parts[1:], kept, strict=True):
            texts.append(_logged(part, file, command_line, log, on_line))
    state = connections[0].state
    status, text = _deciding(dict(state["exits"]), texts, state["expected"])
    ended = -signal.SIGKILL if status is None else status
    completed = Completed(ended, text, status is None, state["seconds"], command_line)
    for connection, own in zip(connections, texts, strict=True):
        room = connection.state.get("room")
        if room is not None and ran_out_of_room(replace(completed, output=own), room):
            name = connection.name
            raise NodeLostError(f"The disk of {name} is full.", "Free some space there.", [name])
    opened = [
        Path(part.staged.here(file))
        for part, connection in zip(parts, connections, strict=True)
        for file in connection.state["opened"]
    ]
    return TaskResult(
        completed,
        tuple(opened),
        tuple(tuple(it.state["gpus"]) for it in connections),
        state["silence"],
    )


def _deciding(exits: dict[int, int], texts: Sequence[str], expected: int) -> tuple[int | None, str]:
    """Returns the task's status, or None if it timed out, and the output to judge.

    A failure is that of the first node that did not just lose its peers. The lead's output is last.
    """
    if failed := [node for node, status in exits.items() if status]:
        node = min(failed, key=lambda it: (lost_a_peer(texts[it]), exits[it] == UNTESTABLE, it))
        return exits[node], texts[node]
    return 0 if len(exits) == expected else None, "".join([*texts[1:], texts[0]])


class _Translated:
    """Passes on a node's output in whole lines, with this machine's paths in place of its own."""

    def __init__(self, staged: Staged, sink: Callable[[bytes], None]) -> None:
        self._staged, self._sink, self._held = staged, sink, b""

    def feed(self, chunk: bytes) -> None:
        data = self._held + chunk
        end = data.rfind(b"\n") + 1 or len(data) * (len(data) > 1 << 16)
        self._held = data[end:]
        self._sink(os.fsencode(self._staged.here(os.fsdecode(data[:end]))))

    def flush(self) -> None:
        if self._held:
            self.feed(b"\n")


def _logged(
    part: Part, file: IO[bytes], command_line: str, log: Path | None, on_line: LineHandler | None
) -> str:
    """Adds another node's output to the log, and returns its end."""
    if not file.tell():
        return ""
    file.seek(0)
    with Output(f"{command_line}  # on {part.machine.name}", log, on_line) as output:
        translated = _Translated(part.staged, output.feed)
        while chunk := file.read(1 << 20):
            translated.feed(chunk)
        translated.flush()
    return output.text


@contextmanager
def _connected(
    job: Job, parts: Sequence[Part], sinks: Sequence[Callable[[bytes], object]]
) -> Iterator[list[Connection]]:
    connections = [
        Connection(job, part.machine, part.python, part.staged.directory, sink)
        for part, sink in zip(parts, sinks, strict=True)
    ]
    try:
        yield connections
    finally:
        for connection in connections:
            connection.clear()
        for connection in connections:
            connection.close()
        for part, connection in zip(parts, connections, strict=True):
            if not (connection.is_cleared or connection.error or job.why_lost()):
                part.staged.remove()


class _Watch:
    """Starts the agents in turn, and waits for all of them to end."""

    def __init__(self, job: Job, connections: Sequence[Connection], progress: Progress) -> None:
        self._job, self._connections, self._progress = job, connections, progress
        self._announced = False

    def run(self, parts: Sequence[Part]) -> None:
        lead = self._connections[0]
        for part, connection in zip(parts, self._connections, strict=True):
            if (spec := part.spec) and spec.index:
                self._await(lead, "port")
                addresses = filter(None, [parts[0].machine.address, *lead.state["addresses"]])
                spec = replace(spec, port=lead.state["port"], addresses=[*dict.fromkeys(addresses)])
            connection.open(spec)
            if spec and spec.held:  # Runs wait for nodes by name, so none blocks another.
                self._await(connection, "gpus")
        for connection in self._connections:
            self._await(connection, "ended")
        if why := self._job.why_lost():
            raise NodeLostError(f"The job {self._job.name} {why.rstrip('.')}.")

    def _await(self, connection: Connection, field: str) -> None:
        while True:
            is_there = field in connection.state
            if any(it.error or "lost" in it.state for it in self._connections):
                pause(_SECONDS_FOR_THE_CAUSE)
                raise self._loss()
            if is_there:
                return
            if connection.state.get("waiting") and not self._announced:
                if (names := [it.name for it in self._connections]) != sorted(names):
                    raise OutOfTurnError
                self._progress.say(f"waiting for GPUs on {connection.name}, which others hold")
                self._announced = True
            pause(_POLL_SECONDS)

    def _loss(self) -> BaseException:
        if error := next((it.error for it in self._connections if it.error), None):
            if not isinstance(error, NodeLostError):
                return error
            cause, nodes = error.cause, list(error.nodes)
        else:
            lost = [it for it in self._connections if "lost" in it.state]
            # A node that knows of its own trouble comes before those that only miss it.
            first = min(lost, key=lambda it: bool(it.state.get("suspects")))
            cause = f"The node {first.name} {first.state['lost']}."
            nodes = first.state.get("suspects") or [first.name]
        if why := self._job.why_lost():
            cause = f"The job {self._job.name} {why.rstrip('.')}."
        return NodeLostError(cause, nodes=nodes)


def _fetch(job: Job, parts: Sequence[Part]) -> None:
    def fetch(part: Part) -> None:
        for _ in range(_FETCHES - 1):  # A connection that breaks must not cost the result.
            with suppress(NodeLostError):
                return part.staged.fetch()
            pause(0 if job.why_lost() else 1)
        return part.staged.fetch()

    for part in reversed(parts):  # The lead's files replace the others'.
        fetch(part)


def on_each(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Returns the result of `work` for each node's item, from threads. Once all have ended, it
    raises the first error. Unlike `in_parallel`, it cancels no other trial for that."""
    results: dict[int, Result] = {}
    errors: list[BaseException] = []

    def run(index: int) -> None:
        try:
            results[index] = work(items[index])
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=partial(run, it), daemon=True) for it in range(len(items))]
    try:
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            time.sleep(_POLL_SECONDS)
    except KeyboardInterrupt:  # Only the main thread gets it.
        cancel_all()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
        cancel_all(False)
        raise
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]
