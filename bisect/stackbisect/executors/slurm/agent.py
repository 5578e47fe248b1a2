"""The program that Slurm starts on a job's first node.

As `lead`, it inspects the nodes, runs the job's command and writes the result. It also runs srun on
behalf of the suite, whose container may have no Slurm. It starts itself on the other nodes in two
more roles: `inspect` describes a node, and `rank` becomes one rank.
"""

import json
import os
import select
import signal
import socket
import struct
import sys
import threading
import time
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from stackbisect.executors.hardware import Hardware
from stackbisect.executors.messages import read, write
from stackbisect.executors.slurm.commands import Steps, why_a_step_was_lost
from stackbisect.executors.slurm.jobs import (
    OUTPUT,
    RESULT,
    SPEC,
    JobCommand,
    JobError,
    JobResult,
    JobSpec,
    agent_command,
)
from stackbisect.model.errors import ExitCode, StackbisectError
from stackbisect.runtimes.driver import with_driver
from stackbisect.suite.launch.launchers import RELAY, for_srun, launcher_variables
from stackbisect.system import process
from stackbisect.system.host import Node, by_index, cuda_variables, detect_host
from stackbisect.system.process import Command, Completed
from stackbisect.system.redaction import redact, remember_secrets

_POLL_SECONDS = 0.02
_SECONDS_TO_END = 10
_CREDENTIALS = struct.Struct("3i")


class Relay:
    """Runs srun for the suite, which asks over a Unix socket, one set of ranks at a time.

    `failure` is set if Slurm lost the ranks, as opposed to the ranks failing.
    """

    def __init__(self, directory: Path, steps: Steps) -> None:
        self._directory, self._steps = directory, steps
        self.name, self.failure = f"stackbisect-{os.urandom(8).hex()}", ""
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(f"\0{self.name}")  # No file, so a container needs no mount for it.
        self._socket.listen()
        self._thread = threading.Thread(target=self._accept, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join(2 * _SECONDS_TO_END)
        self._socket.close()

    def _accept(self) -> None:
        while True:
            try:
                caller, _ = self._socket.accept()
            except OSError:
                return
            with caller, suppress(OSError, ValueError):
                peer = caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                if _CREDENTIALS.unpack(peer)[1] == os.getuid():
                    self._serve(caller)

    def _serve(self, caller: socket.socket) -> None:
        _, (output,), _, _ = socket.recv_fds(caller, 1, 1)
        with caller.makefile("rb") as stream, open(output, "wb") as sink:  # noqa: PTH123
            request = json.loads(stream.readline())
            argv, end = self._argv(request), sink.fileno()
            srun = process.start(argv, stdout=end, stderr=end, env=self._steps.variables)
        while srun.poll() is None:
            if select.select([caller], [], [], _POLL_SECONDS)[0]:
                process.stop(srun, _SECONDS_TO_END)
                return
        # The rank wrapper exits with 0 however its rank ends, and only MPI aborts a step itself.
        if srun.returncode and request["ranks"] and request["mpi"] == "none":
            self.failure = f"lost its ranks (srun exits with {srun.returncode})"
        caller.sendall(str(srun.returncode).encode())

    def _argv(self, request: dict[str, Any]) -> list[str]:
        if not request["ranks"]:
            return ["srun", "--mpi=list"]
        srun = [*self._steps.srun(request["ranks"], request["mpi"]), f"--chdir={request['cwd']}"]
        own = ["env", *map("=".join, request["env"].items()), *request["argv"]]
        return [*srun, *agent_command("rank", self._directory, *own)]


_INSPECT_SECONDS = 120
_SECONDS_FOR_A_SIGNAL = 0.3
_NODE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "TMPDIR")


def lead(directory: Path, spec: JobSpec, names: list[str]) -> None:
    """Carries out the spec on the named nodes, or else all of the job's, and writes the result."""
    job, node = os.environ["SLURM_JOB_ID"], os.environ["SLURMD_NODENAME"]
    try:
        result = _run_job(directory, spec, names, job)
    except StackbisectError as error:
        cause, remedy = redact(f"On {node}: {error.cause}"), redact(error.remedy)
        result = JobResult(job, error=JobError(cause, remedy, error.exit_code))
    write(directory / RESULT, result)


def _run_job(directory: Path, spec: JobSpec, names: list[str], job: str) -> JobResult:
    steps = Steps(for_srun(os.environ), names or _nodes_of_the_job(spec))
    continued: list[int] = []
    signal.signal(signal.SIGCONT, lambda number, _: continued.append(number))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    result = _inspect_nodes(directory, spec, steps, job)
    kinds = {Hardware.of(node.host, spec.with_gpus) for node in result.nodes}
    suits = spec.work and (spec.work.hardware is None or kinds == {spec.work.hardware})
    if spec.work and suits and not (result.why_lost or result.error):
        completed, why_lost = _run_command(directory, spec.work, steps)
        if not completed.ok:
            time.sleep(_SECONDS_FOR_A_SIGNAL)  # Slurm may have signalled the command first.
        if spec.nodes > 1:
            why_lost = why_lost or _inspect_nodes(directory, spec, steps, job).why_lost
        why_lost = why_lost or ("was suspended or signalled" if continued else steps.why_ending())
        result = replace(result, completed=None if why_lost else completed, why_lost=why_lost)
    return result


