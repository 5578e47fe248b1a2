"""Text from a commit, a path or a log stays text on a terminal and in a CI service's log."""

import re

from stackbisect.redaction import redact

# Control characters, line and direction overrides, and what UTF-8 or XML cannot hold.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
# GitHub obeys `::name::` at a line's start and `##[name]` anywhere; Azure, `##vso[name]`.
_COMMAND_AT_START = re.compile(r"^([^\S\n]*)(?=::)", re.MULTILINE)
_COMMAND_ANYWHERE = re.compile(r"(##(?:vso|teamcity)?)\[")


def plain(text: str) -> str:
    """Without credentials, and with no control characters but the tab and the newline."""
    return _UNPRINTABLE.sub("?", redact(text))


def printable(text: str) -> str:
    """Output of the code under test must not steer the terminal, nor what reads it."""
    return _COMMAND_ANYWHERE.sub(r"\1\\[", _COMMAND_AT_START.sub(r"\1\\", plain(text)))


def printable_json(document: str) -> str:
    """The same values. In JSON, `##` can only be part of a string."""
    return _COMMAND_ANYWHERE.sub(r"\1\\u005b", document)
