"""Keeps credentials out of logs, journals, locks and reports."""

import re

_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s'\"\\]+@")
_CONDA_TOKEN = re.compile(r"(?<=/t/)[\w-]{16,}(?=/)")
_SECRET_VARIABLE = re.compile(
    r"\b([A-Z0-9_]*(?:TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY)[A-Z0-9_]*=)[^\s'\"\\]+"
)


def redact(text: str) -> str:
    text = _URL_CREDENTIALS.sub("***@", text)
    return _SECRET_VARIABLE.sub(r"\1***", _CONDA_TOKEN.sub("***", text))
