"""Asks a Python project's build backend what the project needs."""

import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.metadata import parse_email

from stackbisect.model.errors import StackbisectError, UsageError
from stackbisect.runtimes.packages import installers
from stackbisect.runtimes.packages.indexes import configured_indexes
from stackbisect.storage.cache.files import work_directory
from stackbisect.system.process import Command, run
from stackbisect.system.redaction import redact

_SECONDS = 600


@dataclass(frozen=True)
class Declared:
    """A project's requirements with their markers, those of its build, and its range of Pythons."""

    requirements: Sequence[str] = ()
    for_building: Sequence[str] = ()
    python: str = ""


def ask_backend(checkout: Path, python: str) -> Declared:
    """Runs the backend's metadata hook in a private checkout. Raises UsageError if that fails.

    It first runs in `python` as that is, since a setup.py may import a torch that it does not
    declare, and else in an empty environment that gets what the backend asks for.
    """
    # The backend's warnings, which `build` repeats, are for the project's authors.
    with work_directory() as work, warnings.catch_warnings(action="ignore"):
        try:
            return _ask(checkout, python, work / "first", lambda _: None)
        except StackbisectError:
            environment = work / "environment"
            _run([python, "-m", "venv", "--without-pip", str(environment)], str(work))
            own = str(environment / "bin/python")
            indexes = configured_indexes(Path(python).parent.parent, "")

            def install(requirements: Sequence[str]) -> None:
                if requirements:
                    arguments = ["install", "--python", own, *indexes.flags, "--", *requirements]
                    installers.uv_pip(arguments, work / "log", indexes.variables)

            return _ask(checkout, own, work / "second", install)


def _ask(
    checkout: Path, python: str, output: Path, install: Callable[[Sequence[str]], None]
) -> Declared:
    from build import BuildBackendException, BuildException, ProjectBuilder  # Slow to import.

    try:
        builder = ProjectBuilder(checkout, python, _run)
        install(needs := sorted(builder.build_system_requires))
        install(more := sorted(builder.get_requires_for_build("wheel")))
        metadata = Path(builder.metadata_path(output), "METADATA").read_bytes()
    except (BuildException, BuildBackendException, OSError) as error:
        cause = getattr(error, "exception", error)
        text = cause.cause if isinstance(cause, StackbisectError) else str(error)
        raise UsageError(text, "") from error
    fields = parse_email(metadata)[0]
    return Declared(
        fields.get("requires_dist", ()), [*needs, *more], fields.get("requires_python", "")
    )


def _run(
    cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None
) -> None:
    """Runs a hook as `pyproject_hooks` asks, with a deadline, and with no bytecode written."""
    variables = {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONPATH": "", **(extra_environ or {})}
    completed = run(Command(cmd, _SECONDS, Path(cwd or os.curdir), variables))
    if not completed.ok:
        errors = re.findall(
            r"(?m)^(?:[\w.]+(?:Error|Exception|Warning)|error): .*", completed.output
        )
        raise UsageError(redact(errors[-1]) if errors else completed.last_lines(1), "")
