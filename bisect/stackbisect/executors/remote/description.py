"""Describes a node with its shell alone, since it may have no Python until one is copied."""

import re
import shlex
from dataclasses import dataclass

from stackbisect.executors.remote.cluster import Machine, NodeLostError
from stackbisect.executors.remote.transfer import ask
from stackbisect.suite.masking import is_credential
from stackbisect.system.host import (
    GPU_QUERIES,
    Host,
    Node,
    cpu_features_in,
    cpu_model_in,
    gpus_listed,
)
from stackbisect.system.process import Completed
from stackbisect.system.redaction import remember_secrets

_SCRIPT = """
part() {{ "$@" 2>/dev/null; printf '\\n@stackbisect %s\\n' $?; }}
first() {{ for name; do command -v "$name" && break; done; }}
part :
part env
part uname -sr
part uname -m
part nproc
part grep -m 2 -E '^(model name|flags)' /proc/cpuinfo
part echo "${{CUDA_VISIBLE_DEVICES-unset}}"
part first {pythons}
PATH=$PATH:/usr/local/nvidia/bin
export LD_LIBRARY_PATH="${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}/usr/local/nvidia/lib64"
"""
_PARTS = 8
DEFAULT_PYTHONS = ("python", "python3")


@dataclass(frozen=True)
class Description:
    """`cuda_names` has what CUDA calls each of the node's GPUs. `python` is the node's own, or
    empty if it has none."""

    node: Node
    cuda_names: dict[str, str]
    python: str


def describe(machine: Machine, with_gpus: bool, python: str = DEFAULT_PYTHONS[0]) -> Description:
    """Describes the node, and finds the program `python` there."""
    pythons = DEFAULT_PYTHONS if python in DEFAULT_PYTHONS else [python]
    script = _SCRIPT.format(pythons=shlex.join(pythons))
    script += "".join(f"part {shlex.join(it) if with_gpus else 'false'}\n" for it in GPU_QUERIES)
    answer = ask(machine, "describing the node", script).decode(errors="replace")
    found = re.findall(r"(?s)(.*?)\n@stackbisect (\d+)\n", answer)
    parts = [Completed(int(status), text.strip(), False, 0, "") for text, status in found]
    if len(parts) != _PARTS + len(GPU_QUERIES):
        raise NodeLostError(
            f"{machine.name} did not describe itself.", "Check its shell.", [machine.name]
        )
    env, system, processor, cores, cpuinfo, visible, program = (it.output for it in parts[1:_PARTS])
    # A probe gets the node's own variables, and may print them.
    remember_secrets(dict(it for it in re.findall(r"(?m)^(\w+)=(.*)", env) if is_credential(*it)))
    listed = gpus_listed(parts[_PARTS:], None if visible == "unset" else visible)
    host = Host(
        "-".join([*system.split(), processor]),
        processor,
        int(cores) if cores.isdecimal() else 1,
        cpu_features_in(cpuinfo),
        listed.driver,
        listed.gpus,
        cpu_model_in(cpuinfo),
    )
    return Description(Node(machine.name, host), listed.names, program)
