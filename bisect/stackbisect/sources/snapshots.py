"""Turns an archive or a directory into a commit. The same files always give the same commit."""

import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from stackbisect.errors import UsageError
from stackbisect.sources.mirror import open_mirror
from stackbisect.sources.repository import Repository

_FILE, _PROGRAM, _LINK = "100644", "100755", "120000"
_EPOCH = "@0 +0000"
WHEEL_FOLDER = ".stackbisect-wheel"


@dataclass(frozen=True)
class _Member:
    path: PurePosixPath
    mode: str
    data: bytes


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
        members = list(_read_tar(archive) if tarfile.is_tarfile(archive) else _read_zip(archive))
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
        raise UsageError(
            f"{title} is not a whole tar or zip archive: {error}.", "Download it again."
        ) from error
    return _commit_members(mirror, _without_top_directory(members), title)


def commit_wheel(mirror: Repository, name: str, content: bytes) -> str:
    """Its only file is the wheel, in a folder that tells a build to install it."""
    path = PurePosixPath(WHEEL_FOLDER, name)
    return _commit_members(mirror, [(str(path), _Member(path, _FILE, content))], name)


def _commit_members(mirror: Repository, members: Iterable[tuple[str, _Member]], title: str) -> str:
    with tempfile.TemporaryFile() as stream:
        stream.write(b"commit refs/imported\nmark :1\n")
        stream.write(b"committer stackbisect <stackbisect@localhost> 0 +0000\n")
        stream.write(_data(title.encode(errors="replace")))
        for path, member in members:
            stream.write(f"M {member.mode} inline {_quoted(path)}\n".encode() + _data(member.data))
        stream.write(b"get-mark :1\nreset refs/imported\n")  # The caller names the commit.
        stream.seek(0)
        return mirror.git("fast-import", "--quiet", stdin=stream)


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
    with tarfile.open(fileobj=archive) as tar:
        for member in tar:
            if member.issym():
                yield _Member(PurePosixPath(member.name), _LINK, member.linkname.encode())
            elif content := tar.extractfile(member):
                yield _Member(PurePosixPath(member.name), _mode(member.mode), content.read())


def _read_zip(archive: IO[bytes]) -> Iterator[_Member]:
    with zipfile.ZipFile(archive) as zipped:
        for member in zipped.infolist():
            if not member.is_dir():
                mode = _mode(member.external_attr >> 16)
                yield _Member(PurePosixPath(member.filename), mode, zipped.read(member))


def _mode(bits: int) -> str:
    return _LINK if stat.S_ISLNK(bits) else _PROGRAM if bits & stat.S_IXUSR else _FILE


def _without_top_directory(members: list[_Member]) -> Iterator[tuple[str, _Member]]:
    kept = [member for member in members if not {"/", "..", ".git"} & set(member.path.parts)]
    tops = {member.path.parts[0] if len(member.path.parts) > 1 else None for member in kept}
    skip = 1 if len(tops) == 1 and None not in tops else 0
    return (("/".join(member.path.parts[skip:]), member) for member in kept)


def _quoted(path: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in path.encode(errors="surrogateescape")) + '"'


def _data(content: bytes) -> bytes:
    return b"data %d\n%s\n" % (len(content), content)
