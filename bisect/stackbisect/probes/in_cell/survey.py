"""Finds out what the stack has, before anything is launched."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Mapping, Sequence

from .facts import Facts
from .launch.blame import describe_death
from .launch.variables import RELAY
from .outcome import HANG, Outcome

ENTRY = Path(__file__).with_name("entry.py")
_IMPORT_SECONDS = 600  # A first import from a network file system takes minutes.
_ANSWER_SECONDS = 60


@dataclass(frozen=True)
class Survey:
    """`broken` has the failure of the module, `torch` or `horovod`, that cannot be imported."""

    facts: Facts
    broken: Mapping[str, Outcome] = field(default_factory=dict)


def survey(work: Path, slurm: Mapping[str, str]) -> Survey:
    answer = work / "imports.json"
    answer.write_text('{"importing": "torch"}')
    argv = [sys.executable, str(ENTRY), "imports", str(answer)]
    status, output = _run(argv, _IMPORT_SECONDS, work)
    found = json.loads(answer.read_text())
    module = found.pop("importing", None)
    gpus, driver_error = _nvidia_smi()
    agent, _, nodes = os.environ.pop(RELAY, "").partition(" ")
    relay = [sys.executable, str(ENTRY), "launch.relay", agent] if agent else []
    listing = ["env", *map("=".join, slurm.items()), "srun", "--mpi=list"]
    facts = replace(
        Facts(**found),
        mpirun=ask(["mpirun", "--version"]),
        srun=ask(relay) if relay else ask(listing, seconds=5),
        slurm=slurm,
        relay=relay,
        nodes=int(nodes or 1),
        driver=gpus[0][0] if gpus else "",
        host_gpus=[name for _, _, name in gpus],
        driver_error=driver_error,
    )
    if module is None:
        return Survey(facts)
    subject = f"importing {module}"
    if status is None:
        hang = Outcome(HANG, f"{subject} takes over {_IMPORT_SECONDS} s", f"{HANG}: {subject}")
        return Survey(facts, {module: hang})
    return Survey(facts, {module: describe_death(subject, status, output)})


def ask(argv: Sequence[str], seconds: float = _ANSWER_SECONDS) -> str:
    """What a program prints, or nothing if it is missing or fails."""
    status, output = _run(argv, seconds)
    return output.strip() if status == 0 else ""


def _nvidia_smi() -> tuple[list[tuple[str, str, str]], str]:
    """Each GPU's driver and name, or else its error. GPUs that are all hidden are not there."""
    if not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return [], ""
    query = ["nvidia-smi", "--query-gpu=driver_version,name", "--format=csv,noheader"]
    status, output = _run(query, _ANSWER_SECONDS)
    if status != 0:
        return [], output.strip().partition("\n")[0] or "no answer"
    return [line.partition(", ") for line in output.splitlines() if ", " in line], ""


def _run(argv: Sequence[str], seconds: float, cwd: Path | None = None) -> tuple[int | None, str]:
    """The status is None after the deadline."""
    try:
        ran = subprocess.run(
            argv,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=seconds,
        )
    except OSError as error:
        return 127, str(error)
    except subprocess.TimeoutExpired:
        return None, ""
    return ran.returncode, ran.stdout.decode(errors="replace")
