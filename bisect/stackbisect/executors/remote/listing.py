"""Lists a tree's files, and tells by their sizes and times whether two machines have the same tree.

A node runs this file alone, with any Python from 3.7. It reads one line of JSON, which is a list of
the arguments of `list_files`, and prints the stamp of each.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import stat
import sys
from typing import Iterable, Mapping

DIRECTORY, LINK = "directory", "link to "
_WRITING = re.compile(r"^(\d+ -?\d+)/\d+")


def list_files(root: str, members: Iterable[str], skipped: Iterable[str]) -> dict[str, str]:
    """Returns a signature for each file, link and directory, by its path from `root`.

    Only the `members` are listed, or all if there are none, and never the `skipped`.
    """
    files, left_out = {}, set(skipped)
    waiting = list(members) or _children(root, "")
    while waiting:
        name = waiting.pop()
        if name not in left_out and name not in files:
            signature = _signature(os.path.join(root, name))
            if signature:
                files[name] = signature
            if signature == DIRECTORY:
                waiting += _children(root, name)
    return dict(sorted(files.items()))


def stamp(files: Mapping[str, str], across_machines: bool = False) -> str:
    """Returns a hash of the listing. Bytecode comes and goes, so it does not count."""
    counted = [it for it in files.items() if "__pycache__" not in it[0]]
    if across_machines:
        counted = [(name, _WRITING.sub(r"\1", it)) for name, it in counted]
    return hashlib.sha256(json.dumps(counted).encode()).hexdigest()[:16]


def _children(root: str, name: str) -> list[str]:
    try:
        return [os.path.join(name, it) for it in os.listdir(os.path.join(root, name))]
    except OSError:
        return []


def _signature(path: str) -> str | None:
    try:
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            return LINK + os.readlink(path)
    except OSError:
        return None
    if stat.S_ISREG(status.st_mode):
        # An installer may give a new file the size and time of the old. Each new hard link changes
        # the ctime, so there the inode must tell.
        writing = status.st_ctime_ns if status.st_nlink == 1 else status.st_ino
        return f"{status.st_size} {status.st_mtime_ns}/{writing} {status.st_mode & 0o100}"
    return DIRECTORY if stat.S_ISDIR(status.st_mode) else None


def size_in(signature: str) -> int:
    """Returns the bytes of the file that has this signature."""
    first = signature.partition(" ")[0]
    return int(first) if first.isdigit() else 0


if __name__ == "__main__":
    for arguments in json.loads(sys.stdin.readline()):
        print(stamp(list_files(*arguments), across_machines=True))
