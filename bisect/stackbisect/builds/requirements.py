"""Reads what a Python project needs in order to build, to run and to run its tests."""

import json
import re
import shutil
import sys
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from stackbisect.builds.backend import Declared, ask_backend
from stackbisect.config.project import Project
from stackbisect.model.errors import UsageError
from stackbisect.model.progress import Progress
from stackbisect.sources.repository import Repository
from stackbisect.sources.source import open_source
from stackbisect.storage.cache.files import work_directory
from stackbisect.system.text import decode

_ASKED_FOR = frozenset(["dependencies", "optional-dependencies", "requires-python"])
_OF_PACKAGING = re.compile(r"setup\.(py|cfg)|pyproject\.toml|.*requirements.*\.(txt|in)")
_EXTRA = re.compile(r'extra == "([^"]*)"')
_FOR_TESTS = ("test", "tests", "testing", "dev")
_FILES_OF_AN_EXTRA = ("requirements-{}", "requirements_{}", "requirements/{}", "{}-requirements")


class PythonProject:
    """The packaging files of a checkout. It knows what pyproject.toml says, until `ask_backend`."""

    def __init__(self, top: Path) -> None:
        try:
            self._tables = tomllib.loads(text_of(top / "pyproject.toml"))
        except tomllib.TOMLDecodeError as error:
            cause = f"{top / 'pyproject.toml'} is not valid TOML: {error}."
            raise UsageError(cause, "Correct it.") from error
        self._top, self._project = top, _table(self._tables, "project")
        self.name = canonicalize_name(str(self._project.get("name", "")))
        extras = _table(self._project, "optional-dependencies")
        optional = (_in_extra(it, name) for name in extras for it in parsed(_listed(extras, name)))
        self.declared = Declared(
            [*_listed(self._project, "dependencies"), *optional],
            _listed(_table(self._tables, "build-system"), "requires"),
            ",".join(_listed(self._project, "requires-python")),
        )

    @property
    def is_package(self) -> bool:
        # Many projects have a pyproject.toml or a setup.cfg only for their tools' settings.
        return (
            bool({"project", "build-system"} & self._tables.keys())
            or (self._top / "setup.py").is_file()
            or "[metadata]" in text_of(self._top / "setup.cfg")
        )

    def ask_backend(self, progress: Progress) -> None:
        """Takes the requirements from the build backend, where pyproject.toml leaves them to it.

        It runs in a copy of the checkout, since it writes where it runs.
        """
        is_static = self._project and _ASKED_FOR.isdisjoint(_listed(self._project, "dynamic"))
        if is_static or not self.is_package:
            return
        source = open_source(Project(name="project"), progress, str(self._top))
        python = shutil.which("python") or shutil.which("python3") or sys.executable
        listing = ("ls-files", "--cached", "--others", "--exclude-standard")
        with work_directory() as work, progress.activity("asking the build backend"):
            source.check_out(source.resolve(None), copy := work / self._top.name)
            for name in filter(_OF_PACKAGING.fullmatch, Repository(self._top).records(*listing)):
                if (self._top / name).is_file():  # It may have changes that are not committed.
                    (copy / name).parent.mkdir(parents=True, exist_ok=True)
                    (copy / name).unlink(missing_ok=True)
                    shutil.copyfile(self._top / name, copy / name)
            self.declared = ask_backend(copy, python)

    def to_run(self) -> list[Requirement]:
        """Returns the dependencies, or if none is declared, those of requirements.txt."""
        return self._of_extra("") or parsed(self._lines("requirements"))

    def to_test(self) -> list[Requirement]:
        """Returns the packages of the extra, the dependency group or the file that is for tests."""
        for name in _FOR_TESTS:
            listed = _listed(_table(self._tables, "dependency-groups"), name)
            listed += (line for it in _FILES_OF_AN_EXTRA for line in self._lines(it.format(name)))
            if found := [*self._of_extra(name), *parsed(listed)]:
                own = [it for it in found if canonicalize_name(it.name) == self.name]
                extras = (canonicalize_name(extra) for it in own for extra in it.extras)
                return [*found, *(it for extra in extras for it in self._of_extra(extra))]
        return []

    def _of_extra(self, extra: str) -> list[Requirement]:
        """Returns the requirements of an extra, or with "" of none, with their other markers."""
        found = []
        for requirement in parsed(self.declared.requirements):
            plain, _, marker = str(requirement).partition(";")
            if extra in ([str(canonicalize_name(it)) for it in _EXTRA.findall(marker)] or [""]):
                rest = _EXTRA.sub("", marker).strip().removesuffix(" and").removeprefix("and ")
                found += parsed([f"{plain}; {rest}"]) or parsed([plain])
        return found

    def _lines(self, stem: str) -> list[str]:
        return [it.partition(" #")[0] for it in text_of(self._top / f"{stem}.txt").splitlines()]


def parsed(lines: Iterable[str]) -> list[Requirement]:
    """Parses requirement lines, and skips comments, pip's options and URLs."""
    found = []
    for line in lines:
        with suppress(InvalidRequirement):
            found.append(Requirement(line.removesuffix("\\").strip()))
    return [requirement for requirement in found if not requirement.url]


def text_of(file: Path) -> str:
    """Returns the file's text, or "" if there is no such file."""
    return decode(file.read_bytes()) if file.is_file() else ""


def _table(tables: dict[str, Any], name: str) -> dict[str, Any]:
    table = tables.get(name)
    return table if isinstance(table, dict) else {}


def _listed(table: dict[str, Any], key: str) -> list[str]:
    value = table.get(key, [])
    return [str(it) for it in value] if isinstance(value, list) else [str(value)]


def _in_extra(requirement: Requirement, extra: str) -> str:
    plain, _, marker = str(requirement).partition(";")
    return f"{plain}; {f'({marker}) and ' if marker else ''}extra == {json.dumps(extra)}"