def inspect(directory: Path, spec: JobSpec) -> None:
    """Writes a description of this node for the lead agent."""
    result = _this_node(spec, os.environ["SLURM_JOB_ID"])
    write(directory / f"node-{result.nodes[0].name}.json", result)


def become_rank(spec: JobSpec, argv: list[str]) -> None:
    """Executes `argv` in the cell's environment, with the variables that srun gave this task."""
    assert spec.work
    command = _on_this_node(spec.work.command)
    rank_variables = {name: os.environ[name] for name in launcher_variables(os.environ)}
    if "PMIX_SERVER_TMPDIR" in rank_variables:
        rank_variables["APPTAINER_BIND"] = rank_variables["PMIX_SERVER_TMPDIR"]
    words = [*command.argv[: spec.work.prefix_length], *argv]
    process.become(words, command.environment | rank_variables)


def _nodes_of_the_job(spec: JobSpec) -> list[str]:
    if spec.nodes == 1:
        return [os.environ["SLURMD_NODENAME"]]
    return process.run(Command(["scontrol", "show", "hostnames"], _INSPECT_SECONDS)).output.split()


def _this_node(spec: JobSpec, job: str) -> JobResult:
    node = Node(os.environ["SLURMD_NODENAME"], detect_host())
    if missing := next((path for path in spec.paths if not path.exists()), None):
        cause = f"The node {node.name} does not see {missing}."
        remedy = "Keep --out, STACKBISECT_CACHE and your scripts on a file system that it shares."
        return JobResult(job, (node,), error=JobError(cause, remedy, ExitCode.USAGE))
    return JobResult(job, (node,))


def _inspect_nodes(directory: Path, spec: JobSpec, steps: Steps, job: str) -> JobResult:
    """Describes every node of the job. One that does not respond makes the job a lost one."""
    if spec.nodes == 1:
        return _this_node(spec, job)
    files = {name: directory / f"node-{name}.json" for name in steps.nodes}
    for file in files.values():
        file.unlink(missing_ok=True)
    argv = [*steps.srun(spec.nodes), *agent_command("inspect", directory)]
    inspected = process.run(Command(argv, _INSPECT_SECONDS, env=steps.variables, sealed=True))
    results = {name: read(file, JobResult) for name, file in files.items()}
    if silent := [name for name, result in results.items() if result is None]:
        return JobResult(job, why_lost=f"got no result from {silent[0]}: {inspected.last_lines(1)}")
    given = list(filter(None, results.values()))
    error = next((it.error for it in given if it.error), None)
    return JobResult(job, tuple(it.nodes[0] for it in given), error=error)


def _run_command(directory: Path, work: JobCommand, steps: Steps) -> tuple[Completed, str]:
    """Runs the command. Returns its result, and how Slurm lost its ranks or steps, if it did."""
    for name in launcher_variables(os.environ):
        del os.environ[name]
    command = _on_this_node(work.command)
    remember_secrets([command.environment, command.argv])
    with nullcontext() if work.own_srun else Relay(directory, steps) as relay:
        job_variables = {RELAY: f"{relay.name} {len(steps.nodes)}"} if relay else steps.job
        completed = process.run(
            replace(command, env={**command.env, **job_variables}), directory / OUTPUT
        )
    why_lost = relay.failure if relay else why_a_step_was_lost(completed)
    return replace(completed, command_line=work.command.shell_line), why_lost


def _on_this_node(command: Command) -> Command:
    """Gives the command the node's TMPDIR and, unless it hides them, the GPUs and their driver."""
    here = {name: os.environ[name] for name in _NODE_VARIABLES if name in os.environ}
    given = {name: value for name, value in command.env.items() if name != "TMPDIR"}
    if "CUDA_VISIBLE_DEVICES" in given or not here.get("CUDA_VISIBLE_DEVICES"):
        return replace(command, env=here | given)
    return with_driver(replace(command, env=here | given | _job_gpus()))


def _job_gpus() -> dict[str, str]:
    """Returns the variables that name the job's GPUs by index, where that can be done."""
    names = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    if all(name.isdecimal() for name in names):
        return by_index(names)  # Slurm numbers GPUs as nvidia-smi does.
    gpus = detect_host().gpus if names[0].startswith("GPU-") else ()
    return cuda_variables([gpu.uuid for gpu in gpus]) if gpus else {}


def main(role: str, directory: Path, arguments: list[str]) -> None:
    if (spec := read(directory / SPEC, JobSpec)) is None:
        sys.exit(f"{directory / SPEC} is missing, or is not a job spec of this release.")
    if role == "lead":
        lead(directory, spec, arguments)
    elif role == "inspect":
        inspect(directory, spec)
    else:
        become_rank(spec, arguments)


if __name__ == "__main__":
    try:
        main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
    except KeyboardInterrupt:
        sys.exit("the agent was told to end")
