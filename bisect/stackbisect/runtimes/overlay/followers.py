"""Decides what must move when a package is laid over an environment.

A follower is a dependency that is missing or that the package rules out, or a companion: an
installed package that rules out what has moved. uv solves for them. It is shown each package that
stays as a wheel with nothing but metadata, so that no index has to have that version.
"""

import re
import zipfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from stackbisect.model.errors import UsageError
from stackbisect.runtimes.overlay.installed import (
    NO_BYTECODE,
    Installed,
    Packages,
    UserPython,
    is_met,
)
from stackbisect.runtimes.packages import installers
from stackbisect.runtimes.packages.indexes import Indexes
from stackbisect.runtimes.packages.lock import by_name, package_name
from stackbisect.storage.cache.files import work_directory


def conflicts(
    packages: Packages, markers: Mapping[str, str], *sides: Packages
) -> list[tuple[str, str]]:
    """Returns each package with the name of one that it needs and lacks, or rules out.

    What a package lacks in the one of the `sides` that it comes from does not count.
    """
    return [
        (name, package_name(requirement.name))
        for name, package in packages.items()
        for requirement in package.needs(markers)
        if not is_met(requirement, packages)
        and not any(it.get(name) is package and not is_met(requirement, it) for it in sides)
    ]


@dataclass(frozen=True)
class Followers:
    """Solves for what follows `subject` in a Python that has the packages `theirs`.

    Followers are taken as they were `before` that time if they can be, and as in `preferred` if
    those fit. They meet the `constraints`.
    """

    python: UserPython
    theirs: Packages
    indexes: Indexes
    subject: Installed
    log: Path
    before: datetime | None = None
    preferred: Sequence[str] = ()
    constraints: Sequence[str] = ()

    def pins(self, companions: Collection[str]) -> dict[str, str]:
        """Returns the pins that move for the subject and these companions, by name. Raises
        UsageError if none fit."""
        theirs = self.theirs
        own = self.subject.needs(self.python.markers)
        if not companions and all(is_met(it, theirs) and not it.extras for it in own):
            return {}
        ruled_out = {package_name(it.name) for it in own if not is_met(it, theirs)}
        with work_directory() as work:
            solver = _Solver(self, companions, {*ruled_out, *companions}, work)
            free = solver.fewest_to_free()
            pins = solver.solve(free)
            fitting = [pin for pin in pins.values() if pin in self.preferred]
            if self.before and len(fitting) < len(pins):
                with suppress(UsageError):
                    pins = solver.solve_as_of(self.before, free, fitting)
        return {name: pin for name, pin in pins.items() if not _is_installed(pin, theirs)}

    def in_step(self, companion: str) -> str | None:
        """Returns the requirement for a companion that has nightlies beside the subject's."""
        return self.indexes.in_step(companion, self.subject.version)


