"""A revision that is a built wheel is installed, where any other is compiled."""

import platform
import zipfile
from fnmatch import fnmatchcase
from pathlib import Path

from packaging.tags import compatible_tags, cpython_tags
from packaging.utils import parse_wheel_filename

from stackbisect.observation import Observation, Verdict
from stackbisect.runtimes.base import Contents
from stackbisect.sources.snapshots import WHEEL_FOLDER


def wheel_in(checkout: Path) -> Path | None:
    return next((checkout / WHEEL_FOLDER).glob("*.whl"), None)


def install_wheel(wheel: Path, output: Path, contents: Contents) -> Observation | None:
    """Laid out as by `pip install --no-deps --target`. Returns the failure, if there was one."""
    import installer  # It is slow to import.
    from installer.destinations import SchemeDictionaryDestination
    from installer.exceptions import InstallerError
    from installer.sources import WheelFile

    if reason := why_unsuitable(wheel.name, contents.versions.get("python"), platform.machine()):
        return Observation(Verdict.NOT_RUN, reason)
    places = {"purelib": "", "platlib": "", "data": "", "scripts": "bin", "headers": "include"}
    scheme = {name: str(output / place) for name, place in places.items()}
    try:
        with WheelFile.open(wheel) as source:
            source.validate_record()
            destination = SchemeDictionaryDestination(scheme, contents.python, "posix")
            installer.install(source, destination, {})
    except (InstallerError, ValueError, KeyError, FileExistsError, zipfile.BadZipFile) as error:
        summary = f"the wheel cannot be installed: {str(error)[:300]}"
        return Observation(Verdict.BUILD_FAILED, summary, "build-failed: the wheel is damaged")
    return None


def why_unsuitable(name: str, python: str | None, machine: str) -> str | None:
    tags = parse_wheel_filename(name)[3]
    platforms = [it.platform for it in tags if fnmatchcase(it.platform, f"*linux*_{machine}")]
    if not platforms and all(it.platform != "any" for it in tags):
        return f"{name} is not for Linux on {machine}"
    if python is None:
        return None
    version = [int(part) for part in python.split(".")[:2]]
    interpreter = "cp{}{}".format(*version)
    abis = [interpreter, f"{interpreter}m"]
    suitable = {
        *cpython_tags(version, abis, platforms or ["any"]),
        *compatible_tags(version, interpreter, platforms or ["any"]),
    }
    return f"{name} is not for Python {python}" if suitable.isdisjoint(tags) else None
