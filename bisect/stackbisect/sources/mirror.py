"""Keeps mirrors, which are private bare repositories in the cache, and fetches into them."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from stackbisect.config.project import is_url
from stackbisect.model.errors import InfraError
from stackbisect.sources.access import Access
from stackbisect.sources.repository import GIT_SETTINGS, GIT_VARIABLES, Repository
from stackbisect.storage.cache.entries import Growing, fill_once
from stackbisect.storage.cache.files import cache_directory, content_key, locked
from stackbisect.system import network
from stackbisect.system.process import Command, Completed, LineHandler, pause, run
from stackbisect.system.redaction import redact

_TRIES = 3
_INTERRUPTED = re.compile(
    r"RPC failed; curl|early EOF|unexpected disconnect|index-pack|Unable to get pack file"
    r"|Cannot obtain needed"
)
ALL_TAGS = "+refs/tags/*:refs/tags/*"
ALL_BRANCHES = "+refs/heads/*:refs/heads/*"
_FETCH = ("fetch", "--quiet", "--no-tags", "--update-shallow", "--recurse-submodules=no")
_WHOLE_HISTORY = "--depth=2147483647"  # Unlike --unshallow, it is no error the second time.
_REACH_SECONDS = 8
_FETCH_SECONDS = 3600
_OBJECTS = re.compile(r"^objects/(\w\w/[0-9a-f]+|pack/pack-\w+\.(pack|idx))$")
_GIVE_UP_WHEN_STALLED = {"GIT_HTTP_LOW_SPEED_LIMIT": "100", "GIT_HTTP_LOW_SPEED_TIME": "120"}
_UNTRUSTED_FETCH_SECONDS = 120
# An https address becomes a path only by the user's own `insteadOf`, and never by a redirect.
_UNTRUSTED_VARIABLES = {"GIT_ALLOW_PROTOCOL": "https:file", "GIT_ASKPASS": ""}
_UNTRUSTED_SETTINGS = ("-c", "credential.helper=", "-c", "http.extraHeader=")


def open_mirror(location: str, *identity: str, object_format: str = "sha1") -> Repository:
    """Returns the mirror for a location, which is empty at first. `identity` keeps apart several
    mirrors of one location."""
    name = re.sub(r"\W+", "-", Path(redact(location)).name)[:40].strip("-")
    entry = cache_directory("mirrors") / f"{name}-{content_key(location, *identity)}.git"

    def create(path: Path) -> None:
        Repository(path).git("init", "--bare", "--template=", f"--object-format={object_format}")

    return Repository(fill_once(entry, create, Growing(_OBJECTS, _broken_refs)))


def reach(url: str) -> Completed:
    """Asks a repository for its HEAD, to learn within seconds whether it can be reached."""
    _require_reachable(url)
    return _transfer(cache_directory("mirrors"), ["ls-remote", "--", url, "HEAD"], _REACH_SECONDS)


def fetch(
    mirror: Repository,
    location: str,
    refspecs: Sequence[str],
    prune: bool = True,
) -> Completed:
    """Fetches refs into the mirror, under its lock."""
    _require_reachable(location)
    argv = [*_FETCH, "--prune" if prune else "--no-prune", "--", location, *refspecs]
    with locked(mirror.path):
        mirror.forget_labels()
        return _with_retries(mirror.path, lambda: _transfer(mirror.path, argv, _FETCH_SECONDS))


def seed(mirror: Repository, clone: Repository, objects: Path, commit: str) -> None:
    """Packs the history of a commit and of the clone's tags into a mirror that is still empty.

    A fetch would unpack every delta to index it, which takes most of its time. After this it finds
    nothing to transfer or check. If this fails, it transfers everything, and reports what is wrong.
    """
    with locked(mirror.path), suppress(InfraError):
        if not mirror.git("for-each-ref", "--count=1"):
            tags = clone.exchange("for-each-ref", "--format=%(refname) %(objectname)", "refs/tags")
            refs = [f"refs/pinned/{commit} {commit}".encode(), *tags.splitlines()]
            tips = b"".join(ref.split(b" ")[1] + b"\n" for ref in refs)
            pack = ("pack-objects", "--quiet", "--revs", "--delta-base-offset", "objects/pack/pack")
            mirror.exchange(*pack, feed=tips, GIT_ALTERNATE_OBJECT_DIRECTORIES=str(objects))
            mirror.exchange(
                "update-ref", "--stdin", feed=b"".join(b"create %b\n" % it for it in refs)
            )


def fetch_whole_history(mirror: Repository, access: Access, refspecs: Sequence[str]) -> Completed:
    """Completes a shallow mirror from the remote of its clone, unless that does not answer."""

    def transfer(arguments: Sequence[str], timeout: float) -> Completed:
        argv = [f"--git-dir={mirror.path}", *arguments]
        return _transfer(access.directory, argv, timeout, access.variables)

    _require_reachable(access.url)
    if not (answer := transfer(["ls-remote", "--", access.url, "HEAD"], _REACH_SECONDS)).ok:
        return answer
    argv = [*_FETCH, "--no-prune", _WHOLE_HISTORY, "--", access.url, *refspecs]
    with locked(mirror.path):
        mirror.forget_labels()
        return _with_retries(mirror.path, lambda: transfer(argv, _FETCH_SECONDS))


def untrusted_tags(url: str) -> list[str] | None:
    """Lists the tags at an https address that a stranger gave, or returns None if it cannot be read
    within seconds and without credentials."""
    argv = [*_UNTRUSTED_SETTINGS, "ls-remote", "--tags", "--refs", "--", url]
    lines: list[str] = []  # The output of a command is cut where it is long.
    answer = _transfer(
        cache_directory("mirrors"), argv, _REACH_SECONDS, _UNTRUSTED_VARIABLES, lines.append
    )
    return re.findall(r"\trefs/tags/(\S+)", "\n".join(lines)) if answer.ok else None


def fetch_untrusted(mirror: Repository, url: str, tags: Sequence[str]) -> Completed:
    """Fetches tags from an https address that a stranger gave, with a short deadline and no
    credentials."""
    options = ["--quiet", "--no-tags", "--recurse-submodules=no"]
    refspecs = [f"+refs/tags/{tag}:refs/tags/{tag}" for tag in tags]
    argv = [*_UNTRUSTED_SETTINGS, "fetch", *options, "--", url, *refspecs]
    with locked(mirror.path):
        mirror.forget_labels()
        _clear_locks(mirror.path)
        return _transfer(mirror.path, argv, _UNTRUSTED_FETCH_SECONDS, _UNTRUSTED_VARIABLES)


def fetch_untrusted_commits(mirror: Repository, url: str, commits: Sequence[str]) -> bool:
    """Fetches commits as `fetch_untrusted` does tags, but without their files or their parents."""
    options = ["--quiet", "--no-tags", "--recurse-submodules=no", "--depth=1", "--filter=tree:0"]
    argv = [*_UNTRUSTED_SETTINGS, "fetch", *options, "--", url, *map(pinned, commits)]
    with locked(mirror.path):
        _clear_locks(mirror.path)
        return _transfer(mirror.path, argv, 4 * _REACH_SECONDS, _UNTRUSTED_VARIABLES).ok


def pinned(commit: str) -> str:
    """Returns the refspec that fetches one commit and keeps a ref to it."""
    return f"+{commit}:refs/pinned/{commit}"


def shallow_boundary(git_directory: Path) -> list[str]:
    """Returns the commits whose parents a shallow repository lacks."""
    shallow = git_directory / "shallow"
    return shallow.read_text().split() if shallow.exists() else []


def is_out_of_reach(location: str) -> bool:
    """Returns whether the location needs the network while the run is offline."""
    return network.is_offline() and is_url(location) and not location.startswith("file://")


def _with_retries(mirror: Path, fetch: Callable[[], Completed]) -> Completed:
    """Runs a fetch, and repeats it if the transfer was interrupted or lock files were in its way.

    The caller holds the mirror's lock, so git's lock files in it were left by a fetch that died.
    """
    for attempt in range(1, _TRIES):
        if (fetched := fetch()).ok or fetched.timed_out:
            return fetched
        if not _clear_locks(mirror):
            if not _INTERRUPTED.search(fetched.output):
                return fetched
            pause(0.25 * attempt)
    return fetch()


def _clear_locks(mirror: Path) -> bool:
    """Deletes git's lock files in the mirror, and returns whether there were any."""
    locks = [*mirror.glob("*.lock"), *mirror.glob("refs/**/*.lock")]
    for lock in locks:
        lock.unlink(missing_ok=True)
    return bool(locks)


def _broken_refs(mirror: Path) -> str | None:
    """Returns git's error if the mirror's refs are damaged. In a mirror that has no refs yet, git
    fails with no message."""
    stderr = Repository(mirror).stderr_if_failed("--git-dir=.", "show-ref")
    return stderr.splitlines()[-1].removeprefix("fatal: ") if stderr else None


def _require_reachable(location: str) -> None:
    if is_out_of_reach(location):
        raise network.OfflineError(f"the repository {location}")


def _transfer(
    directory: Path,
    arguments: Sequence[str],
    timeout: float,
    more_variables: dict[str, str] | None = None,
    on_line: LineHandler | None = None,
) -> Completed:
    # Version 2 of the protocol lets any commit be asked for by its ID.
    argv = ["git", *GIT_SETTINGS, "-c", "protocol.version=2", *arguments]
    variables = GIT_VARIABLES | _GIVE_UP_WHEN_STALLED | (more_variables or {})
    return run(Command(argv, timeout, directory, variables), on_line=on_line)
