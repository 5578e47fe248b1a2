"""Private bare repositories in the cache, and fetching into them."""

import re
from collections.abc import Sequence
from pathlib import Path

from stackbisect import network
from stackbisect.cache import cache_directory, content_key, fill_once, locked
from stackbisect.cache.entries import Growing
from stackbisect.config.project import is_url
from stackbisect.process import Command, Completed, run
from stackbisect.redaction import redact
from stackbisect.sources.refetching import again_if_it_helps
from stackbisect.sources.repository import GIT_SETTINGS, GIT_VARIABLES, Repository

ALL_TAGS = "+refs/tags/*:refs/tags/*"
ALL_BRANCHES = "+refs/heads/*:refs/heads/*"
_WHOLE_HISTORY = "--depth=2147483647"  # Unlike --unshallow, it is no error the second time.
_REACH_SECONDS = 8
_FETCH_SECONDS = 3600
_OBJECTS = re.compile(r"^objects/(\w\w/[0-9a-f]+|pack/pack-\w+\.(pack|idx))$")
_GIVE_UP_WHEN_STALLED = {"GIT_HTTP_LOW_SPEED_LIMIT": "100", "GIT_HTTP_LOW_SPEED_TIME": "120"}


def open_mirror(location: str, *identity: str, object_format: str = "sha1") -> Repository:
    name = re.sub(r"\W+", "-", Path(redact(location)).name)[:40].strip("-")
    entry = cache_directory("mirrors") / f"{name}-{content_key(location, *identity)}.git"

    def create(path: Path) -> None:
        Repository(path).git("init", "--bare", "--template=", f"--object-format={object_format}")

    return Repository(fill_once(entry, create, Growing(_OBJECTS, _broken_refs)))


def reach(url: str) -> Completed:
    """Ask a repository for its HEAD, to learn within seconds whether it answers."""
    _require_reachable(url)
    return _transfer(cache_directory("mirrors"), ["ls-remote", "--", url, "HEAD"], _REACH_SECONDS)


def fetch(
    mirror: Repository,
    location: str,
    refspecs: Sequence[str],
    prune: bool = True,
    deepen: bool = False,
) -> Completed:
    _require_reachable(location)
    options = ["--quiet", "--no-tags", "--update-shallow", "--recurse-submodules=no"]
    options += ["--prune" if prune else "--no-prune", *([_WHOLE_HISTORY] if deepen else [])]
    with locked(mirror.path):
        argv = ["fetch", *options, "--", location, *refspecs]
        return again_if_it_helps(mirror.path, lambda: _transfer(mirror.path, argv, _FETCH_SECONDS))


def pinned(commit: str) -> str:
    """The refspec that fetches one commit and keeps it."""
    return f"+{commit}:refs/pinned/{commit}"


def cut_commits(git_directory: Path) -> list[str]:
    """The commits whose parents a shallow repository lacks."""
    shallow = git_directory / "shallow"
    return shallow.read_text().split() if shallow.exists() else []


def is_out_of_reach(location: str) -> bool:
    return network.is_offline() and is_url(location) and not location.startswith("file://")


def _broken_refs(mirror: Path) -> str | None:
    """Git says nothing of a mirror that only has no refs yet."""
    said = Repository(mirror).objection("--git-dir=.", "show-ref")
    return said.splitlines()[-1].removeprefix("fatal: ") if said else None


def _require_reachable(location: str) -> None:
    if is_out_of_reach(location):
        raise network.OfflineError(f"the repository {location}")


def _transfer(directory: Path, arguments: Sequence[str], timeout: float) -> Completed:
    # Version 2 of the protocol lets any commit be asked for by its ID.
    argv = ["git", *GIT_SETTINGS, "-c", "protocol.version=2", *arguments]
    return run(Command(argv, timeout, directory, GIT_VARIABLES | _GIVE_UP_WHEN_STALLED))
