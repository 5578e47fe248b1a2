"""Reads how a clone reaches its remote, so that a mirror can fetch from there in the same way.

The settings reach git through its environment, as a command line is open to every user.
"""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from stackbisect.config.project import is_url
from stackbisect.sources.repository import Repository
from stackbisect.system.redaction import remember_secrets

_OF_A_TRANSFER = re.compile(
    r"credential\..+|http\.(?!(.*\.)?savecookies$).+|core\.(sshcommand|askpass|gitproxy)"
    r"|ssh\.variant|protocol\.(.*\.)?allow"
)
_WITH_USER = re.compile(r"(https?://)([^/:]*)(?::([^/]*))?@([^/]*)(.*)")
_PASSWORD = "STACKBISECT_GIT_PASSWORD"
_HELPER = f'!f() {{ test "$1" != get || printf "password=%s\\n" "${_PASSWORD}"; }}; f'

_Setting = tuple[str, str | None]


@dataclass(frozen=True)
class Access:
    """A remote's `url`, which holds no credentials, and the `variables` that give them to git.

    Relative paths among the settings start at `directory`.
    """

    url: str
    directory: Path
    variables: dict[str, str] = field(repr=False)


def access_to(remote: str, clone: Repository, mirror: Repository) -> Access | None:
    """Returns the clone's access to its remote, or None if it has no such remote."""
    if not (url := clone.ask("remote", "get-url", "--", remote)):
        return None
    shared = _settings(mirror)
    # The user's own settings may include a file for this directory only, which the mirror lacks.
    own = [it for it in _settings(clone) if it[0] in ("local", "worktree") or it not in shared]
    settings = [it for _, it in own if _OF_A_TRANSFER.fullmatch(it[0])]
    settings += [("http.proxy", it) for _, (key, it) in own if key == f"remote.{remote}.proxy"]
    secrets = [it.rpartition(" ")[2] for key, it in settings if it and key.endswith(".extraheader")]
    variables = {}
    if found := _WITH_USER.fullmatch(url):
        scheme, user, password, host, path = found.groups()
        url, scope = scheme + host + path, f"credential.{scheme}{host}"
        settings += [(f"{scope}.helper", "")] if password else []  # No other is to store it.
        settings += [(f"{scope}.username", unquote(user)), (f"{scope}.helper", _HELPER)]
        variables[_PASSWORD] = unquote(password or "")
        secrets.append(variables[_PASSWORD])
    remember_secrets([{_PASSWORD: it} for it in secrets])
    url = url if is_url(url) else str(clone.path / url)
    if "=" not in url:  # git has applied `insteadOf`, and must not do so twice.
        settings.append((f"url.{url}.insteadOf", url))
    given = [os.environ.get("GIT_CONFIG_PARAMETERS", ""), *map(_quoted, settings)]
    return Access(url, clone.path, variables | {"GIT_CONFIG_PARAMETERS": " ".join(given).strip()})


def _settings(repository: Repository) -> list[tuple[str, _Setting]]:
    """Returns each setting with its scope, in git's order, and with those of included files."""
    records = repository.records("config", "--list", "--show-scope")
    entries = (it.partition("\n") for it in records[1::2])
    settings = ((key, value if has_value else None) for key, has_value, value in entries)
    return list(zip(records[::2], settings, strict=True))


def _quoted(setting: _Setting) -> str:
    key, value = setting
    text = key if value is None else f"{key}={value}"
    return "'" + text.replace("'", "'\\''") + "'"
