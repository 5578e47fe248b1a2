"""An environment whose tasks run on a job's nodes, so that probes need not know about clusters."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stackbisect.builds.isolation.scope import RevisionScope
from stackbisect.executors.remote.agent.spec import Spec
from stackbisect.executors.remote.cluster import Job, JobRequest, Machine, NodeLostError
from stackbisect.executors.remote.description import Description
from stackbisect.executors.remote.shipment import Shipment, shipment_of
from stackbisect.executors.remote.spool import StartedPart, StartedTask, TaskSpool
from stackbisect.executors.remote.staging import Staged, stage
from stackbisect.executors.remote.tasks import Part, TaskResult, on_each, run_task
from stackbisect.model.progress import Progress
from stackbisect.probes.suite import WORK
from stackbisect.runtimes.base import Contents, Environment, Task, unwrapped
from stackbisect.system.gpu_leases import inside_a_lease, lock_name
from stackbisect.system.host import Node
from stackbisect.system.process import Command, Completed, LineHandler

_ABANDON = "STACKBISECT_ABANDON_SECONDS"
_ABANDON_SECONDS = 900
# Those of this process's variables that tune the stack. The rest describe this machine.
_TRAVELLING = re.compile(
    r"(NCCL|GLOO|TORCH|PYTORCH|TORCHINDUCTOR|TORCHDYNAMO|TRITON|CUBLAS|CUDNN|OMP|MKL|UCX|FI)_\w+"
    r"|PYTHON(?!HOME|PATH|STARTUP)\w+|VIRTUAL_ENV|CONDA_PREFIX"
    r"|CUDA_(LAUNCH_BLOCKING|DEVICE_MAX_CONNECTIONS|MODULE_LOADING)"
)
_OF_THE_NODE = ("HOME", "USER", "LOGNAME", "TMPDIR", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
_OF_ITS_NETWORK = r"(NCCL|GLOO|UCX|FI)_\w+"
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")


@dataclass(frozen=True)
class HeldNode:
    """A node of a job. `offered` are the UUIDs of the GPUs that its tasks may have."""

    machine: Machine
    description: Description
    offered: tuple[str, ...]


@dataclass(frozen=True)
class Allocation:
    """A job's nodes, by rank. Where the cluster assigns no GPUs, each task `leases` its own."""

    request: JobRequest
    job: Job
    nodes: Sequence[HeldNode]
    leases: bool


