"""Decides whether a command resumes an earlier run, and holds it to that run's inputs."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from os.path import normpath
from pathlib import Path

from stackbisect import __version__
from stackbisect.journal.arguments import values_of, without
from stackbisect.journal.check import StoredFile
from stackbisect.journal.directory import holds_run, saved_run
from stackbisect.journal.events.trials import EnvironmentReady, RunFinished, RunStarted, Variable
from stackbisect.journal.secrets import PrivateDigests, stored
from stackbisect.model.errors import UsageError
from stackbisect.model.progress import Progress
from stackbisect.sources.check.overlay import LaidFile
from stackbisect.sources.source import Source
from stackbisect.suite.credentials import Secrecy, secrecy_of
from stackbisect.system.host import Host
from stackbisect.system.redaction import redact
from stackbisect.system.session_variables import is_incidental

_OF_ONE_JOB = re.compile(
    r"(\w+_)?(JOB|RUN|BUILD|TASK|TRACE|PIPELINE|WORKFLOW|CONTAINER|POD|RETRY|AGENT|WORKER)"
    r"_?(U?U?ID|NUM(BER)?|ATTEMPT|COUNT|NAME|URL)|\w+_(PID|SOCK(ET)?|TTY|ATTEMPT|WINDOW_?ID)"
    r"|LC_TERMINAL\w*|TRACEPARENT|_\w+"
)
_TOOLS = ("python", "python3", "cc", "c++", "nvcc", "cmake", "mpirun")
_ON_PATH = "PATH:"  # Before a program's name. Shells differ in PATH, so what it finds is noted.


def note_variables(words: Collection[str]) -> tuple[Variable, ...]:
    """Returns a digest of each environment variable and program that could change a trial.

    `words` are those of the command and its scripts. Credentials are renewed and IDs are new in
    each CI job, so their values count only if they are among the words.
    """
    digests = PrivateDigests()
    names = [it for it in sorted(os.environ) if _counts(it) or (it in words and _may_count(it))]
    programs = sorted(it for it in {*_TOOLS, *words} if "/" not in it and shutil.which(it))
    return tuple(
        Variable(name)
        if secrecy_of(name) is Secrecy.SECRET and name not in words
        else Variable(name, digests.of(name, _value(name) or b""))
        for name in (*names, *(_ON_PATH + it for it in programs))
    )


def changed_variables(started: RunStarted, run: Path) -> list[str]:
    """Says which programs and variables that reach the trials are no longer as they were."""
    digests = PrivateDigests()
    programs, changed, unset = [], [], []
    reaching = _reaching(started, run)
    for variable in started.variables or ():
        name = variable.name
        if not _is_among(name, reaching):
            continue
        if (value := _value(name)) is None and not name.startswith(_ON_PATH):
            unset.append(name)
        elif variable.digest and not digests.matches(variable.digest, name, value or b""):
            if name.startswith(_ON_PATH):
                programs.append(name.removeprefix(_ON_PATH))
            else:
                changed.append(name)
    changes = []
    if programs:
        changes.append(f"PATH does not lead to the same {', '.join(programs)} as when it started")
    if changed:
        have = "have other values" if changed[1:] else "has another value"
        changes.append(f"{', '.join(changed)} {have} now")
    if unset:
        were, are = ("were", "are") if unset[1:] else ("was", "is")
        changes.append(f"{', '.join(unset)} {were} set when it started, and {are} not set now")
    return changes


def left_its_environment(started: RunStarted) -> bool:
    """Returns whether the run began in a virtual or conda environment that is not active now."""
    digests = PrivateDigests()
    return any(
        not digests.matches(it.digest, it.name, _value(it.name) or b"")
        for it in started.variables or ()
        if it.digest and it.name in ("VIRTUAL_ENV", "CONDA_PREFIX")
    )


def new_variables(started: RunStarted, run: Path) -> list[str]:
    """Returns the variables that would reach the trials, and were not set when the run started."""
    if started.variables is None:
        return []
    known, reaching = {it.name for it in started.variables}, _reaching(started, run)
    new = (it for it in sorted(os.environ) if it not in known and _counts(it))
    return [name for name in new if _is_among(name, reaching)]


@contextmanager
def without_variables(names: Sequence[str]) -> Iterator[None]:
    removed = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(removed)


def _reaching(started: RunStarted, run: Path) -> list[str]:
    """Returns globs of the variables that reach a trial. Only the host runtime passes on more than
    `--env` asks for.
    """
    runtimes = {it.lock.runtime for it in saved_run(run).journal.read(EnvironmentReady)}
    if "host" in runtimes or not runtimes:
        return ["*"]
    return [it for it in values_of(started.arguments, "--env") if "=" not in it]


def _is_among(name: str, globs: Sequence[str]) -> bool:
    return any(fnmatchcase(name, it) for it in globs)


def _may_count(name: str) -> bool:
    return name != "PATH" and not is_incidental(name)


def _counts(name: str) -> bool:
    return _may_count(name) and not _OF_ONE_JOB.fullmatch(name)


def _value(name: str) -> bytes | None:
    """Returns the part of a variable's value that matters to a trial."""
    if name.startswith(_ON_PATH):
        found = shutil.which(name.removeprefix(_ON_PATH))
        return bytes(Path(found).parent.resolve()) if found else None
    if (value := os.environ.get(name)) is None:
        return None
    if name.endswith("_VISIBLE_DEVICES") and value not in ("", "-1"):
        value = f"{len(value.split(','))} devices"  # Each allocation has its own.
    elif name.endswith("PATH"):
        value = ":".join(dict.fromkeys(value.split(":")))  # A nested shell adds to it again.
    return os.fsencode(value)


_WORD = re.compile(r"[^\s'\";&|<>()=]+")
_INPUT_SUFFIXES = (".py", ".sh", ".toml", ".patch", ".diff", ".whl")


