"""Writes the result.json of a run with many checks."""

import json
from collections.abc import Mapping
from pathlib import Path

from stackbisect.cache import write_atomically
from stackbisect.report.file_names import RESULT

_MOST_INDENTED = 2000  # Python indents JSON several times as slowly, and no one reads so much.


def write_result(run: Path, document: Mapping[str, object], checks: int) -> None:
    text = json.dumps(document, indent=1 if checks <= _MOST_INDENTED else None)
    write_atomically(run / RESULT, f"{text}\n")
