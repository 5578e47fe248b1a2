"""The overlay runtime: the host runtime, with packages laid over a Python that is left as it is.

A lock lists every package that a trial sees. Those that differ from the user's are laid, and those
that it lacks are hidden. Its `base_digest` is the fingerprint of the user's environment.
"""

import copy
import json
import os
import shlex
import shutil
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Protocol

from stackbisect.config.cell import Cell
from stackbisect.model.errors import ExitCode, InfraError, StackbisectError, UsageError
from stackbisect.model.progress import Progress
from stackbisect.model.wording import some_of
from stackbisect.runtimes.base import Contents, Environment, Task
from stackbisect.runtimes.host import HostRuntime, LocalEnvironment, host_contents
from stackbisect.runtimes.overlay import compile_cache
from stackbisect.runtimes.overlay.followers import Followers, conflicts
from stackbisect.runtimes.overlay.installed import (
    NO_BYTECODE,
    Installed,
    Packages,
    UserPython,
    run_assemble,
)
from stackbisect.runtimes.overlay.prefixes import OVERLAYS, BuildEnvironment, Prefixes, package_at
from stackbisect.runtimes.overlay.twins import twins_among
from stackbisect.runtimes.packages.catalog import Release, with_release
from stackbisect.runtimes.packages.indexes import Indexes
from stackbisect.runtimes.packages.lock import Lock, by_name, package_name
from stackbisect.storage.cache.entries import fill_once, is_complete
from stackbisect.storage.cache.files import (
    cache_directory,
    cache_root,
    content_key,
    write_atomically,
)
from stackbisect.system.process import Command, Completed, LineHandler

SETUPTOOLS = "setuptools==75.3.2"  # For a Python that has none; from 3.8.
_BUILD_TOOLS = (SETUPTOOLS, "wheel==0.45.1")
# Only what torch's extensions run, through ninja, goes to the cache.
_COMPILER = """\
#!/bin/sh
case " $* " in *" -MMD -MF "*" -c "*" -o "*) exec {cached} "$@" ;; esac
exec {compiler} "$@"
"""


class EnvironmentChangedError(StackbisectError):
    """The user's environment changed under a run, so its trials cannot be compared."""

    exit_code = ExitCode.INFRASTRUCTURE


@dataclass(frozen=True)
class _Overlay(LocalEnvironment):
    runtime: "OverlayRuntime"

    def run(
        self, task: Task, log: Path | None = None, on_line: LineHandler | None = None
    ) -> Completed:
        completed = super().run(task, log, on_line)
        self.runtime.raise_if_changed()
        return completed

    def wrap_command(self, task: Task, with_gpus: bool = False) -> Command:
        self.runtime.raise_if_changed()
        return super().wrap_command(task, with_gpus)


class Supply(Protocol):
    """Has the packages of some pins, which are then not asked of the indexes."""

    def has(self, pin: str) -> bool: ...

    def prefix(self, pin: str, beside: BuildEnvironment, log: Path) -> Path:
        """Returns where it is installed. Raises UsageError if it cannot be."""

    def index_flags(self, pin: str) -> list[str]:
        """Returns the flags, without credentials, with which pip finds that package."""