@dataclass(frozen=True)
class PinnedSource(Source):
    """A source that remembers which commit each name meant, since HEAD and branches move on."""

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


def starting(
    workflow: str,
    arguments: Sequence[str],
    host: Host,
    files: Sequence[LaidFile] = (),
    resumable: bool = False,
) -> RunStarted:
    """Returns a run's first event, which holds all that `resume` compares."""
    own = {*(file.path for file in files), *map(normpath, values_of(arguments, "--with"))}
    inputs = {
        name: it for name, it in _input_digests(arguments).items() if normpath(name) not in own
    }
    started = RunStarted(workflow, stored(arguments), __version__, host, inputs=inputs)
    variables = note_variables(_words_of(arguments, inputs, files)) if resumable else None
    return replace(started, files=tuple(map(StoredFile.of, files)), variables=variables)


def _words_of(
    arguments: Sequence[str], inputs: Iterable[str], files: Sequence[LaidFile]
) -> set[str]:
    """Returns the words of a command and its shell scripts, and the capitalised names in its Python
    scripts.
    """
    scripts = {file.path: file.content for file in files if file.path.endswith((".py", ".sh"))}
    for name in (it for it in inputs if it.endswith((".py", ".sh"))):
        with suppress(OSError):
            scripts[name] = Path(name).expanduser().read_bytes()
    words = set(re.findall(r"[\w+-]+", " ".join(without(arguments[1:], ["--out"]))))
    for name, content in scripts.items():
        word = r"[\w+-]+" if name.endswith(".sh") else r"\b[A-Z_][A-Z_\d]+"
        words.update(re.findall(word, content.decode(errors="replace")))
    return words


def stored_files(
    run: Path, started: RunStarted, at_hand: Callable[[], Sequence[LaidFile]]
) -> tuple[LaidFile, ...]:
    """Returns the check's files as the run started with them. Those that it could not store must
    still be `at_hand` as they were.
    """
    files = {it: it.read(run) for it in started.files}
    others = () if all(files.values()) else at_hand()
    found = {it: file or next(filter(it.is_of, others), None) for it, file in files.items()}
    if lost := [it.path for it, file in found.items() if file is None]:
        raise UsageError(
            f"{run} does not hold the check's file {lost[0]}, and that has changed since.",
            "Put the file back as it was, or start the run's command again.",
        )
    return tuple(filter(None, found.values()))


def enclosing_run(path: Path) -> Path | None:
    """Returns the run that this one is a part of, as a bisection is of a triage or a
    qualification."""
    own = [it.arguments for it in saved_run(path).journal.read(RunStarted)]
    for outer in filter(holds_run, path.parents[:2]):
        theirs = [it.arguments for it in saved_run(outer).journal.read(RunStarted)]
        if theirs == own and path.relative_to(outer).parts[0] != "earlier":
            return outer
    return None


def _input_digests(arguments: Sequence[str]) -> dict[str, str]:
    """Returns a digest of each script or settings file that a command names, also inside its shell
    commands.
    """
    words = {word for it in arguments for word in (it, it.partition("=")[2], *_WORD.findall(it))}
    digests = {word: _digest(word) for word in sorted(words)}
    return {redact(word): digest for word, digest in digests.items() if digest}


def unfinished_run(
    out: Path | None,
    arguments: Sequence[str],
    host: Host,
    source: Source | None,
    files: Sequence[LaidFile],
    progress: Progress,
) -> RunStarted | None:
    """Returns the start of the run in `out`, if it did not finish and is this run in every way."""
    if out is None or not holds_run(out):
        return None
    journal = saved_run(out).journal
    started = next(iter(journal.read(RunStarted)), None)
    if started is None or journal.read(RunFinished) or why_not_resume(started, host):
        return None
    if started.directory != str(Path.cwd()) or _plain(started.arguments) != _plain(arguments):
        return None
    try:
        pins = started.revisions.items()
        moved = source and any(source.resolve(name or None) != it for name, it in pins)
    except UsageError:
        return None
    if moved:
        return None
    changes = [
        *changed_variables(started, out),
        *(f"{name} was not set when it started" for name in new_variables(started, out)),
    ]
    if len(files) != len(started.files) or not all(map(StoredFile.is_of, started.files, files)):
        changes.append("the check's files have changed")
    if changes:
        progress.say(f"starting afresh, not resuming the run in {out}: {changes[0]}")
    return None if changes else started


def why_not_resume(started: RunStarted, host: Host) -> str | None:
    """Returns what would make the finished trials and the new ones answer different questions, if
    anything.
    """
    if started.version != __version__:
        return f"it was started by stackbisect {started.version}, and this is {__version__}"
    if _hardware(started.host) != _hardware(host):
        return f"it ran on {_hardware(started.host)}, and this machine has {_hardware(host)}"
    changed = [name for name, it in started.inputs.items() if _digest(name) != it]
    return f"{changed[0]} has changed since it started" if changed else None


def _plain(command: Sequence[str]) -> list[str]:
    """Returns the command without the flags that say only where the result goes."""
    return list(stored(without(command, ["--out"], ["--json"])))


def _hardware(host: Host) -> str:
    names = ", ".join(sorted({gpu.name for gpu in host.gpus}))
    gpus = f"{names} with driver {host.driver}" if names else "no GPU"
    return f"{host.machine} and {gpus}"


def _digest(word: str) -> str | None:
    """Returns the digest of a script or a settings file. Other files have none, such as a log that
    the command itself writes.
    """
    try:
        path = Path(word).expanduser()
        if not (path.is_file() and (path.suffix in _INPUT_SUFFIXES or path.stat().st_mode & 0o100)):
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, RuntimeError, ValueError):
        return None
