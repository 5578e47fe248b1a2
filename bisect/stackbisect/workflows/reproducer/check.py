"""Turns each kind of probe into a command and files that need no stackbisect.

Of the user's own files, only those that the check needs are copied.
"""

import ast
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path

from stackbisect.binaries.kernels import Code
from stackbisect.binaries.loading import PROGRAM
from stackbisect.config.cell import Cell
from stackbisect.model.errors import UsageError
from stackbisect.probes.base import Probe
from stackbisect.probes.commands import BuildAlone, PytestSelection, Script, ShellCommand
from stackbisect.probes.kernel_coverage import KernelCoverage, driver_branch
from stackbisect.probes.kernel_load import KernelLoad
from stackbisect.probes.nccl_loaded import FIND_NCCL, NcclLoaded
from stackbisect.probes.suite import UsersFunction, export_for, suite_source
from stackbisect.probes.training import Training
from stackbisect.runner.context import RunContext
from stackbisect.suite.settings import DEFAULT_RANKS, Settings
from stackbisect.system.resources import shipped
from stackbisect.workflows.reproducer.quoting import PROBE, PYTHON

_OF_PYTEST = ("conftest.py", "__init__.py", "pytest.ini", "pyproject.toml", "setup.cfg", "tox.ini")


def copy_program(file: Path, destination: Path) -> None:
    """Copies a Python file, with the modules beside it that it imports."""
    _copy(_with_imports([file], file.parent), file.parent, destination)


def copy_tests(directory: Path, arguments: Sequence[str], destination: Path) -> None:
    """Copies the tests that pytest collects from `directory`, and the settings that it reads."""
    named = [directory / it.partition("::")[0] for it in arguments if not it.startswith("-")]
    inside = [it for it in named if _exists(it) and it.resolve().is_relative_to(directory)]
    tests = [
        file.resolve()
        for path in inside or [directory]
        for file in ([path] if path.is_file() else _collected(path))
    ]
    folders = {it for test in tests for it in test.parents if it.is_relative_to(directory)}
    settings = [file for it in folders for name in _OF_PYTEST if (file := it / name).is_file()]
    _copy(_with_imports([*tests, *settings], directory), directory, destination)


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # An argument such as that of -k may be too long for a file's name.
        return False