class RemoteEnvironment:
    """Wraps an environment, and runs each task on the nodes that `allocate` gives.

    `nodes` and `job` are those of the last task, and `silence` is the longest of any. If the stack
    is `installed` on the nodes, none of it is copied. `trial` names the launch for a resumed run.
    """

    def __init__(
        self,
        inner: Environment,
        allocate: Callable[[], Allocation],
        spool: TaskSpool,
        progress: Progress,
        installed: bool = False,
        trial: str = "",
        scope: RevisionScope | None = None,
    ) -> None:
        self._inner, self._allocate, self._spool, self._progress = inner, allocate, spool, progress
        self._installed, self._trial, self._scope = installed, trial, scope
        self._in_an_image = inner.contents.lock.runtime == "docker"
        self._tasks = 0
        self.nodes: tuple[Node, ...] = ()
        self.job: str | None = None
        self.silence = 0.0

    @property
    def contents(self) -> Contents:
        return self._inner.contents

    def attach(self, task: Task) -> int:
        return self._inner.attach(task)

    def wrap_command(self, task: Task, with_gpus: bool = False) -> Command:
        if self._in_an_image:
            inner = unwrapped(self._inner, task)[1]
            return Command(inner.argv, inner.timeout, inner.cwd, inner.env)
        return self._inner.wrap_command(task, with_gpus)

    def run(
        self, task: Task, log: Path | None = None, on_line: LineHandler | None = None
    ) -> Completed:
        self._tasks += 1
        trial = f"{self._trial} {self._tasks}"
        watched = self._scope.prepare_for_a_node() if self._scope else []
        brings_its_own = not (self._installed or self._in_an_image)
        shipment = shipment_of(task, self.contents if brings_its_own else None)
        if earlier := self._trial and self._spool.take(trial, shipment.returning):
            started, result, text = earlier
            if log:
                with log.open("a", encoding="utf-8") as file:
                    file.write(text)
            if on_line:
                for line in result.completed.output.splitlines():
                    on_line(line)
        else:
            started, result = self._run_anew(task, trial, shipment, watched, log, on_line)
        self.job, self.silence = started.job, max(self.silence, result.silence)
        self.nodes = tuple(map(_with_only, [it.node for it in started.parts], result.gpus))
        if self._scope:
            self._scope.note_opened(result.opened)
        return result.completed

    def _run_anew(
        self,
        task: Task,
        trial: str,
        shipment: Shipment,
        watched: Sequence[Path],
        log: Path | None,
        on_line: LineHandler | None,
    ) -> tuple[StartedTask, TaskResult]:
        held, command = self._allocate(), self.wrap_command(task, bool(task.gpus))
        key, secret = f"{held.request.key}-{self._tasks}", os.urandom(16).hex()
        staged = _stage_on_all(held, shipment, key)
        parts, noted = [], []
        for index, (node, files) in enumerate(zip(held.nodes, staged, strict=True)):
            python = files.python or _own_python(node, self.contents)
            spec = self._spec(task, command, held, node, files, python)
            places = {staged[0].there(it): there for it, there in files.paths.items()}
            places[staged[0].directory] = files.directory
            spec.places = {old: new for old, new in places.items() if old != new}
            spec.index, spec.key, spec.watched = index, secret, [*map(files.there, watched)]
            parts.append(Part(node.machine, files, python, spec))
            noted.append(StartedPart(_offering(node), python, dict(files.paths)))
        returning = tuple(it.name for it in shipment.returning)
        line, job = command.shell_line, held.job
        started = StartedTask(trial, held.request, job.name, key, line, tuple(noted), returning)
        with self._spool.noting(started):
            return started, run_task(job, parts, line, log, on_line, self._progress)

    def _spec(
        self,
        task: Task,
        command: Command,
        held: Allocation,
        node: HeldNode,
        staged: Staged,
        python: str,
    ) -> Spec:
        there = staged.command(replace(command, env=self._variables(task, command)))
        argv, start = list(there.argv), len(command.argv) - len(task.argv)
        if task.argv[0] == self.contents.python:
            argv[start] = python
        env, paths, gpus = dict(there.env), {}, held.request.gpus_each
        for name in () if command.sealed else _SEARCH_PATHS:
            inherited = staged.search_path(os.environ.get(name, "")) if staged.python else []
            if entries := env.pop(name, ":".join(inherited)):
                paths[name] = entries
        if staged.python:  # The node's own packages must not be mixed in.
            env.setdefault("PYTHONPATH", paths.pop("PYTHONPATH", ""))
        if command.sealed and not gpus:
            env["CUDA_VISIBLE_DEVICES"] = ""
        leased = node.offered if held.leases and gpus else ()
        return Spec(
            argv,
            str(there.cwd),
            command.timeout,
            _abandon_seconds(),
            [it.machine.name for it in held.nodes],
            # The suite has the agents start its ranks. Any other command starts its own.
            everywhere=WORK not in task.env and (self._installed or len(held.nodes) > 1),
            python=[*argv[:start], python],
            env={**env, **(inside_a_lease() if leased else {})},
            inherited="|".join([*_OF_THE_NODE, _OF_ITS_NETWORK]) if command.sealed else None,
            paths=paths,
            gpus=[[lock_name(it), node.description.cuda_names[it]] for it in leased],
            held=len(leased) if held.request.alone else min(gpus, len(leased)),
            shown=gpus,
            scratch=staged.there(task.env.get(WORK, "")),
            stamp=staged.there(self._scope.stamp_file) if self._scope else None,
        )

    def _variables(self, task: Task, command: Command) -> Mapping[str, str]:
        """Returns the command's variables, with those that it would have inherited here and less
        those that are the node's to set."""
        inherits = not (command.sealed or self._installed or self._in_an_image)
        env = {name: it for name, it in os.environ.items() if _TRAVELLING.fullmatch(name)}
        own = {name: it for name, it in command.env.items() if name not in _OF_THE_NODE}
        return {**(env if inherits else {}), **own, **task.env}


def _stage_on_all(held: Allocation, shipment: Shipment, key: str) -> list[Staged]:
    done: list[Staged] = []

    def stage_on(node: HeldNode) -> Staged:
        done.append(staged := stage(node.machine, shipment, key))
        return staged

    try:
        return on_each(stage_on, held.nodes)
    except BaseException:
        on_each(Staged.remove, done)
        raise


def _own_python(node: HeldNode, contents: Contents) -> str:
    if not (python := node.description.python):
        raise NodeLostError(
            f"{node.machine.name} has no program {contents.python}.",
            "Give --python the path, on the nodes, of the Python that has the framework.",
            [node.machine.name],
        )
    return python


def _abandon_seconds() -> int:
    setting = os.environ.get(_ABANDON, "")
    return max(int(setting), 5) if setting.isdecimal() else _ABANDON_SECONDS


def _offering(held: HeldNode) -> Node:
    node = held.description.node
    gpus = tuple(it for it in node.host.gpus if it.uuid in held.offered)
    return replace(node, host=replace(node.host, gpus=gpus))


def _with_only(node: Node, leased: Sequence[int]) -> Node:
    """Returns the node with the GPUs that a task leased, or with all if it leased none."""
    gpus = tuple(node.host.gpus[place] for place in leased) or node.host.gpus
    return replace(node, host=replace(node.host, gpus=gpus))
