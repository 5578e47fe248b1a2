"""Keeps credentials out of logs, journals, locks and reports: by their form, and by their value
once it is known from a variable, an argument or a file, since a script may print it bare."""

import operator
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from urllib.parse import quote, unquote

from stackbisect.probes.in_cell.masking import MASK, SECRET_NAME, is_distinctive, names_a_secret

_VALUE = r"[^\s'\"\\]+"
_OPTION = r"[\w-]{0,40}(?:token|secret|password|api[_-]?key|credential|signature)"
# In each, the group is the secret.
_URL_CREDENTIALS = re.compile(r"://([^/\s'\"\\]+)@")
_IN_A_URL = (
    _URL_CREDENTIALS,
    re.compile(r"/t/([\w-]{16,})/"),  # conda's
    re.compile(rf"[?&](?:{_OPTION}|sig|key|auth)=([^\s'\"\\&#]+)", re.I),
)
_FORMS = (
    *_IN_A_URL,
    re.compile(rf"\b{SECRET_NAME}=({_VALUE})"),
    re.compile(rf"\b{SECRET_NAME}=['\"]({_VALUE})['\"](?!['\"])"),
    re.compile(rf"--{_OPTION}=({_VALUE})"),
    re.compile(rf"(?:[Aa]uthorization: (?i:basic|bearer|token)|(?i:private-token):) ({_VALUE})"),
)
# Those with one are the slowest to look for, and most text has none.
_FORMS_WITH_NO_EQUALS = tuple(form for form in _FORMS if "=" not in form.pattern)
_ASSIGNMENT = re.compile(r"(?:--env=)?(\w+)=(.*)", re.DOTALL)
_IN_A_COMMAND = re.compile(rf"\b({SECRET_NAME})=['\"]?([^\s'\"\\$;]+)")
_TELLING_START = 16  # A line that is cut short may hold only the start of a secret.


class _Known:
    def __init__(self) -> None:
        self.values: tuple[str, ...] = ()
        self._changing = threading.Lock()

    def add(self, values: Iterable[str]) -> None:
        with self._changing:
            distinct = {*self.values, *filter(is_distinctive, values)}
            self.values = tuple(sorted(distinct, key=lambda it: (-len(it), it)))

    def hide(self, text: str) -> str:
        for value in self.values:
            text = text.replace(value, MASK)
        for value in self.values:
            if len(value) > _TELLING_START and "://" not in value:
                text = _without_starts(value, text)
        return text


_known = _Known()


def redact(text: str) -> str:
    text = _known.hide(text)
    for form in _FORMS if "=" in text else _FORMS_WITH_NO_EQUALS:
        text = form.sub(_mask_group, text)
    return text


def shortened(text: str, length: int) -> str:
    """Masked first: the stump of a secret can no longer be told from other text."""
    return redact(text)[:length]


def remember_secrets(settings: object) -> None:
    """From now on `redact` masks the secrets in these variables, arguments or tables of a file."""
    _known.add(spelling for secret in _secrets_in(settings) for spelling in _spellings(secret))


def _secrets_in(settings: object, is_secret: bool = False) -> Iterator[str]:
    if isinstance(settings, Mapping):
        for name, value in settings.items():
            yield from _secrets_in(value, names_a_secret(str(name)))
    elif isinstance(settings, list | tuple):
        for item in settings:
            yield from _secrets_in(item, is_secret)
    elif isinstance(settings, str) and is_secret:
        yield settings
    elif isinstance(settings, str):
        if assignment := _ASSIGNMENT.fullmatch(settings):
            yield from _secrets_in({assignment[1]: assignment[2]})
        for name, value in _IN_A_COMMAND.findall(settings):
            yield from _secrets_in({name: value})
        for form in _IN_A_URL:
            yield from (_password(it[1], form) for it in form.finditer(settings))


def _password(found: str, form: re.Pattern[str]) -> str:
    """In `user:password@`, the user is no secret. A long name with no password is a token."""
    if form is not _URL_CREDENTIALS:
        return found
    user, _, password = found.partition(":")
    return password or (user if len(user) >= _TELLING_START else "")


def _spellings(secret: str) -> set[str]:
    """A key of several lines reaches a log line by line."""
    parts = {secret, *(line.strip() for line in secret.splitlines())}
    return parts | {unquote(it) for it in parts} | {quote(it, "", errors="replace") for it in parts}


def _without_starts(value: str, text: str) -> str:
    first, *rest = text.split(value[:_TELLING_START])
    tail = value[_TELLING_START:]
    return MASK.join([first, *(it[_alike(tail, it) :] for it in rest)])


def _alike(one: str, other: str) -> int:
    """The length of their common start."""
    return sum(takewhile(bool, map(operator.eq, one, other)))


def _mask_group(found: re.Match[str]) -> str:
    start, end = (it - found.start() for it in found.span(1))
    return f"{found[0][:start]}{MASK}{found[0][end:]}"


remember_secrets(os.environ)
