"""Turns an archive or a directory into a commit. The same files always give the same commit."""

import io
import lzma
import shutil
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from stackbisect.archives import PACKAGES, Allowance, ArchiveTooLargeError, check_size
from stackbisect.errors import UsageError
from stackbisect.sources.mirror import open_mirror
from stackbisect.sources.repository import Repository

_FILE, _PROGRAM, _LINK = "100644", "100755", "120000"
_FIRST_BLOB = 2  # Mark 1 is the commit.
_EPOCH = "@0 +0000"
WHEEL_FOLDER = ".stackbisect-wheel"
_DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError),
    KeyError,  # A hard link to nothing.
    RuntimeError,  # Encrypted, or packed by an unknown method.
    ValueError,
)


@dataclass(frozen=True)
class _Member:
    path: PurePosixPath
    mode: str
    size: int
    content: IO[bytes]


class SnapshotOrigin:
    """One directory or archive, as a history of one commit."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise UsageError(f"{path} does not exist.", "Name a source directory or an archive.")
        self.local = path
        self.description = self.submodule_base = str(path)
        self.mirror = open_mirror("snapshots")

    def resolve(self, name: str | None) -> str:
        if self.local.is_dir():
            return _commit_directory(self.mirror, self.local)
        with self.local.open("rb") as archive:
            return commit_archive(self.mirror, archive, self.local.name)

    def connect(self, first: str, second: str) -> None:
        """A snapshot has no history."""


def commit_archive(mirror: Repository, archive: IO[bytes], title: str) -> str:
    """Nothing is unpacked to disk, so no member's path can lead anywhere."""
    try:
        members = _read_tar(archive) if tarfile.is_tarfile(archive) else _read_zip(archive)
        return _commit_members(mirror, filter(_is_inside, members), title, _without_top_directory)
    except ArchiveTooLargeError as error:
        remedy = "Check that it is a source archive."
        raise UsageError(f"{title} is refused: {error}.", remedy) from error
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # The disk's fault, not the archive's.
            raise
        raise UsageError(
            f"{title} is not a whole tar or zip archive: {error}.", "Download it again."
        ) from error


def commit_wheel(mirror: Repository, name: str, content: bytes) -> str:
    """Its only file is the wheel, in a folder that tells a build to install it."""
    wheel = _Member(PurePosixPath(WHEEL_FOLDER, name), _FILE, len(content), io.BytesIO(content))
    return _commit_members(mirror, [wheel], name, lambda paths: map(str, paths))


def _commit_members(
    mirror: Repository,
    members: Iterable[_Member],
    title: str,
    place: Callable[[Sequence[PurePosixPath]], Iterable[str]],
) -> str:
    """The contents go through a file, not through memory. `place` gives their paths in the tree."""
    with tempfile.TemporaryFile() as stream:
        paths, modes = [], []
        for mark, member in enumerate(members, _FIRST_BLOB):
            _write_blob(stream, mark, member)
            paths.append(member.path)
            modes.append(member.mode)
        stream.write(b"commit refs/imported\nmark :1\n")
        stream.write(b"committer stackbisect <stackbisect@localhost> 0 +0000\n")
        stream.write(_data(title.encode(errors="replace")))
        for mark, (mode, path) in enumerate(zip(modes, place(paths), strict=True), _FIRST_BLOB):
            stream.write(f"M {mode} :{mark} {_quoted(path)}\n".encode())
        stream.write(b"get-mark :1\nreset refs/imported\n")  # The caller names the commit.
        stream.seek(0)
        return mirror.git("fast-import", "--quiet", stdin=stream)


def _write_blob(stream: IO[bytes], mark: int, member: _Member) -> None:
    stream.write(b"blob\nmark :%d\ndata %d\n" % (mark, member.size))
    start = stream.tell()
    shutil.copyfileobj(member.content, stream)
    if stream.tell() - start != member.size:
        raise EOFError(f"{member.path} is cut short")


def _commit_directory(mirror: Repository, directory: Path) -> str:
    """Files that the directory's .gitignore names, such as an earlier build, are left out."""
    with tempfile.TemporaryDirectory() as scratch:
        variables = {
            "GIT_DIR": str(mirror.path),
            "GIT_WORK_TREE": str(directory.resolve()),
            "GIT_INDEX_FILE": f"{scratch}/index",
            "GIT_AUTHOR_DATE": _EPOCH,
            "GIT_COMMITTER_DATE": _EPOCH,
        }
        there = Repository(directory)
        there.git("add", "--all", stdin=None, **variables)
        tree = there.git("write-tree", stdin=None, **variables)
        return there.git("commit-tree", "-m", directory.name, tree, stdin=None, **variables)


def _read_tar(archive: IO[bytes]) -> Iterator[_Member]:
    allowance = Allowance(PACKAGES)
    with tarfile.open(fileobj=archive) as tar:
        for member in tar:
            link = member.linkname.encode(errors="surrogateescape")
            content = io.BytesIO(link) if member.issym() else tar.extractfile(member)
            size = content.seek(0, io.SEEK_END) if content else 0  # A hard link's header has none.
            allowance.take(size)
            if content:
                content.seek(0)
                mode = _LINK if member.issym() else _mode(member.mode)
                yield _Member(PurePosixPath(member.name), mode, size, content)


def _read_zip(archive: IO[bytes]) -> Iterator[_Member]:
    with zipfile.ZipFile(archive) as zipped:
        check_size(zipped)
        for member in zipped.infolist():
            if not member.is_dir():
                mode = _mode(member.external_attr >> 16)
                with zipped.open(member) as content:
                    yield _Member(PurePosixPath(member.filename), mode, member.file_size, content)


def _mode(bits: int) -> str:
    return _LINK if stat.S_ISLNK(bits) else _PROGRAM if bits & stat.S_IXUSR else _FILE


def _is_inside(member: _Member) -> bool:
    parts = {part.lower() for part in member.path.parts}
    return bool(parts) and not member.path.is_absolute() and parts.isdisjoint({"..", ".git"})


def _without_top_directory(paths: Sequence[PurePosixPath]) -> Iterator[str]:
    tops = {path.parts[0] if len(path.parts) > 1 else None for path in paths}
    skip = 1 if len(tops) == 1 and None not in tops else 0
    return ("/".join(path.parts[skip:]) for path in paths)


def _quoted(path: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in path.encode(errors="surrogateescape")) + '"'


def _data(content: bytes) -> bytes:
    return b"data %d\n%s\n" % (len(content), content)
