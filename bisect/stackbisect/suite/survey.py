"""Finds out what the stack has, before anything is launched."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, Mapping, Sequence

from .adapters.table import ADAPTERS
from .facts import TORCH, Facts, imported_facts
from .launch.blame import describe_crash
from .launch.launchers import AGENT, ENTRY, RELAY
from .libraries import MISSING, locate
from .outcome import HANG, Outcome

_IMPORT_SECONDS = 600  # A first import from a network file system takes minutes.
_ANSWER_SECONDS = 60
_DRIVER = "libcuda.so.1"
_MOUNTED_DRIVER = Path("/usr/local/nvidia")  # Where GKE puts it, unknown to the loader.


def survey_host(installed: Facts, slurm: Mapping[str, str]) -> Facts:
    """Adds the host's facts to the frameworks'. `slurm` are the variables that srun needs."""
    gpus, driver_error = _gpus_of_the_host()
    name, nodes, *kind = os.environ.pop(RELAY, " 1").split(" ")
    asking = [sys.executable, str(ENTRY), "launch.relay", name] if name else []
    relay, agent = ([], asking) if AGENT in kind else (asking, [])
    listing = ["env", *map("=".join, slurm.items()), "srun", "--mpi=list"]
    return replace(
        installed,
        mpirun=output_of(["mpirun", "--version"]),
        srun=output_of(relay) if relay else output_of(listing, seconds=5),
        slurm=slurm,
        relay=relay,
        agent=agent,
        nodes=int(nodes),
        driver=gpus[0][0] if gpus else "",
        host_gpus=[name for _, _, name in gpus],
        driver_error=driver_error,
        unreached_driver=_unreached_driver(),
    )


def import_frameworks(work: Path) -> Facts:
    """Imports torch and then each other framework, and returns what they say of themselves.

    After one fails, the rest get a new process, so that they do not pass for not installed.
    """
    answer = work / "imports.json"
    found: dict[str, Any] = {"frameworks": {}}
    broken = {}
    waiting = sorted(ADAPTERS, key=lambda name: name != TORCH)
    while waiting and TORCH not in broken:
        answer.write_text(json.dumps({**found, "importing": waiting[0]}))
        argv = [sys.executable, str(ENTRY), "imports", str(answer), *waiting]
        status, output = _run(argv, _IMPORT_SECONDS, work)
        found = json.loads(answer.read_text())
        failed = found.pop("importing")
        if not failed:
            break
        broken[failed] = _describe_failure(f"importing {failed}", status, output)
        del waiting[: waiting.index(failed) + 1]
    return replace(imported_facts(found), broken=broken)


def _describe_failure(subject: str, status: int | None, output: str) -> Outcome:
    if status is None:
        return Outcome(HANG, f"{subject} takes over {_IMPORT_SECONDS} s", f"{HANG}: {subject}")
    return describe_crash(subject, status, output)


def output_of(argv: Sequence[str], seconds: float = _ANSWER_SECONDS) -> str:
    """Returns what a program prints, or nothing if it is missing or fails."""
    status, output = _run(argv, seconds)
    return output.strip() if status == 0 else ""


def nvidia_smi() -> list[str]:
    """Returns the command that runs nvidia-smi wherever the driver lies, or none without one."""
    program = shutil.which("nvidia-smi") or shutil.which(f"{_MOUNTED_DRIVER}/bin/nvidia-smi")
    libraries = _unreached_driver()
    variables = ["env", f"LD_LIBRARY_PATH={libraries}"] if libraries else []
    return [*variables, program] if program else []


def _unreached_driver() -> str:
    """Returns the directory of a mounted driver that the loader does not find, if there is one."""
    for directory in (_MOUNTED_DRIVER / "lib64", _MOUNTED_DRIVER / "lib"):
        if (directory / _DRIVER).exists() and locate(_DRIVER) == MISSING:
            return str(directory)
    return ""


def _gpus_of_the_host() -> tuple[list[tuple[str, str, str]], str]:
    """Returns each GPU's driver and name, and nvidia-smi's error if it fails.

    If CUDA_VISIBLE_DEVICES hides all GPUs, there are none.
    """
    if not nvidia_smi() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return [], ""
    query = [*nvidia_smi(), "--query-gpu=driver_version,name", "--format=csv,noheader"]
    status, output = _run(query, _ANSWER_SECONDS)
    if status != 0:
        return [], output.strip().partition("\n")[0] or "no answer"
    return [line.partition(", ") for line in output.splitlines() if ", " in line], ""


def _run(argv: Sequence[str], seconds: float, cwd: Path | None = None) -> tuple[int | None, str]:
    """Runs a program, and returns its status and output. The status is None if it timed out."""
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
