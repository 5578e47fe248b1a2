"""Project files say where a project's source is, how it is built in which cells, and which probes
suit it.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from string import Template
from typing import Annotated, Literal, Self, get_args

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from pydantic import (
    AfterValidator,
    Field,
    PlainSerializer,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from stackbisect.config.cell import BaseKind, Cell, Controller, Packages
from stackbisect.config.shapes import RANGE_HELP, ReadBy, keywords
from stackbisect.config.toml_file import ANY_CASE, Section, Text, invalid, read_toml
from stackbisect.config.versions import as_specifier
from stackbisect.model.errors import UsageError, suggest
from stackbisect.system.resources import shipped

_Toolchain = Literal["conda-forge", "system"]
_CONDITION_HELP = f"{RANGE_HELP} Or whether the cell has it."
_WHEN_HELP = "The cells that this applies to."


def _requirement(value: object, info: ValidationInfo) -> bool | SpecifierSet:
    if isinstance(value, bool):
        return value
    try:
        return SpecifierSet(as_specifier(info.field_name or "", str(value)))
    except InvalidSpecifier:
        remedy = 'Write true, false, or a range such as ">=2.1" or "==1.10.*".'
        raise invalid(f"{value!r} is not a version range", remedy) from None


AxisCondition = Annotated[
    bool | SpecifierSet,
    ReadBy(_requirement, {"type": ["string", "number", "boolean"]}),
    PlainSerializer(str),
]
"""A version range, or whether the cell has that part at all."""


@dataclass(frozen=True)
class Facts:
    """What a `when` is tested against. `toolchain` is None until the environment exists."""

    versions: Mapping[str, str]
    controller: Controller
    toolchain: str | None = None
    quick: bool = False
    variant: str | None = None


def planned_facts(cell: Cell) -> Facts:
    """Returns the facts that are known of a cell before its environment is made."""
    versions = {"python": cell.python, "torch": cell.torch, "cuda": cell.cuda}
    versions["gcc"] = cell.gcc if cell.python and cell.base.kind is not BaseKind.OWN else None
    return Facts({name: value for name, value in versions.items() if value}, cell.controller)


class Condition(Section):
    """A `when` table: it holds in the cells that meet all of its keys."""

    python: AxisCondition | None = Field(default=None, description=_CONDITION_HELP)
    torch: AxisCondition | None = Field(default=None, description=_CONDITION_HELP)
    cuda: AxisCondition | None = Field(default=None, description=_CONDITION_HELP)
    gcc: AxisCondition | None = Field(default=None, description=_CONDITION_HELP)
    controller: Annotated[Controller | None, ANY_CASE, WithJsonSchema(keywords(Controller))] = (
        Field(default=None, description="How the ranks coordinate.")
    )
    toolchain: Annotated[
        _Toolchain | None, ANY_CASE, WithJsonSchema(keywords(get_args(_Toolchain)))
    ] = Field(default=None, description="Where the compilers come from.")
    quick: bool | None = Field(
        default=None,
        description="Only for the quick builds that steer a search, or only for plain ones.",
    )
    variant: str | None = Field(default=None, description="Only for builds of this variant.")

    def holds(self, facts: Facts) -> bool:
        wanted = {"python": self.python, "torch": self.torch, "cuda": self.cuda}
        return (
            all(_meets(facts.versions.get(name), need) for name, need in wanted.items())
            # An image's or a host's own compiler may be any.
            and ("gcc" not in facts.versions or _meets(facts.versions["gcc"], self.gcc))
            and self.controller in (None, facts.controller)
            and self.toolchain in (None, facts.toolchain)
            and self.quick in (None, facts.quick)
            and self.variant in (None, facts.variant)
        )


def _meets(version: str | None, need: bool | SpecifierSet | None) -> bool:
    if need is None:
        return True
    if isinstance(need, bool):
        return need == (version is not None)
    return version is not None and need.contains(version, prereleases=True)


BUILD_SETTINGS = (
    "STACKBISECT_OUTPUT",
    "STACKBISECT_JOBS",
    "STACKBISECT_CUDA_HOME",
    "STACKBISECT_NCCL_HOME",
    "STACKBISECT_GPU_TARGETS",
    "STACKBISECT_NVCC_GENCODE",
)
"""Given to a build's command as variables, and to its `variables` as `${NAME}`."""


def _matching(pattern: str, what: str, example: str) -> AfterValidator:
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


def _specifier(text: str, info: ValidationInfo) -> str:
    specifier = as_specifier(info.field_name or "", text)
    try:
        SpecifierSet(specifier)
    except InvalidSpecifier:
        raise invalid(f"{text!r} is not a version range", 'Write it like ">=2.1,<2.5".') from None
    return specifier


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


