"""`init` writes starter files for the user's own repository, and overwrites nothing.

It guesses from the repository's files how it is built and tested, and fills in the templates in
`matrices/starter/`.
"""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

import jinja2
from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from stackbisect.builds.requirements import PythonProject, parsed, text_of
from stackbisect.config import versions
from stackbisect.config.cell import Cell
from stackbisect.config.matrix import load_matrix
from stackbisect.config.project import load_project
from stackbisect.config.tables import cuda_table, system_table, torch_table
from stackbisect.model.errors import StackbisectError, UsageError
from stackbisect.model.progress import Progress
from stackbisect.runtimes.host import HostRuntime
from stackbisect.sources.contents import shipped_sources
from stackbisect.sources.repository import Repository
from stackbisect.storage.cache.files import (
    cache_directory,
    content_key,
    write_atomically,
)
from stackbisect.system.resources import shipped

_MAKEFILES = ("GNUmakefile", "makefile", "Makefile")
_GCCS = ("11", "13")


class BuildKind(Enum):
    """How a repository is built. Each value is shown to the user."""

    FORK = "the shipped recipe"
    PYTHON = "pip install"
    CMAKE = "cmake"
    MAKE = "make"
    COMMAND = "your command"
    NOTHING = "nothing, as there is no Makefile, CMakeLists.txt, setup.py or pyproject.toml"


@dataclass(frozen=True)
class Starter:
    """What the templates are filled in with.

    `build` is the user's own command. `fork_of` names the shipped project that the repository is a
    fork of. The first value of each axis is the one to bisect in. `imports` name the packages that
    the project needs in order to run.
    """

    name: str
    kind: BuildKind
    build: str | None
    check: str | None
    pip: Sequence[str] = ()
    python: Sequence[str] = ()
    gcc: Sequence[str] = ()
    cuda: Sequence[str] = ("none",)
    torch: str | None = None
    gpu: Sequence[str] = ()
    fork_of: str | None = None
    imports: Sequence[str] = ()

    @property
    def check_description(self) -> str:
        if self.fork_of:
            return self.check or f"the probes of the {self.fork_of} project"
        return self.check or "the build alone, until you set CHECK in the noxfile"


def top_of_repository(directory: Path) -> Path:
    """Returns the top directory of the git checkout that holds `directory`."""
    is_there = os.path.isdir(directory)  # noqa: PTH112 (Path raises for a name that is too long.)
    if not (is_there and (top := Repository(directory).ask("rev-parse", "--show-toplevel"))):
        raise UsageError(
            f"{directory.absolute()} is not in a git checkout.",
            "Run this in your project's checkout, or name its directory.",
        )
    return Path(top)


def plan_starter(top: Path, build: str | None, check: str | None, progress: Progress) -> Starter:
    """Guesses the build, check, packages and cells. `build` and `check` replace the guesses."""
    name = re.sub(r"[^A-Za-z0-9_.+-]+", "-", top.name).strip("_.+-") or "project"
    kind = BuildKind.COMMAND if build else _kind(top)
    starter = Starter(name, kind, build, check or _check(top, kind))
    default = load_matrix("default").cells[0]
    assert default.cuda and default.python
    if kind is BuildKind.FORK:
        return replace(
            starter,
            fork_of=_fork_of(top),
            python=[default.python],
            torch=default.torch,
            cuda=[default.cuda, "none"],
            gpu=[gpu.name for gpu in default.gpus],
        )
    project, needs = PythonProject(top), []
    if kind not in (BuildKind.MAKE, BuildKind.CMAKE):
        try:
            project.ask_backend(progress)
        except StackbisectError as error:
            progress.say(
                f"warning: the build backend names no dependencies, so add them to {PROJECT_FILE}: "
                f"{error.cause}"
            )
        needs = project.to_run()
        here = {canonicalize_name(it.name) for it in needs if not it.marker or it.marker.evaluate()}
        starter = replace(starter, imports=sorted(here))
    if re.search(r"\b(py\.?test|unittest)\b", starter.check or ""):
        needs += project.to_test()
    if kind is BuildKind.PYTHON:
        needs += parsed(project.declared.for_building or ["setuptools"])
    names = {canonicalize_name(it.name) for it in needs}
    if "setuptools" in names and "wheel" not in names:  # setuptools before 70.1 needs it.
        needs.append(Requirement("wheel"))
    needs += parsed(["pytest"] * bool(re.search(r"\bpytest\b", starter.check or "")))
    torch, pythons = _torch_and_pythons(needs, _pythons(project.declared.python))
    # pip installs neither a shipped project, which is built from source, nor torch as an axis.
    left_out = {load_project(name).pypi for name in shipped_sources()}
    left_out |= {project.name, *(["torch"] if torch else [])}
    pip = {str(it) for it in needs if canonicalize_name(it.name) not in left_out}
    starter = replace(starter, pip=sorted(pip), torch=torch, python=pythons[:1])
    if Repository(top).ask("ls-files", "*.cu"):
        return replace(starter, cuda=[_cuda_of(torch) or default.cuda, "none"])
    if kind in (BuildKind.PYTHON, BuildKind.NOTHING):
        return replace(starter, python=pythons[:2])
    return replace(starter, gcc=_GCCS)