class OverlayRuntime(HostRuntime):
    """Makes overlays on one Python.

    The `subjects` are the packages under test. They are laid even at the user's own version, which
    may have been edited, and nothing that is ahead of them on Python's path is imported for them.
    Where a check starts the Python of one of the `other_prefixes`, it gets the overlay's too.
    """

    def __init__(
        self,
        python: UserPython,
        indexes: Indexes,
        subjects: Collection[str],
        supply: Supply | None = None,
        other_prefixes: Sequence[str] = (),
    ) -> None:
        self._other_prefixes = other_prefixes
        self.python, self.subjects, self._supply = python, frozenset(subjects), supply
        self.theirs = python.packages
        self._start: Lock | None = None
        self._code = python.code(self.subjects)
        self.fingerprint = self._code.fingerprint
        self._indexes, self._prefixes = indexes, Prefixes(python, indexes)
        self._only_here: set[str] = set()
        self._read: dict[Path, Installed] = {}

    @property
    def own_lock(self) -> Lock:
        """The packages that a search starts from, which `theirs` describes: the user's as they
        are, unless the runtime comes from `starting_at`."""
        return self._start or self._contents.lock

    def starting_at(self, lock: Lock, log: Path) -> "OverlayRuntime":
        """Returns a runtime whose searches start from the packages of that lock."""
        moved = copy.copy(self)
        moved._start = replace(self._contents.lock, pip=lock.pip)
        moved.theirs = self.packages(lock, log)
        return moved

    def releases(self, name: str, ends: Collection[str] = ()) -> list[Release]:
        """Returns a package's releases. If one of the `ends` is the user's version and no index has
        that, it is among them, and is tested as it is installed."""
        theirs = self.python.packages.get(name)
        known = self._indexes.releases(name)
        if supply := self._supply:
            return _with_supplied(known, [it for it in ends if supply.has(f"{name}=={it}")])
        if theirs and theirs.version in ends and theirs.version not in [r.version for r in known]:
            self._only_here.add(theirs.pin)
            return with_release(known, Release(theirs.version, final=False))
        return known

    def lock_with(
        self, pin: str, log: Path, before: datetime | None = None, preferred: Sequence[str] = ()
    ) -> Lock:
        """Returns the user's packages with `pin`, and with what must follow it.

        Followers are taken as they were `before` that time if they can be, and as in `preferred` if
        those fit. Raises UsageError if the package cannot be installed.
        """
        own = self.own_lock
        if pin in self._only_here:
            return own
        question = [self.fingerprint, self._indexes.identity, pin, str(before), preferred]
        question += [own.pip] if self._start else []
        answer = cache_directory("locks") / f"over-{content_key(question)}.json"
        with suppress(OSError, ValueError):  # So that a resumed run gets the same environments.
            return _with_pins(own, json.loads(answer.read_bytes()))
        subject = self._package(self._install([pin], log)[0])
        followers = Followers(
            self.python, self.theirs, self._indexes, subject, log, before, preferred
        )
        pins = [pin, *self._follow(followers, pin, log)]
        write_atomically(answer, json.dumps(pins))
        return _with_pins(own, pins)

    def laid(self, lock: Lock) -> list[str]:
        """Returns the pins of the lock that do not come from the user's environment. The twin of a
        package that is left out is among them, since its files go with that package's."""
        own = self._contents.lock.pip
        laid = [
            pin
            for name, pin in lock.pins.items()
            if pin not in own or (name in self.subjects and pin not in self._only_here)
        ]
        if (supply := self._supply) and (removed := self.python.packages.keys() - lock.pins.keys()):
            twins = {lock.pins.get(it, "") for it, other in self._twins if other in removed}
            laid += sorted(filter(supply.has, twins - {*laid}))
        return laid

    def to_reproduce(self, lock: Lock) -> dict[str, list[str]]:
        """Returns what a reproducer installs, with pip's flags for each pin. Where the Python was
        made in the cache, that includes its own packages, since the reader may not have it."""
        pins = self.laid(lock)
        if Path(self.python.prefix).is_relative_to(cache_root().resolve()):
            own = (it for it in self.python.packages.values() if not (it.local or it.by_conda))
            pins = sorted({*pins, *(it.pin for it in own if it.pin in lock.pip)})
        added = self._indexes.flags_of_added
        return {pin: self._supply.index_flags(pin) if self._supply else added for pin in pins}

    def packages(self, lock: Lock, log: Path) -> Packages:
        """Returns the packages that a trial sees under this lock."""
        theirs = {name: it for name, it in self.python.packages.items() if name in lock.pins}
        laid = map(self._package, self._install(self.laid(lock), log))
        return theirs | {it.name: it for it in laid}

    def hiding_flags(self, lock: Lock, log: Path) -> list[str]:
        """Returns the flags of assemble.py that say what the lock's overlay does to the user's
        packages."""
        laid = [*map(self._package, self._install(self.laid(lock), log))]
        removed = sorted(self.python.packages.keys() - lock.pins.keys())
        return [*(f"--subject={it}" for it in sorted(self.subjects)), *self._flags(laid, removed)]

    def prepare(
        self, cell: Cell, progress: Progress, log: Path, lock: Lock | None = None
    ) -> Environment:
        if lock is None:
            return LocalEnvironment(self._contents, sealed=False)
        with progress.activity(f"installing the packages of {cell.id}"):
            prefixes = self._install(self.laid(lock), log)
            root = self._assemble(prefixes, self.hiding_flags(lock, log), log)
        facts, own = json.loads((root / "overlay.json").read_bytes()), self._contents
        versions = {name: it for name, it in own.versions.items() if name != "torch"}
        if torch := self.packages(lock, log).get("torch"):
            versions["torch"] = torch.version
        contents = replace(
            own,
            key=content_key(own.key, root.name),
            lock=replace(own.lock, pip=lock.pip),
            versions=versions,
            variables=self._variables(root),
            python=str(root / "bin/python"),
            laid=tuple(facts["modules"]),
            replaced=facts["replaced"],
            under=self.python.executable,
        )
        return _Overlay(contents, False, self)

    def raise_if_changed(self) -> None:
        if changed := self.python.code(self.subjects).changes_since(self._code):
            raise EnvironmentChangedError(
                f"The packages of {self.python.executable} changed during the run, so its trials "
                f"cannot be compared: {some_of(changed)}.",
                "Start the command again. Until it ends, neither you nor the check may install or "
                "edit packages there.",
            )

    @cached_property
    def _twins(self) -> set[tuple[str, str]]:
        return twins_among(self.python.packages.values())

    @cached_property
    def _contents(self) -> Contents:
        pins = tuple(sorted(it.pin for it in self.python.packages.values()))
        version = self.python.markers["python_full_version"]
        contents = host_contents(self.python.executable, version, pins)
        lock = replace(contents.lock, base_digest=self.fingerprint)
        return replace(contents, key=content_key(contents.key, self.fingerprint), lock=lock)

    def _follow(self, followers: Followers, pin: str, log: Path) -> list[str]:
        """Returns the pins that follow. A companion stays if no release of it fits, unless it has
        nightlies too: a day that lacks its one cannot be tested."""
        theirs, own = self.theirs, self.own_lock
        companions, tried = set[str](), {name for name, it in theirs.items() if it.local}
        pins = followers.pins(companions)
        while True:
            packages = self.packages(_with_pins(own, [pin, *pins.values()]), log)
            objecting = {name for name, _ in conflicts(packages, self.python.markers, theirs)}
            waiting = sorted(it for it in objecting - tried if packages[it] is theirs.get(it))
            if not waiting:
                return list(pins.values())
            tried.add(waiting[0])
            try:
                pins = followers.pins({*companions, waiting[0]})
                companions.add(waiting[0])
            except UsageError as error:
                if followers.in_step(waiting[0]):
                    raise UsageError(f"No nightly of {waiting[0]} fits.", error.remedy) from error

    def _package(self, prefix: Path) -> Installed:
        if prefix not in self._read:
            self._read[prefix] = package_at(prefix)
        return self._read[prefix]

    def _install(self, pins: Sequence[str], log: Path) -> list[Path]:
        def install(pin: str) -> Path:
            beside = self._build_environment(package_name(pin), pins, log)
            if self._supply and self._supply.has(pin):
                return self._supply.prefix(pin, beside, log)
            return self._prefixes.install(pin, beside, log)

        return [*map(install, pins)]

    def _build_environment(self, name: str, pins: Sequence[str], log: Path) -> BuildEnvironment:
        """Returns where `name` is built if it needs the user's packages: those of them that `pins`
        replace are at their new versions."""
        theirs = self.python.packages
        others = {other: pin for other, pin in by_name(pins).items() if other != name}
        moved = sorted(pin for other, pin in others.items() if other in theirs)
        tools = [it for it in _BUILD_TOOLS if package_name(it) not in {*theirs, name}]

        def python() -> str:
            prefixes = self._install([*moved, *tools], log)
            flags = self._flags([*map(self._package, prefixes)], [name])
            return str(self._assemble(prefixes, flags, log) / "bin/python")

        return BuildEnvironment(content_key(self.fingerprint, moved), python)

    def _flags(self, laid: Sequence[Installed], removed: Sequence[str]) -> list[str]:
        libraries = {it.name for it in laid if any(".so" in file for file in it.files.files())}
        relinked = [
            name
            for name, package in self.python.packages.items()
            if not libraries.isdisjoint(package_name(it.name) for it in package.requires)
        ]
        named = {"removed": removed, "relinked": relinked}
        return [f"--{flag}={name}" for flag, names in named.items() for name in names]

    def _assemble(self, prefixes: Sequence[Path], flags: Sequence[str], log: Path) -> Path:
        arguments = [*flags, *(f"--laid={it}" for it in prefixes)]
        arguments += [f"--covered={it}" for it in self._other_prefixes]
        arguments.append(f"--bytecode={self._shared('bytecode')}")
        compiler = _compiler()
        programs = sorted(Path(compile_cache.__file__).parent.glob("*.py"))
        key = [self.fingerprint, arguments, compiler, [it.read_text() for it in programs]]
        key += [[*map(str, self.python.path)], os.environ.get("PATH")]
        entry = cache_directory(OVERLAYS) / f"overlay-{content_key(key)}"
        objects = self._shared("objects")

        def fill(root: Path) -> None:
            done = run_assemble(self.python.executable, "assemble", str(root), *arguments, log=log)
            self.raise_if_changed()
            if not done.ok:
                raise InfraError(f"No overlay could be made: {done.last_lines(1)}", f"See {log}.")
            if compiler:
                _write_compiler(root, compiler, objects)

        return fill_once(entry, fill)

    def _shared(self, kind: str) -> Path:
        """Returns a directory of compiled code, in which each file is named by its content."""
        entry = cache_directory(OVERLAYS) / f"{kind}-{content_key(self.python.abi)}"
        return entry if is_complete(entry) else fill_once(entry, lambda _: None)

    def _variables(self, root: Path) -> Mapping[str, str]:
        variables = {**os.environ, **NO_BYTECODE, "VIRTUAL_ENV": str(root)}
        # Or `uv run` would install the project's own lock, in a venv of its own.
        variables |= {"UV_PROJECT_ENVIRONMENT": str(root), "UV_NO_SYNC": "1"}
        searched, own = os.get_exec_path(), str(Path(self.python.executable).parent)
        first = [str(root / "bin"), *[own] * (own not in searched)]
        for compiler in (root / "compilers").glob("*"):
            if variables.get("CXX"):
                variables["CXX"] = str(compiler)
            else:
                first.append(str(compiler.parent))
        variables["PATH"] = ":".join([*first, *searched])
        given = filter(None, [variables.get("PYTHONPATH")])
        variables["PYTHONPATH"] = ":".join([str(root / "startup"), *given])
        return variables


def _with_supplied(known: list[Release], ends: Collection[str]) -> list[Release]:
    """Returns the releases with the `ends` that the indexes lack. If they lack both, theirs is
    another package of that name."""
    versions = {it.version.partition("+")[0] for it in known}
    if ends and versions.isdisjoint(it.partition("+")[0] for it in ends):
        return []
    for end in sorted(set(ends) - {it.version for it in known}):
        known = with_release(known, Release(end, final=False))
    return known


def _with_pins(lock: Lock, pins: Sequence[str]) -> Lock:
    return lock.altered(pip=tuple(sorted((lock.pins | by_name(pins)).values())))


def _compiler() -> str | None:
    """Returns the C++ compiler that torch's extensions use, if it is one program."""
    return shutil.which(os.environ.get("CXX") or "c++")


def _write_compiler(root: Path, compiler: str, objects: Path) -> None:
    (folder := root / "compilers").mkdir()
    program = shutil.copy(compile_cache.__file__, root)
    cached = shlex.join(map(str, [root / "bin/python", "-IBS", program, objects, root, compiler]))
    wrapper = folder / Path(compiler).name
    wrapper.write_text(_COMPILER.format(cached=cached, compiler=shlex.quote(compiler)))
    wrapper.chmod(0o755)
