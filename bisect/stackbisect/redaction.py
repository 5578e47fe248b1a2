"""Keeps credentials out of logs, journals, locks and reports: by their form, and by their value
once it is known from a variable, an argument or a file, since a script may print it bare."""

import operator
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from urllib.parse import quote, unquote

_MASK = "***"
_WORDS = "TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|API_?KEY|ACCESS_KEY|PRIVATE_KEY|JWT"
_NAME = rf"[A-Z0-9_]*(?:(?:{_WORDS})[A-Z0-9_]*|_PAT)"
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
    re.compile(rf"\b{_NAME}=({_VALUE})"),
    re.compile(rf"\b{_NAME}=['\"]({_VALUE})['\"](?!['\"])"),
    re.compile(rf"--{_OPTION}=({_VALUE})"),
    re.compile(rf"(?:[Aa]uthorization: (?i:basic|bearer|token)|(?i:private-token):) ({_VALUE})"),
)
_SECRET_NAME = re.compile(_NAME, re.I)
_ASSIGNMENT = re.compile(r"(?:--env=)?(\w+)=(.*)", re.DOTALL)
_IN_A_COMMAND = re.compile(rf"\b({_NAME})=['\"]?([^\s'\"\\$;]+)")
# Such a variable says where a secret is or how tokens are counted, and its value is ordinary text.
_NOT_THE_SECRET = re.compile(r"TOKENIZER|TOKENS|_(FILE|PATH|DIR|NAME|TYPE|URL|HELPER)$", re.I)
_SHORTEST, _SHORTEST_WORD = 6, 8
_TELLING_START = 16  # A line that is cut short may hold only the start of a secret.


class _Known:
    def __init__(self) -> None:
        self.values: tuple[str, ...] = ()
        self._changing = threading.Lock()

    def add(self, values: Iterable[str]) -> None:
        with self._changing:
            distinct = {*self.values, *filter(_is_distinctive, values)}
            self.values = tuple(sorted(distinct, key=lambda it: (-len(it), it)))

    def hide(self, text: str) -> str:
        for value in self.values:
            text = text.replace(value, _MASK)
        for value in self.values:
            if len(value) > _TELLING_START and "://" not in value:
                text = _without_starts(value, text)
        return text


_known = _Known()


def redact(text: str) -> str:
    text = _known.hide(text)
    for form in _FORMS:
        text = form.sub(_mask_group, text)
    return text


def remember_secrets(settings: object) -> None:
    """From now on `redact` masks the secrets in these variables, arguments or tables of a file."""
    _known.add(spelling for secret in _secrets_in(settings) for spelling in _spellings(secret))


def _secrets_in(settings: object, is_secret: bool = False) -> Iterator[str]:
    if isinstance(settings, Mapping):
        for name, value in settings.items():
            yield from _secrets_in(value, _names_a_secret(str(name)))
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


def _names_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.fullmatch(name)) and not _NOT_THE_SECRET.search(name)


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


def _is_distinctive(value: str) -> bool:
    """To mask `true` or `1000` everywhere would garble the run."""
    is_plain = value.isalpha() or value.isdigit()
    return len(value) >= (_SHORTEST_WORD if is_plain else _SHORTEST) and _MASK not in value


def _without_starts(value: str, text: str) -> str:
    first, *rest = text.split(value[:_TELLING_START])
    tail = value[_TELLING_START:]
    return _MASK.join([first, *(it[_alike(tail, it) :] for it in rest)])


def _alike(one: str, other: str) -> int:
    """The length of their common start."""
    return sum(takewhile(bool, map(operator.eq, one, other)))


def _mask_group(found: re.Match[str]) -> str:
    start, end = (it - found.start() for it in found.span(1))
    return f"{found[0][:start]}{_MASK}{found[0][end:]}"


remember_secrets(os.environ)
