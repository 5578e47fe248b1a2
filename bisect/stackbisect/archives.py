"""Unpacks a tar archive from another machine, which can write nowhere but in its own folder."""

import os
import shutil
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO


class BadArchiveError(Exception):
    pass


def unpack(archive: IO[bytes], destination: Path) -> None:
    """`destination` must not exist. The archive is read once, so it may be a stream.

    Symbolic links are made last, when every member has its directory, so that nothing is ever
    written through one. Owners, devices and the setuid bit are left out.
    """
    destination.mkdir(parents=True)
    try:
        with tarfile.open(fileobj=archive, mode="r|*") as tar:
            links = list(_write_all_but_links(tar, destination))
        for path, target in links:
            path.symlink_to(target)
    except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        raise BadArchiveError(f"it has two members at {Path(error.filename).name}") from error
    except (tarfile.TarError, EOFError, ValueError) as error:
        raise BadArchiveError(f"it is not a whole tar archive ({error})") from error


def _write_all_but_links(tar: tarfile.TarFile, destination: Path) -> Iterator[tuple[Path, str]]:
    for member in tar:
        path = _inside(destination, member.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if member.issym():
            yield path, member.linkname
        elif member.isdir():
            path.mkdir(exist_ok=True)
            path.chmod(member.mode & 0o777 | 0o700)
        elif member.islnk():
            if not (original := _inside(destination, member.linkname)).is_file():
                raise BadArchiveError(f"its member {member.name} is a link to no file of its own")
            path.hardlink_to(original)
        elif member.isfile() and (content := tar.extractfile(member)):
            with path.open("xb") as file:
                shutil.copyfileobj(content, file, 1 << 20)
            path.chmod(member.mode & 0o777 | 0o400)
            os.utime(path, (member.mtime, member.mtime))


def _inside(destination: Path, name: str) -> Path:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise BadArchiveError(f"its member {name} lies outside its folder")
    return destination / path
