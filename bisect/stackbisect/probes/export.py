"""Packs the suite into one file. Every run of it, in a cell or in a user's pod, is of that file."""

from functools import cache
from pathlib import Path

from stackbisect import __version__
from stackbisect.cache import cache_directory, content_key, write_atomically
from stackbisect.probes.base import Probe
from stackbisect.probes.in_cell.settings import DEFAULT_RANKS, Settings

_PACKAGE = Path(__file__).parent / "in_cell"
_HEADER = '''\
#!/usr/bin/env python3
"""The probe suite of stackbisect {version}, for the Python (3.7+) of a stack with torch or Horovod.

Run it with --help. It unpacks the modules below under STACKBISECT_WORK, or a temporary directory.
"""

import importlib
import os
import sys
import tempfile
from pathlib import Path

MODULES = {{}}
'''
_FOOTER = """
if __name__ == "__main__":
    # Ranks on other nodes must see the directory, and a job starts in one that they share.
    shared = "." if "SLURM_JOB_ID" in os.environ and os.access(".", os.W_OK) else None
    parent = os.environ.get("STACKBISECT_WORK") or shared
    with tempfile.TemporaryDirectory(prefix="stackbisect-", dir=parent) as name:
        work = Path(name).resolve()
        for relative, source in MODULES.items():
            file = work / "stackbisect_suite" / relative
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(source, encoding="utf-8")
        sys.path[0] = str(work)
        sys.exit(importlib.import_module("stackbisect_suite.main").main(work, sys.argv[1:]))
"""


@cache
def suite_source() -> str:
    """Each module stays readable, a line to a line."""
    parts = [_HEADER.format(version=__version__)]
    for file in sorted(_PACKAGE.rglob("*.py")):
        lines = file.read_text(encoding="utf-8").splitlines(keepends=True)
        body = "".join(f"    {line!a}\n" for line in lines)
        parts.append(f"MODULES[{file.relative_to(_PACKAGE).as_posix()!r}] = (\n{body})\n")
    return "".join([*parts, _FOOTER])


def suite_file() -> Path:
    """In the cache, so that a logged command can be run again."""
    file = cache_directory("suites") / f"suite-{content_key(suite_source())}.py"
    if not (file.exists() and file.read_bytes() == suite_source().encode()):
        write_atomically(file, suite_source())
    return file


def export_for(probe: Probe, settings: Settings) -> tuple[str, list[str]] | None:
    """The file and its arguments, for a probe that is one of the suite's own checks."""
    if not probe.traits.in_suite:
        return None
    ranks = [] if settings.ranks else [f"--ranks={DEFAULT_RANKS}"]
    return suite_source(), [f"--probe={probe.name}", *ranks, *settings.as_flags()]


def is_exported_suite(file: Path) -> bool:
    opening = _HEADER.partition("{version}")[0].encode()
    with file.open("rb") as stream:
        return stream.read(len(opening)) == opening