def _fork_of(top: Path) -> str | None:
    sources = shipped_sources().items()
    return next((name for name, paths in sources if all((top / it).exists() for it in paths)), None)


def _kind(top: Path) -> BuildKind:
    if _fork_of(top):
        return BuildKind.FORK
    if PythonProject(top).is_package:
        return BuildKind.PYTHON
    if (top / "CMakeLists.txt").is_file():
        return BuildKind.CMAKE
    return (
        BuildKind.MAKE if any((top / name).is_file() for name in _MAKEFILES) else BuildKind.NOTHING
    )


def _check(top: Path, kind: BuildKind) -> str | None:
    if kind in (BuildKind.MAKE, BuildKind.COMMAND):
        rules = "\n".join(text_of(top / name) for name in _MAKEFILES)
        target = re.search(r"^(check|test)\s*:(?!=)", rules, re.MULTILINE)
        return f"make {target[1]}" if target else None
    if kind is BuildKind.CMAKE:
        lists = text_of(top / "CMakeLists.txt")
        enables = re.search(r"(?i)enable_testing|include\s*\(\s*CTest", lists)
        return "ctest --test-dir build --output-on-failure" if enables else None
    has_tests = Repository(top).ask("ls-files", "test_*.py", "*/test_*.py", "*_test.py")
    return "pytest" if has_tests and kind in (BuildKind.PYTHON, BuildKind.NOTHING) else None


def _pythons(required: str) -> list[str]:
    """Returns the Python versions that the project allows, the nearest to this machine's first."""
    known = allowed = list(system_table().python)
    with suppress(InvalidSpecifier):
        wanted = SpecifierSet(required)
        allowed = [it for it in known if any(f"{it}.{patch}" in wanted for patch in (0, 99))]
    host = HostRuntime().cached(Cell("host"))
    minor = versions.parts(host.contents.versions.get("python", "3.11") if host else "3.11")[1]
    return sorted(allowed or known, key=lambda it: abs(versions.parts(it)[1] - minor))


def _torch_and_pythons(
    needs: Sequence[Requirement], pythons: list[str]
) -> tuple[str | None, list[str]]:
    """Returns the newest known torch that the project allows, and the Pythons it has wheels for."""
    wanted = [it.specifier for it in needs if canonicalize_name(it.name) == "torch"]
    if not wanted:
        return None, pythons
    # A pin such as 1.10.2+cu113 names a release of the table too.
    allowed = SpecifierSet(",".join(str(it).partition("+")[0] for each in wanted for it in each))
    for series in reversed(torch_table().series.values()):
        oldest, newest = map(versions.parts, series.python)
        fitting = [it for it in pythons if oldest <= versions.parts(it) <= newest]
        if fitting and (releases := [*allowed.filter(series.releases)]):
            return releases[-1], fitting
    return None, pythons


def _cuda_of(torch: str | None) -> str | None:
    """Returns the CUDA release that torch was built with, which its extensions need too."""
    cuda = torch_table().series[versions.series(torch)].cuda if torch else None
    fitting = (it for it in cuda_table().releases if cuda and versions.within(it, cuda))
    return next(fitting, None)


NOXFILE = "noxfile.py"
_SECOND_NOXFILE = "stackbisect-noxfile.py"
MATRIX_FILE = "stackbisect-matrix.toml"
PROJECT_FILE = "stackbisect-project.toml"


def write_starter(top: Path, starter: Starter) -> dict[str, bool]:
    """Writes the starter files that do not exist yet. Returns, by name, whether each is new."""
    return {
        name: _create(top / name, text) for name, text in _render(starter, _noxfile(top)).items()
    }


def cached_starter(starter: Starter) -> Path:
    """Returns a folder of the cache that has the starter files, for a run without `init`."""
    texts = _render(starter, NOXFILE)
    del texts[NOXFILE]
    folder = cache_directory("starters") / content_key(texts)
    folder.mkdir(exist_ok=True)
    for name, text in texts.items():
        write_atomically(folder / name, text)
    return folder


def _render(starter: Starter, noxfile: str) -> dict[str, str]:
    templates = {} if starter.fork_of else {PROJECT_FILE: "project.toml.j2"}
    templates |= {MATRIX_FILE: "matrix.toml.j2", noxfile: "noxfile.py.j2"}
    jinja = jinja2.Environment(
        loader=jinja2.FileSystemLoader(shipped("matrices/starter")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    # JSON's strings and lists are TOML's and Python's too.
    jinja.filters["literal"] = lambda value: json.dumps(value, ensure_ascii=False)
    values = {"starter": starter, "matrix_file": MATRIX_FILE, "project_file": PROJECT_FILE}
    return {name: jinja.get_template(it).render(values) for name, it in templates.items()}


def _noxfile(top: Path) -> str:
    """Returns the name for the noxfile, which is a second name if the project has its own."""
    file = top / NOXFILE
    if not (file.exists() or file.is_symlink()):
        return NOXFILE
    return (
        NOXFILE if file.is_file() and MATRIX_FILE.encode() in file.read_bytes() else _SECOND_NOXFILE
    )


def _create(file: Path, text: str) -> bool:
    try:
        with file.open("x", encoding="utf-8", errors="replace") as stream:
            stream.write(text)
    except FileExistsError:
        return False
    return True
