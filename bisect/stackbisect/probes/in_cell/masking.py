"""Which variables hold secrets. The suite masks their values in what ranks say, before it cuts or
rewords that; the host's own masking starts from the same rules."""

from __future__ import annotations

import os
import re

MASK = "***"
_WORDS = "TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|API_?KEY|ACCESS_KEY|PRIVATE_KEY|JWT"
SECRET_NAME = rf"[A-Z0-9_]*(?:(?:{_WORDS})[A-Z0-9_]*|_PAT)"
# Such a variable says where a secret is or how tokens are counted, and its value is ordinary text.
_NOT_THE_SECRET = re.compile(r"TOKENIZER|TOKENS|_(FILE|PATH|DIR|NAME|TYPE|URL|HELPER)$", re.I)
_SHORTEST, _SHORTEST_WORD = 6, 8


def names_a_secret(name: str) -> bool:
    return bool(re.fullmatch(SECRET_NAME, name, re.I)) and not _NOT_THE_SECRET.search(name)


def is_distinctive(value: str) -> bool:
    """To mask `true` or `1000` everywhere would garble the run."""
    is_plain = value.isalpha() or value.isdigit()
    return len(value) >= (_SHORTEST_WORD if is_plain else _SHORTEST) and MASK not in value


def masked(text: str) -> str:
    values = [it for name, it in os.environ.items() if names_a_secret(name) and is_distinctive(it)]
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, MASK)
    return text
