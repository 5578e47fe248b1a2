"""Makes private checkouts, with their Git LFS content and each submodule at its recorded commit."""

import hashlib
import os
import posixpath
import re
import shlex
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from stackbisect.model.errors import InfraError
from stackbisect.sources.mirror import (
    ALL_BRANCHES,
    ALL_TAGS,
    fetch,
    is_out_of_reach,
    open_mirror,
    pinned,
    reach,
)
from stackbisect.sources.origin import MirrorOrigin
from stackbisect.sources.repository import GIT_SETTINGS, GIT_VARIABLES, SUBMODULE_MODE, Repository
from stackbisect.storage.cache.files import remove_tree, work_directory
from stackbisect.system import network
from stackbisect.system.process import Command, Completed, run
from stackbisect.system.redaction import redact

# With this setting, a checkout gives pointers, whether or not git-lfs is installed or set up.
_WITHOUT_LFS_FILTER = '[filter "lfs"]\n\tprocess =\n\tsmudge =\n\tclean =\n\trequired = false\n'
_POINTER = re.compile(rb"version https://\S+\r?\n(?:.*\n)*?oid sha256:([0-9a-f]{64})\r?\nsize \d+")
_LONGEST_POINTER = 1024
_SHA256_DIGITS = 64
_FETCH_SECONDS = 3600
_NEVER_PUSHED = "Push that commit there, or give --repo a clone whose submodule has it."


class MissingContentError(InfraError):
    """Part of a revision is not available, which makes the revision untestable."""


@dataclass(frozen=True)
class _Submodule:
    name: str
    path: str
    url: str
    commit: str
    other_urls: Callable[[], Iterable[str]]


def check_out(
    mirror: Repository,
    commit: str,
    destination: Path,
    base_url: str,
    local: Path | None,
    spare: Path | None = None,
) -> None:
    """Checks out a commit with its submodules and LFS content.

    `local` is the user's clone, which may have them and so save a download. `spare` is a checkout
    of another commit, which is used up: where it can be, only the files that differ are written.
    """
    if spare and _can_switch(spare, commit):
        spare.rename(destination)
        Repository(destination).git("clean", "-qffdx")
    elif spare:
        remove_tree(spare)
    _check_out_without_submodules(mirror, commit, destination, base_url, local)
    if not os.path.lexists(destination / ".gitmodules"):
        return
    for submodule in _submodules(mirror, commit, base_url, local):
        local_copy = _local_copy(local, submodule)
        inner = _submodule_mirror(submodule, local_copy)
        check_out(inner, submodule.commit, destination / submodule.path, submodule.url, local_copy)


def fetch_parts(
    mirror: Repository, commit: str, base_url: str, local: Path | None
) -> Iterator[InfraError]:
    """Fetches the submodules and LFS content that `check_out` needs. Yields an error for each that
    is not available."""
    if uses_lfs(mirror, commit):
        try:
            with work_directory() as work:
                _check_out_without_submodules(mirror, commit, work / "source", base_url, local)
        except MissingContentError as error:
            yield error
    for submodule in _submodules(mirror, commit, base_url, local):
        local_copy = _local_copy(local, submodule)
        try:
            inner = _submodule_mirror(submodule, local_copy)
        except InfraError as error:
            yield error
        else:
            yield from fetch_parts(inner, submodule.commit, submodule.url, local_copy)


def open_submodule(
    mirror: Repository, commit: str, path: str, base_url: str, local: Path | None
) -> tuple[MirrorOrigin, str] | None:
    """Returns the submodule at `path`, and the commit of it that `commit` records."""
    for submodule in _submodules(mirror, commit, base_url, local):
        if submodule.path == path:
            local_copy = _local_copy(local, submodule)
            inner = _submodule_mirror(submodule, local_copy)
            origin = MirrorOrigin(f"the submodule {path}", inner, submodule.url, local_copy)
            return origin, submodule.commit
    return None


def _check_out_without_submodules(
    mirror: Repository, commit: str, destination: Path, base_url: str, local: Path | None
) -> None:
    _borrow_objects(mirror, destination)
    Repository(destination).git("checkout", "--quiet", "--force", "--detach", commit, "--")
    _replace_lfs_pointers(destination, mirror, base_url, local)


def _can_switch(checkout: Path, commit: str) -> bool:
    """Returns whether git would leave just the files that a new checkout of the commit has.

    It keeps what is in a submodule, and does not write a file again when its attributes change.
    """
    repository, attributes = Repository(checkout), ":(glob)**/.gitattributes"
    return (
        not (checkout / ".gitmodules").exists()
        and repository.ask("diff", "--quiet", commit, "--", attributes) is not None
        and not repository.records("ls-files", "--", ":(attr:filter=lfs)")
    )


