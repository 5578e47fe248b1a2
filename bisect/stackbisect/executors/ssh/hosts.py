"""Reads the value of `--ssh`: a list of hosts, or a host file of Open MPI, MPICH or DeepSpeed."""

import codecs
import ipaddress
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, product
from pathlib import Path

from stackbisect.model.errors import UsageError

_MOST_HOSTS, _MOST_SLOTS = 100_000, 999
# Nothing here is an option to ssh, or means anything to the shell that runs a ProxyCommand.
_NAME = re.compile(r"(?:\w[\w.@-]*@)?\w[\w.+-]*", re.ASCII)
_URL = re.compile(
    r"ssh://(?P<user>[^/]*@)?(?:\[(?P<ipv6>[\w.]*:[\w:.]*)\]|(?P<host>[^:/]+))(?::(?P<port>\w*))?"
)
_RANGE = re.compile(r"\[([^\[\]]*)\]")
_LIST_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^,\s])+")
_SETTING = re.compile(r"([\w-]+)=(\S+)")
_SLOTS = ("slots", "cpu", "count")
_MOST = ("max_slots", "slots_max", "max_cpu", "cpu_max", "max_count", "count_max")
_USER = ("user", "username", "user_name")
# Where ranks are bound, and over which interface they talk, is not decided by a host file here.
_IGNORED = (
    "binding",
    "ifhn",
    "sockets",
    "boards",
    "cores",
    "sockets_per_board",
    "cores_per_socket",
)
_EXAMPLE = "Write hosts as in gpu1, user@gpu2, ssh://gpu3:2222, gpu4:8 or gpu[05-16]."


@dataclass(frozen=True)
class SshHost:
    """A host, by the name that ssh knows. `slots` are the most GPUs to use there, if limited."""

    host: str
    user: str | None = None
    port: int | None = None
    slots: int | None = None

    @property
    def name(self) -> str:
        if not self.port:
            return self.host
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def destination(self) -> list[str]:
        """The arguments that name it to ssh, after which no option is read."""
        user = ["-l", self.user] if self.user else []
        return [*user, *(["-p", str(self.port)] if self.port else []), "--", self.host]


class _BadHostError(Exception):
    pass


def read_hosts(value: str) -> list[SshHost]:
    """Returns the hosts of `HOST,...` or `@FILE`, in order and each once."""
    if value.startswith("@"):
        file = Path(value[1:]).expanduser()
        lines = enumerate(_text_of(file).splitlines(), start=1)
        entries = [(f"{file}, line {number}", it.partition("#")[0]) for number, it in lines]
    else:
        entries = [("--ssh", it) for it in _LIST_ITEM.findall(value)]
    hosts: dict[str, SshHost] = {}
    excluded = set()
    for where, text in entries:
        try:
            for host in _hosts_in(text.strip().removeprefix("^")):
                if text.lstrip().startswith("^"):
                    excluded.add(host.name)
                else:
                    hosts[host.name] = _merged(hosts.get(host.name), host)
        except _BadHostError as error:
            raise UsageError(f"{where}: {error}.", _EXAMPLE) from error
    usable = [it for it in hosts.values() if it.slots != 0 and it.name not in excluded]
    if not usable:
        raise UsageError(f"--ssh {value} names no host to use.", _EXAMPLE)
    return usable


def expand(pattern: str) -> list[str]:
    """Returns the names that a pattern such as `rack[1-2]-gpu[01-04,7]` stands for."""
    parts = _RANGE.split(pattern)
    choices = [_numbers(it) if index % 2 else [it] for index, it in enumerate(parts)]
    names = [*map("".join, islice(product(*choices), _MOST_HOSTS + 1))]
    if len(names) > _MOST_HOSTS:
        raise _BadHostError(f"{pattern} names over {_MOST_HOSTS:,} hosts")
    return names


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for item in ranges.split(","):
        found = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", item)
        if not found or int(found[1]) > int(last := found[2] or found[1]):
            raise _BadHostError(f"[{ranges}] is not a list of numbers and rising ranges")
        wanted = range(int(found[1]), int(last) + 1)[: _MOST_HOSTS + 1]
        numbers += [str(it).zfill(len(found[1])) for it in wanted]
    return numbers


