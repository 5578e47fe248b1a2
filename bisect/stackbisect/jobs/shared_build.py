"""One build for environments that differ only in packages which the build has no need of.

That is not taken on trust: the build is made in an environment that lacks those packages.
"""

import os
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from stackbisect.cache import cache_directory, content_key, fill_once
from stackbisect.errors import UsageError
from stackbisect.runtimes.lock import Lock, package_name
from stackbisect.runtimes.nearby import requirements, with_all_they_need


def build_lock(
    lock: Lock, needed: Sequence[str], added: Sequence[str], moving: Collection[str], log: Path
) -> Lock | None:
    """`lock` without the `moving` PyPI packages, nor those that are there only because of them.
    None if the build's environment would not be the less for it.

    `needed` is what the project asks for, and `added` what the cell does.
    """
    if not (lock.conda and lock.pins.keys() & set(moving)):
        return None
    try:
        needs = requirements(lock, [*needed, *added], log)
    except UsageError:  # Nothing is known of packages that do not fit together.
        return None
    names = map(package_name, added)
    still = [name for name in names if with_all_they_need([name], needs).isdisjoint(moving)]
    kept = with_all_they_need([*map(package_name, needed), *still], needs)
    if kept & set(moving):
        return None
    return lock.altered(pip=tuple(pin for name, pin in lock.pins.items() if name in kept))


def for_python(built: Path, there: str, here: str) -> Path:
    """The build, with scripts that start the Python `here` where they would start that `there`."""
    scripts = [it for it in built.glob("*/*") if there != here and _starts(it, there)]
    if not scripts:
        return built

    def fill(copy: Path) -> None:
        shutil.copytree(built, copy, symlinks=True, copy_function=_link, dirs_exist_ok=True)
        for script in scripts:
            (mine := copy / script.relative_to(built)).unlink()
            mine.write_bytes(script.read_bytes().replace(os.fsencode(there), os.fsencode(here)))
            shutil.copymode(script, mine)

    return fill_once(cache_directory("lent") / content_key(str(built), here), fill)


def _starts(file: Path, python: str) -> bool:
    if file.is_symlink() or not file.is_file() or not os.access(file, os.X_OK):
        return False
    with file.open("rb") as opened:
        start = opened.read(2048)
    return start.startswith(b"#!") and os.fsencode(python) in start


def _link(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)
