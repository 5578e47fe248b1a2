"""Decides whether a command goes on with an earlier run, and keeps its revisions as they were."""

import hashlib
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stackbisect import __version__
from stackbisect.errors import UsageError
from stackbisect.host import Host
from stackbisect.record.arguments import without
from stackbisect.record.directory import holds_run, saved_run
from stackbisect.record.events import RunFinished, RunStarted
from stackbisect.redaction import redact
from stackbisect.sources.source import Source

_WORD = re.compile(r"[^\s'\";&|<>()=]+")
_INPUT_SUFFIXES = (".py", ".sh", ".toml", ".patch", ".diff", ".whl")


@dataclass(frozen=True)
class PinnedSource(Source):
    """Remembers what each name meant, since HEAD and branches move on."""

    pins: dict[str, str] = field(default_factory=dict, kw_only=True)

    def resolve(self, name: str | None) -> str:
        pinned = self.pins.get(name or "")
        if pinned and self.mirror.find_commit(pinned):
            return pinned
        commit = super().resolve(name)
        if pinned and commit != pinned:
            return super().resolve(pinned)
        self.pins[name or ""] = commit
        return commit


def starting(job: str, host: Host) -> RunStarted:
    arguments = tuple(sys.argv[1:])
    return RunStarted(job, arguments, __version__, host, inputs=_input_digests(arguments))


def enclosing_run(path: Path) -> Path | None:
    """A triage or a qualification keeps its bisections inside itself, under its own command."""
    own = [it.arguments for it in saved_run(path).journal.read(RunStarted)]
    for outer in filter(holds_run, path.parents[:2]):
        theirs = [it.arguments for it in saved_run(outer).journal.read(RunStarted)]
        if theirs == own and path.relative_to(outer).parts[0] != "earlier":
            return outer
    return None


def _input_digests(arguments: Sequence[str]) -> dict[str, str]:
    """Of the scripts and settings that a command names, also inside its shell commands."""
    words = {word for it in arguments for word in (it, it.partition("=")[2], *_WORD.findall(it))}
    digests = {word: _digest(word) for word in sorted(words)}
    return {redact(word): digest for word, digest in digests.items() if digest}


def unfinished_run(out: Path | None, host: Host, source: Source) -> RunStarted | None:
    """The start of the run in `out`, if it did not finish and is this one in every way."""
    if out is None or not holds_run(out):
        return None
    journal = saved_run(out).journal
    started = next(iter(journal.read(RunStarted)), None)
    if started is None or journal.read(RunFinished) or why_not_resume(started, host):
        return None
    if started.directory != str(Path.cwd()) or _plain(started.arguments) != _plain(sys.argv[1:]):
        return None
    try:
        moved = any(source.resolve(name or None) != it for name, it in started.revisions.items())
    except UsageError:
        return None
    return None if moved else started


def why_not_resume(started: RunStarted, host: Host) -> str | None:
    """What would make the finished trials and the new ones answer different questions."""
    if started.version != __version__:
        return f"it was started by stackbisect {started.version}, and this is {__version__}"
    if _hardware(started.host) != _hardware(host):
        return f"it ran on {_hardware(started.host)}, and this machine has {_hardware(host)}"
    changed = [name for name, it in started.inputs.items() if _digest(name) != it]
    return f"{changed[0]} has changed since it started" if changed else None


def _plain(command: Sequence[str]) -> list[str]:
    """Without the flags that say only where the result goes."""
    return [redact(it) for it in without(command, ["--out"], ["--json"])]


def _hardware(host: Host) -> str:
    names = ", ".join(sorted({gpu.name for gpu in host.gpus}))
    gpus = f"{names} with driver {host.driver}" if names else "no GPU"
    return f"{host.machine} and {gpus}"


def _digest(word: str) -> str | None:
    """None for other files, such as a log that the command itself writes."""
    try:
        path = Path(word).expanduser()
        if not (path.is_file() and (path.suffix in _INPUT_SUFFIXES or path.stat().st_mode & 0o100)):
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, RuntimeError, ValueError):
        return None