def _text_of(file: Path) -> str:
    try:
        data = file.read_bytes()
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
    except OSError as error:
        raise UsageError(
            f"The host file {file} cannot be read: {error.strerror}.", "Check the path after the @."
        ) from error


def _hosts_in(line: str) -> Iterator[SshHost]:
    """Yields the hosts of one line, each with the settings that follow them."""
    words = _LIST_ITEM.findall(re.sub(r"\s*=\s*", "=", line))
    settings = [found.groups() for it in words if (found := _SETTING.fullmatch(it))]
    names = [it for it in words if not _SETTING.fullmatch(it)]
    if settings and not names:
        raise _BadHostError(f"{words[0]} follows no host")
    if number := next((it for it in names[1:] if it.isdecimal()), None):
        raise _BadHostError(f"{number} is not a host; for slots, write slots={number}")
    for word in names:
        for host in _hosts_of(word):
            yield _with_settings(host, settings)


def _hosts_of(word: str) -> Iterator[SshHost]:
    port = slots = None
    user, _, rest = word.rpartition("@")
    if url := _URL.fullmatch(word):
        user, rest = (url["user"] or "")[:-1], url["ipv6"] or url["host"]
        port = None if url["port"] is None else _number("port", url["port"], 1, 65535)
    elif not _is_ipv6(rest) and ":" in _RANGE.sub("", rest):
        rest, _, given = rest.partition(":")
        if given == "22" or (given.isdecimal() and len(given) > len(str(_MOST_SLOTS))):
            raise _BadHostError(f"{word} gives {given} slots; for a port, write ssh://{word}")
        slots = _number("slots", given, 0, _MOST_SLOTS)
    for host in expand(rest):
        checked = "address" if _is_ipv6(host) else host
        if not _NAME.fullmatch(f"{user}@{checked}" if "@" in word else checked):
            raise _BadHostError(f"{word!r} is not the name of a host")
        yield SshHost(host, user or None, port, slots)


def _with_settings(host: SshHost, settings: Iterable[tuple[str, ...]]) -> SshHost:
    most = None
    for given, value in settings:
        name = given.lower().replace("-", "_")
        if name in _SLOTS:
            host = replace(host, slots=_number(given, value, 0, _MOST_SLOTS))
        elif name in _MOST:
            most = _number(given, value, 0, _MOST_SLOTS) or None
        elif name == "port":
            host = replace(host, port=_number(given, value, 1, 65535))
        elif name in _USER:
            if not _NAME.fullmatch(value):
                raise _BadHostError(f"{value!r} is not the name of a user")
            host = replace(host, user=value)
        elif name not in _IGNORED:
            raise _BadHostError(f"{given}= is not one of slots=, max_slots=, port= and user=")
    if most and host.slots and host.slots > most:
        raise _BadHostError(f"{host.name} has more slots than its max_slots")
    return host if host.slots is not None else replace(host, slots=most)


def _merged(before: SshHost | None, host: SshHost) -> SshHost:
    """Returns a host that may have been listed before. The slots of its lines add up."""
    if before is None:
        return host
    if before.user and host.user and before.user != host.user:
        raise _BadHostError(f"{host.name} is listed for both {before.user} and {host.user}")
    given = [it.slots for it in (before, host) if it.slots is not None]
    return replace(host, user=host.user or before.user, slots=sum(given) if given else None)


def _number(name: str, text: str, least: int, most: int) -> int:
    if not re.fullmatch("[0-9]{1,9}", text) or not least <= int(text) <= most:
        raise _BadHostError(f"{name} must be a number from {least} to {most}, and is {text!r}")
    return int(text)


def _is_ipv6(text: str) -> bool:
    try:
        return ipaddress.IPv6Address(text).scope_id is None
    except ValueError:
        return False