def _package_condition(when: Condition) -> Condition:
    if when.toolchain:
        raise invalid("packages are chosen before the toolchain is known", "Leave out toolchain.")
    if when.quick is not None:
        raise invalid("quick builds have the same packages as the others", "Leave out quick.")
    if when.variant is not None:
        raise invalid("a variant is built in the cell's own environment", "Leave out variant.")
    return when


def _variant_condition(when: Condition) -> Condition:
    if when.quick is not None or when.variant is not None:
        raise invalid("a variant applies to cells, not to builds", "Leave out quick and variant.")
    return when


def _template(text: str) -> str:
    if not Template(text).is_valid():
        raise invalid(f"{text!r} has a stray $", "Write $$ for a dollar sign.")
    for name in Template(text).get_identifiers():
        if name not in BUILD_SETTINGS:
            raise invalid(f"${name} is not a build setting", suggest(name, BUILD_SETTINGS))
    return text


Name = Annotated[str, _matching(r"[A-Za-z0-9][\w.+-]*", "a name", '"my-project"')]
PypiName = Annotated[
    str, _matching(r"(?a)[^\W_]([\w.-]*[^\W_])?", "a name on PyPI", '"my-package"')
]
VariableName = Annotated[str, _matching(r"[A-Za-z_][A-Za-z0-9_]*", "a variable's name", "CFLAGS")]
CondaSpec = Annotated[str, _matching(r"\w[\w.*<>=!, -]*", "a conda spec", '"cmake>=3.20"')]
KernelName = Annotated[
    str,
    _matching(
        r"[^\s:<>(),]+",
        "a kernel's bare name",
        '"scale_k" or "scale_*", with no namespace, template arguments or parameters',
    ),
]
VersionSpecifier = Annotated[Text, AfterValidator(_specifier)]
Regex = Annotated[str, AfterValidator(_regex)]
RelativePath = Annotated[str, AfterValidator(_inside)]
Glob = Annotated[RelativePath, AfterValidator(_glob)]


class PackageGroup(Section):
    """A `[[packages]]` table: packages to add to the cells where `when` holds."""

    when: Annotated[Condition, AfterValidator(_package_condition)] = Field(
        default=Condition(), description=_WHEN_HELP
    )
    pip: tuple[Annotated[str, AfterValidator(_pip_requirement)], ...] = ()
    conda: tuple[CondaSpec, ...] = ()


class VariableGroup(Section):
    """A `[[build.variables]]` table: the build's variables in the cells where `when` holds."""

    when: Condition = Field(default=Condition(), description=_WHEN_HELP)
    set: dict[VariableName, Annotated[Text, AfterValidator(_template)]] = Field(
        description="${NAME} expands a build setting; $$ is a dollar sign."
    )


class Fixup(Section):
    """A `[[fixups]]` table: replaces each match of `find` with the literal text `replace`."""

    name: str
    reason: str
    when: Condition = Field(default=Condition(), description=_WHEN_HELP)
    files: tuple[Glob, ...] = Field(description="Globs from the top of the checkout.")
    find: Regex = Field(description="A regular expression.")
    replace: str = Field(description="Literal text for each match.")


class Variant(Section):
    """A `[[variants]]` table: another way to build in the same cell, which may use lines that the
    usual build does not. Its variables and fix-ups are those whose `when` names it."""

    name: Name = Field(description='One word, such as "debug".')
    title: str = Field(
        min_length=1, description='Words to follow "with", such as "the other C++ ABI".'
    )
    when: Annotated[Condition, AfterValidator(_variant_condition)] = Field(
        default=Condition(), description=_WHEN_HELP
    )


class BuildSection(Section):
    """The `[build]` table: how a revision is built."""

    command: str = Field(
        description="A shell command. Only what it puts in $STACKBISECT_OUTPUT is kept."
    )
    timeout: float = Field(default=7200, gt=0, description="In seconds.")
    variables: tuple[VariableGroup, ...] = ()
    copied: tuple[Glob, ...] = Field(
        default=(),
        description="Globs of the files that the build installs as they are, at the same path.",
    )
    unused: tuple[Glob, ...] = Field(
        default=(), description="Globs of the files that the build does not read."
    )
    concurrent: bool = Field(
        default=False,
        description="The command writes only in its checkout and its output, so that a search may "
        "build ahead while another build or a probe runs.",
    )


class RunSection(Section):
    """The `[run]` table: how probes find the build. Its paths are inside the build's output."""

    prepend: dict[VariableName, RelativePath] = Field(
        default_factory=dict,
        description="Paths inside the build's output, to put first in these variables.",
    )
    nccl_library: RelativePath | None = Field(
        default=None,
        description="The build is an NCCL, and this file is loaded in place of the cell's.",
    )


class VersionSection(Section):
    """The `version` table: the file and the pattern that give a revision's version."""

    file: RelativePath
    pattern: Regex = Field(
        description="A regular expression whose last group is the version, or whose groups named "
        "major, minor and patch are its parts."
    )