def _borrow_objects(mirror: Repository, destination: Path) -> None:
    """Makes a new or spare repository use the mirror's objects and tags. `git clone --shared` would
    copy a shallow mirror, and only in part."""
    git_directory = destination / ".git"
    if not git_directory.exists():
        mirror.git(
            "init", "--template=", f"--object-format={mirror.object_format}", str(destination)
        )
        with (git_directory / "config").open("a") as config:
            config.write(_WITHOUT_LFS_FILTER)
    (git_directory / "objects/info/alternates").write_bytes(bytes(mirror.path / "objects") + b"\n")
    (git_directory / "shallow").unlink(missing_ok=True)
    if (mirror.path / "shallow").exists():
        shutil.copy(mirror.path / "shallow", git_directory)
    # Builds take their version from `git describe`.
    tags = mirror.git("for-each-ref", "--format=%(objectname) %(refname)", "refs/tags")
    (git_directory / "packed-refs").write_bytes(os.fsencode(f"{tags}\n" if tags else ""))


def _gitmodules(mirror: Repository, commit: str) -> dict[str, dict[str, str]]:
    """Returns the settings of each submodule in the commit's .gitmodules, by its name."""
    # GitPython's Submodule and config parser misread quoted paths, and refuse any but UTF-8.
    listing = mirror.ask("config", "--null", "--list", "--blob", f"{commit}:.gitmodules") or ""
    sections: dict[str, dict[str, str]] = defaultdict(dict)
    for entry in listing.split("\0"):
        key, _, value = entry.partition("\n")
        name, _, setting = key.removeprefix("submodule.").rpartition(".")
        sections[name][setting] = value
    return sections


def _submodules(
    mirror: Repository, commit: str, base_url: str, local: Path | None
) -> Iterator[_Submodule]:
    """Yields the commit's submodules, except those with `update = none`."""
    for name, section in _gitmodules(mirror, commit).items():
        if "path" not in section or "url" not in section or section.get("update") == "none":
            continue
        entry = mirror.ask("ls-tree", commit, "--", section["path"]) or ""
        if entry.startswith(f"{SUBMODULE_MODE} "):
            url = _absolute_url(section["url"], base_url)
            others = partial(_other_urls, mirror, name, base_url, local)
            yield _Submodule(name, section["path"], url, entry.split()[2], others)


def _other_urls(mirror: Repository, name: str, base_url: str, local: Path | None) -> list[str]:
    """Returns the submodule's URL in the user's clone, and those that other revisions give it.

    A commit is the same wherever it comes from, and a project that moves a submodule to a fork
    often leaves the commits in both places.
    """
    own = Repository(local).ask("config", f"submodule.{name}.url") if local else None
    changes = mirror.ask("log", "--all", "--format=%H", "--no-show-signature", "--", ".gitmodules")
    given = (_gitmodules(mirror, it).get(name, {}).get("url") for it in (changes or "").split())
    return [_absolute_url(url, base_url) for url in dict.fromkeys([own, *given]) if url]


def _absolute_url(url: str, base_url: str) -> str:
    if not url.startswith(("./", "../")):
        return url
    site, separator, path = base_url.rpartition("://" if "://" in base_url else ":")
    return site + separator + posixpath.normpath(posixpath.join(path, url))


def _local_copy(local: Path | None, submodule: _Submodule) -> Path | None:
    """Returns where the user's clone keeps this submodule, if it has it."""
    if local is None:
        return None
    if (local / submodule.path / ".git").exists():
        return local / submodule.path
    stored = Repository(local).ask("rev-parse", "--git-path", f"modules/{submodule.name}")
    return local / stored if stored and (local / stored).is_dir() else None


def _submodule_mirror(submodule: _Submodule, local_copy: Path | None) -> Repository:
    """Returns a mirror that has the submodule's commit, fetched from the user's copy, from its
    URL, or else from another that it is known by."""
    object_format = "sha256" if len(submodule.commit) == _SHA256_DIGITS else "sha1"
    mirror = open_mirror(submodule.url, "submodule", object_format=object_format)
    if mirror.find_commit(submodule.commit):
        return mirror
    if local_copy and fetch(mirror, str(local_copy), [pinned(submodule.commit)]).ok:
        return mirror
    if is_out_of_reach(submodule.url):
        raise network.OfflineError(
            f"commit {submodule.commit[:10]} of the submodule {submodule.path}"
        )
    reached, answer = _fetch_commit(mirror, submodule.url, submodule.commit)
    if mirror.find_commit(submodule.commit):
        return mirror
    for url in submodule.other_urls():
        if url != submodule.url and not is_out_of_reach(url):
            _fetch_commit(mirror, url, submodule.commit)
            if mirror.find_commit(submodule.commit):
                return mirror
    raise InfraError(
        f"The submodule {submodule.path} needs commit {submodule.commit[:10]}, which could not be "
        f"fetched from {redact(submodule.url)}: {answer.last_lines(1)}",
        _NEVER_PUSHED if reached else _ways_round(submodule.url),
    )