class _Solver:
    """Asks uv. The installed packages `surely` cannot stay."""

    def __init__(
        self, wanted: Followers, companions: Collection[str], surely: set[str], work: Path
    ) -> None:
        self._wanted, self._companions, self._work = wanted, sorted(companions), work
        self._asked = [wanted.in_step(name) or name for name in self._companions]
        self._theirs, markers = wanted.theirs, wanted.python.markers
        (stubs := work / "installed").mkdir()
        self._stubs = {}
        for name, package in self._theirs.items():
            broken = [it for it in package.needs(markers) if not is_met(it, self._theirs)]
            kept = [it for it in package.requires if it not in broken]
            if name != wanted.subject.name and _is_valid(package.version):
                self._stubs[name] = _write_stub(package, kept, stubs)
        self._subject = _write_stub(wanted.subject, wanted.subject.requires, work)
        self._surely = surely
        self._solved: dict[frozenset[str], dict[str, str]] = {}

    def fewest_to_free(self) -> set[str]:
        """Returns the installed packages that cannot stay, which are as few as will do."""
        surely = self._surely
        with suppress(UsageError):
            self.solve(surely)
            return surely
        loose = self._solve_loosely()
        free = surely | {name for name, it in loose.items() if not _is_installed(it, self._theirs)}
        for name in sorted((free - surely) & self._stubs.keys()):
            with suppress(UsageError):
                self.solve(free - {name})
                free.remove(name)
        return free

    def solve(self, free: Collection[str]) -> dict[str, str]:
        """Returns pins for the packages that are `free` to move, or new, and that are needed."""
        if (key := frozenset(free)) not in self._solved:
            self._solved[key] = self._compile(free, self._wanted.indexes.flags)
        return self._solved[key]

    def solve_as_of(
        self, before: datetime, free: Collection[str], pins: Sequence[str]
    ) -> dict[str, str]:
        """Returns the same as it was at that time, but with these pins."""
        # A loose file has no date, and would hide the index's file of its version.
        sources = replace(self._wanted.indexes, links=()).flags
        return self._compile(free, [*sources, *installers.dated(before, [*by_name(pins)])], pins)

    def _solve_loosely(self) -> dict[str, str]:
        """Returns pins with every package free, and at its installed version where that fits."""
        surely = self._surely
        free = surely | {name for name in self._stubs if not self._theirs[name].local}
        sources = self._wanted.indexes.flags
        with suppress(UsageError):  # No builds: one would take a stub for its setuptools.
            stubs = [f"--find-links={(self._work / 'installed').as_uri()}", "--only-binary=:all:"]
            return self._compile(free, [*sources, *stubs])
        return self.solve(
            surely | {it for it in free - surely if "+" not in self._theirs[it].version}
        )

    def _compile(
        self, free: Collection[str], given: Sequence[str], pins: Sequence[str] = ()
    ) -> dict[str, str]:
        wanted, subject = self._wanted, self._wanted.subject.name
        asked, held, pinned = (self._work / name for name in ("asked", "held", "pinned.txt"))
        asked.write_text("\n".join([f"{subject} @ {self._subject.as_uri()}", *self._asked]))
        stay = (f"{name} @ {it.as_uri()}" for name, it in self._stubs.items() if name not in free)
        held.write_text("\n".join([*stay, *pins, *wanted.constraints]))
        loose = (name for name in self._stubs if name in free and name not in self._surely)
        staying = {name: self._theirs[name].pin for name in loose}
        # uv prefers what its output file has.
        pinned.write_text("\n".join((by_name(wanted.preferred) | staying).values()))
        flags = ["--python", wanted.python.executable, "--constraints", str(held)]
        flags += ["--no-header", "--no-annotate", "--output-file", str(pinned)]
        # Or uv would go back, building each, to a companion so old that it asks for nothing.
        flags += [f"--only-binary={name}" for name in self._companions]
        env = {**wanted.indexes.variables, **NO_BYTECODE}
        try:
            installers.uv_pip(["compile", str(asked), *flags, *given], wanted.log, env)
        except UsageError as error:
            raise UsageError(re.sub(r" @ file:\S+", "", error.cause), error.remedy) from error
        return by_name(it for it in pinned.read_text().splitlines() if " @ " not in it and it)


def _is_valid(version: str) -> bool:
    try:
        return bool(Version(version))
    except InvalidVersion:
        return False


def _is_installed(pin: str, packages: Packages) -> bool:
    there = packages.get(package_name(pin))
    if there is None or not _is_valid(there.version):
        return False
    return Version(there.version) == Version(pin.partition("==")[2])


def _write_stub(package: Installed, requires: Iterable[Requirement], directory: Path) -> Path:
    """Writes a wheel that has the package's name and version and these requirements."""
    package = replace(package, version=str(Version(package.version)))
    stem = f"{package.name.replace('-', '_')}-{package.version}"
    lines = ["Metadata-Version: 2.1", f"Name: {package.name}", f"Version: {package.version}"]
    listed = [str(it) for it in requires if not it.url]
    extras = {extra for it in listed for extra in re.findall(r'extra == "([\w.-]+)"', it)}
    lines += [f"Provides-Extra: {extra}" for extra in sorted(extras)]
    lines += [f"Requires-Dist: {it}" for it in listed]
    with zipfile.ZipFile(file := directory / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines))
    return file