def _collected(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.is_symlink():
            if not (path.name.startswith(".") or (path / "pyvenv.cfg").exists()):
                yield from _collected(path)
        elif path.match("test_*.py") or path.match("*_test.py"):
            yield path


def _copy(files: Iterable[Path], root: Path, destination: Path) -> None:
    destination.mkdir(parents=True, exist_ok=True)
    for file in (it for it in files if it.is_relative_to(root)):
        copy = destination / file.relative_to(root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def _with_imports(start: Sequence[Path], root: Path) -> list[Path]:
    """Returns the files and all that they import, at any depth, from beside them or `root`."""
    files = list(start)
    for file in files:
        for place in (it / name for name in _imported_by(file) for it in {root, file.parent}):
            found = [place.with_suffix(".py"), *place.glob("**/*.py")]
            files += [it for it in found if it.is_file() and it not in files]
    return files


def _imported_by(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # A file of settings, or one for a newer Python.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (alias.name.partition(".")[0] for alias in node.names)


_PTX_VERSIONS = [(major, minor) for major in range(1, 20) for minor in range(10)]
_OWN = "own"  # In the probe's directory: the user's files, whatever their names.
_INPUTS = "inputs"  # There too: what a training script reads from the directory that it starts in.


@dataclass(frozen=True)
class Built:
    """What a side's script has made by the time that its probe runs.

    With `reads_output`, a pattern is looked for in what any rank prints.
    """

    cell: Cell
    output: str
    nccl_library: str | None
    on_gpus: bool
    reads_output: bool = False


@dataclass(frozen=True)
class Launch:
    """A probe's command, which passes with exit status 0. With no `timeout`, it limits itself."""

    argv: tuple[str, ...] = ()
    timeout: float | None = None


def write_probe(context: RunContext, probe: Probe, built: Built, directory: Path) -> Launch:
    """Writes the probe's files into `directory`, and returns the command that runs it."""
    if isinstance(probe, BuildAlone):
        return Launch()
    if isinstance(probe, ShellCommand):
        return Launch(("sh", "-c", probe.command), context.spec.timeout)
    directory.mkdir(exist_ok=True)
    if isinstance(probe, KernelCoverage):
        targets = [f"--sm={sm}" for sm in sorted({gpu.sm for gpu in built.cell.gpus})]
        targets += [f"--cuda={built.cell.cuda}"] * bool(built.cell.cuda)
        program = _shipped("kernel_coverage.py", directory)
        return Launch((*program, *targets, *_ptx_limit(built.cell), built.output))
    if isinstance(probe, KernelLoad):
        shutil.copy(PROGRAM, directory)
        _shipped("kernel_coverage.py", directory)
        program = _shipped("kernel_load.py", directory)
        return Launch((*program, f"--cuda={built.cell.cuda}", built.output), context.spec.timeout)
    if isinstance(probe, NcclLoaded):
        shutil.copy(FIND_NCCL, directory)
        program = _shipped("nccl_loaded.py", directory)
        return Launch((*program, built.nccl_library or ""), context.spec.timeout)
    cell, suite = built.cell, context.spec.suite
    settings = replace(
        suite, ranks=context.spec.ranks, topology={**cell.topology, **suite.topology}, env={}
    )
    source, arguments = export_for(probe, settings) or (
        suite_source(),
        _users_check(probe, settings, context.spec.timeout, directory / _OWN),
    )
    (directory / "suite.py").write_text(source, encoding="utf-8")
    # By name: the script has set them, and the suite would withhold some from the ranks.
    given = [f"--env={name}" for name in cell.env] + ["--verbose"] * built.reads_output
    device = f"--device={'gpu' if built.on_gpus else 'cpu'}"
    return Launch((*_shipped("on_ranks.py", directory), device, *given, *arguments))


def outside_files(probe: Probe, context: RunContext) -> list[str]:
    """Returns the local files that the user's commands name, other than the system's."""
    commands = [
        context.spec.build_command or "",
        probe.command if isinstance(probe, ShellCommand) else "",
    ]
    named = re.findall(r"(?<![\w.:/$}-])/[^\s'\";|&<>()]+", " ".join(commands))
    system = ("/bin/", "/dev/", "/lib/", "/proc/", "/sbin/", "/sys/", "/usr/")
    theirs = [it for it in dict.fromkeys(named) if not it.startswith(system)]
    return list(filter(os.path.isfile, theirs))


def _users_check(probe: Probe, settings: Settings, timeout: float, directory: Path) -> list[str]:
    """Copies the user's script, function or tests, and returns the suite's arguments for them."""
    if not isinstance(probe, Script | UsersFunction | PytestSelection | Training):
        raise UsageError(f"{probe.name} cannot run without stackbisect.", "Repeat it with --probe.")
    settings = replace(settings, ranks=probe.ranks or settings.ranks or DEFAULT_RANKS)
    own = f"{PROBE}/{_OWN}"
    if isinstance(probe, PytestSelection):
        if probe.directory:
            copy_tests(probe.directory, probe.arguments, directory)
        start = ["--chdir", own] if probe.directory else []
        program = [*start, "-m", "pytest", "-p", "no:cacheprovider", *probe.arguments]
    else:
        copy_program(probe.file, directory)
        program = [f"{own}/{probe.file.name}"]
    if isinstance(probe, Training):
        assert probe.reference
        (directory.parent / "reference.json").write_text(json.dumps(asdict(probe.reference)))
        probe.lay_inputs(directory.parent / _INPUTS, links=False)
        flags = [*replace(settings, timeout=timeout).as_flags(), *probe.flags]
        flags.append(f"--reference={PROBE}/reference.json")
        return [*flags, "--program", *program, *probe.arguments]
    if isinstance(probe, UsersFunction):
        return [*settings.as_flags(), "--function", probe.name, *program, probe.function]
    flags = probe.flags if isinstance(probe, Script) else []
    return [*replace(settings, timeout=timeout).as_flags(), *flags, "--program", *program]


def _shipped(name: str, directory: Path) -> list[str]:
    shutil.copyfile(shipped(f"dockerfiles/reproducer/{name}"), directory / name)
    return [PYTHON, f"{PROBE}/{name}"]


def _ptx_limit(cell: Cell) -> list[str]:
    if (branch := driver_branch(cell.driver)) is None:
        return []
    too_new = (it for it in _PTX_VERSIONS if Code(0, ptx_version=it).first_driver > branch)
    return [f"--ptx-before={major}.{minor}" for major, minor in islice(too_new, 1)]
