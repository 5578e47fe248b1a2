"""Masks credentials in logs, journals and reports.

It also masks the values of all variables that are not known to be harmless.
"""

import importlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache

from stackbisect.suite.credentials import (
    HEX,
    KEY_START,
    MASK,
    Secrecy,
    Span,
    credentials_in,
    is_path,
    looks_random,
    secrecy_of,
)
from stackbisect.suite.masking import hidden_in, is_harmless, known, replaced

# The other detectors of detect-secrets go by entropy or by loose shapes, and would mask digests
# and symbols.
_DETECTORS = {
    "aws": "AWSKeyDetector",
    "discord": "DiscordBotTokenDetector",
    "github_token": "GitHubTokenDetector",
    "gitlab_token": "GitLabTokenDetector",
    "jwt": "JwtTokenDetector",
    "openai": "OpenAIDetector",
    "pypi_token": "PypiTokenDetector",
    "sendgrid": "SendGridDetector",
    "slack": "SlackDetector",
    "square_oauth": "SquareOAuthDetector",
    "stripe": "StripeDetector",
}
# Tokens that it lacks: Hugging Face, GitHub's fine-grained, Google, NVIDIA, Docker, npm, W&B,
# Buildkite, Artifactory and the model APIs.
_MORE = re.compile(
    r"hf_[A-Za-z0-9]{30}|github_pat_\w{22}|AIza[\w-]{35}|ya29\.[\w-]{20}|nvapi-[\w-]{30}"
    r"|dckr_pat_[\w-]{20}|npm_[A-Za-z0-9]{36}|wandb_v1_\w{30}|bk[a-z]{2}_[0-9a-f]{40}"
    r"|AKCp[A-Za-z0-9]{60}|sk-(?:(?:ant|proj)-[\w-]{30}|[A-Za-z0-9]{32})"
)
_LONG_WORD = re.compile(r"[A-Za-z0-9_.-]{20,}")
_PROMISING = re.compile(r"[A-Za-z0-9]{12}|^(?:gl|xox)")
_STRETCH = re.compile(r"[A-Za-z0-9]{16,}")
_CAMEL_CASE = re.compile(r"[a-z]{0,12}(?:[A-Z]{1,5}[a-z]{1,12})+")
_STARTS = re.compile(r"(?<![A-Za-z0-9])[A-Za-z]")
_LONGEST = 10_000


def tokens_in(text: str) -> Iterator[Span]:
    """Yields the span of each token of a known service, such as GitHub or AWS."""
    for word in filter(_PROMISING.search, set(_LONG_WORD.findall(text))):
        if len(word) <= _LONGEST and (start := _start_of_token(word)) is not None:
            for found in re.finditer(re.escape(word), text):
                yield found.start() + start, found.start() + len(word.rstrip("."))


@lru_cache(maxsize=1 << 14)
def _start_of_token(word: str) -> int | None:
    patterns = (_MORE, *_patterns()) if _may_be_a_token(word) else (_MORE,)
    for found in filter(None, (it.search(word) for it in patterns)):
        if _STARTS.match(word, found.start()):
            return found.start()
    return None


def _may_be_a_token(word: str) -> bool:
    """Returns whether a word is worth trying with detect-secrets, which is slow to import.

    Most long words are names or digests.
    """
    stretches = _STRETCH.findall(word)
    if any(not (HEX.fullmatch(it) or _CAMEL_CASE.fullmatch(it)) for it in stretches):
        return True
    return word.startswith(("gl", "xox")) or looks_random(word)


@cache
def _patterns() -> list[re.Pattern[str]]:
    modules = {it: importlib.import_module(f"detect_secrets.plugins.{it}") for it in _DETECTORS}
    return [it for name, kind in _DETECTORS.items() for it in getattr(modules[name], kind).denylist]


