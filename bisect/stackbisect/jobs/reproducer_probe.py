"""Each kind of probe as files and a command that need no stackbisect."""

import ast
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from stackbisect.binaries.code import Code
from stackbisect.config.cell import Cell
from stackbisect.errors import UsageError
from stackbisect.jobs.reproducer_shell import PROBE, PYTHON
from stackbisect.jobs.setup import Setup
from stackbisect.launchers.horovodrun import horovodrun
from stackbisect.probes import in_cell
from stackbisect.probes.base import Probe
from stackbisect.probes.commands import BuildAlone, Script, ShellCommand
from stackbisect.probes.kernel_coverage import KernelCoverage, driver_branch
from stackbisect.probes.nccl_loaded import NcclLoaded
from stackbisect.probes.ranks import DEFAULT_RANKS
from stackbisect.resources import shipped

_PTX_VERSIONS = [(major, minor) for major in range(1, 20) for minor in range(10)]


@dataclass(frozen=True)
class Built:
    """What a side's script has made by the time that its probe runs."""

    cell: Cell
    output: str
    nccl_library: str | None
    on_gpus: bool


def write_probe(setup: Setup, probe: Probe, built: Built, directory: Path) -> list[str]:
    """Puts the probe's files in `directory`. The command passes with exit status 0."""
    if isinstance(probe, BuildAlone):
        return []
    if isinstance(probe, ShellCommand):
        return ["sh", "-c", probe.command]
    directory.mkdir(exist_ok=True)
    if isinstance(probe, Script):
        for file in _with_imports(probe.file):
            copy = directory / file.relative_to(probe.file.parent)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        program = [PYTHON, f"{PROBE}/{probe.file.name}"]
        return horovodrun(setup.ranks or DEFAULT_RANKS, built.cell.controller, program)
    if isinstance(probe, KernelCoverage):
        targets = [f"--sm={sm}" for sm in sorted({gpu.sm for gpu in built.cell.gpus})]
        program = _copied(shipped("dockerfiles/reproducer/kernel_coverage.py"), directory)
        return [*program, *targets, *_ptx_limit(built.cell), built.output]
    if isinstance(probe, NcclLoaded):
        _copied(Path(in_cell.__file__).with_name("find_nccl.py"), directory)
        program = _copied(shipped("dockerfiles/reproducer/nccl_loaded.py"), directory)
        return [*program, built.nccl_library or ""]
    raise UsageError(f"{probe.name} cannot run without stackbisect.", "Use --probe to repeat it.")


def outside_files(probe: Probe, setup: Setup) -> list[str]:
    """This machine's files that the user's commands name, other than the system's."""
    commands = [setup.build_command or "", probe.command if isinstance(probe, ShellCommand) else ""]
    named = re.findall(r"(?<![\w.:/$}-])/[^\s'\";|&<>()]+", " ".join(commands))
    system = ("/bin/", "/dev/", "/lib/", "/proc/", "/sbin/", "/sys/", "/usr/")
    return [it for it in dict.fromkeys(named) if not it.startswith(system) and os.path.isfile(it)]  # noqa: PTH113


def _copied(file: Path, directory: Path) -> list[str]:
    shutil.copyfile(file, directory / file.name)
    return [PYTHON, f"{PROBE}/{file.name}"]


def _ptx_limit(cell: Cell) -> list[str]:
    if (branch := driver_branch(cell.driver)) is None:
        return []
    too_new = (it for it in _PTX_VERSIONS if Code(0, ptx_version=it).first_driver > branch)
    return [f"--ptx-before={major}.{minor}" for major, minor in islice(too_new, 1)]


def _with_imports(script: Path) -> list[Path]:
    """The script, and the modules and packages beside it that it imports, however indirectly."""
    files = [script]
    for file in files:
        for name in _imported_by(file):
            beside = [script.with_name(f"{name}.py"), *script.with_name(name).glob("**/*.py")]
            files += [it for it in beside if it.is_file() and it not in files]
    return files


def _imported_by(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # It may be for a newer Python than this one.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
