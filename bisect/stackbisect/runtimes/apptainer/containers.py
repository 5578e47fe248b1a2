"""Runs a task with `apptainer exec`: a process like any other, so deadlines need nothing new."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from stackbisect import network, process
from stackbisect.errors import InfraError
from stackbisect.output import LineHandler
from stackbisect.process import Command, Completed
from stackbisect.runtimes.base import Task
from stackbisect.runtimes.docker.mounts import plan_mounts
from stackbisect.runtimes.docker.settings import CA_FILE, HOME, csv_line, user_variables
from stackbisect.runtimes.docker.sockets import COVER, sockets_within

REMEDY = "Run `stackbisect doctor`, or use --runtime conda."
_ITS_OWN_MESSAGE = re.compile(r"(?:\x1b\[\d+m)*(?:(INFO:   |WARNING:)|FATAL:  |ERROR  :) ")
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# Settings of the site or the user that say how to run, and not what a task sees.
_PASSED_ON = re.compile(r"HOME|XDG_RUNTIME_DIR|APPTAINER_(TMPDIR|CONFIGDIR|CONFIG_FILE|USERNS)")
_ALWAYS_SHARED = (Path("/tmp"), Path("/var/tmp"))


def find_program() -> str | None:
    return shutil.which("apptainer")


def own_variables(program: str) -> dict[str, str]:
    """Apptainer's own. Its helpers lie beside it where it comes from conda-forge."""
    kept = {name: value for name, value in os.environ.items() if _PASSED_ON.fullmatch(name)}
    path = [str(Path(program).resolve().parent), os.environ.get("PATH", os.defpath)]
    return {**kept, "PATH": ":".join(path)}


def start_failure(completed: Completed) -> InfraError | None:
    """If it was Apptainer that failed, and the task never began."""
    lines = [line for line in completed.output.splitlines() if line.strip()]
    for number, line in enumerate(lines if completed.status in (1, 255) else ()):
        if not (message := _ITS_OWN_MESSAGE.match(line)):
            break
        if not message[1]:
            why = re.sub(r"\x1b\[\d+m", "", " ".join([line[message.end() :], *lines[number + 1 :]]))
            return InfraError(f"Apptainer could not start a container: {why.strip()}.", REMEDY)
    return None


@dataclass(frozen=True)
class Containers:
    """`variables` are the image's. Apptainer would let the host's outrank them."""

    program: str
    variables: Mapping[str, str] = field(default_factory=dict)

    def run(
        self, image: str, task: Task, log: Path | None = None, on_line: LineHandler | None = None
    ) -> Completed:
        completed = process.run(self._here(image, task), log, on_line)
        if failure := start_failure(completed):
            raise failure
        return completed

    def attach(self, image: str, task: Task) -> int:
        terminal = {name: os.environ[name] for name in ["TERM"] if name in os.environ}
        return process.attach(self._here(image, replace(task, env={**terminal, **task.env})))

    def command(self, image: str, task: Task, with_gpus: bool, here: bool = False) -> Command:
        """Variables that are added to it reach the task too."""
        for path in task.writes:
            if not path.exists():
                path.mkdir(parents=True, exist_ok=True)
        inside = {**user_variables(), **self.variables, **task.env}
        inside.pop("CUDA_VISIBLE_DEVICES", None)
        # Apptainer sets HOME itself, and passes only what a shell can hold.
        late = {
            it: inside.pop(it) for it in [*inside] if it == "HOME" or not _VARIABLE.fullmatch(it)
        }
        late["HOME"] = task.env.get("HOME", HOME)
        env = own_variables(self.program) | network.proxy_variables()
        env |= {f"APPTAINERENV_{name}": value for name, value in inside.items()}
        argv = [self.program, "--silent", "exec", *_flags(task, here), *["--nv"] * with_gpus, image]
        # Through `env`, a missing program has a shell's status and is not Apptainer's failure.
        argv += ["/usr/bin/env", *(f"{name}={value}" for name, value in late.items()), *task.argv]
        return Command(argv, task.timeout, task.cwd, env, sealed=True)

    def _here(self, image: str, task: Task) -> Command:
        command = self.command(image, task, bool(task.gpus), here=True)
        return replace(command, env={**command.env, "CUDA_VISIBLE_DEVICES": ",".join(task.gpus)})


def _flags(task: Task, here: bool) -> list[str]:
    mounts = plan_mounts(task.reads, [task.cwd, *task.writes])
    # Another machine's sockets cannot be seen from this one.
    covered = sockets_within([*_ALWAYS_SHARED, *(it.path for it in mounts)]) if here else ()
    binds = [(it.path, str(it.path), it.writable) for it in mounts if it.path not in covered]
    binds += [(Path(COVER), str(socket), False) for socket in covered]
    if bundle := network.ca_bundle():
        binds.append((bundle.resolve(), CA_FILE, False))
    flags = ["--no-privs", "--no-eval", "--no-mount=home,cwd", f"--scratch={HOME}"]
    for source, target, writable in binds:
        fields = ["type=bind", f"source={source}", f"destination={target}"]
        flags.append(f"--mount={csv_line(*fields, *['ro'] * (not writable))}")
    return [*flags, f"--pwd={task.cwd.absolute()}"]
