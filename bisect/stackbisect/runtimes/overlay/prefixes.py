"""Installs one package, without its dependencies, into a prefix of its own in the cache."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from stackbisect.model.errors import UsageError
from stackbisect.runtimes.overlay.assemble import site_of
from stackbisect.runtimes.overlay.installed import NO_BYTECODE, Installed, UserPython, packages_in
from stackbisect.runtimes.packages import installers
from stackbisect.runtimes.packages.indexes import Indexes
from stackbisect.runtimes.packages.lock import package_name
from stackbisect.storage.cache.entries import fill_once, is_complete
from stackbisect.storage.cache.files import (
    cache_directory,
    content_key,
    work_directory,
)
from stackbisect.suite.credentials import Secrecy, secrecy_of
from stackbisect.system.session_variables import is_incidental

OVERLAYS = "overlays"
_NO_WHEEL = re.compile(r"no usable wheels|building from source is disabled", re.IGNORECASE)
_URL_OF_A_SOURCE = re.compile(r" @ (?!\S+\.whl([?#]|$))")


@dataclass(frozen=True)
class BuildEnvironment:
    """The user's packages as a build may use them. `python` makes it, and returns its Python."""

    key: str
    python: Callable[[], str]


def package_at(prefix: Path) -> Installed:
    return next(iter(packages_in([site_of(prefix)]).values()))


class Prefixes:
    """Installs packages for one Python.

    A wheel serves any environment of that Python. A source archive is built in isolation, as pip
    does it, and again for other variables. If that fails, or leaves out the compiled modules that
    the user's version has, it is built with the user's packages, and serves only beside those.

    With `hashes`, a download must have one of them.
    """

    def __init__(self, python: UserPython, indexes: Indexes, hashes: Sequence[str] = ()) -> None:
        self._python, self._indexes, self._hashes = python, indexes, hashes
        self._origin = [python.abi, indexes.identity, *hashes]
        self._variables = {
            name: value
            for name, value in os.environ.items()
            if not (is_incidental(name) or secrecy_of(name) is Secrecy.SECRET)
        }

    def install(self, pin: str, beside: BuildEnvironment, log: Path) -> Path:
        """Returns the prefix of `NAME==VERSION` or `NAME @ URL`. Raises UsageError if it cannot be
        installed."""
        name = package_name(pin)
        wheel = self._entry(name, pin)
        built = self._built_entries(name, pin, beside)
        if not (any(map(is_complete, built)) or _URL_OF_A_SOURCE.search(pin)):
            try:
                return fill_once(wheel, partial(self._install_wheel, pin, log))
            except UsageError as error:
                if not _NO_WHEEL.search(" ".join(error.cause.split())):
                    raise
        return self._build(name, pin, built, beside, log)

    def _entry(self, name: str, *key: object) -> Path:
        return cache_directory(OVERLAYS) / f"{name}-{content_key(self._origin, *key)}"

    def _built_entries(self, name: str, pin: str, beside: BuildEnvironment) -> tuple[Path, Path]:
        isolated = (pin, self._variables, self._is_compiled(name))
        return self._entry(name, *isolated), self._entry(name, *isolated, beside.key)

    def _build(
        self, name: str, pin: str, entries: tuple[Path, Path], beside: BuildEnvironment, log: Path
    ) -> Path:
        isolated, with_theirs = entries
        if not is_complete(with_theirs):
            with suppress(UsageError):
                return fill_once(isolated, partial(self._build_isolated, name, pin, log))
        return fill_once(with_theirs, partial(self._build_beside, pin, beside, log))

    def _build_isolated(self, name: str, pin: str, log: Path, prefix: Path) -> None:
        # uv would find an earlier build by its name, whatever the variables were.
        self._uv(pin, self._python.executable, prefix, log, ["--no-cache"])
        if self._is_compiled(name) and not _has_compiled_modules(package_at(prefix)):
            raise UsageError(f"{pin} compiled nothing in isolation.", "Build it beside the rest.")

    def _build_beside(self, pin: str, beside: BuildEnvironment, log: Path, prefix: Path) -> None:
        self._uv(pin, beside.python(), prefix, log, ["--no-cache", "--no-build-isolation"])

    def _install_wheel(self, pin: str, log: Path, prefix: Path) -> None:
        installers.drop_damaged_wheels([pin])
        self._uv(pin, self._python.executable, prefix, log, ["--only-binary=:all:"])

    def _is_compiled(self, name: str) -> bool:
        theirs = self._python.packages.get(name)
        return bool(theirs and _has_compiled_modules(theirs))

    def _uv(self, pin: str, python: str, prefix: Path, log: Path, flags: Sequence[str]) -> None:
        where = ["--python", python, "--prefix", str(prefix), *self._indexes.flags]
        env = {**self._indexes.variables, **NO_BYTECODE, "UV_COMPILE_BYTECODE": "0"}
        # `==1.0` would also take the build 1.0+cpu.
        exact = pin if " @ " in pin else pin.replace("==", "===")
        with work_directory() as work:  # A file can hold hashes, and keeps a URL out of `ps`.
            (file := work / "wanted.txt").write_text(" --hash=".join([exact, *self._hashes]))
            installers.uv_pip(["install", "--no-deps", *where, *flags, "-r", str(file)], log, env)


def _has_compiled_modules(package: Installed) -> bool:
    return any(it.endswith(".so") for it in package.files.files())
