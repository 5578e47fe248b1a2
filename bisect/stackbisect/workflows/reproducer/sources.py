"""Packs a reproducer's sources: an archive of each revision as it was built, or where to get it."""

import os
import re
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from stackbisect.builds.recipe import apply_changes
from stackbisect.config.project import Fixup
from stackbisect.journal.events.trials import AppliedFixup
from stackbisect.model.wording import some_of
from stackbisect.sources.check.overlay import Overlay
from stackbisect.sources.git_origins import LocalOrigin, RemoteOrigin
from stackbisect.sources.patches import Patch
from stackbisect.sources.repository import Repository
from stackbisect.storage.cache.files import remove_tree, work_directory
from stackbisect.system.parallel import in_parallel
from stackbisect.system.redaction import redact
from stackbisect.workflows.images.contents import Pinned

_SAME_CHECK = "Both sides run the same check."
_ARCHIVES_AT_ONCE = 4
LARGEST_PACKED = 100 << 20  # Bytes of a revision's files. More would take too long to pack.


@dataclass(frozen=True)
class Packed:
    """One source archive, `sources/NAME.tar.gz`. Given a `repository`, the reader clones it.

    `sources/NAME.patch` holds `changes`, if there are any.
    """

    name: str
    commit: str
    changes: tuple[AppliedFixup, ...]
    repository: str | None = None


class Sources:
    """The revisions to pack into a directory. What both sides build is packed once."""

    def __init__(self, directory: Path, work: Path) -> None:
        self._directory, self._work = directory, work
        self._checkouts: list[tuple[Path, Pinned]] = []
        self._packed: dict[object, Packed] = {}

    @property
    def packed(self) -> list[Packed]:
        return list(self._packed.values())

    def add(
        self, pin: Pinned, fixups: Sequence[Fixup], patches: Sequence[Patch | Overlay]
    ) -> Packed:
        key = (pin.project.name, pin.commit, *(fixup.model_dump_json() for fixup in fixups))
        if key not in self._packed:
            name = re.sub(r"[^A-Za-z0-9_.+]+", "-", f"{pin.project.name}-{pin.label}")[:80]
            while name in (it.name for it in self.packed):
                name += "-bad"
            self._packed[key] = self._prepare(name, pin, fixups, patches)
        return self._packed[key]

    def _prepare(
        self, name: str, pin: Pinned, fixups: Sequence[Fixup], patches: Sequence[Patch | Overlay]
    ) -> Packed:
        repository, checkout = _repository_if_large(pin), self._work / name
        changes: tuple[AppliedFixup, ...] = ()
        if fixups or any(it != Overlay() for it in patches):
            pin.source.check_out(pin.commit, checkout)
            changes = apply_changes(checkout, fixups, patches)
            if laid := _laid(checkout, patches):
                changes += (AppliedFixup(f"the check's {some_of(laid)}", _SAME_CHECK, laid),)
        if changes:
            shape = ("--binary", "--no-color", "--no-ext-diff", "--submodule=diff")
            prefixes = ("--src-prefix=a/", "--dst-prefix=b/")
            diff = Repository(checkout).git("diff", *shape, *prefixes, "HEAD", "--")
            patch = self._directory / f"{name}.patch"
            patch.write_bytes(f"{diff}\n\n".encode(errors="surrogateescape"))
        if repository:
            remove_tree(checkout)
        else:
            self._checkouts.append((checkout, pin))
        return Packed(name, pin.commit, changes, repository)

    def write_archives(self) -> None:
        in_parallel(lambda it: self._archive(*it), self._checkouts, _ARCHIVES_AT_ONCE)

    def _archive(self, checkout: Path, pin: Pinned) -> None:
        if not checkout.exists():
            pin.source.check_out(pin.commit, checkout)
        _stand_alone(checkout, pin)
        archive = self._directory / f"{checkout.name}.tar.gz"
        with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
            tar.add(checkout, ".", filter=_plain)
        remove_tree(checkout)


@contextmanager
def packing(directory: Path) -> Iterator[Sources]:
    """Yields the sources of a new directory. Their archives are written when the block ends."""
    directory.mkdir()
    with work_directory() as work:
        yield (sources := Sources(directory, work))
        sources.write_archives()


def _laid(checkout: Path, changes: Sequence[Patch | Overlay]) -> tuple[str, ...]:
    """Returns the files that overlays changed, and adds new ones to git so that a diff has them."""
    paths = [path for it in changes if isinstance(it, Overlay) for path in it.paths]
    if not paths:
        return ()
    repository = Repository(checkout)
    others = repository.git("ls-files", "--others", "-z").split("\0")
    if new := sorted({*paths} & {*others}):
        add = ("add", "--intent-to-add", "--force", "--pathspec-from-file=-", "--pathspec-file-nul")
        repository.exchange(*add, feed=os.fsencode("\0".join(new)), GIT_LITERAL_PATHSPECS="1")
    differing = repository.git("diff", "--name-only", "--no-renames", "-z", "HEAD", "--")
    return tuple(sorted({*paths} & {*differing.split("\0")}))


def _repository_if_large(pin: Pinned) -> str | None:
    origin = pin.source.origin
    if not isinstance(origin, LocalOrigin | RemoteOrigin):
        return None
    listing = origin.mirror.git("ls-tree", "-r", "--long", pin.commit)
    sizes = re.findall(r"^\d+ blob \w+ +(\d+)\t", listing, re.MULTILINE)
    if sum(map(int, sizes)) <= LARGEST_PACKED:
        return None
    return redact(origin.submodule_base).replace("://***@", "://")


def _stand_alone(checkout: Path, pin: Pinned) -> None:
    """Makes the checkout independent of the cache, from which it borrows its git objects.

    A release's archive never had a repository, so it keeps none.
    """
    kept = checkout / ".git" if isinstance(pin.source.origin, LocalOrigin | RemoteOrigin) else None
    if kept:
        _cut_off_history(checkout, pin.commit)
    for git in [path for path in checkout.rglob(".git") if path != kept]:
        remove_tree(git)


def _cut_off_history(checkout: Path, commit: str) -> None:
    """Leaves a repository of this one commit and its tags, for builds that ask git about it."""
    repository, git = Repository(checkout), checkout / ".git"
    shape = "--format=%(objectname) %(refname)"
    tags = repository.git("for-each-ref", shape, "--points-at", commit, "refs/tags")
    (git / "packed-refs").write_bytes(f"{tags}\n".lstrip().encode(errors="surrogateescape"))
    (git / "shallow").write_text(f"{commit}\n")
    remove_tree(git / "logs")
    repository.git("-c", "pack.compression=1", "repack", "-a", "-d", "-q", "--window=0")
    (git / "objects/info/alternates").unlink()


def _plain(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.mtime = int(member.mtime)  # A fraction would take a header of its own.
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member