_LONGEST_CACHED = 500  # A report masks the same labels and summaries many times.
_COMMANDS = {"--run", "--build", "--command", "-c", "run", "command"}
_TABLES_OF_VARIABLES = {"env", "set"}
_LITERAL = r"""(?:'([^']*)'|"([^"$`]*)"|((?:[^\s'"$`;&|<>()\\]|\\.)+)(?![^\s'";&|<>)]))"""
# A name in capitals is a variable wherever it stands. Any other may be a program's own setting,
# so it counts only outside quotes, and where a shell or a launcher takes an assignment.
_IN_CAPITALS = re.compile(rf"(?:(?<![\w$.?/-])|(?<=\s-[ex]))([A-Z_][A-Z0-9_]*)={_LITERAL}")
_BEFORE_ASSIGNMENTS = re.compile(
    r"""'[^']*'|"[^"]*"|(^|[;&|(\n]|\b(?:env|export|then|do)\s|\s(?:-e|-x|--env)[ =])"""
)
_FILLED_IN = re.compile(r"\{[\w.]*\}|\$[{(A-Z]|%[s(]|[\s\\]|^\W*$")
_BEFORE_AN_EXPRESSION = re.compile(r"(?:=|[:,] ) *$")
_BEFORE_A_PASSWORD = re.compile(r"""passw(?:or)?d['"\]]* ?[=:] ?b?['"]$|--password[ =]$""", re.I)
_NO_WORD = re.compile(r"(?=.*\d)(?=.*[A-Za-z]).{8,}")
# An argument or a value in a command, which may be a credential.
_ARGUMENT = re.compile(
    r"""(?<![^\s'"=:(,])(?<!::)(?=([\w+/!@#%-]{8,200}={0,2})(?![^\s'";&|()<>,]))"""
)
_NAME_BEFORE = re.compile(r"""([\w.-]+)(=|\s+)['"]?$""")
_PATH_IN_A_URL = re.compile(r"""https?://[^\s'"/]+(/[^\s'"?#]+)""")
_SYMBOL_OR_TEST = re.compile(r"_Z|[Tt]est|.*Tests?$|-")
_PASSWORD = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[!#@])[^/]+")
_HEX_KEY = re.compile(r"[0-9a-f]{32}|[0-9a-f]{48}|[0-9a-f]{64}")
_OF_DIGESTS = re.compile(r"(?i)sha\d|md5|sum\b|digest|hash|commit|\bgit\b|\brev|id\b")
_SHORTEST_TOKEN = 16
_ASSIGNMENT = re.compile(rf"\s*([A-Za-z_]\w*)=(?:{_LITERAL}|\S*)")


def redact(text: str) -> str:
    """Returns the text with its credentials and withheld values masked."""
    if len(text) > _LONGEST_CACHED:
        return _redact.__wrapped__(text, known.version)
    return _redact(text, known.version)


@lru_cache(maxsize=1 << 16)
def _redact(text: str, _version: int) -> str:
    return replaced(text, [*hidden_in(text), *tokens_in(text)], lambda _: MASK)


def remember_private_keys(text: str) -> None:
    """Registers each private key in the text for masking.

    A key is recognised only as a whole, and a report may quote any one of its lines.
    """
    for key in KEY_START.finditer(text):
        known.add_text(text[key.start() : key.end() + _LONGEST].partition("-----END")[0])


def shortened(text: str, length: int) -> str:
    """Masks the text and then cuts it, since half of a secret could not be recognised."""
    return redact(text)[:length]


def redact_with(text: str, stand_in: Callable[[str, str], str]) -> str:
    """Replaces what `redact` masks. `stand_in` gets the variable's name, or "", and the value."""
    names = dict(known.values_in(text))

    def named(span: Span) -> str:
        value = text[slice(*span)]
        return stand_in(names.get(span) or known.secrets.get(value, ""), value)

    return replaced(text, [*hidden_in(text), *tokens_in(text)], named)


def holds_credential(text: str) -> bool:
    """Returns whether the text has a credential. A value that is merely withheld is not one."""
    return any(known.secrets_in(text)) or any(credentials_in(text)) or any(tokens_in(text))


def redact_file(content: str) -> str:
    """Masks only what is surely a secret, so that a program stays a program."""
    written = [it for it in credentials_in(content) if _is_written_out(content, *it)]
    spans = [*known.secrets_in(content), *tokens_in(content), *written]
    return replaced(content, spans, lambda _: MASK)


def _is_written_out(content: str, start: int, end: int) -> bool:
    """Returns whether this span of a program is a literal credential, not a name or a template."""
    value, before = content[start:end], content[max(start - 500, 0) : start].rpartition("\n")[2]
    if _FILLED_IN.search(value):
        return False
    if looks_random(value) or (before.endswith("://") and ":" in value):
        return True
    is_text = before.count("'") % 2 or before.count('"') % 2 or "#" in before
    if not is_text and _BEFORE_AN_EXPRESSION.search(before):
        return False
    return bool(_BEFORE_A_PASSWORD.search(before) or _NO_WORD.fullmatch(value))


def remember_secrets(settings: object) -> None:
    """Registers the values in these variables, arguments or tables of a file for `redact`."""
    known.add_variables(list(_variables_in(settings, "")))


def _variables_in(settings: object, key: str) -> Iterator[tuple[str, str]]:
    """Yields the variables in `settings`, which is the value of the flag or key `key`."""
    if isinstance(settings, Mapping):
        for name, value in settings.items():
            if key in _TABLES_OF_VARIABLES or name.isupper() or secrecy_of(name):
                values = value if isinstance(value, list) else [value]
                yield from ((name, str(it)) for it in values if "${STACKBISECT_" not in str(it))
            else:
                yield from _variables_in(value, name)
    elif isinstance(settings, list | tuple):
        yield from _variables_in_list(settings, key)
    elif isinstance(settings, str):
        name, is_set, value = settings.partition("=")
        if is_set and re.fullmatch(r"--[\w-]+", name):
            yield from _variables_in(value, name)
        elif is_set and key == "--env":
            yield name, value
        elif is_set and key == "--sweep":
            if not all(is_harmless(name, it) for it in value.split(",")):
                yield from ((name, it) for it in (value, *value.split(",")))
        else:
            known.add_text(settings)
            yield from _variables_in_command(settings) if key in _COMMANDS else ()


def _variables_in_list(items: Sequence[object], key: str) -> Iterator[tuple[str, str]]:
    for before, item in zip([None, *items], items, strict=False):
        if isinstance(before, str) and before.startswith("-") and "=" not in before:
            known.add_text(f"{before} {item}")
            yield from _variables_in(item, before)
        else:
            yield from _variables_in(item, key)


def _variables_in_command(command: str) -> Iterator[tuple[str, str]]:
    for word in _bare_credentials(command):
        known.add_secret(word)
    return _assignments_in(command)


def _bare_credentials(command: str) -> Iterator[str]:
    """Yields the words of a command that look like credentials, whatever program takes them."""
    for found in _ARGUMENT.finditer(command):
        word, before = found[1], command[max(found.start() - 80, 0) : found.start()]
        if not (_SYMBOL_OR_TEST.match(word) or is_path(word)) and (
            _is_token(word)
            or _PASSWORD.fullmatch(word)
            or (_HEX_KEY.fullmatch(word) and not _OF_DIGESTS.search(command))
            or _follows_its_name(word, before)
        ):
            yield word
    for path in _PATH_IN_A_URL.findall(command):
        yield from filter(_is_token, re.split(r"[/:]", path))


def _is_token(word: str) -> bool:
    is_a_name = "." in word or _SYMBOL_OR_TEST.match(word)
    return not is_a_name and looks_random(word, 20 if "/" in word else _SHORTEST_TOKEN)


def _follows_its_name(word: str, before: str) -> bool:
    """Returns whether a secret's name comes first: `secret_access_key WORD`, `wandb.key=WORD`."""
    named = _NAME_BEFORE.search(before)
    if not (named and _NO_WORD.fullmatch(word)) or "/" in word:
        return False
    least = Secrecy.PERHAPS if named[2] == "=" else Secrecy.SECRET
    return secrecy_of(named[1]) >= least and len(word) >= _SHORTEST_TOKEN


def _assignments_in(command: str) -> Iterator[tuple[str, str]]:
    assignments = list(_IN_CAPITALS.finditer(command))
    for lead in _BEFORE_ASSIGNMENTS.finditer(command):
        at = lead.end()
        while lead[1] is not None and (found := _ASSIGNMENT.match(command, at)):
            assignments.append(found)
            at = found.end()
    return ((it[1], it[2] or it[3] or it[4] or "") for it in assignments)