def _fetch_commit(mirror: Repository, url: str, commit: str) -> tuple[bool, Completed]:
    """Tries to fetch a commit. Returns whether the repository answered, and git's last word."""
    if not (answer := reach(url)).ok:
        return False, answer
    if not (answer := fetch(mirror, url, [pinned(commit)])).ok:
        fetch(mirror, url, [ALL_BRANCHES, ALL_TAGS])  # Old servers take no commit IDs.
    return True, answer


def _ways_round(url: str) -> str:
    """Returns the remedy for a submodule whose host does not answer."""
    return (
        f"Name a mirror of it with `git config --global url.MIRROR.insteadOf "
        f"{shlex.quote(redact(url))}`, or give --repo a clone that has the submodule. If the "
        "project has releases on PyPI, --source releases searches those, and needs no submodule. "
        "Behind a proxy, set HTTPS_PROXY."
    )


def uses_lfs(mirror: Repository, commit: str) -> bool:
    """Returns whether any .gitattributes file of the commit gives files to Git LFS."""
    search = ("grep", "--quiet", "-F", "filter=lfs", commit, "--", ":(glob)**/.gitattributes")
    return mirror.ask(*search) is not None


def is_pointer(content: bytes) -> bool:
    """Returns whether the content is a Git LFS pointer."""
    return len(content) <= _LONGEST_POINTER and bool(_POINTER.match(content))


def _replace_lfs_pointers(checkout: Path, mirror: Repository, url: str, local: Path | None) -> None:
    """Replaces the checkout's LFS pointers with their content. That comes from the user's clone at
    `local`, or else from the server, and is then kept in `mirror`."""
    repository = Repository(checkout)
    listed = repository.records("ls-files", "--", ":(attr:filter=lfs)")
    pointers = {name: oid for name in listed if (oid := _lfs_oid(checkout / name))}
    if not pointers:
        return
    stores = [mirror.path / "lfs", *([_lfs_store(local)] if local else [])]
    missing = [
        name for name, oid in pointers.items() if not _copy_lfs_object(oid, stores, checkout / name)
    ]
    why = _fetch_lfs(checkout, stores[0], url, local) if missing else ""
    stores.append(_lfs_store(checkout))  # The user's settings may give all clones one store.
    for name in missing:
        if not _copy_lfs_object(pointers[name], stores, checkout / name):
            raise MissingContentError(
                redact(f"The Git LFS content of {name} is not available: {why.rstrip('.')}."),
                "Run `git lfs fetch --all` in a clone, and give that as --repo.",
            )
    # Otherwise `git describe --dirty` would take the content for a change.
    names = "".join(f"{name}\0" for name in pointers).encode(errors="surrogateescape")
    repository.exchange("update-index", "--assume-unchanged", "-z", "--stdin", feed=names)


def _lfs_oid(file: Path) -> str | None:
    """Returns the object ID in a pointer file, or None if the file is no pointer, as when it was
    committed before LFS tracked it."""
    if file.is_symlink() or not file.is_file() or file.stat().st_size > _LONGEST_POINTER:
        return None
    found = _POINTER.match(file.read_bytes())
    return found[1].decode() if found else None


def _lfs_store(local: Path) -> Path:
    clone = Repository(local)
    git_directory = local / (clone.ask("rev-parse", "--git-common-dir") or ".git")
    return git_directory / (clone.ask("config", "--path", "lfs.storage") or "lfs")


def _copy_lfs_object(oid: str, stores: Sequence[Path], destination: Path) -> bool:
    """Copies an object from the first store that has it intact, and returns whether one did."""
    for file in (store / "objects" / oid[:2] / oid[2:4] / oid for store in stores):
        if file.is_file():
            with file.open("rb") as content:
                is_intact = hashlib.file_digest(content, "sha256").hexdigest() == oid
            if is_intact:
                shutil.copyfile(file, destination)
                return True
    return False


def _fetch_lfs(checkout: Path, store: Path, url: str, local: Path | None) -> str:
    """Fetches the checkout's LFS objects into `store`. Returns the reason to give if some are still
    missing."""
    if not shutil.which("git-lfs"):
        return "git-lfs is not installed"
    if is_out_of_reach(url):
        return "it is not on this machine, and the run is offline"
    settings = {"remote.origin.url": url}
    for key in ("lfs.url", "remote.origin.lfsurl"):
        if local and (value := Repository(local).ask("config", key)):
            settings[key] = value
    options = [word for key, value in settings.items() for word in ("-c", f"{key}={value}")]
    fetch = ["lfs", "fetch", "--include=", "--exclude=", "origin", "HEAD"]
    argv = ["git", *GIT_SETTINGS, *options, *fetch]
    # The store is linked, since `lfs.storage` would also apply to a remote on this machine.
    store.mkdir(exist_ok=True)
    (link := checkout / ".git/lfs").symlink_to(store)
    fetched = run(Command(argv, _FETCH_SECONDS, checkout, GIT_VARIABLES))
    link.unlink()
    return " ".join(fetched.last_lines(2).split())
