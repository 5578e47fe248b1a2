"""Project files: where a project's source is, how it is built, and which probes suit it."""

import re
from pathlib import Path, PurePosixPath
from string import Template
from typing import Annotated

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import AfterValidator, Field

from stackbisect.config.cell import Packages
from stackbisect.config.conditions import Condition, Facts
from stackbisect.config.toml_file import Section, Text, invalid, read_toml
from stackbisect.errors import UsageError, suggest
from stackbisect.resources import shipped

BUILD_SETTINGS = (
    "STACKBISECT_OUTPUT",
    "STACKBISECT_JOBS",
    "STACKBISECT_CUDA_HOME",
    "STACKBISECT_NCCL_HOME",
    "STACKBISECT_GPU_TARGETS",
    "STACKBISECT_NVCC_GENCODE",
)
"""Given to a build's command as variables, and to its `variables` as `${NAME}`."""


def _shaped(pattern: str, what: str, example: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise invalid(f"{text!r} is not {what}", f"Write it like {example}.")
        return text

    return AfterValidator(check)


def _pip_requirement(text: str) -> str:
    try:
        return str(Requirement(text))
    except InvalidRequirement:
        raise invalid(f"{text!r} is not a pip requirement", 'Write it like "numpy<2".') from None


def _regex(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise invalid(f"{text!r} is not a regular expression", f"Correct it: {error}.") from None
    return text


def _inside(path: str) -> str:
    if not path or path.startswith("/") or ".." in PurePosixPath(path).parts:
        raise invalid(
            f"{path!r} leads outside its directory", "Write a relative path with no '..'."
        )
    return path


def _glob(pattern: str) -> str:
    parts = PurePosixPath(pattern).parts
    if not parts or any("**" in part and part != "**" for part in parts):
        raise invalid(f"{pattern!r} is not a glob of files", 'Write it like "src/**/*.cc".')
    return pattern


def _before_the_toolchain(when: Condition) -> Condition:
    if when.toolchain:
        raise invalid("packages are chosen before the toolchain is known", "Leave out toolchain.")
    if when.quick is not None:
        raise invalid("quick builds have the same packages as the others", "Leave out quick.")
    return when


def _template(text: str) -> str:
    if not Template(text).is_valid():
        raise invalid(f"{text!r} has a stray $", "Write $$ for a dollar sign.")
    for name in Template(text).get_identifiers():
        if name not in BUILD_SETTINGS:
            raise invalid(f"${name} is not a build setting", suggest(name, BUILD_SETTINGS))
    return text


Name = Annotated[str, _shaped(r"[A-Za-z0-9][\w.+-]*", "a name", '"my-project"')]
PypiName = Annotated[str, _shaped(r"(?a)[^\W_]([\w.-]*[^\W_])?", "a name on PyPI", '"horovod"')]
VariableName = Annotated[str, _shaped(r"[A-Za-z_][A-Za-z0-9_]*", "a variable's name", "CFLAGS")]
CondaSpec = Annotated[str, _shaped(r"\w[\w.*<>=!, -]*", "a conda spec", '"cmake>=3.20"')]
Regex = Annotated[str, AfterValidator(_regex)]
RelativePath = Annotated[str, AfterValidator(_inside)]
Glob = Annotated[RelativePath, AfterValidator(_glob)]


class PackageGroup(Section):
    when: Annotated[Condition, AfterValidator(_before_the_toolchain)] = Condition()
    pip: tuple[Annotated[str, AfterValidator(_pip_requirement)], ...] = ()
    conda: tuple[CondaSpec, ...] = ()


class VariableGroup(Section):
    when: Condition = Condition()
    set: dict[VariableName, Annotated[Text, AfterValidator(_template)]]


class Fixup(Section):
    """Replaces the regular expression `find` with the literal text `replace`, where it matches."""

    name: str
    reason: str
    when: Condition = Condition()
    files: tuple[Glob, ...]
    find: Regex
    replace: str


class BuildSection(Section):
    """The build installs the `copied` files as they are, and reads none of the `unused`."""

    command: str
    timeout: float = Field(default=7200, gt=0)
    variables: tuple[VariableGroup, ...] = ()
    copied: tuple[Glob, ...] = ()
    unused: tuple[Glob, ...] = ()


class RunSection(Section):
    """Paths are inside the build's output."""

    prepend: dict[VariableName, RelativePath] = Field(default_factory=dict)
    nccl_library: RelativePath | None = None


class VersionSection(Section):
    file: RelativePath
    pattern: Regex


class HeldSection(Section):
    """Another project that is built once and stays fixed, so that the probes can run."""

    project: str
    revision: Text


class Project(Section):
    name: Name
    repository: str | None = None
    pypi: PypiName | None = None
    probes: tuple[str, ...] = ()
    needs_torch: bool = False
    version: VersionSection | None = None
    packages: tuple[PackageGroup, ...] = ()
    build: BuildSection | None = None
    fixups: tuple[Fixup, ...] = ()
    run: RunSection = RunSection()
    held: HeldSection | None = None

    def packages_for(self, facts: Facts) -> Packages:
        groups = [group for group in self.packages if group.when.holds(facts)]
        return sum((Packages(group.pip, group.conda) for group in groups), Packages())


def load_project(name_or_path: str) -> Project:
    """A shipped project by name, or the user's file. Its relative paths start at the file."""
    known = {file.stem: file for file in sorted(shipped("matrices/projects").glob("*.toml"))}
    path = known.get(name_or_path, Path(name_or_path))
    if not path.is_file():
        path = known.get(name_or_path.lower(), path)
    if not path.exists():
        remedy = f"{suggest(name_or_path, known)} A project file's path works too."
        raise UsageError(f"There is no project {name_or_path!r}.", remedy)
    project = read_toml(path, Project)
    changes: dict[str, object] = {}
    if project.repository and not is_url(project.repository):
        changes["repository"] = _beside(path, project.repository)
    if project.held and project.held.project not in known:
        held = {"project": _beside(path, project.held.project)}
        changes["held"] = project.held.model_copy(update=held)
    return project.model_copy(update=changes)


def is_url(location: str) -> bool:
    """As git sees it: `scheme://...`, or `host:path` with no slash before the colon."""
    return bool(re.match(r"[^/]+:", location)) and not Path(location).exists()


def _beside(file: Path, relative: str) -> str:
    return str((file.parent / Path(relative).expanduser()).resolve())