class HeldSection(Section):
    """The `held` table: another project that is built once, so that the probes can run."""

    project: str = Field(description="A shipped project, or a path from this file.")
    revision: Text
    on_request: bool = Field(default=False, description="Only with --hold or --hold-repo.")


class ExplainSection(Section):
    """The `explain` table: the budget of the search for a culprit's lines."""

    trials: int | None = Field(default=None, gt=0, description="The default of --explain-trials.")
    time: float | None = Field(default=None, gt=0, description="The default of --explain-time.")


class TorchRule(Section):
    """A `[[torch-rules]]` table: the torch that some of the project's releases build against."""

    releases: VersionSpecifier = Field(description=f"The project's releases. {RANGE_HELP}")
    torch: VersionSpecifier = Field(description="The only versions that they build against.")
    reason: str = Field(description="Why; it is shown for each cell that is dropped.")


class KernelSection(Section):
    """A `[[kernels]]` table: what some CUDA kernels are for, which gives a finding its meaning."""

    names: tuple[KernelName, ...] = Field(
        min_length=1, description="Names or globs, without namespaces or template arguments."
    )
    role: str = Field(min_length=1, description='What they are, such as "the averaging kernel".')
    if_unloadable: str = Field(
        min_length=1, description="A sentence on what users see where they do not load."
    )
    shown_by: tuple[str, ...] = Field(
        default=(), description="Names, families or globs of probes that then give wrong results."
    )


class Project(Section):
    """A whole project file."""

    name: Name = Field(description='One word, such as "my-project".')
    repository: str | None = Field(default=None, description="A git URL, or a path from this file.")
    pypi: PypiName | None = Field(
        default=None, description="The package whose release archives stand in for the repository."
    )
    probes: tuple[str, ...] = Field(
        default=(), description="Names, families or globs, for when the command line has none."
    )
    needs_torch: bool = Field(
        default=False, description="Drop a matrix's cells that name no torch."
    )
    torch_rules: tuple[TorchRule, ...] = Field(
        default=(), description="Drop a matrix's cells whose torch a release cannot build against."
    )
    version: VersionSection | None = Field(
        default=None, description="Where a revision states its version."
    )
    packages: tuple[PackageGroup, ...] = Field(
        default=(), description="Added to each cell where `when` holds."
    )
    build: BuildSection | None = None
    fixups: tuple[Fixup, ...] = Field(
        default=(), description="Changes to the source before it is built."
    )
    variants: tuple[Variant, ...] = Field(
        default=(), description="Other builds, in which lines like a guilty one are tried."
    )
    kernels: tuple[KernelSection, ...] = Field(
        default=(), description="What the project's CUDA kernels are for, the most telling first."
    )
    run: RunSection = RunSection()
    explain: ExplainSection = ExplainSection()
    held: HeldSection | None = Field(
        default=None, description="Another project that is built once, so that the probes can run."
    )

    @model_validator(mode="after")
    def _check_variants(self) -> Self:
        names = [it.name for it in self.variants]
        conditions = [it.when for it in self.fixups]
        conditions += (it.when for it in (self.build.variables if self.build else ()))
        used = {it.variant for it in conditions if it.variant is not None}
        for name in sorted(used.difference(names)):
            remedy = suggest(name, names) if names else "Declare it in a [[variants]] table."
            raise invalid(f"there is no variant {name!r}", remedy)
        for name in names:
            if names.count(name) > 1:
                raise invalid(f"two variants are named {name!r}", "Rename one.")
            if name not in used:
                remedy = f'Give a fix-up or some variables when = {{ variant = "{name}" }}.'
                raise invalid(f"the variant {name!r} changes nothing", remedy)
        return self

    def packages_for(self, facts: Facts) -> Packages:
        groups = [group for group in self.packages if group.when.holds(facts)]
        return sum((Packages(group.pip, group.conda) for group in groups), Packages())


def load_project(name_or_path: str) -> Project:
    """Reads a shipped project by its name, or a user's file, whose paths start at that file.

    A file with a shipped project's `name` has that project's torch rules, unless it gives its own.
    """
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
        changes["repository"] = _relative_to_file(path, project.repository)
    if project.held and project.held.project not in known:
        held = {"project": _relative_to_file(path, project.held.project)}
        changes["held"] = project.held.model_copy(update=held)
    if known.get(project.name, path) != path and "torch_rules" not in project.model_fields_set:
        changes["torch_rules"] = load_project(project.name).torch_rules
    return project.model_copy(update=changes)


def is_url(location: str) -> bool:
    """Returns whether git takes this for a URL: `scheme://...`, or `host:path`."""
    return bool(re.match(r"[^/]+:", location)) and not Path(location).exists()


def _relative_to_file(file: Path, relative: str) -> str:
    return str((file.parent / Path(relative).expanduser()).resolve())
